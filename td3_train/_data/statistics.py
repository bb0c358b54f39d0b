"""Running statistics of the raw observations, and the normaliser that follows from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._observation import Doubles, Floats
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import HOST, Flags, Rows, device_of
from td3_train._config.schema import Config

_EPSILON = 1e-8
# A divisor that leaves nothing of any reading.
_IGNORED = 1e30
# An element becomes rare between these shares of the steps at rest.
_RARE_FROM, _RARE_AT = 0.9, 0.95
_MOST_WAITING = 64
_ARRAYS = ("count", "mean", "squares", "low", "high", "rests", "resting", "waiting", "waits")


def _rounding(values: Floats) -> Floats:
    """A change that is no more than rounding: of a float32, or of a difference that should be 0."""
    return np.float32(3e-7) * np.abs(values) + np.float32(1e-12)


class RunningStatistics:
    """In float64, on the host. Of a batch on a GPU, only its summary comes here."""

    def __init__(self, size: int, config: Config) -> None:
        self._config = config
        self._counts_rests = config.normalize_observations and config.observation_min_std > 0
        self._limit = np.full(size, config.observation_clip, np.float32)
        self.count = np.zeros(1)
        self.mean = np.zeros(size)
        self.squares = np.zeros(size)  # summed squared distances from the mean
        self.low = np.full(size, np.inf, np.float32)
        self.high = np.full(size, -np.inf, np.float32)
        # The values at which an element may rest, zero and its first; and how often it had each.
        self.rests = np.zeros((2, size), np.float32)
        self.resting, self._slack = np.zeros((2, size)), _rounding(self.rests)
        # Without a normaliser nothing reads the statistics, so one env's steps are added in bulk.
        self.waiting, self.waits = (
            np.zeros((2, _MOST_WAITING, size), np.float32),
            np.zeros(1, np.intp),
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The live arrays, by their names in a checkpoint."""
        return {f"statistics.{name}": getattr(self, name) for name in _ARRAYS}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays[name]
        self._slack = _rounding(self.rests)

    def add(self, rows: Rows, next_rows: Rows) -> None:
        """The next observations count only towards the range."""
        may_wait = len(rows) == 1 and not self._config.normalize_observations and self.count.item()
        if not may_wait or device_of(rows) is not HOST:
            return self._add(rows, next_rows)
        waits = self.waits.item()
        self.waiting[0, waits], self.waiting[1, waits], self.waits[0] = rows, next_rows, waits + 1
        if waits + 1 == _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        """Call it before reading them. It changes the rounding, so only on a copy."""
        if waits := self.waits.item():
            self._add(*self.waiting[:, :waits])
            self.waits[0] = 0

    def _add(self, rows: Rows, next_rows: Rows) -> None:
        if self._counts_rests and not self.count[0]:
            self.rests[1] = HOST.put(rows[0])
            self._slack = _rounding(self.rests)
        mean, squares, low, high, resting = self._summary(rows, next_rows)
        before, added = self.count.item(), len(rows)
        self.count[0] = before + added
        distance = mean - self.mean
        self.mean += (shift := distance * (added / (before + added)))
        self.squares += (
            distance * shift * before if added == 1 else distance * shift * before + squares
        )
        np.minimum(self.low, low, out=self.low)
        np.maximum(self.high, high, out=self.high)
        if self._counts_rests:
            self.resting += resting

    def _summary(self, rows: Rows, next_rows: Rows) -> Any:
        device = device_of(rows)
        if device is HOST and len(rows) == 1:  # the same, without the cost of reductions
            row, after = rows[0], next_rows[0]
            resting = self._counts_rests and abs(self.rests - row) <= self._slack
            return row, 0, np.minimum(row, after), np.maximum(row, after), resting
        xp, wide = device.xp, device.cast(rows, "float64")
        mean, both = wide.mean(0), xp.concatenate([rows, next_rows])
        parts = [mean, ((wide - mean) ** 2).sum(0), xp.amin(both, 0), xp.amax(both, 0)]
        if self._counts_rests:
            parts += [
                (abs(rows - rest) <= slack).sum(0)
                for rest, slack in device.put(np.stack([self.rests, self._slack], 1))
            ]
        summary = HOST.put(xp.stack([device.cast(part, "float64") for part in parts]))
        return *summary[:4], summary[4:]

    @property
    def deviation(self) -> Doubles:
        count = self.count.item()
        variance = self.squares / count if count > 1 else np.ones_like(self.mean)
        return np.sqrt(variance + _EPSILON)

    @property
    def is_constant(self) -> Flags:
        if self.count[0] < 2:
            return np.zeros(len(self.mean), bool)
        return self.high <= self.low + _rounding(self.low)

    @property
    def rarity(self) -> Doubles:
        """From 0 to 1, for an element that nearly always has one value."""
        share = np.maximum(*self.resting) / max(self.count[0], 1)
        return HOST.clip((share - _RARE_FROM) / (_RARE_AT - _RARE_FROM), 0, 1)  # type: ignore[no-any-return]

    def normalizer(self) -> Normalizer | None:
        """In float32, so that training and the exported graph use the same.

        Divided by its deviation, a rare event would be huge, and a constant's noise on a robot too.
        """
        if not self._config.normalize_observations:
            return None
        divisor = self.deviation
        if self._counts_rests and np.count_nonzero(self.resting > _RARE_FROM * self.count.item()):
            amplitude = np.maximum(self.high - self.mean, self.mean - self.low)
            floor = self.rarity * np.maximum(amplitude, self._config.observation_min_std)
            divisor = np.where(self.is_constant, _IGNORED, np.maximum(divisor, floor))
        return Normalizer(self.mean.astype(np.float32), divisor.astype(np.float32), self._limit)
