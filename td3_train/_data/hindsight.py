"""Hindsight experience replay: each step is also stored for goals that its episode did reach."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import HOST, Flags, Indices
from td3_train._config.schema import Config
from td3_train._data.buffer import Fields
from td3_train._envs.batch import Steps
from td3_train._envs.goals import Goals
from td3_train._run.checkpoint import Arrays

# Relabelled rows for each real one.
_COPIES = 4
_NOT_KEPT = ("return", "discount")


def rows_for(config: Config, transitions: int) -> int:
    """What they take up in the buffer."""
    return transitions * (1 + _COPIES * config.her)


class Relabelled(NamedTuple):
    """Rows for the buffer. Also, for the statistics, the episode as if its end was the goal."""

    rows: Floats
    obs: Floats
    next_obs: Floats
    rewards: Doubles
    terminated: Flags


class Hindsight:
    """Keeps the running episodes. At an episode's end it makes rows like the buffer's of it.

    `elements` has, for each column of those rows, its element of the observation or -1.
    """

    def __init__(self, config: Config, columns: dict[str, slice], elements: Indices) -> None:
        self._config, self._columns, self._elements = config, columns, elements
        # By env, a row for each step: like the buffer's, with the step's own reward, and whether it
        # terminated in place of the discount; then its observation, and the next.
        self._rows: defaultdict[int, list[Floats]] = defaultdict(list)
        self._infos: defaultdict[int, list[dict[str, float]]] = defaultdict(list)

    def add(self, steps: Steps, fields: Fields) -> None:
        numbers = dict(zip(_NOT_KEPT, (steps.reward, steps.terminated), strict=True))
        parts = [numbers[n] if n in numbers else fields[n] for n in self._columns]
        rows = np.column_stack(list(map(HOST.put, [*parts, steps.obs, steps.next_obs])))
        for place, env in enumerate(steps.envs.tolist()):
            self._rows[env].append(rows[place].astype(np.float32))
            self._infos[env].append(steps.info.row(place) if steps.info else {})

    def finish(self, env: int, goals: Goals | None, seed: int) -> Relabelled | None:
        """None if that env has no step."""
        if env not in self._rows:
            return None
        if goals is None:
            raise UsageError("her needs the env's reward function, so go on with `train`")
        rows, infos = np.array(self._rows.pop(env)), np.array(self._infos.pop(env))
        width, at = len(self._elements), self._columns
        rows, (obs, next_obs) = rows[:, :width], np.hsplit(rows[:, width:], 2)
        achieved, count = next_obs[:, goals.achieved], len(rows)
        outcomes = goals.judge(
            achieved,
            obs[:, goals.desired],
            infos,
            rows[:, at["return"].start],
            rows[:, at["discount"].start] != 0,
        )

        random, starts = np.random.default_rng([self._config.seed, seed]), np.arange(count)
        starts = starts.repeat(_COPIES)
        wanted = achieved[random.integers(starts, count)]
        returns, discounts, ends = self._windows(outcomes, starts, wanted, count)
        new = rows[starts]
        new[:, at["return"].stop :] = rows[ends, at["return"].stop :]
        new[:, at["return"].start], new[:, at["discount"].start] = returns, discounts
        places = self._elements - goals.desired.start
        is_goal = (self._elements >= goals.desired.start) & (self._elements < goals.desired.stop)
        new[:, is_goal] = wanted[:, places[is_goal]]

        obs[:, goals.desired] = next_obs[:, goals.desired] = achieved[-1]
        return Relabelled(new, obs, next_obs, *outcomes(np.arange(count), obs[:, goals.desired]))

    def _windows(
        self, outcomes: Any, starts: Indices, wanted: Floats, count: int
    ) -> tuple[Doubles, Doubles, Indices]:
        """For n-step returns: each sum of rewards, the discount after it, and its last step."""
        returns, discounts, ends = np.zeros(len(starts)), np.ones(len(starts)), starts.copy()
        for later in range(self._config.n_step):
            going = np.flatnonzero((starts + later < count) & (discounts > 0))
            if not len(going):
                break
            ends[going] = starts[going] + later
            rewards, terminated = outcomes(ends[going], wanted[going])
            returns[going] += discounts[going] * rewards
            discounts[going] *= self._config.gamma * ~terminated
        return returns, discounts, ends

    def capture(self) -> tuple[list[Any], Arrays]:
        return list(self._infos.items()), {str(n): np.array(r) for n, r in self._rows.items()}

    def restore(self, infos: list[Any], arrays: Arrays) -> None:
        self._infos.update(infos)
        self._rows.update({int(env): list(rows) for env, rows in arrays.items()})
