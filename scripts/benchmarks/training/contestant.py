"""One library's training, in a process of its own. It runs in the peers' environment too.

Usage: contestant.py LIBRARY ENV WIDTH THREADS. For each number on standard input, it trains for
that many steps, and prints the seconds that they took.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

BATCH, WARM_UP, BUFFER, RATE = 256, 1000, 100_000, 3e-4

# Called after each step. It returns False at the end.
Pace = Callable[[], bool]


def td3(
    env: str, width: int, threads: int, pace: Pace, executor: str = "auto", **more: Any
) -> None:
    """No threads is the default, which takes the cores that are free."""
    from td3_train import train

    with tempfile.TemporaryDirectory() as folder:
        train(
            env,
            out=folder,
            callback=lambda _: pace(),
            progress=False,
            device="cpu",
            executor=executor,
            threads=threads or None,
            **more or {"actor_hidden": (width, width), "critic_hidden": (width, width)},
            batch_size=BATCH,
            warmup_steps=WARM_UP,
            buffer_size=BUFFER,
            eval_episodes=0,
        )


def td3_on_torch(env: str, width: int, threads: int, pace: Pace) -> None:
    td3(env, width, threads, pace, "torch")


def td3_compiled(env: str, width: int, threads: int, pace: Pace) -> None:
    td3(env, width, threads, pace, "compiled")


def td3_strong(env: str, _: int, threads: int, pace: Pace) -> None:
    td3(env, 0, threads, pace, "compiled", preset="strong")


def _learn(algorithm: Any, env: str, width: int, pace: Pace) -> None:
    from stable_baselines3.common.noise import NormalActionNoise

    made = gymnasium.make(env)
    ones = np.ones(made.action_space.shape or ())
    algorithm(
        "MlpPolicy",
        made,
        learning_rate=RATE,
        buffer_size=BUFFER,
        learning_starts=WARM_UP,
        batch_size=BATCH,
        action_noise=NormalActionNoise(0 * ones, 0.1 * ones),
        policy_kwargs={"net_arch": [width, width]},
        device="cpu",
        seed=0,
    ).learn(10**9, lambda *_: pace())


def stable_baselines3(env: str, width: int, threads: int, pace: Pace) -> None:
    import torch
    from stable_baselines3 import TD3

    torch.set_num_threads(threads)
    _learn(TD3, env, width, pace)


def sbx(env: str, width: int, _: int, pace: Pace) -> None:
    from sbx import TD3

    _learn(TD3, env, width, pace)


def rltools(env: str, width: int, threads: int, pace: Pace) -> None:
    """With MKL on that many threads or, for none, with its own loops."""
    os.environ["MKL_NUM_THREADS"] = str(threads or 1)
    from rltools import TD3

    one = np.float32(1)
    module = TD3(
        lambda: gymnasium.wrappers.RescaleAction(gymnasium.make(env), -one, one),
        interface_name=f"td3_bench_{env.partition('-')[0]}_{width}_{bool(threads)}",
        enable_evaluation=False,
        enable_blas=bool(threads),
        ACTOR_BATCH_SIZE=BATCH,
        CRITIC_BATCH_SIZE=BATCH,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        N_WARMUP_STEPS=WARM_UP,
        REPLAY_BUFFER_CAP=BUFFER,
        STEP_LIMIT=10**6,
        OPTIMIZER_ALPHA=RATE,
    )
    state = module.State(0)
    while not state.step() and pace():
        pass


LIBRARIES: dict[str, Callable[[str, int, int, Pace], None]] = {
    "td3": td3,
    "td3's release": td3,
    "td3 on torch": td3_on_torch,
    "td3 compiled": td3_compiled,
    "td3 strong": td3_strong,
    "Stable-Baselines3": stable_baselines3,
    "SBX": sbx,
    "RLtools": rltools,
}


def main() -> None:
    # What a library prints goes to standard error.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def turns() -> Iterator[bool]:
        for line in sys.stdin:
            start = time.perf_counter()
            for _ in range(int(line)):
                yield True
            print(time.perf_counter() - start, file=answers, flush=True)

    steps = turns()
    library, env, width, threads = sys.argv[1:]
    LIBRARIES[library](env, int(width), int(threads), lambda: next(steps, False))


if __name__ == "__main__":
    main()
