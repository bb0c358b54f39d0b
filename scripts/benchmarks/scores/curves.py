"""The record of finished runs: rows of CSV with the return and the time at each evaluation."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from td3_serve._shared.files import write_atomically

EVAL_EVERY = 10_000


class Run(NamedTuple):
    # A preset, or a peer's algorithm.
    learner: str
    env: str
    seed: int


class Curve(NamedTuple):
    """After EVAL_EVERY steps, after twice as many, and so on."""

    returns: list[float]
    # Since the start. Empty for a run that was not timed on the record's processor.
    seconds: list[float]


Curves = dict[Run, Curve]


def read(path: Path) -> Curves:
    curves: Curves = {}
    _, *rows = csv.reader(path.read_text().splitlines()) if path.exists() else [[]]
    for learner, env, seed, measure, *cells in rows:
        curve = curves.setdefault(Run(learner, env, int(seed)), Curve([], []))
        getattr(curve, measure).extend(float(cell) for cell in cells if cell)
    return curves


def add(path: Path, run: Run, curve: Curve, lock: Path) -> None:
    with FileLock(lock):
        _write(path, read(path) | {run: curve})


def _write(path: Path, curves: Curves) -> None:
    longest = max(len(curve.returns) for curve in curves.values())
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*Run._fields, "measure", *(EVAL_EVERY * (i + 1) for i in range(longest))])
    for run, curve in sorted(curves.items()):
        for measure, values in zip(curve._fields, curve, strict=True):
            if values:
                writer.writerow(
                    [*run, measure, *map(round, values), *[""] * (longest - len(values))]
                )
    write_atomically(path, text.getvalue().encode())
