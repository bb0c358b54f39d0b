"""No step goes missing from a recording without a sign."""

import gc
import os
import resource
import struct
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from graphs import nodes_of, onnx_model, saved
from programs import output_of
from servers import eventually

from td3_serve import Policy, Recorder, RecordingError, Runner, read_recording
from td3_serve._replay import replay

RECORD_BYTES = 4 * (11 + 3 + 2 + 1)


@contextmanager
def disk_with(room):
    """No file grows beyond that many bytes. Python ignores the signal that tells of it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run(runner, steps):
    for _ in range(steps):
        runner.step([1, 0, 0])


@pytest.mark.parametrize(
    ("phases", "gaps"),
    [
        ("ok full ok", [range(12, 20)]),
        ("ok full", [range(12, 20)]),
        ("none ok", [range(10)]),
        ("none", [range(10)]),
        ("full ok none ok full", [range(2, 10), range(20, 30), range(42, 50)]),
    ],
)
def test_a_recorder_goes_on_after_a_full_disk_and_the_file_tells_the_gap(
    policy_file, tmp_path, phases, gaps
):
    runner, path = Runner(policy_file, record_steps=64), tmp_path / "run"
    recorder = Recorder(runner, path)
    room = {"ok": 1 << 30, "full": 2 * RECORD_BYTES + 30, "none": 0}
    for phase in phases.split():
        with disk_with(path.stat().st_size + room[phase]):
            run(runner, 10)
            eventually(lambda: recorder.written + recorder.dropped == runner.counters.steps)
    lost = sum(map(len, gaps))
    with pytest.raises(RecordingError, match=f"File too large.* lacks {lost}"):
        recorder.close()
    with pytest.warns(UserWarning, match=f"{lost} steps are missing: {gaps[0][0]} to") as warned:
        recording = read_recording(path)
    assert len(warned) == 1  # no part of a record was left behind
    assert (recording.gaps, recording.dropped, recorder.dropped) == (gaps, lost, lost)
    kept = [step for step in range(runner.counters.steps) if not any(step in gap for gap in gaps)]
    assert recording["step"].tolist() == kept
    if kept:
        findings = replay(Policy(policy_file), path)["findings"]
        assert "dropped" in [finding["kind"] for finding in findings]


@pytest.mark.filterwarnings("ignore:.*missing")
def test_a_ring_that_is_too_small_leaves_gaps_that_the_file_counts(policy_file, tmp_path):
    runner = Runner(policy_file, record_steps=2)
    with Recorder(runner, tmp_path / "run") as recorder:
        run(runner, 5000)
    recording = read_recording(tmp_path / "run")
    assert recording.dropped == recorder.dropped == 5000 - len(recording) > 0


@pytest.mark.filterwarnings("error")
def test_steps_from_before_the_ring_are_no_gap(policy_file, tmp_path):
    runner = Runner(policy_file, record_steps=8)
    run(runner, 20)
    runner.dump(tmp_path / "dump")
    with Recorder(runner, tmp_path / "run"):
        run(runner, 8)
    for name, steps in (("dump", range(12, 20)), ("run", range(12, 28))):
        recording = read_recording(tmp_path / name)
        assert (recording["step"].tolist(), recording.gaps) == (list(steps), [])
        assert recording.header.steps == steps


@pytest.mark.parametrize("room", [0, 20, 500])
def test_a_dump_that_fails_leaves_no_file(policy_file, tmp_path, room):
    runner = Runner(policy_file, record_steps=64)
    run(runner, 64)
    with pytest.raises(RecordingError, match="File too large"), disk_with(room):
        runner.dump(tmp_path / "dump")
    assert list(tmp_path.iterdir()) == []
    runner.dump(tmp_path / "dump")
    assert len(read_recording(tmp_path / "dump")) == 64


@pytest.mark.parametrize("start", [Recorder, Runner.dump])
def test_what_is_there_already_stays_as_it_is(policy_file, tmp_path, start):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to("notes")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = sorted(tmp_path.iterdir())
    for path in before:
        with pytest.raises(RecordingError, match="never overwrites"):
            start(Runner(policy_file, record_steps=4), path)
    assert (sorted(tmp_path.iterdir()), (tmp_path / "link").read_text()) == (before, "mine")


def test_a_recorder_that_is_not_kept_records_as_long_as_its_runner_lives(policy_file, tmp_path):
    runner = Runner(policy_file, record_steps=64)
    Recorder(runner, tmp_path / "run")
    gc.collect()
    run(runner, 30)
    del runner
    assert len(read_recording(tmp_path / "run")) == 30


def test_a_failure_is_told_also_where_nobody_closes_the_recorder(policy_file, tmp_path):
    runner = Runner(policy_file, record_steps=64)
    recorder = Recorder(runner, tmp_path / "run")
    with pytest.warns(UserWarning, match="File too large"), disk_with(200):  # noqa: PT031
        run(runner, 30)
        del runner
    with pytest.raises(RecordingError, match="File too large"):
        recorder.close()


FORKS = """
import multiprocessing, os, signal, sys
from td3_serve import Recorder, RecordingError, Runner

