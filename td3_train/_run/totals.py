"""The returns and lengths of training's episodes."""

from typing import Any

import numpy as np

from td3_train._arrays import Indices
from td3_train._envs.batch import Steps


class EpisodeTotals:
    def __init__(self, envs: int) -> None:
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs, np.intp)
        self._is_whole = np.ones(envs, bool)
        self.ended = 0

    def add(self, steps: Steps) -> dict[int, tuple[float, int]]:
        """The return and length of each episode that ended, by its row of `steps`."""
        envs = steps.envs.item() if len(steps.envs) == 1 else steps.envs  # a number is quicker
        self._returns[envs] += steps.own_reward[0] if len(steps.envs) == 1 else steps.own_reward
        self._lengths[envs] += 1
        if not np.count_nonzero(ended := steps.ended):
            return {}
        rows = np.flatnonzero(ended & self._is_whole[steps.envs])
        envs = steps.envs[rows]
        totals = zip(self._returns[envs].tolist(), self._lengths[envs].tolist(), strict=True)
        self.ended += len(rows)
        self.forget(steps.envs[ended])
        return dict(zip(rows.tolist(), totals, strict=True))

    def forget(self, envs: Indices) -> None:
        self._returns[envs], self._lengths[envs], self._is_whole[envs] = 0, 0, True

    def leave_out(self, envs: Indices) -> None:
        """Their present episodes, of which training has only a part."""
        self._is_whole[envs] = False

    @property
    def longest(self) -> int:
        return int(self._lengths.max())

    @property
    def running(self) -> list[int]:
        return np.flatnonzero(self._lengths).tolist()

    def capture(self) -> dict[str, Any]:
        running = [
            [env, float(self._returns[env]), int(self._lengths[env])] for env in self.running
        ]
        return {"count": self.ended, "running": running}

    def restore(self, state: dict[str, Any]) -> None:
        self.ended = state["count"]
        for env, earned, length in state["running"]:
            if env < len(self._returns):
                self._returns[env], self._lengths[env] = earned, length
