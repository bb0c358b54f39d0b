"""One of SBX's algorithms with its own defaults, in the peers' environment.

Usage: peer.py ALGORITHM ENV SEED EVERY SECONDS. It prints the return and the seconds so far at
each evaluation, and ends with the first after SECONDS.
"""

import sys
import time

import gymnasium


def main() -> None:
    start = time.perf_counter()
    import sbx
    from stable_baselines3.common.evaluation import evaluate_policy

    name, env, (seed, every, seconds) = *sys.argv[1:3], map(int, sys.argv[3:])
    # The warm-up of CrossQ's paper, and of `strong`.
    model = getattr(sbx, name)("MlpPolicy", gymnasium.make(env), learning_starts=5000, seed=seed)
    while time.perf_counter() - start < seconds:
        model.learn(every, reset_num_timesteps=False)
        mean, _ = evaluate_policy(model, gymnasium.make(env), 10, warn=False)
        print("evaluated", mean, time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
