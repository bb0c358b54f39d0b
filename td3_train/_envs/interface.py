"""What a run knows of its env: who sees which observations, the actions, their names and period."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.observation import Doubles
from td3_train._arrays import Rows, device_of
from td3_train._config.schema import Config
from td3_train._envs.actions import Actions
from td3_train._envs.affine import ROUNDING, Affine
from td3_train._envs.declared import DeclaredSpec
from td3_train._envs.spaces import Observations, Reader, bounds_of

# Keys of a Dict: the first is what the robot has, where the second is there too.
_USUAL_SPLITS = (("state", "privileged_state"), ("policy", "critic"), ("actor", "critic"))


@dataclass(frozen=True)
class EnvFacts:
    """What an env says of itself, beyond its spaces."""

    observation_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    period: float | None = None
    action_kinds: Sequence[str] | None = None
    spec: DeclaredSpec | None = None


def stored_bounds(space: spaces.Space[Any]) -> tuple[tuple[float | None, ...], ...]:
    """JSON has no infinity."""
    ends = bounds_of(space)
    return tuple(map(tuple, np.where(np.isfinite(ends), ends, np.array(None)).tolist()))


def _checked_names(names: Sequence[str], size: int) -> tuple[str, ...]:
    if len(names) != size:
        raise UsageError(
            f"observation_names has {len(names)} names for {size} observation elements"
        )
    if len(set(names)) != size:
        twice = next(name for name in names if list(names).count(name) > 1)
        raise UsageError(f"observation_names has {twice!r} twice")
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
    # Those between it and the env itself that may change observations or actions.
    wrappers: tuple[str, ...] = ()
    # None is all of them.
    actor_terms: tuple[str, ...] | None = None
    critic_terms: tuple[str, ...] | None = None

    # Low and high that the env declares, with None for an open end. An early run lacks them.
    observation_bounds: tuple[tuple[float | None, ...], ...] | None = None
    # Beneath the affine wrappers, whose maps lead from its observations and to its actions.
    unwrapped: "Interface | None" = None
    observation_map: Affine | None = None
    action_map: Affine | None = None
    # The names of those wrappers.
    affine_wrappers: tuple[str, ...] = ()
    spec: DeclaredSpec | None = None

    @classmethod
    def of(
        cls, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], config: Config
    ) -> "Interface":
        """Not yet described."""
        observations, critics = Observations.of(observation_space), config.critic_observations
        return cls(
            observations,
            Actions.of(action_space).bounded_by(config),
            actor_terms=_actor_terms(observations, config),
            critic_terms=critics and _chosen_terms(observations, "critic_observations", critics),
            observation_bounds=stored_bounds(observation_space),
        )

    @property
    def exported(self) -> "Interface":
        """What a policy file, an Agent's caller and logged data have."""
        return self.unwrapped or self

    @property
    def declared_range(self) -> Doubles:
        """Low and high of all observations, infinite where the env declares none."""
        ends = np.array(self.observation_bounds or [[None] * self.observations.size] * 2, float)
        return np.where(np.isnan(ends), [[-np.inf], [np.inf]], ends)

    def columns(self, observations: Observations) -> list[int]:
        """Of some of its terms, among all."""
        return self.observations.columns(observations.places) or list(range(observations.size))

    def _map_between(self, theirs: Observations, ours: Observations) -> Affine | None:
        columns = self.exported.columns(theirs), self.columns(ours)
        return self.observation_map and self.observation_map.between(*columns)

    @cached_property
    def actor_map(self) -> Affine | None:
        """From the exported policy's observations to the actor's."""
        return self._map_between(self.exported.actor_observations, self.actor_observations)

    @cached_property
    def _stored_map(self) -> Affine | None:
        return self._map_between(self.exported.stored_observations, self.stored_observations)

    def wrapped_rows(self, rows: Rows, of_actor: bool = False) -> Rows:
        """What the wrappers make of the rows of `exported.reader`, or of its `actor_reader`."""
        mapping = self.actor_map if of_actor else self._stored_map
        return device_of(rows).cast(mapping(rows), "float32") if mapping else rows

    def unwrapped_actions(self, actions: Rows) -> Rows:
        return self.action_map(actions) if self.action_map else actions

    def wrapped_actions(self, actions: Rows) -> Rows:
        """Those from which the wrappers make these."""
        if not (mapping := self.action_map):
            return actions
        wrapped, plant = mapping.inverse(actions), self.exported.actions
        if plant.size > self.actions.size:
            slack = 1e-3 * plant.half_range + ROUNDING * np.abs(plant.middle)
            if (abs(mapping(wrapped) - actions) > device_of(actions).put(slack)).any():
                raise UsageError(
                    f"an action is none that {listing(self.affine_wrappers)} can give, since it "
                    f"makes {plant.size} elements from {self.actions.size}"
                )
        return wrapped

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
            return whole.named(_checked_names(names, whole.size))
        given = actors.named(_checked_names(names, actors.size)).names or ()
        by_column = dict(zip(whole.columns(actors.places), given, strict=True))
        return replace(
            whole, names=tuple(by_column.get(*each) for each in enumerate(whole.names or ()))
        )

    def described_by(self, source: Config | EnvFacts) -> "Interface":
        """With the names, kinds and period that `source` has, in place of any before."""
        if self.unwrapped:
            return self._named_like(self.unwrapped.described_by(source))
        names, actions = source.observation_names, self.actions
        if isinstance(source, Config):
            actions = actions.described(source.action_names, source.action_kinds)
            actions.safe(source)  # refused now, and not only by the export
        else:  # they are in the space's order already
            kinds = tuple(source.action_kinds or ()) or actions.kinds
            actions = replace(
                actions, names=tuple(source.action_names or ()) or actions.names, kinds=kinds
            )
        return replace(
            self,
            observations=self.observations if names is None else self._named(names),
            actions=actions,
            period=source.period or self.period,
        )

    def _named_like(self, unwrapped: "Interface") -> "Interface":
        """An element that a wrapper only rescales keeps its name."""
        observations, actions = self.observations, self.actions
        if not self.observation_map or self.observation_map.is_elementwise:
            observations = replace(
                observations, names=unwrapped.observations.names or observations.names
            )
        if not self.action_map or self.action_map.is_elementwise:
            actions = replace(actions, names=unwrapped.actions.names or actions.names)
        return replace(
            self,
            observations=observations,
            actions=actions,
            period=unwrapped.period,
            unwrapped=unwrapped,
        )

    def expect_fit(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        within_bounds: bool = True,
    ) -> None:
        """Refuse an env that this actor was not made for. Observation terms may change places."""
        observations, actions = Observations.of(observation_space), Actions.of(action_space)
        ours = self.observations
        if observations.size != ours.size or dict(observations.terms) != dict(ours.terms):
            raise UsageError(
                f"the env's observations are {dict(observations.terms) or observations.size}, "
                f"but the run's are {dict(ours.terms) or ours.size}"
            )
        theirs, own = (
            {term.name: term.shape for term in each.terms} for each in (actions, self.actions)
        )
        if list(theirs.items()) != list(own.items()):
            raise UsageError(
                f"the env's actions are {theirs or 'one Box'}, but the run's are {own or 'one Box'}"
            )
        ends = np.array([self.actions.low, self.actions.high])
        if actions.shape != self.actions.shape or (
            within_bounds and (ends.clip(actions.low, actions.high) != ends).any()
        ):
            raise UsageError(
                f"the env's actions are {action_space}, but the run's go from "
                f"{list(self.actions.low)} to {list(self.actions.high)}"
            )
