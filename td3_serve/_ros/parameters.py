"""The node's parameters. They are read once, so none can change while a robot moves."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from td3_serve._ros.sensors import COMMAND_TIMEOUT
from td3_serve._shared.errors import UsageError, did_you_mean

_NUMBER, _NUMBERS = (float, int), (float, int, list)
# Each one's types, default and description.
PARAMETERS: dict[str, tuple[tuple[type, ...], Any, str]] = {
    "topics": ((list, str), [], "TERM=TOPIC or TERM=TOPIC.FIELD, for each term that needs it"),
    "joints": ((list,), [], "The commands' joints, in their order"),
    "command_type": ((str,), "joint_state", "joint_state, or array for a Float64MultiArray"),
    "command_timeout": (_NUMBER, COMMAND_TIMEOUT, "Seconds until a velocity command is zero"),
    "max_command": (_NUMBERS, None, "The largest velocity command: one number, or x, y and yaw"),
    "use_stamps": ((bool,), True, "Whether an age counts from the header's stamp, or from arrival"),
    "record": ((str,), "", "A new .td3rec file for the steps"),
    "max_age": (_NUMBER, None, "Seconds; an older message is a fault"),
    "blend_time": (_NUMBER, 0.5, "Seconds from the robot's pose to the policy's action"),
    "control_period": (_NUMBER, None, "Seconds between two commands"),
    "hold_steps": ((int,), None, "Faulty steps in a row that repeat the last action"),
    "safe_time": (_NUMBER, None, "Seconds from the last action to the safe one"),
    "max_tilt": (_NUMBER, None, "Radians"),
    "frozen_after": (_NUMBER, None, "Seconds for which a term may keep the same bits"),
    "max_change": (_NUMBERS, None, "The most that a command differs from the one before"),
    "safe_action": (_NUMBERS, None, "What a latch gives"),
    "action_low": (_NUMBERS, None, "A bound, beside the policy's own"),
    "action_high": (_NUMBERS, None, "A bound, beside the policy's own"),
}
_OF_ROS = ("use_sim_time", "start_type_description_service", "qos_overrides.")


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults. A file for all nodes may have others, but a misspelt limit must show."""
    for name, value in given.items():
        if name in PARAMETERS:
            types, _, description = PARAMETERS[name]
            if type(value) not in types:
                raise UsageError(f"the parameter {name} cannot be {value!r}. It is: {description}")
        elif hint := did_you_mean(name, PARAMETERS) * (not name.startswith(_OF_ROS)):
            raise UsageError(f"there is no parameter {name!r}.{hint}")
        elif not name.startswith(_OF_ROS):
            warnings.warn(f"the parameter {name!r} is not td3's, and has no effect", stacklevel=2)
    values = {name: given.get(name, default) for name, (_, default, _) in PARAMETERS.items()}
    if values["command_type"] not in ("joint_state", "array"):
        raise UsageError(f"command_type is joint_state or array, not {values['command_type']!r}")
    for name in ("max_age", "command_timeout"):
        if values[name] is not None and not 0 < values[name] < float("inf"):
            raise UsageError(f"{name} must be a positive number of seconds, not {values[name]}")
    limits = np.ravel(0 if values["max_command"] is None else values["max_command"])
    if limits.dtype.kind not in "if" or len(limits) not in (1, 3) or not (limits >= 0).all():
        raise UsageError("max_command is one number, or three for x, y and yaw, and none negative")
    topics = values["topics"]
    return values | {"topics": [topics] if isinstance(topics, str) else list(map(str, topics))}
