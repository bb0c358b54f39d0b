"""skrl's checkpoints: a whole agent, or a policy that was stored apart from its scaler."""

import re
from dataclasses import replace
from pathlib import Path

from td3_serve._shared.errors import PolicyError
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import input_size
from td3_train._importers.checkpoints.state_dict import read_state_dict
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer

_POLICY = r"(log_std_parameter|\w+_container\.\d+\.weight)$"
_APART = (
    "it looks like a policy that skrl stored apart from its scaler. Give that with --normalizer "
    "FILE: it is "
    "observation_preprocessor_N.pt, or before skrl 2 state_preprocessor_N.pt"
)
_CONSTANTS = (
    "its scaler's epsilon of 1e-8 and clip_threshold of 5. Give others as epsilon and clip in a "
    'spec\'s [normalizer], with formula = "skrl"'
)


def _is_agent(weights: Weights) -> bool:
    others = r"^(\w+_preprocessor\.current_count|target_critic(_1)?\.)"
    return bool(weights.names(r"^policy\.") and weights.names(rf"^policy\.{_POLICY}|{others}"))


def recognises(weights: Weights, path: Path) -> bool:
    # Its models are modules with attributes, and never a bare Sequential.
    is_model = not (weights.values or weights.names(r"^\d"))
    is_named_so = is_model and re.fullmatch(r"policy_\d+\.pt", path.name)
    return bool(_is_agent(weights) or weights.names(f"^{_POLICY}") or is_named_so)


def is_scaler(weights: Weights) -> bool:
    return "running_variance" in weights


def read_scaler(statistics: Weights) -> StoredNormalizer:
    mean, variance = statistics.vector("running_mean"), statistics.vector("running_variance")
    statistics.drop("^current_count$")
    statistics.expect_all_taken()
    return StoredNormalizer.of_variance("skrl", mean, variance)


def read(weights: Weights) -> StoredActor:
    if not _is_agent(weights):
        actor = read_state_dict(weights)
        return replace(actor, format="skrl", rescales="ask", lacks_normalizer=_APART)
    actor = replace(read_state_dict(weights.part("policy.")), format="skrl", rescales="ask")
    # Before skrl 2, observations were called states. Now states are what only the critic sees.
    parts = [weights.part(f"{name}_preprocessor.") for name in ("observation", "state")]
    observations, states = (read_scaler(part) if part.names() else None for part in parts)
    weights.drop(r"^(value|(target_)?critic|target_policy|discriminator|amp_)")
    weights.expect_all_taken()
    size = input_size(actor.layers)
    if observations and len(observations.mean) != size:
        raise PolicyError(
            f"its scaler has {len(observations.mean)} elements, but its policy takes {size}"
        )
    scaler = observations or (states if states and len(states.mean) == size else None)
    return replace(actor, normalizer=scaler, defaults=[_CONSTANTS] * bool(scaler))
