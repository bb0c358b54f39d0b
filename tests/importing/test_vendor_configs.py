"""Vendors' YAML and `--robot`: whose joint is which, the written spec, and what is refused."""

import copy
import tomllib

import numpy as np
import pytest
import yaml
from graphs import imported, nodes_of, normal, onnx_model, saved
from vendor_models import MENAGERIE, SDK, robot

from td3_serve import Fault, Runner
from td3_serve._shared.errors import UsageError

LAB = {
    "joint_ids_map": [3, 0, 9, 6, 4, 1, 10, 7, 5, 2, 11, 8],
    "step_dt": 0.02,
    "stiffness": list(range(20, 32)),
    "damping": [0.5] * 12,
    "default_joint_pos": [0.1] * 12,
    "actions": {"JointPositionAction": {"scale": [0.25] * 12, "offset": [0.1] * 12, "clip": None}},
    "observations": {"joint_pos_rel": {"params": {}, "clip": None, "scale": [1.0] * 12}},
}
GYM = {"kps": [40] * 12, "kds": [1] * 12, "default_angles": [0] * 12, "cmd_scale": [2, 2, 0.25]}
GYM |= dict.fromkeys(["ang_vel_scale", "dof_pos_scale", "dof_vel_scale", "action_scale"], 0.5)
GYM |= {"num_actions": 12, "num_obs": 47, "simulation_dt": 0.002, "control_decimation": 10}
SAR_BASE = {"dt": 0.005, "decimation": 4, "num_of_dofs": 2, "joint_names": ["wheel", "knee"]}
SAR = {"observations": ["gravity_vec", "dof_pos"], "clip_obs": 100, "dof_pos_scale": 1}
SAR |= {"rl_kp": [30, 0], "rl_kd": [1, 2], "action_scale": [0.25, 5], "wheel_indices": [1]}
SAR |= {"default_dof_pos": [0.5, 0], "joint_mapping": [1, 0]}


def translated(folder, config, sizes=(12, 12), name="deploy.yaml", **options):
    """`config` is a table, text or bytes."""
    text = yaml.dump(config, sort_keys=False) if isinstance(config, dict) else config
    (spec := folder / name).parent.mkdir(parents=True, exist_ok=True)
    spec.write_bytes(text.encode() if isinstance(text, str) else text)
    inputs, weights = {"x": [1, sizes[0]]}, {"w": normal(*sizes) / 10}
    model = onnx_model(nodes_of("y = MatMul x w"), inputs, {"y": None}, weights)
    return imported(saved(model, folder / "net.onnx"), folder / "out.onnx", spec=spec, **options)


def rl_sar(folder, **changes):
    (folder / "rover").mkdir(exist_ok=True)
    (folder / "rover/base.yaml").write_text(yaml.dump({"rover": SAR_BASE}))
    return translated(folder, {"rover/flat": SAR | changes}, (5, 2), "rover/flat/config.yaml")


def changed(config, path, value):
    table = config = copy.deepcopy(config)
    *parents, key = path.split(".")
    for parent in parents:
        table = table[parent]
    table[key] = value
    return config


@pytest.mark.parametrize("order", [SDK, MENAGERIE])
def test_motor_numbers_are_the_sdks_in_whatever_order_the_model_has(tmp_path, order):
    contract = translated(tmp_path, LAB, robot=robot(tmp_path, order)).contract
    assert contract.action_names == [SDK[motor] for motor in LAB["joint_ids_map"]]
    assert contract.extras["stiffness"].tolist() == [20 + motor for motor in LAB["joint_ids_map"]]


