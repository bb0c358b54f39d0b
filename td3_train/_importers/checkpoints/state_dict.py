"""Actors in checkpoints of no particular library, and in CleanRL's."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from td3_serve._shared.errors import PolicyError, listing
from td3_train._actor.layers import Linear
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import input_size, of_kind
from td3_train._importers.checkpoints.modules import ModuleReader
from td3_train._importers.checkpoints.weights import Weights
from td3_train._spec.network import Bounds


def _word(words: str) -> str:
    """A pattern for names that have one of these words, perhaps with a number."""
    return rf"(?<![a-z])({words})(?![a-z])"


# Whatever concerns the observation is never left out by its name.
_UNLESS_OBSERVED = r"(?i)^(?!.*(obs|state(?!_dict)|input)).*"
_CRITIC = "(?i)" + _word("critics?|qf|qnet|vf|values?")
_SHORT_CRITIC = "(?i)" + _word("q|v")
_TARGET = "(?i)" + _word("targ|target|old")
_TEMPERATURE = "(?i)" + _word("alpha|temperature")
_NOISE = _UNLESS_OBSERVED + (
    f"({_word('log_?stds?|log_?sigmas?|log_?var|sigma')}"
    r"|(^|[._])std(_?(layer|head|linear))?\.(weight|bias)$|^std$)"
)
_HISTORY = (
    _UNLESS_OBSERVED + _word("loss|losses|rewards?|returns?|scores?") + r"[^.]*$|" + _word("rng")
)
_COUNTER = _word("steps?|it|iter|iteration|epochs?|episodes?|count|updates?")


def read_actor(format: str, weights: Weights, *names: str) -> StoredActor:
    """Of the modules with these names, in this order."""
    reader = ModuleReader(weights)
    layers = reader.read(*names)
    return StoredActor(
        format,
        layers,
        doubts=reader.doubts,
        is_order_open=reader.is_order_open,
        named_activations=reader.activations,
    )


def _first_of_several(weights: Weights) -> Weights:
    """CleanRL saves a tuple: the actor, and then its critics."""
    return weights.part("0.") if weights.names(r"^0\.fc_(mu|mean)\.") else weights


def _only_actor(weights: Weights) -> Weights:
    """A short name alone is not enough: `v` or `target_encoder` may be a layer of the actor."""

    def shapes(names: Iterable[str]) -> list[tuple[int, ...]]:
        return [tuple(weights.tensors[name].shape) for name in names]

    weights.drop(_CRITIC)
    matrices = [shape for shape in shapes(weights.names(_SHORT_CRITIC)) if len(shape) > 1]
    if len(matrices) != 1 or matrices[0][0] == 1:
        weights.drop(_SHORT_CRITIC)
    targets = weights.names(_TARGET)
    if set(shapes(targets)) <= set(shapes(weights.tensors.keys() - set(targets))):
        weights.drop(_TARGET)
    weights.drop(_HISTORY)
    # Other tensors may be a shared trunk or a normaliser, and stay to be taken or refused.
    for name in weights.names(f"{_TEMPERATURE}|{_COUNTER}"):
        if weights.tensors[name].numel() == 1 and not name.endswith((".weight", ".bias")):
            weights.drop(f"^{re.escape(name)}$")
    return weights


def _bounds(weights: Weights, size: int) -> Bounds | None:
    def numbers(pattern: str) -> np.ndarray | None:
        names = weights.names(rf"(^|\.)({pattern})$")
        if not names:
            return None
        values = weights.take(names[0]).numpy()
        # CleanRL has stored one row for each of its envs.
        rows = values.reshape(-1, size) if values.size % size == 0 else values.reshape(-1, 1)
        if not rows.size or np.ptp(rows, axis=0).any():
            raise PolicyError(f"{names[0]!r} has {values.size} numbers for {size} actions")
        return np.broadcast_to(rows[0], size)

    half = numbers("action_scale|max_action|act_limit")
    if half is None:
        return None
    if (half < 0).any():
        raise PolicyError("its action scale is negative")
    middle = numbers("action_bias")
    middle = np.zeros(size) if middle is None else middle
    return middle - half, middle + half


def _head_doubt(actor: StoredActor, whole: Weights) -> str | None:
    """Signs that an actor without deviations of its own has them in its last layer."""
    outputs = of_kind(actor.layers, Linear)[-1].gives
    critics = {
        t.shape[-1]
        for n, t in whole.tensors.items()
        if t.ndim == 2 and (re.search(_CRITIC, n) or re.search(_SHORT_CRITIC, n))
    }
    half, full = (input_size(actor.layers) + size in critics for size in (outputs // 2, outputs))
    if outputs % 2 or full:
        return None
    if half:
        return "its critic takes half as many actions as its last layer gives"
    return (
        "it has SAC's temperature, but no deviations" if whole.names(_word("log_alpha")) else None
    )


def read_state_dict(weights: Weights) -> StoredActor:
    whole = replace(weights, tensors=dict(weights.tensors))
    weights = _only_actor(_first_of_several(weights))
    if not weights.names(r"weight(_ih.*)?$"):
        found = f"only {listing(weights.names())}" if weights.names() else "none of an actor"
        raise PolicyError(f"it has no weights that td3 recognises: its tensors are {found}")
    is_clean_ppo = weights.names(r"(^|\.)actor_logstd$") and weights.names(
        r"actor_mean\.0\.weight$"
    )
    scales = bool(weights.names(r"(^|\.)action_scale$"))
    is_clean = scales and weights.names(r"(^|\.)fc_(mu|mean)\.weight$")
    has_noise = weights.drop(_NOISE)
    actor = read_actor("state dict", weights, "")
    bounds = _bounds(weights, of_kind(actor.layers, Linear)[-1].gives)
    weights.expect_all_taken()
    if is_clean_ppo:
        lacks = (
            "CleanRL's PPO normalises observations, and does not save the statistics. Give them in "
            'a spec\'s [normalizer], with formula = "sb3"'
        )
        return replace(
            actor,
            format="CleanRL",
            usual_activation="tanh",
            output="linear",
            lacks_normalizer=lacks,
        )
    if is_clean:
        return replace(
            actor, format="CleanRL", usual_activation="relu", output="tanh", bounds=bounds
        )
    doubt = None if has_noise else _head_doubt(actor, whole)
    return replace(actor, bounds=bounds, scales_linear=scales, doubts_head=doubt)
