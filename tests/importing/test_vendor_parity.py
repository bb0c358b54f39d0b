"""500 steps of an imported policy against its vendor's deploy logic, in tests/vendor_loops.py."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import tomli_w
import yaml
from graphs import imported, nodes_of, normal, onnx_model, plain_actions, saved
from headers import Compiled
from real_policies import FOLDER
from robots import DEPLOY, ROBOTS, WALKS
from scipy.spatial.transform import Rotation
from vendor_loops import Limx, Reading, RlSar, UnitreeGym, UnitreeGymReal, UnitreeLab
from vendor_models import MENAGERIE, SDK, legs, robot

from td3_serve import Runner

STEPS, PERIOD, TOLERANCE = 500, 0.02, 1e-4
needs_files = pytest.mark.skipif(not DEPLOY.is_dir(), reason=f"no vendors' files in {DEPLOY}")


def trace(loop, motors, waist=None, stands_first=True):
    """Our terms and the vendor's commands at each step, on joints that lag behind their targets.

    `motors` are the joints' names by SDK number. With a `waist`, the IMU is above that motor.
    On faster joints himloco amplifies rounding a thousandfold, also in the reference alone, and
    LimX's loop limits the torque, which a spec cannot say.
    """
    random, steps = np.random.default_rng(0), []
    position, velocity = random.normal(0, 0.1, (2, len(motors)))
    # Some are past the vendors' ranges, and the slow ones are either side of standing.
    commands = random.uniform(-1.2, 1.2, (STEPS // 25, 3)) * random.choice([1, 1, 0.08], (20, 1))
    commands[0] = 0.5 * (not stands_first)
    for step in range(STEPS):
        waves = np.sin(step * PERIOD * np.array([0.4, 3, 5]) + [1, 2, 3])
        base = imu = Rotation.from_euler("ZYX", waves * [3, 0.1, 0.1])
        base_gyro = gyro = 0.3 * waves + random.normal(0, 0.1, 3)
        if waist is not None:
            turn = Rotation.from_euler("z", position[waist])
            imu, gyro = base * turn, turn.inv().apply(base_gyro + np.array([0, 0, velocity[waist]]))
        command, speed = commands[step // 25], waves[::-1]
        sent = loop(Reading(position, velocity, np.roll(imu.as_quat(), 1), gyro, command, speed))
        terms = {
            "base_ang_vel": base_gyro,
            "base_lin_vel": speed,
            "projected_gravity": base.inv().apply([0, 0, -1]),
            "orientation": np.roll(base.as_quat(), 1),
            "velocity_command": command,
            "joint_pos": dict(zip(motors, position, strict=True)),
            "joint_vel": dict(zip(motors, velocity, strict=True)),
        }
        steps.append((terms, {motors[number]: motor for number, motor in sent.items()}))
        velocity = random.normal(0, 0.3, len(motors))
        for number, motor in sent.items():
            pull = np.clip(2 * (motor.position - position[number]), -2, 2)
            velocity[number] += pull if motor.kp else np.clip(motor.velocity, -15, 15)
        position = position + PERIOD * velocity
    return steps


def observations(policy, steps):
    contract = policy.contract
    rows = np.full((len(steps), contract.observation_size), np.nan, np.float32)
    for term, place in contract.observation_terms.items():
        joints = [name.partition(".")[2] for name in contract.observation_names[place]]
        values = [terms[term] for terms, _ in steps]
        rows[:, place] = [[v[j] for j in joints] if isinstance(v, dict) else v for v in values]
    return rows


def difference(policy, steps, actions=None):
    """The largest in any motor's targets or gains. By default the actions are the runner's."""
    contract, runner = policy.contract, Runner(policy)
    if actions is None:
        actions = np.array([runner.step(row) for row in observations(policy, steps)])
    assert sorted(contract.action_names) == sorted(steps[0][1])
    assert contract.period == pytest.approx(PERIOD)
    theirs = np.array([[sent[name] for name in contract.action_names] for _, sent in steps])
    is_wheel = np.array(contract.action_kinds) == "joint_velocity"
    gains = runner.extras["stiffness"], runner.extras["damping"]
    ours = np.broadcast_arrays(actions * ~is_wheel, actions * is_wheel, *gains)
    return np.abs(np.stack(ours, axis=-1) - theirs).max()


def assert_agrees(policy, steps):
    assert difference(policy, steps) < TOLERANCE


def assert_agrees_everywhere(policy, steps):
    rows, header = observations(policy, steps), Compiled(policy, policy.path.parent)
    for actions in (None, plain_actions(policy.path, rows), np.array([*map(header.step, rows)])):
        assert difference(policy, steps, actions) < TOLERANCE


def written(path, config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.dump(config, sort_keys=False))
    return path


def random_network(folder, actions, **inputs):
    """One hidden layer, which is too weak to amplify its own last action."""
    size = sum(inputs.values())
    nodes = nodes_of(
        (f"all = Concat {' '.join(inputs)}", {"axis": 1}),
        "sums = MatMul all first",
        "hidden = Tanh sums",
        "actions = MatMul hidden second",
    )
    weights = {"first": normal(size, 32) / size**0.5 / 2, "second": normal(32, actions) / 5}
    shapes = {name: [1, each] for name, each in inputs.items()}
    return saved(onnx_model(nodes, shapes, {"actions": [1, actions]}, weights), folder / "net.onnx")


def numbers(count, low, high):
    """All different, so that any mistake in an order shows."""
    return np.random.default_rng(count).permutation(np.linspace(low, high, count)).tolist()


def shipped(name, folder):
    """The policy of a G1's walk, and its vendor's trace. These models have the SDK's order."""
    model, network, config = WALKS[name]
    motors = [joint.get("name") for joint in ElementTree.parse(ROBOTS / model).iter("joint")]
    motors = [name for name in motors if name and name != "floating_base_joint"]
    loop = (UnitreeGym if name == "gym" else UnitreeLab)(DEPLOY / config, network)
    policy = imported(network, folder / "out.onnx", spec=DEPLOY / config, robot=ROBOTS / model)
    return policy, trace(loop, motors)


