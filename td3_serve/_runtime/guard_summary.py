"""In words, what the guard does with a policy under default options."""

from collections import Counter

import numpy as np

from td3_serve import _core
from td3_serve._shared.errors import listing

_REPEATED = "On a fault it is repeated, and at a latch it becomes the safe action"
_AT_A_FAULT = {
    "joint_position": "On a fault it is held, and at a latch it moves to the safe action",
    "delta": "It is given once a period, and is 0 on any fault",
    "gripper": "It keeps its last value on any fault",
    "unknown": f"{_REPEATED}. For a change to apply once, or a gripper, give a spec's kind or the "
    "setting action_kinds",
}
_POSITIONS = ("joint_position", "gripper")
_MEMORY = {
    "history": "the memory drops an outlier after a fixed time, so it cannot run away",
    "feedback": "an outlier stays in the memory, which is rolled back if that upsets the action",
    "unstable": "the memory grows after an outlier, so it is watched closely",
}


def _seconds(contract: _core.Contract, calls: int) -> str:
    return f"{calls * contract.period:g} s" if contract.period else f"{calls} steps"


def _term_of(contract: _core.Contract, element: int) -> str:
    terms = contract.observation_terms.items()
    return next((name for name, place in terms if place.start <= element < place.stop), "obs")


def _latch(contract: _core.Contract, rules: _core.Rules) -> str:
    parts = []
    if calls := max(rules.safe_calls):
        parts.append(f"the way to the safe action takes {_seconds(contract, calls)}")
    safe = np.reshape(rules.safe_extras, (len(contract.extras), contract.action_size))
    changed = {
        name: f"{after[0]:g}" if not np.ptp(after) else "its safe values"
        for (name, before), after in zip(contract.extras.items(), safe, strict=True)
        if not np.array_equal(before, after)
    }
    parts += [f"{name} becomes {value}" for name, value in changed.items()]
    if changed:
        parts.append("send the runner's extras to the motors, and not the contract's")
    elif contract.is_legged and not contract.safe_extras:
        parts.append("it has no gains, so damping is the caller's job")
    elif contract.extras:
        parts.append("the extras stay")
    return "; ".join(parts)


def unobserved(contract: _core.Contract, rules: _core.Rules) -> list[int]:
    """The joints and grippers whose position is in no term, in the policy's order."""
    pairs = zip(contract.action_kinds, rules.pose_elements, strict=True)
    return [i for i, (kind, at) in enumerate(pairs) if kind in _POSITIONS and at < 0]


def action_labels(contract: _core.Contract, actions: list[int]) -> str:
    names = contract.action_names
    return listing([names[i] if names else str(i) for i in actions])


def guard_summary(contract: _core.Contract) -> dict[str, str]:
    """A label for each line."""
    rules, kinds = _core.Rules(contract), contract.observation_kinds
    forms = {name: f" as a quaternion ({order})" for name, order in contract.quaternions.items()}
    taken = [f"{name}: {kind}{forms.get(name, '')}" for name, kind in kinds.items()]
    lines = {"term kinds": ", ".join(taken)}
    for kind, count in Counter(contract.action_kinds).items():
        effect = _AT_A_FAULT.get(kind, _REPEATED)
        lines[f"action kind {kind}"] = f"{count} of {contract.action_size}. {effect}"
    if contract.is_legged:
        lines["legged"] = "yes: it has joint positions for actions, and a gravity term"
    elif "gravity" in kinds.values() and not rules.tilts:
        lines["legged"] = "no: not all its actions are joint positions, so a tilt is no fault"
    lines["max_tilt"] = ", ".join(f"{rule.radians:g} rad" for rule in rules.tilts)
    lines["frozen_after"] = ", ".join(
        f"{_term_of(contract, rule.elements[0])}: {_seconds(contract, rule.calls)}"
        for rule in rules.frozen
    )
    is_limited = np.minimum(rules.limit_high, np.negative(rules.limit_low)) < np.finfo("f").max
    limited = dict.fromkeys(_term_of(contract, int(i)) for i in np.flatnonzero(is_limited))
    lines["observation_limit"] = f"on {listing(limited, 99)}" if limited else ""
    if contract.state_size and (rules.runaway or contract._memory_kind == "history"):
        lines["runaway"] = _MEMORY[contract._memory_kind]
    if blind := unobserved(contract, rules):
        lines["at the start"] = (
            f"no joint_position term has {action_labels(contract, blind)}, so max_change and "
            "blend_time start from the safe action, unless reset(pose) gives the pose"
        )
    lines["at a latch"] = _latch(contract, rules)
    return {label: text for label, text in lines.items() if text}
