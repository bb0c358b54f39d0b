"""An env's state cannot be saved without pickling it. So each episode gets a seed of its own, and a
checkpoint holds the running episode's actions, which bring a deterministic env back.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_train._envs.batch import Steps
from td3_train._envs.singles import SingleEnvs

_LONGEST = 100_000


def _fingerprint(observation: NDArray[Any], reward: float = 0.0) -> int:
    return zlib.crc32(struct.pack("d", reward), zlib.crc32(observation.data))


class Trace:
    def __init__(self, number: int) -> None:
        # Of the episode, which gives its seed.
        self.number = number
        self._actions: list[NDArray[Any]] = []
        # Of the first observation, and then of each step's observation and reward.
        self._fingerprints: list[int] = []
        self._has_ended = False

    @classmethod
    def restored(cls, number: int, arrays: Mapping[str, NDArray[Any]]) -> "Trace":
        trace = cls(number)
        trace._actions, trace._fingerprints = (
            list(arrays["actions"]),
            arrays["fingerprints"].tolist(),
        )
        return trace

    @property
    def can_be_replayed(self) -> bool:
        return 0 < len(self._actions) <= _LONGEST and not self._has_ended

    def add(self, steps: Steps, row: int) -> None:
        if not self._actions:
            self._fingerprints = [_fingerprint(steps.obs[row])]
        if len(self._actions) <= _LONGEST:
            self._actions.append(steps.action[row])
            self._fingerprints.append(_fingerprint(steps.next_obs[row], steps.reward[row]))
        self._has_ended = steps.ended[row]

    def arrays(self) -> dict[str, NDArray[Any]]:
        actions = np.array([action.ravel() for action in self._actions])
        return {"actions": actions, "fingerprints": np.array(self._fingerprints, np.int64)}

    def replay(self, envs: SingleEnvs, env: int, seed: int) -> bool:
        """An action is only repeated while the env has given, bit for bit, what it gave before."""
        envs.reset(env, seed)
        one = np.array([env])
        if _fingerprint(envs.observe(one)) != self._fingerprints[0]:
            return False
        for action, expected in zip(self._actions, self._fingerprints[1:], strict=True):
            steps = envs.step(one, action.reshape(1, -1))
            if steps.ended[0] or _fingerprint(steps.next_obs, steps.reward[0]) != expected:
                return False
        return True
