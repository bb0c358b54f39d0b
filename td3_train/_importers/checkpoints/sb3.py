"""The zips of Stable-Baselines3 and sb3-contrib.

Their description of the model is pickles, with the fields of each as text beside it. Where the text
is rounded or missing, the numbers are picked out of the pickle, which is never run.
"""

import base64
import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import PolicyError
from td3_train._actor.layers import Linear
from td3_train._importers import conversions
from td3_train._importers.checkpoints import modules
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.functions import ACTIVATIONS
from td3_train._importers.checkpoints.layers import BatchNorm, Function, of_kind
from td3_train._importers.checkpoints.notation import kind_named
from td3_train._importers.checkpoints.pickles import literals, load_checkpoint
from td3_train._importers.checkpoints.state_dict import read_actor
from td3_train._importers.checkpoints.weights import Weights
from td3_train._spec.network import Bounds

FORMAT = "Stable-Baselines3"
_NO_VEC_NORMALIZE = (
    "no VecNormalize, of which the zip shows no sign. If training had one, its statistics are "
    f"needed. {conversions.SAVE_VEC_NORMALIZE}"
)
# sb3-contrib's BatchRenorm1d acts as a BatchNorm does, under other names.
_RENORM = {"ra_mean": "running_mean", "ra_var": "running_var", "scale": "weight"}


class _NeedsTraceError(Exception):
    """The zip does not hold all that the action depends on."""


def _literals(field: Mapping[str, Any]) -> list[Any]:
    return list(literals(base64.b64decode(field.get(":serialized:", ""))))


def _kind(space: Mapping[str, Any]) -> str:
    return str(space[":type:"]).strip("'>").rpartition(".")[2]


def _shape(space: Mapping[str, Any]) -> list[int]:
    return list(space["_shape"] if "_shape" in space else space["shape"])


def _box(space: Mapping[str, Any]) -> Bounds | None:
    """Exactly: the text has only as many digits as NumPy was set to print."""
    dtype, parts = np.dtype(space["dtype"]), _literals(space)
    size, sides = math.prod(_shape(space)) * dtype.itemsize, []
    for key in ("low", "high"):
        after = parts[parts.index(key) + 1 :] if key in parts else []
        at = next(
            (i for i, part in enumerate(after) if isinstance(part, bytes) and part != b"b"), None
        )
        if at is None or len(after[at]) != size or dtype.kind != "f":
            return None
        if len(_shape(space)) > 1 and (after[at - 1] is True or "F" in after[at:]):
            return None  # in Fortran's order
        sides.append(np.frombuffer(after[at], dtype).astype(float))
    return sides[0], sides[1]


def _box_size(shape: list[int], dtype: str) -> int:
    if dtype == "uint8" and len(shape) == 3:
        raise _NeedsTraceError("it observes images")
    return math.prod(shape)


def _terms(space: Mapping[str, Any]) -> list[tuple[str, int]]:
    if _kind(space) == "Box":
        _box_size(_shape(space), space["dtype"])
        return []
    text = space["spaces"] if _kind(space) == "Dict" else ""
    boxes = re.findall(r"'([^']*)'[:,] Box\([^()]*\(([\d, ]*)\)(?:, (\w+))?\)", text)
    if not boxes or len(boxes) != len(re.findall(r"'[:,] \w+\(", text)):
        raise _NeedsTraceError("its observations are not a Box, or a Dict of those")
    return [
        (name, _box_size(list(map(int, re.findall(r"\d+", shape))), dtype))
        for name, shape, dtype in boxes
    ]


