"""What a bag's controller sent, and at which pace."""

import math
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from td3_serve._ros.fields import Field
from td3_serve._ros.readers import Reader, stamp_of
from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles

if TYPE_CHECKING:
    from td3_serve._ros.bags.bag import Bag

# Seconds from the first change, and the most commands, that show the pace.
_SURVEYED, _MOST_SURVEYED = 10.0, 20_000


def _usual_interval(times: Doubles) -> float | None:
    """The one in which most of the time passes."""
    intervals = np.sort(np.diff(times))
    intervals = intervals[: max(len(intervals) - 1, 1)]  # without one pause, however long
    if not intervals.sum():
        return None
    median = intervals[np.searchsorted(intervals.cumsum(), intervals.sum() / 2)]
    return float(intervals[abs(intervals / median - 1) < 0.5].mean())  # without the jitter


class Commands:
    """One command may be in several messages, each with some of the joints."""

    def __init__(self, bag: "Bag", readers: Mapping[Field, Reader], size: int) -> None:
        self._bag, self._readers = bag, readers
        self.topics = {source.topic for source in readers}
        self.stamp: float | None = None  # of the last message that was read
        self._values, self._has_come = np.zeros(size), np.zeros(size, bool)
        times, changes, before = deque[float](maxlen=_MOST_SURVEYED), list[float](), None
        for nanoseconds, topic, data in bag.messages(self.topics):
            if (values := self.read(topic, data)) is not None:
                times.append(nanoseconds / 1e9)
                if before is not None and not np.array_equal(values, before, equal_nan=True):
                    changes.append(times[-1])
                if changes and times[-1] - changes[0] > _SURVEYED:
                    break
                before = values
        self._has_come[:], self.has_values = False, bool(times)
        # A fast loop repeats the policy's action until the next.
        self.message_interval = _usual_interval(np.array(times))
        self.interval = _usual_interval(np.array(changes)) or self.message_interval

    def read(self, topic: str, data: bytes) -> Doubles | None:
        """The command, if this message makes it whole."""
        self.stamp = stamp_of(message := self._bag.decode(topic, data))
        for source, reader in self._readers.items():
            if source.topic == topic:
                try:
                    places, values = reader(message)
                except UsageError as error:
                    raise UsageError(f"{source}: {error}") from None
                self._values[places], self._has_come[places] = values, True
        if not self._has_come.all():
            return None
        self._has_come[:] = False
        return self._values.copy()

    def least_gaps(self, period: float) -> tuple[float, float] | None:
        """From one of the policy's steps to a command that marks the next: for a changed one, and
        for a repeated one. None if the commands do not come at its pace.
        """
        if math.isclose(self.message_interval or 0, period, rel_tol=0.1):
            return 0, 0
        is_held = math.isclose(self.interval or 0, period, rel_tol=0.1)
        return (0.5 * period, 1.25 * period) if is_held else None
