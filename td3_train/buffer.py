"""The replay buffer, and the window that sums n-step returns on their way into it."""

from pathlib import Path

import numpy as np
import psutil

from td3_serve.errors import UsageError
from td3_serve.observation import Floats


def available_memory() -> int:
    """In bytes, within a container's limit where there is one."""
    available = int(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            available = min(available, int(Path("/sys/fs/cgroup", name).read_text()))
        except (OSError, ValueError):
            continue
    return available


class ReplayBuffer:
    """A ring of rows: raw features, action in [-1, 1], return, next raw features, discount."""

    def __init__(self, capacity: int, features: int, actions: int) -> None:
        self._cuts = np.cumsum([features, actions, 1, features]).tolist()
        width = self._cuts[-1] + 1
        needed, available = capacity * width * 4, available_memory()
        if needed > available:
            raise UsageError(
                f"a buffer of {capacity:,} transitions takes {needed / 1e9:,.1f} GB, and "
                f"{available / 1e9:,.1f} GB of memory is free. Lower buffer_size"
            )
        self.rows = np.zeros((capacity, width), np.float32)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, row: Floats) -> None:
        self.rows[self.added % len(self.rows)] = row
        self.added += 1

    def columns(self, rows: Floats) -> list[Floats]:
        features, actions, returns, next_features, discounts = np.split(rows, self._cuts, axis=1)
        return [features, actions, returns[:, 0], next_features, discounts[:, 0]]

    def sample(self, count: int, random: np.random.Generator) -> list[Floats]:
        return self.columns(self.rows.take(random.integers(len(self), size=count), axis=0))


class Window:
    """One env's last steps, until each has n rewards or its episode ends.

    Rows are whole before they enter the buffer, so none can reach across an episode's end, another
    env's steps or the ring's write position.
    """

    def __init__(self, length: int, gamma: float, features: int) -> None:
        self._length = length
        self._gamma = gamma
        self._reward = -features - 2  # its column
        # Rows as in the buffer, but each of one step, and with 0 or 1 for the discount.
        self.steps: list[Floats] = []

    def push(
        self,
        features: Floats,
        action: Floats,
        reward: float,
        next_features: Floats,
        terminated: bool,
    ) -> list[Floats]:
        """The row that this step completes, if any."""
        parts = (features, action, [reward], next_features, [0.0 if terminated else 1.0])
        self.steps.append(np.concatenate(parts, dtype=np.float32))
        return [self._take_oldest()] if len(self.steps) == self._length else []

    def flush(self) -> list[Floats]:
        """At an episode's end: a row for each step left, over as many steps as followed it."""
        return [self._take_oldest() for _ in range(len(self.steps))]

    def _take_oldest(self) -> Floats:
        column, count = self._reward, len(self.steps)
        total = sum(self._gamma**k * float(step[column]) for k, step in enumerate(self.steps))
        newest, row = self.steps[-1], self.steps.pop(0)
        row[column + 1 :] = newest[column + 1 :]
        row[column] = total
        row[-1] *= self._gamma**count
        return row
