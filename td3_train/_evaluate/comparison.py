"""Which of two controllers is better, from their returns on the same episodes."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import mpmath

from td3_train._evaluate.episodes import Evaluation

# Equal differences have no spread to go by. By the sign test, so many of them are no chance.
_FEWEST_EQUAL = 6


@dataclass(frozen=True)
class Difference:
    """The evaluated controller's return, less that of the one it ran against."""

    mean: float
    # Of 95%. None where the episodes give no spread.
    interval: tuple[float, float] | None
    # None unless the interval excludes zero, and nothing puts the comparison in doubt.
    better: Literal["source", "against"] | None
    same_episodes: bool
    verdict: str


@dataclass(frozen=True, kw_only=True)
class Comparison(Evaluation):
    against: Evaluation
    difference: Difference


@cache
def _student_t(degrees: int) -> float:
    """The t that |T| stays below with a probability of 95%."""

    def excess(t: float) -> float:
        share = mpmath.betainc(0.5, degrees / 2, 0, t**2 / (degrees + t**2), regularized=True)
        return float(share) - 0.95

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", verify=False))


def _interval(differences: Sequence[float]) -> tuple[float, float] | None:
    count, mean = len(differences), statistics.fmean(differences)
    if count < _FEWEST_EQUAL and len(set(differences)) == 1:
        return None
    half = _student_t(count - 1) * statistics.stdev(differences) / math.sqrt(count)
    return mean - half, mean + half


def compare(
    names: Sequence[str],
    returns: Sequence[Sequence[float]],
    starts: Sequence[Sequence[bytes]],
    doubt: str | None = None,
) -> Difference:
    """Each sequence has the source's, then the other's. A `doubt` forbids naming a winner."""
    differences = [ours - theirs for ours, theirs in zip(*returns, strict=True)]
    count, distinct = len(differences), len(set(zip(*starts, *returns, strict=True)))
    interval = _interval(differences) if distinct > 1 else None
    if unlike := sum(ours != theirs for ours, theirs in zip(*starts, strict=True)):
        doubt = (
            f"{unlike} of {count} episodes began with other observations for the two, so the env "
            "ignores its seed or keeps state between episodes, and the difference may be the env's"
        )
    better: Literal["source", "against"] | None = None
    if doubt:
        verdict = f"Neither can be called better: {doubt}"
    elif not any(differences):
        verdict = "Both have the same return in every episode"
    elif count == 1:
        verdict = "One episode cannot tell which is better. Give more --episodes"
    elif distinct == 1:
        verdict = (
            f"All {count} episodes were alike, whatever their seed, so they count as one, which "
            "cannot tell which is better elsewhere"
        )
    elif interval is None or interval[0] <= 0 <= interval[1]:
        verdict = f"These {count} episodes cannot tell which is better. More --episodes may"
    else:
        better = "source" if interval[0] > 0 else "against"
        wins = sum(each * interval[0] > 0 for each in differences)
        verdict = (
            f"{names[better == 'against']} is better. It has the higher return in {wins} of "
            f"{count} episodes"
        )
    return Difference(statistics.fmean(differences), interval, better, not unlike, verdict)