def run(steps):
    for _ in range(steps):
        runner.step([1, 0, 0])

def refused():
    try:
        run(1)
    except RecordingError as error:
        print("forked" in str(error), flush=True)

def with_its_own():
    with Recorder(runner, "child"):
        run(3)

def without():
    recorder.close()
    run(3)

runner = Runner(sys.argv[1], record_steps=64)
recorder = Recorder(runner, "parent")
run(5)
for work in (lambda: None, refused, with_its_own, without):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        sys.exit()
    print(os.waitpid(child, 0)[1], flush=True)
worker = multiprocessing.get_context("fork").Process(target=refused)
worker.start()
worker.join()
run(5)  # and the program ends without closing it
"""


def test_a_forked_child_is_recorded_or_told_and_never_hangs(policy_file, tmp_path):
    printed = output_of(sys.executable, "-c", FORKS, policy_file, cwd=tmp_path)
    assert printed.split() == ["0", "True", "0", "0", "0", "True"]
    assert read_recording(tmp_path / "parent")["step"].tolist() == list(range(10))
    assert read_recording(tmp_path / "child")["step"].tolist() == list(range(8))


def test_a_recording_is_held_once_while_it_is_read(tmp_path):
    model = onnx_model(nodes_of("y = Neg x"), {"x": [1, 1000]}, {"y": None})
    runner = Runner(saved(model, tmp_path / "p.onnx"), record_steps=3000)
    for step in range(3000):
        runner.step(np.full(1000, step, np.float32))
    runner.dump(tmp_path / "dump")
    tracemalloc.start()
    recording = read_recording(tmp_path / "dump")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording["action"][:, -1].tolist() == [-step for step in range(3000)]
    assert peak < 1.4 * (tmp_path / "dump").stat().st_size


@pytest.fixture
def dumped(policy_file, tmp_path):
    runner = Runner(policy_file, record_steps=5)
    run(runner, 5)
    runner.dump(tmp_path / "dump")
    return (tmp_path / "dump").read_bytes()


def test_a_recording_reads_from_a_pipe(dumped, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[dumped], daemon=True).start()
    assert read_recording(pipe)["step"].tolist() == list(range(5))


def test_a_file_that_does_not_state_its_steps_shows_the_gaps_between_them(dumped, tmp_path):
    head, records = bytearray(dumped[: -5 * RECORD_BYTES - 16]), dumped[-5 * RECORD_BYTES :]
    struct.pack_into("<I", head, 28, len(head) - 56)
    (tmp_path / "old").write_bytes(head + records[:RECORD_BYTES] + records[-RECORD_BYTES:])
    with pytest.warns(UserWarning, match="3 steps are missing: 1 to 3"):
        recording = read_recording(tmp_path / "old")
    assert (recording.header.steps, recording.gaps) == (None, [range(1, 4)])
