"""The terms of a Dict or Tuple of actions, and values that are given by term."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations
from typing import Any

import numpy as np
from gymnasium import spaces

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._arrays import Rows, device_of
from td3_train._envs.spaces import element_names, leaves

# Of more terms, the orders are too many to try.
_MOST_TO_ORDER = 7


@dataclass(frozen=True)
class SpaceTerm:
    # Keys of Dicts, and places in Tuples.
    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def terms_of(
    space: spaces.Space[Any], path: tuple[str | int, ...] = ()
) -> Iterator[tuple[SpaceTerm, spaces.Space[Any]]]:
    """In the space's order. A space that is no Dict or Tuple is one term, without a name."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield SpaceTerm(path, space.shape or (), np.dtype(space.dtype).name), space
    elif isinstance(space, spaces.Tuple):
        for place, part in enumerate(space.spaces):
            yield from terms_of(part, (*path, place))
    else:
        for key, part in space.spaces.items():
            if not isinstance(key, str):
                raise UsageError(f"the keys of a Dict of actions must be strings, unlike {key!r}")
            yield from terms_of(part, (*path, str(key)))


def _places(terms: Sequence[SpaceTerm]) -> list[range]:
    ends = accumulate(term.size for term in terms)
    return [range(end - term.size, end) for term, end in zip(terms, ends, strict=True)]


def _with_tuples(tree: Any) -> Any:
    if type(tree) is not dict:
        return tree
    parts = {key: _with_tuples(part) for key, part in tree.items()}
    return tuple(parts.values()) if isinstance(next(iter(parts)), int) else parts


def nested(terms: Sequence[SpaceTerm], rows: Rows, convert: Callable[[Rows], Any]) -> Any:
    """One row, or a batch, as dicts and tuples. `convert` makes each of their arrays."""
    tree: dict[Any, Any] = {}
    for term, place in zip(terms, _places(terms), strict=True):
        branch, part = tree, rows[..., place.start : place.stop]
        *inner, last = "", *term.path
        for key in inner:
            branch = branch.setdefault(key, {})
        part = device_of(rows).cast(part.reshape((*rows.shape[:-1], *term.shape)), term.dtype)
        branch[last] = convert(part)
    return _with_tuples(tree[""])


def _may_be_sorted(terms: Sequence[SpaceTerm]) -> bool:
    """Whether gymnasium may have put some Dict's keys into another order than the user's."""
    levels: dict[tuple[str | int, ...], dict[str, None]] = {}
    for term in terms:
        for depth, key in enumerate(term.path):
            if isinstance(key, str):
                levels.setdefault(term.path[:depth], {})[key] = None
    return any(len(keys) > 1 and list(keys) == sorted(keys) for keys in levels.values())


def _has_one_reading(values: Sequence[Any], terms: Sequence[SpaceTerm]) -> bool:
    """Whether each term gets one value, and no other order of the terms would give it another."""

    def reading(order: Sequence[SpaceTerm]) -> dict[SpaceTerm, Any] | None:
        parts = [set(values[place.start : place.stop]) for place in _places(order)]
        return dict(zip(order, parts, strict=True)) if max(map(len, parts)) == 1 else None

    if len(terms) > _MOST_TO_ORDER or not (own := reading(terms)):
        return len(set(values)) == 1
    return all(reading(order) in (None, own) for order in permutations(terms))


def _by_term_please(setting: str, terms: Sequence[SpaceTerm]) -> UsageError:
    order = listing([term.name for term in terms])
    return UsageError(
        f"{setting} is a list, but gymnasium sorts a Dict's keys, here into {order}, so it may "
        f"land on the wrong elements. Give it by term, as in {{{terms[0].name!r}: ...}} or with "
        f"--set {setting}.{terms[0].name}=..."
    )


def _as_list(value: Any) -> list[Any]:
    return list(np.ravel(np.array(value, object)))


