"""How a term's numbers, or the actions, are taken from one message."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._ros import rotations
from td3_serve._ros.fields import Field, follow, numbers_in
from td3_serve._ros.layout import PolicyLayout, PolicyTerm
from td3_serve._ros.rotations import StaticFrames
from td3_serve._shared.errors import UsageError
from td3_serve._shared.kinds import plain_name
from td3_serve._shared.observation import Doubles

JOINT_STATE, IMU = "sensor_msgs/msg/JointState", "sensor_msgs/msg/Imu"
TWIST, TWIST_STAMPED = "geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"
ODOMETRY, TRAJECTORY = "nav_msgs/msg/Odometry", "trajectory_msgs/msg/JointTrajectory"
STATIC_FRAMES = "tf2_msgs/msg/TFMessage"

# For each kind, the types that have it and where, with the better first.
PATHS = {
    "joint_position": {JOINT_STATE: ".position"},
    "joint_velocity": {JOINT_STATE: ".velocity"},
    "angular_velocity": {
        IMU: ".angular_velocity",
        ODOMETRY: ".twist.twist.angular",
        TWIST_STAMPED: ".twist.angular",
        TWIST: ".angular",
    },
    "linear_velocity": {
        ODOMETRY: ".twist.twist.linear",
        TWIST_STAMPED: ".twist.linear",
        TWIST: ".linear",
    },
    "gravity": {IMU: ".orientation", ODOMETRY: ".pose.pose.orientation"},
    "velocity_command": {TWIST: "", TWIST_STAMPED: ".twist"},
}
# The field of a JointState that has each kind of action.
ACTION_FIELDS = {
    "joint_position": "position",
    "gripper": "position",
    "joint_velocity": "velocity",
    "joint_torque": "effort",
}
_TRAJECTORY_FIELDS = {"position": "positions", "velocity": "velocities", "effort": "effort"}

Places = NDArray[np.intp]
# From a message to the elements that it has, and their values.
Reader = Callable[[Any], tuple[Places, Doubles]]


def find_joint(name: str, names: Sequence[str]) -> int | None:
    """By its own spelling, or else by the plain one. None unless exactly one fits."""
    for form in (str, plain_name):
        if found := [i for i, other in enumerate(names) if form(other) == form(name)]:
            return found[0] if len(found) == 1 else None
    return None


class JointReader:
    """By the joints' names. Several nodes may publish to one topic, each with some of them."""

    def __init__(self, joints: Sequence[str], fields: Sequence[str]) -> None:
        """`fields` has a JointState's field for each joint."""
        self._joints, self._fields = joints, fields
        self._known: dict[tuple[str, ...], list[tuple[str, Places, Places]]] = {}
        # Those that messages have named.
        self.seen: dict[str, None] = {}
        self.last_names: tuple[str, ...] = ()

    def _match(self, names: tuple[str, ...]) -> list[tuple[str, Places, Places]]:
        """For each field: our places, and the message's."""
        pairs: dict[str, list[tuple[int, int]]] = {}
        for ours, (joint, field) in enumerate(zip(self._joints, self._fields, strict=True)):
            if (theirs := find_joint(joint, names)) is not None:
                pairs.setdefault(field, []).append((ours, theirs))
        tables = {field: np.array(each) for field, each in pairs.items()}
        return [(field, table[:, 0], table[:, 1]) for field, table in tables.items()]

    def __call__(self, message: Any) -> tuple[Places, Doubles]:
        is_trajectory = hasattr(message, "points")
        self.last_names = names = tuple(message.joint_names if is_trajectory else message.name)
        if names not in self._known:
            self._known[names] = self._match(names)
            self.seen |= dict.fromkeys(names)
        places, values = [np.empty(0, np.intp)], [np.empty(0)]
        for field, ours, theirs in self._known[names]:
            if is_trajectory:
                first = message.points[:1]
                numbers = getattr(first[0], _TRAJECTORY_FIELDS[field]) if first else ()
            else:
                numbers = getattr(message, field)
            if len(numbers) == len(names):  # the type allows an empty field
                places.append(ours)
                values.append(np.asarray(numbers, float)[theirs])
        return np.concatenate(places), np.concatenate(values)


