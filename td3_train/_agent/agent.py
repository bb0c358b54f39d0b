"""TD3 for a loop of your own."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space

from td3_serve._runtime import tensors
from td3_serve._shared.errors import UsageError
from td3_train._actor.trained import TrainedActor, chosen_actor
from td3_train._agent.actor_state import ActorState
from td3_train._agent.state import AgentState
from td3_train._arrays import HOST, Device, Indices, Rows, device_for, device_of, is_tensor
from td3_train._config.schema import Config
from td3_train._config.settings import resolve
from td3_train._data.datasets import read_transitions
from td3_train._data.recordings import Reward
from td3_train._data.sources import read_log
from td3_train._envs.batch import Steps
from td3_train._envs.forms import as_gymnasium_space
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import Reader, leaves
from td3_train._envs.terms import parts_of
from td3_train._errors import CheckpointError, TransitionError
from td3_train._learn.learner import Snapshot
from td3_train._learn.losses import Losses
from td3_train._run.checkpoint import open_checkpoint, read_state, write_checkpoint
from td3_train._run.folder import LATEST, locate

EnvIndex = int | Sequence[int] | Indices | None


class Agent:
    """Acts, remembers and learns. Observations and actions are in the env's own units.

    `settings` are those of docs/settings.md. The spaces are one env's. `act` and `observe` also
    take a batch, with a row for each of the envs in `env_index`: by default, 0, 1 and so on.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        preset: str = "td3",
        **settings: Any,
    ) -> None:
        config = resolve({"preset": preset, **settings})
        if config.action_delay[1]:
            raise UsageError(
                "action_delay is for `train`, which steps the env. In a loop of your own, give the "
                "env an earlier action, and `observe` the newest"
            )
        for name in (name for name in ("init", "her") if getattr(config, name)):
            raise UsageError(f"{name} is for `train`, which has the env")
        spaces = as_gymnasium_space(observation_space), as_gymnasium_space(action_space)
        state = AgentState(config, Interface.of(*spaces, config).described_by(config))
        self._acting: AgentState | ActorState = state

    @property
    def _state(self) -> AgentState:
        if isinstance(self._acting, ActorState):
            raise CheckpointError(
                "this agent was loaded from the best checkpoint, which holds only an actor: it can "
                f"act, be evaluated and be exported. To go on training, load {LATEST}"
            )
        return self._acting

    @property
    def config(self) -> Config:
        return self._acting.config

    @property
    def steps(self) -> int:
        """Transitions observed, without logged ones."""
        return self._acting.steps

    @property
    def updates(self) -> int:
        state = self._acting
        return state.updates if isinstance(state, ActorState) else state.learner.updates

    def act(self, obs: Any, explore: bool = True, *, env_index: EnvIndex = None) -> Any:
        """An element of the action space or a batch. With `explore=False`, the export's."""
        state, (envs, is_batch) = self._acting, self._envs(obs, env_index)
        interface, space = state.interface, state.interface.exported.actions
        rows = self._rows(interface.exported.actor_reader, obs, len(envs), is_batch)
        chosen = state.act(state.slots(envs), interface.wrapped_rows(rows, of_actor=True), explore)
        actions = space.for_env(interface.unwrapped_actions(chosen))
        if not is_batch:
            return space.shaped(actions[0], np.asarray)
        if not is_tensor(example := _first_array(obs)) and device_for(example) is HOST:
            return space.shaped(actions, np.asarray)
        device = device_of(tensors.as_tensor(example, "obs"))
        return space.shaped(actions, lambda part: tensors.like(device.put(part), example))

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env_index: EnvIndex = None,
    ) -> None:
        """Store one step, or one of each env. NaN or infinity is refused, and changes nothing."""
        state, (envs, is_batch) = self._state, self._envs(obs, env_index)
        count, interface = len(envs), state.interface
        before, after = (
            interface.wrapped_rows(self._rows(interface.exported.reader, each, count, is_batch))
            for each in (obs, next_obs)
        )
        device = device_of(before)
        actions = self._actions(action, count, device)
        if not is_batch:
            terminated, truncated = bool(terminated), bool(truncated)
        named = {"reward": reward, "terminated": terminated, "truncated": truncated}
        rewards, *ends = (self._numbers(name, each, count, HOST) for name, each in named.items())
        steps = Steps.of(
            state.slots(envs), before, actions, rewards, device.put(after), *(e != 0 for e in ends)
        )
        state.expect_finite(steps)
        state.store(steps)
        state.experience.point_out_other_units(actions)

    def reset(self, env_index: EnvIndex = None) -> None:
        """Say that an episode ended without `observe` seeing its end: of these envs, or of all."""
        state = self._acting
        state.end(
            state.all_slots() if env_index is None else state.slots(self._envs(None, env_index)[0])
        )

    def add_data(
        self, data: str | os.PathLike[str] | Mapping[str, Any], reward: Reward | None = None
    ) -> int:
        """Fill the buffer from logged transitions, which count towards the warm-up.

        `data` and `reward` are as for `train`, or `data` maps names to arrays.
        """
        if isinstance(data, Mapping):
            log = read_transitions(data, self._state.interface)
        else:
            log = read_log(Path(data)).steps(self._state.interface, reward)
        self._state.add_logged(log)
        return len(log.envs)

    def update(self, batch: Mapping[str, Any] | None = None) -> Losses | None:
        """Make the last `observe`'s updates, and give the last losses; None before learning starts.

        With `batch`, arrays named like `observe`'s arguments, make one update on exactly that.
        """
        if batch is None:
            return self._state.update()
        if not isinstance(batch, Mapping):
            raise UsageError("a batch maps obs, action, reward, next_obs and terminated to arrays")
        return self._state.update_on(read_transitions(batch, self._state.interface))

    def choose_critics(self, members: Sequence[int] | None = None) -> None:
        """Limit the ensemble to these members, or use all again. The others stand still."""
        self._state.learner.choose(members)

    def snapshot_critics(self, members: Sequence[int] | None = None) -> Snapshot:
        """A copy of these members, or of all, for `restore_critics`."""
        return self._state.learner.snapshot(members)

    def restore_critics(self, snapshot: Snapshot) -> None:
        self._state.learner.restore(snapshot)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on exactly, as one safetensors file."""
        write_checkpoint(_checkpoint_path(path), *self._state.capture())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, checkpoint: str | None = None, **settings: Any
    ) -> Self:
        """From a checkpoint file, or a run folder: its latest checkpoint, or its "best".

        The best one has only the actor. `settings` may change what a resumed run may.
        """
        file = locate(Path(path), checkpoint)[1] if checkpoint else _checkpoint_path(path)
        agent = cls.__new__(cls)
        if "agent" in read_state(file):
            with open_checkpoint(file) as opened:
                agent._acting = AgentState.restored(opened, settings)
        else:
            agent._acting = ActorState(*chosen_actor(Path(path), checkpoint, "main"), settings)
        return agent

    def _envs(self, obs: Any, env_index: EnvIndex) -> tuple[Sequence[Any], bool]:
        """Their indices, and whether `obs` is a batch."""
        if env_index is None:
            count = self._acting.interface.exported.observations.rows_in(obs)
            return range(count or 1), count is not None
        given = env_index.tolist() if hasattr(env_index, "tolist") else env_index
        if not isinstance(given, list | tuple | range):
            return [given], False
        if not 0 < len(given) == len(set(given)):
            raise UsageError("for a batch, env_index lists one or more distinct envs")
        return given, True

    def _rows(self, reader: Reader, obs: Any, count: int, is_batch: bool) -> Rows:
        try:
            return (
                reader.rows(obs, count, device_for(_first_array(obs)))
                if is_batch
                else reader.one(obs)[None]
            )
        except UsageError as error:
            raise TransitionError(f"step {self.steps + 1}: {error}") from None

    def _actions(self, action: Any, count: int, device: Device) -> Rows:
        """As the learner has them. A Dict's or Tuple's may also come flat."""
        interface = self._state.interface
        space, parts = interface.exported.actions, []
        given = {"action": (action, space.size)}
        try:
            if space.terms and isinstance(action, Mapping | tuple):
                pairs = zip(space.terms, parts_of(action, space.terms), strict=True)
                given = {f"action {term.name!r}": (part, term.size) for term, part in pairs}
        except UsageError as error:
            raise TransitionError(f"step {self.steps + 1}: {error}") from None
        for name, (part, size) in given.items():
            # A narrow range far from zero needs all the digits of a float64.
            is_exact = device is HOST and getattr(part, "dtype", None) == np.dtype(float)
            checked = self._numbers(name, part, count * size, device)
            parts.append((np.asarray(part) if is_exact else checked).reshape(count, size))
        flat = parts[0] if len(parts) == 1 else device.xp.concatenate(parts, axis=1)
        return interface.wrapped_actions(flat)

    def _numbers(self, field: str, value: Any, size: int, device: Device) -> Rows:
        what = f"step {self.steps + 1}: the {field}"
        if math.prod((flat := device.floats(value, what).reshape(-1)).shape) != size:
            raise TransitionError(f"{what} has {len(flat)} elements instead of {size}")
        return flat


def agent_of(state: AgentState) -> Agent:
    agent = Agent.__new__(Agent)
    agent._acting = state
    return agent


def state_of(agent: Agent) -> AgentState:
    return agent._state


def actor_of(agent: Agent, which: str) -> TrainedActor:
    return agent._acting.trained(which)


def checkpoint_of(agent: Agent) -> str | None:
    """The name by which an export of that checkpoint knows it, if the agent is still just that."""
    return agent._acting.checkpoint if isinstance(agent._acting, ActorState) else None


def _first_array(obs: Any) -> Any:
    return next(leaves(obs), ("", None))[1]


def _checkpoint_path(path: str | os.PathLike[str]) -> Path:
    return Path(path, LATEST) if Path(path).is_dir() else Path(path)