@needs_files
@pytest.mark.parametrize("name", ["lab", "mjlab", "gym"])
def test_a_g1_gets_what_its_vendor_would_send(tmp_path, name):
    (assert_agrees_everywhere if name == "gym" else assert_agrees)(*shipped(name, tmp_path))


# unitree_rl_gym on the robot. The H1's SDK has no motor 9, and mixes the legs.
H1 = "right_hip_roll right_hip_pitch right_knee left_hip_roll left_hip_pitch left_knee torso"
H1 += " left_hip_yaw right_hip_yaw none left_ankle right_ankle right_shoulder_pitch"
H1 += " right_shoulder_roll right_shoulder_yaw right_elbow left_shoulder_pitch"
H1 = [f"{name}_joint" for name in H1.split()]


@pytest.mark.parametrize("imu", ["pelvis", "torso"])
def test_gyms_config_for_the_robot_maps_its_motors_and_holds_the_others(tmp_path, imu):
    config = {
        "control_dt": PERIOD,
        "imu_type": imu,
        "leg_joint2motor_idx": [8, 0, 1, 2, 11, 7, 3, 4, 5, 10],
        "kps": numbers(10, 40, 200),
        "kds": numbers(10, 1, 4),
        "default_angles": numbers(10, -0.3, 0.4),
        "arm_waist_joint2motor_idx": [6, 16, 13, 12, 15, 14],
        "arm_waist_kps": numbers(6, 50, 300),
        "arm_waist_kds": numbers(6, 1, 3),
        "arm_waist_target": [0.4, -0.2, 0.1, 0.2, 0.7, 0],
        "ang_vel_scale": 0.3,
        "dof_pos_scale": 1.5,
        "dof_vel_scale": 0.07,
        "action_scale": 0.2,
        "cmd_scale": [2, 1.5, 0.25],
        "max_cmd": [0.8, 0.5, 1.1],
        "num_actions": 10,
        "num_obs": 41,
    }
    spec, network = written(tmp_path / "h1.yaml", config), random_network(tmp_path, 10, obs=41)
    policy = imported(network, spec=spec, robot=robot(tmp_path, sorted({*H1} - {"none_joint"})))
    assert_agrees(policy, trace(UnitreeGymReal(spec, network), H1, 6 if imu == "torso" else None))