@pytest.mark.parametrize("hips", [("pitch", "roll", "yaw"), ("yaw", "pitch", "roll")])
def test_legs_with_the_same_names_are_told_apart_by_their_chain(tmp_path, hips):
    parts = [*(f"hip_{axis}" for axis in hips), "knee", "ankle_pitch", "ankle_roll"]
    names = [f"{side}_{part}" for side in ("left", "right") for part in parts]
    config = LAB | {"joint_ids_map": list(range(12))}
    model = robot(tmp_path, names[6:] + names[:6])
    assert translated(tmp_path, config, robot=model).contract.action_names == names
    model = robot(tmp_path, ["neck", *names, "waist"])
    assert translated(tmp_path, GYM, (47, 12), robot=model).contract.action_names == names


def test_joint_limits_only_warn_and_never_bound_an_action(tmp_path):
    policy = translated(tmp_path, LAB, robot=robot(tmp_path, SDK))
    np.testing.assert_allclose(policy.contract.observation_high, np.pi / 3, rtol=1e-5)
    assert np.isinf(policy.contract.action_high).all()
    runner = Runner(policy)
    runner.step(np.full(12, 1.2))
    assert (runner.status.ok, bool(runner.status.warnings)) == (True, True)


OWN = [f"j{i}" for i in range(12)]


@pytest.mark.parametrize(
    ("config", "inputs", "model", "words"),
    [
        (LAB, 12, None, "Pass --robot"),
        (LAB, 12, [OWN], "no robot whose numbers td3 knows"),
        (GYM, 47, None, "Pass --robot"),
        (GYM, 47, [[*OWN, "tail"]], "does not have just 12 joints"),
        (GYM, 47, [MENAGERIE, SDK], "in one order"),
    ],
)
def test_an_order_that_cannot_be_known_is_asked_for(tmp_path, config, inputs, model, words):
    with pytest.raises(UsageError, match=words):
        translated(tmp_path, config, (inputs, 12), robot=model and robot(tmp_path, *model))
    assert not (tmp_path / "out.onnx").exists()
    spec = (
        (tmp_path / "out.spec.toml").read_text().replace('"motor_', '"j').replace('"joint_1', '"j1')
    )
    names = imported(tmp_path / "net.onnx", spec=spec).contract.action_names
    assert names[-1] == ("j8" if config is LAB else "j11")


def test_a_mujoco_config_takes_the_order_of_its_own_model(tmp_path):
    policy = translated(tmp_path, GYM, (47, 12), robot=robot(tmp_path, OWN[::-1]))
    assert policy.contract.action_names == OWN[::-1]


def test_a_default_pose_outside_the_models_limits_stops_the_import(tmp_path):
    config = GYM | {"default_angles": [0, 1.5] * 6}
    with pytest.raises(UsageError, match=r"'j1' at 1\.5, but in the model it goes from -1\.047"):
        translated(tmp_path, config, (47, 12), robot=robot(tmp_path, OWN))


def test_the_written_spec_gives_the_same_file_and_an_edit_of_it_is_kept(tmp_path):
    model, spec = robot(tmp_path, SDK), tmp_path / "out.spec.toml"
    first = translated(tmp_path, LAB, robot=model).path.read_bytes()
    assert imported(tmp_path / "net.onnx", spec=spec).path.read_bytes() == first
    assert translated(tmp_path, LAB, robot=model).path.read_bytes() == first
    spec.write_text(edited := spec.read_text().replace("0.25", "0.5"))
    with pytest.raises(UsageError, match=r"would overwrite .*out\.spec\.toml"):
        translated(tmp_path, LAB, robot=model)
    assert spec.read_text() == edited


def test_the_written_spec_offers_the_line_that_takes_a_quaternion(tmp_path):
    rl_sar(tmp_path)
    spec = (tmp_path / "out.spec.toml").read_text()
    hint = next(line for line in spec.splitlines() if "quaternion" in line)
    policy = imported(tmp_path / "net.onnx", spec=spec.replace(hint, hint.partition(": ")[2]))
    assert policy.contract.quaternions == {"projected_gravity": "wxyz"}


