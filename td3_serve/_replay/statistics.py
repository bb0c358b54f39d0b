"""What is kept of each column while a log streams by."""

import numpy as np

from td3_serve._shared.observation import Doubles


class RowCounts:
    """Per column, how many rows met a condition, and the first that did."""

    def __init__(self, size: int) -> None:
        self.count, self.first = np.zeros(size, int), np.zeros(size, int)

    def add(self, met: np.ndarray, first_row: int) -> None:
        self.first = np.where(self.count == 0, first_row + met.argmax(0), self.first)
        self.count += met.sum(0)


class ConstantRuns:
    """Per column, the longest stretch of rows with one value."""

    def __init__(self, size: int) -> None:
        self.length, self.start, self.changes = (np.zeros(size, int) for _ in range(3))
        # The value, and the change that led to it.
        self.value, self.entry = np.zeros(size), np.zeros(size)
        self._last = np.full(size, np.nan)
        self._open_start, self._open_entry = np.zeros(size, int), np.zeros(size)

    def add(self, rows: Doubles, first_row: int) -> None:
        steps = np.diff(rows, axis=0, prepend=self._last[None])
        numbers = first_row + np.arange(len(rows))[:, None]
        starts = np.maximum.accumulate(np.where(steps != 0, numbers, self._open_start), axis=0)
        columns = np.arange(rows.shape[1])

        def entry(start: np.ndarray) -> Doubles:
            return np.where(
                start < first_row,
                self._open_entry,
                steps[np.maximum(start - first_row, 0), columns],
            )

        end = (numbers - starts).argmax(0)
        start = starts[end, columns]
        length = first_row + end - start + 1
        longer = length > self.length
        for kept, new in (
            (self.length, length),
            (self.start, start),
            (self.value, rows[end, columns]),
            (self.entry, entry(start)),
        ):
            kept[longer] = new[longer]
        self.changes += (steps != 0).sum(0)
        self._last, self._open_start, self._open_entry = rows[-1], starts[-1], entry(starts[-1])


class ColumnStatistics:
    """Of finite values; the others are only counted."""

    def __init__(self, size: int) -> None:
        self.rows = 0
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self.non_finite, self.stretches = RowCounts(size), ConstantRuns(size)

    def add(self, rows: Doubles) -> None:
        finite = np.isfinite(rows)
        rows = np.where(finite, rows, np.nan)
        self.low = np.fmin(self.low, np.fmin.reduce(rows))
        self.high = np.fmax(self.high, np.fmax.reduce(rows))
        self.non_finite.add(~finite, self.rows)
        self.stretches.add(rows, self.rows)
        self.rows += len(rows)


class Envelope:
    """The lowest and highest value of each column in equal spans of rows, which grow as needed."""

    _MOST = 2000

    def __init__(self, size: int) -> None:
        self.span, self._rows = 1, 0
        self.low = np.full((self._MOST, size), np.nan)
        self.high = np.full((self._MOST, size), np.nan)

    def __len__(self) -> int:
        return -(-self._rows // self.span)

    def add(self, rows: Doubles) -> None:
        while self._rows + len(rows) > self._MOST * self.span:
            for kept, pick in ((self.low, np.fmin), (self.high, np.fmax)):
                kept[: self._MOST // 2] = pick(kept[::2], kept[1::2])
                kept[self._MOST // 2 :] = np.nan
            self.span *= 2
        spans, starts = np.unique(
            (self._rows + np.arange(len(rows))) // self.span, return_index=True
        )
        rows = np.where(np.isfinite(rows), rows, np.nan)
        for kept, pick in ((self.low, np.fmin), (self.high, np.fmax)):
            kept[spans] = pick(kept[spans], pick.reduceat(rows, starts))
        self._rows += len(rows)
