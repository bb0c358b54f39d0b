"""Any kind of log as a stream of steps in the policy's own order."""

import importlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve import _core
from td3_serve._core import Fault
from td3_serve._logs.arrays import open_arrays
from td3_serve._logs.columns import count_known, match
from td3_serve._logs.left_out import LeftOut
from td3_serve._logs.log import NOT_A_LOG, TableLog
from td3_serve._logs.text import open_text
from td3_serve._protocol.frame import checksum_of
from td3_serve._recording import reader as recording
from td3_serve._replay import pace
from td3_serve._replay.bag import BagOptions, BagSource
from td3_serve._replay.findings import Finding, Rank
from td3_serve._replay.steps import LoggedSteps
from td3_serve._ros.bags import bag_at, open_bag
from td3_serve._shared.errors import UsageError
from td3_serve._shared.file_kinds import RECORDING_MAGIC, file_kind
from td3_serve._shared.observation import as_floats

# The module that unpacks a file, by how the file begins.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", b"\xfd7zXZ\0": "lzma"}


class TableSource:
    def __init__(self, log: TableLog, contract: _core.Contract) -> None:
        self._log, self._columns = log, match(log, contract)
        self._contract, self._intervals = contract, pace.Intervals()
        self.carries_memory = contract.state_size > 0
        self.logged_actions = list(self._columns.actions)
        self.matched_by = "position" if self._columns.by_position else "name"
        self.episode_columns = [log.columns[i] for i in self._columns.boundaries]
        self.findings: list[Finding] = []
        self.left_out = log.left_out

    @property
    def interval(self) -> float | None:
        """Seconds between the rows that were read."""
        period, unit = self._contract.period, self._columns.time_unit
        return pace.in_seconds(self._intervals, unit, period) if period else None

    def off_pace(self, agrees: bool | None) -> Finding | None:
        period, column = self._contract.period, self._columns.time
        if not (period and self.interval) or column is None:
            return None
        name = self._log.columns[column]
        return pace.of_table(name, self.interval, period, self.carries_memory, agrees)

    def __iter__(self) -> Iterator[LoggedSteps]:
        found, last, last_time = self._columns, None, np.nan
        groups = found.observations, list(found.actions.values()), list(found.boundaries)
        clock = [] if found.time is None else [found.time]
        for piece in self._log.read([i for group in groups for i in group], clock):
            observations, actions, marks, times = np.split(
                piece, np.cumsum([len(group) for group in groups]), axis=1
            )
            if clock:
                times = np.where(np.isfinite(times), times, np.nan).ravel()
                self._intervals.add(np.diff(times, prepend=last_time))
                last_time = times[-1]
            marks = np.nan_to_num(marks)
            before = np.vstack([marks[:1] if last is None else last, marks[:-1]])
            starts = np.zeros(len(piece), bool)
            for kind, now, then in zip(found.boundaries.values(), marks.T, before.T, strict=True):
                starts |= {"start": now != 0, "end": then != 0, "number": now != then}[kind]
            last = marks[-1:]
            yield LoggedSteps(as_floats(observations, "the log"), actions, starts)


def _order(
    kind: str, recorded: Sequence[str] | None, size: int, names: Sequence[str] | None, wanted: int
) -> list[int]:
    if size != wanted:
        raise UsageError(f"it has {size} {kind}s, but the policy has {wanted}")
    places = {name: i for i, name in enumerate(recorded or names or ())}
    for name in set(names or ()) - places.keys():
        raise UsageError(f"it has no {kind} {name!r}")
    return [places[name] for name in names] if names else list(range(size))


def _terms_out_of_order(header: recording.Header, contract: _core.Contract) -> Iterator[Finding]:
    """Terms with the actions' names, which the controller has in another order than those."""
    inputs, outputs = header.observation_names, header.action_names
    if not (inputs and outputs and contract.observation_names):
        return
    for term, place in contract.observation_terms.items():
        members = contract.observation_names[place]
        own = [name.removeprefix(f"{term}.") for name in members]
        recorded = [name.removeprefix(f"{term}.") for name in inputs if name in members]
        if recorded == own and outputs == contract.action_names:
            continue  # however they differ, the controller chose neither order
        shared = [name for name in recorded if name in outputs]
        pairs = zip(shared, (name for name in outputs if name in shared), strict=True)
        if pair := next(((ours, theirs) for ours, theirs in pairs if ours != theirs), None):
            detail = (
                "the controller has its elements in another order than the actions of the same "
                f"names: {pair[0]!r} where they have {pair[1]!r}. Unless that is meant, list the "
                "elements in observation_names in the order of action_names"
            )
            yield Finding(term, "order", detail, rank=Rank.setup)


