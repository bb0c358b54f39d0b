"""An env's state cannot be saved without pickling it. So each episode gets a seed of its own, and a
checkpoint holds the running episode's actions, which bring a deterministic env back.
"""

import struct
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_train._envs.batch import Steps
from td3_train._envs.singles import SingleEnvs

_LONGEST, _MOST_WAITING = 100_000, 1000


def _fingerprint(observation: NDArray[Any], reward: float = 0.0) -> int:
    return zlib.crc32(struct.pack("d", reward), zlib.crc32(observation.data))


@dataclass
class EpisodeActions:
    # Of the episode, which gives its seed.
    number: int
    actions: list[NDArray[Any]]
    # Of the first observation, and then of each step's observation and reward.
    fingerprints: list[int]
    # Steps with this env's row in them. Most episodes end before a checkpoint needs their trace.
    waiting: list[tuple[Steps, int]] = field(default_factory=list)

    def add(self, steps: Steps, row: int) -> None:
        if len(self.waiting) == _MOST_WAITING:
            self._take_in()
        self.waiting.append((steps, row))

    def _take_in(self) -> None:
        for steps, row in self.waiting if len(self.actions) <= _LONGEST else ():
            self.fingerprints = self.fingerprints or [_fingerprint(steps.obs[row])]
            self.fingerprints.append(_fingerprint(steps.next_obs[row], steps.reward[row]))
            self.actions.append(steps.action[row].copy())
        self.waiting.clear()

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Empty if it cannot be replayed."""
        self._take_in()
        if not 0 < len(self.actions) <= _LONGEST:
            return {}
        actions = np.array([action.ravel() for action in self.actions])
        return {"actions": actions, "fingerprints": np.array(self.fingerprints, np.int64)}

    def replay(self, envs: SingleEnvs, env: int) -> bool:
        """An action is only repeated while the env has given, bit for bit, what it gave before."""
        one = np.array([env])
        if _fingerprint(envs.observe(one)) != self.fingerprints[0]:
            return False
        for action, expected in zip(self.actions, self.fingerprints[1:], strict=True):
            steps = envs.step(one, action.reshape(1, -1))
            if steps.ended[0] or _fingerprint(steps.next_obs, steps.reward[0]) != expected:
                return False
        return True
