"""The learner's side of `--workers`: it asks for transitions, and replaces lost workers."""

import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from td3_serve._shared.errors import Td3Error
from td3_train._actor.actor import Actor
from td3_train._actor.trained import ACTORS
from td3_train._agent.state import AgentState
from td3_train._arrays import Indices
from td3_train._cluster.env_package import EnvPackage
from td3_train._cluster.session import expect_room
from td3_train._collect.collector import derived_seed
from td3_train._collect.worker import Chunk, Worker
from td3_train._envs.batch import Steps
from td3_train._errors import TrainingError
from td3_train._evaluate.episodes import Episodes, Evaluation, Plan
from td3_train._run.checkpoint import Arrays, Checkpoint

# A worker steps only on request. With two open, it goes on while its answer waits to be read.
_OPEN_REQUESTS = 2
_MOST_LOSSES_IN_A_ROW = 3
_PATIENCE_SECONDS, _CLOSING_SECONDS = 0.2, 8


@dataclass(eq=False)
class _Member:
    """A place in the pool, and the worker that holds it now."""

    number: int
    worker: Any = None
    node: str | None = None
    requests: deque[Any] = field(default_factory=deque)
    losses: int = 0


class WorkerPool:
    """Ray never repeats a request, each answer is read once, and a worker's are read in order. When
    one is lost, so is the worker with all its later answers. So no transition counts twice.

    Each worker's envs have their own slots in the agent, which sums the n-step returns.
    """

    def __init__(self, agent: AgentState, env: str, envs_per_worker: int) -> None:
        self._agent, self._starts = agent, 0
        # The steps after which an episode is truncated, or 0.
        self.time_limit = 0
        self.count = agent.config.workers * envs_per_worker
        # Ends these envs' episodes, as at a time limit, so that no window reaches across a gap.
        self.on_gap: Callable[[Indices], None] = agent.end
        reserved = [{"CPU": float(agent.config.worker_cpus)}] * agent.config.workers
        expect_room(reserved, "the run", "worker_cpus")
        self._package = EnvPackage.of(env)
        self._envs = envs_per_worker
        self._members: list[_Member] = []
        self._answered: deque[_Member] = deque()
        self._failure: Td3Error | None = None
        self._published: tuple[tuple[int, int], Any] | None = None
        # Transitions that were asked for, and are neither stored yet nor lost.
        self._expected = 0
        self._per_request = agent.config.worker_steps * envs_per_worker

    def collect(self, most: int) -> list[Steps]:
        """One worker's answer, or nothing after a short wait."""
        if self._failure:
            raise self._failure
        self._start()
        if not self._answered:
            self._find_answers()
        if not self._answered:
            return []
        member = self._answered.popleft()
        try:
            chunk: Chunk = ray.get(member.requests[0])
        except RayError as error:
            self._replace(member, error)
            return []
        member.requests.popleft()
        member.losses = 0
        if chunk.follows_a_gap:
            self._end_episodes(member)
        if chunk.failure:
            self._failure = self._blamed(member, chunk.failure)
        self._request(member)
        self._expected -= self._per_request
        return chunk.batches(member.number * self._envs, most)

    def evaluate(
        self, actor: Actor, seed: int, plan: Plan, on_step: Callable[[], None]
    ) -> Evaluation:
        """The episodes are shared among the workers as each becomes idle."""
        episodes, max_steps, time_limit = plan
        sent = ray.put(actor)
        self._start()
        unassigned = deque(range(0, episodes, self._envs))
        parts: dict[int, Episodes | None] = dict.fromkeys(unassigned)
        awaited: dict[Any, tuple[_Member, int | None]] = {
            member.requests[-1]: (member, None) for member in self._members
        }
        idle: list[_Member] = []
        while not all(parts.values()):
            on_step()
            while idle and unassigned:
                member, start = idle.pop(), unassigned.popleft()
                share = min(self._envs, episodes - start), seed + start, max_steps, time_limit
                awaited[member.worker.evaluate.remote(sent, *share)] = member, start
            for answer in ray.wait(list(awaited), timeout=_PATIENCE_SECONDS)[0]:
                member, first = awaited.pop(answer)
                if first is not None and (part := self._read_evaluation(member, answer)):
                    parts[first] = part
                elif first is not None:
                    unassigned.append(first)
                    awaited[member.requests[-1]] = member, None
                    continue
                idle.append(member)
        whole = Episodes(0, max_steps)
        for part in filter(None, parts.values()):
            whole.extend(part)
        return whole.result()

    def stop(self) -> None:
        """The workers end with the run."""

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        return {"starts": self._starts, "traces": []}, {}

    def restore(self, checkpoint: Checkpoint) -> None:
        self._starts = checkpoint.state["collector"]["starts"]

    def resume(self) -> list[int]:
        """No worker's episode can be replayed."""
        return []

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            closing = {member.worker.close.remote(): member for member in self._members}
            if closing:
                closed, _open = ray.wait(
                    list(closing), num_returns=len(closing), timeout=_CLOSING_SECONDS
                )
                for answer in closed if kind is None else ():
                    with suppress(RayError):
                        if failure := ray.get(answer):
                            raise self._blamed(closing[answer], failure)
        finally:
            for member in self._members:
                ray.kill(member.worker)

    def _start(self) -> None:
        """Put off until a resumed run has restored the count from which seeds are made."""
        while len(self._members) < self._agent.config.workers:
            self._launch(member := _Member(len(self._members)))
            self._members.append(member)

    def _launch(self, member: _Member) -> None:
        config = self._agent.config
        self._starts += 1
        placed = ray.remote(Worker).options(num_cpus=config.worker_cpus, **self._place(member))
        seed = derived_seed(config.seed, self._starts)
        member.worker = placed.remote(config, self._agent.interface, self._package, seed)
        for _ in range(_OPEN_REQUESTS):
            self._request(member)

    def _place(self, member: _Member) -> dict[str, Any]:
        """Without CPUs of its own, a worker goes to the node that has the fewest for each CPU."""
        if self._agent.config.worker_cpus:
            trials_own = ray.util.get_current_placement_group()
            strategy = PlacementGroupSchedulingStrategy(trials_own) if trials_own else "SPREAD"
            return {"scheduling_strategy": strategy}
        cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        taken = Counter(other.node for other in self._members if other is not member)
        member.node = max(cpus, key=lambda node: cpus[node] / (taken[node] + 1))
        wish = NodeAffinitySchedulingStrategy(member.node, soft=True)
        # Ray puts an actor that reserves nothing on any node, whatever the wish.
        return {"scheduling_strategy": wish, "memory": 1 << 20}

    def _request(self, member: _Member) -> None:
        random_transitions = self._agent.warmup_left - self._expected
        member.requests.append(
            member.worker.collect.remote(self._actors(), random_transitions, self.time_limit)
        )
        self._expected += self._per_request

    def _actors(self) -> Any:
        version = self._agent.steps, self._agent.learner.updates
        if self._published is None or self._published[0] != version:
            trained, names = (
                self._agent.trained(),
                list(ACTORS)[: 1 + self._agent.config.optimistic_actor],
            )
            self._published = (
                version,
                ray.put([replace(trained, which=name).explorer for name in names]),
            )
        return self._published[1]

    def _find_answers(self) -> None:
        """All that are there, so that each worker has its turn when the learner is the slower."""
        oldest = {member.requests[0]: member for member in self._members}
        ray.wait(list(oldest), timeout=_PATIENCE_SECONDS)
        ready, _ = ray.wait(list(oldest), num_returns=len(oldest), timeout=0)
        self._answered.extend(oldest[answer] for answer in ready)

    def _read_evaluation(self, member: _Member, answer: Any) -> Episodes | None:
        try:
            part: Episodes | Td3Error = ray.get(answer)
        except RayError as error:
            self._replace(member, error)
            return None
        if isinstance(part, Td3Error):
            raise self._blamed(member, part)
        return part

    def _blamed(self, member: _Member, failure: Td3Error) -> Td3Error:
        return type(failure)(f"worker {member.number}: {failure}")

    def _replace(self, member: _Member, error: RayError) -> None:
        ray.kill(member.worker)
        member.losses += 1
        if member.losses == _MOST_LOSSES_IN_A_ROW:
            raise TrainingError(
                f"worker {member.number} was lost {member.losses} times in a row. Does the env "
                "crash "
                f"its process, or does a node lack td3? Ray says: {error}"
            )
        warnings.warn(
            f"step {self._agent.steps}: worker {member.number} was lost, and is replaced",
            stacklevel=1,
        )
        self._expected -= self._per_request * len(member.requests)
        member.requests.clear()
        if member in self._answered:
            self._answered.remove(member)
        self._end_episodes(member)
        self._launch(member)

    def _end_episodes(self, member: _Member) -> None:
        self.on_gap(np.arange(self._envs) + member.number * self._envs)