def expect_by_name(name: str, readers: Collection[Reader]) -> None:
    if len(readers) > 1 and not all(isinstance(each, JointReader) for each in readers):
        raise UsageError(f"{name!r} is given several topics, which only named joints can share")


def _sized(numbers: Sequence[float] | Doubles, *sizes: int) -> tuple[Places, Doubles]:
    if len(numbers) not in sizes:
        wanted = " or ".join(map(str, sizes))
        raise UsageError(f"it has {len(numbers)} numbers, where {wanted} are needed")
    return np.arange(len(numbers)), np.asarray(numbers, float)


def _orientation(values: list[Any], order: str | None, term: PolicyTerm) -> tuple[Places, Doubles]:
    """A quaternion with w first, or the three numbers of the gravity vector itself."""
    numbers = numbers_in(values)
    if len(numbers) == 4 and not hasattr(values[0], "w"):
        if not order:
            raise UsageError("four numbers do not show their order. Add :wxyz or :xyzw")
        numbers = [numbers[order.index(axis)] for axis in "wxyz"]
    return _sized(numbers, *([4] if term.quaternion else [3, 4]))


def _of_an_imu(message: Any, kind: str, frames: StaticFrames) -> tuple[Places, Doubles]:
    """In the base's frame. A covariance of -1 says that the IMU does not measure it."""
    field = PATHS[kind][IMU][1:]
    if getattr(message, f"{field}_covariance")[0] == -1:
        raise UsageError(f"the IMU says that it has no {field}, by a covariance of -1")
    numbers = np.array(numbers_in(getattr(message, field)))
    if (mount := frames.mount(message.header.frame_id)) is None:
        return _sized(numbers, len(numbers))
    if kind == "gravity":
        return _sized(rotations.product(numbers, rotations.inverse(mount)), 4)
    return _sized(rotations.rotated(mount, numbers), 3)


def term_reader(term: PolicyTerm, field: Field, message_type: str, frames: StaticFrames) -> Reader:
    usual = None if field.path else PATHS.get(term.kind, {}).get(message_type)
    path = field.path or usual or ""
    if message_type == JOINT_STATE and path in (".position", ".velocity", ".effort"):
        if not term.joints:
            raise UsageError(
                f"the term {term.name!r} does not name its joints. In the spec, give it `names`: "
                f'a list, or "action". Or take them by position, as in {field.topic}{path}[:]'
            )
        return JointReader(term.joints, [path[1:]] * term.size)
    if message_type == IMU and path == PATHS.get(term.kind, {}).get(IMU):
        return lambda message: _of_an_imu(message, term.kind, frames)

    def read(message: Any) -> tuple[Places, Doubles]:
        values = follow(message, path)
        if term.kind == "gravity":
            return _orientation(values, field.order, term)
        if term.kind == "velocity_command" and values and hasattr(twist := values[0], "linear"):
            return _sized([twist.linear.x, twist.linear.y, twist.angular.z], 3)
        numbers = numbers_in(values)
        if any(hasattr(each, "w") for each in values):
            if not field.order or len(numbers) != 4:
                raise UsageError(
                    "add the order in which the term takes one quaternion: :wxyz or :xyzw"
                )
            numbers = [numbers["wxyz".index(axis)] for axis in field.order]
        elif field.order:
            raise UsageError(f":{field.order} is for a Quaternion message, or a gravity term")
        return _sized(numbers, term.size)

    return read


def action_reader(layout: PolicyLayout, field: Field, message_type: str) -> Reader:
    size = len(layout.action_kinds)
    is_named = field.path in ("", ".position", ".velocity", ".effort")
    if message_type in (JOINT_STATE, TRAJECTORY) and is_named:
        if not layout.action_names:
            raise UsageError("the actions have no names, so it is not known which joint is which")
        fields = [field.path[1:] or ACTION_FIELDS.get(k, "position") for k in layout.action_kinds]
        return JointReader(layout.action_names, fields)
    return lambda message: _sized(numbers_in(follow(message, field.path)), size)


def stamp_of(message: Any) -> float | None:
    """Seconds. None if it has no header, or one that nobody has filled in."""
    stamp = getattr(getattr(message, "header", None), "stamp", None)
    return getattr(stamp, "sec", 0) + getattr(stamp, "nanosec", 0) / 1e9 or None
