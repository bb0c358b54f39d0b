"""What a spec says of kinds, limits and the latch."""

from dataclasses import replace

import numpy as np

from td3_serve._shared.errors import UsageError, did_you_mean
from td3_serve._shared.kinds import fits, implied_kind
from td3_train._exporters.safety import Safety, implied_action_kinds
from td3_train._spec.network import Network
from td3_train._spec.schema import Action, Spec, Term, limits, per_element

_LARGEST = np.finfo(np.float32).max


def term_kind(term: Term, size: int, action: Action) -> str:
    return _stated_kind(term, size, action) or implied_kind(term.name, size)


def _stated_kind(term: Term, size: int, action: Action) -> str | None:
    """None where it is left to the term's name."""
    if term.quaternion:
        return "gravity"
    if term.kind and not fits(term.kind, size):
        raise UsageError(f"the term {term.name!r} has {size} elements, but {term.kind} has 3")
    # With an offset, the caller gives the position itself.
    has_offset = term.offset == "action" or bool(np.any(term.offset))
    if term.kind or has_offset:
        return term.kind or ("joint_position" if term.name == "joint_pos_rel" else None)
    # Without one, Isaac Lab and mjlab measure it from the pose that is the action's offset.
    is_relative = implied_kind(term.name, size) == "joint_position" and np.any(action.offset or 0)
    return "unknown" if is_relative else None


def _with_terms(safety: Safety, spec: Spec, sizes: dict[str, int]) -> Safety:
    terms = spec.observation
    for term in terms:
        if term.source and (term.kind or term.limit or term.max_tilt or term.frozen_after):
            raise UsageError(
                f"the caller does not give {term.name!r}, so it has no kind, limit, max_tilt or "
                "frozen_after"
            )
    given = [term for term in terms if not term.source]
    kinds = {t.name: kind for t in given if (kind := _stated_kind(t, sizes[t.name], spec.action))}
    for term in (term for term in given if term.max_tilt):
        if kinds.setdefault(term.name, implied_kind(term.name, sizes[term.name])) != "gravity":
            raise UsageError(f'{term.name!r} has a max_tilt, which needs kind = "gravity"')
    ends = [limits(term.limit, sizes[term.name], f"{term.name}'s limit") for term in given]
    stated = np.repeat([term.limit is not None for term in given], [sizes[t.name] for t in given])
    low, high = np.concatenate(ends, axis=1).clip(-_LARGEST, _LARGEST).astype(np.float32)
    low[~stated], high[~stated] = -np.inf, np.inf
    return Safety(
        kinds,
        safety.action_kinds,
        (low, high) if stated.any() else None,
        {term.name: term.max_tilt for term in given if term.max_tilt},
        {term.name: term.frozen_after for term in given if term.frozen_after},
        safety.safe_time,
        safety.safe_extras,
        {term.name: term.quaternion for term in given if term.quaternion},
    )


def _action_kinds(action: Action, size: int) -> list[str] | None:
    if isinstance(action.kind, list) and len(action.kind) != size:
        raise UsageError(f"the action's kind has {len(action.kind)} entries instead of {size}")
    kinds = [action.kind] * size if isinstance(action.kind, str) else action.kind
    return [str(kind) for kind in kinds] if kinds else None


def with_safety(network: Network, spec: Spec) -> Network:
    """For a network that has the rest of the spec already."""
    draft, action, size = network.draft, spec.action, network.action_size
    safety, sizes = draft.safety, dict(draft.observation_terms)
    if spec.observation:
        safety = _with_terms(safety, spec, sizes)
    kinds = _action_kinds(action, size) or safety.action_kinds
    if not kinds or (set(kinds) == {"unknown"} and not action.kind):
        is_pose = any(
            term.offset == "action"
            and safety.term_kinds.get(term.name, implied_kind(term.name, size)) == "joint_position"
            for term in spec.observation
        )
        kinds = implied_action_kinds(draft.extras, size, is_pose)
    for name in action.safe_extras.keys() - draft.extras.keys():
        raise UsageError(
            f"safe_extras has {name!r}, but extras has not.{did_you_mean(name, draft.extras)}"
        )
    safe_extras = {
        name: per_element(each, size, f"the safe {name}").astype(np.float32)
        for name, each in action.safe_extras.items()
    }
    safety = replace(
        safety,
        action_kinds=kinds,
        safe_time=safety.safe_time if action.safe_time is None else action.safe_time,
        safe_extras={**safety.safe_extras, **safe_extras},
    )
    return replace(network, draft=replace(draft, safety=safety))
