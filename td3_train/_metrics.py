"""A run's metrics, as CSV and as TensorBoard events. docs/run-folder.md explains each."""

import csv
import io
import statistics
import time
from collections import defaultdict
from pathlib import Path

from td3_serve._errors import UsageError
from td3_serve._files import write_atomically
from td3_serve._text import as_text, delimiter_of
from td3_train._run_folder import METRICS

COLUMNS = (
    *("step", "time", "episodes", "updates", "steps_per_second", "episode_return"),
    *("episode_length", "critic_loss", "actor_loss", "optimistic_actor_loss", "q_value"),
    *("eval_return", "eval_return_std", "eval_length", "eval_capped"),
)
EVENTS = "tensorboard/events.out.tfevents.td3"

Row = dict[str, float]


def read_metrics(folder: Path) -> list[Row]:
    """Also after a spreadsheet has saved the file. A row that a crash cut short is left out."""
    path = folder / METRICS
    with path.open("rb") as raw, as_text(raw) as file:
        lines = [line for line in file.read().rstrip("\0").splitlines() if line.strip(",;\t ")]
    delimiter = delimiter_of(lines[0].replace('"', "") if lines else "")
    header, *records = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)) or [[]]
    names = [name.strip().lower() for name in header]
    if "step" not in names:
        raise UsageError(f"{path} has no column 'step' in its first line")
    if records and len(records[-1]) < len(names):
        records.pop()
    rows = []
    for number, record in enumerate(records, start=2):
        cells = {
            n: c.strip() for n, c in zip(names, record, strict=False) if n in COLUMNS and c.strip()
        }
        try:
            if len(record) > len(names) and any(record[len(names) :]):
                raise ValueError("it has more cells than the header")
            # Beside another separator, a comma is the decimal mark.
            row = {
                n: float(c if delimiter == "," else c.replace(",", ".")) for n, c in cells.items()
            }
            if not row.get("step", 0.5).is_integer():
                raise ValueError("its step is not a whole number")
        except ValueError as error:
            raise UsageError(f"{path}, row {number}: {error}") from None
        rows.append(row)
    return rows


def _line(row: Row) -> str:
    def cell(name: str) -> str:
        value = row.get(name)
        return "" if value is None else f"{value:.0f}" if value == round(value) else f"{value:.13g}"

    return ",".join(map(cell, COLUMNS)) + "\n"


def _events(rows: list[Row], first: bool) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    writer = RecordWriter(file)
    if first:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=row.get("time", 0), step=int(row["step"]))
        for name in COLUMNS[2:]:
            if name in row:
                event.summary.value.add(tag=name, simple_value=row[name])
        writer.write(event.SerializeToString())
    return file.getvalue()


class Metrics:
    """Averages what it is given until each `write`. Rows past `step` were lost, and are dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        self._csv, self._events = folder / METRICS, folder / EVENTS
        self._pending: defaultdict[str, list[float]] = defaultdict(list)
        self._since = step, time.monotonic()
        rows = [r for r in read_metrics(folder) if r["step"] <= step] if self._csv.exists() else []
        write_atomically(self._csv, (",".join(COLUMNS) + "\n" + "".join(map(_line, rows))).encode())
        write_atomically(self._events, _events(rows, first=True))

    @property
    def written_at(self) -> int:
        return self._since[0]

    def add(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._pending[name].append(value)

    def write(self, step: int, episodes: int, updates: int) -> None:
        row: Row = {
            "step": step,
            "time": round(time.time(), 3),
            "episodes": episodes,
            "updates": updates,
        }
        now = time.monotonic()
        if step > self._since[0]:
            row["steps_per_second"] = round((step - self._since[0]) / (now - self._since[1]), 2)
        row |= {name: statistics.fmean(values) for name, values in self._pending.items()}
        self._pending.clear()
        self._since = step, now
        for path, data in (
            (self._csv, _line(row).encode()),
            (self._events, _events([row], first=False)),
        ):
            try:
                with path.open("ab") as file:
                    file.write(data)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
