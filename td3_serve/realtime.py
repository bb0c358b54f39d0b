"""What a control thread usually asks of Linux. Nothing else in td3 calls these."""

from collections.abc import Iterable
from typing import NamedTuple

from td3_serve import _core
from td3_serve._shared.errors import RealTimeError, UsageError, reraised_as

__all__ = ["FixedRate", "Jitter", "RealTimeError", "lock_memory", "set_affinity", "set_priority"]


def lock_memory() -> None:
    """Keep all of the process's memory, now and later, from being paged out."""
    with reraised_as(RealTimeError):
        _core.lock_memory()


def set_priority(priority: int) -> None:
    """Give the calling thread a first-in first-out real-time priority, from 1 to 99."""
    with reraised_as(RealTimeError):
        _core.set_priority(priority)


def set_affinity(processors: Iterable[int]) -> None:
    """Keep the calling thread on these processors."""
    with reraised_as(RealTimeError):
        _core.set_affinity(list(processors))


class Jitter(NamedTuple):
    """How late a loop's cycles began, in seconds. Missed deadlines were left out."""

    cycles: int
    missed: int
    median: float
    p99: float
    max: float


class FixedRate(_core.FixedRate):
    """`wait()` sleeps until the next absolute deadline, and returns how many it left out.

    `wait(runner)` wakes a little early, calls `runner.prepare()`, and spins until the deadline.
    """

    def __init__(self, period: float) -> None:
        with reraised_as(UsageError):
            super().__init__(period)

    @property
    def jitter(self) -> Jitter:
        return Jitter(*self._jitter())
