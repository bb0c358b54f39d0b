"""Logged transitions, from a mapping of arrays."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Floats, as_floats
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
# Beside an array of observations, these are a simulator's states.
_SECOND_CHOICES = {"state", "states", "next_state", "next_states"}


def _our_name(key: str) -> str | None:
    head, dot, term = key.strip().replace("/", ".").partition(".")
    return name + dot + term if (name := _OUR_NAME.get(head.lower())) else None


def is_column(key: str) -> bool:
    return _our_name(key) is not None


def term_sizes(arrays: Mapping[str, Any], column: str) -> dict[str, int]:
    """Of "obs" or "action". One that has no terms has the one name ""."""
    keys = sorted(arrays, key=lambda each: each.lower() not in _SECOND_CHOICES)  # the last counts
    names = {key: (_our_name(key) or "").partition(".") for key in keys}
    sizes = {
        term: math.prod(np.shape(arrays[key])[1:])
        for key, (head, _, term) in names.items()
        if head == column
    }
    if not sizes:
        raise UsageError(f"there is no array {column!r}, only {listing(arrays)}")
    return sizes


class _Columns:
    """Arrays by our names. A Dict's terms are nested, or named `obs.TERM` and `action.TERM`."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._given = list(arrays)
        self._found: dict[str, Any] = {}
        for key in sorted(arrays, key=lambda each: each.lower() in _SECOND_CHOICES):
            if (name := _our_name(key)) and not (key.lower() in _SECOND_CHOICES and self.has(name)):
                self._add(name, arrays[key])
        self.count = len(np.atleast_1d(self._column("reward")))

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for key, part in value.items():
                self._add(f"{name}.{key}", part)
        elif self._found.setdefault(name, value) is not value:
            twice = listing(key for key in self._given if _our_name(key) == name)
            raise UsageError(f"two arrays both hold {name!r}: {twice}")

    def has(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self._found)

    def _column(self, name: str) -> Floats:
        if name not in self._found:
            raise UsageError(f"there is no array {name!r}, only {listing(self._given)}")
        return as_floats(self._found[name], repr(name))

    def rows(self, name: str, width: int) -> Floats:
        array = self._column(name)
        if array.shape[:1] != (self.count,) or array.size != self.count * width:
            hint = ". Give one row for each step, episode after episode" * (array.ndim > 2)
            raise UsageError(
                f"{name!r} has the shape {array.shape}, not ({self.count}, {width}){hint}"
            )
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
        is_done = columns.flags("done") & ~terminated if columns.has("done") else terminated & False
        return terminated, is_done if truncated is None else is_done | truncated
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
    reward, rows = columns.rows("reward", 1)[:, 0], np.arange(columns.count)
    if columns.has("next_obs") or not columns.has("truncated"):
        next_obs = columns.observations("next_obs", interface)
        return Steps.of(rows, obs, action, reward, next_obs, *_endings(columns))
    # As in D4RL. Nothing is learnt from what follows a termination, and a time limit's is lost.
    terminated, truncated = _endings(columns)
    is_lost = (truncated | (rows == rows[-1])) & ~terminated
    if is_lost.all():
        raise UsageError("there is no array 'next_obs', and no row goes on in the next")
    next_obs = obs[np.minimum(rows + ~terminated, rows[-1])]
    is_cut = np.append(is_lost[1:], False) & ~terminated
    log = Steps.of(rows, obs, action, reward, next_obs, terminated, is_cut)
    return log.only(np.flatnonzero(~is_lost))


def fingerprints(log: Steps) -> dict[str, str]:
    """The same for the same transitions, whatever file they came in."""
    parts = {"moves": (log.obs, log.action, log.next_obs), "outcomes": (log.reward, log.terminated)}
    digests = {name: hashlib.sha256() for name in parts}
    for name, columns in parts.items():
        for column in columns:
            digests[name].update(np.ascontiguousarray(column).data)
    return {name: digest.hexdigest() for name, digest in digests.items()}