# unitree_rl_lab and unitree_rl_mjlab, on a Go2 whose model has another order than its SDK.
def term(size, history=1, clip=None, joints=None, **params):
    params |= {"asset_cfg": {"joint_ids": joints}} if joints else {}
    scale = numbers(size, -0.6, 1.7)
    return {"params": params, "scale": scale, "clip": clip, "history_length": history}


def usual(history=1, clip=None, joints=12):
    sizes = dict.fromkeys(["base_ang_vel", "projected_gravity", "velocity_commands"], 3)
    sizes |= dict.fromkeys(["joint_pos_rel", "joint_vel_rel", "last_action"], joints)
    return {name: term(size, history, clip) for name, size in sizes.items()}


def action(count, **more):
    table = {"scale": numbers(count, 0.2, 0.5), "offset": numbers(count, -0.2, 0.3), "clip": None}
    return table | {"joint_ids": None} | more


def lab(folder, terms, motors=SDK, stands_first=True, **changes):
    count = len(motors)
    ranges = {"lin_vel_x": [-0.5, 1], "lin_vel_y": [-0.3, 0.4], "ang_vel_z": [-0.7, 0.6]}
    config = {
        "joint_ids_map": [3, 0, 9, 6, 4, 1, 10, 7, 5, 2, 11, 8, 13, 12, 15, 14][:count],
        "step_dt": PERIOD,
        "stiffness": [*numbers(12, 20, 40), 0, 0, 0, 0][:count],
        "damping": numbers(count, 0.5, 2),
        "default_joint_pos": numbers(count, -0.4, 0.6),
        "commands": {"base_velocity": {"ranges": ranges}},
        "actions": {"JointPositionAction": action(count)},
        "observations": terms,
    }
    groups = {"obs": terms} if "params" in next(iter(terms.values())) else terms
    sizes = {
        name: sum(len(t["scale"]) * t["history_length"] for t in group.values() if t is not True)
        for name, group in reversed(groups.items())
    }
    spec = written(folder / "deploy.yaml", config | changes)
    network, model = random_network(folder, count, **sizes), robot(folder, MENAGERIE + motors[12:])
    steps = trace(UnitreeLab(spec, network), motors, stands_first=stands_first)
    return imported(network, spec=spec, robot=model), steps


CLIP = [-0.2, 0.3]
LAB_TERMS = {
    "gait_phase": usual() | {"gait_phase": term(2, period=0.6)},
    "gait_phase with a history": usual(3) | {"gait_phase": term(2, 4, [-0.5, 0.9], period=0.73)},
    "gait_phase_my": usual() | {"gait_phase_my": term(2, period=0.6)},
    "clips": usual(2, CLIP),
    "scale_first": {"joint_pos": term(12, 1, CLIP), "scale_first": True, **usual(2, CLIP)},
    "use_gym_history": usual(3) | {"gait_phase": term(2, 3, period=0.5), "use_gym_history": True},
    "keyboard": {"keyboard_velocity_commands": term(3), "joint_pos": term(12)},
    "joint_ids": {
        "joint_pos_rel": term(4, 2, joints=[7, 0, 11, 3]),
        "joint_vel_rel": term(3, joints=[5, 9, 1]),
    },
    "groups": {
        "now": {"scale_first": True, **usual(1, CLIP), "gait_phase": term(2, period=0.6)},
        "past": {"use_gym_history": True, "joint_pos": term(12, 4), **usual(4, [-1, 0.5])},
    },
}


