"""The tables and sizes of a header's guard, from the C++ guard's own rules."""

from collections.abc import Iterable

import numpy as np

from td3_serve import _core
from td3_train._exporters.c_plan import Tables

# As the template numbers them. It treats all others alike.
_KINDS = {"joint_position": 1, "delta": 2, "gripper": 3}
_LARGEST = np.finfo(np.float32).max  # which -ffast-math understands, unlike infinity


def guard_tables(contract: _core.Contract, tables: Tables) -> dict[str, int]:
    """Declares them, and returns the numbers that the templates take."""
    rules = _core.Rules(contract)

    def integers(name: str, values: Iterable[int]) -> None:
        tables.declare(name, "const int32_t", [str(int(value)) for value in values] or ["0"])

    integers("kinds", (_KINDS.get(kind, 0) for kind in contract.action_kinds))
    integers("safe_calls", rules.safe_calls)
    if rules.safe_extras:
        tables.floats(rules.safe_extras, "safe_extras")
    if rules.limit_low:
        tables.floats(rules.limit_low, "limit_low")
        tables.floats(rules.limit_high, "limit_high")
    if rules.target_low:
        tables.floats(rules.target_low, "target_low")
        tables.floats(rules.target_high, "target_high")
    if rules.tilts:
        integers("tilt_elements", (at for rule in rules.tilts for at in [*rule.elements, -1][:4]))
        tables.floats([rule.least_cosine for rule in rules.tilts], "least_cosines")
    if rules.frozen:
        integers("frozen_offsets", (rule.elements[0] for rule in rules.frozen))
        integers("frozen_sizes", (len(rule.elements) for rule in rules.frozen))
        integers("frozen_calls", (rule.calls for rule in rules.frozen))
        integers("frozen_needs_motion", (rule.needs_motion for rule in rules.frozen))
        integers("joint_elements", (joint.element for joint in rules.joints))
        tables.floats([joint.threshold for joint in rules.joints] or [0], "joint_thresholds")
    if runaway := rules.runaway:
        tables.floats(runaway.centre, "centre")
        tables.floats(runaway.spread, "spread")
        tables.floats(runaway.range_low, "range_low")
        tables.floats(runaway.range_high, "range_high")
        tables.floats(np.minimum(runaway.reach, _LARGEST), "reach")
        for side, ends in zip(("low", "high"), _core.unclipped_range(contract), strict=True):
            tables.floats(ends, f"unclipped_{side}")
    return {
        "extra_values": len(rules.safe_extras),
        "rise_calls": rules.rise_calls,
        "window": _core.window_calls(contract) or 10,
        "has_limits": int(bool(rules.limit_low)),
        "has_targets": int(bool(rules.target_low)),
        "tilts": len(rules.tilts),
        "frozen_terms": len(rules.frozen),
        "frozen_elements": sum(len(rule.elements) for rule in rules.frozen),
        "joints": len(rules.joints),
        "has_runaway": int(runaway is not None),
        "is_unstable": int(runaway is not None and runaway.is_unstable),
    }


def guard_bytes(contract: _core.Contract, numbers: dict[str, int]) -> int:
    """Of the runner's struct, beside the policy's memory and its work space."""
    words = 2 * contract.action_size + 2 * numbers["extra_values"] + 8 + -(-numbers["window"] // 32)
    if terms := numbers["frozen_terms"]:
        words += numbers["frozen_elements"] + terms * (numbers["joints"] + 4) + 2
    if numbers["has_runaway"]:
        words += contract.state_size + contract.action_size + 2 * contract.observation_size + 8
    return 4 * words
