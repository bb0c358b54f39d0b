"""Which topic each term reads, where the user has not said."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

from td3_serve._ros.fields import Field
from td3_serve._ros.layout import ACTION, PolicyLayout, PolicyTerm
from td3_serve._ros.readers import (
    JOINT_STATE,
    PATHS,
    TRAJECTORY,
    TWIST,
    TWIST_STAMPED,
    find_joint,
)
from td3_serve._shared.errors import UsageError, did_you_mean, listing

# By kind. The node subscribes to these, and in a bag they settle a choice.
USUAL_TOPICS = {
    "joint_position": "joint_states",
    "joint_velocity": "joint_states",
    "angular_velocity": "imu",
    "gravity": "imu",
    "linear_velocity": "odom",
    "velocity_command": "cmd_vel",
}
COMMAND_TOPIC = "joint_commands"
_OF_COMMANDS = re.compile(r"cmd|command|target|desired|setpoint|goal|reference|action|teleop|joy")


def without_a_kind(term: PolicyTerm) -> UsageError:
    return UsageError(
        f"the term {term.name!r} has no kind, so its topic is not known. Give it a `kind` in the "
        f"spec, or name its field as {term.name}=TOPIC.FIELD"
    )


def _are_apart(shares: Mapping[str, set[str]]) -> bool:
    return not any(one & other for one, other in combinations(shares.values(), 2))


class TopicChoice:
    """Among a bag's topics. `joints_of` gives the names that a topic's first messages have."""

    def __init__(self, types: Mapping[str, str], joints_of: Callable[[str], list[str]]) -> None:
        self._types, self.joints_of = types, joints_of

    def named(self, field: Field) -> Field:
        for topic in (field.topic, f"/{field.topic}"):
            if topic in self._types:
                return Field(topic, field.path, field.order)
        hint = did_you_mean(field.topic, self._types) or f" It has {listing(self._types, 30)}."
        raise UsageError(f"it has no message on {field.topic!r}.{hint}")

    def candidates(self, kinds: Sequence[str], of_commands: bool) -> list[str]:
        return [
            topic
            for topic, kind in self._types.items()
            if kind in kinds and bool(_OF_COMMANDS.search(topic.lower())) == of_commands
        ]

    def _with_joints(self, topics: list[str], joints: Sequence[str]) -> dict[str, set[str]]:
        found = {
            topic: {joint for joint in joints if find_joint(joint, theirs) is not None}
            for topic, theirs in zip(topics, map(self.joints_of, topics), strict=True)
        }
        return {topic: each for topic, each in found.items() if each}

    def one_of(self, topics: list[str], name: str, usual: str) -> list[Field]:
        """The usual name settles a choice, unless several robots have it in their namespaces."""
        if len(topics) > 1:
            fitting = [topic for topic in topics if re.search(f"(^|/){usual}(/data)?$", topic)]
            if len(fitting) != 1:
                raise UsageError(
                    f"{name!r} could come from {listing(topics)}. Choose with --topic {name}=TOPIC"
                )
            topics = fitting
        return list(map(Field, topics))

    def velocity_commands(self) -> list[str]:
        """A TwistStamped is just as often a measured velocity, so its name has to say so."""
        return self.candidates([TWIST, TWIST_STAMPED], True) or self.candidates([TWIST], False)

    def _candidates_for(self, term: PolicyTerm) -> list[str]:
        if term.kind == "velocity_command":
            return self.velocity_commands()
        measured = (kind for kind in PATHS[term.kind] if kind not in (TWIST, TWIST_STAMPED))
        return next(filter(None, (self.candidates([kind], False) for kind in measured)), [])

    def for_term(self, term: PolicyTerm) -> list[Field]:
        """Empty for a velocity command that was never sent."""
        if term.kind not in PATHS:
            raise without_a_kind(term)
        topics = self._candidates_for(term)
        if len(topics) > 1 and term.joints and JOINT_STATE in PATHS[term.kind]:
            shares = self._with_joints(topics, term.joints)
            if shares and _are_apart(shares):
                return list(map(Field, shares))
            topics = list(shares) or topics
        if not topics and term.kind != "velocity_command":
            kind = next(iter(PATHS[term.kind])).rpartition("/")[2]
            raise UsageError(
                f"it has no {kind} for {term.name!r}. Name a field with --topic "
                f"{term.name}=TOPIC.FIELD. Its topics are {listing(self._types, 30)}"
            )
        return self.one_of(topics, term.name, USUAL_TOPICS[term.kind])

    def for_actions(self, layout: PolicyLayout) -> list[Field]:
        """Only where joints are named: an array's order is not known."""
        joints = layout.action_names or ()
        shares = self._with_joints(self.candidates([JOINT_STATE, TRAJECTORY], True), joints)
        if _are_apart(shares) and sum(map(len, shares.values())) == len(joints):
            return list(map(Field, shares))
        whole = [topic for topic, each in shares.items() if len(each) == len(joints)]
        return self.one_of(whole, ACTION, COMMAND_TOPIC)
