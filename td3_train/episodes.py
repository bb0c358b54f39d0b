"""Seeded episodes without exploration noise."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_train.envs.stream import Stream
from td3_train.errors import TrainingError


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    # Episodes that the env did not end, and that were cut at `max_steps`.
    capped: int
    max_steps: int

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)

    def cap_notice(self) -> str:
        return (
            f"{self.capped} of {len(self.returns)} evaluation episodes did not end, "
            f"and were cut at the cap of {self.max_steps} steps"
        )


def run_episodes(
    stream: Stream,
    new_controller: Callable[[], Callable[[NDArray[Any]], NDArray[Any]]],
    episodes: int,
    seed: int,
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Episode i has the seed `seed + i`.

    Of a vector env, only each env's first episode counts: taking whichever end first would favour
    the short ones.
    """
    returns, lengths, capped = [0.0] * episodes, [0] * episodes, 0
    count = len(stream.observations)
    for first in range(0, episodes, count):
        stream.start(seed + first)
        running = {i: new_controller() for i in range(min(count, episodes - first))}
        for _ in range(max_steps):
            on_step()
            actions: list[NDArray[Any] | None] = [None] * count
            for i, controller in running.items():
                observation = stream.observations[i]
                assert observation is not None
                _expect_finite("observation", observation, first + i, lengths[first + i])
                actions[i] = action = controller(observation)
                _expect_finite("action", action, first + i, lengths[first + i])
            for step in stream.step(actions):
                if step.env_index in running:
                    episode = first + step.env_index
                    returns[episode] += float(np.asarray(step.reward).item())
                    _expect_finite("reward", returns[episode], episode, lengths[episode])
                    lengths[episode] += 1
                    if step.terminated or step.truncated:
                        del running[step.env_index]
            if not running:
                break
        capped += len(running)
    stream.stopped = True
    return Evaluation(returns, lengths, capped, max_steps)


def _expect_finite(field: str, values: Any, episode: int, steps_done: int) -> None:
    if not np.isfinite(values).all():
        raise TrainingError(
            f"evaluation episode {episode + 1}, step {steps_done + 1}: the {field} is NaN or "
            f"infinite"
        )
