"""The guard's options, from Python's keywords to the C++ runner's."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, TypedDict

from td3_serve import _core
from td3_serve._errors import UsageError, did_you_mean, listing
from td3_serve._labels import labelled
from td3_serve._observation import as_floats

Fallback = Literal["raise", "hold", "safe"]


class GuardOptions(TypedDict, total=False):
    """The keywords that `Runner` and `Client` share. See docs/running.md."""

    hold_steps: int
    safe_action: Any
    max_age: float | None
    observation_limit: float | None
    action_low: Any
    action_high: Any
    max_change: Any
    blend_time: float | None
    control_period: float | None
    observation_names: Sequence[str] | None
    action_names: Sequence[str] | None
    record_steps: int
    record_state_size: int


_PER_ACTION = ("safe_action", "action_low", "action_high", "max_change")


def _hold_steps(fallback: str, given: object) -> int:
    if fallback not in ("raise", "hold", "safe"):
        raise UsageError(f"fallback must be 'raise', 'hold' or 'safe', not {fallback!r}")
    if given is None:
        return {"raise": _core.never_latch, "hold": 3, "safe": 0}[fallback]
    if fallback != "hold":
        raise UsageError(f"hold_steps needs fallback='hold', not {fallback!r}")
    if not isinstance(given, Integral) or not 0 <= int(given) < _core.never_latch:
        raise UsageError(f"hold_steps must be from 0 to {_core.never_latch - 1}, not {given!r}")
    return int(given)


def per_action(values: Any, what: str, names: Sequence[str] | None) -> list[float]:
    """From a number, a sequence, or anything that is labelled with the actions' names."""
    if (names or isinstance(values, Mapping)) and (found := labelled(values)):
        values = dict(zip(*found, strict=True))
        if len(values) < len(found.labels):
            raise UsageError(f"{what} names an action twice")
        for name in values.keys() - set(names or ()):
            raise UsageError(
                f"{what}: there is no action {name!r}.{did_you_mean(name, names or ())}"
            )
        if missing := [name for name in names or () if name not in values]:
            raise UsageError(f"{what} lacks {listing(missing)}")
        values = [values[name] for name in names or ()]
    numbers = as_floats(values, what).ravel()
    if not numbers.size:
        raise UsageError(f"{what} is empty")
    return [float(number) for number in numbers]


def native_options(
    fallback: str, options: GuardOptions, contract: _core.Contract
) -> _core.RunnerOptions:
    native = _core.RunnerOptions()
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given["hold_steps"] = _hold_steps(fallback, given.get("hold_steps"))
    for name in ("observation_names", "action_names"):
        if isinstance(given.get(name), set | frozenset):
            raise UsageError(f"{name} gives an order, which a set does not have")
        if name in given and not isinstance(given[name], str):
            given[name] = list(given[name])
            if not given[name]:
                raise UsageError(f"{name} is empty")
    for name, value in given.items():
        if name in _PER_ACTION:
            value = per_action(value, name, given.get("action_names", contract.action_names))
        try:
            setattr(native, name, value)
        except TypeError:
            raise UsageError(f"{name} cannot be {value!r}") from None
    return native
