"""Envs whose right answers are known. Tests import them, or name them as `file.py:function`."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple


class Clock(gymnasium.Env):
    """The observation is the time in the episode. `length=None` never ends."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=2, terminates=False, nan_reward_at=None, raises_at=None):
        self.length, self.terminates = length, terminates
        self.nan_reward_at, self.raises_at = nan_reward_at, raises_at
        self.total = 0
        self.observation = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[0] = 0
        return self.observe(), {}

    def observe(self):
        return self.observation.copy()

    def step(self, action):
        self.observation[0] += 1
        self.total += 1
        if self.total == self.raises_at:
            raise RuntimeError("the motor is hot")
        reward = float("nan") if self.total == self.nan_reward_at else 1.0
        ended = bool(self.observation[0] == self.length)
        return (
            self.observe(),
            reward,
            ended and self.terminates,
            ended and not self.terminates,
            {},
        )


class OneArrayClock(Clock):
    """Writes every observation into the same array, as many envs do."""

    def observe(self):
        return self.observation


class Follow(gymnasium.Env):
    """The best action is the observation, which is drawn far from zero."""

    observation_space = Box(90, 110, (1,), np.float64)
    action_space = Box(90, 110, (1,), np.float64)
    observation_names = ("goal",)
    action_names = ("position",)
    dt = 0.02

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def _draw(self):
        self.goal = self.np_random.uniform(94, 106, 1)
        return self.goal.copy()

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -abs(action[0] - self.goal[0]) / 10
        self.time += 1
        return self._draw(), reward, False, self.time == 10, {}


class Unrepeatable(Clock):
    """Like a real robot: a seed does not bring an episode back."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation + np.float32(int.from_bytes(os.urandom(2)) / 1e5), {}


class Sampled(gymnasium.Env):
    """Draws its observations from any space."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observation_space.sample(), -float(np.sum(action**2)), False, self.time == 9, {}


def nested():
    arm = Dict(q=Box(-1, 1, (2,)), grip=Discrete(3))
    return Sampled(Dict(arm=arm, pair=Tuple([Box(0, 9, (2, 2), np.uint8), Box(-1, 1, ())])))


def vector(mode="NextStep", length=2):
    return gymnasium.vector.SyncVectorEnv([lambda: Clock(length)] * 2, autoreset_mode=mode)


def chatty():
    print("hello from the env")
    return Clock()


if "Clock-v0" not in gymnasium.registry:
    gymnasium.register("Clock-v0", Clock)
