"""Which joint each of a policy's actions drives, and what each element of its terms reads."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mujoco
import numpy as np

from td3_serve._core import Contract, is_damping, is_stiffness
from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._sim import actuators
from td3_serve._sim.actuators import Servo
from td3_serve._sim.model import find_joint, joint_name, joint_range, joints

JOINT_TERMS = ("joint_position", "joint_velocity")
_FREE = int(mujoco.mjtJoint.mjJNT_FREE)


@dataclass(frozen=True)
class Drive:
    """How one action reaches the robot."""

    kind: str
    joint: int | None  # None for a gripper that is the control of a tendon's actuator
    servo: Servo | None
    # If not, the model's own servo gets the action.
    has_policy_gains: bool


@dataclass(frozen=True)
class Binding:
    drives: list[Drive]
    term_joints: dict[str, list[int]]
    base: int  # a body
    free_joint: int | None


def gain_name(extras: Mapping[str, Any], is_gain: Callable[[str], bool]) -> str | None:
    return next(filter(is_gain, extras), None)


def _chain(model: Any, body: int) -> list[int]:
    """The bodies from the world down to this one."""
    chain = [int(body)]
    while chain[-1]:
        chain.append(int(model.body_parentid[chain[-1]]))
    return chain[::-1]


class _Binder:
    """It goes on after a problem, so that all are named at once."""

    def __init__(self, model: Any, contract: Contract) -> None:
        self._model, self._contract = model, contract
        self._find = cache(partial(find_joint, model))
        self._actuators = actuators.actuators_by_joint(model)
        self._tendons = actuators.tendon_actuators(model)
        self._problems: list[str] = []
        self._missing: dict[str, None] = {}

    def _joint(self, name: str) -> int | None:
        if (joint := self._find(name)) is None:
            self._missing[name] = None
        return joint

    def _term_joints(self, term: str, place: slice) -> list[int]:
        elements = (self._contract.observation_names or [])[place]
        names = [element.removeprefix(f"{term}.") for element in elements]
        if all(name.isdigit() and self._find(name) is None for name in names):
            self._problems.append(
                f"The term {term!r} does not name its joints. In the spec, give it `names`: a "
                'list, or "action"'
            )
            return []
        return [joint for joint in map(self._joint, names) if joint is not None]

    def _terms(self) -> dict[str, list[int]]:
        terms, kinds = self._contract.observation_terms, self._contract.observation_kinds
        if not terms:
            self._problems.append(
                "The observation has no terms. In the spec, list each under [[observation]], with "
                "its `kind`"
            )
        if unknown := [term for term in terms if term not in kinds]:
            self._problems.append(
                f"Terms without a kind: {listing(unknown, 30)}. In the spec, give each a `kind` "
                "(joint_position, joint_velocity, angular_velocity, linear_velocity, gravity or "
                "velocity_command), or a `source` if no sensor gives it"
            )
        return {t: self._term_joints(t, terms[t]) for t in terms if kinds.get(t) in JOINT_TERMS}

    def _check_gripper(self, action: int, name: str, reach: tuple[float, float]) -> None:
        """A gripper has no unit. Its bounds tell a position from a command such as -1 to 1."""
        low, high = self._contract.action_low[action], self._contract.action_high[action]
        if not np.isfinite([low, high, *reach]).all():
            return
        width = reach[1] - reach[0]
        if low < reach[0] - width / 2 or high > reach[1] + width / 2 or high - low < width / 10:
            self._problems.append(
                f"The gripper {name!r} goes from {low:g} to {high:g}, and the model's from "
                f"{reach[0]:g} to {reach[1]:g}. In the spec, give the action a `scale` and an "
                "`offset` that lead to the model's units"
            )

    def _drive(self, action: int, name: str, kind: str) -> Drive | None:
        model, extras = self._model, self._contract.extras
        if kind == "gripper" and self._find(name) is None:
            for actuator in self._tendons:
                if model.actuator(actuator).name == name:
                    self._check_gripper(action, name, actuators.control_range(model, actuator))
                    return Drive(kind, None, Servo(actuator, 1, 0, 0, 0), False)
        if (joint := self._joint(name)) is None:
            return None
        if kind == "gripper":
            self._check_gripper(action, name, joint_range(model, joint))
        if kind == "joint_torque":
            return Drive(kind, joint, None, True)
        takes_speed = kind == "joint_velocity"
        servo = actuators.first_servo(model, self._actuators.get(joint, []), takes_speed)
        if takes_speed or kind == "gripper":  # a 0 here fills up the other joints' list
            gain = gain_name(extras, is_damping if takes_speed else is_stiffness)
            return Drive(kind, joint, servo, gain is not None and bool(extras[gain][action]))
        has_stiffness = gain_name(extras, is_stiffness) is not None
        has_damping = gain_name(extras, is_damping) is not None
        return Drive(kind, joint, servo, has_stiffness or (has_damping and servo is not None))

    def _drives(self) -> list[Drive]:
        names, kinds = self._contract.action_names, self._contract.action_kinds
        kinds = kinds or ["unknown"] * self._contract.action_size
        if not names:
            self._problems.append(
                "The actions have no names. In the spec, give their joints as `names` under "
                "[action]"
            )
        if "unknown" in kinds:
            unknown = [n for n, kind in zip(names or (), kinds, strict=False) if kind == "unknown"]
            which = f"Actions without a kind: {listing(unknown)}"
            self._problems.append(
                f"{which if names else 'The actions have no kind'}. In the spec, give `kind` under "
                "[action]: joint_position, joint_velocity, joint_torque, delta or gripper"
            )
        found = {name: self._drive(i, name, kinds[i]) for i, name in enumerate(names or ())}
        drives = {name: drive for name, drive in found.items() if drive and drive.kind != "unknown"}
        counts = Counter(drive.joint for drive in drives.values())
        del counts[None]
        if shared := [name for name, drive in drives.items() if counts[drive.joint] > 1]:
            self._problems.append(
                f"Several actions drive one joint: {listing(shared)}. Give each a joint of its own"
            )
        for takes_speed, what, gains in (
            (False, "position", "`extras.stiffness` and `extras.damping`"),
            (True, "velocity", "`extras.damping`"),
        ):
            if bare := [
                name
                for name, drive in drives.items()
                if (drive.kind == "joint_velocity") == takes_speed
                and not (drive.has_policy_gains or drive.servo)
            ]:
                self._problems.append(
                    f"Neither the policy nor a {what} actuator of the model has gains for "
                    f"{listing(bare)}. In the spec, give {gains} under [action]"
                )
        return list(drives.values())

    def _base(self, drives: list[Drive]) -> tuple[int, int | None]:
        """The free body that carries the driven joints, or else the last body that carries all."""
        model = self._model
        driven = [drive.joint for drive in drives if drive.joint is not None]
        chains = [_chain(model, model.body_parentid[model.jnt_bodyid[joint]]) for joint in driven]
        roots = {chain[1] for chain in chains if len(chain) > 1}
        free = [j for j in np.flatnonzero(model.jnt_type == _FREE) if model.jnt_bodyid[j] in roots]
        shared = [bodies[0] for bodies in zip(*chains, strict=False) if len(set(bodies)) == 1]
        if free and len(shared) < 2:
            self._problems.append(
                "The actions' joints belong to several robots that move apart. Name those of one"
            )
        if free:
            return int(model.jnt_bodyid[free[0]]), int(free[0])
        return shared[-1] if shared else 0, None

    def _name_missing_joints(self, taken: set[int | None]) -> None:
        spare = [joint_name(self._model, j) for j in joints(self._model) if j not in taken]
        hint = did_you_mean(next(iter(self._missing)), spare) * (len(self._missing) == 1)
        offer = f" The model's other joints are {listing(spare, 40)}" if spare else ""
        self._problems.append(
            f"No single hinge or slide of the model is named {listing(self._missing, 40)}. Use the "
            f"policy's own robot, or change the spec's `names`.{hint or offer}".removesuffix(".")
        )

    def bind(self) -> Binding:
        if self._contract.period is None:
            self._problems.append("The policy has no period. In the spec, give `period` in seconds")
        term_joints, drives = self._terms(), self._drives()
        base = self._base(drives)
        if self._missing:
            self._name_missing_joints({drive.joint for drive in drives})
        if self._problems:
            lines = "".join(f"\n- {problem}" for problem in self._problems)
            raise UsageError(f"the policy cannot be bound to the model:{lines}")
        return Binding(drives, term_joints, *base)


def bind(model: Any, contract: Contract) -> Binding:
    return _Binder(model, contract).bind()
