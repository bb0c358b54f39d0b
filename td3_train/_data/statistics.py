"""Running statistics of the raw observations, and the extremes of the rewards."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import HOST, Flags, Rows, device_of
from td3_train._config.schema import Config

# Under the variance, with observation_min_std = 0.
_EPSILON = 1e-8
# A divisor that leaves nothing of any reading.
IGNORED = 1e30
# An element becomes rare between these shares of the steps at rest.
_RARE_FROM, _RARE_AT = 0.5, 0.6
_MOST_WAITING, _PEAKS = 64, 4
_ARRAYS = (
    *("count", "mean", "squares", "low", "high", "rewards", "peaks", "steps", "rests", "resting"),
    *("waiting", "waiting_steps", "waits"),
)


def _rounding(values: Floats) -> Floats:
    """A change that is no more than rounding: of a float32, or of a difference that should be 0."""
    return np.float32(3e-7) * np.abs(values) + np.float32(1e-14)


class RunningStatistics:
    """In float64, on the host. Of a batch on a GPU, only its summary comes here."""

    def __init__(self, size: int, config: Config) -> None:
        self._config = config
        self._is_running = config.normalize_observations is True
        self._is_plain = config.observation_min_std == 0
        self._counts_rests = config.normalize_observations is not False and not self._is_plain
        self.count = np.zeros(1)
        self.total = 0  # with the transitions that wait
        self.mean = np.zeros(size)
        self.squares = np.zeros(size)  # summed squared distances from the mean
        self.low = np.full(size, np.inf, np.float32)
        self.high = np.full(size, -np.inf, np.float32)
        self.rewards = np.array([np.inf, -np.inf])  # the lowest and the highest
        self.peaks = np.zeros(_PEAKS)  # their largest sizes, in rising order
        self._unremarkable = math.inf, -math.inf
        # The step of each of `extremes`, or 0 for logged data.
        self.steps = np.zeros((2, size + 1), np.int64)
        # The values at which an element may rest, zero and its first; and how often it had each.
        self.rests = np.zeros((2, size), np.float32)
        self.resting, self._slack = np.zeros((2, size)), _rounding(self.rests)
        # Only a running normaliser reads them on every step, so one env's steps are added in bulk.
        self.waiting = np.zeros((2, _MOST_WAITING, size), np.float32)
        self.waiting_steps, self.waits = np.zeros(_MOST_WAITING, np.int64), np.zeros(1, np.intp)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The live arrays, by their names in a checkpoint."""
        return {f"statistics.{name}": getattr(self, name) for name in _ARRAYS}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays[name]
        self.total = int(self.count[0] + self.waits[0])
        self._slack, self._unremarkable = _rounding(self.rests), (math.inf, -math.inf)

    def add(self, rows: Rows, next_rows: Rows, rewards: list[float], step: int) -> None:
        """The next observations count only towards the range. `step` is the first row's, or 0."""
        if min(rewards) < self._unremarkable[0] or max(rewards) > self._unremarkable[1]:
            self.note_rewards(rewards, step)
        self.total += len(rewards)
        if len(rewards) > 1 or self._is_running or self.total == 1 or device_of(rows) is not HOST:
            return self._add(rows, next_rows, range(step, step + len(rows)) if step else None)
        waits = self.waits.item()
        self.waiting[0, waits], self.waiting[1, waits] = rows, next_rows
        self.waiting_steps[waits], self.waits[0] = step, waits + 1
        if waits + 1 == _MOST_WAITING:
            self.flush()

    def note_rewards(self, rewards: list[float], step: int) -> None:
        for side, further in enumerate((min, max)):
            if further(self.rewards[side], extreme := further(rewards)) != self.rewards[side]:
                self.rewards[side] = extreme
                self.steps[side, -1] = step and step + rewards.index(extreme)
        self.peaks[:] = np.sort(np.append(self.peaks, np.abs(rewards)))[-_PEAKS:]
        self._unremarkable = tuple(self.rewards.clip(-self.peaks[0], self.peaks[0]).tolist())

    def flush(self) -> None:
        """Call it before reading them. It changes the rounding, so at fixed steps or on a copy."""
        if waits := self.waits.item():
            self._add(self.waiting[0, :waits], self.waiting[1, :waits], self.waiting_steps)
            self.waits[0] = 0

    def _add(self, rows: Rows, next_rows: Rows, steps: Any) -> None:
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
        if np.count_nonzero((low < self.low) | (high > self.high)):
            self._note_extremes(rows, next_rows, steps)
        if self._counts_rests:
            self.resting += resting

    def _note_extremes(self, rows: Rows, next_rows: Rows, steps: Any) -> None:
        """A next observation comes first: it is the step that brought the value."""
        xp = (device := device_of(rows)).xp
        both = xp.concatenate([next_rows, rows])
        parts = xp.amin(both, 0), xp.amax(both, 0), both.argmin(0), both.argmax(0)
        found = HOST.put(xp.stack([device.cast(part, "float64") for part in parts]))
        values, places = found[:2], found[2:].astype(np.intp) % len(rows)
        is_new = np.stack([values[0] < self.low, values[1] > self.high])
        self.steps[:, :-1][is_new] = 0 if steps is None else np.take(steps, places[is_new])
        np.minimum(self.low, values[0], out=self.low)
        np.maximum(self.high, values[1], out=self.high)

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
    def extremes(self) -> Doubles:
        """The lowest and the highest value of each element, and last of the reward."""
        return np.column_stack([[self.low, self.high], self.rewards])

    @property
    def deviation(self) -> Doubles:
        count = self.count.item()
        variance = self.squares / count if count > 1 else np.ones_like(self.mean)
        return np.sqrt(variance)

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

    def divisor(self, mean: Doubles, deviation: Doubles, low: Rows, high: Rows) -> Doubles:
        """What standardises each element, given its statistics.

        Divided by its deviation, a rare event would be huge, and a constant's noise on a robot too.
        """
        if self._is_plain:
            return np.sqrt(deviation**2 + _EPSILON)
        if np.count_nonzero(self.resting > _RARE_FROM * self.count.item()):
            amplitude, least = np.maximum(high - mean, mean - low), self._config.observation_min_std
            # An event this small is in other units than the usual ones.
            floor = (amplitude >= 0.1) * 1.0 if least is None else least
            deviation = np.maximum(deviation, self.rarity * np.maximum(amplitude, floor))
            deviation[high <= low + _rounding(low)] = IGNORED if self.count[0] > 1 else 1
        return deviation
