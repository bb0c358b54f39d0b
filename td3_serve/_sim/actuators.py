"""What a model's actuators can do for a joint: their torque limits, and their own control."""

import math
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from td3_serve._sim.model import driven_joints

_GAIN, _BIAS, _DYNAMICS = mujoco.mjtGain, mujoco.mjtBias, mujoco.mjtDyn
FILTERS = int(_DYNAMICS.mjDYN_FILTER), int(_DYNAMICS.mjDYN_FILTEREXACT)


@dataclass(frozen=True)
class Servo:
    """An actuator that takes a position or a speed: its control is `scale * target + offset`."""

    actuator: int
    scale: float
    offset: float
    # At the joint, through the gear.
    stiffness: float
    damping: float


def _is_enabled(model: Any, actuator: int) -> bool:
    group = int(model.actuator_group[actuator])
    return not (0 <= group <= 30 and model.opt.disableactuator >> group & 1)


def actuators_by_joint(model: Any) -> dict[int, list[int]]:
    """Those that the model has not switched off."""
    found: dict[int, list[int]] = {}
    for actuator, joint in driven_joints(model).items():
        if _is_enabled(model, actuator):
            found.setdefault(joint, []).append(actuator)
    return found


def tendon_actuators(model: Any) -> dict[int, set[int]]:
    """Each actuator that pulls a tendon, and the joints of that tendon if it is a fixed one."""
    found = {}
    for actuator in np.flatnonzero(model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_TENDON)):
        tendon = model.actuator_trnid[actuator, 0]
        wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
        is_joint = model.wrap_type[wraps] == int(mujoco.mjtWrap.mjWRAP_JOINT)
        found[int(actuator)] = set(model.wrap_objid[wraps[is_joint]].tolist())
    return found


def gear_of(model: Any, actuator: int) -> float:
    return float(model.actuator_gear[model.actuator_outadr[actuator], 0])


def control_range(model: Any, actuator: int) -> tuple[float, float]:
    control = model.actuator_ctrladr[actuator]
    is_clamped = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    if is_clamped and model.actuator_ctrllimited[control]:
        return model.actuator_ctrlrange[control, 0], model.actuator_ctrlrange[control, 1]
    return -math.inf, math.inf


def servo_of(model: Any, actuator: int, takes_speed: bool) -> Servo | None:
    """None unless the actuator follows a target of that kind by itself."""
    if model.actuator_biastype[actuator] != _BIAS.mjBIAS_AFFINE:
        return None
    gear, gain = gear_of(model, actuator), model.actuator_gainprm[actuator, 0]
    constant, kp, kv = model.actuator_biasprm[actuator, :3] * [1, -1, -1]
    gains = kp * gear**2, kv * gear**2
    if model.actuator_gaintype[actuator] == _GAIN.mjGAIN_PID:
        inputs, known = int(model.actuator_ctrlspec[actuator]), mujoco.mjtCtrlInput
        first = int(known.mjINPUT_VEL if takes_speed else known.mjINPUT_POS)
        return Servo(actuator, gear, 0, *gains) if inputs & -inputs == first else None
    if model.actuator_gaintype[actuator] != _GAIN.mjGAIN_FIXED or not gain:
        return None
    # An `intvelocity` is a position servo whose control is the speed of its target.
    integrates = model.actuator_dyntype[actuator] == _DYNAMICS.mjDYN_INTEGRATOR
    if kp > 0 and integrates == takes_speed:
        return Servo(actuator, kp * gear / gain, 0 if integrates else -constant / gain, *gains)
    if takes_speed and kv > 0 and not (kp or integrates):
        return Servo(actuator, kv * gear / gain, -constant / gain, *gains)
    return None


def first_servo(model: Any, actuators: list[int], takes_speed: bool) -> Servo | None:
    return next(filter(None, (servo_of(model, each, takes_speed) for each in actuators)), None)


def _torque_range(model: Any, actuator: int) -> list[float]:
    forces, gear = np.array([-np.inf, np.inf]), gear_of(model, actuator)
    is_motor = (
        model.actuator_gaintype[actuator] == _GAIN.mjGAIN_FIXED
        and model.actuator_biastype[actuator] == _BIAS.mjBIAS_NONE
    )
    if is_motor:  # only a motor's control is a force
        gain = model.actuator_gainprm[actuator, 0]
        forces = gain * np.array(control_range(model, actuator)) if gain else np.zeros(2)
    if model.actuator_forcelimited[actuator]:
        forces = forces.clip(*model.actuator_forcerange[actuator])
    return sorted(gear * forces) if gear else [0, 0]


def torque_limits(model: Any, joint: int, actuators: list[int]) -> tuple[float, float]:
    """The least and the greatest torque, or force on a slide, that the joint can be given."""
    ranges = [_torque_range(model, each) for each in actuators] or [[-np.inf, np.inf]]
    limits = np.sum(ranges, axis=0)
    if model.jnt_actfrclimited[joint]:
        limits = limits.clip(*model.jnt_actfrcrange[joint])
    return limits[0], limits[1]


def has_dynamics(model: Any, actuator: int) -> bool:
    """Whether there is more to it than gains and limits: a filter, a delay, a muscle."""
    return bool(
        model.actuator_dyntype[actuator] != _DYNAMICS.mjDYN_NONE
        or model.actuator_delay[actuator]
        or model.actuator_gaintype[actuator] not in (int(_GAIN.mjGAIN_FIXED), int(_GAIN.mjGAIN_PID))
    )


def switch_off(model: Any, actuator: int) -> None:
    """Its armature and its passive damping stay."""
    model.actuator_forcelimited[actuator] = True
    model.actuator_forcerange[actuator] = 0