@pytest.mark.parametrize("name", LAB_TERMS)
def test_each_key_of_a_deploy_yamls_terms_means_what_it_does_for_the_vendor(tmp_path, name):
    assert_agrees(*lab(tmp_path, LAB_TERMS[name]))


@pytest.mark.parametrize("stands_first", [True, False])
def test_the_history_of_gait_phase_my_starts_silent_if_the_robot_stands(tmp_path, stands_first):
    terms = usual(2) | {"gait_phase_my": term(2, 4, period=0.6)}
    assert_agrees_everywhere(*lab(tmp_path, terms, stands_first=stands_first))


def test_an_actions_clip_bounds_the_target_and_not_the_last_action(tmp_path):
    clips = [[-0.1 - i / 100, 0.05 + i / 50] for i in range(12)]
    policy, steps = lab(tmp_path, usual(), actions={"JointPositionAction": action(12, clip=clips)})
    assert_agrees(policy, steps)
    assert {motor.position for _, sent in steps for motor in sent.values()} >= {-0.1, 0.05}


def test_a_joint_velocity_action_drives_wheels(tmp_path):
    actions = {
        "JointPositionAction": action(12, joint_ids=list(range(12))),
        "JointVelocityAction": action(4, joint_ids=[12, 13, 14, 15], scale=[5, 4, 3, 2]),
    }
    terms = usual(joints=16) | {"joint_pos_rel": term(12, joints=list(range(12)))}
    wheels = [f"{leg}_foot_joint" for leg in ("FR", "FL", "RR", "RL")]
    assert_agrees(*lab(tmp_path, terms, SDK + wheels, actions=actions))


# rl_sar.
HIMLOCO = DEPLOY / "rlsar/go2/himloco"
SAR_TERMS = ["ang_vel", "gravity_vec", "commands", "dof_pos", "dof_vel", "actions"]


@pytest.fixture(scope="module")
def himloco(tmp_path_factory):
    network, spec = HIMLOCO / "himloco.pt", HIMLOCO / "config.yaml"
    policy = imported(network, tmp_path_factory.mktemp("himloco") / "out.onnx", spec=spec)
    return policy, trace(RlSar(spec, network), legs("FR", "FL", "RR", "RL"))


@needs_files
def test_himloco_gets_what_rl_sar_would_send(himloco):
    assert_agrees(*himloco)


@needs_files
@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"newest_first"', '"oldest_first"'), ('"zeros"', '"first"'), ("0.05", "0.051")],
)
def test_a_seeded_mistake_does_not_agree(tmp_path, himloco, right, wrong):
    policy, steps = himloco
    spec = policy.path.with_suffix(".spec.toml").read_text().replace(right, wrong)
    mistaken = imported(HIMLOCO / "himloco.pt", tmp_path / "out.onnx", spec=spec)
    assert difference(policy, steps) < TOLERANCE < difference(mistaken, steps)


def rl_sar(folder, network, count=5, name="rover/flat", **changes):
    motors = [f"j{number}" for number in range(count)]
    # The policy's own config overrides the last two.
    base = {"dt": 0.005, "decimation": 4, "num_of_dofs": count, "joint_names": motors}
    base |= {"wheel_indices": [], "joint_mapping": [*range(count)], "default_dof_pos": [0] * count}
    config = {
        "observations": SAR_TERMS,
        "observations_history": [],
        "observations_history_priority": "time",
        "clip_obs": 100,
        "rl_kp": numbers(count, 20, 40),
        "rl_kd": numbers(count, 0.5, 2),
        "action_scale": numbers(count, 0.1, 0.5),
        "lin_vel_scale": 1.7,
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 1.1,
        "dof_vel_scale": 0.05,
        "commands_scale": [2, 1.5, 0.25],
        "default_dof_pos": numbers(count, -0.4, 0.6),
        "joint_mapping": np.roll(range(count), 2).tolist(),
    }
    owner = name.partition("/")[0]
    written(folder / owner / "base.yaml", {owner: base})
    spec = written(folder / name / "config.yaml", {name: config | changes})
    return imported(network, folder / "out.onnx", spec=spec), trace(RlSar(spec, network), motors)


