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
    peak_reward: float = 0.0  # the largest size of a reward, as it was counted

    def add(self, returns: Iterable[float], rewards: Iterable[float]) -> None:
        for each, reward in zip(returns, rewards, strict=True):
            self.count += 1
            self.mean += (distance := each - self.mean) / self.count
            self.squares += distance * (each - self.mean)
            self.largest = max(self.largest, abs(each))
            self.peak_reward = max(self.peak_reward, abs(reward))

    def add_in_a_row(self, rewards: list[float], discounts: list[float]) -> None:
        """As one env's steps. A discount of 0 ends an episode."""
        returns, carried = [], 0.0
        for reward, discount in zip(rewards, discounts, strict=True):
            returns.append(carried + reward)
            carried = returns[-1] * discount
        self.add(returns, rewards)

    def divisor(self, largest_reward: float) -> float:
        """A reward that was cut as a possible glitch, and has turned out real, must fit too."""
        deviation = math.sqrt(self.squares / max(self.count, 1))
        largest = self.largest + max(largest_reward - self.peak_reward, 0)
        return max(deviation, largest / VALUE_LIMIT) or 1.0
