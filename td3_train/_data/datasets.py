"""Logged transitions, from a .npz file or a mapping of arrays."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._errors import UsageError, listing
from td3_serve._observation import Floats, as_floats
from td3_train._arrays import HOST
from td3_train._envs.batch import Steps
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import leaves

# Our name for each column, then those of D4RL, Minari and Stable-Baselines3.
_COLUMNS = {
    "obs": ("obs", "observations", "observation", "states", "state"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observations", "next_observation", "next_states", "next_state"),
    "terminated": ("terminated", "terminals", "terminations", "terminal"),
    "truncated": ("truncated", "timeouts", "truncations", "timeout"),
    "done": ("done", "dones"),
}
_OUR_NAME = {alias: name for name, aliases in _COLUMNS.items() for alias in aliases}


class _Columns:
    """Arrays by our names. A Dict's terms are nested, or named `obs.TERM` and `action.TERM`."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._given = list(arrays)
        self._found: dict[str, Any] = {}
        for key in arrays:
            head, dot, term = key.strip().replace("/", ".", 1).partition(".")
            if name := _OUR_NAME.get(head.lower()):
                self._add(name + dot + term, arrays[key])
        self.count = len(np.atleast_1d(self._column("reward")))

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for key, part in value.items():
                self._add(f"{name}.{key}", part)
        elif self._found.setdefault(name, value) is not value:
            raise UsageError(f"two arrays both hold {name!r}")

    def has(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self._found)

    def _column(self, name: str) -> Floats:
        if name not in self._found:
            raise UsageError(f"there is no array {name!r}, only {listing(self._given)}")
        return as_floats(self._found[name], repr(name))

    def rows(self, name: str, width: int) -> Floats:
        array = self._column(name)
        if array.shape[:1] != (self.count,) or array.size != self.count * width:
            raise UsageError(f"{name!r} has the shape {array.shape}, not ({self.count}, {width})")
        array = array.reshape(self.count, width)
        if not np.isfinite(array).all():
            row = np.flatnonzero(~np.isfinite(array).all(axis=1))[0]
            raise UsageError(f"{name!r} is NaN or infinite in row {row}")
        return array

    def flags(self, name: str) -> NDArray[np.bool_]:
        values = self.rows(name, 1)[:, 0]
        if not np.isin(values, (0, 1)).all():
            raise UsageError(f"{name!r} must hold only true and false, or 1 and 0")
        return values.astype(bool)

    def observations(self, name: str, interface: Interface) -> Floats:
        logged = interface.exported
        whole, terms = logged.observations, logged.stored_observations.terms
        if name in self._found or not terms:
            rows = logged.reader.rows(self.rows(name, whole.size), self.count, HOST)
        else:
            rows = np.hstack([self.rows(f"{name}.{term}", size) for term, size in terms])
        return interface.wrapped_rows(rows)  # type: ignore[no-any-return]

    def actions(self, interface: Interface) -> Floats:
        logged = interface.exported.actions
        if logged.terms and isinstance(self._found.get("action"), tuple):
            self._add("action", dict(leaves(self._found.pop("action"))))
        if "action" in self._found or not logged.terms:
            rows = self.rows("action", logged.size)
        else:
            rows = np.hstack([self.rows(f"action.{t.name}", t.size) for t in logged.terms])
        return interface.wrapped_actions(rows)  # type: ignore[no-any-return]


def _endings(columns: _Columns) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    truncated = columns.flags("truncated") if columns.has("truncated") else None
    if columns.has("terminated") or not columns.has("done"):
        terminated = columns.flags("terminated")
        if truncated is None:
            truncated = (
                columns.flags("done") & ~terminated if columns.has("done") else terminated & False
            )
        return terminated, truncated
    if truncated is None:
        raise UsageError(
            "'done' does not tell a failure from a time limit, and they are learnt differently. "
            "Give 'terminated' and 'truncated'"
        )
    return columns.flags("done") & ~truncated, truncated


def read_transitions(arrays: Mapping[str, Any], interface: Interface) -> Steps:
    columns = _Columns(arrays)
    if columns.count == 0:
        raise UsageError("there are no transitions")
    obs, action = (
        columns.observations("obs", interface),
        columns.actions(interface),
    )
    reward, next_obs = columns.rows("reward", 1)[:, 0], columns.observations("next_obs", interface)
    return Steps.of(np.arange(columns.count), obs, action, reward, next_obs, *_endings(columns))


def fingerprint(log: Steps) -> str:
    """The same for the same transitions, whatever file they came in."""
    digest = hashlib.sha256()
    for column in (log.obs, log.action, log.reward, log.next_obs):
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def load_transitions(path: Path, interface: Interface) -> Steps:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > HOST.free_memory():
            raise UsageError(f"its arrays take {size / 1e9:,.1f} GB, more than is free")
        with np.load(path, allow_pickle=False) as arrays:
            return read_transitions(arrays, interface)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise UsageError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Save it with numpy.savez"
        ) from None