def _activation(settings: Mapping[str, Any], default: str) -> str:
    if (given := settings.get("activation_fn")) is None:
        return default
    match = re.fullmatch(r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", given)
    name = kind_named(match[1]) if match else None
    if name is None or name not in ACTIVATIONS:
        raise _NeedsTraceError(f"td3 does not know its activation, {given}")
    return name


def _last_observations(field: Any) -> NDArray[Any] | None:
    """Of a Box."""
    parts = _literals(field) if field and _kind(field) == "ndarray" else []
    codes = [part for part in parts if part in ("f4", "f8")]
    data = [part for part in parts if isinstance(part, bytes) and len(part) > 1]
    return np.frombuffer(data[0], codes[0]) if codes and data else None


def _shows_vec_normalize(data: Mapping[str, Any]) -> bool:
    """For algorithms with a replay buffer, which keep `_last_original_obs` in any case.

    Without VecNormalize it is the observation before `_last_obs`, so both have one type and range.
    """
    fields = [data.get(key) or {} for key in ("_last_original_obs", "_last_obs")]
    space = data["observation_space"]
    if not all(fields):
        return False
    if _kind(space) != "Box":
        types = [{part for part in _literals(field) if part in ("f4", "f8")} for field in fields]
        return types[0] != types[1]
    original, last = map(_last_observations, fields)
    if original is None or last is None:
        return (original is None) != (last is None)
    low, high = _box(space) or (-np.inf, np.inf)
    rows = [each.reshape(-1, math.prod(_shape(space))) for each in (original, last)]
    slack = np.subtract(high, low) / 10  # envs often leave their own Box by a little
    inside = [((low - slack <= each) & (each <= high + slack)).all() for each in rows]
    return original.dtype != last.dtype or bool(inside[0] and not inside[1])


def _on_policy(weights: Weights, settings: Mapping[str, Any], sde: bool) -> StoredActor:
    """PPO, A2C, TRPO and RecurrentPPO."""
    weights.drop(r"^(log_std|(mlp_extractor\.)?value_net\.|(vf|sde)_features_extractor\.)")
    weights.drop(r"^(lstm_)?critic\.")
    if settings.get("squash_output") and not sde:
        raise _NeedsTraceError(
            "it has squash_output without use_sde, which versions treat differently"
        )
    memory = modules.recurrent(weights, "lstm_actor")
    parts = [name for name in ("shared_net", "policy_net") if weights.names(rf"\.{name}\.")]
    actor = read_actor(FORMAT, weights, *(f"mlp_extractor.{name}" for name in parts), "action_net")
    return replace(
        actor,
        layers=[*memory, *actor.layers],
        activation=_activation(settings, "tanh"),
        output="tanh" if settings.get("squash_output") else "linear",
    )


def _off_policy(weights: Weights, settings: Mapping[str, Any], sde: bool) -> StoredActor:
    """TD3, DDPG, SAC, TQC and CrossQ."""
    is_stochastic = weights.drop(r"^(log_std|sde_features_extractor\.)")
    weights.tensors = {
        re.sub(r"\w+$", lambda last: _RENORM.get(last[0], last[0]), name): tensor
        for name, tensor in weights.tensors.items()
        if not name.endswith(".steps")
    }
    actor = read_actor(FORMAT, weights, *["latent_pi"] * bool(weights.names("^latent_pi")), "mu")
    epsilon = float(settings.get("batch_norm_eps", 0.001))
    layers = [
        replace(layer, epsilon=epsilon) if isinstance(layer, BatchNorm) else layer
        for layer in modules.without_last_gaps(actor.layers)[0]
    ]
    if is_stochastic and sde and (limit := float(settings.get("clip_mean", 2))) > 0:
        layers.append(Function("hardtanh", limit))
    return replace(actor, layers=layers, activation=_activation(settings, "relu"), output="tanh")


def _ars(weights: Weights, settings: Mapping[str, Any], is_linear: bool) -> StoredActor:
    actor = read_actor(FORMAT, weights, "action_net")
    layers, last_gaps = modules.without_last_gaps(actor.layers)
    squashes = bool(settings.get("squash_output", not is_linear))
    if weights.modules and squashes != bool(last_gaps):
        raise _NeedsTraceError("its squash_output does not agree with its layers")
    output = "tanh" if squashes else "linear"
    return replace(actor, layers=layers, activation=_activation(settings, "relu"), output=output)


def _read(data: Mapping[str, Any], weights: Weights) -> StoredActor:
    settings, space = data["policy_kwargs"], data["action_space"]
    if _kind(space) != "Box":
        raise PolicyError(f"its actions are {_kind(space)}, and td3 runs continuous ones")
    module = data["policy_class"].get("__module__", "")
    if not module.startswith(("stable_baselines3.", "sb3_contrib.")):
        raise _NeedsTraceError(
            f"its policy class is from {module!r}, and the zip does not hold its code"
        )
    if "features_extractor_class" in settings and not re.fullmatch(
        r"<class 'stable_baselines3\.[\w.]*\.(Flatten|Combined)Extractor'>",
        settings["features_extractor_class"],
    ):
        raise _NeedsTraceError("it has a feature extractor of its own")
    terms, sde = (
        _terms(data["observation_space"]),
        bool(data.get("use_sde") or settings.get("use_sde")),
    )
    normalizes = data.get("_last_original_obs") is not None
    if module.startswith("sb3_contrib.ars."):
        actor = _ars(weights, settings, "ARSLinearPolicy" in _literals(data["policy_class"]))
    elif "action_net.weight" in weights:
        actor = _on_policy(weights, settings, sde)
    else:
        weights = weights.part("actor.")
        actor, normalizes = _off_policy(weights, settings, sde), _shows_vec_normalize(data)
        actor = replace(actor, defaults=[_NO_VEC_NORMALIZE] * (not normalizes))
    if weights.names():
        raise _NeedsTraceError(
            f"td3 cannot tell what part {weights.names()[0]!r} plays in the action"
        )
    bounds = _box(space)
    if bounds and len(bounds[0]) != of_kind(actor.layers, Linear)[-1].gives:
        raise PolicyError("its bounds do not fit its actions")
    lacks = "the zip shows signs that it was trained in VecNormalize, but lacks the statistics. "
    return replace(
        actor,
        bounds=bounds,
        terms=terms,
        lacks_bounds=None if bounds else "the bounds of its action space (--bounds LOW:HIGH)",
        lacks_normalizer=lacks + conversions.SAVE_VEC_NORMALIZE if normalizes else None,
    )


def read(entries: Mapping[str, bytes]) -> StoredActor:
    weights = Weights.of(load_checkpoint(entries["policy.pth"]))
    is_recurrent = bool(weights.names(r"^lstm_actor\."))
    try:
        return _read(json.loads(entries["data"]), weights)
    except _NeedsTraceError as cause:
        lines = conversions.TRACE_RECURRENT_PPO if is_recurrent else conversions.TRACE_SB3
        raise PolicyError(f"{cause}. {lines}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise PolicyError(
            f"its description of the model is damaged or unknown: {error!r}"
        ) from None
