"""What may be wrong with a log's observations and actions. docs/replay.md states each rule."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from td3_serve import _core
from td3_serve.replay.log import Doubles
from td3_serve.replay.statistics import Statistics, Tally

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
_LEAST_CONSTANT_ROWS, _LEAST_FROZEN_ROWS = 20, 50


@dataclass(frozen=True)
class Finding:
    element: str
    # non_finite, stuck, outside, unit, no_action or differs.
    kind: str
    detail: str
    # Where it begins, counted from 1; None if it concerns the whole log.
    row: int | None = None


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * bool(count != 1)}"


class Range:
    """What is expected of each element, and how often a log leaves it."""

    def __init__(
        self, whose: str, low: Doubles, high: Doubles, margin: float, least_fill: float
    ) -> None:
        self.whose, self.low, self.high, self._least_fill = whose, low, high, least_fill
        width = np.where(np.isfinite(high - low), high - low, 0)
        self._reach = np.where(np.isfinite(low) & np.isfinite(high), np.maximum(-low, high), np.nan)
        slack = margin * width + 1e-6 * np.nan_to_num(self._reach)
        self._floor, self._ceiling = low - slack, high + slack
        self._beyond, self._outside = Tally(len(low)), Tally(len(low))

    def add(self, rows: Doubles, first_row: int) -> None:
        rows = np.where(np.isfinite(rows), rows, np.nan)
        self._beyond.add((rows < self._floor) | (rows > self._ceiling), first_row)
        self._outside.add((rows < self.low) | (rows > self.high), first_row)

    def _units(self, i: int, seen: Statistics, fill: float) -> str:
        """The factors that would bring the element inside, if any."""
        fitting = [
            (factor, text)
            for factor, text in _FACTORS
            if (factor > 1) == (fill > 1)
            and fill / factor >= self._least_fill
            and self._floor[i] <= seen.low[i] / factor
            and seen.high[i] / factor <= self._ceiling[i]
        ]
        fitting.sort(key=lambda each: ("degrees" not in each[1], abs(math.log(fill / each[0]))))
        return ", or ".join(f"{factor:.3g} ({text})" for factor, text in fitting[:2])

    def finding(self, i: int, name: str, seen: Statistics) -> Finding | None:
        with np.errstate(all="ignore"):
            fills = np.maximum(-seen.low, seen.high) / self._reach
        fills[~np.isfinite(fills)] = np.nan
        spans = (
            f"spans {seen.low[i]:.4g} to {seen.high[i]:.4g}, against {self.low[i]:.4g} to "
            f"{self.high[i]:.4g} in {self.whose}"
        )
        share = self._outside.count[i] / seen.rows
        too_large = self._beyond.count[i] > 0 and share >= 0.2 and fills[i] > 1
        # A robot at rest has many small elements. One small among lively ones is suspect.
        too_small = 0 < fills[i] < 1 / 30 and np.nanmedian(fills) >= 0.3
        if (too_large or too_small) and (units := self._units(i, seen, fills[i])):
            return Finding(name, "unit", f"{spans}. It may be off by a factor of {units}")
        if self._beyond.count[i] or (share >= 0.2 and seen.rows >= _LEAST_FROZEN_ROWS):
            first = self._beyond if self._beyond.count[i] else self._outside
            return Finding(
                name,
                "outside",
                f"{spans}: outside on {_rows(self._outside.count[i])}",
                int(first.first[i]) + 1,
            )
        return None


class ObservationChecks:
    def __init__(self, contract: _core.Contract, known_good: Statistics | None) -> None:
        self.seen, self._known_good = Statistics(contract.observation_size), known_good
        low, high = contract.observation_low.astype(float), contract.observation_high.astype(float)
        self.ranges = (
            [Range("the contract", low, high, 0.1, 0.02)] if np.isfinite([low, high]).any() else []
        )
        if known_good:
            # One log is a small sample of what is normal, so it gets the wider margin.
            empty = known_good.low > known_good.high
            low, high = (
                np.where(empty, -np.inf, known_good.low),
                np.where(empty, np.inf, known_good.high),
            )
            self.ranges.insert(0, Range("the known-good log", low, high, 0.5, 0.3))

    def add(self, rows: Doubles) -> None:
        for expected in self.ranges:
            expected.add(rows, self.seen.rows)
        self.seen.add(rows)

    def _stuck(self, i: int, name: str) -> Finding | None:
        seen, stretches = self.seen, self.seen.stretches
        length, value, width = stretches.length[i], stretches.value[i], seen.high[i] - seen.low[i]
        if any(expected.low[i] == expected.high[i] for expected in self.ranges):
            return None
        if width == 0 and seen.rows - seen.non_finite.count[i] >= _LEAST_CONSTANT_ROWS:
            return Finding(name, "stuck", f"is {seen.low[i]:.6g} on every row")
        usual = self._known_good.stretches.length[i] if self._known_good else 0
        is_lively = 2 * stretches.changes[i] > seen.rows - length
        # Not a value that it settled on, and not a limit that it ran into and left again.
        is_sudden = not abs(stretches.entry[i]) < 1e-4 * width
        is_limit = (
            value in (seen.low[i], seen.high[i])
            and value != 0
            and stretches.start[i] + length < seen.rows
        )
        if (
            length >= max(_LEAST_FROZEN_ROWS, 4 * usual)
            and is_lively
            and is_sudden
            and not is_limit
        ):
            return Finding(
                name,
                "stuck",
                f"stays at {value:.6g} for {_rows(length)}",
                int(stretches.start[i]) + 1,
            )
        return None

    def findings(self, names: Sequence[str]) -> Iterator[Finding]:
        for i, name in enumerate(names):
            if count := self.seen.non_finite.count[i]:
                yield Finding(
                    name,
                    "non_finite",
                    f"is missing, NaN or infinite on {_rows(count)}",
                    int(self.seen.non_finite.first[i]) + 1,
                )
            if stuck := self._stuck(i, name):
                yield stuck
            found = [
                each for expected in self.ranges if (each := expected.finding(i, name, self.seen))
            ]
            found = [
                each for each in found if not (stuck and stuck.row is None and each.kind == "unit")
            ] or found
            yield from sorted(found, key=lambda each: each.kind != "unit")[:1]


class ActionComparison:
    """The logged actions against the replayed ones."""

    def __init__(
        self, contract: _core.Contract, numbers: Sequence[int], tolerance: float | None
    ) -> None:
        self._numbers, self._tolerance = list(numbers), tolerance
        self._half_range = ((contract.action_high.astype(float) - contract.action_low) / 2)[
            self._numbers
        ]
        size = len(numbers)
        self.largest, self._largest_late, self._reach = (
            np.zeros(size),
            np.zeros(size),
            np.zeros(size),
        )
        self._worst_row, self._rows = np.zeros(size, int), 0
        self._last = np.full((1, size), np.nan)

    def add(self, logged: Doubles, actions: Doubles) -> None:
        ours = actions[:, self._numbers]
        # Where we have no action, another finding says so. Where only the log has none, it differs.
        difference = np.where(
            np.isnan(ours), 0, np.nan_to_num(np.abs(logged - ours), nan=np.inf, posinf=np.inf)
        )
        self._worst_row = np.where(
            difference.max(0) > self.largest, self._rows + difference.argmax(0), self._worst_row
        )
        self.largest = np.maximum(self.largest, difference.max(0))
        late = np.abs(logged - np.vstack([self._last, ours[:-1]]))
        self._largest_late = np.fmax(self._largest_late, np.fmax.reduce(late))
        self._reach = np.fmax(self._reach, np.fmax.reduce(np.abs(ours)))
        self._last, self._rows = ours[-1:], self._rows + len(ours)

    def findings(self, names: Sequence[str]) -> Iterator[Finding]:
        scale = np.where(np.isfinite(self._half_range), self._half_range, self._reach)
        allowed = 0.01 * scale if self._tolerance is None else np.full(len(scale), self._tolerance)
        for i in np.flatnonzero(self.largest > allowed):
            detail = (
                f"the logged action differs by up to {self.largest[i]:.3g}"
                if np.isfinite(self.largest[i])
                else "the logged action is missing, NaN or infinite"
            )
            if (
                self._largest_late[i] <= allowed[i]
                and self._rows > 2
                and np.isfinite(self.largest[i])
            ):
                detail += ", but equals that of the row before: it is one step late"
            yield Finding(names[self._numbers[i]], "differs", detail, int(self._worst_row[i]) + 1)
