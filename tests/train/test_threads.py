"""By default the C++ update takes the cores that are free, and no others."""

from types import SimpleNamespace

import pytest
import torch
from agents import small_agent

from td3_train._learn import threads
from td3_train._learn.learner import Learner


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


@pytest.mark.parametrize(("given", "expected"), [(None, 1), (1, 1), (3, 3)])
def test_an_eager_update_in_a_loop_of_ones_own_takes_the_threads_given(
    monkeypatch, given, expected
):
    agent, seen = small_agent(executor="torch", threads=given), []
    monkeypatch.setattr(Learner, "descend", lambda *_: seen.append(torch.get_num_threads()))
    agent.observe([0], [0], 0, [0], False, False)
    with threads.torch_threads(2):
        agent.update()
        assert (seen, torch.get_num_threads()) == ([expected], 2)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/job/step", {"job/step/cpu.max": "200000 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "50000 50000", "job/step/cpu.max": "max 100000"}, 1),
        ("0::/job", {"other/cpu.max": "100000 100000"}, float("inf")),
        (
            "4:memory:/a:b\n2:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(tmp_path, monkeypatch, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    assert threads._quota() == cores