@needs_files
def test_rl_sar_sends_speeds_to_wheels_and_hides_their_angles(tmp_path):
    changes = {
        "wheel_indices": [3, 7, 11, 15],
        "observations_history": list(range(9, -1, -1)),
        "rl_kp": [140, 150, 160, 0] * 4,
        "action_scale": [0.2, 0.4, 0.5, 6] * 4,
        "default_dof_pos": [0.05, 0.9, -1.5, 0] * 4,
    }
    assert_agrees(*rl_sar(tmp_path, DEPLOY / "rlsar-l4w4.pt", 16, **changes))


def history(ages, priority):
    return {"observations_history": ages, "observations_history_priority": priority}


PHASE = {"name": "g1/robomimic/charleston", "observations": [*SAR_TERMS, "RoboMimic_Deploy/phase"]}
ACTION_CLIPS = {"clip_actions_lower": numbers(5, -0.3, 0), "clip_actions_upper": numbers(5, 0.1, 1)}
# With the size of the network's input.
SAR_KEYS = {
    "by term": (72, history([0, 1, 2], "term")),
    "by term, oldest first": (72, history([2, 1, 0], "term")),
    "odd ages": (96, history([3, 0, 7, 3], "time")),
    "odd ages by term": (72, history([1, 5, 2], "term")),
    "one old frame": (24, history([2], "time")),
    "clip_obs": (48, {"clip_obs": 0.15} | history([0, 1], "time")),
    "clip_actions": (24, ACTION_CLIPS),
    "only one of clip_actions": (24, {"clip_actions_lower": [0] * 5}),
    "lin_vel": (27, {"observations": ["lin_vel", *SAR_TERMS]}),
    "phase": (75, PHASE | history([0, 1, 2], "time") | {"clip_obs": 0.5}),
}


@pytest.mark.parametrize("name", SAR_KEYS)
def test_each_key_of_rl_sar_means_what_it_does_for_the_vendor(tmp_path, name):
    size, changes = SAR_KEYS[name]
    assert_agrees(*rl_sar(tmp_path, random_network(tmp_path, 5, obs=size), **changes))


@needs_files
def test_limxs_encoder_and_policy_are_one_file_that_sends_what_limx_would(tmp_path):
    encoder = shutil.copy(DEPLOY / "limx-tron1-encoder.onnx", tmp_path / "encoder.onnx")
    network = FOLDER / "limx-tron1-policy.onnx"
    motors = [f"{part}_{side}_Joint" for side in "LR" for part in ("abad", "hip", "knee")]
    frame = [
        {"name": "base_ang_vel", "size": 3, "scale": 0.25},
        {"name": "orientation", "quaternion": "wxyz"},
        {"name": "joint_pos", "names": "action", "offset": "action"},
        {"name": "joint_vel", "names": "action", "scale": 0.05},
        {"name": "last_action", "source": "previous_action"},
        {"name": "clock", "source": "gait_phase", "period": 0.5, "start": PERIOD},
        {"name": "gait", "source": "constant", "value": [2, 0.5, 0.5, 0.1]},
    ]
    latent = {"name": "latent", "source": "network:encoder.onnx", "input_history": 10}
    latent["inputs"] = [each["name"] for each in frame]
    spec = {
        "period": PERIOD,
        "action": {"names": motors, "raw_clip": [-100, 100], "scale": 0.25, "offset": 0},
        "history": {"length": 1, "layout": "by_frame", "order": "oldest_first", "fill": "first"},
        "observation": [latent, *frame, {"name": "velocity_command", "size": 3}],
    }
    spec["action"]["extras"] = {"stiffness": 42, "damping": 3.5}
    policy = imported(network, tmp_path / "out.onnx", spec=tomli_w.dumps(spec))
    assert_agrees_everywhere(policy, trace(Limx(encoder, network), motors))
