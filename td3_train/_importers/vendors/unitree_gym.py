"""unitree_rl_gym's configs, for MuJoCo and for the real robot. Its scripts fix the terms."""

from pathlib import Path
from typing import Any, Literal

from td3_serve._shared.errors import UsageError, listing
from td3_train._importers.vendors.translation import LAST_ACTION, Row, Translation, sensor, uniform
from td3_train._importers.vendors.unitree_joints import GYM_ORDERS, motor_names, names_in
from td3_train._importers.vendors.yaml_file import Indices, Numbers, Positive, VendorTable
from td3_train._spec.schema import Number, expect_distinct

# In seconds. It is in the scripts, for every robot.
_GAIT = 0.8


class _Shared(VendorTable):
    kps: Numbers
    kds: Numbers
    default_angles: Numbers
    ang_vel_scale: Number
    dof_pos_scale: Number
    dof_vel_scale: Number
    action_scale: Number
    cmd_scale: Numbers
    num_actions: int
    num_obs: int
    policy_path: Any = None


class _ForMujoco(_Shared):
    simulation_dt: Positive
    control_decimation: int
    xml_path: Any = None
    simulation_duration: Any = None
    cmd_init: Any = None


class _ForTheRobot(_Shared):
    control_dt: Positive
    leg_joint2motor_idx: Indices
    arm_waist_joint2motor_idx: Indices
    arm_waist_kps: Numbers
    arm_waist_kds: Numbers
    arm_waist_target: Numbers
    max_cmd: Numbers
    imu_type: Literal["pelvis", "torso"]
    # These say how to reach the motors.
    msg_type: Any = None
    weak_motor: Any = None
    lowcmd_topic: Any = None
    lowstate_topic: Any = None


def recognises(config: Row) -> bool:
    return not {"default_angles", "kps", "cmd_scale"}.isdisjoint(map(str.lower, config))


def _table(config: _Shared, period: float, names: list[str], **command: Any) -> Row:
    count = config.num_actions
    config.expect_lengths(count, "kps", "kds", "default_angles")
    config.expect_lengths(3, "cmd_scale")
    if config.num_obs != (usual := 3 * count + 11):
        raise UsageError(
            f"num_obs is {config.num_obs}, but the vendor's script makes {usual} for {count} "
            "joints. So this config has a script of its own, whose terms need a spec in TOML"
        )
    return {
        "period": period,
        "action": {
            "names": names,
            "kind": "joint_position",
            "scale": config.action_scale,
            "offset": config.default_angles,
            "extras": {"stiffness": uniform(config.kps), "damping": uniform(config.kds)},
        },
        "observation": [
            sensor("angular_velocity", scale=config.ang_vel_scale),
            sensor("gravity"),
            sensor("velocity_command", scale=config.cmd_scale, **command),
            sensor("joint_position", offset="action", scale=config.dof_pos_scale),
            sensor("joint_velocity", scale=config.dof_vel_scale),
            LAST_ACTION,
            # The scripts count a step before they read the clock.
            {"name": "clock", "source": "gait_phase", "period": _GAIT, "start": period},
        ],
    }


def _model_order(model: Any, count: int) -> list[str]:
    """The script takes the joints of its own model as they come. Empty if that is not known."""
    from td3_serve._sim.model import driven_joints, joints

    own = [model.joint(joint).name for joint in joints(model)]
    legs = names_in(model, [order for order in GYM_ORDERS if len(order) == count], range(count))
    if len(own) != count:  # the same robot, with its arms
        return legs if legs == [name for name in own if name in legs] else []
    is_plain = all(own) and list(driven_joints(model).values()) == joints(model)
    return own if legs == own or (is_plain and not legs) else []


def _for_mujoco(config: _ForMujoco, model: Any) -> Translation:
    count = len(config.default_angles)
    names, question = _model_order(model, count) if model else [], None
    if not names:
        names = [f"joint_{number}" for number in range(count)]
        cause = (
            f"this model does not have just {count} joints with a motor each, in one order that "
            "can be the same. Pass that model as --robot"
            if model
            else "no model was given. Pass --robot MODEL.xml"
        )
        question = (
            f"its joints are in the order of the model in its xml_path, and {cause}. Or, in the "
            "spec, put the joints' names in place of joint_0, joint_1 and so on"
        )
    period = round(config.simulation_dt * config.control_decimation, 12)
    return Translation("unitree_rl_gym", _table(config, period, names), question=question)


def _for_the_robot(config: _ForTheRobot, model: Any) -> Translation:
    legs, others = config.leg_joint2motor_idx, config.arm_waist_joint2motor_idx
    config.expect_lengths(config.num_actions, "leg_joint2motor_idx")
    config.expect_lengths(len(others), "arm_waist_kps", "arm_waist_kds", "arm_waist_target")
    config.expect_lengths(3, "max_cmd")
    expect_distinct([str(number) for number in legs + others], "the motor")
    names, question = motor_names(model, legs)
    # The vendor's stick reaches max_cmd at its end. Our command is the velocity itself.
    ends = [[-abs(most), abs(most)] for most in config.max_cmd]
    table = _table(config, config.control_dt, [names[i] for i in legs], clip=ends, range=ends)
    notes = ["velocity_command is in m/s and rad/s: the vendor's stick times max_cmd"]
    held = [i for i, number in enumerate(others) if number < len(names) and names[number]]
    if held:
        table["hold"] = {
            "names": [names[others[i]] for i in held],
            "target": uniform(config.arm_waist_target[i] for i in held),
            "extras": {
                "stiffness": [config.arm_waist_kps[i] for i in held],
                "damping": [config.arm_waist_kds[i] for i in held],
            },
        }
    if lacking := [str(number) for i, number in enumerate(others) if i not in held]:
        notes.append(
            f"The config also holds the motors {listing(lacking, 99)} still, which this model "
            "lacks. Hold them in your loop, or import with a model of the whole robot"
        )
    if config.imu_type == "torso":
        notes.append(
            "base_ang_vel and projected_gravity are the pelvis's, but this robot's IMU is in its "
            "torso. Turn its readings back by the waist's angle, and take off the waist's speed"
        )
    return Translation("unitree_rl_gym", table, notes, question)


def translate(config: Row, _: Path, model: Any) -> Translation:
    if {"control_dt", "leg_joint2motor_idx"}.isdisjoint(map(str.lower, config)):
        return _for_mujoco(_ForMujoco.of(config), model)
    return _for_the_robot(_ForTheRobot.of(config), model)
