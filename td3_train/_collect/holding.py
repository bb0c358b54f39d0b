"""`warmup_hold`: a slow plant keeps each random action for some steps, which takes it further."""

from collections.abc import Mapping

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import Indices, with_rows

# No action is held before so many steps have shown how slow the plant is.
_FEWEST = 100


class ActionRepeat:
    """An action is kept for k steps with a chance as 1 / k, and for less than the time constant.

    A quick plant gains nothing from longer ones, and loses much: they throw HalfCheetah on its
    back, where it then learns to crawl.
    """

    def __init__(self, most: int, observations: int, actions: int, random: np.random.Generator):
        self._random, self._chances = random, np.cumsum(1 / np.arange(1, most + 1))
        self._by_env = {
            "kept": np.zeros((0, actions)),
            "holds": np.zeros(0, np.intp),  # the steps for which it is still kept
            "before": np.zeros((0, observations)),
            "has_before": np.zeros(0, bool),
        }
        # By element: the count, the mean, and the summed squares of deviations and of changes.
        self._sums = np.zeros((4, observations))

    def reserve(self, count: int) -> None:
        self._by_env = {name: with_rows(each, count) for name, each in self._by_env.items()}

    def _watch(self, envs: Indices, rows: Doubles) -> None:
        before, has_before = self._by_env["before"], self._by_env["has_before"]
        if len(later := rows[goes_on := has_before[envs]]):
            count, mean, squares, changes = self._sums
            count += len(later)
            mean += (distances := later - mean).sum(0) / count
            squares += (distances * (later - mean)).sum(0)
            changes += ((later - before[envs[goes_on]]) ** 2).sum(0)
        before[envs], has_before[envs] = rows, True

    def _longest(self) -> int:
        """Half of the median element's time constant, in steps."""
        count, _, squares, changes = self._sums
        if count[0] < _FEWEST:
            return 1
        constants = 2 * squares[changes > 0] / changes[changes > 0]
        half = np.median(constants) / 2 if len(constants) else np.inf
        return int(np.clip(half, 1, len(self._chances)))

    def held(self, envs: Indices, observations: Doubles, draws: Doubles) -> Doubles:
        self._watch(envs, observations)
        kept, holds = self._by_env["kept"], self._by_env["holds"]
        if np.count_nonzero(is_new := holds[envs] == 0):
            new, chances = envs[is_new], self._chances[: self._longest()]
            kept[new] = draws[is_new]
            holds[new] = 1 + chances.searchsorted(chances[-1] * self._random.random(len(new)))
        holds[envs] -= 1
        return np.asarray(kept[envs])

    def end(self, envs: Indices) -> None:
        self._by_env["holds"][envs] = self._by_env["has_before"][envs] = 0

    def capture(self) -> dict[str, Doubles]:
        return {"sums": self._sums, **self._by_env}

    def restore(self, arrays: Mapping[str, Doubles]) -> None:
        """A run that held no action has none of these."""
        self._sums = arrays.get("sums", self._sums)
        self._by_env = {name: arrays.get(name, own) for name, own in self._by_env.items()}
