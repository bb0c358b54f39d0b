"""A traced policy as an `Actor`. What has no place of its own there goes into the first layer."""

from dataclasses import replace

import numpy as np

from td3_train._actor.actor import Actor, Inputs
from td3_train._actor.layers import Activation, Layer, Linear
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import Indices
from td3_train._envs.actions import Actions
from td3_train._envs.interface import Interface
from td3_train._init.trace import (
    CONSTANT,
    UNKNOWN,
    DenseChain,
    Elements,
    Traced,
    UnrepresentableError,
)

# Of an action's range: what float32 may have moved its ends by.
_ROUNDING = 1e-5


def _clips_the_tanh(units: Elements) -> bool:
    return bool((units["low"] > -0.999).any() or (units["high"] < 0.999).any())


def _bounds(given: Elements, interface: Interface) -> Actions:
    """The env's own, or the policy's where those are narrower."""
    actions = interface.actions
    ends = given["offset"] + np.outer([-1, 1], given["scale"])
    ends, own = np.sort(interface.wrapped_actions(ends), axis=0), [actions.low, actions.high]
    slack = _ROUNDING * np.ptp(ends, axis=0) + 3e-7 * abs(ends).max(0)
    low, high = np.where(abs(ends - own) <= slack, own, ends)
    for i in np.flatnonzero((low < own[0]) | (high > own[1])):
        raise UnrepresentableError(
            f"its action {i} goes from {low[i]:g} to {high[i]:g}, and the env takes "
            f"{own[0][i]:g} to {own[1][i]:g}"
        )
    return replace(actions, low=tuple(low.tolist()), high=tuple(high.tolist()))


def _normalizer(seen: Elements, places: Indices, size: int) -> Normalizer:
    """From one input for each element. An element that has none stays as it is."""
    places, first = np.unique(places, return_index=True)
    seen, table = seen[first], np.array(Normalizer.identity(size), float)
    is_clipped = np.isfinite(seen["low"]) & np.isfinite(seen["high"])
    if (np.isfinite(seen["low"]) != np.isfinite(seen["high"])).any():
        raise UnrepresentableError("it clips an observation on one side only")
    with np.errstate(invalid="ignore"):
        centre, middle = -seen["offset"] / seen["scale"], (seen["low"] + seen["high"]) / 2
        limit = (seen["high"] - seen["low"]) / 2 * abs(seen["scale"])
        # Between very distant ends, the middle has lost the mean's digits.
        is_aside = is_clipped & (abs(middle - centre) * abs(seen["scale"]) > 1e-6 * limit)
    table[:, places] = np.where(is_aside, middle, centre), 1 / abs(seen["scale"]), limit
    return Normalizer(*table.astype(np.float32))


def _expect_plain_inputs(traced: Traced, size: int, width: int) -> None:
    sources = traced.inputs["source"]
    if (sources == UNKNOWN).any():
        raise UnrepresentableError(f"before its first layer it has {traced.obstacle}")
    is_action = (sources >= 0) & (sources % width >= size)
    if (sources[is_action] // width > 1).any():
        raise UnrepresentableError("it remembers older actions than its last")
    if _clips_the_tanh(traced.inputs[is_action]):
        raise UnrepresentableError("it clips the action that it remembers")
    if (traced.first_inputs["source"][(sources >= 0) & ~is_action] == CONSTANT).any():
        raise UnrepresentableError(
            "it starts its history with zeros, where an actor repeats the first observation"
        )


def as_actor(chain: DenseChain, traced: Traced, interface: Interface) -> Actor:
    """`traced.actions` are in the env's order."""
    size, count = interface.actor_observations.size, interface.actions.size
    weights = [
        layer["weights"].reshape(-1, len(layer["bias"])).T.astype(float) for layer in chain.layers
    ]
    biases = [layer["bias"].astype(float) for layer in chain.layers]
    width, given, seen = size + len(biases[-1]), traced.actions, traced.inputs
    units, signs = given["source"] - size, np.where(given["scale"] < 0, -1, 1)
    if sorted(units.tolist()) != list(range(len(biases[-1]))):
        raise UnrepresentableError("after its tanh it does more than scale the action")
    if _clips_the_tanh(given):
        raise UnrepresentableError("it clips its action within the range of its tanh")
    weights[-1], biases[-1] = weights[-1][units] * signs[:, None], biases[-1][units] * signs

    _expect_plain_inputs(traced, size, width)
    ages, places = np.divmod(seen["source"], width)
    is_frame = (seen["source"] >= 0) & (places < size)
    is_action = (seen["source"] >= 0) & ~is_frame
    frames = int(ages[is_frame].max(initial=0)) + 1
    inputs = Inputs(interface.actor_observations, frames, count * bool(is_action.any()))
    normalizer = _normalizer(seen[is_frame], places[is_frame], size)

    # The policy's first inputs, as a matrix and an offset on the actor's.
    mixing, offsets = np.zeros((len(seen), inputs.size)), seen["offset"].copy()
    element, action = places[is_frame], np.argsort(units)[places[is_action] - size]
    columns = (frames - 1 - ages[is_frame]) * size + element
    mixing[is_frame, columns] = seen["scale"][is_frame] * normalizer.divisor[element]
    offsets[is_frame] += seen["scale"][is_frame] * normalizer.mean[element]
    mixing[is_action, frames * size + action] = seen["scale"][is_action] * signs[action]
    weights[0], biases[0] = weights[0] @ mixing, biases[0] + weights[0] @ offsets

    layers: list[Layer] = []
    for weight, bias in zip(weights, biases, strict=True):
        layers += [Linear("", *map(np.float32, (weight, bias))), Activation(chain.activation)]
    layers[-1] = Activation("tanh")
    return Actor(inputs, normalizer.picked(inputs.columns), layers, _bounds(given, interface))
