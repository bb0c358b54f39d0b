"""What `--env` adds to an import: bounds, names, observed ranges, and what a file leaves open."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._envs.actions import Actions
from td3_train._envs.batch import EnvBatch
from td3_train._envs.facts import action_kinds, read_facts
from td3_train._envs.forms import AnyEnv, single_spaces
from td3_train._envs.make import batch_of, short_name
from td3_train._envs.spaces import Observations, Reader
from td3_train._envs.wrappers import Unwrapping, as_given
from td3_train._errors import TrainingError
from td3_train._evaluate.episodes import Episodes, RowByRow
from td3_train._reporter import say
from td3_train._spec.network import Bounds, Controller, Network, open_ended

Choice = TypeVar("Choice")

_MAX_STEPS = 2000
_ROUND, _MOST_EPISODES, _RANGE_EPISODES = 5, 40, 10
# A lead counts at this many standard errors of the difference, over episodes with the same seeds.
_CLEAR_LEAD = 3.5
# It must also be this share of the way from no action to the best: a wrong candidate that acts
# almost like the right one may well be a little ahead on every seed.
_LEAST_LEAD = 0.03


def _is_ahead(returns: list[float], other: list[float], spread: float) -> bool:
    if not np.isfinite(other).all():
        return True
    lead = np.subtract(returns, other)
    error = lead.std(ddof=1) / len(lead) ** 0.5
    return bool(lead.mean() > max(_CLEAR_LEAD * error, _LEAST_LEAD * spread))


class Trials:
    """The env is taken as it is given, wrappers and all."""

    def __init__(self, name: str, env: AnyEnv) -> None:
        self._name, self._env = short_name(name), env
        observation_space, action_space = single_spaces(env)
        self.observations, self._actions = (
            Observations.of(observation_space),
            Actions.of(action_space),
        )
        self.bounds: Bounds = open_ended(np.array(self._actions.low), np.array(self._actions.high))

    def expect_actions(self, size: int) -> None:
        if size != self._actions.size:
            both = ". If those are means and deviations, start --output with gaussian_mean"
            raise UsageError(
                f"{self._name} takes {self._actions.size} actions, but the policy gives {size}"
                + both * (size == 2 * self._actions.size)
            )

    def _envs(self, network: Network) -> EnvBatch:
        ours, terms = self.observations, tuple(network.draft.observation_terms)
        if ours.size != network.observation_size:
            raise UsageError(
                f"{self._name} gives {ours.size} observations, but the policy takes "
                f"{network.observation_size}"
            )
        if ours.terms and dict(ours.terms) == dict(terms):
            return batch_of([as_given(self._env)], Reader(ours, Observations(ours.size, terms)))
        if ours.terms and terms and [n for _, n in terms] != [n for _, n in ours.terms]:
            raise UsageError(
                f"the env's observations are {dict(ours.terms)}, but the policy's are {dict(terms)}"
            )
        return batch_of([as_given(self._env)], Reader(ours, ours))

    def _returns(self, network: Network, seed: int) -> list[float]:
        envs, episodes = self._envs(network), Episodes(_ROUND, _MAX_STEPS)
        try:
            return episodes.run(envs, RowByRow(network.reference), seed).result().returns
        except TrainingError:  # a wrong candidate may well diverge
            return [-np.inf] * _ROUND

    def race(
        self, candidates: Mapping[Choice, Network]
    ) -> tuple[list[Choice | None], dict[Choice, float]]:
        """Those that the best is not clearly ahead of, the best first; and all mean returns.

        None runs with them, and stands for an action of zero.
        """
        rest = np.clip(np.zeros(self._actions.size), *self.bounds)
        idle = replace(next(iter(candidates.values())), reference=lambda: lambda _: rest)
        left: list[Choice | None] = [*candidates, None]
        returns: dict[Choice | None, list[float]] = {choice: [] for choice in left}
        for seed in range(0, _MOST_EPISODES, _ROUND):
            for choice in left:
                returns[choice] += self._returns(
                    idle if choice is None else candidates[choice], seed
                )
            means = {choice: statistics.fmean(each) for choice, each in returns.items()}
            best, *others = sorted(left, key=lambda choice: -means[choice])
            spread = means[best] - means[None]
            left = [best, *(c for c in others if not _is_ahead(returns[best], returns[c], spread))]
            if len(left) == 1:
                break
        return left, {choice: means[choice] for choice in candidates}

    def describe(self, network: Network) -> tuple[Network, Doubles]:
        """With the env's names and period, and the ranges of some episodes; and their rows."""
        episodes: list[list[Doubles]] = []

        def recording() -> Controller:
            step, seen = network.reference(), list[Doubles]()
            episodes.append(seen)

            def record(obs: Doubles) -> Doubles:
                seen.append(obs.astype(np.float64))
                return step(seen[-1])

            return record

        result = (
            Episodes(_RANGE_EPISODES, _MAX_STEPS)
            .run(self._envs(network), RowByRow(recording), 0)
            .result()
        )
        say(f"Mean return {result.mean_return:.1f} over {_RANGE_EPISODES} episodes of {self._name}")
        seen = np.concatenate(episodes).astype(np.float32)
        draft, facts = network.draft, read_facts(Unwrapping(self._env))
        low, high = seen.min(0), seen.max(0)
        if given := draft.observation_range:
            low, high = (
                np.where(np.isfinite(given).any(0), given[i], side)
                for i, side in enumerate((low, high))
            )
        are_unknown = set(draft.safety.action_kinds or ["unknown"]) == {"unknown"}
        if are_unknown and (kinds := action_kinds(self._env, self._actions)):
            draft = replace(draft, safety=replace(draft.safety, action_kinds=kinds))
        draft = replace(
            draft,
            observation_names=draft.observation_names
            or facts.observation_names
            or self.observations.names,
            observation_terms=draft.observation_terms or self.observations.terms,
            observation_range=(low, high),
            action_names=draft.action_names or facts.action_names,
            period=draft.period or facts.period,
        )
        return replace(network, draft=draft).noting(env=self._name), seen.astype(np.float64)
