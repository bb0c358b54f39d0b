"""Single envs, stepped in turn as one batch. Each episode has a seed of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError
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
        self.is_running[env] = True
        self._watch_wrappers()

    def restart(self, seed: int, count: int) -> None:
        for env in range(count):
            self.reset(env, seed + env)

    def ready(self, next_seed: Callable[[int], int], most: int) -> Indices:
        for env, is_running in enumerate(self.is_running.tolist()[:most]):
            if not is_running:
                self.reset(env, next_seed(env))
        return self._everyone[:most]

    def observe(self, envs: Indices) -> Rows:
        if len(envs) == 1:
            return self._rows[envs.item()]
        return self.device.xp.concatenate([self._rows[env] for env in envs.tolist()])

    def step(self, envs: Indices, actions: Rows) -> Steps:
        before, actions = self.observe(envs), self._actions.for_env(self.device.put(actions))
        rewards, notes = [], []
        # By row, and only for the few that have one.
        own: dict[int, float] = {}
        endings: dict[int, Any] = {}
        for i, env in enumerate(envs.tolist()):
            member, action = self._members[env], self._as_env_takes(actions[i])
            observation, reward, *ends, info = five(member.env.step(action))
            self._rows[env], reward = self._row(observation), _number(reward, "reward")
            if type(ends[0]) is not bool or type(ends[1]) is not bool:
                ends = [_number(ends[0], "terminated") != 0, _number(ends[1], "truncated") != 0]
            rewards.append(reward)
            if member.own_rewards:
                own[i] = member.own_rewards([reward])[0]
            if ends[0] or ends[1]:
                self.is_running[env], endings[i] = False, ends
            notes.append(info)
        earned = own_rewards = np.array(rewards)
        if own:
            own_rewards = np.array([own.get(*each) for each in enumerate(rewards)])
        terminated = truncated = ended = none = np.zeros(len(envs), bool)
        if endings:
            terminated, truncated = np.array(
                [endings.get(i, (0, 0)) for i in range(len(envs))], bool
            ).T
            ended = terminated | truncated
        outcome = earned, self.observe(envs), terminated, truncated, ended, none, own_rewards
        numbers = infos.of_single_envs(notes) if any(notes) else None
        return Steps(envs, before, actions, *outcome, numbers)

    def _row(self, observation: Any) -> Rows:
        self.last_observation = observation
        if self.device is HOST:
            return self._reader.one(observation)[None]
        return self._reader.rows(observation, 1, self.device)
