"""Settings in order of their interquartile mean over seeds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from td3_serve._shared.observation import Doubles
from td3_train._sweeps.record import Candidate, Outcome

_RESAMPLES, _MOST_DRAWS = 10_000, 10_000_000


def interquartile_mean(values: ArrayLike) -> Doubles:
    """Along the last axis, without the lowest and the highest quarter, each rounded down."""
    ordered = np.sort(np.asarray(values, np.float64))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def bootstrap_interval(values: list[float]) -> tuple[float, float]:
    """The middle 95% of the interquartile means of resamples."""
    shape = min(_RESAMPLES, _MOST_DRAWS // len(values)), len(values)
    resamples = np.random.default_rng(0).choice(values, shape)
    low, high = np.percentile(interquartile_mean(resamples), [2.5, 97.5])
    return float(low), float(high)


@dataclass(frozen=True)
class Score:
    """A candidate at one of its milestones."""

    candidate: Candidate
    steps: int
    # One for each trial.
    outcomes: list[Outcome]

    @property
    def by_trial(self) -> list[float | None]:
        return [outcome.returns.get(self.steps) for outcome in self.outcomes]

    @property
    def returns(self) -> list[float]:
        return [each for each in self.by_trial if each is not None]

    @property
    def failures(self) -> int:
        return self.by_trial.count(None)

    @property
    def was_stopped(self) -> bool:
        return self.steps < self.candidate.milestones[-1] and bool(self.returns)

    @property
    def mean(self) -> float | None:
        return float(interquartile_mean(self.returns)) if self.returns else None

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        return bootstrap_interval(self.returns) if len(self.returns) > 1 else (None, None)


def in_order(scores: list[Score]) -> list[Score]:
    """Failures count first: the seeds that a setting did not diverge on would flatter it."""
    return sorted(scores, key=lambda score: (score.failures, -(score.mean or 0)))
