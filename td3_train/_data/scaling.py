"""Chooses how observations and rewards are scaled for the networks, so that units do not matter.

docs/plants.md gives the rules. The buffer holds raw values, so a choice can change at any time.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._observation import Doubles
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import Flags
from td3_train._config.schema import Config
from td3_train._data.outliers import fences, median
from td3_train._data.statistics import IGNORED, RunningStatistics

# Nothing is scaled on fewer transitions than the first. From the second on, they show the task.
_FEWEST, _TELLING = 50, 1000
# How much further from well scaled a value must be, where the evidence is thin or a change is dear.
_OBSERVATION_SLACK, _REWARD_SLACK = 10, 4
# In spreads. A goal's reward is often a thousand times a step's cost.
_OBSERVATION_FENCE, _REWARD_FENCE = 20, 1e4
# Rows of a sample in which an element must have moved, before it can be called small.
_MOVES = 30
_ARRAYS = (
    *("scaled", "is_poor", "mean", "divisor", "fences", "has_outlier", "usual", "rewards"),
    *("due_at", "is_decided"),
)


def poorly_scaled(
    mean: Doubles, deviation: Doubles, width: Doubles, moves: Flags, slack: float = 1
) -> Flags:
    """The limits are such that gymnasium's MuJoCo runners, on which TD3 was tuned, pass."""
    is_far = abs(mean) > slack * np.maximum(2, 1.5 * deviation)
    is_small = width < 0.2 / slack
    if moves.any() and np.median(deviation[moves]) < 0.2 / slack:
        is_small |= deviation < 0.2 / slack
    return is_far | (deviation > 12 * slack) | (moves & is_small)


def are_well_scaled(typical: float, peak: float, slack: float = 1) -> bool:
    """Of rewards. Sparse ones are small on average, whatever their size."""
    return typical <= 10 * slack and (typical >= 0.1 / slack or peak >= 0.9 / slack or not peak)