def _entries(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_list(value)


def _within(name: str, terms: Sequence[SpaceTerm]) -> list[SpaceTerm]:
    return [term for term in terms if f"{term.name}.".startswith(f"{name}.")]


def _unknown(setting: str, name: str, known: Sequence[str]) -> UsageError:
    if not known:
        return UsageError(f"{setting} is given by name, but the action is one array without names")
    hint = did_you_mean(name, known) or f" It has {listing(known)}."
    return UsageError(f"{setting}: the action has no term {name!r}.{hint}")


def _spread(
    setting: str, values: list[Any], count: int, terms: Sequence[SpaceTerm], where: str = ""
) -> list[Any]:
    if len(values) not in (1, count):
        unit, of = ("kinds", "action elements") if "kinds" in setting else ("numbers", "actions")
        raise UsageError(f"{setting}{where} has {len(values)} {unit} for {count} {of}")
    values = values * (count // len(values))
    if _may_be_sorted(terms) and not _has_one_reading(values, terms):
        raise _by_term_please(setting, terms)
    return values


def by_element(
    setting: str,
    given: Any,
    defaults: Sequence[Any],
    terms: Sequence[SpaceTerm],
    names: Sequence[str] | None,
) -> tuple[Any, ...]:
    """From one value, a list, or a table by terms, inner Dicts and elements. It may lack some."""
    values = list(defaults)
    if not isinstance(given, Mapping):
        return tuple(
            values if given is None else _spread(setting, _as_list(given), len(values), terms)
        )
    places = dict(zip(terms, _places(terms), strict=True))
    # A Dict comes before its terms, so that they can differ from it.
    for name, part in sorted(_entries(given), key=lambda entry: entry[0].count(".")):
        if chosen := _within(name, terms):
            columns = [i for term in chosen for i in places[term]]
        elif names and name in names:
            columns = [names.index(name)]
        else:
            raise _unknown(setting, name, [term.name for term in terms] or names or ())
        spread = _spread(setting, part, len(columns), chosen, f".{name}")
        for i, value in zip(columns, spread, strict=True):
            values[i] = value
    return tuple(values)


def _names_by_term(given: Mapping[Any, Any], terms: Sequence[SpaceTerm]) -> list[str]:
    table, sizes = dict(_entries(given)), {term.name: term.size for term in terms}
    for name, part in table.items():
        if name not in sizes:
            raise _unknown("action_names", name, list(sizes))
        if len(part) != sizes[name]:
            raise UsageError(
                f"action_names.{name} has {len(part)} names for {sizes[name]} elements"
            )
    return [
        each if f"{each}.".startswith(f"{name}.") else f"{name}.{each}"
        for name, size in sizes.items()
        for each in (map(str, table[name]) if name in table else element_names([(name, size)]))
    ]


def names_by_element(given: Any, size: int, terms: Sequence[SpaceTerm]) -> tuple[str, ...]:
    """Names that each begin with their term go to that term, in whatever order they come."""
    names = _names_by_term(given, terms) if isinstance(given, Mapping) else list(map(str, given))
    if len(names) != size:
        raise UsageError(f"action_names has {len(names)} names for {size} action elements")
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"action_names has {name!r} twice")
    owned = [[n for n in names if f"{n}.".startswith(f"{term.name}.")] for term in terms]
    if terms and [len(each) for each in owned] == [term.size for term in terms]:
        return tuple(name for each in owned for name in each)
    if _may_be_sorted(terms):
        raise _by_term_please("action_names", terms)
    return tuple(names)


def parts_of(action: Any, terms: Sequence[SpaceTerm]) -> list[Any]:
    """A nested action's arrays, in the order of the terms."""
    given, names = dict(leaves(action)), [term.name for term in terms]
    if given.keys() != set(names):
        raise UsageError(f"the action has the terms {listing(given)} instead of {listing(names)}")
    return [given[name] for name in names]
