"""Wrappers that td3 puts into its own copy of an env's stack, to see what outer ones would hide."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from td3_serve._shared.observation import Doubles


class Copying(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps an episode's last observation from a reset that writes into the same array."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info


class _RewardTap:
    """It sums, since an outer wrapper may repeat an action."""

    env: Any
    _earned: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._earned = self._earned + np.asarray(result[1], np.float64)
        return result

    def take(self, _: Any) -> Doubles:
        earned, self._earned = self._earned, 0.0
        return np.ravel(earned)


class _SingleTap(_RewardTap, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class _VectorTap(_RewardTap, VectorWrapper):
    pass


def tapped(env: Any) -> tuple[Any, Callable[[Any], Doubles]]:
    """The env, and a function that gives its rewards since the last call."""
    tap = _VectorTap(env) if isinstance(env, VectorEnv) else _SingleTap(env)
    return tap, tap.take


def unnormalized(env: AsyncVectorEnv) -> Callable[[Any], Doubles]:
    """No tap reaches into other processes, so this undoes their NormalizeReward's division."""
    epsilon = np.array(env.call("epsilon"))
    return lambda rewards: (
        rewards * np.sqrt([each.var for each in env.call("return_rms")] + epsilon)
    )
