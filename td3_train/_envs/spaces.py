"""An env's observation space as the learner sees it: one flat row."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.labels import is_plain
from td3_serve._shared.observation import Doubles, Flattener, Floats
from td3_train._arrays import HOST, Device, Rows, device_of
from td3_train._envs.precision import PrecisionWatch

# A bound this large stands for "none": float32's maximum is a common placeholder.
LARGEST_BOUND = 1e15
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def magnitude(rows: Rows) -> float:
    """No less than that of any element, and NaN if one is."""
    if isinstance(rows, np.ndarray) and rows.size <= 32:  # here Python is quicker than NumPy
        return math.hypot(*rows.ravel().tolist())
    return float(abs(rows).max())


def first_non_finite(rows: Rows) -> tuple[int, int] | None:
    """The row and column of a NaN or infinity."""
    if isinstance(rows, np.ndarray) and rows.size <= 32:  # here Python is quicker than NumPy
        is_finite = math.isfinite(sum(rows.ravel().tolist())) or np.isfinite(rows).all()
    else:
        is_finite = device_of(rows).xp.isfinite(rows).all()
    if is_finite:
        return None
    row, column = np.argwhere(~np.isfinite(HOST.put(rows)))[0].tolist()
    return row, column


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


def bounds_of(space: spaces.Space[Any]) -> Doubles:
    """Low and high of each element, as the space declares them. Infinite where it has none."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
        return np.hstack([np.zeros((2, 0)), *map(bounds_of, parts)])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.array([space.start, space.start + count - 1], float).reshape(2, -1)
    box: Any = space if isinstance(space, spaces.Box) else spaces.Box(0, 1, space.shape)
    ends = np.array([box.low, box.high], float).reshape(2, -1)
    return np.where(np.abs(ends) < LARGEST_BOUND, ends, [[-np.inf], [np.inf]])


def leaves(observation: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays of a Dict's or Tuple's observation, by their terms' names."""
    if not isinstance(observation, Mapping | tuple):
        yield name, observation
        return
    parts = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    for key, part in parts:
        yield from leaves(part, f"{name}.{key}" if name else str(key))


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

    @property
    def labels(self) -> tuple[str, ...]:
        """For messages."""
        return self.names or tuple(f"element {i}" for i in range(self.size))

    @cached_property
    def places(self) -> dict[str, slice]:
        ends = np.cumsum([count for _, count in self.terms]).tolist()
        return {
            n: slice(end - count, end) for (n, count), end in zip(self.terms, ends, strict=True)
        }

    @cached_property
    def flatten(self) -> Flattener:
        return Flattener(self.size, self.names, self.places)

    def rows_in(self, observation: Any) -> int | None:
        """How many envs' observations these are, if they are several."""
        is_nested = self.terms and isinstance(observation, Mapping | tuple)
        name, first = next(leaves(observation), ("", None)) if is_nested else ("", observation)
        is_list = isinstance(first, list) and (is_nested or not self.terms)
        shape: Any = np.array(first, object).shape if is_list else getattr(first, "shape", ())
        size = dict(self.terms).get(name) if is_nested else self.size
        is_batch = len(shape) and shape[0] > 1 and math.prod(shape[1:]) == size
        return int(shape[0]) if is_batch else None

    def within(self, name: str) -> list[str]:
        """The term of this name, or those of the inner Dict."""
        return [term for term in self.places if f"{term}.".startswith(f"{name}.")]

    def columns(self, terms: Collection[str]) -> list[int]:
        return [i for term in terms for i in range(self.size)[self.places[term]]]

    def only(self, terms: Collection[str]) -> "Observations":
        """These terms, in this order."""
        columns, sizes = self.columns(terms), dict(self.terms)
        names = self.names and tuple(self.names[i] for i in columns)
        return Observations(len(columns), tuple((term, sizes[term]) for term in terms), names)


@dataclass(frozen=True)
class Reader:
    """Takes some of an env's observation, as rows. They are copies: many envs reuse one array."""

    whole: Observations
    # Some of its terms, in any order; or all that it has.
    wanted: Observations

    @cached_property
    def _columns(self) -> list[int] | None:
        is_all = self.wanted.terms in ((), self.whole.terms)
        return None if is_all else self.whole.columns(self.wanted.places)

    @cached_property
    def _precision(self) -> PrecisionWatch:
        wanted = self.wanted
        return PrecisionWatch(wanted.places or {"": slice(0, wanted.size)}, wanted.labels)

    def _watch(self, observation: Any) -> None:
        if (watch := self._precision).wait:
            watch.wait -= 1
        else:
            watch.look(dict(leaves(observation)))

    def one(self, observation: Any) -> Floats:
        """On the host. Whatever has labels binds by name."""
        if self._columns is None:
            row = self.whole.flatten(observation).copy()
        elif isinstance(observation, Mapping):
            row = self.wanted.flatten(self._pruned(observation)).copy()
        else:
            row = self.whole.flatten(observation)[self._columns]
        self._watch(observation)
        return row

    def rows(self, batch: Any, count: int, device: Device) -> Rows:
        """Of several envs, or of one whose arrays are on a GPU."""

        def convert(values: Any, what: str) -> Rows:
            rows = device.floats(values, what)
            return rows.reshape(1, -1) if count == 1 else rows

        is_nested = self.whole.terms and isinstance(batch, Mapping | tuple)
        layout = self.wanted if is_nested else self.whole
        if terms := None if is_plain(batch) else layout.flatten.terms_of(self._pruned(batch)):
            parts = layout.flatten.columns(terms, convert)
        else:
            parts = [convert(batch, "the observation")]
        shape = tuple(parts[0].shape)
        if shape[:1] != (count,) or (not terms and math.prod(shape) != count * layout.size):
            raise UsageError(
                f"the observation has the shape {shape} instead of ({count}, {layout.size})"
            )
        rows = device.xp.concatenate([part.reshape(count, -1) for part in parts], axis=1)
        self._watch(batch)
        return rows if is_nested or self._columns is None else rows[:, self._columns]

    def _pruned(self, observation: Any, name: str = "") -> Any:
        """Without the terms that are not wanted."""
        if not self.whole.terms or name in self.whole.places:
            return observation
        if type(observation) is tuple:
            observation = dict(enumerate(observation))
        if not isinstance(observation, Mapping):
            return observation
        names = {str(key): f"{name}.{key}" if name else str(key) for key in observation}
        return {
            key: self._pruned(part, names[key])
            for key, part in zip(names, observation.values(), strict=True)
            if self.wanted.within(names[key]) or not self.whole.within(names[key])
        }
