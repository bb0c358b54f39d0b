"""The labels of a container's parts. Libraries are known by their attributes, and not imported."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from td3_serve._shared.errors import UsageError, listing

_PLAIN = {float, int, bool, np.float32, np.float64}


class Labelled(NamedTuple):
    labels: list[str]
    # One for each label. In a batch, each has all the rows.
    parts: Sequence[Any] | np.ndarray[Any, Any]


def is_plain(value: Any) -> bool:
    """A quick answer for what most steps are given. False leaves it open."""
    kind = type(value)
    return value.dtype.names is None if kind is np.ndarray else kind in _PLAIN


def labelled(value: Any, is_batch: bool = False) -> Labelled | None:
    """Of a mapping, namedtuple, structured array, Series, data frame or database row.

    A list of such rows has their labels. A Series in a batch is a column, and has none.
    """
    if is_plain(value):
        return None
    if type(value) in (list, tuple):
        if is_batch:
            return _of_rows(value) if set(map(type, value)) - _PLAIN - {list} else None
        return _of_rows(value) if value and not is_plain(value[0]) else None
    if isinstance(value, Mapping):
        return Labelled([str(key) for key in value], list(value.values()))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Labelled(list(value._fields), value)
    if isinstance(value, np.ndarray | np.void):
        names = value.dtype.names
        return Labelled(list(names), [value[name] for name in names]) if names else None
    # Asked of the type, since a Series or data frame shows its own labels as attributes.
    kind = type(value)
    if hasattr(kind, "dims") and hasattr(kind, "to_pandas") and value.ndim in (1, 2):  # xarray
        return labelled(value.to_pandas(), is_batch)
    if hasattr(kind, "column_names"):  # Arrow
        return _of_array(value.column_names, [column.to_pylist() for column in value.columns])
    if hasattr(kind, "columns"):
        if not is_batch and value.shape[1] == 1 < value.shape[0] and hasattr(kind, "iloc"):
            return labelled(value.iloc[:, 0])
        return _of_array(value.columns, np.asarray(value).T)
    if hasattr(kind, "keys") and not is_batch:
        return _of_array(value.keys(), np.asarray(value) if hasattr(kind, "iloc") else list(value))
    return None


def row_labels(value: Any) -> list[Any]:
    """The index of a Series or data frame, or else nothing."""
    return list(value.index.tolist()) if hasattr(type(value), "iloc") else []


def expect_aligned(columns: Iterable[Any]) -> None:
    """Rows go by position, which is not what Series with the same index in other orders mean."""
    first, *others = [labels for column in columns if (labels := row_labels(column))] or [[]]
    if any(other != first and set(other) == set(first) for other in others):
        raise UsageError("the terms have their rows in different orders. Join them in a data frame")


def _of_array(labels: Any, parts: Any) -> Labelled | None:
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if not any(isinstance(label, str | tuple) for label in labels):
        # Numbers or times, as an index has by default, are no names.
        if set(labels) == set(places := range(len(labels))) and labels != list(places):
            raise UsageError(
                f"the labels are numbers out of order: {listing(labels)}. Sort them, or pass an "
                "array to go by position"
            )
        return None
    if isinstance(parts, np.ndarray) and parts.dtype == object:  # as of columns of several types
        parts = parts.tolist()
    return Labelled([label if type(label) is str else _dotted(label) for label in labels], parts)


def _dotted(label: Any) -> str:
    """The levels of a MultiIndex are a term and its element."""
    levels = label if isinstance(label, tuple) else (label,)
    return ".".join(filter(None, map(str, levels)))


def _of_rows(rows: Sequence[Any]) -> Labelled | None:
    found = [labelled(row) for row in rows]
    if not (first := next(filter(None, found), None)):
        return None
    columns: dict[str, list[Any]] = {label: [] for label in first.labels}
    for number, row in enumerate(found):
        if not row or sorted(row.labels) != sorted(columns):
            raise UsageError(f"row {number} does not have the labels {listing(columns)}, once each")
        for label, part in zip(*row, strict=True):
            columns[label].append(part)
    return Labelled(list(columns), list(columns.values()))
