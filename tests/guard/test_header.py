"""An exported header against the runner, through every fault."""

import numpy as np
import pytest
from graphs import normal
from headers import Compiled
from machines import MACHINES, machine, seen
from robots import Robot, without_kinds

from td3_serve import Fault, Runner


def assert_alike(compiled, runner, observation, tolerance=1e-5):
    np.testing.assert_allclose(compiled.step(observation), runner.step(observation), atol=tolerance)
    assert compiled.fault == runner.status.fault
    if extras := list(runner.extras.values()):
        np.testing.assert_allclose(compiled.extras(len(extras)), extras, rtol=1e-5)


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("flags", [(), ("-O2", "-ffast-math")])
def test_the_header_has_the_runners_guard(tmp_path, name, flags, capsys):
    policy, random = machine(name, tmp_path, safe_time=0.1), np.random.default_rng(0)
    compiled, runner = Compiled(policy, tmp_path, *flags), Runner(policy, "hold")
    assert f"RAM: {compiled.library.runner_size():,} bytes" in capsys.readouterr().err
    troubles = [
        {"goal": np.nan},
        {"gravity": [1, 0, 0]},
        {"gyro": 1},
        {"joint_vel": 999},
        {"goal": 13},
        {},
        {},
    ]
    met = set()
    for goal, gyro, joints in normal(300, 3, 3):
        trouble, event = random.choice(troubles), random.random()
        if event < 0.55:
            for each in (compiled.library, runner):
                each.trip() if event < 0.05 else each.reset()
        for step in range(random.integers(1, 12)):
            good = {"goal": goal, "gyro": gyro + step, "joint_pos": joints + step / 2}
            assert_alike(compiled, runner, seen(policy, **good | trouble))
            met.add(runner.status.fault)
    assert len(met) == (7 if name == "legged" else 3)


def test_a_header_starts_in_any_memory_and_keeps_a_trip_through_a_reset(tmp_path):
    policy = machine("legged", tmp_path)
    compiled = Compiled(policy, tmp_path)
    compiled.library.scramble()
    assert (compiled.step(seen(policy, goal=1)).tolist(), compiled.fault) == ([1, 1, 1], 0)
    compiled.library.trip()
    for expected in (Fault.tripped, Fault.none):
        compiled.library.reset()
        compiled.step(seen(policy))
        assert compiled.fault == expected


def test_creeping_joints_are_no_motion_in_the_header_or_the_runner(tmp_path):
    policy = machine("legged", tmp_path)
    compiled, runner = Compiled(policy, tmp_path), Runner(policy, "hold")
    for step in range(300):
        assert_alike(compiled, runner, seen(policy, gyro=min(step, 2), joint_pos=step / 2000))
    assert runner.counters.faults == 0


@pytest.mark.parametrize("wild", [180, 3000])
def test_the_header_forgets_a_wild_sample_as_the_runner_does(walkers, tmp_path, capsys, wild):
    policy = without_kinds(walkers("lab"), tmp_path / "1.onnx")
    compiled, runner = Compiled(policy, tmp_path, "-O2"), Runner(policy, "hold")
    assert f"RAM: {compiled.library.runner_size():,} bytes" in capsys.readouterr().err
    terms = Robot("lab", policy.contract).observe()
    for step in range(60):
        terms["joint_vel"][0] = wild * (step == 30)
        row = np.concatenate([terms[name] for name in policy.contract.observation_terms])
        assert_alike(compiled, runner, row, 1e-2 if step == 30 else 1e-4)
    assert (runner.counters.faults, runner.status.ok) == (1, True)
