"""The node's inputs."""

import importlib
import re
from collections.abc import Sequence
from typing import Any

from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data

from td3_serve._ros.fields import Field, parse_choices
from td3_serve._ros.layout import ACTION, PolicyLayout, PolicyTerm
from td3_serve._ros.readers import JOINT_STATE
from td3_serve._ros.sensors import Sensors
from td3_serve._ros.topics import COMMAND_TOPIC, USUAL_TOPICS, without_a_kind
from td3_serve._shared.errors import UsageError, listing


class Subscriptions:
    """A topic's type is its publisher's, so a term is bound once that has been discovered."""

    def __init__(
        self, node: Any, layout: PolicyLayout, sensors: Sensors, choices: Sequence[str]
    ) -> None:
        self._node, self._sensors = node, sensors
        chosen = parse_choices(choices, layout)
        if ACTION in chosen.keys() - {term.name for term in layout.terms}:
            raise UsageError(f"to publish elsewhere, remap: -r {COMMAND_TOPIC}:=TOPIC")
        # By the topic's resolved name. Only the name as given may be remapped again.
        self.waiting: dict[str, list[tuple[PolicyTerm, Field]]] = {}
        self._given: dict[str, str] = {}
        self._frames_topic = node.resolve_topic_name("/tf_static")
        for term in layout.terms:
            if term.name not in chosen and term.kind not in USUAL_TOPICS:
                raise without_a_kind(term)
            for field in chosen.get(term.name) or [Field(USUAL_TOPICS[term.kind])]:
                self._given[topic := node.resolve_topic_name(field.topic)] = field.topic
                source = Field(topic, field.path, field.order)
                self.waiting.setdefault(topic, []).append((term, source))
        # For each sensor's topic, the lists of joints that its messages have had.
        self._joint_lists: dict[str, set[tuple[str, ...]]] = {}
        self.problems: dict[str, str] = {}
        self.waiting[self._frames_topic] = []
        self._given[self._frames_topic] = "/tf_static"

    def _type_of(self, topic: str) -> str | None:
        types = {each.topic_type for each in self._node.get_publishers_info_by_topic(topic, False)}
        if len(types) > 1:
            raise UsageError(f"its publishers have the types {listing(sorted(types))}")
        return types.pop() if types else None

    def _subscribe(self, topic: str, name: str) -> None:
        kind, node = _message_class(name), self._node
        if topic == self._frames_topic:
            kept = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
            node.create_subscription(kind, self._given[topic], self._sensors.frames.add, kept)
            del self.waiting[topic]
            return
        for term, source in self.waiting[topic]:
            self._sensors.bind(term, source, name)

        lists = set[tuple[str, ...]]()
        if any(term.kind != "velocity_command" for term, _ in self.waiting[topic]):
            self._joint_lists[topic] = lists

        def receive(message: Any) -> None:
            lists.add(tuple(message.name) if name == JOINT_STATE else ())
            self._sensors.receive(topic, node.get_clock().now().nanoseconds / 1e9, message)

        # Best effort takes messages from either kind of publisher.
        node.create_subscription(kind, self._given[topic], receive, qos_profile_sensor_data)
        node.get_logger().info(f"{listing(t.name for t, _ in self.waiting.pop(topic))}: {topic}")

    def discover(self) -> None:
        for topic in list(self.waiting):
            try:
                if name := self._type_of(topic):
                    self._subscribe(topic, name)
                self.problems.pop(topic, None)
            except UsageError as error:
                self.problems[topic] = f"{topic}: {error}"

    def doubled(self) -> list[str]:
        """Several publishers may share a sensor's topic only if each has joints of its own."""
        return [
            f"{topic} has {count} publishers of the same readings"
            for topic, lists in self._joint_lists.items()
            if (count := self._node.count_publishers(topic)) > len(lists) > 0
        ]

    def missing(self) -> list[str]:
        """The sensors' topics that have not been found. Nobody need send a velocity command."""
        return [
            self.problems.get(topic, f"nothing publishes {topic}")
            for topic, terms in self.waiting.items()
            if topic in self.problems or any(term.kind != "velocity_command" for term, _ in terms)
        ]


def _message_class(name: str) -> Any:
    if parts := re.fullmatch(r"([a-z]\w*)/msg/([A-Z]\w*)", name, re.ASCII):
        try:
            return getattr(importlib.import_module(f"{parts[1]}.msg"), parts[2])
        except (ImportError, AttributeError):
            pass
    raise UsageError(f"its type {name} is not installed. Source the workspace that has it")
