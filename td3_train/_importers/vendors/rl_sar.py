"""rl_sar's config.yaml of a policy, over the base.yaml of its robot."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from td3_serve._shared.errors import UsageError, did_you_mean
from td3_train._importers.vendors.translation import (
    LAST_ACTION,
    TRACKS_A_MOTION,
    Row,
    Translation,
    before_scale,
    guarding_wheels,
    sensor,
    uniform,
)
from td3_train._importers.vendors.yaml_file import (
    LONGEST,
    Indices,
    Numbers,
    Positive,
    VendorTable,
    read_yaml,
)
from td3_train._spec.schema import Name, Number

_PHASE = "RoboMimic_Deploy/phase"
# The seconds that a motion takes are in the vendor's code, by the policy's name.
_MOTIONS = {"g1/robomimic/charleston": 18.0}


class _Config(VendorTable):
    dt: Positive
    decimation: int
    num_of_dofs: int
    joint_names: Annotated[list[Name], LONGEST]
    joint_mapping: Indices
    wheel_indices: Indices = Field([])
    default_dof_pos: Numbers
    rl_kp: Numbers
    rl_kd: Numbers
    torque_limits: Numbers | None = None
    action_scale: Numbers
    clip_actions_lower: Numbers = Field([])
    clip_actions_upper: Numbers = Field([])
    observations: Annotated[list[Name], LONGEST]
    num_observations: int | None = None
    observations_history: Indices = Field([])
    observations_history_priority: Literal["time", "term"] | None = None
    clip_obs: Positive
    lin_vel_scale: Number | None = None
    ang_vel_scale: Number | None = None
    dof_pos_scale: Number | None = None
    dof_vel_scale: Number | None = None
    commands_scale: Numbers | None = None
    # For getting up, for ROS, and for the terms that follow a motion file.
    fixed_kp: Any = None
    fixed_kd: Any = None
    model_name: Any = None
    joint_controller_names: Any = None
    waist_joint_indices: Any = None
    motion_file: Any = None


def recognises(config: Row) -> bool:
    marks = {"observations", "num_of_dofs"}
    return any(isinstance(table, dict) and marks & table.keys() for table in config.values())


def _merged(config: Row, path: Path) -> tuple[str, Row]:
    """The policy's name, such as go2/himloco, is also its folder."""
    if len(config) > 1:
        raise UsageError("it has several policies. Keep one in a copy")
    ((name, own),) = config.items()
    if "observations" not in own:
        raise UsageError("this is a robot's base.yaml. Name the config.yaml of one of its policies")
    robot, *rest = name.split("/")
    folders = list(path.absolute().parents[: max(len(rest), 1) + 1])
    for file in (folder / "base.yaml" for folder in folders):
        if file.is_file() and isinstance(base := read_yaml(file).get(robot), dict):
            return name, base | own
    if "joint_names" not in own:
        raise UsageError(
            f"it builds on the base.yaml of {robot!r}, which is not in {folders[-1]}. "
            "Copy the robot's whole folder"
        )
    return name, own


def _action(config: _Config) -> Row:
    count, wheels = config.num_of_dofs, config.wheel_indices
    lists = "joint_mapping", "default_dof_pos", "rl_kp", "rl_kd", "action_scale", "torque_limits"
    config.expect_lengths(count, *lists)
    for key, end in (("joint_mapping", len(config.joint_names)), ("wheel_indices", count)):
        if max(getattr(config, key), default=0) >= end:
            raise UsageError(f"{key} points past the {end} joints")
    if any(config.rl_kp[wheel] for wheel in wheels):
        raise UsageError("a wheel has an rl_kp, so it would be sent both a position and a speed")
    extras = {"stiffness": config.rl_kp, "damping": config.rl_kd}
    extras |= {"torque_limit": config.torque_limits} if config.torque_limits else {}
    action = {
        "names": [config.joint_names[i] for i in config.joint_mapping],
        "kind": uniform(f"joint_{'velocity' if i in wheels else 'position'}" for i in range(count)),
        "scale": uniform(config.action_scale),
        "offset": [0 if i in wheels else each for i, each in enumerate(config.default_dof_pos)],
    }
    if config.clip_actions_lower and config.clip_actions_upper:
        config.expect_lengths(count, "clip_actions_lower", "clip_actions_upper")
        ends = zip(config.clip_actions_lower, config.clip_actions_upper, strict=True)
        action["raw_clip"] = uniform(ends)
    return action | {"extras": {name: uniform(each) for name, each in extras.items()}}


