"""Which joints Unitree's motor numbers mean. A model's own order often differs, as the Go2's."""

from collections.abc import Sequence
from typing import Any


def _both(parts: str) -> list[str]:
    return [f"{side}_{part}" for side in ("left", "right") for part in parts.split()]


_LEGS = ("FR", "FL", "RR", "RL")
_QUADRUPED = [f"{leg}_{part}" for leg in _LEGS for part in ("hip", "thigh", "calf")]
_SHOULDER = "shoulder_pitch shoulder_roll shoulder_yaw"
_G1_LEGS = _both("hip_pitch hip_roll hip_yaw knee ankle_pitch ankle_roll")
_H1_LEGS = _both("hip_yaw hip_roll hip_pitch knee ankle")
_H1_2_LEGS = _both("hip_yaw hip_pitch hip_roll knee ankle_pitch ankle_roll")
_ARMS = _both(f"{_SHOULDER} elbow wrist_roll wrist_pitch wrist_yaw")
_OLDER_ARMS = _both(f"{_SHOULDER} elbow_pitch elbow_roll wrist_pitch wrist_yaw")
_H1 = [
    *(f"{side}_{part}" for side in ("right", "left") for part in ("hip_roll", "hip_pitch", "knee")),
    *("torso", "left_hip_yaw", "right_hip_yaw", "(no motor)", "left_ankle", "right_ankle"),
    *(f"{side}_{part}" for side in ("right", "left") for part in f"{_SHOULDER} elbow".split()),
]

# By motor number. The H1-2 has two entries, since its models name the arms in two ways.
SDK_ORDERS = [
    [*_G1_LEGS, "waist_yaw", "waist_roll", "waist_pitch", *_ARMS],
    _H1,
    *([*_H1_2_LEGS, "torso", *arms] for arms in (_ARMS, _OLDER_ARMS)),
    [*_QUADRUPED, *(f"{leg}_wheel" for leg in _LEGS)],
]
# The joints of unitree_rl_gym's own models.
GYM_ORDERS = [_G1_LEGS, _H1_LEGS, _H1_2_LEGS]


def names_in(model: Any, orders: Sequence[Sequence[str]], numbers: Sequence[int]) -> list[str]:
    """The model's name for each motor of the one order that has these. "" is one that it lacks.

    The list is empty if no order fits, or several that differ.
    """
    from td3_serve._sim.model import find_joint

    found = [[find_joint(model, name) for name in order] for order in orders]
    fitting = [
        joints
        for joints in found
        if all(number < len(joints) and joints[number] is not None for number in numbers)
    ]
    if len({tuple(joints[number] for number in numbers) for joints in fitting}) > 1:
        # The G1's and the H1-2's legs have the same names, but not in the same chain.
        chains = [[joints[number] or 0 for number in sorted(numbers)[:6]] for joints in fitting]
        fitting = [each for each, c in zip(fitting, chains, strict=True) if c == sorted(c)]
    if len({tuple(joints[number] for number in numbers) for joints in fitting}) != 1:
        return []
    fullest = min(fitting, key=lambda joints: joints.count(None) - len(joints))
    return ["" if joint is None else model.joint(joint).name for joint in fullest]


def motor_names(model: Any, numbers: Sequence[int]) -> tuple[list[str], str | None]:
    """By motor number, with the question to ask if these motors' joints are not known."""
    if names := names_in(model, SDK_ORDERS, numbers) if model else []:
        return names, None
    cause = (
        "the model is of no robot whose numbers td3 knows (G1, H1, H1-2, Go2, B2, and those with "
        "wheels), and a model need not list its joints in that order"
        if model
        else "no model was given. Pass --robot MODEL.xml"
    )
    return [f"motor_{number}" for number in range(1000)], (
        f"it has the SDK's motor numbers and no joint names, and {cause}. In the spec, each joint "
        "is named by its number, as in motor_0: put the joints' names in their places"
    )
