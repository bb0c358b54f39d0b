"""Collecting from many envs with almost no updates, so that the envs should be all the cost."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv

from td3_train import train

GO1 = Path(os.environ.get("TD3_TEST_POLICIES", "../shared/policies")).parent / "robots" / "go1.xml"
_STEPS_AN_UPDATE = 10_240


class Quadrupeds(VectorEnv[Any, Any, Any]):
    """Go1s at 50 Hz on one core. They are asked for nothing but to stay upright."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, count: int) -> None:
        import mujoco
        from mujoco.batch import Batch

        model = mujoco.MjModel.from_xml_path(str(GO1))
        self._batch, self._home = Batch(model, count, nthread=1), model.key_qpos[0]
        self._qpos, self._qvel, self._ctrl = map(self._batch.bind, ("qpos", "qvel", "ctrl"))
        self._substeps, self._age = round(0.02 / model.opt.timestep), np.zeros(count, int)
        self.seconds = 0.0  # in `step`
        self.num_envs, self.single_action_space = count, Box(-1, 1, (12,))
        sizes = {"state": 31, "privileged_state": 37}
        self.single_observation_space = Dict({n: Box(-np.inf, np.inf, (sizes[n],)) for n in sizes})

    def _observe(self) -> dict[str, Any]:
        state = np.hstack([self._qpos[:, 3:], self._qvel[:, 3:]])
        return {"state": state, "privileged_state": np.hstack([self._qpos, self._qvel])}

    def _restart(self, which: Any) -> None:
        self._qpos[which], self._qvel[which], self._age[which] = self._home, 0, 0

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self._restart(slice(None))
        return self._observe(), {}

    def step(self, actions: Any) -> Any:
        start = time.perf_counter()
        self._ctrl[:] = self._home[7:] + 0.5 * actions
        self._batch.step(nstep=self._substeps)
        self._age += 1
        upright = 1 - 2 * (self._qpos[:, 4:6] ** 2).sum(1)
        info = {"final_obs": self._observe(), "upright": upright}
        terminated, truncated = upright < 0.3, self._age == 300
        self._restart(terminated | truncated)
        observation = self._observe()
        self.seconds += time.perf_counter() - start
        return observation, upright, terminated, truncated, info


def _bare(env: VectorEnv[Any, Any, Any], steps: int) -> None:
    random, shape = np.random.default_rng(0), env.single_action_space.shape or ()
    env.reset(seed=0)
    for _ in range(steps // env.num_envs):
        env.step(random.uniform(-1, 1, (env.num_envs, *shape)).astype(np.float32))


def _td3(env: Any, steps: int, **settings: Any) -> None:
    """A whole call of `train`, with its set-up, metrics and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        settings |= {
            "updates_per_step": 1 / _STEPS_AN_UPDATE,
            "warmup_steps": 1024,
            "device": "cpu",
        }
        train(env, steps=steps, out=folder, eval_episodes=0, progress=False, **settings)


def _stable_baselines3(envs: int, steps: int) -> None:
    import torch
    from stable_baselines3 import TD3
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)
    TD3(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")] * envs),
        learning_starts=1024,
        train_freq=_STEPS_AN_UPDATE // envs,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [256, 256]},
        device="cpu",
    ).learn(steps)


def _rates(ways: dict[str, Callable[[int], None]], steps: int, turns: int) -> dict[str, float]:
    """Steps a second. They take turns, so that they meet the same noise."""
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for run in ways.values():
        run(2 * _STEPS_AN_UPDATE)  # for what they import
    for _ in range(turns):
        for name, run in ways.items():
            start = time.perf_counter()
            run(steps)
            rates[name].append(steps / (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in rates.items()}


def quadrupeds(turns: int) -> dict[str, Any]:
    if not GO1.is_file():
        raise SystemExit(f"there is no {GO1}. Set TD3_TEST_POLICIES")
    env, shares = Quadrupeds(256), defaultdict[str, list[float]](list)
    memory = {"normalize_observations": True, "history": 3, "n_step": 3}

    def td3(name: str, settings: dict[str, Any], steps: int) -> None:
        """The physics' cost depends on the actions, so the bare rate is taken within the run."""
        env.seconds, start = 0, time.perf_counter()
        _td3(env, steps, **settings)
        shares[name].append(env.seconds / (time.perf_counter() - start))

    ways = {"td3": {}, "td3 with a normaliser, history and 3-step returns": memory}
    runs = {name: partial(td3, name, settings) for name, settings in ways.items()}
    rates = _rates({"random actions alone": partial(_bare, env), **runs}, 102_400, turns)
    medians = {name: statistics.median(each[1:]) for name, each in shares.items()}
    return {"steps_per_second": rates, "share_of_the_bare_rate": medians}


def pendulums(turns: int) -> dict[str, Any]:
    rates = _rates(
        {
            "bare vector env": lambda steps: _bare(gymnasium.make_vec("Pendulum-v1", 64), steps),
            "td3 with num_envs": lambda steps: _td3("Pendulum-v1", steps, num_envs=64),
            "td3 on a vector env": lambda steps: _td3(gymnasium.make_vec("Pendulum-v1", 64), steps),
            "Stable-Baselines3": lambda steps: _stable_baselines3(64, steps),
        },
        102_400,
        turns,
    )
    return {
        "steps_per_second": rates,
        "lead": {n: r / rates["Stable-Baselines3"] for n, r in rates.items()},
    }


TASKS = {"quadrupeds": quadrupeds, "pendulums": pendulums}