def _term(name: str, config: _Config) -> tuple[Row, int]:
    """With its size."""
    count = config.num_of_dofs
    known: dict[str, tuple[Row, int]] = {
        "lin_vel": (sensor("linear_velocity"), 3),
        "ang_vel": (sensor("angular_velocity"), 3),
        "gravity_vec": (sensor("gravity"), 3),
        "commands": (sensor("velocity_command"), 3),
        "dof_pos": (sensor("joint_position", offset="action"), count),
        "dof_vel": (sensor("joint_velocity"), count),
        "actions": (dict(LAST_ACTION), count),
        # The vendor counts a step before it reads the phase.
        _PHASE: ({"name": "phase", "source": "step", "offset": -1}, 1),
    }
    for part, size in (("motion_command", 2 * count), ("motion_anchor_ori_b", 6)):
        known[f"whole_body_tracking/{part}"] = {"name": part, "size": size}, size
    if name not in known:
        raise UsageError(
            f"the term {name!r} is none that the vendor's deploy code has, so td3 cannot know what "
            f"it holds.{did_you_mean(name, known)} Write a spec in TOML for this policy"
        )
    return known[name]


def _scales(name: str, size: int, config: _Config) -> list[float]:
    if (key := f"{name}_scale") not in _Config.model_fields:
        return [1] * size
    if (scale := getattr(config, key)) is None:
        raise UsageError(f"{key} is missing")
    config.expect_lengths(size, key)
    scales = scale if isinstance(scale, list) else [scale] * size
    is_angle = name == "dof_pos"  # a wheel's means nothing, and is left at 0
    return [0 if is_angle and i in config.wheel_indices else each for i, each in enumerate(scales)]


def _history(config: _Config) -> Row:
    ages = config.observations_history
    if ages in ([], [0]):
        return {}
    if not config.observations_history_priority:
        raise UsageError("observations_history_priority is missing")
    frames: Row = {"ages": ages}
    for order, direction in (("newest_first", 1), ("oldest_first", -1)):
        if ages[::direction] == list(range(len(ages))):
            frames = {"length": len(ages), "order": order}
    layout = "by_frame" if config.observations_history_priority == "time" else "by_term"
    return {"history": frames | {"layout": layout, "fill": "zeros"}}


def translate(table: Row, path: Path, _: Any) -> Translation:
    policy, merged = _merged(table, path)
    config = _Config.of(merged)
    period, rows, frame = round(config.dt * config.decimation, 12), [], 0
    result = Translation("rl_sar", {"period": period, "action": _action(config)})
    for name in config.observations:
        row, size = _term(name, config)
        scales = _scales(name, size, config)
        if name == _PHASE:
            scales = [period / _MOTIONS.get(policy, math.inf)]
        clips = before_scale(
            (-config.clip_obs, config.clip_obs), [s or max(scales) for s in scales]
        )
        rows.append(row | {"clip": uniform(clips), "scale": uniform(scales)})
        if name == _PHASE and policy not in _MOTIONS:
            rows[-1]["scale"] = f"{period} / SECONDS"
            result.question = (
                "the length of its motion is only in the vendor's code. In the spec, give the term "
                "phase its scale: the period divided by that many seconds"
            )
        frame += size
    if config.num_observations not in (None, frame):
        raise UsageError(
            f"num_observations is {config.num_observations}, but its terms have {frame}"
        )
    if any(name.startswith("whole_body_tracking/") for name in config.observations):
        result.notes.append(TRACKS_A_MOTION)
    if "lin_vel" in config.observations:
        result.notes.append(
            "The caller gives base_lin_vel. The vendor's programs never measure it, and give zeros"
        )
    result.table |= {**_history(config), "observation": rows}
    guarding_wheels(result.table)
    return result
