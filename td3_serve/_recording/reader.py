"""Reads what a runner recorded. docs/recording.md specifies the bytes."""

import os
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from td3_serve import _core
from td3_serve._shared.errors import UsageError
from td3_serve._shared.file_kinds import RECORDING_MAGIC as MAGIC

_VERSION = 1
_HEADER = struct.Struct("<8s6IQdq")
_STEPS = struct.Struct("<2Q")
_FLAGS = ("latched", "due", "evaluated", "reset", "swapped")
_CHECK_START = 0x54443352
_PIECE_BYTES = 1 << 20

Records = NDArray[np.void]


def _names(data: bytes, at: int) -> tuple[list[str] | None, int]:
    """One list, and where it ends."""
    (count,), names = struct.unpack_from("<I", data, at), []
    at += 4
    for _ in range(count):
        (size,) = struct.unpack_from("<I", data, at)
        names.append(data[at + 4 : at + 4 + size].decode())
        at += 4 + size
    return names or None, at


@dataclass(frozen=True)
class Header:
    observation_size: int
    state_size: int
    action_size: int
    # In the order of the controller that recorded, as the arrays are.
    observation_names: list[str] | None
    action_names: list[str] | None
    # Of the first policy. Each step has that of its own.
    checksum: str
    period: float | None
    steps_per_period: int
    # Added to `time_ns`, it gives nanoseconds since 1970.
    epoch_ns: int
    # Those that the file should hold. None if it does not say.
    steps: range | None


def read_header(file: IO[bytes]) -> Header:
    data = file.read(_HEADER.size)
    if not data.startswith(MAGIC):
        raise UsageError("it is no recording of td3's")
    try:
        if (version := struct.unpack_from("<I", data, len(MAGIC))[0]) > _VERSION:
            raise UsageError(
                f"it has recording format {version}, which is newer than this td3 reads "
                f"({_VERSION}). Upgrade td3"
            )
        _, _, inputs, state, outputs, ratio, length, checksum, period, epoch = _HEADER.unpack(data)
        if max(inputs, state, outputs) > _core.max_elements or length > _core.max_file_bytes:
            raise struct.error
        rest = file.read(length)
        observations, at = _names(rest, 0)
        actions, at = _names(rest, at)
        steps = range(*_STEPS.unpack_from(rest, at)) if at < length else None
        counts = len(observations or [0] * inputs), len(actions or [0] * outputs)
        if len(rest) < length or counts != (inputs, outputs):
            raise struct.error
        if steps is not None and not steps.start <= steps.stop < 1 << 63:
            raise struct.error
    except (struct.error, UnicodeDecodeError):
        raise UsageError("its header is cut off or damaged") from None
    return Header(
        observation_size=inputs,
        state_size=state,
        action_size=outputs,
        observation_names=observations,
        action_names=actions,
        checksum=f"xxh64:{checksum:016x}",
        period=period or None,
        steps_per_period=ratio,
        epoch_ns=epoch,
        steps=steps,
    )


def _fields(header: Header, flags: list[Any]) -> list[Any]:
    return [
        *[("step", "<u8"), ("time_ns", "<i8"), ("checksum", "<u8"), ("age", "<f8")],
        *[("fault", "u1"), *flags, ("warnings", "<u2"), ("element", "<i4"), ("state_size", "<u4")],
        ("observation", "<f4", (header.observation_size,)),
        ("state", "<f4", (header.state_size,)),
        ("raw_action", "<f4", (header.action_size,)),
        ("action", "<f4", (header.action_size,)),
    ]


def _blank_records(header: Header, count: int) -> Records:
    """Unlike those in the file, they have a field for each flag."""
    return np.zeros(count, np.dtype(_fields(header, [(name, "?") for name in _FLAGS]), align=True))


def read_pieces(file: IO[bytes], header: Header) -> Iterator[Records]:
    """The records after the header, up to the cut if there is one. Damaged ones are left out."""
    stored = np.dtype([*_fields(header, [("flags", "u1")]), ("check", "<u4")])
    weights = 2 * np.arange(stored.itemsize // 4 - 1, dtype=np.uint32) + 1
    lost = 0
    while data := file.read(max(_PIECE_BYTES // stored.itemsize, 1) * stored.itemsize):
        raw = np.frombuffer(data, stored, len(data) // stored.itemsize)
        words = raw.view("<u4").reshape(len(raw), len(weights) + 1)[:, :-1]
        whole = raw[(words * weights).sum(1, np.uint32) + np.uint32(_CHECK_START) == raw["check"]]
        lost += -(-len(data) // stored.itemsize) - len(whole)
        records = _blank_records(header, len(whole))
        for name in records.dtype.names or ():
            records[name] = (
                whole["flags"] >> _FLAGS.index(name) & 1 if name in _FLAGS else whole[name]
            )
        if len(records):
            yield records
    if lost:
        warnings.warn(f"left out records that are cut off or damaged: {lost}", stacklevel=3)


class Gaps:
    """Finds the steps that a recording lacks, from the step numbers of one piece after another."""

    def __init__(self, header: Header) -> None:
        self._expected = header.steps
        self._next = None if header.steps is None else header.steps.start
        self._found: list[range] = []

    def add(self, steps: NDArray[np.uint64]) -> None:
        if not len(steps):
            return
        if self._next is not None and self._next < int(steps[0]):
            self._found.append(range(self._next, int(steps[0])))
        for i in np.flatnonzero(steps[1:] > steps[:-1] + 1):
            self._found.append(range(int(steps[i]) + 1, int(steps[i + 1])))
        self._next = int(steps[-1]) + 1

    def found(self) -> list[range]:
        if self._expected is None or self._next is None or self._next >= self._expected.stop:
            return list(self._found)
        return [*self._found, range(self._next, self._expected.stop)]


def describe_gaps(gaps: list[range]) -> str:
    total = sum(map(len, gaps))
    shown = [f"{gap[0]} to {gap[-1]}" if len(gap) > 1 else str(gap[0]) for gap in gaps[:4]]
    more = f" and {len(gaps) - len(shown):,} more gaps" if len(gaps) > len(shown) else ""
    return f"{total:,} {'step is' if total == 1 else 'steps are'} missing: {', '.join(shown)}{more}"


@dataclass(frozen=True)
class Recording:
    """`recording["observation"]` is an array with a row for each step, and so are the others."""

    header: Header
    records: Records

    def __getitem__(self, field: str | list[str]) -> NDArray[Any]:
        return self.records[field]

    def __len__(self) -> int:
        return len(self.records)

    @property
    def gaps(self) -> list[range]:
        """The numbers of the steps that are missing: at the start, in between or at the end."""
        gaps = Gaps(self.header)
        gaps.add(self["step"])
        return gaps.found()

    @property
    def dropped(self) -> int:
        """How many steps are missing."""
        return sum(map(len, self.gaps))


def read_recording(path: str | os.PathLike[str]) -> Recording:
    """What a `Recorder` or `Runner.dump` wrote. It warns of damaged records and missing steps."""
    with Path(path).open("rb") as file:
        try:
            header = read_header(file)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        # It grows in place, where joining the pieces would hold the recording twice.
        data, gaps = bytearray(), Gaps(header)
        for records in read_pieces(file, header):
            data += records.tobytes()
            gaps.add(records["step"])
    if found := gaps.found():
        warnings.warn(f"{path}: {describe_gaps(found)}", stacklevel=2)
    return Recording(header, np.frombuffer(data, _blank_records(header, 0).dtype))
