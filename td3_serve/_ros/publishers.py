"""The node's commands to the robot."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from rclpy.duration import Duration
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray

from td3_serve import _core
from td3_serve._ros.layout import PolicyLayout
from td3_serve._ros.readers import ACTION_FIELDS, find_joint
from td3_serve._ros.sensors import Sensors
from td3_serve._ros.topics import COMMAND_TOPIC
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Floats


def _action_order(layout: PolicyLayout, joints: Sequence[str]) -> list[int]:
    """For each command, its action."""
    names, size = layout.action_names or [], len(layout.action_kinds)
    order = [find_joint(str(joint), names) for joint in joints] if joints else list(range(size))
    found = [place for place in order if place is not None]
    if sorted(found) != list(range(size)) or len(order) != size:
        raise UsageError(
            f"joints must have each of the policy's actions once: {listing(names, 40)}"
        )
    return found


def _gain_topic(extra: str) -> str:
    if _core.is_stiffness(extra) or _core.is_damping(extra):
        return "~/stiffness" if _core.is_stiffness(extra) else "~/damping"
    return "~/extra_" + "_".join(re.findall("[A-Za-z0-9]+", extra))


class Publishers:
    """Publishes the actions, and before each the gains that go with it."""

    def __init__(
        self, node: Any, layout: PolicyLayout, sensors: Sensors, values: dict[str, Any]
    ) -> None:
        self._node, self._sensors, self._is_named = node, sensors, values["command_type"] != "array"
        order, names = _action_order(layout, values["joints"]), layout.action_names
        self.action_names = [names[i] for i in order] if names else None
        self._joints, self._is_spelt = values["joints"] or self.action_names, bool(values["joints"])
        kinds = [layout.action_kinds[i] for i in order]
        if self._is_named and not (names and set(kinds) <= ACTION_FIELDS.keys()):
            raise UsageError(
                "a JointState needs actions with names, and of the kinds joint_position, "
                "joint_velocity, joint_torque or gripper. Give them in the spec, or have plain "
                "numbers published with -p command_type:=array"
            )
        if not self._is_named and len(kinds) > 1 and names and not values["joints"]:
            raise UsageError(
                "an array does not name its joints, so give the receiver's order in the parameter "
                f"joints. The policy's is {listing(names, 40)}"
            )
        fields = [ACTION_FIELDS.get(kind, "") for kind in kinds]
        self._masks = {field: np.equal(fields, field) for field in fields}
        kind = JointState if self._is_named else Float64MultiArray
        self._publisher = node.create_publisher(kind, COMMAND_TOPIC, 1)
        self._gains: list[tuple[Any, Floats]] = []

    def add_gains(self, extras: dict[str, Floats]) -> None:
        for name, values in extras.items():
            publisher = self._node.create_publisher(Float64MultiArray, _gain_topic(name), 1)
            self._gains.append((publisher, values))

    def take_the_robots_spelling(self) -> None:
        if self.action_names and not self._is_spelt:
            seen = self._sensors.joints_seen()
            places = {name: find_joint(name, seen) for name in self.action_names}
            self._joints = [name if i is None else seen[i] for name, i in places.items()]

    def unheard(self) -> list[str]:
        publishers = [self._publisher, *(publisher for publisher, _ in self._gains)]
        silent = (each for each in publishers if not each.get_subscription_count())
        return [f"nothing subscribes to {each.topic_name}" for each in silent]

    def publish(self, action: Floats, now: Any) -> None:
        for publisher, values in self._gains:
            publisher.publish(Float64MultiArray(data=values.tolist()))
        if not self._is_named:
            self._publisher.publish(Float64MultiArray(data=action.tolist()))
            return
        fields = {f: np.where(mask, action, np.nan).tolist() for f, mask in self._masks.items()}
        message = JointState(name=self._joints, **fields)
        message.header.stamp = now.to_msg()
        self._publisher.publish(message)

    def flush(self) -> None:
        self._publisher.wait_for_all_acked(Duration(seconds=1))
