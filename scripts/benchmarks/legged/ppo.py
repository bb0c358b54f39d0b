"""rsl_rl's PPO with Isaac Lab's settings for the Go1 on flat ground, in the peers' environment.

Usage: ppo.py MODEL ENVS SEED GOAL SECONDS. It trains until its velocity error is below GOAL or
the time is up, and prints its evaluations as JSON. Their own time is not counted.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.legged.envs import Quadrupeds, judged

_HORIZON, _EVALUATE_EVERY = 24, 100_000
_NETWORK = {"class_name": "MLPModel", "hidden_dims": [128] * 3, "obs_normalization": True}
_SETTINGS = {
    "num_steps_per_env": _HORIZON,
    "obs_groups": {"actor": ["state"], "critic": ["state", "privileged_state"]},
    # Isaac Lab's deviation of 1 is of an action that moves a joint half as far.
    "actor": _NETWORK
    | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.5}},
    "critic": _NETWORK,
    "algorithm": {"class_name": "PPO", "rnd_cfg": None},  # its defaults are Isaac Lab's
}


def _tensors(observation: dict[str, Any]) -> Any:
    parts = {name: torch.from_numpy(rows.astype(np.float32)) for name, rows in observation.items()}
    return TensorDict(parts, [len(observation["state"])])


class _Adapter:
    """As rsl_rl's VecEnv."""

    def __init__(self, env: Any, seed: int) -> None:
        self._env, self.num_envs, self.num_actions = env, env.num_envs, env.model.nu
        self.device, self.cfg = "cpu", dict[str, Any]()
        env.reset(seed=seed)
        env.age[:] = env.np_random.integers(0, 300, env.num_envs)  # as Isaac Lab starts them

    def get_observations(self) -> Any:
        return _tensors(self._env.observe())

    def step(self, actions: Any) -> Any:
        observation, reward, fell, timed_out, _ = self._env.step(actions.numpy())
        rewards = torch.from_numpy(self._env.dt * reward).float()
        ended = torch.from_numpy(fell | timed_out)
        return _tensors(observation), rewards, ended, {"time_outs": torch.from_numpy(timed_out)}


@torch.no_grad()
def _judged(env: Any, actor: Any) -> dict[str, float]:
    return judged(env, lambda rows: actor(_tensors({"state": rows})).numpy(), seed=1)


def main() -> None:
    model = sys.argv[1]
    envs, seed = map(int, sys.argv[2:4])
    goal, most = map(float, sys.argv[4:])
    torch.manual_seed(seed)
    runner = OnPolicyRunner(_Adapter(Quadrupeds(model, envs), seed), _SETTINGS)
    judge, rounds = Quadrupeds(model, randomize=False), max(_EVALUATE_EVERY // (envs * _HORIZON), 1)
    evaluations: list[dict[str, float]] = []
    seconds = 0.0
    while seconds < most:
        start = time.perf_counter()
        runner.learn(rounds)
        seconds += time.perf_counter() - start
        result = _judged(judge, runner.get_inference_policy())
        steps = (len(evaluations) + 1) * rounds * envs * _HORIZON
        evaluations.append({"steps": steps, "seconds": seconds, **result})
        if result["velocity_error"] < goal and result["falls"] < 0.03:
            break
    print(json.dumps({"evaluations": evaluations}))


if __name__ == "__main__":
    main()