class RecordingSource:
    """Its rows are the steps in which the policy was due, and those that had a new fault."""

    def __init__(self, file: BufferedReader, contract: _core.Contract) -> None:
        self._file, self._contract = file, contract
        self._header = h = recording.read_header(file)
        self._inputs = _order(
            "observation",
            h.observation_names,
            h.observation_size,
            contract.observation_names,
            contract.observation_size,
        )
        self._outputs = _order(
            "action", h.action_names, h.action_size, contract.action_names, contract.action_size
        )
        self.logged_actions = list(range(contract.action_size))
        self.matched_by = (
            "name" if h.observation_names and contract.observation_names else "position"
        )
        self.episode_columns = ["reset"]
        self.carries_memory = contract.state_size > 0 and h.checksum != contract.checksum
        self.findings = list(_terms_out_of_order(h, contract))
        self.left_out = LeftOut()
        self._intervals, self._last_time = pace.Intervals(), np.nan

    @property
    def interval(self) -> float | None:
        """Seconds between the policy's steps, of those that were read."""
        step = self._intervals.median
        return step * self._header.steps_per_period if step else None

    def off_pace(self, agrees: bool | None) -> Finding | None:
        if not (self.interval and self._header.period):
            return None
        return pace.of_recording(self.interval, self._header.period, self._header.steps_per_period)

    def __iter__(self) -> Iterator[LoggedSteps]:
        checksum = checksum_of(self._contract)
        rows = foreign = 0
        gaps = recording.Gaps(self._header)
        faults: Counter[int] = Counter()
        onsets: dict[int, tuple[int, int]] = {}  # each fault's first row and step
        for records in recording.read_pieces(self._file, self._header):
            gaps.add(records["step"])
            times = records["time_ns"] / 1e9
            self._intervals.add(np.diff(times, prepend=self._last_time))
            self._last_time = times[-1]
            records = records[records["due"] | (records["fault"] != 0)]
            for fault in np.unique(records["fault"][records["fault"] != 0]):
                where = np.flatnonzero(records["fault"] == fault)
                onset = rows + int(where[0]) + 1, int(records["step"][where[0]])
                onsets.setdefault(int(fault), onset)
                faults[int(fault)] += len(where)
            own = records["checksum"] == checksum
            rows, foreign = rows + len(records), foreign + int((~own).sum())
            if len(records):
                yield LoggedSteps(
                    np.ascontiguousarray(records["observation"][:, self._inputs]),
                    records["raw_action"][:, self._outputs]
                    .astype(np.float64)
                    .clip(self._contract.action_low, self._contract.action_high),
                    records["reset"] | records["swapped"],
                    records["evaluated"],
                    own,
                    records["state"][:, : self._contract.state_size],
                    records["latched"],
                )
        for fault, (row, step) in onsets.items():
            name = Fault(fault).name if fault <= max(Fault) else f"fault {fault}"
            detail = f"{name} in {faults[fault]:,} steps, first in step {step:,}"
            self.findings.append(Finding("runner", "fault", detail, row))
        if missing := gaps.found():
            detail = recording.describe_gaps(missing)
            self.findings.append(Finding("recording", "dropped", detail, rank=Rank.remark))
        if foreign:
            detail = f"{foreign:,} rows are of a policy with another checksum"
            self.findings.append(Finding("recording", "other_policy", detail, rank=Rank.setup))


Source = TableSource | RecordingSource | BagSource


class _Unpacked(RawIOBase):
    """The content of a compressed file."""

    def __init__(self, file: BufferedReader, module: str) -> None:
        self._stream = importlib.import_module(module).open(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except Exception as error:  # each decompressor has kinds of its own
            raise UsageError(
                f"it is truncated or damaged ({error}). Unpack what is left, and replay that"
            ) from None


@contextmanager
def open_source(
    path: Path, contract: _core.Contract, options: BagOptions | None = None
) -> Iterator[Source]:
    """An error while it is read names the file."""
    with ExitStack() as stack:
        try:
            if bag := bag_at(path):
                yield BagSource(stack.enter_context(open_bag(bag)), contract, options)
                return
            if path.is_dir():
                raise UsageError("it is a folder without a bag's .mcap, .db3 or .bag files")
            file = stack.enter_context(path.open("rb"))
            for mark, module in _COMPRESSIONS.items():
                if re.match(mark, file.peek(64)):
                    file = BufferedReader(_Unpacked(file, module), 1 << 16)
            start = file.peek(64)[:64]
            if (kind := file_kind(start)) and not kind.is_log:
                raise UsageError(f"this is {kind.name}, {NOT_A_LOG}")
            if start.startswith(RECORDING_MAGIC):
                yield RecordingSource(file, contract)
            elif start.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
                yield TableSource(open_arrays(file, start.startswith(b"PK"), stack), contract)
            else:
                known = partial(count_known, contract=contract)
                yield TableSource(open_text(file, known), contract)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
