"""A Ray actor that steps envs for the learner. It needs no torch, so that it starts quickly."""

import signal
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from td3_serve._shared.errors import Td3Error, UsageError
from td3_train._actor.actor import Actor, ActorController
from td3_train._arrays import HOST, Indices, Rows
from td3_train._cluster.env_package import EnvPackage
from td3_train._collect.collector import Collector
from td3_train._collect.exploration import Explorer
from td3_train._config.schema import Config
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.changes import expect_unchanged
from td3_train._envs.forms import share_a_robot
from td3_train._envs.interface import Interface
from td3_train._envs.make import EnvMaker, batch_of, describe_failure
from td3_train._envs.spaces import first_non_finite
from td3_train._errors import DivergenceError, TrainingError
from td3_train._evaluate.episodes import Episodes


@dataclass(frozen=True)
class Chunk:
    """A worker's next batches of steps. They are joined, since Ray sends each array on its own."""

    steps: Steps | None
    sizes: list[int]
    # Whether the episodes of the chunk before were given up.
    follows_a_gap: bool
    # What stopped the worker for good, after these steps.
    failure: Td3Error | None

    def batches(self, first_env: int, most: int) -> list[Steps]:
        if self.steps is None:
            return []
        steps = self.steps._replace(envs=self.steps.envs + first_env)
        bounds = zip(accumulate(self.sizes), self.sizes, strict=True)
        return [
            steps.only(slice(end - size, min(end, most)))
            for end, size in bounds
            if end - size < most
        ]


def _as_ours(error: BaseException) -> Td3Error:
    """The user's own kinds of exception may not exist where the learner is."""
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, SystemExit) and raiser.f_globals["__name__"].startswith("ray."):
        raise error  # Ray's answer to SIGTERM: the worker is lost, and the env is not to blame
    if isinstance(error, DivergenceError):
        return error
    kind = UsageError if isinstance(error, UsageError) else TrainingError
    cause = error if isinstance(error, Td3Error) else f"the env raised {describe_failure(error)}"
    return kind(str(cause))


class Worker:
    """Failures are returned, so that the learner can tell them from the loss of a process."""

    def __init__(
        self, config: Config, interface: Interface, package: EnvPackage, seed: int
    ) -> None:
        # A private Ray starts with it blocked, which an env's subprocesses would inherit.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        self._config, self._interface = config, interface
        self._package, self._seed = package, seed
        self._explorer = Explorer(config, interface, np.random.default_rng(seed))
        self._closing = ExitStack()
        self._eval_envs: EnvBatch | None = None
        # There are none during the warm-up.
        self._actors: Sequence[Actor] = ()
        self._has_gap = False
        self._failure: Td3Error | None = None

    def collect(
        self, actors: Sequence[Actor], random_transitions: int, time_limit: int = 0
    ) -> Chunk:
        batches: list[Steps] = []
        try:
            for _ in range(0 if self._failure else self._config.worker_steps):
                self._actors = actors if random_transitions <= 0 else ()
                self._collector.time_limit = time_limit
                for steps in self._collector.collect(self._collector.count):
                    self._explorer.end(steps.envs[steps.ended])
                    batches.append(steps)
                    random_transitions -= len(steps.envs)
        except BaseException as error:
            self._failure = _as_ours(error)
        has_gap, self._has_gap = self._has_gap, False
        sizes = [len(steps.envs) for steps in batches]
        return Chunk(Steps.joined(batches) if batches else None, sizes, has_gap, self._failure)

    def evaluate(
        self, actor: Actor, episodes: int, seed: int, max_steps: int, time_limit: int
    ) -> Episodes | Td3Error:
        try:
            if self._failure:
                return self._failure
            envs = self._eval_envs = self._eval_envs or self._open(
                min(episodes, self._config.num_envs)
            )
            if share_a_robot(envs.env, self._collector.envs.env):
                self._give_up_episodes()
            return Episodes(episodes, max_steps, time_limit).run(
                envs, ActorController(actor, envs.count), seed
            )
        except BaseException as error:
            return _as_ours(error)

    def close(self) -> Td3Error | None:
        try:
            self._closing.close()
        except BaseException as error:
            return _as_ours(error)
        return None

    def _give_up_episodes(self) -> None:
        self._collector.stop()
        self._explorer.end(np.arange(self._collector.count))
        self._has_gap = True

    def _open(self, count: int) -> EnvBatch:
        members = expect_unchanged(self._interface, self._config, self._maker.several(count))
        return batch_of(members, self._interface.reader)

    @cached_property
    def _collector(self) -> Collector:
        envs = self._open(self._config.num_envs)
        self._explorer.reserve(envs.count)
        return Collector(envs, self._act, self._config, self._interface, self._seed)

    @cached_property
    def _maker(self) -> EnvMaker:
        return EnvMaker(self._package.open(), self._config.env_kwargs, self._closing)

    def _act(self, envs: Indices, rows: Rows) -> Rows:
        if self._collector.envs.device is not HOST:
            raise UsageError("an env on a GPU is stepped where the learner is. Use no workers")
        if first_non_finite(rows):
            raise TrainingError("the observation is NaN or infinite")
        return self._explorer.act(envs, rows, [actor.unit_actions for actor in self._actors])
