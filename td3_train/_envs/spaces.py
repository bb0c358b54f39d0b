"""An env's spaces as the learner sees them: one flat observation, and actions in [-1, 1]."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from td3_serve._errors import UsageError, listing
from td3_serve._labels import is_plain
from td3_serve._observation import Doubles, Flattener, Floats
from td3_train._arrays import HOST, Device, Rows, device_of
from td3_train._config.schema import Config
from td3_train._envs.precision import PrecisionWatch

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
        row = self._one(observation)
        self._watch(observation)
        return row

    def _one(self, observation: Any) -> Floats:
        if self._columns is None:
            return self.whole.flatten(observation).copy()
        if isinstance(observation, Mapping):
            return self.wanted.flatten(self._pruned(observation)).copy()
        return self.whole.flatten(observation)[self._columns]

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
    @np.errstate(invalid="ignore")  # an env's own bounds may be infinite
    def middle(self) -> Doubles:
        return np.add(self.high, self.low) / 2

    @cached_property
    def half_range(self) -> Doubles:
        return np.subtract(self.high, self.low) / 2

    @cached_property
    def _by_device(self) -> dict[Device, list[Rows]]:
        return {}

    def _constants(self, device: Device) -> list[Rows]:
        """The middle, half the range, the divisor for that, the bounds in its type, -1 and 1.

        Each is one row: on one env's actions, NumPy is quicker if it need not broadcast.
        """
        if device not in self._by_device:
            divisor = np.where(self.half_range > 0, self.half_range, np.inf)
            bounds = round_inward(self.low, self.high, self.dtype)
            ones = np.ones(self.size)
            constants = self.middle, self.half_range, divisor, *bounds, -ones, ones
            self._by_device[device] = [device.put(each[None]) for each in constants]
        return self._by_device[device]

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker, which has no use for what is cached on this process's devices."""
        return Actions, astuple(self)

    def for_env(self, actions: Rows) -> Rows:
        """In the space's own type, and inside it."""
        device = device_of(actions)
        return device.clip(device.cast(actions, self.dtype), *self._constants(device)[3:5])

    def clip_unit(self, unit: Rows) -> Rows:
        device = device_of(unit)
        return device.clip(unit, *self._constants(device)[5:])

    def from_unit(self, unit: Rows) -> Rows:
        """In float64."""
        middle, half_range = self._constants(device_of(unit))[:2]
        return middle + half_range * unit

    def to_unit(self, actions: Rows) -> Rows:
        """In float64. A dimension whose bounds are equal gives zero."""
        middle, _, divisor = self._constants(device_of(actions))[:3]
        return (actions - middle) / divisor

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
