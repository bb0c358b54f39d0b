"""Single envs, stepped in turn as one batch. Each episode has a seed of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from td3_serve._errors import UsageError
from td3_train._arrays import HOST, Indices, Rows
from td3_train._envs import info as infos
from td3_train._envs.batch import EnvBatch, Steps, five
from td3_train._envs.spaces import Reader
from td3_train._envs.wrappers import Unwrapping


def _number(value: Any, what: str) -> float:
    if isinstance(value, float | int | np.floating | np.bool_):
        return float(value)
    if (flat := HOST.floats(value, f"the {what}").ravel()).size != 1:
        raise UsageError(f"the {what} has {flat.size} elements instead of 1")
    return float(flat[0])


class SingleEnvs(EnvBatch):
    """An env is reset only when its next action is wanted, so a real one waits where it ended."""

    def __init__(self, members: Sequence[Unwrapping], reader: Reader) -> None:
        super().__init__(members[0], len(members), reader)
        self._members = members
        self._rows: list[Rows] = [None] * self.count
        self._everyone = np.arange(self.count)

    def reset(self, env: int, seed: int) -> None:
        first = self._members[env].env.reset(seed=seed)[0]
        self._note_library(first, is_vector=False)
        self._rows[env] = self._row(first)
        self.is_running[env] = self.is_fresh[env] = True

    def restart(self, seed: int, count: int) -> None:
        for env in range(count):
            self.reset(env, seed + env)

    def ready(self, next_seed: Callable[[int], int], most: int) -> Indices:
        for env, is_running in enumerate(self.is_running[:most].tolist()):
            if not is_running:
                self.reset(env, next_seed(env))
        return self._everyone[:most]

    def observe(self, envs: Indices) -> Rows:
        if len(envs) == 1:
            return self._rows[envs[0]]
        return self.device.xp.concatenate([self._rows[env] for env in envs.tolist()])

    def step(self, envs: Indices, actions: Rows) -> Steps:
        before, actions = self.observe(envs), self._actions.for_env(self.device.put(actions))
        given, outcomes, notes = actions.reshape(-1, *self._actions.shape), [], []
        for i, env in enumerate(envs.tolist()):
            member = self._members[env]
            result = five(member.env.step(self._as_env_takes(given[i, ...])))
            self._rows[env], reward = self._row(result[0]), _number(result[1], "reward")
            ends = _number(result[2], "terminated"), _number(result[3], "truncated")
            own = member.own_rewards([reward])[0] if member.own_rewards else reward
            outcomes.append((reward, own, *ends, 0))
            notes.append(result[4])
            self.is_running[env], self.is_fresh[env] = not any(ends), False
        columns = np.array(outcomes).T
        flags, after = columns[2:] != 0, self.observe(envs)
        info = infos.of_single_envs(notes)
        return Steps(
            envs, before, actions, columns[0], after, flags[0], flags[1], flags[2], columns[1], info
        )

    def _row(self, observation: Any) -> Rows:
        if self.device is HOST:
            return self._reader.one(observation)[None]
        return self._reader.rows(observation, 1, self.device)
