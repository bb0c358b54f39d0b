"""rsl_rl's checkpoints, as Isaac Lab, legged_gym and mjlab save them."""

from dataclasses import replace

import numpy as np

from td3_train._actor.layers import Layer, Linear
from td3_train._importers.checkpoints import modules
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import Branches, Function, of_kind
from td3_train._importers.checkpoints.state_dict import read_actor
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer

_CLIP_ACTIONS = "no clip_actions in the env's wrapper. If training had one, give a spec's raw_clip"


def recognises(weights: Weights) -> bool:
    """One model for actor and critic until version 3, and a model for each since."""
    joint = weights.names(r"^model_state_dict\.(actor|student)\.0\.weight$") and weights.names(
        r"^model_state_dict\.(std|log_std|critic\.0\.weight|teacher\.0\.weight)$"
    )
    apart = r"^(actor|student)_state_dict\.(mlp\.(0|input_layer)\.weight|distribution\.)"
    return bool(joint or weights.names(apart))


def empirical_normalizer(statistics: Weights) -> StoredNormalizer | None:
    """FastTD3 has the same."""
    if not statistics.names():
        return None
    mean, deviation = statistics.vector("_mean").numpy(), statistics.vector("_std").numpy()
    statistics.drop("^(_var|count)$")
    statistics.expect_all_taken()
    return StoredNormalizer("rsl_rl", mean, deviation)


def _residual_mlp(model: Weights) -> StoredActor:
    layers: list[Layer] = [
        modules.batch_norm(model, "mlp.input_norm"),
        modules.linear(model, "mlp.input_layer"),
    ]
    while f"{(block := f'mlp.blocks.{len(layers) - 2}')}.linear1.weight" in model:
        path: list[Layer] = []
        for half in "12":
            path += [modules.linear(model, f"{block}.linear{half}")]
            path += [modules.batch_norm(model, f"{block}.norm{half}"), Function("relu")]
        layers.append(Branches("sum", [[], path]))
    norm = replace(modules.layer_norm(model, "mlp.output_norm"), centred=False, epsilon=1e-6)
    return StoredActor("rsl_rl", [*layers, norm, modules.linear(model, "mlp.output_layer")])


def _with_distribution(actor: StoredActor, model: Weights) -> StoredActor:
    layers, last_gaps = modules.without_last_gaps(actor.layers)
    if "distribution.range_scale" in model:  # SAC's
        size = of_kind(layers, Linear)[-1].gives // 2
        half, middle = (
            np.resize(model.vector(f"distribution.range_{part}").numpy(), size)
            for part in ("scale", "offset")
        )
        bounds = middle - half, middle + half
        return replace(actor, layers=layers, output="gaussian_mean,tanh", bounds=bounds)
    if model.drop(r"^(distribution\.)?(log_)?std(_param)?$") or (
        model.modules and not last_gaps and "distribution" not in model.modules
    ):
        # Forks of the library put a Tanh there.
        return actor if last_gaps else replace(actor, output="linear")
    return replace(actor, layers=layers, doubts_head="it has no deviations of its own")


def read(weights: Weights) -> StoredActor:
    if weights.names(r"^model_state_dict\."):
        model = weights.part("model_state_dict.")
        role = "student" if model.names(r"^student\.") else "actor"
        model.drop(r"^(critic|teacher|memory_[ct]\.)")
        normalizer = empirical_normalizer(model.part(f"{role}_obs_normalizer."))
        normalizer = normalizer or empirical_normalizer(weights.part("obs_norm_state_dict."))
        memory = modules.recurrent(model, f"memory_{role[0]}.rnn")
        actor = read_actor("rsl_rl", model, role)
    else:
        model = weights.part(f"{'student' if weights.names('^student_') else 'actor'}_state_dict.")
        normalizer = empirical_normalizer(model.part("obs_normalizer."))
        memory = modules.recurrent(model, "rnn.rnn")
        is_residual = "mlp.input_layer.weight" in model
        actor = _residual_mlp(model) if is_residual else read_actor("rsl_rl", model, "mlp")
    actor = _with_distribution(replace(actor, layers=[*memory, *actor.layers]), model)
    model.expect_all_taken()
    weights.drop(r"^((target_)?critic|privileged|teacher|rnd|disc|amp|return_norm)")
    weights.drop(r"^(iter|infos|log_alpha|max_abs_return)\b")
    weights.expect_all_taken()
    return replace(actor, normalizer=normalizer, defaults=[_CLIP_ACTIONS])
