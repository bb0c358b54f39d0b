"""Steps a batch of envs with an exploring actor: in the training loop, and in each worker."""

from collections.abc import Callable
from typing import Any

import numpy as np

from td3_train._actor.actor import ActorController
from td3_train._arrays import HOST, Indices, Rows
from td3_train._collect.delay import DelayLine
from td3_train._collect.trace import EpisodeActions
from td3_train._config.schema import Config
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.interface import Interface
from td3_train._envs.singles import SingleEnvs
from td3_train._evaluate.episodes import Episodes
from td3_train._run.checkpoint import Arrays, Checkpoint, within

# From some envs and their observations to their actions.
Act = Callable[[Indices, Rows], Rows]


def derived_seed(seed: int, number: int) -> int:
    entropy = np.random.SeedSequence([seed, number])
    return int(entropy.generate_state(1)[0] >> 2)  # some envs take only 31 bits


class Collector:
    def __init__(
        self,
        envs: EnvBatch,
        act: Act,
        config: Config,
        interface: Interface,
        seed: int,
        keeps_traces: bool = False,
    ) -> None:
        self.envs, self.count, self._act, self._seed = envs, envs.count, act, seed
        self._starts = 0
        self._delay = (
            DelayLine(config, interface, envs.count, seed) if config.action_delay[1] else None
        )
        # The steps after which an episode is truncated, or 0; and how many each has had under it.
        self.time_limit, self._ages = 0, np.zeros(envs.count, np.intp)
        self._keeps_traces = keeps_traces and isinstance(envs, SingleEnvs)
        self._traces: dict[int, EpisodeActions] = {}
        # An evaluation that takes some of the envs' next episodes, since it has no envs of its own.
        self.guest: tuple[Episodes, ActorController] | None = None

    def _next_seed(self, env: int) -> int:
        self._starts += 1
        self._ages[env if isinstance(self.envs, SingleEnvs) else slice(None)] = 0
        if self._keeps_traces:
            self._traces[env] = EpisodeActions(self._starts, [], [])
        return derived_seed(self._seed, self._starts)

    def collect(self, most: int) -> list[Steps]:
        """One step of the envs, and up to `most` transitions of it."""
        envs = self.envs.ready(self._next_seed, most)
        rows = self.envs.observe(envs)
        if self.guest:
            steps = self._step_with_guest(envs, rows)
        else:
            steps = self.envs.step(envs, self._actions(envs, rows) if len(envs) else None)
        if self.time_limit:
            steps = self._truncated(steps)
        if self._traces and self.envs.device is HOST:
            for row, env in enumerate(steps.envs.tolist()):
                self._traces[env].add(steps, row)
                if steps.ended[row]:
                    del self._traces[env]
        if self._delay and len(steps.envs):
            steps = self._delay.as_chosen(steps)
        steps = steps.only(slice(most)) if len(steps.envs) > most else steps
        return [steps] if len(steps.envs) else []

    def _actions(self, envs: Indices, rows: Rows) -> Rows:
        if not self._delay:
            return self._act(envs, rows)
        chosen = self._act(envs, self._delay.observed(envs, rows))
        return self._delay.delayed(envs, self.envs.device.put(chosen))

    def _truncated(self, steps: Steps) -> Steps:
        """A vector env is only reset as a whole, and not while an evaluation runs in it."""
        here = HOST.index(steps.envs)
        self._ages[here] += 1
        if np.count_nonzero(steps.ended):
            self._ages[steps.envs[steps.ended]] = 0
        if not np.count_nonzero(is_due := self._ages[here] >= self.time_limit):
            return steps
        if isinstance(self.envs, SingleEnvs):
            self.envs.is_running[steps.envs[is_due]] = False
        elif self.guest and len(self.guest[0].envs):
            return steps
        else:
            is_due = ~steps.ended
            self.envs.stop()
            self.envs.is_fresh[:] = True  # as they will be, so that an evaluation can begin
        return steps._replace(truncated=steps.truncated | is_due, ended=steps.ended | is_due)

    def _step_with_guest(self, envs: Indices, rows: Rows) -> Steps:
        """The guest's steps are not training's."""
        assert self.guest
        (guest, controller), put = self.guest, self.envs.device.put
        guest.assign(envs[self.envs.is_fresh[envs]], controller)
        is_guests = np.isin(envs, guest.envs)
        ours, theirs = np.flatnonzero(~is_guests), np.flatnonzero(is_guests)
        actions = put(np.zeros((len(envs), self.envs.action_size)))
        if len(ours):
            actions[put(ours)] = put(self._actions(envs[ours], rows[put(ours)]))
        if len(theirs):
            actions[put(theirs)] = guest.act(controller, envs[theirs], rows[put(theirs)])
        steps = self.envs.step(envs, actions)
        guest.add(steps.only(theirs))
        return steps.only(ours)

    def stop(self) -> None:
        """Gives up the running episodes."""
        self.envs.stop()
        self._traces.clear()
        self.guest = None
        if self._delay:
            self._delay.end(np.arange(self.count))

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        numbers, arrays = [], Arrays()
        for env, trace in sorted(self._traces.items()):
            if own := trace.arrays():
                numbers.append([env, trace.number])
                arrays |= within(f"trace.{env}", own)
        state = {"starts": self._starts, "traces": numbers, "ages": self._ages.tolist()}
        if self._delay:
            state["delay"], own = self._delay.capture()
            arrays |= within("delay", own)
        return state, arrays

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state["collector"]
        self._starts, ages = state["starts"], state.get("ages", [])[: self.count]
        self._ages[: len(ages)] = ages
        if "delay" in state and not (
            self._delay and self._delay.restore(state["delay"], checkpoint.group("delay"))
        ):
            return  # without the actions that were under way, the episodes start again
        for env, number in state["traces"] if self._keeps_traces else ():
            actions, prints = (checkpoint[f"trace.{env}.{n}"] for n in ("actions", "fingerprints"))
            self._traces[env] = EpisodeActions(number, list(actions), prints.tolist())

    def resume(self) -> list[int]:
        """After `restore`. Gives the envs that are back in mid-episode."""
        envs, traces, self._traces = self.envs, self._traces, {}
        for env, trace in traces.items():
            if isinstance(envs, SingleEnvs) and env < envs.count:
                envs.reset(env, derived_seed(self._seed, trace.number))
                envs.is_running[env] = is_back = trace.replay(envs, env)
                self._traces |= {env: trace} if is_back else {}
        if self._delay:
            self._delay.end(np.setdiff1d(np.arange(self.count), list(self._traces)))
        return list(self._traces)
