"""Finds a policy's observations and actions among the columns of a log."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from td3_serve import _core
from td3_serve._logs.log import TableLog
from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.text import UNDECODED

_OBSERVATION = ("obs", "observation", "observations")
_ACTION = ("action", "actions", "act")
_BOOKKEEPING = re.compile(r"t|time.*|.*stamp|step|row|index|tick|frame|unnamed.*|rewards?")
# Columns that are not zero at an episode's start or end, or that number it.
_BOUNDARIES = {
    "start": re.compile(r"resets?|episode\.starts?|is\.first"),
    "end": re.compile(r"dones?|terminated|truncated|terminals|terminations|truncations|timeouts"),
    "number": re.compile(r"episode(\.(id|index|number))?"),
}
_TIME = re.compile(
    r"((sim|ros|robot|wall|elapsed|(field\.)?header)\.?)?(t|time|(time\.?)?stamp)(\.(?P<unit>\w+))?"
)
_SECONDS = {
    name: seconds
    for seconds, names in {
        1.0: "s sec secs seconds",
        1e-3: "ms msec millis milliseconds",
        1e-6: "us \N{GREEK SMALL LETTER MU}s usec micros microseconds",
        1e-9: "ns nsec nanos nanoseconds",
    }.items()
    for name in names.split()
}


@lru_cache(maxsize=1 << 16)
def _plain(name: str) -> str:
    """Without case, punctuation or a unit: "Joint Pos/Knee (rad)" is "joint.pos.knee"."""
    unit = re.search(r"[(\[]([^()\[\]]+)[)\]]$", name.rstrip())
    if unit and not unit[1].isdecimal():
        name = name[: unit.start()]
    return ".".join(re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", name).casefold()))


def is_clock(name: str) -> bool:
    """Whether a column of this name holds times or counts the rows."""
    plain = _plain(name)
    return bool(
        not plain
        or re.search(r"\bdate", plain)
        or _BOOKKEEPING.fullmatch(plain)
        or _TIME.fullmatch(plain)
    )


def element_labels(names: Sequence[str] | None, stem: str, size: int) -> list[str]:
    return list(names or (f"{stem}.{i}" for i in range(size)))


@dataclass
class Columns:
    observations: list[int]
    # By the action's number, for those that the log has.
    actions: dict[int, int] = field(default_factory=dict)
    # Those that mark episodes, each with its key in _BOUNDARIES.
    boundaries: dict[int, str] = field(default_factory=dict)
    by_position: bool = False
    # The column of times, and its unit in seconds if its name has one.
    time: int | None = None
    time_unit: float | None = None


class _Finder:
    def __init__(self, columns: Sequence[str], prefix: str = "") -> None:
        self._columns = columns
        self._places: dict[str, list[int]] = {}
        for i, name in enumerate(columns):
            for key in (f"={name}", _plain(name).removeprefix(prefix)):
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
    stems = _OBSERVATION if contract.observation_names else (*_OBSERVATION, "state", "states")
    spellings = finder.numbered(stems, contract.observation_size)
    for term, place in contract.observation_terms.items():
        within = finder.numbered([term, f"obs.{term}"], place.stop - place.start)
        spellings[place] = [a + b for a, b in zip(within, spellings[place], strict=True)]
    return finder.elements(contract.observation_names, _OBSERVATION, spellings)


def _count(finder: _Finder, contract: _core.Contract) -> int:
    try:
        return sum(place is not None for place in _observations(finder, contract))
    except UsageError:
        return 1  # a header all the same, and `match` says what is wrong with it


def _prefix(columns: Sequence[str], contract: _core.Contract) -> str:
    """What a logger put before the policy's names, such as a topic."""
    parts = [_plain(name).split(".", 16) for name in columns]
    starts = Counter(".".join(words[:n]) + "." for words in parts for n in range(1, len(words)))
    likely = [start for start, count in starts.most_common(8) if count >= contract.observation_size]
    return max(["", *likely], key=lambda prefix: _count(_Finder(columns, prefix), contract))


