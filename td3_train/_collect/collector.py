"""Steps a batch of envs with an exploring actor: in the training loop, and in each worker."""

from collections.abc import Callable
from typing import Any

import numpy as np

from td3_train._arrays import HOST, Indices, Rows
from td3_train._collect.trace import Trace
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.singles import SingleEnvs
from td3_train._evaluate.episodes import Controller, Episodes
from td3_train._run.checkpoint import Arrays, Checkpoint, within

# From some envs and their observations to their actions.
Act = Callable[[Indices, Rows], Rows]


def derived_seed(seed: int, number: int) -> int:
    entropy = np.random.SeedSequence([seed, number])
    return int(entropy.generate_state(1)[0] >> 2)  # some envs take only 31 bits


class Collector:
    def __init__(self, envs: EnvBatch, act: Act, seed: int, keeps_traces: bool = False) -> None:
        self.envs, self.count, self._act, self._seed = envs, envs.count, act, seed
        self._starts = 0
        self._keeps_traces = keeps_traces and isinstance(envs, SingleEnvs)
        self._traces: dict[int, Trace] = {}
        # An evaluation that takes some of the envs' next episodes, since it has no envs of its own.
        self.guest: tuple[Episodes, Controller] | None = None

    def _next_seed(self, env: int) -> int:
        self._starts += 1
        if self._keeps_traces:
            self._traces[env] = Trace(self._starts)
        return derived_seed(self._seed, self._starts)

    def collect(self, most: int) -> list[Steps]:
        """One step of the envs, and up to `most` transitions of it."""
        envs = self.envs.ready(self._next_seed, most)
        rows = self.envs.observe(envs)
        if self.guest:
            steps = self._step_with(*self.guest, envs, rows)
        else:
            steps = self.envs.step(envs, self._act(envs, rows) if len(envs) else None)
        if self._traces and self.envs.device is HOST:
            for row, env in enumerate(steps.envs.tolist()):
                self._traces[env].add(steps, row)
        return (
            [steps if len(steps.envs) <= most else steps.only(slice(most))]
            if len(steps.envs)
            else []
        )

    def _step_with(
        self, guest: Episodes, controller: Controller, envs: Indices, rows: Rows
    ) -> Steps:
        """The guest's steps are not training's."""
        guest.assign(envs[self.envs.is_fresh[envs]], controller)
        is_guests, device = np.isin(envs, guest.envs), self.envs.device
        ours, theirs = np.flatnonzero(~is_guests), np.flatnonzero(is_guests)
        actions = device.put(np.zeros((len(envs), self.envs.action_size)))
        for places, act in (
            (ours, self._act),
            (theirs, lambda *given: guest.act(controller, *given)),
        ):
            if len(places):
                actions[device.put(places)] = device.put(
                    act(envs[places], rows[device.put(places)])
                )
        steps = self.envs.step(envs, actions)
        guest.add(steps.only(theirs))
        return steps.only(ours)

    def stop(self) -> None:
        """Gives up the running episodes."""
        self.envs.stop()
        self._traces.clear()

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        traces = {
            env: trace for env, trace in sorted(self._traces.items()) if trace.can_be_replayed
        }
        arrays: Arrays = {}
        for env, trace in traces.items():
            arrays |= within(f"trace.{env}", trace.arrays())
        return {
            "starts": self._starts,
            "traces": [[env, t.number] for env, t in traces.items()],
        }, arrays

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state["collector"]
        self._starts = state["starts"]
        for env, number in state["traces"] if self._keeps_traces else ():
            self._traces[env] = Trace.restored(number, checkpoint.group(f"trace.{env}"))

    def resume(self) -> list[int]:
        """After `restore`. Gives the envs that are back in mid-episode."""
        envs, traces = self.envs, self._traces
        self._traces = {}
        for env, trace in traces.items():
            if isinstance(envs, SingleEnvs) and env < envs.count:
                envs.is_running[env] = trace.replay(
                    envs, env, derived_seed(self._seed, trace.number)
                )
                self._traces |= {env: trace} if envs.is_running[env] else {}
        return list(self._traces)
