"""Offline learning on noisy episodes of the yardstick, beside cloning and d3rlpy's TD3+BC."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from td3_serve import Runner
from td3_train import evaluate, export, train

ENV, UPDATES, JUDGED = "HalfCheetah-v5", 30_000, 30
# With this deviation on its actions, the yardstick scores about half of its return.
_NOISE, _EPISODES = 0.53, 200
_COLUMNS = "obs", "action", "next_obs", "reward", "terminated", "truncated"


def _log(policy: Path, seed: int, path: Path) -> float:
    """Gives the episodes' mean return."""
    env, runner, random, rows = gymnasium.make(ENV), Runner(policy), np.random.default_rng(seed), []
    for episode in range(_EPISODES):
        obs, is_over = env.reset(seed=10_000 * (seed + 1) + episode)[0], False
        while not is_over:
            action = np.clip(runner.step(obs) + random.normal(0, _NOISE, 6), -1, 1)
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, after, reward, terminated, truncated))
            obs, is_over = after, terminated or truncated
    columns: dict[str, Any] = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
    np.savez(path, **columns)
    return float(np.sum(columns["reward"]) / _EPISODES)


def offline(policy: Path, seed: int, folder: Path) -> dict[str, Any]:
    """With no env in training, so the last actor is judged. The time is the whole call's."""
    result = {"data": _log(policy, seed, data := folder / "log.npz")}
    result["policy"] = evaluate(policy, ENV, episodes=JUDGED).mean_return
    start = time.time()
    run = train(
        offline=True, data=data, steps=UPDATES, seed=seed, out=folder / "run", progress=False
    )
    result["seconds"] = time.time() - start
    result["td3"] = evaluate(export(run, folder / "td3.onnx"), ENV, episodes=JUDGED).mean_return
    return result


def peer(policy: Path, seed: int, folder: Path) -> dict[str, Any]:
    """On the same data. d3rlpy runs in the environment that the import's tests have for it."""
    _log(policy, seed, data := folder / "log.npz")
    given = Path(__file__).with_name("peer.py"), data, ENV, UPDATES, JUDGED, seed
    command = ["build/libraries/bin/python", *map(str, given)]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(lines.splitlines()[-1]))
