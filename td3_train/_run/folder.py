"""The folder that holds one run. docs/run-folder.md describes its files."""

import json
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from filelock import FileLock, Timeout

from td3_serve._shared.errors import UsageError
from td3_serve._shared.files import write_atomically

CONFIG = "config.toml"
VERSIONS = "versions.json"
METRICS = "metrics.csv"
LATEST = "latest.safetensors"
BEST = "best.safetensors"
EVENTS = "tensorboard/events.out.tfevents.td3"
FILES = LATEST, BEST, CONFIG, VERSIONS, METRICS, EVENTS
LOCK = ".lock"
# In a folder of runs.
SWEEP = "sweep.json"
# How the files begin that a new run would replace, though they do not show a run.
RUN_FILES = {VERSIONS: rb'\[\s*\{\s*"from_step"'}

_PACKAGES = ("td3", "torch", "numpy", "gymnasium", "safetensors", "onnx", "onnxruntime", "mujoco")


def default_folder(name: str) -> Path:
    return Path("runs", re.sub(r"[^\w.-]+", "-", name))


def holds_run(folder: Path) -> bool:
    """A config.toml counts, so that a new run never overwrites a user's own."""
    return any((folder / name).exists() for name in (LATEST, BEST, METRICS, CONFIG))


def expect_run(folder: Path) -> None:
    if (folder / SWEEP).exists():
        raise UsageError(
            f"{folder} is a sweep. Give one of the run folders in it, which its trials.csv ranks"
        )
    if not holds_run(folder):
        cause = "holds no run" if folder.is_dir() else "does not exist"
        raise UsageError(f"{folder} {cause}. Give the folder that `td3 train --out` wrote")


def is_training_output(path: Path) -> bool:
    """Whether this is a run folder or a checkpoint, rather than a policy file."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a run folder or a policy file")
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(32)[8:].startswith(b'{"__metadata__"')


def locate(folder: Path, wanted: str | None) -> tuple[str, Path]:
    """A run's checkpoint: unless told otherwise the best, or the latest while there is no best."""
    if folder.is_file():
        if wanted:
            raise UsageError(f"--checkpoint chooses within a run folder, and {folder} is a file")
        return "given", folder
    expect_run(folder)
    paths = {"best": folder / BEST, "latest": folder / LATEST}
    name = wanted or ("best" if paths["best"].exists() else "latest")
    if name not in paths:
        raise UsageError(f"the checkpoint is 'best' or 'latest', not {name!r}")
    if name == "best" and not paths[name].exists():
        raise UsageError(f"{folder} has not been evaluated yet. Use --checkpoint latest")
    return name, paths[name]


@contextmanager
def sole_writer(folder: Path, place: Path | None = None) -> Iterator[None]:
    """The system releases the lock when its process ends, also by `kill -9`.

    `place` is another way to the folder, which stays right when that is moved.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock((place or folder) / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"another process is training in {folder}. Stop it, or choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def expect_no_foreign_files(folder: Path, own: Mapping[str, bytes]) -> None:
    """Before a new run or sweep. `own` has a pattern for how each file begins if td3 wrote it."""
    for name, start in own.items():
        if (path := folder / name).is_file():
            with path.open("rb") as file:
                if re.match(start, file.read(1 << 16), re.DOTALL):
                    continue
        if os.path.lexists(path):
            raise UsageError(
                f"that would overwrite {path}, which td3 did not write. Move it, or choose "
                "another --out"
            )


def _is_half_a_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return start[8:].startswith(b'{"__metadata__"') or not start.strip(b"\0")


def remove_leftovers(folder: Path) -> None:
    """What a killed writer left half-written: ours, and safetensors' own temporary files."""
    names = CONFIG, VERSIONS, METRICS, LATEST, BEST
    for pattern in (*(f".{name}.*.partial" for name in names), "tensorboard/.*.td3.*.partial"):
        for leftover in folder.glob(pattern):
            leftover.unlink()
    for leftover in folder.glob(".tmp??????"):
        if leftover.is_file() and _is_half_a_checkpoint(leftover):
            leftover.unlink()


def record_versions(folder: Path, step: int) -> None:
    """Adds an entry whenever the run starts or resumes with other versions than before."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    try:
        history = list(json.loads((folder / VERSIONS).read_bytes()))
        if history[-1]["versions"] == versions:
            return
    except (OSError, ValueError, LookupError, TypeError):
        history = []
    history.append({"from_step": step, "versions": versions})
    write_atomically(folder / VERSIONS, json.dumps(history, indent=2).encode() + b"\n")
