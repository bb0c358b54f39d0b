"""Episodes without exploration noise."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from td3_train._arrays import HOST, Indices, Rows
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.info import InfoMeans
from td3_train._envs.spaces import first_non_finite
from td3_train._errors import DivergenceError, TrainingError

# The arguments of `Episodes`.
Plan = tuple[int, int, int]


class Controller(Protocol):
    """A policy in a batch of envs: their observations in, actions in the env's units out."""

    def reset(self, envs: Indices) -> None: ...

    def __call__(self, envs: Indices, rows: Rows) -> Rows: ...


class RowByRow:
    """From a function that makes one episode's policy, which takes one flat observation."""

    def __init__(self, new_policy: Callable[[], Callable[[NDArray[Any]], Any]]) -> None:
        self._new_policy = new_policy
        self._policies: dict[int, Callable[[NDArray[Any]], Any]] = {}

    def reset(self, envs: Indices) -> None:
        self._policies |= {env: self._new_policy() for env in envs.tolist()}

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        pairs = zip(envs.tolist(), HOST.put(rows), strict=True)
        return np.array([self._policies[env](row) for env, row in pairs]).reshape(len(envs), -1)


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    # Episodes that the env did not end, and that were cut at the most steps allowed.
    capped: int
    # The means of the numbers in the env's `info`.
    info: dict[str, float] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)


def cap_notice(evaluation: Evaluation, max_steps: int) -> str:
    return (
        f"{evaluation.capped} of {len(evaluation.returns)} evaluation episodes did not end, "
        f"and were cut at the cap of {max_steps} steps"
    )


class Episodes:
    """An evaluation under way. Each episode counts from the moment that an env is assigned to it.

    Taking whichever end first would favour the short ones.
    """

    def __init__(self, count: int, max_steps: int, time_limit: int = 0) -> None:
        """An episode that reaches `time_limit` has ended. One at `max_steps` counts as capped."""
        self._is_limited = 0 < time_limit <= max_steps
        max_steps = time_limit if self._is_limited else max_steps
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.intp)
        self._max_steps, self._assigned, self._capped = max_steps, 0, 0
        # The episode that each env is running.
        self._running: dict[int, int] = {}
        self._cut: list[int] = []
        self._info = InfoMeans()

    @property
    def envs(self) -> Indices:
        return np.array(sorted(self._running), np.intp)

    @property
    def left(self) -> int:
        """Episodes that no env has begun."""
        return len(self._returns) - self._assigned

    def assign(self, fresh: Indices, controller: Controller) -> None:
        """As many of these envs as are needed. Each is at the start of an episode."""
        controller.reset(fresh := fresh[: self.left])
        self._running |= {env: self._assigned + i for i, env in enumerate(fresh.tolist())}
        self._assigned += len(fresh)

    def act(self, controller: Controller, envs: Indices, rows: Rows) -> Rows:
        self._expect_finite("observation", envs, rows)
        self._expect_finite("action", envs, actions := controller(envs, rows))
        return actions

    def add(self, steps: Steps) -> None:
        self._expect_finite("reward", steps.envs, steps.own_reward[:, None])
        episodes = [self._running[env] for env in steps.envs.tolist()]
        self._returns[episodes] += steps.own_reward
        self._lengths[episodes] += 1
        ended = steps.ended
        is_over = ended | (self._lengths[episodes] == self._max_steps)
        self._info.add(steps.info and steps.info.of_each_env(), is_over)
        self._cut += (cut := steps.envs[is_over != ended].tolist())
        self._capped += 0 if self._is_limited else len(cut)
        for env in steps.envs[is_over].tolist():
            del self._running[env]

    def take_cut(self) -> Indices:
        """The envs whose episodes have reached the cap since the last call."""
        cut, self._cut = self._cut, []
        return np.array(cut, np.intp)

    def _expect_finite(self, what: str, envs: Indices, rows: Rows) -> None:
        if place := first_non_finite(rows):
            episode = self._running[int(envs[place[0]])]
            raise (DivergenceError if what == "action" else TrainingError)(
                f"evaluation episode {episode + 1}, step {self._lengths[episode] + 1}: the {what} "
                "is NaN or infinite"
            )

    def run(
        self,
        envs: EnvBatch,
        controller: Controller,
        seed: int,
        on_step: Callable[[], None] = lambda: None,
    ) -> "Episodes":
        """All of them, on envs that have nothing else to do. Episode i has the seed `seed + i`."""
        while self.left:
            envs.restart(seed + self._assigned, min(self.left, envs.count))
            self.assign(np.arange(envs.count), controller)
            while len(running := self.envs):
                on_step()
                self.add(envs.step(running, self.act(controller, running, envs.observe(running))))
        envs.stop()
        return self

    def extend(self, other: "Episodes") -> None:
        """Both have ended."""
        self._returns = np.append(self._returns, other._returns)
        self._lengths = np.append(self._lengths, other._lengths)
        self._assigned, self._capped = len(self._returns), self._capped + other._capped
        self._info.extend(other._info)

    def result(self) -> Evaluation:
        return Evaluation(
            self._returns.tolist(), self._lengths.tolist(), self._capped, self._info.means()
        )
