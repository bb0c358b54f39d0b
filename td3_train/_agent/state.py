"""All that an agent consists of. It acts, stores and learns, on rows of a batch of envs."""

import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from td3_serve._shared.errors import UsageError
from td3_train._actor.actor import Actor
from td3_train._actor.history import History
from td3_train._actor.layers import Linear
from td3_train._actor.trained import ACTORS, RECENT_INPUTS, TrainedActor, describe, read_interface
from td3_train._agent.scale_monitor import ScaleMonitor
from td3_train._arrays import HOST, Indices, Rows, device_of, gpu
from td3_train._collect.exploration import Explorer
from td3_train._config.schema import Config, first_update, warmup
from td3_train._config.settings import amend
from td3_train._data.data_checks import expect_episodes
from td3_train._data.datasets import fingerprints
from td3_train._data.experience import Experience
from td3_train._data.hindsight import rows_for
from td3_train._envs.batch import Steps
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import first_non_finite, magnitude
from td3_train._errors import DivergenceError, TrainingError, TransitionError
from td3_train._learn import native
from td3_train._learn.compiled import CompiledExecutor, is_worth_compiling
from td3_train._learn.cuda_graph import CudaGraphExecutor
from td3_train._learn.executor import Executor
from td3_train._learn.learner import Learner
from td3_train._learn.losses import Losses
from td3_train._run.checkpoint import Arrays, Checkpoint, within

# Of the newest transitions, so many are kept with an actor, to see how it acts.
_KEPT, _NEWEST = 256, 2000


def _executor_for(config: Config, interface: Interface, is_on_gpu: bool) -> type[Executor]:
    if config.executor == "torch":
        return Executor
    if is_on_gpu:
        return CudaGraphExecutor
    if config.executor == "auto" and not native.lacks(config, interface):
        return native.NativeExecutor
    return CompiledExecutor if is_worth_compiling(config) else Executor


