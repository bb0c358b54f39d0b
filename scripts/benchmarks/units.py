"""Pendulum as a plant would report it: each observation and the reward in units of its own."""

from typing import Any

import gymnasium
import numpy as np


class PendulumInUnits(gymnasium.Env[Any, Any]):
    """Scales are from 1e-6 to 1e6, and offsets up to a thousand times the scale."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, draw: int) -> None:
        self._plain, random = gymnasium.make("Pendulum-v1"), np.random.default_rng(draw)
        self.action_space = self._plain.action_space
        self._scale = 10 ** random.uniform(-6, 6, 3)
        self._offset = self._scale * random.choice([-1, 1], 3) * 10 ** random.uniform(0, 3, 3)
        self.reward_unit = float(10 ** random.uniform(-6, 6))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._plain.reset(seed=seed)[0] * self._scale + self._offset, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._plain.step(action)
        observation = observation * self._scale + self._offset
        return observation, float(reward) * self.reward_unit, terminated, truncated, info
