"""The checkpoint file: safetensors, with JSON in its header. docs/run-folder.md specifies it."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from td3_serve._shared.errors import UsageError
from td3_serve._shared.files import replacing
from td3_train._config.schema import BEFORE_THE_SETTING, Config
from td3_train._errors import CheckpointError, newer_content, newer_format
from td3_train._run.migration import from_version_1

FORMAT_VERSION = 2

Arrays = dict[str, NDArray[Any]]


def within(group: str, arrays: Arrays) -> Arrays:
    return {f"{group}.{name}": array for name, array in arrays.items()}


def _fingerprint(array: NDArray[Any]) -> int:
    described = zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, described)


def _seal(document: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def write_checkpoint(path: Path, state: Mapping[str, Any], arrays: Arrays) -> None:
    """If this fails, the file that was there stays as it was."""
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    document = {
        "format_version": FORMAT_VERSION,
        "state": state,
        "arrays": {name: _fingerprint(array) for name, array in arrays.items()},
    }
    header = json.dumps({**document, "crc32": _seal(document)}, sort_keys=True)
    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # by the user's umask, which safetensors passes over
            save_file(arrays, partial, {"td3": header})
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        kept = "The last good checkpoint is kept. " if path.exists() else ""
        raise CheckpointError(
            f"{path} could not be written: {cause}. {kept}Check the disk's free space"
        ) from None


def _read_config(path: Path, settings: Mapping[str, Any]) -> Config:
    """They have passed their checksum, so what does not fit is no damage."""
    try:
        return Config.model_validate({**BEFORE_THE_SETTING, **settings})
    except ValidationError as error:
        name = next(map(str, error.errors()[0]["loc"]), None)
        unknown = f"setting {name} = {settings[name]!r}" if name else "mix of settings"
        raise CheckpointError(newer_content(path, unknown)) from None


class Checkpoint:
    """An open file. Arrays are read one by one, so that a buffer is not held twice."""

    def __init__(self, path: Path, file: Any) -> None:
        self._file = file
        header = (file.metadata() or {}).get("td3")
        if header is None:
            raise CheckpointError(f"{path} is not a td3 checkpoint, or its header is damaged")
        document = json.loads(header)
        crc32 = document.pop("crc32", None)
        if (version := document["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(newer_format(path, "checkpoint", version, FORMAT_VERSION))
        if crc32 != _seal(document):
            raise ValueError("its settings fail their checksum")
        self._fingerprints: dict[str, int] = document["arrays"]
        self.names = frozenset(self._fingerprints)
        self._version, self._migrated = version, Arrays()
        self.state: dict[str, Any] = document["state"]
        self.config = _read_config(path, self.state["config"])

    def verify_arrays(self) -> None:
        for name, fingerprint in self._fingerprints.items():
            if _fingerprint(self[name]) != fingerprint:
                raise ValueError(f"{name} fails its checksum")

    def migrate(self) -> None:
        if self._version == 1:
            self._migrated = from_version_1(self)
            self.names |= self._migrated.keys()

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.array(
            self._migrated[name] if name in self._migrated else self._file.get_tensor(name)
        )

    def group(self, group: str) -> Arrays:
        names = (name for name in self.names if name.startswith(f"{group}."))
        return {name.removeprefix(f"{group}."): self[name] for name in names}

    def groups(self, *groups: str) -> Arrays:
        """By their whole names."""
        return {name: self[name] for name in self.names if name.partition(".")[0] in groups}

    def fill(self, arrays: Arrays) -> None:
        """Overwrite each array with the stored one of its name."""
        for name, array in arrays.items():
            stored = self[name]
            if stored.shape != array.shape:
                raise ValueError(f"{name} has the shape {stored.shape} instead of {array.shape}")
            array[...] = stored


@contextmanager
def _opened(path: Path) -> Iterator[Checkpoint]:
    """What is missing or misshapen in it is a CheckpointError, so the block should only read it."""
    if not path.is_file():
        raise CheckpointError(f"there is no checkpoint {path}")
    with path.open("rb") as raw:
        if path.suffix != ".safetensors" and raw.read(9)[8:] != b"{":
            raise CheckpointError(
                f"{path} is no checkpoint, which is a .safetensors file. A policy file is for "
                "td3_serve.Policy: to go on training, give its run's folder"
            )
    try:
        with safe_open(path, "np") as file:
            yield Checkpoint(path, file)
    except UsageError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"the checkpoint {path} is damaged ({error}). Restore it from a copy; "
            "td3 does not start anew in its place"
        ) from None


@contextmanager
def open_checkpoint(path: Path, verified: bool = True) -> Iterator[Checkpoint]:
    """Verified as a whole before the block, unless that has just been done."""
    with _opened(path) as checkpoint:
        if verified:
            checkpoint.verify_arrays()
        checkpoint.migrate()
        yield checkpoint


def read_state(path: Path) -> dict[str, Any]:
    with _opened(path) as checkpoint:
        return checkpoint.state


def read_header(path: Path) -> tuple[int, Config]:
    """The steps so far and the settings, without reading any array."""
    with _opened(path) as checkpoint:
        return checkpoint.state["steps"], checkpoint.config
