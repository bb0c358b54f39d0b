"""What a run knows of its env: who sees which observations, the actions, their names and period."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from gymnasium import spaces

from td3_serve._errors import UsageError, did_you_mean, listing
from td3_train._config.schema import ActionKind, Config
from td3_train._envs.spaces import Actions, Observations, Reader

# Keys of a Dict: the first is what the robot has, where the second is there too.
_USUAL_SPLITS = (("state", "privileged_state"), ("policy", "critic"), ("actor", "critic"))


@dataclass(frozen=True)
class EnvFacts:
    """What an env says of itself, beyond its spaces."""

    observation_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    period: float | None = None
    # Wrappers between the policy and the unwrapped env, which a deployment has to repeat.
    wrappers: tuple[str, ...] = ()
    action_kinds: Sequence[str] | None = None


def checked_kinds(kinds: Sequence[str] | None, size: int) -> tuple[str, ...] | None:
    """One stands for all."""
    if kinds is None:
        return None
    known = get_args(ActionKind)
    for kind in set(kinds) - set(known):
        raise UsageError(f"action_kinds has {kind!r}. The kinds are {', '.join(known)}")
    if len(kinds) not in (1, size):
        raise UsageError(f"action_kinds has {len(kinds)} kinds for {size} action elements")
    return tuple(kinds) * (size // len(kinds))


def _checked_names(kind: str, names: Sequence[str], size: int) -> tuple[str, ...]:
    if len(names) != size:
        raise UsageError(f"{kind}_names has {len(names)} names for {size} {kind} elements")
    if len(set(names)) != size:
        twice = next(name for name in names if list(names).count(name) > 1)
        raise UsageError(f"{kind}_names has {twice!r} twice")
    return tuple(names)


def _chosen_terms(
    observations: Observations, setting: str, names: Sequence[str]
) -> tuple[str, ...] | None:
    """In the space's order. The name of an inner Dict stands for its terms, and * for all."""
    if "*" in names:
        return tuple(observations.places) or None
    if not observations.terms:
        raise UsageError(
            f"{setting} chooses among a Dict's terms, but the observation is one array"
        )
    for name in names:
        if not observations.within(name):
            hint = (
                did_you_mean(name, observations.places)
                or f" It has {listing(observations.places)}."
            )
            raise UsageError(f"{setting}: the observation has no term {name!r}.{hint}")
    chosen = {term for name in names for term in observations.within(name)}
    return tuple(term for term in observations.places if term in chosen)


def _actor_terms(observations: Observations, config: Config) -> tuple[str, ...] | None:
    usual = ([pair[0]] for pair in _USUAL_SPLITS if all(observations.within(n) for n in pair))
    names = config.actor_observations or next(usual, None)
    return _chosen_terms(observations, "actor_observations", names) if names else None


@dataclass(frozen=True)
class Interface:
    """A checkpoint keeps it, so export needs no env."""

    # All that the env gives.
    observations: Observations
    actions: Actions
    period: float | None = None
    wrappers: tuple[str, ...] = ()
    # None is all of them.
    actor_terms: tuple[str, ...] | None = None
    critic_terms: tuple[str, ...] | None = None

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        config: Config,
        facts: EnvFacts | None = None,
    ) -> "Interface":
        observations, critics = Observations.of(observation_space), config.critic_observations
        interface = cls(
            observations,
            Actions.of(action_space).bounded_by(config),
            actor_terms=_actor_terms(observations, config),
            critic_terms=critics and _chosen_terms(observations, "critic_observations", critics),
        )
        if facts:
            if config.observation_names:
                facts = replace(facts, observation_names=None)
            interface = replace(interface, wrappers=facts.wrappers).described_by(facts)
        return interface.described_by(config)

    @cached_property
    def actor_observations(self) -> Observations:
        return self.observations.only(self.actor_terms) if self.actor_terms else self.observations

    @cached_property
    def stored_observations(self) -> Observations:
        """A row of training: the actor's terms, and then those that only the critics see."""
        if not self.actor_terms:
            return self.observations
        critics = self.critic_terms or self.observations.places
        return self.observations.only(dict.fromkeys([*self.actor_terms, *critics]))

    @property
    def is_asymmetric(self) -> bool:
        """Whether the critics see other terms than the actor."""
        critics = self.critic_terms or self.observations.places
        return set(critics) != set(self.actor_observations.places)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.observations, self.stored_observations)

    @cached_property
    def actor_reader(self) -> Reader:
        return Reader(self.observations, self.actor_observations)

    def _named(self, names: Sequence[str]) -> Observations:
        """The names are of all elements, or of the actor's."""
        whole, actors = self.observations, self.actor_observations
        if len(names) != actors.size or actors.size == whole.size:
            return whole.named(_checked_names("observation", names, whole.size))
        given = actors.named(_checked_names("observation", names, actors.size)).names or ()
        by_column = dict(zip(whole.columns(actors.places), given, strict=True))
        return replace(
            whole, names=tuple(by_column.get(*each) for each in enumerate(whole.names or ()))
        )

    def described_by(self, source: Config | EnvFacts) -> "Interface":
        """With the names, kinds and period that `source` has, in place of any before."""
        actions, names = self.actions, source.observation_names
        if isinstance(source, Config):
            actions.safe(source)  # refused now, and not only by the export
        if source.action_names is not None:
            actions = replace(
                actions, names=_checked_names("action", source.action_names, actions.size)
            )
        return replace(
            self,
            observations=self.observations if names is None else self._named(names),
            actions=replace(
                actions, kinds=checked_kinds(source.action_kinds, actions.size) or actions.kinds
            ),
            period=source.period or self.period,
        )

    def expect_fit(
        self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
    ) -> None:
        """Refuse an env that this actor was not made for. Terms may come in another order."""
        observations, actions = Observations.of(observation_space), Actions.of(action_space)
        ours = self.observations
        if observations.size != ours.size or dict(observations.terms) != dict(ours.terms):
            raise UsageError(
                f"the env's observations are {dict(observations.terms) or observations.size}, "
                f"but the run's are {dict(ours.terms) or ours.size}"
            )
        if (
            actions.shape != self.actions.shape
            or np.any(np.less(self.actions.low, actions.low))
            or np.any(np.greater(self.actions.high, actions.high))
        ):
            raise UsageError(
                f"the env's actions are {action_space}, but the run's go from "
                f"{list(self.actions.low)} to {list(self.actions.high)}"
            )
