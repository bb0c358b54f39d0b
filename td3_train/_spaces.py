"""An env's spaces as the learner sees them: one flat observation, and actions in [-1, 1]."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from td3_serve._errors import UsageError, listing
from td3_serve._observation import Doubles, Flattener, Floats
from td3_train._config import ActionKind, Config

# A bound this large stands for "none": float32's maximum is a common placeholder.
LARGEST_BOUND = 1e15
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def round_inward(low: Any, high: Any, dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """The widest bounds of a narrower type that lie within the given ones."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(dtype), high.astype(dtype)
        up = np.array(np.inf, dtype)
        return (
            np.where(near_low < low, np.nextafter(near_low, up), near_low),
            np.where(near_high > high, np.nextafter(near_high, -up), near_high),
        )


def element_names(terms: Sequence[tuple[str, int]]) -> tuple[str, ...]:
    return tuple(n if count == 1 else f"{n}.{i}" for n, count in terms for i in range(count))


def _leaves(space: spaces.Space[Any], name: str) -> Iterator[tuple[str, int]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, f"{name}.{key}" if name else str(key))
    elif isinstance(space, _NUMERIC):
        yield name, math.prod(space.shape or ())
    else:
        where = f"observation {name!r}" if name else "the observation"
        raise UsageError(f"{where} is a {type(space).__name__} space; td3 needs Box, Dict or Tuple")


@dataclass(frozen=True)
class Observations:
    """The terms of a Dict or Tuple lie end to end, in the space's own order."""

    size: int
    terms: tuple[tuple[str, int], ...] = ()
    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Observations":
        leaves = tuple(_leaves(space, ""))
        size = sum(count for _, count in leaves)
        if size == 0:
            raise UsageError("the observation space has no elements")
        if isinstance(space, _NUMERIC):
            return cls(size)
        if any(count == 0 for _, count in leaves) or len(dict(leaves)) != len(leaves):
            raise UsageError("each observation term needs a name of its own, and an element")
        return cls(size, leaves, element_names(leaves))

    def named(self, names: tuple[str, ...]) -> "Observations":
        """gymnasium sorts a Dict's keys, so its order is seldom the one that the user has in mind.

        Names that each begin with their term go to that term, in whatever order they come.
        """
        if sorted(names) == sorted(own := element_names(self.terms)):
            return replace(self, names=own)
        owners = [term for term, count in self.terms for _ in range(count)]
        claims = [
            max((t for t, _ in self.terms if f"{name}.".startswith(f"{t}.")), key=len, default="")
            for name in names
        ]
        if owners and sorted(claims) == sorted(owners):
            order = sorted(range(self.size), key=lambda i: owners.index(claims[i]))
            return replace(self, names=tuple(names[i] for i in order))
        if any(claim and claim != owner for claim, owner in zip(claims, owners, strict=False)):
            raise UsageError(
                f"observation_names do not fit the terms, which are {dict(self.terms)}, in that "
                "order. Name each element TERM.NAME, and the order will not matter"
            )
        if len(self.terms) > 1 and not "".join(owners).replace(".", "").isdigit():
            pairs = listing(map(" is in ".join, zip(names, owners, strict=True)))
            warnings.warn(
                f"observation_names are taken in the space's order, by which {pairs}. Name each "
                "element TERM.NAME, and the order will not matter",
                stacklevel=2,
            )
        return replace(self, names=names)

    @cached_property
    def flatten(self) -> Flattener:
        ends = np.cumsum([count for _, count in self.terms]).tolist()
        places = {
            n: slice(end - count, end) for (n, count), end in zip(self.terms, ends, strict=True)
        }
        return Flattener(self.size, self.names, places)


