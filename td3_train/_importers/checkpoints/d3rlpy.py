"""d3rlpy's files: `save` writes the weights with their config, and `save_model` without it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from td3_serve._shared.errors import PolicyError
from td3_train._actor.layers import Layer, Linear
from td3_train._importers.checkpoints import notation
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import UnknownLayer, of_kind
from td3_train._importers.checkpoints.pickles import literals, load_checkpoint
from td3_train._importers.checkpoints.state_dict import read_actor
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer

_SAVE_POLICY = 'In d3rlpy, call algo.save_policy("policy.pt"), and import that'
_LACKS_SCALER = (
    "d3rlpy's save_model leaves out the observation scaler. Give the run's params.json with "
    '--normalizer FILE, or import what algo.save("model.d3") writes'
)
_LACKS_BOUNDS = (
    "the minimum and maximum of its action scaler (--bounds LOW:HIGH), or -1:1 if it had none"
)
_ACTOR = r"^_?(policy|imitator)\._encoder\._(layers|fcs)\.0\.weight$"


def recognises(weights: Weights) -> bool:
    return bool(weights.names(r"^_?(policy|imitator)\._(encoder|fc|mu)\."))


def _activation(name: str) -> list[Layer]:
    kind = "identity" if name == "none" else notation.kind_named(name)
    if kind is None:
        raise PolicyError(f"td3 does not know its activation, {name!r}. {_SAVE_POLICY}")
    return notation.without_weights([notation.LayerToken(kind)])


def _with_activations(layers: Sequence[Layer], encoder: Mapping[str, Any]) -> list[Layer]:
    """In its encoder, each linear layer is followed by the activation, norms and dropout."""
    last, result = of_kind(layers, Linear)[-2], []
    for layer in layers[:-1]:
        result += [] if isinstance(layer, UnknownLayer) else [layer]
        if layer is last and not encoder.get("exclude_last_activation"):
            result += _activation(encoder.get("last_activation") or encoder["activation"])
        elif layer is not last and isinstance(layer, Linear):
            result += _activation(encoder["activation"])
    return [*result, layers[-1]]


def _normalizer(scaler: Mapping[str, Any] | None) -> StoredNormalizer | None:
    kind = scaler["type"] if scaler else "none"
    if not scaler or kind == "none":
        return None
    numbers = {
        key: np.ravel(each).astype(float)
        for key, each in scaler["params"].items()
        if kind != "tuple"
    }
    if kind == "standard":
        return StoredNormalizer("standard", numbers["mean"], numbers["std"], numbers["eps"])
    if kind == "min_max":
        low, high = numbers["minimum"], numbers["maximum"]
        return StoredNormalizer("standard", (high + low) / 2, (high - low) / 2)
    raise PolicyError(f"td3 does not know its scaler, {kind!r}. {_SAVE_POLICY}")


def _configured(actor: StoredActor, config: Mapping[str, Any]) -> StoredActor:
    settings = config["config"]["params"]
    encoder = settings.get("actor_encoder_factory") or settings["encoder_factory"]
    if encoder["type"] not in ("default", "vector"):
        raise PolicyError(f"it has an encoder of its own. {_SAVE_POLICY}")
    size = of_kind(actor.layers, Linear)[-1].gives
    if (list(config["observation_shape"]), config["action_size"]) != (
        [actor.layers[0].takes],
        size,
    ):
        raise PolicyError("its config has other sizes than its weights")
    scaler = settings["action_scaler"]
    ends = {"none": {"minimum": -1, "maximum": 1}, "min_max": scaler["params"]}[scaler["type"]]
    low, high = (np.resize(np.array(ends[end], float), size) for end in ("minimum", "maximum"))
    return StoredActor(
        actor.format,
        _with_activations(actor.layers, encoder["params"]),
        output="tanh",
        bounds=(low, high),
        normalizer=_normalizer(settings["observation_scaler"]),
    )


def _without_dropout(layers: Sequence[Layer]) -> list[Layer]:
    """If every linear layer but the last has two gaps, the second is dropout."""
    gaps = of_kind(layers, UnknownLayer)
    if len(gaps) != 2 * (len(of_kind(layers, Linear)) - 1):
        return list(layers)
    counts = iter(range(len(gaps)))
    return [
        layer for layer in layers if not isinstance(layer, UnknownLayer) or next(counts) % 2 == 0
    ]


def read(weights: Weights, config: str | bytes | None) -> StoredActor:
    """`config` is JSON, as params.json has it."""
    is_crr = weights.names(r"^targ_policy\._mu\.") and not weights.names(r"^_")
    if is_crr or weights.names(r"^_?(vae_|perturbation)|^_imitator\._decoder"):
        raise PolicyError(
            "it is BCQ, BEAR, CRR or PLAS, whose action is not its actor's output alone. "
            f"{_SAVE_POLICY}"
        )
    names = weights.names(_ACTOR)
    if not names:
        raise PolicyError(f"it has an encoder of its own. {_SAVE_POLICY}")
    model = weights.part(names[0].partition(".")[0] + ".")
    is_discrete = (
        "_fc.weight" in model
        and weights.names(r"^q_funcs\.")
        and not weights.names("^_?targ_policy")
    )
    if is_discrete:
        raise PolicyError("its actions are discrete, and td3 runs continuous ones")
    model.drop("^_logstd")
    actor = read_actor("d3rlpy", model, "_encoder", "_fc", "_mu")
    model.expect_all_taken()
    weights.drop("")  # critics, targets and temperatures
    if config is None:
        return replace(
            actor,
            layers=_without_dropout(actor.layers),
            output="tanh",
            lacks_normalizer=_LACKS_SCALER,
            lacks_bounds=_LACKS_BOUNDS,
        )
    try:
        parsed = json.loads(config)
        if parsed["config"]["type"].startswith("discrete"):
            raise PolicyError("its actions are discrete, and td3 runs continuous ones")
        return _configured(actor, parsed)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise PolicyError(f"its config is damaged or unknown ({error!r}). {_SAVE_POLICY}") from None


def read_saved(data: bytes) -> tuple[Weights, str] | None:
    """The weights and config in what `save` wrote. None for any other pickle."""
    try:
        match list(islice(literals(data), 4)):
            case ["torch", bytes(checkpoint), "config", str(config)]:
                return Weights.of(load_checkpoint(checkpoint)), config
    except ValueError:  # it is cut off
        pass
    return None
