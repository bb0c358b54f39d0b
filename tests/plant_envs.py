"""Small plants in physical units, and an arm whose actions have terms."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple


class Tank(gymnasium.Env):
    """Kelvin, pascal and watts. Each episode draws its set-point."""

    def __init__(self, dt=0.5, names=("temperature", "set_point", "pressure"), top=400, power=100):
        self.observation_space = Box(
            np.array([280, 300, 9e4]), np.array([top, 360, 11e4]), dtype=float
        )
        self.action_space = Box(np.float32([0, -1]), np.float32([power, 1]))
        self.dt, self.observation_names, self.action_names = dt, names, ("heat", "valve")
        self.steps = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.now = 0, self.np_random.uniform([310, 300, 99e3], [340, 360, 101e3])
        return self.now.copy(), {}

    def step(self, action):
        self.steps.append((self.now.copy(), np.array(action)))
        self.age, self.now = self.age + 1, self.now + [action[0] / 50 - 1, 0, 100 * action[1]]  # noqa: RUF005
        return self.now.copy(), -abs(self.now[0] - self.now[1]) / 10, False, self.age == 10, {}


class Arm(gymnasium.Env):
    """gymnasium sorts its keys into arm, gripper, wheels. Each part earns its own reward."""

    action_kinds: ClassVar = {"wheels": "joint_velocity", "gripper": "gripper", "arm": "delta"}

    def __init__(self):
        self.observation_space = Box(-1, 1, (2,))
        wheels = Tuple([Box(-3, 3, ()), Box(-4, 4, (1,), float)])
        arm = Dict({"turn": Box(-0.5, 0.5, (1, 2)), "move": Box(-0.1, 0.1, (2,))})
        self.action_space = Dict({"wheels": wheels, "gripper": Box(0, 1, (1,)), "arm": arm})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        assert action in self.action_space
        self.age += 1
        move, turn = action["arm"]["move"], action["arm"]["turn"]
        reward = action["gripper"][0] + 10 * move[1] - turn[0, 0] - action["wheels"][0] / 3
        return self.np_random.uniform(-1, 1, 2).astype("f"), float(reward), False, self.age == 5, {}


def arm():
    return Arm()
