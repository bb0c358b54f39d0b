"""Puts a spec's processing around a network: its terms before, and its action scaling after."""

from dataclasses import replace

import numpy as np

from td3_serve._errors import UsageError
from td3_train._importers.network import Network, bounded, scaled
from td3_train._importers.spec import Action, Spec, expect_distinct, limits, per_element
from td3_train._importers.spec_safety import with_safety
from td3_train._importers.terms import with_terms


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
        if (own := inner.draft.action_bounds) and scale.all():
            ends = offset + scale * np.array(own, np.float64)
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
    return replace(
        network,
        draft=replace(
            draft,
            action_names=action.names or draft.action_names,
            extras={**draft.extras, **extras},
        ),
    )


def processed(network: Network, spec: Spec) -> Network:
    action, size = spec.action, network.action_size
    if action.names is not None and len(action.names) != size:
        raise UsageError(
            f"[action] has {len(action.names)} names, but the network gives {size} actions"
        )
    expect_distinct(action.names or (), "the action")
    if action.raw_clip is not None:
        network = bounded(network, limits(action.raw_clip, size, "the action's raw_clip"))
    if spec.observation:
        network = with_terms(network, spec)
    network = with_safety(_with_action(network, action), spec)
    return replace(
        network, draft=replace(network.draft, period=spec.period or network.draft.period)
    )
