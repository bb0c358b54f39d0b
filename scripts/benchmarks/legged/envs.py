"""The example's env, the same with another reward, and how well a controller does in them.

It runs in the peers' environment too.
"""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "quadruped"
_example = runpy.run_path(str(EXAMPLE / "env.py"))
Quadrupeds: Any = _example["Quadrupeds"]


class WithoutGait(Quadrupeds):  # type: ignore[misc]
    """A reward in legged_gym's manner: Gaussians, penalties, no gait, and all times the period."""

    def step(self, actions: Any) -> Any:
        self.change = actions - self.action
        return super().step(actions)

    def reward(self, speed_error: Any, turn_error: Any) -> Any:
        tracking = np.exp(-(speed_error**2) / 0.25) + 0.5 * np.exp(-(turn_error**2) / 0.25)
        penalties = (
            2 * self.velocity[:, 2] ** 2
            + 0.05 * (self.sim.qvel[:, 3:5] ** 2).sum(1)
            + 2.5 * (self.gravity[:, :2] ** 2).sum(1)
            + 0.04 * (self.change**2).sum(1)
        )
        return self.dt * np.maximum(tracking - penalties, 0)


def judged(env: Any, act: Callable[[Any], Any], seed: int) -> dict[str, float]:
    """One episode in each env, from a standstill. `act` takes the actor's observations."""
    observation, is_running = env.reset(seed=seed)[0], np.ones(env.num_envs, bool)
    sums, falls, before = np.zeros(5), 0, None
    for _ in range(_example["EPISODE_STEPS"]):
        action = act(observation["state"])
        observation, reward, fell, _, info = env.step(action)
        squares = ((action - (action if before is None else before)) ** 2).mean(1)
        errors = info["velocity_error"], info["turn_error"]
        measures = np.array([is_running, *errors, reward, squares])
        sums += measures[:, is_running].sum(1)
        falls += int((fell & is_running).sum())
        is_running, before = is_running & ~fell, action
    steps, error, turn_error, earned, squares = sums.tolist()
    return {
        "velocity_error": error / steps,
        "turn_error": turn_error / steps,
        "falls": falls / env.num_envs,
        "return": earned / env.num_envs,
        "action_rate": (squares / steps) ** 0.5 * _example["ACTION_SCALE"] / env.dt,
    }
