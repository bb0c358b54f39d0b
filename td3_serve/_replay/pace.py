"""How far apart in time a log's rows are, against the policy's period."""

import math

import numpy as np

from td3_serve._replay.findings import Finding, Rank
from td3_serve._shared.observation import Doubles

_LEAST_INTERVALS, _MOST_INTERVALS = 20, 10_000
# Seconds. Steps that follow each other sooner are taken for those of an unpaced simulation.
_SHORTEST_PACED_STEP = 0.4e-3
_SIMULATION = "A simulation that is not paced may ignore this"


class Intervals:
    """The usual time from one row to the next, from a log's beginning."""

    def __init__(self) -> None:
        self._kept = np.empty(0)

    def add(self, intervals: Doubles) -> None:
        self._kept = np.r_[self._kept, intervals[np.isfinite(intervals)]][:_MOST_INTERVALS]

    @property
    def median(self) -> float | None:
        """Missed deadlines do not move it. None if there are too few, or the clock stands."""
        median = float(np.median(self._kept)) if len(self._kept) >= _LEAST_INTERVALS else 0
        return median if median > 0 else None

    @property
    def mean(self) -> float | None:
        """Rounded times do not move it. It leaves out pauses and new episodes."""
        if (median := self.median) is None:
            return None
        return float(self._kept[(self._kept >= 0) & (self._kept <= 3 * median)].mean())


def is_about(interval: float, other: float | None) -> bool:
    return other is not None and math.isclose(interval, other, rel_tol=0.1)


def in_seconds(intervals: Intervals, unit: float | None, period: float) -> float | None:
    """Without a unit, it takes the one that brings the interval nearest to the period."""
    median, mean = intervals.median, intervals.mean
    if median is None or mean is None or (unit is None and median == 1):  # 1 is a counter's
        return None
    unit = unit or min((1, 1e-3, 1e-6, 1e-9), key=lambda each: abs(math.log(mean * each / period)))
    return unit * (median if is_about(median * unit, period) else mean)


def of_recording(interval: float, period: float, steps_per_period: int) -> Finding | None:
    step = interval / steps_per_period
    if is_about(interval, period) or step < _SHORTEST_PACED_STEP:
        return None
    detail = (
        f"by the clock, the policy ran every {interval:.3g} s, but its period is {period:g} s. "
        f"The loop stepped every {step:.3g} s, and the runner expected "
        f"{period / steps_per_period:g} s: on a robot, set control_period to the loop's period, "
        f"or fix its pace. {_SIMULATION}"
    )
    return Finding("runner", "period", detail, rank=Rank.setup)


def of_table(
    column: str, interval: float, period: float, has_memory: bool, agrees: bool | None
) -> Finding | None:
    """`agrees` says whether the logged actions are the replayed ones. None if there are none."""
    # Without memory, each row stands alone: only actions that are held between steps mislead.
    matters = has_memory or (interval < period and agrees is not None)
    is_unpaced = interval < _SHORTEST_PACED_STEP and agrees is not False
    if is_about(interval, period) or not matters or is_unpaced:
        return None
    detail = f"the rows are {interval:.3g} s apart, but the policy's period is {period:g} s. "
    if agrees:
        detail += f"The actions agree, so the controller ran it at that pace. {_SIMULATION}"
    else:
        ratio = round(period / interval)
        share = f" (one in {ratio})" * (ratio > 1 and is_about(ratio * interval, period))
        detail += (
            "Replay runs the policy on every row, so its actions are not the controller's. Log "
            f"exactly the steps in which the policy ran{share}, or replay a recording. If this is "
            "the wall clock of a simulation, leave the column out"
        )
    return Finding(column, "period", detail, rank=Rank.setup)
