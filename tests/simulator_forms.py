"""Envs in batched simulators' forms. Env i counts from 100 * i, and ends after i + 2 steps."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class _Counters:
    """Env 0 terminates, and the others are truncated. All of its tensors are reused."""

    num_envs, step_dt = 3, 0.02

    def __init__(self):
        self.time, self.resets = torch.zeros(3), 0
        self.observation = {name: torch.zeros(3, 1) for name in (self.own, "critic")}
        self.flags, self.extras = torch.zeros(2, 3, dtype=torch.bool), {}
        self.single_observation_space = spaces.Dict(
            {n: spaces.Box(-np.inf, np.inf, (1,)) for n in self.observation}
        )
        self.single_action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, 3)
        self.action_space = batch_space(self.single_action_space, 3)

    def observe(self):
        self.observation[self.own][:, 0] = self.time + torch.arange(3) * 100
        self.observation["critic"][:] = -self.observation[self.own]
        return self.observation

    def reset(self, seed=None, options=None):
        self.time[:], self.resets = 0, self.resets + 1
        return self.observe(), self.extras

    def step(self, action):
        assert (type(action), action.shape) == (torch.Tensor, (3, 2))
        self.time += 1
        ended = self.time == torch.arange(3) + 2
        self.flags[0], self.flags[1] = ended & (torch.arange(3) == 0), ended & (torch.arange(3) > 0)
        self.note_end({name: rows.clone() for name, rows in self.observe().items()}, ended)
        self.time[ended] = 0
        return self.observe(), torch.ones(3), *self.flags, self.extras

    def note_end(self, finals, ended):
        self.extras["log"] = {"Episode_Reward/alive": torch.tensor(0.25)}


class IsaacLab(_Counters, gymnasium.Env):
    is_vector_env, own = True, "policy"


class NewIsaacLab(IsaacLab):
    def note_end(self, finals, ended):
        if ended.any():
            self.extras["final_obs"] = finals


@dataclass
class _Space:
    shape: tuple = ()
    low: float = -np.inf
    high: float = np.inf


@dataclass
class _Spaces:
    spaces: dict = field(default_factory=dict)


class Mjlab(_Counters):
    """No gymnasium env at all, and with spaces of its own."""

    is_vector_env, own, metadata = True, "actor", {}

    def __init__(self, auto_reset=True):
        super().__init__()
        self.cfg, self.unwrapped = SimpleNamespace(auto_reset=auto_reset), self
        self.single_observation_space = _Spaces({name: _Space((1,)) for name in self.observation})
        self.single_action_space = _Space((2,), -1, 1)


class ManiSkill(_Counters, VectorEnv):
    own, metadata = "policy", {"autoreset_mode": AutoresetMode.SAME_STEP}

    def note_end(self, finals, ended):
        self.extras = {"success": torch.zeros(3, dtype=torch.bool)}
        if ended.any():
            self.extras |= {
                "final_observation": finals,
                "final_info": {"success": self.flags[0].clone()},
            }


class EnvPool(VectorEnv, gymnasium.Env):
    """NumPy, next-step resets, and one env's spaces where the batch's belong."""

    num_envs, metadata = 3, {"autoreset_mode": AutoresetMode.NEXT_STEP}
    observation_space = single_observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = single_action_space = spaces.Box(-1, 1, (2,), np.float64)

    def reset(self, seed=None, options=None):
        self.time = np.zeros(3)
        return (self.time + np.arange(3) * 100)[:, None], {}

    def step(self, action):
        assert (action.dtype, action.shape) == (np.float64, (3, 2))
        self.time = np.where(self.time == np.arange(3) + 2, 0, self.time + 1)
        ended, is_first = self.time == np.arange(3) + 2, np.arange(3) == 0
        info = {"env_id": np.arange(3), "elapsed_step": self.time}
        return (
            (self.time + np.arange(3) * 100)[:, None],
            np.float32(self.time > 0),
            ended & is_first,
            ended & ~is_first,
            info,
        )
