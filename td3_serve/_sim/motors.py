"""Turns actions and gains into torques at each physics step, as a robot's motor drivers do."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from td3_serve._core import Contract, is_damping, is_stiffness
from td3_serve._shared.errors import listing
from td3_serve._shared.observation import Doubles, Floats
from td3_serve._sim import actuators
from td3_serve._sim.binding import Binding, gain_name
from td3_serve._sim.model import joint_name, joint_range, joints

# rad/s, of the critically damped spring that holds a joint. An outstretched arm sags by 0.01 rad.
_HOLD_FREQUENCY = 60
_POSITIONS = ("joint_position", "delta", "gripper")


def _passive_joints(model: Any) -> set[int]:
    """Those that a spring, a tendon or a linkage is there to move."""
    found = set(np.flatnonzero(model.jnt_stiffness).tolist())
    found.update(model.wrap_objid[model.wrap_type == int(mujoco.mjtWrap.mjWRAP_JOINT)].tolist())
    couples = model.eq_type == int(mujoco.mjtEq.mjEQ_JOINT)
    return found | {*model.eq_obj1id[couples].tolist(), *model.eq_obj2id[couples].tolist()}


def _idle_joints(model: Any, contract: Contract, binding: Binding) -> tuple[list[int], list[int]]:
    """Of the robot's joints without an action: those to hold, and those to leave free."""
    driven = {drive.joint for drive in binding.drives if drive.joint is not None}
    roots = model.body_rootid[model.jnt_bodyid]
    own_roots = {roots[joint] for joint in driven}
    own = [joint for joint in joints(model) if roots[joint] in own_roots]
    idle = [joint for joint in own if joint not in driven]
    has_motor = set(own) & actuators.actuators_by_joint(model).keys()
    if not has_motor:  # such a model does not say which joints are passive
        has_motor = set(own) - _passive_joints(model)
        if not contract.is_legged:  # what it only watches, it balances: a pole on a cart
            has_motor -= {joint for each in binding.term_joints.values() for joint in each}
    return [j for j in idle if j in has_motor], [j for j in idle if j not in has_motor]


def _integrate_damping(model: Any) -> None:
    """Makes MuJoCo take joint damping implicitly."""
    option, flags = model.opt, mujoco.mjtDisableBit
    if option.disableflags & flags.mjDSBL_DAMPER:
        for owner in ("dof", "tendon", "actuator"):
            getattr(model, f"{owner}_damping")[:] = getattr(model, f"{owner}_dampingpoly")[:] = 0
    option.disableflags &= ~(int(flags.mjDSBL_EULERDAMP) | int(flags.mjDSBL_DAMPER))
    # That step starts from the contact forces. Models made for GPUs stop the solver long before
    # those are right, and then blow up.
    option.iterations = max(option.iterations, (usual := mujoco.MjOption()).iterations)
    option.ls_iterations = max(option.ls_iterations, usual.ls_iterations)


