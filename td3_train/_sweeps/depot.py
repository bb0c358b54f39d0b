"""Carries run folders between a sweep's folder and nodes that cannot see it.

Tune's own checkpoints would need storage that every node shares.
"""

import shutil
from itertools import count
from pathlib import Path
from typing import Any

import ray

from td3_serve._files import replacing
from td3_train._run import folder as run_folder
from td3_train._run.folder import EVENTS

_PIECE_BYTES = 32 << 20
# The checkpoint comes last, as in training: rows of metrics beyond it are dropped on resume.
_FILES = (
    run_folder.VERSIONS,
    run_folder.METRICS,
    EVENTS,
    run_folder.BEST,
    run_folder.CONFIG,
    run_folder.LATEST,
)
INCOMING = ".td3-incoming"


def _piece(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_PIECE_BYTES)


def _offsets(size: int) -> range:
    return range(0, max(size, 1), _PIECE_BYTES)


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _FILES if (folder / name).exists()}


def _put(path: Path, offset: int, piece: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(piece)


class Depot:
    """A Ray actor on the sweep's own node."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = count()
        self._leases: dict[str, int] = {}

    def lease(self, run: str) -> tuple[int, dict[str, int]]:
        """A number that outdates earlier attempts at this run, and the sizes of its files."""
        self._leases[run] = next(self._numbers)
        return self._leases[run], _sizes(self._folder / run)

    def read(self, run: str, name: str, offset: int) -> bytes:
        return _piece(self._folder / run / name, offset)

    def write(self, run: str, lease: int, name: str, offset: int, piece: bytes) -> None:
        _put(self._incoming(run, lease) / name, offset, piece)

    def commit(self, run: str, lease: int) -> None:
        incoming, folder = self._incoming(run, lease), self._folder / run
        names = list(_sizes(incoming))
        with run_folder.sole_writer(folder):
            # A folder with anything in it must have a checkpoint.
            for name in names if run_folder.holds_run(folder) else reversed(names):
                with replacing(folder / name) as partial:
                    shutil.move(incoming / name, partial)

    def _incoming(self, run: str, lease: int) -> Path:
        if lease != self._leases[run]:
            raise PermissionError(f"a later attempt has taken over {run}")
        return self._folder / INCOMING / str(lease)


class Copy:
    """A run's working copy on another node."""

    def __init__(self, depot: Any, run: str, folder: Path) -> None:
        self._depot, self._run, self._folder = depot, run, folder
        self._lease, sizes = ray.get(depot.lease.remote(run))
        for name, size in sizes.items():
            for offset in _offsets(size):
                _put(folder / name, offset, ray.get(depot.read.remote(run, name, offset)))

    def send(self, config: bytes) -> None:
        """`config` is its config.toml as it must read at home."""
        write, own = self._depot.write, (self._run, self._lease)
        for name, size in (_sizes(self._folder) | {run_folder.CONFIG: 1}).items():
            for offset in _offsets(size):
                piece = config if name == run_folder.CONFIG else _piece(self._folder / name, offset)
                ray.get(write.remote(*own, name, offset, piece))
        ray.get(self._depot.commit.remote(*own))
