"""A batch of envs, which is the unit of all stepping. One env is a batch of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import HOST, Device, Flags, Indices, Rows, device_for, device_of, is_tensor
from td3_train._envs import info as infos
from td3_train._envs.actions import Actions
from td3_train._envs.forms import single_spaces
from td3_train._envs.info import Info
from td3_train._envs.spaces import Reader, leaves
from td3_train._envs.wrappers import Unwrapping


class Steps(NamedTuple):
    """True transitions, one for each of `envs`. Actions are in the env's units."""

    envs: Indices
    obs: Rows
    action: Rows
    reward: Doubles
    next_obs: Rows
    terminated: Flags
    truncated: Flags
    ended: Flags
    # Where a reset has taken the last observation of a truncated episode: `next_obs` is not it.
    is_lost: Flags
    # The reward beneath a NormalizeReward.
    own_reward: Doubles
    info: Info | None = None

    @classmethod
    def of(
        cls, envs: Indices, obs: Rows, action: Rows, reward: Any, next_obs: Rows, *ends: Flags
    ) -> "Steps":
        """Those that a caller gives. `ends` are `terminated` and `truncated`."""
        reward, none = np.asarray(reward, np.float64), np.zeros(len(envs), bool)
        return cls(
            envs, obs, action, reward, next_obs, ends[0], ends[1], ends[0] | ends[1], none, reward
        )

    def only(self, chosen: Indices | slice) -> "Steps":
        def part(rows: Rows) -> Rows:
            return rows[chosen if isinstance(chosen, slice) else device_of(rows).put(chosen)]

        info = self.info and self.info._replace(values=self.info.values[chosen])
        return Steps._make([*map(part, self[:-1]), info])

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        """Of those on the host."""
        ends = np.cumsum([len(part.envs) for part in parts])
        places = [slice(end - len(part.envs), end) for part, end in zip(parts, ends, strict=True)]
        *columns, info = zip(*parts, strict=True)
        numbers = infos.merged(list(zip(places, info, strict=True)), ends[-1])
        return cls._make([*map(np.concatenate, columns), numbers])


class EnvBatch(ABC):
    """An env that is not running is between two episodes."""

    def __init__(self, found: Unwrapping, count: int, reader: Reader) -> None:
        # The vector env, or the first of the single ones.
        self.env, self.count = found.env, count
        self.device: Device = HOST
        self.has_own_rewards = found.own_rewards is not None
        self.is_running = np.zeros(count, bool)
        # Of a vector env: whether an env's observation is the first of its episode.
        self.is_fresh = np.zeros(count, bool)
        self._reader, self._actions = reader, Actions.of(single_spaces(found.env)[1])
        self.action_size = self._actions.size
        self._example: Any = None
        # As the env gave it: the vector env, or the single one that was last to give any.
        self.last_observation: Any = None
        self._checks, self._episode_starts = found.checks, 0

    @abstractmethod
    def restart(self, seed: int, count: int) -> None:
        """Starts new episodes in at least the first `count` envs. Env i gets `seed + i`."""

    @abstractmethod
    def ready(self, next_seed: Callable[[int], int], most: int) -> Indices:
        """The envs that await an action, after any resets that are due."""

    @abstractmethod
    def observe(self, envs: Indices) -> Rows: ...

    @abstractmethod
    def step(self, envs: Indices, actions: Rows) -> Steps:
        """`envs` are running, and in order."""

    def stop(self) -> None:
        """Gives up all episodes."""
        self.is_running[:] = False

    def _note_library(self, observation: Any, is_vector: bool) -> None:
        """An env with arrays on a GPU takes its actions alike. So does a vector env of tensors."""
        first = next(leaves(observation), ("", None))[1]
        self.device = device_for(first)
        if self.device is not HOST or (is_vector and is_tensor(first)):
            self._example = first

    def _as_env_takes(self, actions: Rows) -> Any:
        """From one flat action, or from a batch."""
        return self._actions.shaped(actions, self._own_array)

    def _watch_wrappers(self) -> None:
        """Call it when episodes have started. It looks at first each time, and later less often."""
        self._episode_starts += 1
        if self._checks and (self._episode_starts < 16 or self._episode_starts % 64 == 0):
            for check in self._checks:
                check()

    def _own_array(self, actions: Rows) -> Any:
        """A copy, since an env may change it."""
        if self._example is None:
            return actions.copy()
        from td3_serve._runtime import tensors

        device = device_of(tensors.as_tensor(self._example, "the observation"))
        return tensors.like(device.put(actions).clone(), self._example)


def five(result: Any) -> Any:
    if len(result) != 5:
        raise ValueError(
            f"its step returned {len(result)} values, but gymnasium's gives five: observation, "
            "reward, terminated, truncated and info"
        )
    return result
