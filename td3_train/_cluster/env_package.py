"""Takes a user's env, with the files beside it, to nodes that share no folder with this one."""

import functools
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from td3_serve._shared.errors import UsageError
from td3_train._cluster.session import is_private, session_folder, this_node
from td3_train._cluster.tasks import result_of
from td3_train._envs.make import split_file
from td3_train._run import folder as run_folder

_MOST_BYTES, _MOST_FILES = 100_000_000, 10_000
# A folder with one of these is a Python environment, a run or a sweep.
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", run_folder.LATEST, run_folder.SWEEP}


def _home_of(env: str) -> Path | None:
    """The folder with the env's code, unless that is installed."""
    if file := split_file(env):
        if not file[0].is_file():
            raise UsageError(f"there is no env file {file[0]}")
        return file[0].parent
    top = env.rpartition(":")[0].partition(".")[0]
    return Path.cwd() if top and (Path(top).is_dir() or Path(f"{top}.py").is_file()) else None


def _sources(folder: Path) -> Iterator[Path]:
    for place, folders, files in os.walk(folder, followlinks=True):
        if place != str(folder) and _NOT_SOURCE.intersection(folders + files):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        paths = (Path(place, name) for name in files if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _pack(folder: Path, but: Collection[Path]) -> dict[str, tuple[bytes, int]]:
    paths, size = [], 0
    for path in _sources(folder):
        if path not in but:
            paths.append(path)
            size += path.stat().st_size
        if size > _MOST_BYTES or len(paths) > _MOST_FILES:
            raise UsageError(
                f"{folder} is sent to the other nodes with the env, and holds more than "
                f"{_MOST_BYTES // 10**6} MB or {_MOST_FILES:,} files. Give the env a folder of its "
                "own, or install it on each node"
            )
    return {str(p.relative_to(folder)): (p.read_bytes(), p.stat().st_mode) for p in paths}


@functools.cache
def _unpacked(files: "ray.ObjectRef[Any]") -> Path:
    """Once in each process."""
    folder = Path(tempfile.mkdtemp(prefix="td3-env-", dir=session_folder()))
    for name, (data, mode) in result_of(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        (folder / name).chmod(mode & 0o700)
    return folder


@dataclass(frozen=True)
class EnvPackage:
    env: str
    node: str
    working_folder: Path
    files: "ray.ObjectRef[Any] | None"

    @classmethod
    def of(cls, env: str, but: Collection[Path] = ()) -> "EnvPackage":
        """`env` is an absolute name. The files `but` stay here."""
        home = _home_of(env)
        files = None if home is None or is_private() else ray.put(_pack(home, but))
        return cls(env, this_node(), Path.cwd(), files)

    @property
    def is_at_home(self) -> bool:
        return this_node() == self.node

    def open(self) -> str:
        """Moves this process to the folder that the env expects, and gives its name there."""
        if self.is_at_home:
            os.chdir(self.working_folder)
        elif self.files is not None:
            os.chdir(folder := _unpacked(self.files))
            # Ray adds the first node's working folder, whose path may mean something else here.
            sys.path[:] = [path for path in sys.path if Path(path) != self.working_folder]
            if file := split_file(self.env):
                return f"{folder / file[0].name}:{file[1]}"
        return self.env
