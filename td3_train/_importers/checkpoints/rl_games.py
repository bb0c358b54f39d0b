"""rl_games' checkpoints of PPO and SAC, as Isaac Gym and Isaac Lab save them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from td3_serve._shared.errors import PolicyError
from td3_train._actor.layers import Layer
from td3_train._importers.checkpoints import modules
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import Branches, UnknownLayer, input_size, width_after
from td3_train._importers.checkpoints.state_dict import read_actor
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer

_CLIP_ACTIONS = (
    "clip_actions: True, so the output is clipped to 1 and rescaled to the bounds. If your config "
    "has False, pass --no-rescale"
)
_NOT_ACTOR = (
    r"^((model\.)?(value|reward|_?amp_input)_mean_std|assymetric_vf|central_val|critic|scaler"
    r"|last_mean_rewards|env_state|epoch|frame|steps)"
)


def _is_sac(weights: Weights) -> bool:
    return "actor.trunk.0.weight" in weights and "critic_target.Q1.0.weight" in weights


def recognises(weights: Weights) -> bool:
    return bool(weights.names(r"^(model\.)?a2c_network\.")) or _is_sac(weights)


def _normalizer(statistics: Weights) -> StoredNormalizer | None:
    if not statistics.names():
        return None
    mean, variance = statistics.vector("running_mean"), statistics.vector("running_var")
    statistics.drop("^count$")
    statistics.expect_all_taken()
    return StoredNormalizer.of_variance("rl_games", mean, variance)


def _with_input(layers: Sequence[Layer]) -> list[Layer]:
    return [Branches("concat", [layers, []])]


def _d2rl(network: Weights) -> list[Layer]:
    """Each layer but the first also gets the MLP's input."""
    layers: list[Layer] = []
    for i in range(len(network.names(r"^actor_mlp\.linears\.\d+\.weight$"))):
        linear = modules.linear(network, f"actor_mlp.linears.{i}")
        norm = modules.ModuleReader(network).read(f"actor_mlp.norm_layers.{i}")
        norm = modules.without_last_gaps(norm)[0]
        layers = (
            [*_with_input(layers), linear, *norm, UnknownLayer("")]
            if i
            else [linear, UnknownLayer(""), *norm]
        )
    return layers


def _arrangements(mlp: list[Layer], rnn: list[Layer]) -> Iterator[list[Layer]]:
    """What before_mlp, concat_input and concat_output make of them."""
    for first in (mlp, _with_input(mlp)):
        yield from ([*first, *rnn], _with_input([*first, *rnn]))
    if mlp:
        yield from ([*rnn, *mlp], [*_with_input(rnn), *mlp])


def _fits(layers: Sequence[Layer], normalizer: StoredNormalizer | None) -> bool:
    try:
        width_after(layers, len(normalizer.mean) if normalizer else input_size(layers))
    except PolicyError:
        return False
    return True


def _read_a2c(network: Weights, normalizer: StoredNormalizer | None) -> StoredActor:
    if network.names(r"^logits\."):
        raise PolicyError("its actions are discrete, and td3 runs continuous ones")
    network.drop(r"^(sigma|value|critic_|c_rnn|c_layer_norm|_disc|_enc)")
    reader = modules.ModuleReader(network)
    if "actor_mlp.linears.0.weight" in network:
        mlp = _d2rl(network)
    elif network.names(r"^actor_mlp\."):
        mlp = reader.read("actor_mlp")
        # Without a list of the modules, the last activation does not show.
        mlp += [UnknownLayer("")] * (
            mlp[-1].name.endswith(tuple("02468")) and "actor_mlp" not in network.modules
        )
    else:
        mlp = []
    own = "a_" if network.names(r"^a_rnn\.") else ""
    rnn = modules.recurrent(network, f"{own}rnn.rnn")
    if f"{own}layer_norm.weight" in network:
        rnn.append(modules.layer_norm(network, f"{own}layer_norm"))
    head = modules.linear(network, "mu")
    network.expect_all_taken()
    if not rnn:
        return StoredActor("rl_games", [*mlp, head], doubts=reader.doubts)
    fits = [[*body, head] for body in _arrangements(mlp, rnn) if _fits([*body, head], normalizer)]
    if len(fits) == 1:
        return StoredActor("rl_games", fits[0], doubts=reader.doubts)
    doubt = "shapes do not tell whether its recurrent layer comes before the MLP or after it"
    return StoredActor("rl_games", [*mlp, *rnn, head], doubts=[doubt])


def read(weights: Weights) -> StoredActor:
    is_sac = _is_sac(weights)
    weights.drop(_NOT_ACTOR)
    model = "model." * bool(weights.names(r"^model\."))
    inner = _normalizer(weights.part(f"{model}running_mean_std."))
    # Older versions, and SAC, save it beside the model. Loading prefers that one.
    normalizer = _normalizer(weights.part("running_mean_std.")) or inner
    if is_sac:
        actor = replace(read_actor("rl_games", weights, "actor.trunk"), output="gaussian_mean,tanh")
    else:
        actor = _read_a2c(weights.part(f"{model}a2c_network."), normalizer)
        actor = replace(actor, defaults=[_CLIP_ACTIONS])
    weights.expect_all_taken()
    return replace(actor, normalizer=normalizer, rescales="always")
