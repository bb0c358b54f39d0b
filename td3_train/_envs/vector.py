"""A vector env in any autoreset mode, with arrays or tensors, as a batch of true transitions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._arrays import HOST, Flags, Indices, Rows, device_for
from td3_train._envs import info as infos
from td3_train._envs.actions import Actions
from td3_train._envs.batch import EnvBatch, Steps, five
from td3_train._envs.forms import autoreset_mode, env_count
from td3_train._envs.reset_mask import MaskedResets
from td3_train._envs.spaces import Reader
from td3_train._envs.wrappers import Unwrapping

_CLEARING_ATTEMPTS = 100


def _clear_due_resets(env: Any, seed: int) -> None:
    """Call it before a reset of all envs.

    Without shared memory, an AsyncVectorEnv remembers past that reset which episodes had just
    ended. It would answer their first action with another reset. Only a step makes it forget.
    """
    inner = getattr(env, "unwrapped", env)
    if not isinstance(inner, AsyncVectorEnv) or inner.shared_memory:
        return
    if inner.autoreset_mode != AutoresetMode.NEXT_STEP:
        return
    actions = Actions.of(inner.single_action_space)
    idle = actions.shaped(actions.for_env(np.zeros((inner.num_envs, actions.size))), np.copy)
    for attempt in range(_CLEARING_ATTEMPTS):
        inner.reset(seed=seed + attempt)
        _, _, terminated, truncated, _ = inner.step(idle)
        if not (terminated | truncated).any():
            return
    raise UsageError("this AsyncVectorEnv cannot be reset as a whole. Give it shared_memory=True")


def _final_observations(info: Any) -> Any:
    """A batch like the observations, a list with None for the envs that go on, or None."""
    for key in ("final_obs", "final_observation"):
        if isinstance(info, list) and any(
            isinstance(each, Mapping) and key in each for each in info
        ):
            return [each.get(key) for each in info]
        if isinstance(info, Mapping) and key in info:
            return info[key]
    return None


class VectorEnvs(EnvBatch):
    """All its envs step together. Those that are given no action get zero."""

    def __init__(self, found: Unwrapping, reader: Reader) -> None:
        super().__init__(found, env_count([found.env]), reader)
        self._mode, self._own_rewards = autoreset_mode(found.env), found.own_rewards
        self._rows: Rows = None
        self._masked = MaskedResets(found.env, self._read)

    def restart(self, seed: int, count: int) -> None:
        _clear_due_resets(self.env, seed)
        first = self.env.reset(seed=seed)[0]
        self._note_library(first, is_vector=True)
        self._rows, self.last_observation = self._read(first), first
        self.is_running[:] = self.is_fresh[:] = True
        self._masked.forget()
        self._watch_wrappers()

    def stop(self) -> None:
        super().stop()
        self._rows = None

    def ready(self, next_seed: Callable[[int], int], most: int) -> Indices:
        if self._rows is None:
            self.restart(next_seed(0), self.count)
        return np.flatnonzero(self.is_running)

    def observe(self, envs: Indices) -> Rows:
        return self._rows if len(envs) == self.count else self._rows[self.device.put(envs)]

    def step(self, envs: Indices, actions: Rows) -> Steps:
        device, before = self.device, self._rows
        if len(envs) < self.count:
            some, actions = actions, device.put(np.zeros((self.count, self.action_size)))
            if len(envs):
                actions[device.put(envs)] = device.cast(device.put(some), "float64")
        actions = self._actions.for_env(device.put(actions))
        given = self._as_env_takes(actions)
        observation, *outcome, info = five(self.env.step(given))
        self._rows = after = self._read(observation)
        self.last_observation = observation
        rewards, *flags = self._on_host(outcome)
        terminated, truncated = (flag != 0 for flag in flags)
        ended, is_lost = (terminated | truncated) & self.is_running, np.zeros(self.count, bool)
        own = self._own_rewards(rewards) if self._own_rewards else rewards
        numbers = infos.of_vector_env(info, ended)

        if self._mode == AutoresetMode.NEXT_STEP:
            # The step after an episode's end is no transition. It only brings a first observation.
            self.is_fresh, self.is_running = ~self.is_running, ~ended
        else:
            self.is_fresh = ended
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            after, is_lost = self._before_the_reset(info, ended, before)
        if self._mode == AutoresetMode.DISABLED:
            self._masked.expect_continued(after)
            if ended.any():
                self._rows = self._where(ended, self._masked.reset(ended, after), after)
        if self._checks and self.is_fresh.any():
            self._watch_wrappers()
        ends = terminated, truncated, terminated | truncated, is_lost & ~terminated
        steps = Steps(np.arange(self.count), before, actions, rewards, after, *ends, own, numbers)
        return steps if len(envs) == self.count else steps.only(envs)

    def _before_the_reset(self, info: Any, ended: Flags, before: Rows) -> tuple[Rows, Flags]:
        """The observations that the step led to, and where they are not known."""
        finals, device = _final_observations(info), self.device
        if finals is None:
            return self._where(ended, before, self._rows), ended
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            rows = device.xp.zeros_like(before)
            for env in np.flatnonzero(ended).tolist():
                rows[env] = self._reader.rows(finals[env], 1, device)[0]
        else:
            rows = self._read(finals)
        # An env that writes every observation into one array has overwritten it at the reset.
        is_first = (rows == self._rows).all(1) & (rows != before).any(1)
        return self._where(ended, rows, self._rows), ended & HOST.put(is_first)

    def _read(self, observation: Any) -> Rows:
        return self._reader.rows(observation, self.count, self.device)

    def _where(self, chosen: Flags, these: Rows, others: Rows) -> Rows:
        return self.device.xp.where(self.device.put(chosen[:, None]), these, others)

    def _on_host(self, outcome: list[Any]) -> Doubles:
        """The rewards and both flags, in one transfer."""
        device, parts = device_for(outcome[0]), []
        for name, values in zip(("reward", "terminated", "truncated"), outcome, strict=True):
            is_exact = device is HOST and getattr(values, "dtype", None) == np.dtype(float)
            parts.append((values if is_exact else device.floats(values, f"the {name}")).reshape(-1))
            if len(parts[-1]) != self.count:
                raise UsageError(
                    f"the {name} has {len(parts[-1])} elements instead of {self.count}"
                )
        return np.asarray(HOST.put(device.xp.stack(parts)), np.float64)
