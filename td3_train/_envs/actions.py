"""An env's action space as the learner sees it: one flat row, from -1 to 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import Device, Rows, device_of
from td3_train._config.schema import ActionKind, Config
from td3_train._envs.spaces import LARGEST_BOUND, element_names
from td3_train._envs.terms import SpaceTerm, by_element, names_by_element, nested, terms_of

_RECIPE = (
    "Declare it as a Box, and round it in an ActionWrapper, as the robot's code then must too. For "
    "Discrete(n): Box(-0.5, n - 0.5, (1,)), and int(np.clip(np.rint(x[0]), 0, n - 1))"
)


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


def _continuous(term: SpaceTerm, space: spaces.Space[Any]) -> spaces.Box:
    if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind != "f":
        what = f"the action {term.name!r}" if term.path else "the action space"
        raise UsageError(
            f"TD3 needs continuous actions, but {what} is {space}, which is discrete or no Box of "
            f"floats. {_RECIPE}"
        )
    if space.low.size == 0:
        raise UsageError(f"the action {repr(term.name) if term.path else 'space'} has no elements")
    return space


@dataclass(frozen=True)
class Actions:
    """A Box of floats, flattened. The Boxes of a Dict or Tuple lie end to end, in its own order."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    # Of the terms, the widest.
    dtype: str
    names: tuple[str, ...] | None = None
    kinds: tuple[str, ...] | None = None
    terms: tuple[SpaceTerm, ...] = ()

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Actions":
        found = list(terms_of(space))
        if not (boxes := [_continuous(*each) for each in found]):
            raise UsageError("the action space has no elements")
        low, high = (
            tuple(
                np.concatenate([getattr(box, end).ravel() for box in boxes], dtype=float).tolist()
            )
            for end in ("low", "high")
        )
        dtype = np.result_type(*(box.low for box in boxes)).name
        if isinstance(space, spaces.Box):
            return cls(low, high, space.shape, dtype)
        terms = tuple(term for term, _ in found)
        names = element_names([(term.name, term.size) for term in terms])
        if len(set(names)) != len(names) or len({term.name for term in terms}) != len(terms):
            raise UsageError("each action term needs a name of its own")
        return cls(low, high, (len(low),), dtype, names, None, terms)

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
        return Actions, tuple(getattr(self, each.name) for each in fields(self))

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

    def shaped(self, actions: Rows, convert: Callable[[Rows], Any]) -> Any:
        """One action or a batch, as the space has it. `convert` makes each of its arrays."""
        if not self.terms:
            return convert(actions.reshape((*actions.shape[:-1], *self.shape)))
        return nested(self.terms, actions, convert)

    def _each(self, setting: str, given: Any, defaults: Sequence[Any]) -> tuple[Any, ...]:
        return by_element(setting, given, defaults, self.terms, self.names)

    def described(self, names: Any, kinds: Any) -> "Actions":
        """With these, which are lists or tables by term, in place of any before."""
        actions = self
        if names is not None:
            actions = replace(actions, names=names_by_element(names, self.size, self.terms))
        if kinds is not None:
            kinds = actions._each("action_kinds", kinds, self.kinds or ["unknown"] * self.size)
            known = get_args(ActionKind)
            for kind in set(kinds) - set(known):
                raise UsageError(f"action_kinds has {kind!r}. The kinds are {', '.join(known)}")
            actions = replace(actions, kinds=tuple(map(str, kinds)))
        return actions

    def safe(self, config: Config) -> Floats | None:
        """The `safe_action` setting, for each action."""
        if config.safe_action is None:
            return None
        usual = np.clip(0, self.low, self.high).tolist()
        safe = np.array(self._each("safe_action", config.safe_action, usual), np.float32)
        low, high = np.array([self.low, self.high], np.float32)
        for i in np.flatnonzero((safe < low) | (safe > high)):
            raise UsageError(
                f"safe_action gives action {i} the value {safe[i]:g}, which is not within its "
                f"bounds, {low[i]:g} to {high[i]:g}"
            )
        return safe

    def bounded_by(self, config: Config) -> "Actions":
        low = self._each("action_low", config.action_low, self.low)
        high = self._each("action_high", config.action_high, self.high)
        dtypes = [t.dtype for t in self.terms for _ in range(t.size)] or [self.dtype] * self.size
        for i in range(self.size):
            if max(abs(low[i]), abs(high[i])) >= LARGEST_BOUND:
                raise UsageError(
                    f"action {i} is unbounded ({low[i]:g} to {high[i]:g}), and TD3 needs bounds. "
                    "Give them with --set action_low=-1 --set action_high=1, or a list for each"
                )
            # In the env's type, so that 0.1 counts as inside a float32 bound of 0.1.
            typed_low, typed_high = np.array([low[i], high[i]], dtypes[i]).tolist()
            if low[i] > high[i] or typed_low < self.low[i] or typed_high > self.high[i]:
                raise UsageError(
                    f"action_low and action_high give action {i} the range {low[i]:g} to "
                    f"{high[i]:g}, which is not within the env's {self.low[i]:g} to "
                    f"{self.high[i]:g}"
                )
        low, high = tuple(map(max, low, self.low)), tuple(map(min, high, self.high))
        return replace(self, low=low, high=high)


def with_open_ends(config: Config, space: spaces.Space[Any]) -> Config:
    """With very wide bounds where neither has any, until a policy or the data gives true ones."""
    actions, widest = Actions.of(space), LARGEST_BOUND / 10
    ends = {"action_low": actions.low, "action_high": actions.high}
    return config.model_copy(
        update={
            name: tuple(np.clip(own, -widest, widest).tolist())
            for name, own in ends.items()
            if getattr(config, name) is None and np.abs(own).max() >= LARGEST_BOUND
        }
    )
