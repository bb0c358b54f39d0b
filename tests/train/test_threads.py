"""By default the C++ update takes the cores that are free, and no others."""

from types import SimpleNamespace

import pytest

from td3_train._learn import threads


@pytest.mark.parametrize(
    ("allowed", "torchs", "idle", "own", "expected"),
    [
        (2, 2, 1.0, 1.0, 2),  # alone
        (2, 2, 0.0, 2.0, 2),  # and staying so
        (2, 2, 0.0, 1.0, 1),  # beside another run
        (2, 2, 0.0, 1.33, 1),  # which has just started
        (2, 2, 0.0, 0.4, 1),  # on a crowded machine
        (2, 1, 1.0, 1.0, 1),  # under OMP_NUM_THREADS=1
        (1, 8, 0.0, 1.0, 1),  # pinned, with other cores idle
        (8, 8, 7.0, 1.0, 4),
    ],
)
def test_the_count_follows_the_load(monkeypatch, allowed, torchs, idle, own, expected):
    now = [0.0]

    def cores(percpu):
        shares = [idle / allowed] * allowed + [1] * (8 - allowed)
        return [SimpleNamespace(idle=share * now[0]) for share in shares]

    clocks = SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: own * now[0])
    monkeypatch.setattr(threads, "time", clocks)
    monkeypatch.setattr(threads, "_quota", lambda: 64)
    monkeypatch.setattr(threads.psutil, "cpu_times", cores)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr(threads.torch, "get_num_threads", lambda: torchs)
    free = threads.FreeCores()
    assert free.count() == 1
    now[0] = 0.3
    assert free.count() == expected
