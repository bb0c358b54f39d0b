"""A topic and a field of its messages, as users name them: /lowstate.motor_state[0:12].q"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from td3_serve._ros.layout import ACTION, PolicyLayout
from td3_serve._shared.errors import UsageError, did_you_mean, listing

_STEP = r"\.[A-Za-z]\w*|\[\d*:\d*\]|\[\d+(?:,\d+)*\]"
_FIELD = re.compile(rf"([\w/~-]+)((?:{_STEP})*)(?::(wxyz|xyzw))?", re.ASCII)


@dataclass(frozen=True)
class Field:
    topic: str
    # Empty where the message's type and the term's kind say what is read.
    path: str = ""
    # Of a quaternion that is a plain array.
    order: str | None = None

    def __str__(self) -> str:
        return self.topic + self.path + (f":{self.order}" if self.order else "")


def split_choice(text: str) -> tuple[str, Field]:
    name, _, field = text.partition("=")
    if not (found := _FIELD.fullmatch(field.replace(" ", ""))):
        raise UsageError(
            f"{text!r} is not TERM=TOPIC or TERM=TOPIC.FIELD, as in gyro=/imu or "
            "joint_pos=/lowstate.motor_state[0:12].q"
        )
    return name.strip(), Field(*found.groups())


def parse_choices(texts: Iterable[str], layout: PolicyLayout) -> dict[str, list[Field]]:
    """From `TERM=TOPIC` texts. A term's joints may come from several topics."""
    names, choices = [*(term.name for term in layout.terms), ACTION], dict[str, list[Field]]()
    for text in texts:
        name, field = split_choice(text)
        if name not in names:
            hint = did_you_mean(name, names) or f" There are {listing(names, 30)}."
            raise UsageError(f"{text!r} names no term.{hint}")
        choices.setdefault(name, []).append(field)
    return choices


def _members(message: Any) -> list[str]:
    """rclpy's classes list them in a method. Those of rosbags and of JSON are plain objects."""
    listed = getattr(message, "get_fields_and_field_types", None)
    return [n for n in (listed() if listed else getattr(message, "__dict__", ())) if n[0] != "_"]


def _is_array(value: Any) -> bool:
    return (
        hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, str)
    )


def _step(value: Any, step: str) -> list[Any]:
    if step[0] == ".":
        if _is_array(value):
            return [part for each in value for part in _step(each, step)]
        if not hasattr(value, step[1:]):
            raise UsageError(f"there is no field {step[1:]!r}, only {listing(_members(value), 30)}")
        return [getattr(value, step[1:])]
    if not _is_array(value):
        raise UsageError(f"{step} needs an array")
    start, colon, stop = step[1:-1].partition(":")
    places = (
        range(int(start or 0), int(stop or len(value))) if colon else map(int, start.split(","))
    )
    try:
        return [value[place] for place in places]
    except IndexError:
        raise UsageError(f"{step} is beyond the array's {len(value)} elements") from None


def follow(message: Any, path: str) -> list[Any]:
    values = [message]
    for step in re.findall(_STEP, path):
        values = [part for value in values for part in _step(value, step)]
    return values


def numbers_in(value: Any) -> list[float]:
    """Of a number, an array, a vector, a quaternion (w first) or a message with `data`."""
    if _is_array(value):
        return [number for each in value for number in numbers_in(each)]
    if hasattr(value, "__float__"):
        return [float(value)]
    if value is None:  # JSON has no NaN
        return [float("nan")]
    if hasattr(value, "data"):
        return numbers_in(value.data)
    if all(hasattr(value, axis) for axis in "xyz"):
        return [float(getattr(value, axis)) for axis in "wxyz" if hasattr(value, axis)]
    members = _members(value)
    raise UsageError(
        f"it is no number. Name one of {listing(members, 30)}" if members else "it is text"
    )