def count_known(columns: Sequence[str], contract: _core.Contract) -> int:
    return _count(_Finder(columns, _prefix(columns, contract)), contract)


def _encoding_hint(log: TableLog) -> str:
    is_garbled = any(UNDECODED in name for name in log.columns)
    return " (its header is not UTF-8: save it as UTF-8)" * is_garbled


def _by_position(log: TableLog, free: list[int], contract: _core.Contract) -> list[int]:
    size, names = contract.observation_size, {i: _plain(log.columns[i]) for i in free}
    numbered: dict[str, dict[int, int]] = {}
    for i, name in names.items():
        stem, _, number = name.rpartition(".")
        if number.isdecimal():
            numbered.setdefault(stem, {})[int(number)] = i
    runs = [
        run
        for run in numbered.values()
        if sorted(run) in (list(range(size)), list(range(1, size + 1)))
    ]
    if len(runs) == 1:
        return [runs[0][number] for number in sorted(runs[0])]
    # Where both sides have names and they differ, the order is anyone's guess.
    others = [i for i, name in names.items() if name and not _BOOKKEEPING.fullmatch(name)]
    rest = others or [i for i, name in names.items() if not name]
    if len(rest) == size and not (others and contract.observation_names):
        return rest
    wanted = listing(element_labels(contract.observation_names, "obs", size), 4)
    found = (
        f"the columns {listing(name[:60] for name in log.columns)}"
        if any(log.columns)
        else f"{len(log.columns)} columns without names"
    )
    raise UsageError(
        f"it has {found}, but the policy takes {size} observations. Name them {wanted}"
        + _encoding_hint(log)
    )


def _time(log: TableLog, free: list[int]) -> tuple[int | None, float | None]:
    for i in free:
        found = _TIME.fullmatch(".".join(re.findall(r"[^\W_]+", log.columns[i].casefold())))
        if found and (not found["unit"] or found["unit"] in _SECONDS):
            # A micro sign that was not decoded would leave "s".
            return i, None if UNDECODED in log.columns[i] else _SECONDS.get(found["unit"])
    return None, None


def match(log: TableLog, contract: _core.Contract) -> Columns:
    finder = _Finder(log.columns, _prefix(log.columns, contract))
    found = _observations(finder, contract)
    missing = [i for i, place in enumerate(found) if place is None]
    if 0 < len(missing) < len(found):
        labels = element_labels(contract.observation_names, "obs", len(found))
        unused = (name for i, name in enumerate(log.columns) if i not in finder.taken)
        raise UsageError(
            "it has no column for "
            f"{listing(labels[i] for i in missing)}.{did_you_mean(labels[missing[0]], unused)}"
            + _encoding_hint(log)
        )
    actions = finder.elements(
        contract.action_names, _ACTION, finder.numbered(_ACTION, contract.action_size)
    )
    free = [i for i in range(len(log.columns)) if i not in finder.taken]
    boundaries = {
        i: kind
        for i in free
        for kind, names in _BOUNDARIES.items()
        if names.fullmatch(_plain(log.columns[i]))
    }
    free = [i for i in free if i not in boundaries]
    observations = (
        _by_position(log, free, contract) if missing else [i for i in found if i is not None]
    )
    boundaries = boundaries if contract.state_size else {}

    lengths = log.lengths or [0] * len(log.columns)
    rows = lengths[observations[0]]
    # An episode's last observation may have no action.
    allowed = {i: (rows, rows - 1) for i in [*actions, *boundaries] if i is not None}
    for i in [*observations, *allowed]:
        if lengths[i] not in allowed.get(i, (rows,)):
            raise UsageError(
                f"{log.columns[i]!r} has {lengths[i]} rows, but {log.columns[observations[0]]!r} "
                f"has {rows}"
            )
    logged = {number: i for number, i in enumerate(actions) if i is not None}
    free = [i for i in free if lengths[i] == rows and i not in observations]
    time = _time(log, free if contract.period else [])
    return Columns(observations, logged, boundaries, bool(missing), *time)