@dataclass(frozen=True)
class Actions:
    """A Box of floats, flattened."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    names: tuple[str, ...] | None = None
    kinds: tuple[str, ...] | None = None

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Actions":
        if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind != "f":
            raise UsageError(
                f"TD3 needs continuous actions, but the action space is {space}, which is discrete "
                "or not a single Box. Use an env whose actions are a Box of floats, with bounds"
            )
        if space.low.size == 0:
            raise UsageError("the action space has no elements")
        low, high = (tuple(b.astype(np.float64).ravel().tolist()) for b in (space.low, space.high))
        return cls(low, high, space.shape, np.dtype(space.dtype).name)

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def middle(self) -> Doubles:
        return np.add(self.high, self.low) / 2

    @cached_property
    def half_range(self) -> Doubles:
        return np.subtract(self.high, self.low) / 2

    @cached_property
    def _limits(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return round_inward(self.low, self.high, self.dtype)

    def for_env(self, action: NDArray[Any]) -> NDArray[Any]:
        """In the space's own type and shape, and inside it."""
        low, high = self._limits
        clipped: NDArray[Any] = np.minimum(np.maximum(action.ravel().astype(self.dtype), low), high)
        return clipped.reshape(self.shape)

    def from_unit(self, unit: NDArray[Any]) -> NDArray[Any]:
        return self.for_env(self.middle + self.half_range * unit)

    @cached_property
    def _divisor(self) -> Doubles:
        return np.where(self.half_range > 0, self.half_range, np.inf)

    def to_unit(self, action: NDArray[Any]) -> Doubles:
        """For flat actions, or rows of them. A dimension whose bounds are equal gives zero."""
        return np.asarray((action - self.middle) / self._divisor)

    def _each(self, name: str, given: tuple[float, ...]) -> tuple[float, ...]:
        if len(given) not in (1, self.size):
            raise UsageError(f"{name} has {len(given)} numbers for {self.size} actions")
        return given * (self.size // len(given))

    def safe(self, config: Config) -> Floats | None:
        """The `safe_action` setting, for each action."""
        if config.safe_action is None:
            return None
        safe = np.array(self._each("safe_action", config.safe_action), np.float32)
        low, high = np.array([self.low, self.high], np.float32)
        for i in np.flatnonzero((safe < low) | (safe > high)):
            raise UsageError(
                f"safe_action gives action {i} the value {safe[i]:g}, which is not within its "
                f"bounds, {low[i]:g} to {high[i]:g}"
            )
        return safe

    def bounded_by(self, config: Config) -> "Actions":
        low = self._each("action_low", config.action_low or self.low)
        high = self._each("action_high", config.action_high or self.high)
        for i in range(self.size):
            if max(abs(low[i]), abs(high[i])) >= LARGEST_BOUND:
                raise UsageError(
                    f"action {i} is unbounded ({low[i]:g} to {high[i]:g}), and TD3 needs bounds. "
                    "Give them with --set action_low=-1 --set action_high=1, or a list for each"
                )
            # In the env's type, so that 0.1 counts as inside a float32 bound of 0.1.
            typed_low, typed_high = np.array([low[i], high[i]], self.dtype).tolist()
            if low[i] > high[i] or typed_low < self.low[i] or typed_high > self.high[i]:
                raise UsageError(
                    f"action_low and action_high give action {i} the range {low[i]:g} to "
                    f"{high[i]:g}, which is not within the env's {self.low[i]:g} to "
                    f"{self.high[i]:g}"
                )
        low, high = tuple(map(max, low, self.low)), tuple(map(min, high, self.high))
        return replace(self, low=low, high=high)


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


def _checked_names(kind: str, names: Sequence[str] | None, size: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if len(names) != size:
        raise UsageError(f"{kind}_names has {len(names)} names for {size} {kind} elements")
    if len(set(names)) != size:
        twice = next(name for name in names if list(names).count(name) > 1)
        raise UsageError(f"{kind}_names has {twice!r} twice")
    return tuple(names)


@dataclass(frozen=True)
class Interface:
    """All that an actor knows of its env. A checkpoint keeps it, so export needs no env."""

    observations: Observations
    actions: Actions
    period: float | None = None
    wrappers: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        config: Config,
        facts: EnvFacts | None = None,
    ) -> "Interface":
        actions = Actions.of(action_space).bounded_by(config)
        interface = cls(Observations.of(observation_space), actions)
        if facts:
            if config.observation_names:
                facts = replace(facts, observation_names=None)
            interface = replace(interface, wrappers=facts.wrappers).described_by(facts)
        return interface.described_by(config)

    def described_by(self, source: Config | EnvFacts) -> "Interface":
        """With the names, kinds and period that `source` has, in place of any before."""
        observations, actions = self.observations, self.actions
        if isinstance(source, Config):
            actions.safe(source)  # refused now, and not only by the export
        observation_names = _checked_names(
            "observation", source.observation_names, observations.size
        )
        action_names = _checked_names("action", source.action_names, actions.size)
        return replace(
            self,
            observations=observations.named(observation_names)
            if observation_names
            else observations,
            actions=replace(
                actions,
                names=action_names or actions.names,
                kinds=checked_kinds(source.action_kinds, actions.size) or actions.kinds,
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
