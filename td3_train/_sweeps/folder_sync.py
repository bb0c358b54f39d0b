"""Brings trials' warnings to the sweep, and run folders to and from nodes that cannot see them.

Ray's object store does the sending. Ray's own checkpoints would need storage that all nodes share.
"""

from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.files import replacing
from td3_train._run.folder import FILES, LATEST, holds_run, sole_writer

# By name. Ray sends arrays of any size, unlike bytes.
Files = dict[str, NDArray[np.uint8]]


def read_run(folder: Path) -> Files:
    return {n: np.fromfile(folder / n, np.uint8) for n in FILES if (folder / n).exists()}


def write_run(folder: Path, files: Files) -> None:
    with sole_writer(folder):
        # The checkpoint comes last, as in training: rows of metrics beyond it are dropped on
        # resume. But a folder with anything in it must have one.
        for name in sorted(files, key=lambda name: name == LATEST, reverse=not holds_run(folder)):
            with replacing(folder / name) as partial:
                files[name].tofile(partial)


class FolderSync:
    """A Ray actor on the sweep's own node."""

    def __init__(self) -> None:
        self._attempts, self._warnings = Counter[Path](), list[str]()

    def load(self, run: Path, data: list[Path]) -> tuple[int, Files, list[NDArray[np.uint8]]]:
        """A number that outdates earlier attempts, the run's files, and a new run's data."""
        self._attempts[run] += 1
        logs = [] if holds_run(run) else [np.fromfile(file, np.uint8) for file in data]
        return self._attempts[run], read_run(run), logs

    def store(self, run: Path, attempt: int, files: Files) -> None:
        if attempt == self._attempts[run]:
            write_run(run, files)

    def warn(self, message: str) -> None:
        self._warnings.append(message)

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken
