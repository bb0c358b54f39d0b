"""A run's first steps in a few envs. The export checks a spec against them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from td3_serve._observation import Doubles, Floats
from td3_train._arrays import HOST, Indices, Rows, device_of
from td3_train._envs.batch import Steps

_ENVS, _MOST_ROWS, _MOST_NUMBERS = 4, 1024, 1 << 16
# An env is about to begin an episode, is in one whose start is kept, or in another.
_FRESH, _FOLLOWED, _LOST = range(3)
_ROWS, _PHASES = "statistics.first_steps", "statistics.first_steps_phases"


class Recorded(NamedTuple):
    """One episode from its start: what the actor observed, and the action that followed."""

    observations: Doubles
    actions: Doubles


class FirstSteps:
    """A row is the env, whether an episode begins, the actor's observation and the action."""

    def __init__(self, observations: int, actions: int) -> None:
        self._size, width = observations, 2 + observations + actions
        self._left = min(_MOST_ROWS, max(_MOST_NUMBERS // width, 4 * _ENVS))
        self._rows: Floats = np.zeros((0, width), np.float32)
        self._phases = np.full(_ENVS, _FRESH)
        # They stay on their device until a checkpoint needs them.
        self._waiting: list[tuple[Indices, Indices, Rows, Rows]] = []

    def add(self, steps: Steps) -> None:
        if self._left <= 0:
            return
        rows = np.flatnonzero(steps.envs < _ENVS)
        phases = self._phases[envs := steps.envs[rows]]
        self._phases[envs] = np.where(steps.ended[rows], _FRESH, phases.clip(_FOLLOWED))
        if np.count_nonzero(is_kept := phases != _LOST):
            kept = device_of(steps.obs).put(rows[is_kept])
            parts = steps.obs[kept, : self._size], steps.action[kept]
            self._waiting.append((envs[is_kept], phases[is_kept] == _FRESH, *parts))
            self._left -= len(kept)

    def end(self, envs: Indices) -> None:
        self._phases[envs[envs < _ENVS]] = _FRESH

    def lose(self, envs: Indices) -> None:
        """These are in episodes whose start was not seen."""
        self._phases[envs[envs < _ENVS]] = _LOST

    def arrays(self) -> dict[str, Rows]:
        new = [np.column_stack(list(map(HOST.put, parts))) for parts in self._waiting]
        self._rows = np.concatenate([self._rows, *new], dtype=np.float32)
        self._waiting.clear()
        return {_ROWS: self._rows, _PHASES: self._phases.copy()}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        """A checkpoint of format 1 has none, so they begin with its next episodes."""
        self._rows = arrays.get(_ROWS, self._rows)
        self._phases = arrays.get(_PHASES, np.full(_ENVS, _LOST)).copy()
        self._left -= len(self._rows)


def recorded_episodes(arrays: Mapping[str, Rows], observations: int) -> list[Recorded]:
    """From a checkpoint's arrays, the longest first."""
    if not len(rows := arrays.get(_ROWS, ())):
        return []
    rows = rows[np.argsort(rows[:, 0], kind="stable")].astype(float)
    episodes = np.split(rows[:, 2:], np.flatnonzero(rows[:, 1])[1:])
    episodes.sort(key=len, reverse=True)
    return [Recorded(each[:, :observations], each[:, observations:]) for each in episodes]
