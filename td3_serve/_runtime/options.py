"""The guard's options, from Python's keywords to the C++ runner's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, TypedDict

import numpy as np

from td3_serve import _core
from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.labels import labelled
from td3_serve._shared.observation import as_floats

Fallback = Literal["raise", "hold", "safe"]


class GuardOptions(TypedDict, total=False):
    """The keywords that `Runner` and `Client` share. See docs/guard.md."""

    hold_steps: int | None
    safe_action: Any
    max_age: float | None
    observation_limit: Any
    action_low: Any
    action_high: Any
    max_change: Any
    blend_time: float | None
    control_period: float | None
    observation_names: Sequence[str] | None
    action_names: Sequence[str] | None
    record_steps: int
    record_state_size: int
    safe_time: float | None
    safe_extras: Mapping[str, Any] | None
    max_tilt: float | None
    frozen_after: float | Mapping[str, float] | None
    runaway_check: bool
    limit_to_space: bool


def _hold_steps(fallback: str, given: object) -> int | None:
    if fallback not in ("raise", "hold", "safe"):
        raise UsageError(f"fallback must be 'raise', 'hold' or 'safe', not {fallback!r}")
    if given is None:
        return {"raise": _core.never_latch, "hold": None, "safe": 0}[fallback]
    if fallback != "hold":
        raise UsageError(f"hold_steps needs fallback='hold', not {fallback!r}")
    if not isinstance(given, Integral) or not 0 <= int(given) < _core.never_latch:
        raise UsageError(f"hold_steps must be from 0 to {_core.never_latch - 1}, not {given!r}")
    return int(given)


def per_action(
    values: Any, what: str, names: Sequence[str] | None, defaults: Sequence[float] = ()
) -> list[float]:
    """From a number, a sequence, or anything that is labelled with the actions' names.

    With `defaults`, the labels need not name them all.
    """
    if (names or isinstance(values, Mapping)) and (found := labelled(values)):
        values = dict(zip(*found, strict=True))
        if len(values) < len(found.labels):
            raise UsageError(f"{what} names an action twice")
        for name in values.keys() - set(names or ()):
            raise UsageError(
                f"{what}: there is no action {name!r}.{did_you_mean(name, names or ())}"
            )
        values = dict(zip(names or (), defaults, strict=False)) | values
        if missing := [name for name in names or () if name not in values]:
            raise UsageError(f"{what} lacks {listing(missing)}")
        values = [values[name] for name in names or ()]
    numbers = as_floats(values, what).ravel()
    if not numbers.size:
        raise UsageError(f"{what} is empty")
    return [float(number) for number in numbers]


def _observation_limit(
    given: Any, names: Sequence[str] | None, contract: _core.Contract
) -> list[float]:
    """From a number, one for each element, or some by the names of terms and elements."""
    if not (found := labelled(given)):
        limits = as_floats(given, "observation_limit").ravel()
    else:
        own, terms = contract.observation_names or [], contract.observation_terms
        parts = {name: [name] for name in own} | {term: own[at] for term, at in terms.items()}
        by_name: dict[str, float] = {}
        # A term comes before its elements, so that they can differ from it.
        for label, value in sorted(zip(*found, strict=True), key=lambda x: x[0] not in terms):
            if label not in parts:
                raise UsageError(
                    f"observation_limit: there is no term or observation {label!r}."
                    + did_you_mean(str(label), parts)
                )
            numbers = as_floats(value, f"the limit of {label}").ravel()
            if len(numbers) not in (1, len(parts[label])):
                raise UsageError(f"the limit of {label} must be 1 or {len(parts[label])} numbers")
            by_name.update(zip(parts[label], np.resize(numbers, len(parts[label])), strict=True))
        order = [element for name in names or own for element in parts.get(name, ())]
        if not np.isnan(list(by_name.values())).any():
            return [by_name.get(name, math.nan) for name in order]  # NaN leaves the default
        limits = np.full(1, math.nan, np.float32)
    if not limits.size or np.isnan(limits).any():
        raise UsageError("observation_limit must be positive")
    return [float(limit) for limit in limits]


def _action_options(given: dict[str, Any], contract: _core.Contract) -> Iterator[tuple[str, Any]]:
    names, size = given.get("action_names", contract.action_names), contract.action_size
    lists = {"action_low": [-math.inf] * size, "action_high": [math.inf] * size}
    for name, default in (lists | {"max_change": lists["action_high"]}).items():
        if name in given:
            lists[name] = per_action(given[name], name, names, default)
            yield name, lists[name]
    if "safe_action" in given:
        own = dict(zip(contract.action_names or (), contract.safe_action, strict=False))
        ends = (np.resize(lists[name], len(names or ())) for name in ("action_low", "action_high"))
        safe = np.clip([own.get(name, 0) for name in names or ()], *ends)
        yield "safe_action", per_action(given["safe_action"], "safe_action", names, list(safe))
    if isinstance(extras := given.get("safe_extras"), Mapping):
        # An empty list keeps the extra as it is, and NaN leaves an element its default.
        yield (
            "safe_extras",
            {
                name: []
                if each is None
                else per_action(each, f"the safe {name}", names, [math.nan] * size)
                for name, each in extras.items()
            },
        )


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
    given |= dict(_action_options(given, contract))
    if "observation_limit" in given:
        names = given.get("observation_names")
        given["observation_limit"] = _observation_limit(given["observation_limit"], names, contract)
    for name, value in given.items():
        is_by_term = name == "frozen_after" and isinstance(value, Mapping)
        try:
            setattr(native, "frozen_terms" if is_by_term else name, value)
        except TypeError:
            raise UsageError(f"{name} cannot be {value!r}") from None
    return native
