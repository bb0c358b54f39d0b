"""Goal envs, as gymnasium-robotics has them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class Reach(gymnasium.Env):
    """A point must come to a small ball in a cube, which random moves hardly ever do."""

    action_space = Box(-1, 1, (3,))
    observation_space = Dict(
        {name: Box(-1, 1, (3,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, stops=False, length=25, radius=0.12):
        self.stops, self.length, self.radius = stops, length, radius

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > self.radius)

    def compute_terminated(self, achieved, desired, info):
        return self.stops & (np.linalg.norm(achieved - desired, axis=-1) <= self.radius)

    def observe(self):
        terms = {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}
        return {name: np.float32(value) for name, value in terms.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.at, self.goal), self.age = self.np_random.uniform(-0.8, 0.8, (2, 3)), 0
        return self.observe(), {}

    def step(self, action):
        self.at, self.age = np.clip(self.at + 0.2 * action, -1, 1), self.age + 1
        is_there = bool(np.linalg.norm(self.at - self.goal) <= self.radius)
        info = {"is_success": is_there, "effort": float(np.abs(action).sum())}
        goals = self.at, self.goal, info
        ends = bool(self.compute_terminated(*goals)), self.age == self.length
        return self.observe(), float(self.compute_reward(*goals)), *ends, info


class CostlyReach(Reach):
    """Its functions take one goal at a time, and the reward needs the step's info."""

    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > self.radius) - 0.1 * info["effort"]

    def compute_terminated(self, achieved, desired, info):
        return self.stops and np.linalg.norm(achieved - desired) <= self.radius
