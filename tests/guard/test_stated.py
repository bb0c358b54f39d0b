"""Kinds on their way from a spec or an env to the policy file."""

import json

import numpy as np
import onnx
import pytest
from agents import SMALL
from graphs import imported
from machines import machine, seen
from programs import td3
from robots import without_kinds
from toy_envs import Follow

from td3_serve import Policy
from td3_serve._shared.errors import UsageError
from td3_train import export, train


def version(policy):
    return policy.contract.metadata["td3.format_version"]


def test_the_usual_names_and_gains_imply_the_kinds(walkers):
    contract = walkers("go1").contract
    assert contract.observation_kinds == {
        "linvel": "linear_velocity",
        "gyro": "angular_velocity",
        "gravity": "gravity",
        "joint_pos": "joint_position",
        "joint_vel": "joint_velocity",
        "command": "velocity_command",
    }
    assert (set(contract.action_kinds), contract.is_legged) == ({"joint_position"}, True)


def test_a_drones_command_may_be_a_position_and_a_wheel_is_none(tmp_path):
    assert "command" not in machine("drone", tmp_path).contract.observation_kinds
    kinds = machine("wheeled", tmp_path).contract.action_kinds
    assert kinds == ["joint_position", "joint_position", "unknown"]


def test_a_stated_kind_outranks_a_name(tmp_path):
    terms = {"gravity": {"kind": "unknown"}, "goal": {"kind": "linear_velocity"}}
    contract = machine("legged", tmp_path, terms=terms).contract
    assert ("gravity" in contract.observation_kinds, contract.is_legged) == (False, False)
    assert contract.observation_kinds["goal"] == "linear_velocity"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "position"}, "joint_position"),
        ({"kind": ["delta"]}, "1 entries instead of 3"),
        ({"kind": "delta", "safe": 1}, "delta"),
        ({"safe_time": -1}, "safe_time"),
        ({"safe_extras": {"stifness": 0}}, "Did you mean 'stiffness'"),
        ({"terms": {"gyro": {"max_tilt": 1}}}, 'needs kind = "gravity"'),
        ({"terms": {"gyro": {"limit": [1, -1]}}}, "limit"),
        ({"terms": {"gyro": {"frozen_after": 0}}}, "frozen_after"),
    ],
)
def test_safety_that_does_not_fit_is_refused(tmp_path, change, words):
    with pytest.raises(ValueError, match=words):
        machine("legged", tmp_path, **change)


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("drone", {}, "1"),
        ("wheeled", {}, "1"),
        ("legged", {}, "2"),
        ("arm", {}, "2"),
        ("delta arm", {}, "2"),
        ("drone", {"safe_time": 1}, "2"),
        ("wheeled", {"safe_extras": {"stiffness": 0}}, "2"),
        ("drone", {"terms": {"gravity": {"max_tilt": 1}}}, "2"),
        ("drone", {"terms": {"gyro": {"limit": [-9, 9]}}}, "2"),
        ("drone", {"terms": {"gyro": {"frozen_after": 1}}}, "2"),
    ],
)
def test_only_safety_that_an_older_td3_would_ignore_needs_version_2(
    tmp_path, name, change, expected
):
    policy = machine(name, tmp_path, **change)
    assert version(policy) == expected
    for suffix in (".onnx", ".pt"):
        copy = Policy(export(policy.path, tmp_path / f"copy{suffix}")).contract
        for field in ("action_kinds", "observation_kinds", "max_tilt", "frozen_after", "safe_time"):
            assert getattr(copy, field) == getattr(policy.contract, field)


def test_importing_a_file_of_version_1_again_gives_it_its_kinds(walkers, tmp_path):
    old = without_kinds(walkers("lab"), tmp_path / "old.onnx")
    assert (old.contract.is_legged, imported(old.path).contract.is_legged) == (False, True)


def test_an_old_file_without_gains_is_legged_once_a_spec_gives_its_action_a_kind(walkers, tmp_path):
    old = without_kinds(walkers("go1"), tmp_path / "old.onnx")
    assert not imported(old.path).contract.is_legged
    assert imported(old.path, spec='[action]\nkind = "joint_position"').contract.is_legged


@pytest.mark.filterwarnings("always:left out")
def test_bench_leaves_out_a_fall_and_takes_a_gyro_that_stands_still(tmp_path):
    policy = machine("legged", tmp_path)
    rows = [seen(policy, gyro=min(step, 2), joint_pos=step / 10) for step in range(30)]
    np.save(tmp_path / "log.npy", rows + [seen(policy, gravity=[0, 1, 0])] * 10)
    done = td3("bench", policy.path, "--steps", "100", "--observations", tmp_path / "log.npy")
    assert "left out 10 of 40 rows as faults: in row 31, the robot is tilted" in " ".join(
        done.stderr.split()
    )


def test_import_and_inspect_list_the_kinds_and_say_whose_job_damping_is(walkers, tmp_path, capsys):
    machine("legged", tmp_path)
    said = capsys.readouterr().err
    assert "gyro: angular_velocity" in said
    assert "stiffness becomes 0" in said
    shown = " ".join(td3("inspect", walkers("go1").path).stdout.split())
    assert "gravity: gravity" in shown
    assert "damping is the caller's job" in shown
    report = json.loads(td3("inspect", walkers("go1").path, "--json").stdout)
    assert "joint_position" in json.dumps(report)


class Nudge(Follow):
    action_kinds = "gripper"


@pytest.mark.parametrize(
    ("env", "setting", "kind"),
    [
        (Follow, None, "unknown"),
        (Nudge, None, "gripper"),
        (Nudge, ["joint_torque"], "joint_torque"),
    ],
)
def test_trainings_export_has_the_envs_kinds_or_the_settings(tmp_path, env, setting, kind):
    run = train(env(), steps=60, out=tmp_path / "run", **SMALL, action_kinds=setting)
    policy = Policy(export(run, tmp_path / "p.onnx"))
    assert policy.contract.action_kinds == [kind]
    assert version(policy) == ("2" if kind == "gripper" else "1")
    onnx.checker.check_model(policy.path)


def test_kinds_of_the_wrong_number_stop_training_before_it_starts(tmp_path):
    with pytest.raises(UsageError, match="2 kinds for 1 action"):
        train(Follow(), steps=20, out=tmp_path / "run", action_kinds=["delta", "delta"])
