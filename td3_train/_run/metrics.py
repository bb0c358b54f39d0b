"""A run's metrics, as CSV and as TensorBoard events. docs/run-folder.md explains each."""

import csv
import io
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from td3_serve._shared.errors import UsageError, printable
from td3_serve._shared.files import write_atomically
from td3_serve._shared.text import as_text, delimiter_of
from td3_train._envs.batch import Steps
from td3_train._envs.info import MOST_NAMES, InfoMeans
from td3_train._evaluate.episodes import Evaluation
from td3_train._run.folder import EVENTS, METRICS
from td3_train._run.live_folder import LiveFolder

if TYPE_CHECKING:
    from td3_train._learn.losses import Losses

COLUMNS = (
    *("step", "time", "episodes", "updates", "steps_per_second", "episode_return"),
    *("episode_length", "critic_loss", "actor_loss", "optimistic_actor_loss", "q_value"),
    *("eval_return", "eval_return_std", "eval_length", "eval_capped"),
)
# Before the names in the env's `info`. They also keep a spreadsheet from taking one for a formula.
_INFO_PREFIXES = ("info/", "eval_info/")

Row = dict[str, float]


def _own_names(header: Sequence[str]) -> list[str | None]:
    """None for a column that the user has added. Its name may be one of ours in another case."""
    names = [heading.strip() for heading in header]
    names = [name.lower() if name.lower() in set(COLUMNS) - set(names) else name for name in names]
    return [name if name in COLUMNS or name.startswith(_INFO_PREFIXES) else None for name in names]


def _read(path: Path) -> tuple[list[str], list[tuple[Row, list[str]]]]:
    """The header, and each row's metrics and cells. A row that a crash cut short is left out."""
    with path.open("rb") as raw, as_text(raw, "surrogateescape") as file:
        text = file.read().rstrip("\0")
    delimiter = delimiter_of(text.lstrip(",;\t \n").partition("\n")[0].replace('"', ""))
    table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header, *records = [cells for cells in table if "".join(cells).strip(",;\t ")] or [[]]
    names = _own_names(header)
    if "step" not in names:
        raise UsageError(f"{path} has no column 'step' in its first line")
    if records and any(names[len(records[-1]) :]):
        records.pop()
    rows = []
    for number, record in enumerate(records, start=2):
        cells = {n: c.strip() for n, c in zip(names, record, strict=False) if n and c.strip()}
        try:
            if any(record[len(names) :]):
                raise ValueError("it has more cells than the header")
            # Beside another separator, a comma is the decimal mark.
            row = {
                n: float(c if delimiter == "," else c.replace(",", ".")) for n, c in cells.items()
            }
            if not row.get("step", 0.5).is_integer():
                raise ValueError("its step is not a whole number")
        except ValueError as error:
            raise UsageError(f"{path}, row {number}: {error}") from None
        rows.append((row, record))
    return header, rows


def read_metrics(folder: Path) -> list[Row]:
    """Also after a spreadsheet has saved the file."""
    return [row for row, _ in _read(folder / METRICS)[1]]


def _cells(names: Sequence[str | None], row: Row, users: Sequence[str] = ()) -> list[str]:
    def cell(place: int, name: str | None) -> str:
        if name is None:
            return "".join(users[place : place + 1])
        value = row.get(name)
        return "" if value is None else f"{value:.0f}" if value % 1 == 0 else f"{value:.13g}"

    return [cell(*each) for each in enumerate(names)]


def _as_csv(records: Iterable[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(records)
    return text.getvalue().encode(errors="surrogateescape")


def _events(rows: list[Row], first: bool) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = io.BytesIO()
    writer = RecordWriter(file)
    if first:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=row.get("time", 0), step=int(row["step"]))
        for name in sorted(row.keys() - {"step", "time"}):
            event.summary.value.add(tag=name, simple_value=row[name])
        writer.write(event.SerializeToString())
    return file.getvalue()


def _named(prefix: str, means: dict[str, float]) -> Row:
    """Without the characters by which another separator would be recognised."""
    plain = str.maketrans(',;"|', "____")
    return {
        prefix + printable(name)[:100].translate(plain).strip(): mean
        for name, mean in means.items()
    }


def _append(name: str, data: bytes, folder: Path) -> None:
    try:
        with (folder / name).open("ab") as file:
            file.write(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder / name)) from None


class Metrics:
    """Averages what it is given until each `write`. Rows past `step` were lost, and are dropped."""

    def __init__(self, folder: LiveFolder, step: int) -> None:
        self._folder = folder
        self._pending: defaultdict[str, list[float]] = defaultdict(list)
        self._unread: Losses | None = None
        self._info, self._evaluation = InfoMeans(), Row()
        self._since = step, time.monotonic()
        folder.write(self._start)

    def _start(self, folder: Path) -> None:
        rows = self._rewrite(self.written_at, COLUMNS, folder)
        write_atomically(folder / EVENTS, _events(rows, first=True))

    def _rewrite(self, step: int, needed: Iterable[str], folder: Path) -> list[Row]:
        """With these columns too. The user's own stay."""
        path = folder / METRICS
        header, rows = _read(path) if path.exists() else ([], [])
        header = [name or own for name, own in zip(_own_names(header), header, strict=True)]
        header += [name for name in needed if name not in header]
        self._names = _own_names(header)
        rows = [(row, cells) for row, cells in rows if row["step"] <= step]
        write_atomically(path, _as_csv([header, *(_cells(self._names, *each) for each in rows)]))
        return [row for row, _ in rows]

    @property
    def written_at(self) -> int:
        return self._since[0]

    def add_steps(self, steps: Steps, episodes: Iterable[tuple[float, int]]) -> None:
        if steps.info:
            self._info.add(steps.info, steps.ended)
        for earned, length in episodes:
            self._pending["episode_return"].append(earned)
            self._pending["episode_length"].append(length)

    def add_losses(self, losses: "Losses | None") -> None:
        """They are read one step later, when the next actions have waited for a GPU anyway."""
        earlier, self._unread, pending = self._unread, losses, self._pending
        if earlier is None:
            return
        pending["critic_loss"].append(earlier.critic)
        pending["q_value"].append(earlier.q_value)
        if earlier.actor is not None:
            pending["actor_loss"].append(earlier.actor)
        if earlier.optimistic_actor is not None:
            pending["optimistic_actor_loss"].append(earlier.optimistic_actor)

    def add_evaluation(self, result: Evaluation) -> None:
        self._evaluation = _named("eval_info/", result.info) | {
            "eval_return": result.mean_return,
            "eval_return_std": result.std_return,
            "eval_length": statistics.fmean(result.lengths),
            "eval_capped": result.capped,
        }

    def write(self, step: int, episodes: int, updates: int) -> None:
        self.add_losses(None)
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
        row |= _named("info/", self._info.means()) | self._evaluation
        self._pending.clear()
        self._info, self._evaluation, self._since = InfoMeans(), {}, (step, now)
        room = max(len(COLUMNS) + 2 * MOST_NAMES - len(self._names), 0)
        if new := [name for name in row if name not in self._names][:room]:
            self._folder.write(partial(self._rewrite, step, new))
        row = {name: value for name, value in row.items() if name in self._names}
        self._folder.write(partial(_append, METRICS, _as_csv([_cells(self._names, row)])))
        self._folder.write(partial(_append, EVENTS, _events([row], first=False)))