def test_names_stay_text_in_the_written_spec(tmp_path):
    names = ['a"]\nperiod = 9 #', "b\\\x1b\N{ROBOT FACE}"]
    assert rl_sar(tmp_path, joint_names=names).contract.action_names == names[::-1]
    assert tomllib.loads((tmp_path / "out.spec.toml").read_text())["period"] == 0.02


def test_a_wheel_turns_without_end_and_a_fall_still_leaves_only_damping(tmp_path):
    policy = rl_sar(tmp_path)
    assert policy.contract.action_kinds == ["joint_position", "joint_velocity"]
    runner = Runner(policy, "hold")
    actions = {runner.step([0, 0, -1, 0.5, angle]).tobytes() for angle in range(0, 9000, 3)}
    assert (len(actions), runner.counters.faults) == (1, 0)
    assert runner.step([1, 0, 0, 0.5, 0])[1] == 0
    assert (runner.status.fault, runner.extras["stiffness"].any()) == (Fault.tilted, False)


def test_a_spec_in_toml_gets_ranges_from_the_robot_and_must_name_its_joints(tmp_path):
    terms = 'observation = [{name = "joint_pos", names = "action"}]\n'
    model = robot(tmp_path, ["knee_joint", "hip_joint"], limit=90)
    with pytest.raises(UsageError, match=r'names = \["knee_joint", "hip_joint"\]'):
        translated(tmp_path, terms, (2, 2), "spec.toml", robot=model)
    with pytest.raises(UsageError, match="the model has no joint 'toe'"):
        translated(tmp_path, terms + 'action.names = ["hip", "toe"]', (2, 2), "s.toml", robot=model)
    spec = terms + 'action.names = ["hip", "knee"]'
    policy = translated(tmp_path, spec, (2, 2), "spec.toml", robot=model)
    np.testing.assert_allclose(policy.contract.observation_low, -np.pi / 2, rtol=1e-5)


TERM = "observations.joint_pos_rel"


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("action_filter", 0.5, "no key 'action_filter'.* may change the action"),
        ("observations.height_scan", {"scale": [1]}, "the term 'height_scan' is none"),
        (f"{TERM}.noise", 0.1, "joint_pos_rel: there is no key 'noise'"),
        (f"{TERM}.params.period", 1, "has the parameter period"),
        (f"{TERM}.params.bias", 1, "no key 'bias'"),
        (f"{TERM}.params.asset_cfg", {"joint_ids": [12]}, "joint_ids past the 12 joints"),
        (f"{TERM}.scale", [1] * 11, "scale has 11 entries instead of 12"),
        (f"{TERM}.history_length", 2, "add up to 24, but the network takes 12"),
        ("observations.velocity_commands", {"scale": None}, "base_velocity is missing"),
        ("actions.JointPositionAction.alpha", 0.9, "no key 'alpha'"),
        ("actions.JointEffortAction", {"scale": None, "offset": None}, "'JointEffortAction' is"),
        ("joint_ids_map", [0] * 12, "the motor '0' is given twice"),
        ("default_joint_pos", [0] * 11, "11 entries instead of 12"),
        ("damping", [1] * 11, "damping has 11 entries"),
        ("joint_ids_map", [15, *range(11)], "too few for motor 15, so their order is not known"),
        ("step_dt", "fast", "step_dt: input should be a valid number"),
    ],
)
def test_what_a_deploy_yaml_has_and_td3_cannot_know_stops_the_import(tmp_path, path, value, words):
    with pytest.raises(UsageError, match=words):
        translated(tmp_path, changed(LAB, path, value), robot=robot(tmp_path, SDK))
    assert not list(tmp_path.glob("out*"))


def test_gains_that_skip_missing_motors_are_in_the_motors_order(tmp_path):
    model = robot(tmp_path, [*SDK, "RL_foot_joint"])
    config = LAB | {"joint_ids_map": [*range(11), 15]}
    contract = translated(tmp_path, config, robot=model).contract
    assert (contract.action_names[-1], contract.extras["stiffness"][-1]) == ("RL_foot_joint", 31)


