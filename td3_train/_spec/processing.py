"""Puts a spec's processing around a network: its terms before, and its action's handling after."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles
from td3_train._exporters.graph import GraphBuilder, is_batched
from td3_train._spec.network import Controller, Network, bounded, finish, scaled
from td3_train._spec.safety import with_safety
from td3_train._spec.schema import Action, Hold, Spec, expect_distinct, per_element
from td3_train._spec.terms import with_terms

# As the guard's limit for a leg, in radians.
_TWO_TURNS = 12.5


def _padded(network: Network, count: int) -> Network:
    """With more actions, which repeat the first."""
    graph, size = GraphBuilder(), network.action_size
    action, state = network.run_in(graph, "obs")
    places = [*range(size), *[0] * count]
    sizes = network.observation_size, len(places), network.state_size

    def reference() -> Controller:
        inner = network.reference()
        return lambda obs: inner(obs)[places]

    own = network.draft.action_bounds
    return replace(
        network,
        model=finish(graph, graph.pick(action, places), state, sizes, is_batched(network.model)),
        reference=reference,
        draft=replace(network.draft, action_bounds=own and (own[0][places], own[1][places])),
    )


def _holding(action: Action, hold: Hold, size: int) -> Action:
    """The held joints are further actions, with a scale of 0."""
    if not action.names or hold.extras.keys() != action.extras.keys():
        raise UsageError(
            "[hold] needs [action] to have names, and both to have the same extras: "
            f"{listing(action.extras | hold.extras) or 'none'}"
        )

    def both(key: str, own: Any, held: Any) -> list[float]:
        return [
            *per_element(own, size, f"the action's {key}"),
            *per_element(held, len(hold.names), f"[hold]'s {key}"),
        ]

    offset = 0 if action.offset is None else action.offset
    changes = {
        "names": [*action.names, *hold.names],
        "scale": both("scale", 1 if action.scale is None else action.scale, 0),
        "offset": both("target", offset, hold.target),
        "low": both("low", action.low, -np.inf),
        "high": both("high", action.high, np.inf),
        "safe": None if action.safe is None else both("safe", action.safe, hold.target),
        "low_pass": both("low_pass", action.low_pass, 0),
        "extras": {key: both(key, own, hold.extras[key]) for key, own in action.extras.items()},
        # A list says nothing of the held joints, so they keep their own.
        "safe_extras": {
            key: both(key, own, hold.extras.get(key, 0)) if isinstance(own, list) else own
            for key, own in action.safe_extras.items()
        },
    }
    if action.kind:
        kinds = [action.kind] * size if isinstance(action.kind, str) else action.kind
        changes["kind"] = [*kinds, *["joint_position"] * len(hold.names)]
    return action.model_copy(update=changes)


def _low_passed(network: Network, shares: Doubles) -> Network:
    """The state has the action before, less the safe action from which it starts."""
    draft, size, own = network.draft, network.action_size, network.state_size
    safe = np.zeros(size) if draft.safe_action is None else draft.safe_action
    start: Doubles = np.clip(safe, *draft.action_bounds or (-np.inf, np.inf)).astype(np.float64)
    graph = GraphBuilder()
    action, state = network.run_in(graph, "obs", graph.columns("state_in", 0, own) if own else "")
    kept = graph.node("Mul", graph.columns("state_in", own, own + size), shares)
    moved = graph.node("Add", kept, graph.node("Mul", graph.node("Sub", action, start), 1 - shares))
    action, sizes = graph.node("Add", moved, start), (network.observation_size, size, own + size)

    def reference() -> Controller:
        inner, before = network.reference(), start

        def step(obs: Doubles) -> Doubles:
            nonlocal before
            before = shares * before + (1 - shares) * inner(obs)
            return before

        return step

    model = finish(graph, action, [*state, moved], sizes, is_batched(network.model))
    filtered = replace(network, model=model, reference=reference)
    return bounded(filtered, draft.action_bounds, enforce=True)  # type: ignore[arg-type]


def _with_action(network: Network, action: Action) -> Network:
    size = network.action_size
    scale = per_element(1 if action.scale is None else action.scale, size, "the action's scale")
    offset = per_element(0 if action.offset is None else action.offset, size, "the action's offset")
    low, high = (
        per_element(action.low, size, "the action's low"),
        per_element(action.high, size, "the action's high"),
    )
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise UsageError("the action's low must be below its high")
    if action.rescales:
        inner, network = network, scaled(network, scale, offset)
        network = replace(
            network, draft=replace(network.draft, safe_action=offset.astype(np.float32))
        )
        if own := inner.draft.action_bounds:
            reach = np.where(scale == 0, 1, scale) * np.array(own, np.float64)
            ends = np.where(scale == 0, [[-np.inf], [np.inf]], offset + reach)
            low, high = np.maximum(low, ends.min(0)), np.minimum(high, ends.max(0))
    network = bounded(network, (low, high))

    draft = network.draft
    if action.safe is not None:
        safe = per_element(action.safe, size, "the action's safe")
        for i in np.flatnonzero((safe < low) | (safe > high)):
            raise UsageError(f"safe action {i} is {safe[i]:g}, outside {low[i]:g} to {high[i]:g}")
        draft = replace(draft, safe_action=safe.astype(np.float32))
    extras = {
        name: per_element(each, size, name).astype(np.float32)
        for name, each in action.extras.items()
    }
    names = action.names or draft.action_names
    network = replace(
        network, draft=replace(draft, action_names=names, extras={**draft.extras, **extras})
    )
    shares = per_element(action.low_pass, size, "the action's low_pass")
    return _low_passed(network, shares) if shares.any() else network


def _without_vast_bounds(network: Network, action: Action) -> Network:
    """A raw_clip of 100 is no bound for a leg, and as one it would replace the guard's own."""
    draft, size = network.draft, network.action_size
    if not draft.action_bounds or not draft.completed_safety(size).is_legged:
        return network
    ends, safe = np.array(draft.action_bounds), draft.safe_action
    is_vast = np.abs(ends - (0 if safe is None else safe)) > _TWO_TURNS
    is_stated = np.isfinite([np.broadcast_to(end, size) for end in (action.low, action.high)])
    low, high = np.where(is_vast & ~is_stated, np.array([[-np.inf], [np.inf]], "f"), ends)
    bounds = (low, high) if np.isfinite([low, high]).any() else None
    return replace(network, draft=replace(draft, action_bounds=bounds))


def processed(network: Network, spec: Spec, others: Mapping[str, Network]) -> Network:
    """`others` are the networks behind its terms."""
    action, size = spec.action, network.action_size
    if action.names is not None and len(action.names) != size:
        raise UsageError(
            f"[action] has {len(action.names)} names, but the network gives {size} actions"
        )
    expect_distinct([*(action.names or ()), *(spec.hold.names if spec.hold else ())], "the action")
    if action.raw_clip is not None:
        network = bounded(network, action.raw_limits(size))
    if spec.observation:
        network = with_terms(network, spec, others)
    if spec.hold:
        network, action = _padded(network, len(spec.hold.names)), _holding(action, spec.hold, size)
    network = with_safety(_with_action(network, action), spec.model_copy(update={"action": action}))
    if action.raw_clip is not None:
        network = _without_vast_bounds(network, action)
    return replace(
        network, draft=replace(network.draft, period=spec.period or network.draft.period)
    )
