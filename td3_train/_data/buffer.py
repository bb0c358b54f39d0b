"""The replay buffer: a ring of rows with named fields, on the host or on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import HOST, Device, Indices, Rows, device_of

# Rows of transitions, by the names of their fields. Each is a matrix of float32.
Fields = Mapping[str, Rows]

_MOST_WAITING = 1024
# Logs that take more of the buffer are overwritten in time, or too few other rows would fit.
_MOST_KEPT = 0.9


def _ranks(chances: Doubles, count: int, recency: float) -> Indices:
    """For even `chances` from 0 to 1."""
    return np.minimum((chances ** (1 / (1 + recency)) * count).astype(np.intp), count - 1)


class ReplayBuffer:
    """The fields lie side by side in one table, so that one gather draws a batch.

    With a `logged_share`, logged rows get that much of each batch, and the ring passes over them.
    """

    def __init__(
        self, capacity: int, widths: Mapping[str, int], device: Device, logged_share: float = 0
    ) -> None:
        ends = list(accumulate(widths.values()))
        self.columns = {n: slice(end - widths[n], end) for n, end in zip(widths, ends, strict=True)}
        self.capacity, self.device, self.added = capacity, device, 0
        needed, free = 4 * capacity * ends[-1], device.free_memory()
        if needed > free:
            raise UsageError(
                f"a buffer of {capacity:,} transitions takes {needed / 1e9:,.1f} GB, and "
                f"{free / 1e9:,.1f} GB of {'GPU ' * (device is not HOST)}memory is free. Lower "
                "buffer_size"
            )
        self.table = device.zeros(capacity, ends[-1])
        # Rows from the host gather here, and go to a GPU together.
        self._waiting: list[Floats] = []
        # The counts of added rows at which logged data begins and ends, in turns.
        self.logs: list[int] = []
        self._logged_share = logged_share

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, parts: Sequence[Rows]) -> None:
        """Side by side, they are whole rows."""
        rows = device_of(parts[0]).xp.concatenate(parts, axis=1)
        while self.logs and self._keeps_logs():
            room = max(self.logs[0] + self.capacity - self.added, 0)
            if room >= len(rows):
                break
            self._append(rows[:room])
            self.flush()
            rows, start, (_, stop, *self.logs) = rows[room:], self.added, self.logs
            if stop + self.capacity > start:  # the oldest logs count as added anew, where they lie
                self.added = stop + self.capacity
                self.mark_logged(start)
        self._append(rows)

    def _keeps_logs(self) -> bool:
        logged = sum(self.logs[1::2]) - sum(self.logs[::2])
        return self._logged_share > 0 and logged <= _MOST_KEPT * self.capacity

    def _append(self, rows: Rows) -> None:
        if (
            device_of(rows) is HOST
            and self.device is not HOST
            and len(self._waiting) < _MOST_WAITING
        ):
            self._waiting.append(rows)
            self.added += len(rows)
            return
        if self._waiting:
            self.flush()
        self.added += len(rows)
        self._write(self.device.put(rows))

    def flush(self) -> None:
        """After it, the table has every row that was added."""
        if self._waiting:
            self._write(self.device.put(np.concatenate(self._waiting)))
            self._waiting.clear()

    def _write(self, rows: Rows) -> None:
        """As the newest rows."""
        start = (self.added - len(rows)) % self.capacity
        if start + len(rows) <= self.capacity:
            self.table[start : start + len(rows)] = rows
        else:
            places = np.arange(self.added - len(rows), self.added)[-self.capacity :] % self.capacity
            self.table[self.device.put(places)] = rows[-self.capacity :]

    def mark_logged(self, start: int) -> None:
        """The rows since so many had been added."""
        while self.logs and self.logs[-2] >= start:  # passed over since
            del self.logs[-2:]
        if self.logs and self.logs[-1] == start:
            self.logs[-1] = self.added
        else:
            self.logs += [start, self.added]
        while self.logs[1] <= self.added - self.capacity:
            del self.logs[:2]

    def draw(self, random: np.random.Generator, count: int, recency: float) -> Indices:
        """Places of rows. One's chance grows as its rank, from the oldest, to the `recency`.

        Logged rows have no rank, and are drawn evenly. Without a `logged_share`, they get as much
        of a batch as they have of the buffer.
        """
        oldest = self.added - len(self)
        has_logs = bool(self.logs) and self.logs[-1] > oldest
        is_mixed = has_logs and self.logs != [oldest, self.added]
        if not recency and not (is_mixed and self._logged_share):
            return random.integers(0, len(self), count)
        chances = random.random(count)
        if not has_logs:
            return (oldest + _ranks(chances, len(self), recency)) % self.capacity
        # The spans of logged rows, and after them those of the others.
        edges = np.maximum([oldest, *self.logs, self.added], oldest)
        spans = np.column_stack([edges[:-1], edges[1:]])
        starts, stops = np.vstack([spans[1::2], spans[::2]]).T
        ends = np.cumsum(stops - starts)
        logged, ranks = ends[len(self.logs) // 2 - 1], _ranks(chances, len(self), 0)
        is_own, own = ranks >= logged, len(self) - logged
        if self._logged_share:  # but the first few steps do not fill their part many times over
            is_own = np.arange(count) < min(round(count * (1 - self._logged_share)), own)
            ranks = np.where(
                is_own, logged + _ranks(chances, own, recency), _ranks(chances, logged, 0)
            )
        else:
            ranks[is_own] = logged + _ranks(
                (chances[is_own] * len(self) - logged) / own, own, recency
            )
        span = ends.searchsorted(ranks, "right")
        places: Indices = stops[span] - ends[span] + ranks
        return places % self.capacity

    def take(self, places: Rows) -> Rows:
        """`places` are on the buffer's device, and it has been flushed."""
        return (
            self.table.take(places, 0)
            if self.device is HOST
            else self.table.index_select(0, places)
        )

    def on_host(self) -> Floats:
        self.flush()
        return HOST.put(self.table[: len(self)])  # type: ignore[no-any-return]

    def restore(self, added: int, fill: Callable[[Floats], None]) -> None:
        self.added = added
        fill(rows := self.on_host())
        if self.device is not HOST:
            self.table[: len(rows)] = self.device.xp.from_numpy(rows)
