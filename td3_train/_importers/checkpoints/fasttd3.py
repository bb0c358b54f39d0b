"""FastTD3's checkpoints, which hold the arguments of their run."""

import math

import numpy as np
import torch

from td3_serve._shared.errors import PolicyError
from td3_train._actor.layers import Layer, Linear
from td3_train._importers.checkpoints import modules
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import Branches, Function, ScaleShift, of_kind
from td3_train._importers.checkpoints.rsl_rl import empirical_normalizer
from td3_train._importers.checkpoints.weights import Weights

_SIMBA_SHIFT = 3.0
_SIMBA_EPSILON = 1e-8


def recognises(weights: Weights) -> bool:
    return "actor_state_dict.noise_scales" in weights


def _mlp(model: Weights, groups: object) -> list[Layer]:
    layers: list[Layer] = []
    for name in ("net.0", "net.2", "net.4", "fc_head.0"):
        if f"{name}.weight" in model:
            layers += [modules.linear(model, name), Function("relu")]
    if "fc_head.linear.weight" in model:  # SimNorm
        if not isinstance(groups, int) or groups < 1:
            raise PolicyError("its arguments lack actor_seq_len, which its SimNorm needs")
        layers += [modules.linear(model, "fc_head.linear")]
        layers += [modules.layer_norm(model, "fc_head.norm"), Function("softmax", groups)]
    return [*layers, modules.linear(model, "fc_mu.0")]


def _simba(model: Weights) -> list[Layer]:
    def scaled(dense: str, scaler: str) -> Linear:
        layer = modules.linear(model, f"{dense}.w")
        gain = model.vector(f"{scaler}.scaler", layer.gives)
        return Linear(layer.name, gain[:, None] * layer.weight, layer.bias)

    unit, first = Function("unit_length", _SIMBA_EPSILON), scaled("embedder.w", "embedder.scaler")
    constant = Linear("", 0 * first.weight[:1, 1:], torch.tensor([_SIMBA_SHIFT]).double())
    layers: list[Layer] = [Branches("concat", [[], [constant]]), unit, first, unit]
    blocks = len(model.names(r"^encoder\.\d+\.alpha_scaler\.scaler$"))
    for block in (f"encoder.{i}" for i in range(blocks)):
        alpha = model.vector(f"{block}.alpha_scaler.scaler") * math.sqrt(first.gives) / (blocks + 1)
        floor = ScaleShift("", None, torch.tensor([_SIMBA_EPSILON]).double())
        path = [scaled(f"{block}.mlp.w1", f"{block}.mlp.scaler"), Function("relu"), floor]
        path += [modules.linear(model, f"{block}.mlp.w2.w"), unit, ScaleShift(block, alpha)]
        layers += [Branches("sum", [[ScaleShift(block, 1 - alpha)], path]), unit]
    last = modules.linear(model, "predictor.mean_w2.w")
    head = Linear(last.name, last.weight, model.vector("predictor.mean_bias", last.gives))
    return [*layers, scaled("predictor.mean_w1", "predictor.mean_scaler"), head]


def read(weights: Weights) -> StoredActor:
    model, arguments = weights.part("actor_state_dict."), weights.part("args.").values
    model.drop(r"^(noise_scales|std_min|std_max)$")
    is_simba = "embedder.w.w.weight" in model
    layers = _simba(model) if is_simba else _mlp(model, arguments.get("actor_seq_len"))
    model.expect_all_taken()
    normalizer = empirical_normalizer(weights.part("obs_normalizer_state."))
    weights.drop(r"^(qnet|critic_)")
    weights.expect_all_taken()
    # Only its wrapper for Isaac Lab scales the action.
    is_isaac = str(arguments.get("env_name")).startswith("Isaac-")
    scale = arguments.get("action_bounds") if is_isaac else None
    high = np.full(
        of_kind(layers, Linear)[-1].gives, scale if isinstance(scale, int | float) else 1.0
    )
    return StoredActor("FastTD3", layers, None, "tanh", (-high, high), normalizer)
