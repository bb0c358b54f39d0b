"""What the runner records, read as arrays and replayed."""

import subprocess
import sys
import time

import numpy as np
import pytest
from graphs import amplifier, normal

from td3_serve import Fault, Policy, PolicyError, Recorder, RecordingError, Runner, read_recording
from td3_serve._replay import replay
from td3_serve._shared.errors import UsageError


def kinds(report):
    return [(each["element"], each["kind"]) for each in report["findings"]]


def test_a_recording_has_each_step_as_the_runner_saw_it(tmp_path):
    policy, other = amplifier(tmp_path, 10), amplifier(tmp_path / "other", 2)
    runner = Runner(
        policy,
        "hold",
        hold_steps=1,
        action_high=25,
        action_names=["toe", "knee", "hip"],
        record_steps=64,
    )
    with Recorder(runner, tmp_path / "run") as recorder:
        actions = [runner.step(row, age=0.5) for row in ([1, 2, 3], [1, np.inf, 3], [np.nan] * 3)]
        runner.reset()
        runner.swap(other)
        actions.append(runner.step([1, 2, 3]))
    recording = read_recording(tmp_path / "run")
    assert (recorder.written, recorder.dropped, recording.dropped) == (4, 0, 0)
    header = recording.header
    assert (header.checksum, header.period, header.action_names) == (
        policy.contract.checksum,
        0.02,
        ["toe", "knee", "hip"],
    )
    np.testing.assert_array_equal(recording["action"], actions)
    np.testing.assert_array_equal(recording["raw_action"][:2], [[30, 20, 10], [np.nan] * 3])
    assert recording["observation"][1].tolist() == [1, np.inf, 3]
    assert recording["fault"].tolist() == [0, *[Fault.non_finite_observation] * 2, 0]
    assert recording[["element", "warnings", "age"]][:2].tolist() == [(0, 1, 0.5), (1, 0, 0.5)]
    flags = [
        np.flatnonzero(recording[name]).tolist()
        for name in ("latched", "reset", "swapped", "evaluated")
    ]
    assert flags == [[2], [0, 3], [3], [0, 3]]
    assert f"xxh64:{recording['checksum'][3]:016x}" == other.contract.checksum
    assert (np.diff(recording["time_ns"]) > 0).all()
    assert recording["time_ns"][-1] + header.epoch_ns == pytest.approx(time.time_ns(), abs=600e9)

    report = replay(policy, tmp_path / "run")
    assert {("runner", "fault"), ("recording", "other_policy"), ("leg.knee", "non_finite")} <= set(
        kinds(report)
    )
    with pytest.raises(RecordingError, match="never overwrites"):
        runner.dump(tmp_path / "run")


def test_replay_repeats_any_step_of_a_dump_from_its_recorded_state(tmp_path, memory_file):
    policy = Policy(memory_file)
    runner = Runner(policy, record_steps=10, record_state_size=50, max_change=0.01)
    for row in normal(95, 2):
        runner.step(row)
    runner.dump(tmp_path / "dump")
    recording = read_recording(tmp_path / "dump")
    assert recording["step"].tolist() == list(range(85, 95))
    state = recording["state"][:, : policy.contract.state_size]
    np.testing.assert_array_equal(
        policy(recording["observation"], state)[0], recording["raw_action"]
    )
    report = replay(policy, tmp_path / "dump")
    assert (report["rows"], report["largest_difference"], report["findings"]) == (10, 0, [])


def test_replay_takes_the_policys_own_steps_in_its_own_order(tmp_path):
    policy, rows = amplifier(tmp_path, 10), normal(40, 3)
    runner = Runner(
        policy, control_period=0.005, observation_names=["foot", "leg"], record_steps=99
    )
    for row in rows:
        runner.step(row)
    runner.dump(tmp_path / "dump")
    assert replay(policy, tmp_path / "dump", output=tmp_path / "a.csv")["largest_difference"] == 0
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1),
        10 * rows[::4, [1, 2, 0]],
        rtol=1e-6,
    )


def test_a_swap_needs_room_for_its_memory_in_the_records(tmp_path):
    plain, remembering = amplifier(tmp_path, 1), amplifier(tmp_path / "other", 1, remembers=True)
    with pytest.raises(PolicyError, match="record_state_size = 3"):
        Runner(plain, record_steps=4).swap(remembering)
    runner = Runner(plain, record_steps=4, record_state_size=3)
    runner.swap(remembering)
    assert [runner.step([1, 2, 3])[0] for _ in range(2)] == [1, 2]


@pytest.fixture
def whole(tmp_path, policy_file):
    runner = Runner(policy_file, record_steps=5)
    for row in normal(5, 3):
        runner.step(row)
    runner.dump(tmp_path / "whole")
    return tmp_path / "whole"


@pytest.mark.filterwarnings("ignore:left out", "ignore:.*missing")
def test_a_recording_cut_at_any_byte_reads_up_to_the_cut(whole):
    data, records, cut = whole.read_bytes(), read_recording(whole).records, whole.with_name("cut")
    size = 4 * (11 + 3 + 2 + 1)
    start = len(data) - 5 * size
    for length in range(len(data)):
        for tail in (b"", bytes(3 * size)):  # a power cut may leave zeros
            cut.write_bytes(data[:length] + tail)
            if length >= start:
                count = len(read_recording(cut))
                assert count == (length - start) // size or not any(
                    data[length:][: -(length - start) % size]
                )
                assert read_recording(cut)["step"].tolist() == records["step"][:count].tolist()
                assert read_recording(cut).dropped == 5 - count
            elif not tail:
                with pytest.raises(UsageError, match=r"cut off|no recording"):
                    read_recording(cut)


@pytest.mark.filterwarnings("ignore:.*missing")
def test_a_damaged_record_is_left_out_and_a_newer_format_refused(whole, policy_file):
    data = bytearray(whole.read_bytes())
    data[-80] ^= 1
    whole.write_bytes(data)
    with pytest.warns(UserWarning, match="damaged: 1"):
        assert read_recording(whole).dropped == 1
    with pytest.warns(UserWarning, match="damaged: 1"):
        assert ("recording", "dropped") in kinds(replay(Policy(policy_file), whole))
    data[8] = 2
    whole.write_bytes(data)
    with pytest.raises(UsageError, match="format 2, which is newer"):
        read_recording(whole)


CRASH = """
import os, sys, time
from td3_serve import Recorder, Runner
runner = Runner(sys.argv[1], record_steps=100_000)
recorder = Recorder(runner, sys.argv[2])
while recorder.written < 300:
    runner.step([1, 0, 0])
    time.sleep(1e-4)
os.kill(os.getpid(), 9)
"""


@pytest.mark.filterwarnings("ignore:left out")
def test_what_was_written_survives_kill_9(tmp_path, policy_file):
    assert (
        subprocess.run([sys.executable, "-c", CRASH, policy_file, tmp_path / "run"]).returncode
        == -9
    )
    assert read_recording(tmp_path / "run")["step"][:300].tolist() == list(range(300))
