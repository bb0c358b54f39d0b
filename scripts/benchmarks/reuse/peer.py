"""d3rlpy's TD3+BC and cloning, as in the paper: peer.py LOG ENV UPDATES EPISODES SEED"""

import json
import sys
import time
from typing import Any

import d3rlpy
import gymnasium
import numpy as np
import torch


def _fitted(config: Any, dataset: Any, updates: int) -> Any:
    learner, silent = config.create("cpu"), d3rlpy.logging.NoopAdapterFactory()
    learner.fit(dataset, updates, updates, logger_adapter=silent, show_progress=False)
    return learner


def _score(learner: Any, name: str, episodes: int) -> float:
    env, total = gymnasium.make(name), 0.0
    for seed in range(episodes):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            obs, reward, *ends, _ = env.step(learner.predict(obs[None])[0])
            total, is_over = total + float(reward), any(ends)
    return total / episodes


def main() -> None:
    log, name, (updates, episodes, seed) = np.load(sys.argv[1]), sys.argv[2], map(int, sys.argv[3:])
    arrays = (log[each].astype(np.float32) for each in ("obs", "action", "reward", "terminated"))
    dataset = d3rlpy.dataset.MDPDataset(*arrays, timeouts=log["truncated"])

    def settings() -> dict[str, Any]:
        scaler = d3rlpy.preprocessing.StandardObservationScaler()
        return {"batch_size": 256, "observation_scaler": scaler}

    def seconds(threads: int, count: int) -> tuple[float, Any]:
        torch.set_num_threads(threads)
        d3rlpy.seed(seed)
        start = time.time()
        learner = _fitted(d3rlpy.algos.TD3PlusBCConfig(**settings()), dataset, count)
        return time.time() - start, learner

    threads = min((2, 1, 2), key=lambda each: seconds(each, 500)[0])
    taken, learner = seconds(threads, updates)
    cloned = _fitted(d3rlpy.algos.BCConfig(**settings()), dataset, updates)
    scores = {"d3rlpy": _score(learner, name, episodes), "cloning": _score(cloned, name, episodes)}
    print(json.dumps({"seconds": taken, "threads": threads} | scores))


if __name__ == "__main__":
    main()