class Motors:
    """They begin by holding the pose that `data` has.

    With the policy's gains, a joint gets `stiffness * (position - q) + damping * (speed - v) +
    torque`, within the limits of its actuators, which are switched off. Without, the action goes
    to the model's own servo.
    """

    def __init__(self, model: Any, data: Any, contract: Contract, binding: Binding) -> None:
        self._model, self.notes = model, list[str]()
        self._qpos, self._qvel, self._ctrl = data.qpos, data.qvel, data.ctrl
        self._applied, self._from_servos = data.qfrc_applied, data.qfrc_actuator
        self._actuators, drives = actuators.actuators_by_joint(model), binding.drives
        self._stiffness_name = gain_name(contract.extras, is_stiffness)
        self._damping_name = gain_name(contract.extras, is_damping)

        kinds = np.array([drive.kind for drive in drives])
        self._deltas = np.flatnonzero(kinds == "delta")
        ranges = [joint_range(model, drives[i].joint or 0) for i in self._deltas]
        self._delta_ranges = np.reshape(ranges, (-1, 2)).T

        self._hold_servos(data)
        self._targets = np.zeros(len(drives))
        for i, drive in enumerate(drives):
            if drive.joint is None and drive.servo:
                self._targets[i] = self._ctrl[model.actuator_ctrladr[drive.servo.actuator]]
            elif drive.kind in _POSITIONS:
                self._targets[i] = self._qpos[model.jnt_qposadr[drive.joint]]
        held, free = _idle_joints(model, contract, binding)
        self._prepare_servos(binding)
        self._prepare_torques(binding, held)
        self._note("Held at their starting pose, since the policy does not drive them", held)
        self._note("Left free, as passive joints", free)
        self._send(contract.extras)

    def _note(self, what: str, which: list[int]) -> None:
        if which:
            names = listing((joint_name(self._model, joint) for joint in which), 3)
            self.notes.append(f"{what}: {names}")

    def _limits(self, which: list[Any]) -> Doubles:
        """(2, joints)"""
        each = [actuators.torque_limits(self._model, j, self._actuators.get(j, [])) for j in which]
        return np.reshape(each, (-1, 2)).T.copy()

    def _hold_servos(self, data: Any) -> None:
        """With a control of 0, a position servo would pull towards 0."""
        model = self._model
        for actuator in range(model.nactuator):
            gear = actuators.gear_of(model, actuator)
            length = data.actuator_length[model.actuator_outadr[actuator]]
            if gear and (servo := actuators.servo_of(model, actuator, takes_speed=False)):
                control = servo.scale * length / gear + servo.offset
                self._ctrl[model.actuator_ctrladr[actuator]] = control
                if model.actuator_dyntype[actuator] in actuators.FILTERS:
                    data.act[model.actuator_actadr[actuator]] = control
            elif model.actuator_dyntype[actuator] == mujoco.mjtDyn.mjDYN_INTEGRATOR:
                is_servo = actuators.servo_of(model, actuator, takes_speed=True) is not None
                data.act[model.actuator_actadr[actuator]] = length * is_servo

    def _prepare_servos(self, binding: Binding) -> None:
        model, drives = self._model, binding.drives
        served = {i: d.servo for i, d in enumerate(drives) if d.servo and not d.has_policy_gains}
        self._served = np.array(list(served), int)
        self._controls = model.actuator_ctrladr[[each.actuator for each in served.values()]]
        self._scales = np.array([each.scale for each in served.values()])
        self._offsets = np.array([each.offset for each in served.values()])
        # A gripper that holds something is meant to be at its limit.
        watched = [drives[i].joint for i in served if drives[i].kind != "gripper"]
        self._servo_dofs = model.jnt_dofadr[watched]
        self._servo_low, self._servo_high = self._limits(watched) * (1 - 1e-9)

    def _prepare_torques(self, binding: Binding, held: list[int]) -> None:
        """The joints whose torque is computed here: first the policy's, then the held ones."""
        model = self._model
        drives = {i: drive for i, drive in enumerate(binding.drives) if drive.has_policy_gains}
        which = [drive.joint or 0 for drive in drives.values()] + held
        kinds = np.array([drive.kind for drive in drives.values()], str)
        self._actions = np.array(list(drives), int)
        self._is_position = np.isin(kinds, _POSITIONS)
        self._is_speed, self._is_torque = kinds == "joint_velocity", kinds == "joint_torque"
        self._is_watched = np.append(kinds != "gripper", np.zeros(len(held), bool))
        self._places, self._dofs = model.jnt_qposadr[which], model.jnt_dofadr[which]
        self._low, self._high = self._limits(which)

        servos = [drive.servo for drive in drives.values()]
        gains = [(servo.stiffness, servo.damping) if servo else (0, 0) for servo in servos]
        inertias = model.dof_M0[model.jnt_dofadr[held]]
        gains += [(each * _HOLD_FREQUENCY**2, 2 * each * _HOLD_FREQUENCY) for each in inertias]
        self._stiffness, self._damping = np.reshape(gains, (-1, 2)).T.astype(float, order="C")
        self._pull = self._stiffness * self._qpos[self._places]  # the torque at q = 0 and v = 0

        if which:
            _integrate_damping(model)
        if which and model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
            model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
            self.notes.append("The integrator is implicitfast, since damping is unstable in RK4")
        self._passive_damping = model.dof_damping[self._dofs]
        self._replace_actuators(which, len(drives))

    def _replace_actuators(self, which: list[int], driven: int) -> None:
        model = self._model
        replaced = [each for joint in which for each in self._actuators.get(joint, [])]
        tendons = actuators.tendon_actuators(model)
        replaced += [each for each, pulled in tendons.items() if pulled & set(which[:driven])]
        for actuator in replaced:
            actuators.switch_off(model, actuator)
        simplified = [
            joint
            for joint in which[:driven]
            if any(actuators.has_dynamics(model, a) for a in self._actuators.get(joint, []))
        ]
        self._note("Driven without their actuators' own filter, delay or dynamics", simplified)
        is_open = np.isinf(self._high - self._low) & self._is_watched
        self._note("The model has no torque limit for", [which[i] for i in np.flatnonzero(is_open)])

    def command(self, action: Floats, extras: Mapping[str, Floats]) -> None:
        """It stays in force until the next one."""
        deltas, before = self._deltas, self._targets
        self._targets = action.astype(float)
        if len(deltas):  # within the joint's range, or the target would wind up
            self._targets[deltas] = (before[deltas] + action[deltas]).clip(*self._delta_ranges)
        self._send(extras)

    def _send(self, extras: Mapping[str, Floats]) -> None:
        if len(self._served):
            self._ctrl[self._controls] = self._scales * self._targets[self._served] + self._offsets
        if not len(self._dofs):
            return
        actions, count = self._actions, len(self._actions)
        stiffness, damping = self._stiffness[:count], self._damping[:count]
        if self._stiffness_name:
            stiffness[:] = extras[self._stiffness_name][actions]
        if self._damping_name:
            damping[:] = extras[self._damping_name][actions]
        stiffness *= self._is_position
        gains = stiffness + damping * self._is_speed + self._is_torque
        self._pull[:count] = gains * self._targets[actions]
        self._model.dof_damping[self._dofs] = self._passive_damping + self._damping

    def apply(self) -> bool:
        """Before each physics step. Whether that puts a joint of the policy at its limit."""
        if not len(self._dofs):
            return False
        # As a torque, damping would make a light joint oscillate. So MuJoCo integrates it as the
        # joint's own, and what it will take away is added to the limited sum.
        damping = self._damping * self._qvel[self._dofs]
        wanted = self._pull - self._stiffness * self._qpos[self._places] - damping
        torque = np.minimum(np.maximum(wanted, self._low), self._high)
        self._applied[self._dofs] = torque + damping
        return bool(np.count_nonzero((torque != wanted) & self._is_watched))

    def is_servo_saturated(self) -> bool:
        """After a physics step."""
        if not len(self._servo_dofs):
            return False
        torque = self._from_servos[self._servo_dofs]
        return bool(np.count_nonzero((torque <= self._servo_low) | (torque >= self._servo_high)))
