"""A run's first steps in a few envs. The export checks a spec against them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import HOST, Indices, Rows, device_of
from td3_train._envs.batch import Steps

_ENVS, _MOST_ROWS, _MOST_NUMBERS = 4, 1024, 1 << 16
# The age of an episode whose start was not seen.
_LOST = _MOST_ROWS
_ROWS, _AGES = "statistics.first_steps", "statistics.first_steps_ages"


class Recorded(NamedTuple):
    """One episode from its start: what the actor observed, and the action that followed."""

    observations: Doubles
    actions: Doubles


class FirstSteps:
    """A row is the env, whether an episode begins, the actor's observation and the action."""

    def __init__(self, observations: int, actions: int) -> None:
        self._size, width = observations, 2 + observations + actions
        self._left = min(_MOST_ROWS, max(_MOST_NUMBERS // width, 4 * _ENVS))
        # Only several starts show what an env draws anew for each episode.
        self._longest = self._left // _ENVS
        self._rows: Floats = np.zeros((0, width), np.float32)
        self._ages = np.zeros(_ENVS, int)
        # They stay on their device until a checkpoint needs them.
        self._waiting: list[tuple[Indices, Indices, Rows, Rows]] = []

    def add(self, steps: Steps) -> None:
        if self._left <= 0:
            return
        rows = np.flatnonzero(steps.envs < _ENVS)
        ages = self._ages[envs := steps.envs[rows]]
        self._ages[envs] = np.where(steps.ended[rows], 0, ages + 1)
        if np.count_nonzero(is_kept := ages < self._longest):
            kept = device_of(steps.obs).put(rows[is_kept])
            parts = steps.obs[kept, : self._size], steps.action[kept]
            self._waiting.append((envs[is_kept], ages[is_kept] == 0, *parts))
            self._left -= len(kept)

    def add_logged(self, log: Steps) -> None:
        """For a run that has no steps of its own."""
        for row in range(min(len(log.envs), _ENVS * _MOST_ROWS)):
            self.add(log.only(slice(row, row + 1))._replace(envs=np.zeros(1, np.intp)))
        self.end(np.zeros(1, np.intp))

    def end(self, envs: Indices) -> None:
        self._ages[envs[envs < _ENVS]] = 0

    def lose(self, envs: Indices) -> None:
        """These are in episodes whose start was not seen."""
        self._ages[envs[envs < _ENVS]] = _LOST

    def arrays(self) -> dict[str, Rows]:
        new = [np.column_stack(list(map(HOST.put, parts))) for parts in self._waiting]
        self._rows = np.concatenate([self._rows, *new], dtype=np.float32)
        self._waiting.clear()
        return {_ROWS: self._rows, _AGES: self._ages.copy()}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        """A checkpoint of format 1 has none, so they begin with its next episodes."""
        self._rows = arrays.get(_ROWS, self._rows)
        self._ages = arrays.get(_AGES, np.full(_ENVS, _LOST)).copy()
        self._left -= len(self._rows)


def recorded_episodes(arrays: Mapping[str, Rows], observations: int) -> list[Recorded]:
    """From a checkpoint's arrays, the longest first."""
    if not len(rows := arrays.get(_ROWS, ())):
        return []
    rows = rows[np.argsort(rows[:, 0], kind="stable")].astype(float)
    episodes = np.split(rows[:, 2:], np.flatnonzero(rows[:, 1])[1:])
    episodes.sort(key=len, reverse=True)
    return [Recorded(each[:, :observations], each[:, observations:]) for each in episodes]
