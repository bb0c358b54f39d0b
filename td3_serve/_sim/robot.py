"""A simulated robot: the sensors that a policy's terms name, and motors for its actions."""

import math
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from td3_serve._core import Contract
from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_serve._sim.binding import Binding, bind
from td3_serve._sim.ground import add_floor, put_down
from td3_serve._sim.model import errors_of, joint_range
from td3_serve._sim.motors import Motors
from td3_serve._sim.scenery import dress

_STANDING_KEYFRAMES = ("home", "stand", "init_state")
_START_SPREAD = 0.05  # radians, or a tenth of it in metres for a slide
_SLIDE = int(mujoco.mjtJoint.mjJNT_SLIDE)
_MOST_SUBSTEPS = 100_000
# Where each kind lies among the base's readings, which come after `qpos` and `qvel`.
_READINGS = {
    "angular_velocity": [0, 1, 2],
    "linear_velocity": [3, 4, 5],
    "gravity": [6, 7, 8],
    "velocity_command": [9, 10, 11],
    "wxyz": [12, 13, 14, 15],
    "xyzw": [13, 14, 15, 12],
}


def _starting_state(
    model: Any, contract: Contract, binding: Binding, seed: int | None
) -> Any | None:
    """At rest in the policy's default pose, on the ground. None if there is no ground."""
    data = mujoco.MjData(model)
    keys = {model.key(i).name: i for i in range(model.nkey)}
    if name := next(filter(keys.__contains__, _STANDING_KEYFRAMES), None):
        data.qpos[:] = model.key_qpos[keys[name]]
    offsets = np.random.default_rng(seed or 0).uniform(-1, 1, contract.action_size)
    offsets *= _START_SPREAD * (seed is not None)
    for drive, default, offset in zip(binding.drives, contract.safe_action, offsets, strict=True):
        if drive.joint is not None:
            place = model.jnt_qposadr[drive.joint]
            position = default if drive.kind == "joint_position" else data.qpos[place]
            position += offset / (10 if model.jnt_type[drive.joint] == _SLIDE else 1)
            data.qpos[place] = np.clip(position, *joint_range(model, drive.joint))
    if binding.free_joint is not None and not put_down(model, data, binding.free_joint):
        return None
    mujoco.mj_forward(model, data)
    return data


def _sources(model: Any, contract: Contract, binding: Binding) -> NDArray[np.intp]:
    """For each element of the observation, its place in `qpos`, `qvel` and the base's readings."""
    sources = np.empty(contract.observation_size, int)
    for term, place in contract.observation_terms.items():
        kind = contract.observation_kinds[term]
        if kind == "joint_position":
            sources[place] = model.jnt_qposadr[binding.term_joints[term]]
        elif kind == "joint_velocity":
            sources[place] = model.nq + model.jnt_dofadr[binding.term_joints[term]]
        else:
            form = contract.quaternions.get(term, kind)
            sources[place] = model.nq + model.nv + np.array(_READINGS[form])
    return sources


class Robot:
    """Each period, `observe` and give the action to `motors.command`. Then `step` the physics."""

    def __init__(
        self, path: Path, contract: Contract, seed: int | None = None, is_drawn: bool = False
    ) -> None:
        """`seed` moves the starting pose a little. `is_drawn` adds what a picture needs."""
        self.notes: list[str] = []
        with errors_of(path):
            spec = mujoco.MjSpec.from_file(str(path))
            model = spec.compile()
            binding = bind(model, contract)
            if (data := _starting_state(model, contract, binding, seed)) is None:
                add_floor(spec)
                self.notes.append("The model has no ground under the robot, so it got a floor")
            if is_drawn:
                dress(spec, model, binding)
            if is_drawn or data is None:
                model = spec.compile()
                data = _starting_state(model, contract, binding, seed)
        if data is None:
            raise UsageError(
                f"the robot of {path} cannot stand, since none of its geoms collides with a floor. "
                "Give its feet a `contype` or a `conaffinity`"
            )
        self.model, self.data, self.binding = model, data, binding
        self.is_mobile = binding.free_joint is not None
        self.substeps = self._fit_timestep(contract.period or 0)
        self.timestep: float = model.opt.timestep
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)  # nothing reads them
        self.motors = Motors(model, data, contract, binding)
        self.notes += self.motors.notes
        self._warnings = data.warning.number  # a view of their counts
        self.command = np.zeros(3)  # x and y in m/s, yaw in rad/s
        self._twist, self._sources = np.zeros(6), _sources(model, contract, binding)

    def _fit_timestep(self, period: float) -> int:
        """Shortens it until it divides the period, and gives the physics steps in a period."""
        own = float(self.model.opt.timestep)
        if not 0 < period / own <= _MOST_SUBSTEPS:
            raise UsageError(
                f"the model's timestep of {own:g} s does not suit the policy's period of "
                f"{period:g} s. Give the model one that is at least 1/{_MOST_SUBSTEPS:,} of it"
            )
        substeps = math.ceil(period / own * (1 - 1e-6))
        self.model.opt.timestep = period / substeps
        if not math.isclose(own, period / substeps, rel_tol=1e-5):
            self.notes.append(
                f"The timestep is {period / substeps:.4g} s, since the model's {own:g} s does not "
                f"divide the policy's period of {period:g} s"
            )
        return substeps

    def observe(self) -> Floats:
        """In the order of the policy. It also updates `position`, `velocity` and the frames."""
        model, data, base = self.model, self.data, self.binding.base
        # A step leaves these as they were before it.
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_comVel(model, data)
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, base, self._twist, 1)
        readings = self._twist, -data.xmat[base, 6:], self.command, data.xquat[base]
        state: Floats = np.concatenate((data.qpos, data.qvel, *readings), dtype=np.float32)
        return state[self._sources]

    @property
    def position(self) -> Doubles:
        """Of the base, in the plane."""
        return np.array(self.data.xpos[self.binding.base, :2])

    @property
    def velocity(self) -> Doubles:
        """x, y and yaw, in the base's frame."""
        return self._twist[[3, 4, 2]]

    def divergence(self) -> str | None:
        """In MuJoCo's words. It has then reset the state or dropped contacts, and would go on."""
        mujoco.mj_checkPos(self.model, self.data)
        mujoco.mj_checkVel(self.model, self.data)
        for kind in self._warnings.nonzero()[0]:
            return str(mujoco.mju_warningText(kind, self.data.warning[kind].lastinfo))
        return None

    def step(self) -> bool:
        """One physics step. Whether one of the policy's motors was at its limit."""
        is_saturated = self.motors.apply()
        mujoco.mj_step(self.model, self.data)
        return is_saturated or self.motors.is_servo_saturated()
