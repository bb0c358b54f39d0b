"""Whatever a caller passes as an observation, as one flat float32 array in the policy's order."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.labels import Labelled, expect_aligned, is_plain, labelled, row_labels

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

# A gravity term of an upright robot, by the order of its quaternion.
UPRIGHT = {None: (0, 0, -1), "wxyz": (1, 0, 0, 0), "xyzw": (0, 0, 0, 1)}

_FLOAT32 = np.dtype(np.float32)


def _is_ready(values: Any) -> bool:
    return type(values) is np.ndarray and values.dtype is _FLOAT32 and values.flags.carray


def as_floats(values: Any, what: str) -> Floats:
    """Real numbers as an aligned, contiguous float32 array. Masked elements become NaN."""
    if _is_ready(values):
        return values  # type: ignore[no-any-return]
    try:
        array = np.asarray(values.detach() if hasattr(values, "detach") else values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} is not an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must hold real numbers, not {array.dtype.name}")
    if array.dtype != np.float32 or not (array.flags.c_contiguous and array.flags.aligned):
        with np.errstate(over="ignore"):  # too large becomes infinite, which is a fault
            array = np.array(array, np.float32, order="C")
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.float32("nan"), array)
    return array


class Flattener:
    """Takes arrays and sequences by position, and whatever has labels by name, nested or not."""

    def __init__(self, size: int, names: Sequence[str] | None, terms: Mapping[str, slice]) -> None:
        self._size = size
        self._names = names
        self._terms = dict(terms)
        self._places = {name: slice(i, i + 1) for i, name in enumerate(names or ())} | self._terms
        # "a" and "a.b" for the term "a.b.c": the containers that a nested observation has.
        self._groups = {
            name[:i] for name in self._places for i, letter in enumerate(name) if letter == "."
        }
        self._is_tuple = "0" in self._terms or "0" in self._groups
        # The last labels that each stood for one element, and the label of each element.
        self._known: tuple[list[str], NDArray[np.intp]] | None = None

    def __call__(self, observation: Any) -> Floats:
        if _is_ready(observation) and observation.shape == (self._size,):
            return observation  # type: ignore[no-any-return]
        if not is_plain(observation) and (found := self._by_name(observation, "", False)):
            return self._assemble(found)
        flat = as_floats(observation, "the observation").reshape(-1)
        if flat.size != self._size:
            raise UsageError(f"the observation has {flat.size} elements instead of {self._size}")
        return flat

    def terms_of(self, batch: Any) -> list[tuple[str, Any]] | None:
        """A batch's parts by their names. None if it goes by position."""
        if found := self._by_name(batch, "", True):
            terms = list(self._leaves(found, "", True))
            expect_aligned(value for _, value in terms)
            return terms
        if self._names and set(row_labels(batch)) == set(self._names) and batch.ndim == 2:
            raise UsageError("the batch has a row for each element, not a column: transpose it")
        return None

    def columns(
        self, terms: list[tuple[str, Any]], convert: Callable[[Any, str], Any]
    ) -> list[Any]:
        """Arrays of (rows, some) that `convert` has made, to be laid side by side."""
        columns: dict[int, Any] = {}
        rows = None
        for (name, value), place in zip(terms, self._placed(terms), strict=True):
            values, size = convert(value, f"observation {name!r}"), place.stop - place.start
            shape = tuple(values.shape)
            rows = shape[0] if rows is None and shape else rows
            if not shape or shape[0] != rows or math.prod(shape[1:]) != size:
                raise UsageError(
                    f"observation {name!r} has the shape {shape} instead of "
                    f"({rows if columns else 'rows'}, {size}). For one observation, use Runner.step"
                )
            columns[place.start] = values.reshape(rows, size)
        return [columns[start] for start in sorted(columns)]

    @cached_property
    def _identifiers(self) -> dict[str, str]:
        """`leg_hip` for `leg.hip`, since a namedtuple's field cannot have a dot."""
        spelt = {name: re.sub(r"\W", "_", name) for name in self._places}
        counts = Counter(spelt.values())
        return {spelling: name for name, spelling in spelt.items() if counts[spelling] == 1}

    def _resolve(self, label: str, within: str) -> str:
        """The policy's name for a label of the part `within`, if it has one."""
        name = f"{within}.{label}" if within else label
        if name in self._places or name in self._groups:
            return name
        whole = label if label in self._places else self._identifiers.get(label)
        if whole and (not within or whole in self._elements(within)):
            return whole
        return name

    def _elements(self, within: str) -> Sequence[str]:
        if within in self._places:
            return (self._names or ())[self._places[within]]
        return [name for name in self._places if not within or name.startswith(f"{within}.")]

    def _by_name(self, value: Any, within: str, is_batch: bool) -> Labelled | None:
        """The parts of the whole observation, or of the part `within`. None goes by position."""
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            if within:
                is_tuple = within in self._groups and within not in self._places
            else:
                is_tuple = self._is_tuple and not is_batch and _has_parts(value)
            if is_tuple and not (is_batch and isinstance(value, list)):
                return _numbered(value)
        found = labelled(value, is_batch)
        if not found or isinstance(value, Mapping):
            return found
        names = (self._resolve(label, within) for label in found.labels)
        if any(name in self._places or name in self._groups for name in names):
            return found
        # Where the policy only numbers its elements, there is nothing to hold the labels against.
        if all(re.fullmatch(r"[\d.]*", e.removeprefix(within)) for e in self._elements(within)):
            has_parts = isinstance(value, tuple) and (
                within not in self._places if within else self._is_tuple and _has_parts(value)
            )
            return _numbered(value) if has_parts else None
        return found

    def _leaves(self, found: Labelled, within: str, is_batch: bool) -> Iterator[tuple[str, Any]]:
        for label, value in zip(*found, strict=True):
            name = self._resolve(label, within)
            if not is_plain(value) and (inner := self._by_name(value, name, is_batch)):
                yield from self._leaves(inner, name, is_batch)
            else:
                yield name, value

    def _placed(self, leaves: list[tuple[str, Any]]) -> list[slice]:
        """Where each goes. Together they must give every element once."""
        if not self._places:
            raise UsageError("this policy's observations have no names: pass an array")
        places, given = [], np.zeros(self._size, bool)
        for name, _ in leaves:
            if (place := self._places.get(name)) is None:
                hint = did_you_mean(name, self._places) or f" It has {listing(self._places)}."
                raise UsageError(
                    f"the policy has no observation {name!r}.{hint} "
                    "Labels bind by name, and a plain array by position"
                )
            if given[place].any():
                raise UsageError(f"observation {name!r} is given twice, by term or by element")
            given[place] = True
            places.append(place)
        if not given.all():
            raise UsageError(f"the observation lacks {listing(self._missing(given))}")
        return places

    def _assemble(self, found: Labelled) -> Floats:
        labels, parts = found
        are_numbers = len(labels) == self._size and (
            parts.size == self._size
            if isinstance(parts, np.ndarray)
            else all(isinstance(part, float | np.floating) for part in parts)
        )
        if are_numbers and (known := self._known) and known[0] == labels:
            return as_floats(parts, "the observation").reshape(-1)[known[1]]
        leaves = list(self._leaves(found, "", False))
        flat, places = np.empty(self._size, np.float32), self._placed(leaves)
        for (name, value), place in zip(leaves, places, strict=True):
            values = as_floats(value, f"observation {name!r}").reshape(-1)
            if values.size != place.stop - place.start:
                raise UsageError(
                    f"observation {name!r} has {values.size} elements "
                    f"instead of {place.stop - place.start}"
                )
            flat[place] = values
        if are_numbers:
            self._known = labels, np.argsort([place.start for place in places])
        return flat

    def _missing(self, given: NDArray[np.bool_]) -> list[str]:
        terms = [name for name, place in self._terms.items() if not given[place].any()]
        return terms or [name for i, name in enumerate(self._names or ()) if not given[i]]


def _numbered(parts: Sequence[Any]) -> Labelled:
    return Labelled([str(i) for i in range(len(parts))], parts)


def _has_parts(observation: Any) -> bool:
    """Whether this is a Tuple env's observation, and not one that is flat already."""
    return isinstance(observation, tuple | list) and not all(map(np.isscalar, observation))
