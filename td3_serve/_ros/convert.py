"""`td3 convert`: a recording as ROS 2 messages in an MCAP file."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from mcap.writer import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from td3_serve._core import Fault
from td3_serve._recording import reader as recording
from td3_serve._recording.reader import Header, Records
from td3_serve._ros.readers import ACTION_FIELDS, JOINT_STATE
from td3_serve._shared.errors import UsageError
from td3_serve._shared.kinds import implied_kind
from td3_serve._shared.observation import Floats
from td3_serve._shared.outputs import Output
from td3_serve._shared.own_files import MARK

_STATUS = "td3_msgs/msg/Status"
# The fields of a record.
_STATUS_FIELDS = {
    "step": "uint64",
    "checksum": "uint64",
    "age": "float64",
    "element": "int32",
    "warnings": "uint16",
    "fault": "uint8",
} | dict.fromkeys(("latched", "due", "evaluated", "reset", "swapped"), "bool")
_FAULT_NAMES = {fault.value: fault.name for fault in Fault}
# Where a header's seconds and nanoseconds are, after CDR's own four bytes.
_STAMP = slice(4, 12)

# For each field of a JointState, its columns of a record's array.
Columns = Mapping[str, Sequence[int]]


def _observation_topics(header: Header) -> Iterator[tuple[str, list[str], Columns]]:
    """A term of joints' positions and one of their velocities make /joint_states."""
    terms: dict[str, dict[str, int]] = {}
    for i, name in enumerate(header.observation_names or map(str, range(header.observation_size))):
        term, _, element = name.rpartition(".")
        terms.setdefault(term, {})[element] = i
    joints, columns = list[str](), dict[str, Sequence[int]]()
    for term, places in terms.items():
        field = ACTION_FIELDS.get(implied_kind(term, len(places)))
        if field and field not in columns and set(joints or places) == set(places):
            joints = joints or list(places)
            columns[field] = [places[joint] for joint in joints]
        else:
            topic = "/".join(["/observation", *re.findall(r"\w+", term)])
            yield topic, list(places), {"position": list(places.values())}
    if joints:
        yield "/joint_states", joints, columns


class _Converter:
    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._header, self.writer = header, Writer(file)
        self.writer.start("ros2", MARK)
        self._store = get_typestore(Stores.ROS2_HUMBLE)
        fields = "".join(f"{kind} {name}\n" for name, kind in _STATUS_FIELDS.items())
        text = f"std_msgs/Header header\n{fields}string fault_name"
        self._store.register(get_types_from_msg(text, _STATUS))
        self._schemas = {
            name: self.writer.register_schema(
                name, "ros2msg", self._store.generate_msgdef(name, ros_version=2)[0].encode()
            )
            for name in (JOINT_STATE, _STATUS)
        }
        self._status = self._channel("/status", _STATUS)
        actions = header.action_names or list(map(str, range(header.action_size)))
        every = {"position": range(len(actions))}
        topics = [("observation", *each) for each in _observation_topics(header)]
        topics += [(name, f"/{name}", actions, every) for name in ("action", "raw_action")]
        if size := header.state_size:  # its elements have no names
            topics.append(
                ("state", "/state", list(map(str, range(size))), {"position": range(size)})
            )
        self._topics = [
            (array, self._channel(topic, JOINT_STATE), *self._template(names, columns))
            for array, topic, names, columns in topics
        ]

    def _channel(self, topic: str, message_type: str) -> int:
        return int(self.writer.register_channel(topic, "cdr", self._schemas[message_type]))

    def _message(self, message_type: str, *fields: Any) -> bytes:
        """With a header that `add` stamps."""
        types: Any = self._store.types
        header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "")
        return bytes(self._store.serialize_cdr(types[message_type](header, *fields), message_type))

    def _template(
        self, names: list[str], columns: Columns
    ) -> tuple[bytes, dict[int, Sequence[int]]]:
        """A message to fill in, which is ten times quicker, and the columns for each offset."""
        fields = "position", "velocity", "effort"
        marks = {
            name: np.full(len(columns.get(name, ())), -1e300 - 1e290 * i)
            for i, name in enumerate(fields)
        }
        data = self._message(JOINT_STATE, names, *marks.values())
        return data, {data.index(marks[name].tobytes()): each for name, each in columns.items()}

    def add(self, records: Records) -> None:
        times = records["time_ns"] + self._header.epoch_ns
        stamps = np.stack(np.divmod(times, 10**9), axis=1).astype("<u4").view(np.uint8)
        tables = []
        for array, channel, template, places in self._topics:
            table = np.tile(np.frombuffer(template, np.uint8), (len(records), 1))
            table[:, _STAMP] = stamps
            for at, columns in places.items():
                values: Floats = records[array][:, columns]
                table[:, at : at + 8 * len(columns)] = values.astype("<f8", order="C").view(
                    np.uint8
                )
            tables.append((channel, table))
        statuses = records[list(_STATUS_FIELDS)].tolist()
        for row, (time, fault) in enumerate(
            zip(times.tolist(), records["fault"].tolist(), strict=True)
        ):
            for channel, table in tables:
                self.writer.add_message(channel, time, table[row].tobytes(), time)
            status = bytearray(self._message(_STATUS, *statuses[row], _FAULT_NAMES.get(fault, "")))
            status[_STAMP] = stamps[row].tobytes()
            self.writer.add_message(self._status, time, bytes(status), time)


def convert(path: Path, out: Path, force: bool = False) -> int:
    """Gives the number of steps."""
    output, steps = Output(out, "mcap", inputs=[path], force=force), 0
    with path.open("rb") as file:
        try:
            header = recording.read_header(file)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        gaps = recording.Gaps(header)
        with output.writing() as partial, partial.open("wb") as target:
            converter = _Converter(target, header)
            for records in recording.read_pieces(file, header):
                converter.add(records)
                gaps.add(records["step"])
                steps += len(records)
            converter.writer.finish()  # type: ignore[no-untyped-call]
    if missing := gaps.found():
        warnings.warn(f"{path}: {recording.describe_gaps(missing)}", stacklevel=2)
    return steps