class AgentState:
    """Each env that it has met has a slot: its row in the arrays of running episodes."""

    @torch.inference_mode(False)
    def __init__(self, config: Config, interface: Interface) -> None:
        self.config, self.interface = config, interface
        self.device = gpu.choose_device(config.device)
        is_on_gpu = gpu.is_gpu(self.device)
        self._gpu = gpu.torch_device(self.device) if is_on_gpu else None
        self.random = np.random.default_rng(config.seed)
        self.explorer = Explorer(config, interface, self.random)
        self.experience = experience = Experience(config, interface, self._gpu or HOST)
        sizes = experience.inputs.size, experience.critic_input_size, interface.actions.size
        self.learner = Learner(*sizes, config, self.device)
        self.executor = _executor_for(config, interface, is_on_gpu)(self.learner, experience)
        self.scale_monitor = ScaleMonitor(
            experience, self.learner, interface.stored_observations.labels
        )
        self.steps = self.logged = 0
        # The steps after which an evaluation's episode ends, or 0.
        self.time_limit = 0 if config.max_episode_steps == "auto" else config.max_episode_steps
        self._actor_names = list(ACTORS)[: 1 + config.optimistic_actor]
        self.datasets: list[dict[str, Any]] = []
        self._slots: dict[Hashable, int] = {}
        self._updates_owed, self._last_batch = 0.0, 1

    def start_from(self, actor: Actor) -> None:
        """Of `init`. The config has its shape."""
        self.learner.start_from([each for each in actor.layers if isinstance(each, Linear)])
        assert actor.normalizer
        self.experience.scaling.adopt(
            actor.normalizer.picked(range(actor.inputs.observations.size))
        )

    def slots(self, env_indices: Iterable[Hashable]) -> Indices:
        known = len(self._slots)
        slots = [self._slots.setdefault(index, len(self._slots)) for index in env_indices]
        if len(self._slots) > known:
            self.explorer.reserve(len(self._slots))
            self.experience.reserve(len(self._slots))
        return np.array(slots, np.intp)

    @property
    def warmup_left(self) -> int:
        """The steps of random actions that are still to come."""
        return 0 if self.config.init else warmup(self.config) - self.steps - self.logged

    def act(self, slots: Indices, rows: Rows, explores: bool = True) -> Rows:
        """In the env's units, in float64."""
        self._screen("the observation (obs)", slots, rows := self._workable(rows))
        acting = () if explores and self.warmup_left > 0 else self._actor_names
        actors = [partial(self._unit_actions, name) for name in acting]
        try:
            return self.explorer.act(slots, rows, actors, explores)
        except TrainingError as error:
            raise type(error)(f"step {self.steps + 1}: {error}") from None

    def _workable(self, rows: Rows) -> Rows:
        """Rows stay on the host, and on a GPU if the agent is on one."""
        return rows if device_of(rows) is HOST else (self._gpu or HOST).put(rows)

    def _unit_actions(self, which: str, inputs: Rows) -> Rows:
        if normalizer := self.experience.normalizers()[1]:
            inputs = normalizer.on(device_of(inputs))(inputs)
        return self.executor.act(which, inputs)

    def store(self, steps: Steps) -> None:
        """`steps.envs` are slots. NaN or infinity is refused, and changes nothing."""
        if device_of(steps.obs) is not HOST:
            obs, action, after = map(self._workable, (steps.obs, steps.action, steps.next_obs))
            steps = steps._replace(obs=obs, action=action, next_obs=after)
        slots, scaling = steps.envs, self.experience.scaling
        self._screen("the observation (next_obs)", slots, steps.next_obs)
        if not magnitude(steps.reward) <= scaling.reward_alarm:  # the buffer rounds it to float32
            self._expect_finite("the reward", slots, HOST.floats(steps.reward[:, None], ""), None)
            scaling.review_soon()
        self.experience.add(steps, self.steps + 1)
        if self.explorer.history.is_needed:  # what was really done may differ
            self.explorer.history.follow(self.experience.history, slots)
        if np.count_nonzero(ended := steps.ended):
            self.explorer.end(slots[ended])
        self.steps += len(slots)
        self._last_batch = len(slots)

    def expect_finite(self, steps: Steps) -> None:
        """What `store` leaves to `act`, for steps that came from elsewhere."""
        self._expect_finite("the action", steps.envs, steps.action, None)
        self._screen("the observation (obs)", steps.envs, steps.obs)

    def _screen(self, what: str, slots: Indices, rows: Rows) -> None:
        """One comparison finds both what is not finite and what may be an outlier."""
        if not magnitude(rows) <= self.experience.scaling.observation_alarm:
            self._expect_finite(what, slots, rows, self.interface.stored_observations.names)
            self.experience.scaling.review_soon()

    def _expect_finite(
        self, what: str, slots: Indices, rows: Rows, names: Sequence[str] | None
    ) -> None:
        if place := first_non_finite(rows):
            row, i = place
            where = f" in element {names[i] if names else i!r}" if rows.shape[1] > 1 else ""
            where += f", in env {list(self._slots)[slots[row]]}" if len(self._slots) > 1 else ""
            value = "NaN" if math.isnan(rows[row, i]) else "infinite"
            raise TransitionError(f"step {self.steps + 1}: {what} is {value}{where}")

    def take_over(self, slots: Indices, history: History) -> None:
        """These envs are in mid-episode, and another actor has brought them there."""
        self.experience.first_steps.lose(slots)
        for own in (self.explorer.history, self.experience.history) if history.is_needed else ():
            own.follow(history, slots)

    def all_slots(self) -> Indices:
        return np.arange(len(self._slots))

    def end(self, slots: Indices) -> None:
        """Ends these episodes, as a time limit would."""
        self.experience.end(slots)
        self.explorer.end(slots)

    def rows_logged(self, log: Steps) -> int:
        """How many of its first rows have been read before, as of a file that has grown since."""
        read, count = 0, len(log.envs)
        for each in (each for each in self.datasets if "moves" in each):
            if (rows := each["rows"]) <= count - read:
                found = fingerprints(log.only(slice(read, read + rows)))
                if found["moves"] == each["moves"] and found["outcomes"] != each["outcomes"]:
                    raise UsageError(
                        "the run has learnt from these steps with other rewards or terminations. "
                        "Start a new run with them, and this one as --init"
                    )
                read += rows * (found["moves"] == each["moves"])
        if read or not any(each["rows"] == count and "moves" not in each for each in self.datasets):
            return read
        # An early checkpoint has no fingerprint, but its buffer begins with the log.
        buffer, units = self.experience.buffer, self.experience.to_unit(log.action)
        first = buffer.on_host()[: len(units), buffer.columns["action"]]
        if buffer.added > buffer.capacity:
            warnings.warn(
                "a log of this length was read before, and is taken for the same", stacklevel=2
            )
            return count
        return count * np.allclose(first, units, atol=1e-6)

    def add_logged(self, log: Steps, name: str = "") -> None:
        rows, held = len(log.envs), self.logged if self.config.logged_share else 0
        if (needed := rows_for(self.config, held + rows)) > self.config.buffer_size:
            where = ", in a new run with this one as --init" * bool(self.steps)
            raise UsageError(
                f"the data has {needed:,} transitions: raise buffer_size to hold them{where}"
            )
        if self.experience.history.is_needed or self.config.her:
            expect_episodes(log)
        self.experience.point_out_other_units(log.action)
        self.experience.add_logged(log)
        self.experience.scaling.review_soon()
        self.logged += rows
        self.datasets.append({"name": name, "rows": rows} | fingerprints(log))

    def update(self) -> Losses | None:
        """Makes the updates that the last batch of steps has earned. Offline, it makes one."""
        if self.config.offline:
            return self._update_offline()
        learning = self.steps + self.logged - first_update(self.config) + 1
        is_learning = learning > 0 and len(self.experience.buffer) > 0
        if is_learning:
            self._updates_owed += self.config.updates_per_step * min(self._last_batch, learning)
        is_first = not self.learner.updates and self._updates_owed > 1 - 1e-9
        if is_first or self.experience.scaling.is_due:
            self.scale_monitor.review(self.steps, is_learning)
        if not is_learning:
            return None
        before = self.learner.updates
        while self._updates_owed > 1 - 1e-9:
            self._updates_owed -= 1
            self.executor.update(self.random)
        return self._losses() if self.learner.updates > before else None

    def _update_offline(self) -> Losses:
        if not len(self.experience.buffer):
            raise UsageError("an offline run learns from logged data, and there is none yet")
        if not self.learner.updates or self.experience.scaling.is_due:
            self.scale_monitor.review(self.steps, True)
        self.executor.update(self.random)
        self.steps += 1
        return self._losses()

    def _losses(self) -> Losses:
        return self.learner.losses(self.experience.reward_divisor)

    def update_on(self, batch: Steps) -> Losses:
        """Makes one update on these single steps, which the statistics then include."""
        experience = self.experience
        if experience.history.is_needed:
            raise UsageError("single transitions lack the past that this actor sees. Use add_data")
        if self.config.batch_norm and len(batch.envs) == 1:
            raise UsageError("batch_norm needs a batch of at least 2 transitions")
        experience.point_out_other_units(batch.action)
        experience.note_logged(batch)
        numbers = np.array([batch.reward, self.config.gamma * ~batch.terminated], np.float32)[
            ..., None
        ]
        fields = {
            **experience.fields(batch, experience.history),
            "return": numbers[0],
            "discount": numbers[1],
        }
        rows = np.hstack([fields[name] for name in experience.buffer.columns])
        if experience.scaling.is_due or not self.learner.updates:
            self.scale_monitor.review(self.steps, True, rows)
        experience.count_single_steps(batch)
        self.executor.learn(rows, self.random)
        return self._losses()

    def trained(self, which: str = "main") -> TrainedActor:
        arrays = self._weights(*ACTORS.values()) | self.experience.scaling.arrays()
        copies = {name: array.copy() for name, array in arrays.items()}
        return TrainedActor(
            self.config,
            self.interface,
            copies | self._recent() | self.experience.first_steps.arrays(),
            self.steps,
            self.learner.updates,
            which,
            self.time_limit,
        )

    def _recent(self) -> Arrays:
        rows = self.experience.sample(_KEPT, _NEWEST)
        return {RECENT_INPUTS: rows[:, self.experience.buffer.columns["obs"]]}

    def _weights(self, *owners: str) -> Arrays:
        """Of these networks, or of all with their optimisers."""
        tensors = self.learner.tensors().items()
        arrays = {n: HOST.put(t) for n, t in tensors if not owners or n.partition(".")[0] in owners}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergenceError(f"{name} is NaN or infinite: training has diverged")
        return arrays

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        """It changes nothing."""
        experience, arrays = self.experience.capture()
        state = {
            "updates_owed": self._updates_owed,
            "last_batch": self._last_batch,
            "logged": self.logged,
            "datasets": self.datasets,
            "members": self.learner.members,
            "envs": list(self._slots),
            "random": self.random.bit_generator.state,
            "experience": experience,
        }
        arrays |= within("explorer", self.explorer.capture()) | self._weights() | self._recent()
        description = describe(
            self.config, self.interface, self.steps, self.learner.updates, self.time_limit
        )
        return description | {"agent": state}, arrays

    @classmethod
    def restored(cls, checkpoint: Checkpoint, changes: Mapping[str, Any]) -> "AgentState":
        before, state = checkpoint.config, checkpoint.state["agent"]
        config = amend(before, changes)
        agent = cls(config, read_interface(checkpoint).described_by(config))
        for name, tensor in agent.learner.tensors().items():
            tensor.copy_(torch.from_numpy(checkpoint[name]).reshape(tensor.shape))
        agent.learner.updates = checkpoint.state["updates"]
        agent.learner.set_rates()
        changed = config.critic_members != before.critic_members
        agent.learner.choose(config.critic_members if changed else state["members"])
        agent.slots(state["envs"])
        agent.experience.restore(state["experience"], checkpoint)
        agent.explorer.restore(checkpoint.group("explorer"))
        agent.random.bit_generator.state = state["random"]
        agent.steps, agent.logged, agent.datasets = (
            checkpoint.state["steps"],
            state["logged"],
            state["datasets"],
        )
        if config.max_episode_steps == before.max_episode_steps:
            agent.time_limit = checkpoint.state.get("time_limit", 0)
        agent._updates_owed, agent._last_batch = state["updates_owed"], state["last_batch"]
        return agent
