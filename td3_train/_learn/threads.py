"""The update's threads. By default it takes only cores that nobody else is using."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

# The critics learn on a thread each, so more gain little.
_MOST = 4
# The system counts idle time in hundredths of a second.
_SECONDS = 0.25
# The share of a core that others may use, for it to count as free.
_SPARE = 0.3
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _quota() -> float:
    """In cores: the tightest of this process's cgroup and those above it, in version 1 or 2."""
    quotas = [math.inf]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # without a limit, it says max or -1
                quota, period = " ".join((root / group / f).read_text() for f in files).split()
                quotas.append(int(quota) / int(period))
    return min(each for each in quotas if each > 0)


class FreeCores:
    """It follows the machine's load. The number of threads changes no bit of a result."""

    def __init__(self) -> None:
        # torch's count heeds OMP_NUM_THREADS, which schedulers and Ray set.
        self._most = max(int(min(_MOST, torch.get_num_threads(), _quota())), 1)
        self._count, self._since, self._used = 1, time.monotonic(), self._available()

    def _available(self) -> float:
        """The seconds so far that this process's cores have idled, or worked for it."""
        cores = psutil.cpu_times(percpu=True)
        idle = sum(cores[i].idle for i in os.sched_getaffinity(0) if i < len(cores))
        return float(idle) + time.process_time()

    def count(self) -> int:
        if self._most > 1 and (now := time.monotonic()) > self._since + _SECONDS:
            used = self._available()
            free = (used - self._used) / (now - self._since)
            self._count = min(max(int(free + _SPARE), 1), self._most)
            self._since, self._used = now, used
        return self._count


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """torch's results depend on the count, and on a busy machine its threads stall."""
    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
