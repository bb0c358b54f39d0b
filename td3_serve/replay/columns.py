"""Finds a policy's observations and actions among the columns of a log."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from td3_serve import _core
from td3_serve.errors import UsageError, did_you_mean, listing
from td3_serve.replay.log import Log

_OBSERVATION = ("obs", "observation", "observations")
_ACTION = ("action", "actions", "act")
_BOOKKEEPING = re.compile(r"|t|time.*|.*stamp|step|row|index|tick|frame|unnamed.*|rewards?")
_BOUNDARIES = ("reset", "episode", "done", "dones", "terminated", "truncated")


def _plain(name: str) -> str:
    """Without case, punctuation or a unit: "Joint Pos/Knee (rad)" is "joint.pos.knee"."""
    name = re.sub(r"\s*[(\[][^()\[\]]*[^\d()\[\]][^()\[\]]*[)\]]\s*$", "", name)
    return ".".join(re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def element_labels(names: Sequence[str] | None, stem: str, size: int) -> list[str]:
    return list(names or (f"{stem}.{i}" for i in range(size)))


@dataclass
class Columns:
    observations: list[int]
    # By the action's number, for those that the log has.
    actions: dict[int, int] = field(default_factory=dict)
    # Those that mark where episodes begin or end, by their plain names.
    boundaries: dict[str, int] = field(default_factory=dict)
    by_position: bool = False


class _Finder:
    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._places: dict[str, list[int]] = {}
        for i, name in enumerate(columns):
            for key in (f"={name}", _plain(name)):
                self._places.setdefault(key, []).append(i)
        self.taken: set[int] = set()

    def find(self, *keys: str) -> int | None:
        """By the first of these spellings that the log has."""
        for key in keys:
            found = [i for i in self._places.get(key, []) if key and i not in self.taken]
            if len(found) > 1:
                raise UsageError(
                    f"the columns {listing(self._columns[i] for i in found)} name the same element"
                )
            if found:
                self.taken.add(found[0])
                return found[0]
        return None

    def numbered(self, stems: Sequence[str], size: int) -> list[list[str]]:
        """For each element, the spellings STEM.NUMBER. A log may count from 0 or from 1."""
        spellings: list[list[str]] = [[] for _ in range(size)]
        for stem in stems:
            keys = [_plain(f"{stem}.{i}") for i in range(size + 1)]
            if keys[0] in self._places and keys[-1] in self._places:
                continue  # it has more than the policy, so they are other things
            first = int(keys[-1] in self._places)
            for each, key in zip(spellings, keys[first:], strict=False):
                each += [key, _plain(stem)] if size == 1 else [key]
        return spellings

    def elements(
        self, names: Sequence[str] | None, stems: Sequence[str], more: list[list[str]]
    ) -> list[int | None]:
        found = [self.find(f"={names[i]}") if names else None for i in range(len(more))]
        plain = Counter(map(_plain, names or ()))
        for i, spellings in enumerate(more):
            if names and plain[_plain(names[i])] == 1:
                spellings = [_plain(f"{stem}.{names[i]}") for stem in (*stems, "")] + spellings
            found[i] = self.find(*spellings) if found[i] is None else found[i]
        return found


def _observations(finder: _Finder, contract: _core.Contract) -> list[int | None]:
    stems = _OBSERVATION if contract.observation_names else (*_OBSERVATION, "state", "states", "")
    spellings = finder.numbered(stems, contract.observation_size)
    for term, place in contract.observation_terms.items():
        within = finder.numbered([term, f"obs.{term}"], place.stop - place.start)
        spellings[place] = [a + b for a, b in zip(within, spellings[place], strict=True)]
    return finder.elements(contract.observation_names, _OBSERVATION, spellings)


def count_known(columns: Sequence[str], contract: _core.Contract) -> int:
    try:
        return sum(place is not None for place in _observations(_Finder(columns), contract))
    except UsageError:
        return 1  # a header all the same, and `match` says what is wrong with it


def _by_position(log: Log, free: list[int], contract: _core.Contract) -> list[int]:
    size = contract.observation_size
    rest = (
        free
        if len(free) == size
        else [i for i in free if not _BOOKKEEPING.fullmatch(_plain(log.columns[i]))]
    )
    if len(rest) == size:
        return rest
    wanted = listing(element_labels(contract.observation_names, "obs", size), 4)
    found = (
        f"the columns {listing(log.columns)}"
        if any(log.columns)
        else f"{len(log.columns)} columns without names"
    )
    raise UsageError(
        f"it has {found}, but the policy takes {size} observations. Name them {wanted}"
    )


def match(log: Log, contract: _core.Contract) -> Columns:
    finder = _Finder(log.columns)
    found = _observations(finder, contract)
    missing = [i for i, place in enumerate(found) if place is None]
    if 0 < len(missing) < len(found):
        labels = element_labels(contract.observation_names, "obs", len(found))
        unused = (name for i, name in enumerate(log.columns) if i not in finder.taken)
        raise UsageError(
            "it has no column for "
            f"{listing(labels[i] for i in missing)}.{did_you_mean(labels[missing[0]], unused)}"
        )
    actions = finder.elements(
        contract.action_names, _ACTION, finder.numbered(_ACTION, contract.action_size)
    )
    boundaries = {name: finder.find(name) for name in _BOUNDARIES}
    free = [i for i in range(len(log.columns)) if i not in finder.taken]
    observations = (
        _by_position(log, free, contract) if missing else [i for i in found if i is not None]
    )

    lengths = log.lengths or [0] * len(log.columns)
    rows = lengths[observations[0]]
    others = [i for i in [*observations, *actions, *boundaries.values()] if i is not None]
    for i in (i for i in others if lengths[i] != rows):
        raise UsageError(
            f"{log.columns[i]!r} has {lengths[i]} rows, but {log.columns[observations[0]]!r} has "
            f"{rows}"
        )
    return Columns(
        observations,
        {number: i for number, i in enumerate(actions) if i is not None},
        {name: i for name, i in boundaries.items() if i is not None},
        bool(missing),
    )
