"""A log's observations against the range that is expected of them, in one unit or another."""

import math

import numpy as np

from td3_serve._replay.findings import Finding, Rank, counted_rows
from td3_serve._replay.statistics import ColumnStatistics, RowCounts
from td3_serve._shared.observation import Doubles

# What a log may have, in the unit that a policy may expect.
_UNITS = [
    (180 / math.pi, "degrees", "radians"),
    (1000, "millimetres or milliseconds", "metres or seconds"),
    (100, "centimetres or per cent", "metres or a fraction"),
    (9.80665, "m/s^2", "g"),
    (30 / math.pi, "rpm", "rad/s"),
    (2 * math.pi, "radians", "turns"),
]
_FACTORS = [(f, f"{a} for {b}") for f, a, b in _UNITS] + [
    (1 / f, f"{b} for {a}") for f, a, b in _UNITS
]
_LEAST_ROWS_FOR_A_SHARE = 50
# Fills: an element's largest magnitude, over that of its range.
SMALL, ACTIVE = 1 / 30, 0.3


class Range:
    """What is expected of each element, and how often a log leaves it."""

    def __init__(self, low: Doubles, high: Doubles, is_sample: bool) -> None:
        """One log is a small sample of what is normal, but it shows how large each element is."""
        self.whose = "the known-good log" if is_sample else "the contract"
        self.low, self.high, self.is_sample = low, high, is_sample
        margin, self._least_fill = (0.5, 0.3) if is_sample else (0.1, 0.02)
        # For each factor, the rows that it would not bring inside.
        self._misfits = np.zeros((len(_FACTORS), len(low)), int)
        width = np.where(np.isfinite(high - low), high - low, 0)
        self._reach = np.where(np.isfinite(low) & np.isfinite(high), np.maximum(-low, high), np.nan)
        slack = margin * width + 1e-6 * np.nan_to_num(self._reach)
        self._floor, self._ceiling = low - slack, high + slack
        self._beyond, self._outside = RowCounts(len(low)), RowCounts(len(low))

    def add(self, rows: Doubles, first_row: int) -> None:
        rows = np.where(np.isfinite(rows), rows, np.nan)
        self._beyond.add((rows < self._floor) | (rows > self._ceiling), first_row)
        self._outside.add((rows < self.low) | (rows > self.high), first_row)
        for misfits, (factor, _) in zip(self._misfits, _FACTORS, strict=True):
            misfits += ((rows < self._floor * factor) | (rows > self._ceiling * factor)).sum(0)

    def _units(self, i: int, seen: ColumnStatistics, fill: float) -> str:
        """The factors that would bring the element inside, if any."""
        fitting = [
            (factor, text)
            for (factor, text), misfits in zip(_FACTORS, self._misfits[:, i], strict=True)
            if (factor > 1) == (fill > 1)
            and fill / factor >= self._least_fill
            and misfits <= 0.01 * seen.rows
        ]
        fitting.sort(key=lambda each: ("degrees" not in each[1], abs(math.log(fill / each[0]))))
        return ", or ".join(f"{factor:.3g} ({text})" for factor, text in fitting[:2])

    def fills(self, seen: ColumnStatistics) -> Doubles:
        with np.errstate(all="ignore"):
            fills = np.maximum(-seen.low, seen.high) / self._reach
        return np.where(np.isfinite(fills), fills, np.nan)

    def _spans(self, i: int, seen: ColumnStatistics) -> str:
        return (
            f"spans {seen.low[i]:.4g} to {seen.high[i]:.4g}, against {self.low[i]:.4g} to "
            f"{self.high[i]:.4g} in {self.whose}"
        )

    def unit(self, i: int, name: str, seen: ColumnStatistics, fill: float) -> Finding | None:
        too_large = (
            self._beyond.count[i] > 0 and self._outside.count[i] >= 0.2 * seen.rows and fill > 1
        )
        too_small = 0 < fill < SMALL and seen.low[i] < seen.high[i]
        if not ((too_large or too_small) and (units := self._units(i, seen, fill))):
            return None
        return Finding(
            name,
            "unit",
            f"{self._spans(i, seen)}. It may be off by a factor of {units}",
            rank=Rank.unit_against_reference if self.is_sample else Rank.unit_against_contract,
            onset=int(self._beyond.first[i]) + 1 if too_large else None,
        )

    def outside(self, i: int, name: str, seen: ColumnStatistics) -> Finding | None:
        is_often = self._outside.count[i] >= 0.2 * seen.rows and not self.is_sample
        if not (self._beyond.count[i] or (is_often and seen.rows >= _LEAST_ROWS_FOR_A_SHARE)):
            return None
        first = (self._beyond if self._beyond.count[i] else self._outside).first[i]
        detail = f"{self._spans(i, seen)}: outside on {counted_rows(self._outside.count[i])}"
        return Finding(name, "outside", detail, int(first) + 1)
