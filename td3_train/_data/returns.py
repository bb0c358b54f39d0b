"""`normalize_rewards`: scales rewards so that the discounted returns fit a critic's atoms."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from td3_train._config.schema import VALUE_LIMIT


@dataclass
class ReturnStatistics:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distances from the mean
    largest: float = 0.0

    def add(self, returns: Iterable[float]) -> None:
        for each in returns:
            self.count += 1
            self.mean += (distance := each - self.mean) / self.count
            self.squares += distance * (each - self.mean)
            self.largest = max(self.largest, abs(each))

    @property
    def divisor(self) -> float:
        deviation = math.sqrt(self.squares / max(self.count, 1))
        return max(deviation, self.largest / VALUE_LIMIT) or 1.0
