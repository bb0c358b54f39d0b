"""The guard's faults in recordings and replays."""

import numpy as np
import pytest
from graphs import imported, nodes_of, onnx_model, saved
from machines import machine, seen

from td3_serve import Fault, Runner, read_recording
from td3_serve._replay import replay


@pytest.mark.parametrize("fault", [Fault.tilted, Fault.tripped, Fault.frozen_observation])
def test_a_recording_and_its_replay_know_the_fault(tmp_path, fault):
    policy = machine("legged", tmp_path)
    runner = Runner(policy, "hold", record_steps=64)
    for step in range(40):
        is_late = step >= 20
        if is_late and fault == Fault.tripped:
            runner.trip()
        gyro = 0 if is_late and fault == Fault.frozen_observation else step / 10
        gravity = [1, 0, 0] if is_late and fault == Fault.tilted else [0, 0, -1]
        runner.step(seen(policy, goal=step / 40, gyro=gyro, gravity=gravity, joint_pos=step / 20))
    runner.dump(tmp_path / "run.td3rec")
    assert read_recording(tmp_path / "run.td3rec")["fault"][-1] == fault
    report = replay(policy, tmp_path / "run.td3rec")
    assert report["largest_difference"] == 0
    assert [each["kind"] for each in report["findings"] if fault.name in str(each)] == ["fault"]


def test_a_replay_finds_the_fall_in_a_log_that_no_runner_made(tmp_path):
    policy = machine("legged", tmp_path)
    rows = [seen(policy, gravity=[np.sin(t), 0, -np.cos(t)]) for t in np.arange(30) * 0.045]
    np.save(tmp_path / "log.npy", rows)
    found = [
        each for each in replay(policy, tmp_path / "log.npy")["findings"] if "tilted" in str(each)
    ]
    assert [each["row"] for each in found] == [24]


@pytest.mark.parametrize(("trips", "kind"), [(False, "unit"), (True, "outside")])
def test_a_joint_that_leaves_its_range_after_a_latch_is_not_in_another_unit(tmp_path, trips, kind):
    model = onnx_model(nodes_of("y = Identity x"), {"x": [1, 1]}, {"y": None})
    spec = 'observation = [{name = "knee", size = 1, range = [0, 1.7]}]'
    policy = imported(saved(model, tmp_path / "net.onnx"), spec=spec)
    runner = Runner(policy, "hold", record_steps=128)
    for step in range(100):
        if trips and step == 30:
            runner.trip()
        runner.step([0.8 + step / 1000 + 1.3 * (step > 40)])
    runner.dump(tmp_path / "run.td3rec")
    findings = replay(policy, tmp_path / "run.td3rec")["findings"]
    assert [each["kind"] for each in findings if each["element"] == "knee"] == [kind]
