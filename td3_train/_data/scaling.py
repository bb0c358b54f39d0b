"""Chooses how observations and rewards are scaled for the networks, so that units do not matter.

docs/plants.md gives the rules. The buffer holds raw values, so a choice can change at any time.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.observation import Doubles
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import Flags, Indices
from td3_train._config.schema import Config
from td3_train._data.outliers import fences, median
from td3_train._data.scales import are_well_scaled, poorly_scaled
from td3_train._data.statistics import IGNORED, RunningStatistics

# Nothing is scaled on fewer transitions than the first. From the second on, they show the task.
_FEWEST, _TELLING = 50, 1000
# How much further from well scaled a value must be, where the evidence is thin or a change is dear.
_OBSERVATION_SLACK, _REWARD_SLACK = 10, 4
# The gaps before an outlier. A goal's reward is often a thousand times a step's cost.
_OBSERVATION_GAP, _PENALTY_GAP, _BONUS_GAP = 20, 1e3, 1e4
# An outlier that is so many times too large is clipped, whatever the settings are.
_DIVERGES = 1e8
# Rows of a sample in which an element must have moved, before it can be called small.
_MOVES = 30
_SAMPLE_ROWS, _MOST_NUMBERS = 2048, 4_000_000
_ARRAYS = (
    *("scaled", "is_poor", "is_settled", "mean", "divisor", "fences", "has_outlier", "usual"),
    *("ordinary", "has_told", "rewards", "due_at", "adopted"),
)

# Gives up to so many rows of observations, each with its reward in a last column.
Draw = Callable[[int], Doubles]


class Scaling:
    """The running statistics, and what the last review of them and of a sample has chosen."""

    def __init__(self, size: int, config: Config) -> None:
        self._config, self.statistics = config, RunningStatistics(size, config)
        self._limit = np.full(size, config.observation_clip, np.float32)
        # By element: whether it is standardised, whether it needs that, and with what it would be.
        self.scaled = np.full(size, config.normalize_observations is True)
        self.is_poor = np.zeros(size, bool)
        # Whether it was moving when the task as a whole was judged.
        self.is_settled = np.zeros(size, bool)
        self.mean, self.divisor = np.zeros(size), np.ones(size)
        # By element, and last for the reward. `usual` is the range without the outliers.
        self.fences = np.outer([-np.inf, np.inf], np.ones(size + 1))
        self.has_outlier = np.zeros(size + 1, bool)
        self.usual = np.zeros((2, size + 1))
        # The same, once there was enough to tell. It stays so when its rows have left the buffer.
        self.ordinary, self.has_told = np.zeros((2, size + 1)), np.zeros(1, bool)
        # What rewards are divided by, and their typical size.
        self.rewards = np.array([1.0, 0.0])
        # The statistics' count at the next review.
        self.due_at = np.zeros(1, np.intp)
        # The normaliser of a starting policy. Elements that it lacks have a divisor of 0.
        self.adopted = np.zeros((3, size), np.float32)
        self._refresh()

    def adopt(self, normalizer: Normalizer) -> None:
        """For the first elements, which the actor sees. They keep it, whatever a review finds."""
        self.adopted[:, : len(normalizer.mean)] = normalizer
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
        self._is_adopted = kept = self.adopted[1] != 0
        self._has_adopted = bool(kept.any())
        self.scaled[kept] = (self.adopted[:, kept] != [[0], [1], [np.inf]]).any(0)
        scaled = kept & self.scaled
        self.mean[scaled], self.divisor[scaled] = self.adopted[:2, scaled]
        self.reward_divisor, self._due_at = float(self.rewards[0]), int(self.due_at[0])
        self._clipped, self.clips_rewards = self.is_clipped[:-1], bool(self.is_clipped[-1])
        sizes, self.largest_reward = abs(self.usual).max(0), self._largest_meant
        # A value beyond these calls for a review, since no update may draw an unknown outlier.
        self.observation_alarm = min(10 * float(sizes[:-1].max()), 1e37)
        self.reward_alarm = min(max(10 * float(sizes[-1]), self.peak_reward), 1e37)

    @property
    def is_due(self) -> bool:
        return 0 < self.statistics.total >= self._due_at

    @property
    def has_chosen(self) -> bool:
        return self.statistics.total >= _FEWEST

    def review_soon(self, within: int = 0) -> None:
        self.due_at[0] = self._due_at = min(self._due_at, self.statistics.total + within)

    def review(self, draw: Draw, has_learnt: bool) -> None:
        """Until the networks have learnt, any choice can be undone."""
        statistics = self.statistics
        statistics.flush()
        self.due_at[0] = statistics.total + max(statistics.total // 8, 32)
        extremes, is_late = statistics.extremes, has_learnt and bool(self.has_told[0])
        is_beyond, varied = self._find_outliers(sample := draw(_SAMPLE_ROWS))
        if len(sample) == _SAMPLE_ROWS and (is_beyond.any(0) & ~self.has_outlier).any():
            # The rest of the buffer may fill the gap.
            sample = draw(max(_MOST_NUMBERS // len(extremes[0]), _SAMPLE_ROWS))
            is_beyond, varied = self._find_outliers(sample)
        self.has_outlier[:], self.usual[:] = is_beyond.any(0), extremes

        mean, deviation, rewards = statistics.mean.copy(), statistics.deviation, sample[:, -1]
        for i in np.flatnonzero(self.has_outlier):  # an outlier has spoilt its running statistics
            column = sample[:, i]
            column = column[(column >= self.fences[0, i]) & (column <= self.fences[1, i])]
            known = np.append(column, self.ordinary[: 2 * self.has_told[0], i])
            ends = [known.min(), known.max()] if len(known) else 0
            self.usual[:, i] = np.where(is_beyond[:, i], ends, extremes[:, i])
            if i < len(mean):
                mean[i], deviation[i] = column.mean(), column.std()
            else:
                rewards = column
        self.mean[:] = mean
        divisor = statistics.divisor(mean, deviation, *self.usual[:, :-1])
        self.divisor[:] = np.where(divisor, divisor, IGNORED)
        if self.has_chosen:
            moving = np.where(varied[:-1] >= _MOVES, varied[:-1] / len(sample), 0)
            self._choose_elements(deviation, moving * ~statistics.is_constant, has_learnt, is_late)
            self._choose_reward_divisor(rewards, has_learnt)
        if statistics.total >= _TELLING:
            self.ordinary[:], self.has_told[0] = self.usual, True
        self._refresh()

    def _find_outliers(self, sample: Doubles) -> tuple[Flags, Indices]:
        """Whether each of the extremes is one, and in how many rows each element varies."""
        centre, repeats = np.append(median(sample[:, :-1]), 0), self._config.n_step
        known = np.where(self.has_told, self.ordinary, centre)
        parts = [
            fences(sample[:, columns], centre[columns], known[:, columns], gap, repeats)
            for columns, gap in ((slice(-1), _OBSERVATION_GAP), (slice(-1, None), _PENALTY_GAP))
        ]
        self.fences[:], varied = (np.hstack(each) for each in zip(*parts, strict=True))
        self.fences[1, -1] *= _BONUS_GAP / _PENALTY_GAP
        extremes = self.statistics.extremes
        return (extremes < self.fences[0]) | (extremes > self.fences[1]), varied

    def _choose_elements(
        self, deviation: Doubles, moving: Doubles, has_learnt: bool, is_late: bool
    ) -> None:
        """One poor element shows that nobody has scaled the task, so at first it stands for all."""
        low, high = self.usual[:, :-1]
        is_lenient = self.is_settled if is_late else self.statistics.total < _TELLING
        slack = np.where(is_lenient, _OBSERVATION_SLACK, 1.0)
        is_poor = poorly_scaled(self.mean, deviation, high - low, moving, slack)
        self.is_poor[:] = is_poor | (self.is_poor & has_learnt)
        if self._config.normalize_observations is None:
            self.scaled[:] = (self.scaled & has_learnt) | (is_poor if is_late else is_poor.any())
        if not is_late:
            self.is_settled[:] = moving > 0

    def _choose_reward_divisor(self, rewards: Doubles, has_learnt: bool) -> None:
        """A few spikes do not count, unless they are all that there is."""
        squares = np.sort(np.square(rewards))[: max(len(rewards) - 3 * self._config.n_step, 1)]
        usual_peak = abs(self.usual[:, -1]).max()
        fourth = self.statistics.peaks[0]
        recurring = fourth if self.recurs else min(fourth, usual_peak)
        typical = max(np.sqrt(squares.sum() / max(len(squares), 1)), recurring / 100)
        self.rewards[1] = typical = typical or usual_peak / 100
        if self._config.reward_scale is not None or self._config.normalize_rewards:
            return
        divisor, slack = (self.rewards[0], _REWARD_SLACK) if has_learnt else (1, 1)
        is_good = are_well_scaled(typical / divisor, self.peak_reward / divisor, slack)
        # With the observations in some plant's units, rewards of a usual size are a coincidence.
        is_good &= has_learnt or not (self.is_poor & self.scaled).any()
        self.rewards[0] = divisor if is_good or not typical else typical

    @property
    def is_clipped(self) -> Flags:
        """By element, and last for the reward: whether its outliers are kept from the networks."""
        config, usual = self._config, abs(self.usual).max(0)
        is_fixed = config.normalize_observations is False or config.observation_min_std == 0
        is_meant = config.reward_scale is not None or self.recurs
        are_kept = np.append([is_fixed] * len(self.mean), is_meant)
        is_gross = abs(self.statistics.extremes).max(0) > _DIVERGES * usual
        return self.has_outlier & (~are_kept | is_gross)  # type: ignore[no-any-return]

    @property
    def recurs(self) -> bool:
        """Whether the reward's outlier has come so often that it may be a goal or a crash."""
        # Beside an outlier, `usual` is only a sample's range, which ordinary rewards may exceed.
        usual = abs(self.usual[:, -1]).max()
        return bool(10 * usual < self.statistics.peaks[0] <= _DIVERGES * usual)

    @property
    def _largest_reward(self) -> float:
        """In size, of those that are not clipped."""
        peaks, usual = self.statistics.peaks, abs(self.usual[:, -1]).max()
        if self.is_clipped[-1]:
            return float(peaks[0] if self.recurs else usual)
        return float(peaks[-1] if self.has_outlier[-1] else usual)

    @property
    def _largest_meant(self) -> float:
        """Sparse rewards are too few to tell an outlier by, so here the gap alone does."""
        peaks = self.statistics.peaks
        below_a_gap = peaks[:-1][(peaks[:-1] > 0) & (peaks[1:] > _BONUS_GAP * peaks[:-1])]
        is_glitch = len(below_a_gap) and self.has_chosen and not self.has_outlier[-1]
        return float(below_a_gap[0]) if is_glitch else self._largest_reward

    @property
    def peak_reward(self) -> float:
        """The largest in size, as it is learnt. A glitch is clipped so that it does no harm."""
        largest = self._largest_reward
        return (10 * largest or _BONUS_GAP) if self.is_clipped[-1] else largest

    def normalizer(self) -> Normalizer | None:
        """Of the observations. In float32, so that training and the exported graph use the same."""
        chosen = self._chosen_normalizer()
        if not self._has_adopted:
            return chosen
        table = np.array(chosen or Normalizer.identity(len(self.mean)))
        # An element that the policy takes raw still has its outliers clipped.
        is_held = self._clipped & ~self.scaled
        table = np.where(self._is_adopted & ~is_held, self.adopted, table)
        return Normalizer(*table) if (self.scaled | is_held).any() else None

    def _chosen_normalizer(self) -> Normalizer | None:
        statistics, is_clipped = self.statistics, self._clipped
        if self._config.normalize_observations is True and not np.count_nonzero(is_clipped):
            mean, ends = statistics.mean, (statistics.low, statistics.high)
            divisor = statistics.divisor(mean, statistics.deviation, *ends)
            return Normalizer(mean.astype(np.float32), divisor.astype(np.float32), self._limit)
        if not (self.scaled | is_clipped).any():
            return None
        held = np.where(is_clipped, 2 * abs(self.usual[:, :-1]).max(0).clip(1), np.inf)
        choices = (self.mean, 0), (self.divisor, 1), (self._limit, held)
        return Normalizer(*(np.where(self.scaled, a, b).astype(np.float32) for a, b in choices))
