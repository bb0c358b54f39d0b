"""Tianshou's state dicts: of an algorithm, a policy or an actor."""

import re
from dataclasses import replace

import numpy as np

from td3_serve._shared.errors import PolicyError
from td3_train._importers import conversions
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import Function, filled
from td3_train._importers.checkpoints.state_dict import read_actor
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer

_FIRST_LAYER = r"^((.*\.)?actor\.|)preprocess\.model\.model\.0\.weight$"
_SCALING = (
    "action_scaling=True, so the output is clipped to 1 and rescaled to the bounds. Without it, "
    "pass --no-rescale, and --bounds -1:1 if action_bound_method was clip"
)


def _prefixes(weights: Weights) -> list[str]:
    """Of the actor, which the file may hold under several names."""
    return [name.partition("preprocess.")[0] for name in weights.names(_FIRST_LAYER)]


def recognises(weights: Weights) -> bool:
    return bool(_prefixes(weights))


def _normalizer(statistics: Weights) -> StoredNormalizer | None:
    """Its examples save VectorEnvNormObs's statistics with the model."""
    if not statistics.names():
        return None
    mean, variance = statistics.vector("mean"), statistics.vector("var")
    statistics.expect_all_taken()
    epsilon, clip = (statistics.values.get(key, "") for key in ("eps", "clip_max"))
    if isinstance(epsilon, str | None) or isinstance(clip, str):
        raise PolicyError("its obs_rms lacks the numbers eps and clip_max")
    return StoredNormalizer.of_variance("sb3", mean, variance, epsilon=epsilon, clip=clip or np.inf)


def read(weights: Weights) -> StoredActor:
    first, *others = _prefixes(weights)
    if weights.names(r"(^|\.)(vae|actor_perturbation)\."):
        raise PolicyError("it is BCQ, which acts by sampling. td3 runs a deterministic actor")
    is_sac = bool(weights.names(r"(^|\.)critic(\d?_old|2)\."))
    model = weights.part(first) if first else weights
    normalizer = _normalizer(weights.part("obs_rms."))
    for prefix in others:
        copy = weights.part(prefix).tensors
        if copy.keys() != model.tensors.keys() or not all(
            copy[n].equal(model.tensors[n]) for n in copy
        ):
            raise PolicyError(f"it has two actors that differ, {first!r} and {prefix!r}")
    if not model.names(r"^(mu|last)\.model\.0\.weight$"):
        raise PolicyError(f"its actor is none of Tianshou's continuous ones. {conversions.TRACE}")
    is_stochastic = model.drop(r"^sigma(_param$|\.)")
    actor = read_actor("Tianshou", model, "preprocess", "mu" if is_stochastic else "last")
    # Its actors give their own hidden layers no choice of activation.
    head = next(i for i, x in enumerate(actor.layers) if x.name.startswith(("mu.", "last.")))
    actor = replace(
        actor,
        layers=[*actor.layers[:head], *filled(actor.layers[head:], lambda _: [Function("relu")])],
        max_action="mean" if is_stochastic else "output",
        output="tanh" if is_sac or not is_stochastic else None,
    )
    model.expect_all_taken()
    weights.drop(re.escape("_old.") + r"|(^|\.)(critic\d?|_?(log_)?alpha|disc_net)\b")
    weights.expect_all_taken()
    return replace(actor, normalizer=normalizer, rescales="always", defaults=[_SCALING])