def test_a_commands_clip_that_would_silence_the_clock_stops_the_import(tmp_path):
    ranges = {key: [-1, 1] for key in ("lin_vel_x", "lin_vel_y", "ang_vel_z")}
    terms = {"gait_phase_my": {"scale": None, "params": {"period": 0.6}}}
    terms["velocity_commands"] = {"scale": None, "clip": [0, 1]}
    config = LAB | {"commands": {"base_velocity": {"ranges": ranges}}, "observations": terms}
    with pytest.raises(UsageError, match="gait_phase_my does not see"):
        translated(tmp_path, config, (5, 12), robot=robot(tmp_path, SDK))


def test_an_action_drives_the_joints_that_it_names_and_the_others_are_held(tmp_path, capsys):
    action = {"scale": None, "offset": None, "joint_ids": [4, 1]}
    config = changed(LAB, "actions.JointPositionAction", action)
    policy = translated(tmp_path, config, (12, 2), robot=robot(tmp_path, SDK))
    assert policy.contract.action_names[:3] == [SDK[4], SDK[0], SDK[3]]
    np.testing.assert_allclose(
        Runner(policy).step(np.full(12, 0.1)), [0, 0, *[0.1] * 10], atol=1e-7
    )
    assert "as in training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"framework": "isaacsim"}, "no key 'framework'"),
        ({"observations": ["ang_vel_world"]}, "'ang_vel_world' is none.*Did you mean 'ang_vel'"),
        ({"observations": ["ang_vel", "dof_pos"]}, "ang_vel_scale is missing"),
        ({"observations": ["RoboMimic_Deploy/phase"]}, "length of its motion"),
        ({"observations_history": [0, 1]}, "priority is missing"),
        ({"num_observations": 6}, "num_observations is 6, but its terms have 5"),
        ({"rl_kp": [30, 30]}, "a wheel has an rl_kp"),
        ({"joint_mapping": [0, 2]}, "joint_mapping points past"),
        ({"joint_mapping": [0, 0]}, "'wheel' is given twice"),
    ],
)
def test_what_an_rl_sar_config_has_and_td3_cannot_know_stops_the_import(tmp_path, changes, words):
    with pytest.raises(UsageError, match=words):
        rl_sar(tmp_path, **changes)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no keys"),
        ("kps: [1, 2\nkds: 3", "line 2"),
        ("kps: 1\nkps: 2", "line 2: the key 'kps' is given twice"),
        ("a: &a {b: 1}\nkps: {<<: *a}", "a key is no plain name"),
        ("kps: !!python/object/apply:os.mkdir [ran]", "runs no code"),
        ("kps: !!python/name:os.system", "runs no code"),
        ("kps: !!python/object/apply:builtins.slice [0, 3, null]", "must be of all joints"),
        ("lr: 0.1", "has the keys 'lr', and is no deploy config"),
        ("go2: {num_of_dofs: 12}", "this is a robot's base.yaml"),
        ("go2/x: {observations: []}", "builds on the base.yaml of 'go2'"),
        (yaml.dump(GYM | {"num_obs": 45}), "makes 47 for 12 joints"),
        (BOMB + "kps: *a60", "no key 'a0'"),
        ("kps: " + "[" * 9000, "not valid YAML"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda each: each[:20],
)
def test_a_file_that_is_no_such_config_is_named(tmp_path, monkeypatch, text, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words):
        translated(tmp_path, text)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_gives_the_same_policy(tmp_path, encoding):
    model, text = robot(tmp_path, SDK), yaml.dump(LAB)
    clean = translated(tmp_path, text, robot=model).path.read_bytes()
    text = text.replace("\n", "\r\n").replace("0.02", "2e-2")
    other = translated(tmp_path, text.encode(encoding), name="DEPLOY.YML", robot=model)
    assert other.path.read_bytes() == clean