class Scaling:
    """The running statistics, and what the last review of them and of a sample has chosen."""

    def __init__(self, size: int, config: Config) -> None:
        self._config, self.statistics = config, RunningStatistics(size, config)
        self._limit = np.full(size, config.observation_clip, np.float32)
        # By element: whether it is standardised, whether it needs that, and with what it would be.
        self.scaled = np.full(size, config.normalize_observations is True)
        self.is_poor = np.zeros(size, bool)
        self.mean, self.divisor = np.zeros(size), np.ones(size)
        # By element, and last for the reward. `usual` is the range without the outliers.
        self.fences = np.outer([-np.inf, np.inf], np.ones(size + 1))
        self.has_outlier = np.zeros(size + 1, bool)
        self.usual = np.zeros((2, size + 1))
        # What rewards are divided by, and their typical size.
        self.rewards = np.array([1.0, 0.0])
        # The statistics' count at the next review; and whether the task as a whole is judged.
        self.due_at, self.is_decided = np.zeros(1, np.intp), np.zeros(1, bool)
        self._refresh()

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The live arrays, by their names in a checkpoint."""
        return self.statistics.arrays() | {f"scaling.{n}": getattr(self, n) for n in _ARRAYS}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """A checkpoint of format 1 has only the statistics."""
        self.statistics.restore(arrays)
        for name in _ARRAYS:
            getattr(self, name)[...] = arrays.get(f"scaling.{name}", getattr(self, name))
        if self._config.reward_scale is not None:
            self.rewards[0] = 1
        self._refresh()

    def _refresh(self) -> None:
        """What is read on every step, as plain numbers."""
        self.reward_divisor = float(self.rewards[0])
        sizes = abs(self.usual).max(0)
        # A value beyond these calls for a review, since no update may draw an unknown outlier.
        self.observation_alarm = min(10 * float(sizes[:-1].max()), 1e37)
        self.reward_alarm = min(10 * float(sizes[-1]), 1e37)

    @property
    def is_due(self) -> bool:
        return 0 < self.statistics.total >= self.due_at.item()

    @property
    def has_chosen(self) -> bool:
        return self.statistics.total >= _FEWEST

    def review_soon(self, within: int = 0) -> None:
        self.due_at[0] = min(self.due_at.item(), self.statistics.total + within)

    def review(self, observations: Doubles, rewards: Doubles, has_learnt: bool) -> None:
        """On a sample of the buffer. Until the networks have learnt, any choice can be undone."""
        statistics, repeats = self.statistics, self._config.n_step
        statistics.flush()
        self.due_at[0] = statistics.total + max(statistics.total // 16, 32)
        found = (
            fences(observations, median(observations), _OBSERVATION_FENCE, repeats),
            fences(rewards[:, None], np.zeros(1), _REWARD_FENCE, repeats),
        )
        *self.fences[:], varied = map(np.concatenate, zip(*found, strict=True))
        extremes, sample = statistics.extremes, np.column_stack([observations, rewards])
        is_beyond = (extremes < self.fences[0]) | (extremes > self.fences[1])
        self.has_outlier[:], self.usual[:] = is_beyond.any(0), extremes

        mean, deviation = statistics.mean.copy(), statistics.deviation
        for i in np.flatnonzero(self.has_outlier):  # an outlier has spoilt its running statistics
            column = sample[:, i]
            column = column[(column >= self.fences[0, i]) & (column <= self.fences[1, i])]
            ends = [column.min(), column.max()] if len(column) else 0
            self.usual[:, i] = np.where(is_beyond[:, i], ends, extremes[:, i])
            if i < len(mean):
                mean[i], deviation[i] = column.mean(), column.std()
            else:
                rewards = column
        self.mean[:] = mean
        divisor = statistics.divisor(mean, deviation, *self.usual[:, :-1])
        self.divisor[:] = np.where(divisor, divisor, IGNORED)
        if self.has_chosen:
            self._choose_elements(deviation, varied[:-1] >= _MOVES, has_learnt)
            self._choose_reward_divisor(rewards, has_learnt)
        self._refresh()

    def _choose_elements(self, deviation: Doubles, moves: Flags, has_learnt: bool) -> None:
        """One poor element shows that nobody has scaled the task, so at first it stands for all."""
        low, high = self.usual[:, :-1]
        is_telling = self.statistics.total >= _TELLING and not (self.is_decided[0] and has_learnt)
        moves &= ~self.statistics.is_constant
        slack = 1 if is_telling else _OBSERVATION_SLACK
        is_poor = poorly_scaled(self.mean, deviation, high - low, moves, slack)
        self.is_poor[:] = is_poor | (self.is_poor & has_learnt)
        if self._config.normalize_observations is None:
            is_late = self.is_decided[0] and has_learnt
            self.scaled[:] = (self.scaled & has_learnt) | (is_poor if is_late else is_poor.any())
        self.is_decided |= is_telling

    def _choose_reward_divisor(self, rewards: Doubles, has_learnt: bool) -> None:
        usual_peak = abs(self.usual[:, -1]).max()
        typical = max(np.sqrt(np.square(rewards).sum() / max(len(rewards), 1)), usual_peak / 100)
        self.rewards[1] = typical
        if self._config.reward_scale is not None:
            return
        divisor, slack = (self.rewards[0], _REWARD_SLACK) if has_learnt else (1, 1)
        is_good = are_well_scaled(typical / divisor, self.peak_reward / divisor, slack)
        # With the observations in some plant's units, rewards of a usual size are a coincidence.
        is_good &= has_learnt or not (self.is_poor & self.scaled).any()
        self.rewards[0] = divisor if is_good or not typical else typical

    @property
    def peak_reward(self) -> float:
        """The largest in size, as it is learnt.

        A glitch is clipped so that it does no harm. What comes again may be a goal or a crash.
        """
        peaks, usual = self.statistics.peaks, abs(self.usual[:, -1]).max()
        if not self.has_outlier[-1]:
            return float(usual)
        most = _REWARD_FENCE * (usual or 1)
        return float(min(10 * max(peaks[0], usual) or most, most))

    def normalizer(self) -> Normalizer | None:
        """Of the observations. In float32, so that training and the exported graph use the same."""
        statistics, has_outlier = self.statistics, self.has_outlier[:-1]
        is_running, mean, divisor = (
            self._config.normalize_observations is True,
            self.mean,
            self.divisor,
        )
        if is_running and not np.count_nonzero(has_outlier):
            mean = statistics.mean
            divisor = statistics.divisor(
                mean, statistics.deviation, statistics.low, statistics.high
            )
            return Normalizer(mean.astype(np.float32), divisor.astype(np.float32), self._limit)
        if not (self.scaled | has_outlier).any():
            return None
        held = np.where(has_outlier, 2 * abs(self.usual[:, :-1]).max(0).clip(1), np.inf)
        choices = (mean, 0), (divisor, 1), (self._limit, held)
        return Normalizer(*(np.where(self.scaled, a, b).astype(np.float32) for a, b in choices))
