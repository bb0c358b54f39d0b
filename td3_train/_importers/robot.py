"""What `--robot` adds to a spec: the joints' ranges, and a check that it is of this robot."""

from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._sim.model import find_joint, joints
from td3_train._spec.safety import term_kind
from td3_train._spec.schema import Spec, per_element

# In radians or metres. Models of one robot differ a little in their limits.
_SLACK = 0.1


def _limits(model: Any, names: list[str]) -> list[list[float]]:
    found = [find_joint(model, name) for name in names]
    if lacking := [name for name, joint in zip(names, found, strict=True) if joint is None]:
        own = [model.joint(joint).name for joint in joints(model)]
        raise UsageError(
            f"the model has no joint {listing(lacking)}.{did_you_mean(lacking[0], own)} Its joints "
            f"are {listing(own, 40)}"
        )
    return [
        model.jnt_range[joint].round(6).tolist() if model.jnt_limited[joint] else [-np.inf, np.inf]
        for joint in found
    ]


def joint_ranges(spec: Spec, model: Any) -> dict[str, list[list[float]]]:
    """For each term of joint positions that states none. They never bound an action."""
    action = spec.action
    ranges: dict[str, list[list[float]]] = {}
    if not action.names:
        own = ", ".join(f'"{model.joint(joint).name}"' for joint in joints(model))
        raise UsageError(
            "the spec does not say in which order the policy has its joints, and that is often not "
            f"the model's. If it is, add this to [action]: names = [{own}]"
        )
    _limits(model, [*action.names, *(spec.hold.names if spec.hold else ())])
    for term in spec.observation:
        names = term.names if isinstance(term.names, list) else action.names
        is_named = term.names or term.offset == "action"
        if term.source or not is_named or term_kind(term, len(names), action) != "joint_position":
            continue
        limits = _limits(model, names)
        offset = action.offset if term.offset == "action" else term.offset
        pose = per_element(offset or 0, len(names), f"{term.name}'s offset")
        for name, at, (low, high) in zip(names, pose, limits, strict=True):
            if pose.any() and not low - _SLACK <= at <= high + _SLACK:
                raise UsageError(
                    f"the default pose has {name!r} at {at:g}, but in the model it goes from "
                    f"{low:g} to {high:g}. So the joints are in another order, or of another robot"
                )
        ranges |= {} if term.range else {term.name: limits}
    return ranges
