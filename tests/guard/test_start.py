"""Where `max_change` and `blend_time` start from."""

import warnings

import numpy as np
import pytest
from machines import machine, seen

from td3_serve import Fault, Runner

POSE = [1.5, -1, 0.8]
LIMITS = pytest.mark.parametrize("limit", [{"max_change": 0.001}, {"blend_time": 100}])
OTHER_NAMES = {"joint_pos": {"names": ["shoulder_joint", "elbow_joint", "gripper_joint"]}}


def at_pose(policy, **given):
    return seen(policy, **{"joint_pos": POSE, "goal": POSE} | given)


@LIMITS
@pytest.mark.parametrize("trouble", [{"gravity": 0}, {"gyro": np.nan}, {"gravity": [0, 1, 0]}])
def test_a_first_call_that_is_a_fault_starts_from_the_pose(make, tmp_path, limit, trouble):
    policy = machine("legged", tmp_path, safe_time=100)
    runner = make(policy, "hold", **limit)
    np.testing.assert_allclose(runner.step(at_pose(policy, **trouble)), POSE, atol=0.002)
    assert not runner.status.ok


@LIMITS
@pytest.mark.parametrize(("name", "wild"), [("legged", 12), ("arm", 1e4), ("arm", -13)])
def test_a_wild_first_reading_is_refused_as_the_pose(make, tmp_path, limit, name, wild):
    policy = machine(name, tmp_path)
    runner = make(policy, "hold", **limit)
    assert runner.step(at_pose(policy, joint_pos=[wild, -1, 0.8]))[:2].tolist() == [0, -1]
    assert runner.status.fault == Fault.observation_beyond_limit
    np.testing.assert_allclose(runner.step(at_pose(policy)), POSE, atol=0.002)


@LIMITS
@pytest.mark.parametrize("bad_calls", [[0], [0, 1, 2], [1], [5, 6, 7]])
def test_the_pose_is_what_most_of_the_first_samples_say(tmp_path, limit, bad_calls):
    policy = machine("arm", tmp_path)
    runner = Runner(policy, control_period=0.01, **limit)
    rows = [at_pose(policy, joint_pos=[4 if i in bad_calls else 1.5, -1, 0.8]) for i in range(10)]
    targets = np.array([runner.step(row)[0] for row in rows])
    settled = 2 * len(bad_calls) * (0 in bad_calls)
    np.testing.assert_allclose(targets[settled:], 1.5, atol=0.01)


def test_a_joint_that_follows_a_fast_start_is_not_pulled_back(tmp_path):
    policy = machine("arm", tmp_path)
    runner, targets = Runner(policy, max_change=0.5), [0, 0]
    for _ in range(6):
        targets.append(runner.step(seen(policy, goal=3, joint_pos=targets[-2]))[0])
    assert targets[2:] == [0.5, 1, 1.5, 2, 2.5, 3]


def test_a_joint_pos_without_the_actions_offset_is_no_pose_unless_stated(tmp_path, capsys):
    policy = machine("legged", tmp_path, offset=1)
    assert "no joint_position term has" in capsys.readouterr().err
    with pytest.warns(UserWarning, match=r"reset\(pose\)"):
        assert Runner(policy, blend_time=1).step(seen(policy)).tolist() == [1, 1, 1]
    for term in ({"kind": "joint_position"}, {"offset": "action"}):
        policy = machine("legged", tmp_path, terms={"joint_pos": term}, offset=1)
        assert Runner(policy, max_change=0.25).step(seen(policy)).tolist() == [0.25] * 3


def test_a_start_without_any_pose_warns_once(make, tmp_path):
    policy = machine("arm", tmp_path, terms=OTHER_NAMES)
    runner, posed = make(policy, max_change={"elbow": 0.01}), make(policy, blend_time=1)
    with pytest.warns(UserWarning, match=r"term has '?elbow'?, so"):
        runner.step(at_pose(policy))
    posed.reset(POSE)
    with warnings.catch_warnings(action="error"):
        for quiet in (runner, posed, make(policy)):
            quiet.step(at_pose(policy))


@pytest.mark.parametrize(
    ("reading", "goal", "first"), [(0.8, 0.8, 0.8), (0, 0.8, 0.01), (255, 0.8, 0.8), (-9, 1, 0.01)]
)
def test_a_gripper_starts_at_its_reading_but_only_on_its_way(make, tmp_path, reading, goal, first):
    policy = machine("arm", tmp_path)
    action = make(policy, max_change=0.01).step(seen(policy, goal=goal, joint_pos=[0, 0, reading]))
    assert action[2] == pytest.approx(first)
