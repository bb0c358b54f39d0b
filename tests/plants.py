"""Plants in physical units, some of which never end."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

# Under these, `Regulator` is learnt in 1,500 steps and half a second.
QUICK = {
    **{"actor_hidden": [32], "critic_hidden": [32, 32], "batch_size": 64, "buffer_size": 5000},
    **{"actor_lr": 3e-3, "critic_lr": 3e-3, "gamma": 0.7, "tau": 0.05, "warmup_steps": 300},
    **{"steps": 1500, "eval_every": 500, "eval_episodes": 5, "device": "cpu"},
}


class Regulator(gymnasium.Env):
    """A level should follow a set-point, which is drawn at each reset.

    Doing nothing costs about 13 an episode of 20 steps, and the best controller about 0.3.
    `glitches` has the reward or the level that a step gives in place of the true one.
    """

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-1, 1, (1,))
    observation_names = ("setpoint", "level")

    def __init__(self, scale=1.0, offset=0.0, reward=1.0, length=20, glitches=None):
        self.scale, self.offset, self.reward = np.asarray(scale), np.asarray(offset), reward
        self.length, self.glitches = length, glitches or {}
        self.total, self.lengths = 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2)
        self.lengths.append(0)
        return self.state * self.scale + self.offset, {}

    def step(self, action):
        self.state[1] = np.clip(self.state[1] + 0.5 * action[0], -2, 2)
        self.total += 1
        self.lengths[-1] += 1
        observation = self.state * self.scale + self.offset
        glitch = self.glitches.get(str(self.total), {})
        observation[1] = glitch.get("level", observation[1])
        reward = glitch.get("reward", -self.reward * (self.state[0] - self.state[1]) ** 2)
        return observation, reward, False, self.lengths[-1] == self.length, {}
