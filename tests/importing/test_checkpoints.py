"""Importing checkpoints, against the torch modules and libraries that wrote them."""

from argparse import Namespace
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from graphs import episode, imported, normal
from gymnasium.spaces import Box
from safetensors.torch import save_file
from torch import nn

from td3_serve import PolicyError
from td3_serve._shared.errors import UsageError

OBS = normal(20, 3) * 3
GIVEN = {"activation": "relu", "output": "tanh", "bounds": "-2,0:2,10"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(activation=nn.ReLU, sizes=(3, 8, 8, 2)):
    return nn.Sequential(
        nn.Linear(*sizes[:2]),
        activation(),
        nn.Linear(*sizes[1:3]),
        activation(),
        nn.Linear(*sizes[2:]),
    )


def named(network, *names):
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    return {
        f"{n}.{key}": value
        for n, layer in zip(names, layers, strict=True)
        for key, value in layer.state_dict().items()
    }


def prefixed(prefix, module):
    return module.state_dict(prefix=prefix)


def run(module, observations=OBS):
    return module(torch.tensor(observations)).detach().numpy()


def stored(tmp_path, checkpoint, **options):
    torch.save(checkpoint, tmp_path / "checkpoint", **options)
    return tmp_path / "checkpoint"


CRITIC = prefixed("", mlp(sizes=(5, 8, 8, 1)))
LAYOUTS = {
    "sequential": lambda net: net.state_dict(),
    "numbered": lambda net: named(net, "l1", "l2", "l3"),
    "with a head": lambda net: named(net, "fc1", "fc2", "mu"),
    "out of order": lambda net: dict(
        reversed(named(net, "layers.8", "layers.9", "layers.10").items())
    ),
    "data parallel": lambda net: prefixed("module.net.", net),
    "compiled": lambda net: {"state_dict": prefixed("_orig_mod.", net), "epoch": 3},
    "gaussian": lambda net: (
        named(net, "linear1", "linear2", "mean_linear")
        | prefixed("log_std_linear.", nn.Linear(8, 2))
    ),
    "whole agent": lambda net: {
        "critic": CRITIC,
        "actor_target": mlp().state_dict(),
        "actor": net.state_dict(),
        "actor_optimizer": {"state": {0: {"exp_avg": torch.zeros(8, 3)}}},
        "total_it": torch.tensor(5),
        "best_score": np.float64(9),
        "criticLocal": CRITIC,
    },
    "with arguments": lambda net: {"actor": net.state_dict(), "args": Namespace(out=Path("runs"))},
    "names of a critic's": lambda net: named(net, "target_encoder", "v", "head"),
    "a list and a head": lambda net: nn.ModuleDict(
        {"layers": nn.ModuleList([net[0], net[2]]), "out": net[4], "hidden_act": net[1]}
    ).state_dict(),
    "flat agent": lambda net: prefixed("pi.pi.", net) | {f"q1.q.{k}": v for k, v in CRITIC.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_common_layouts_of_a_state_dict(tmp_path, layout):
    network = mlp()
    policy = imported(stored(tmp_path, LAYOUTS[layout](network)), **GIVEN)
    np.testing.assert_allclose(policy(OBS), [0, 5] + [2, 5] * np.tanh(run(network)), atol=1e-5)


def test_the_old_torch_format_and_safetensors(tmp_path):
    network = mlp()
    save_file(named(network, "l1", "l2", "head"), tmp_path / "weights")
    for file in (
        tmp_path / "weights",
        stored(tmp_path, network.state_dict(), _use_new_zipfile_serialization=False),
    ):
        np.testing.assert_allclose(
            imported(file, activation="relu", output="linear")(OBS), run(network), atol=1e-5
        )


@pytest.mark.parametrize(
    "name",
    ["Tanh", "ELU", "SiLU", "LeakyReLU", "SELU", "GELU", "Mish", "Sigmoid", "Softplus", "Softsign"],
)
def test_each_activation_is_torchs_and_fuses(tmp_path, name):
    network = mlp(getattr(nn, name))
    policy = imported(stored(tmp_path, network.state_dict()), activation=name, output="linear")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)
    assert len(policy._loaded.core.layers) == 3


def test_a_normalisation_stands_where_its_number_says(tmp_path):
    network = nn.Sequential(
        nn.Linear(3, 8),
        nn.LayerNorm(8),
        nn.ReLU(),
        nn.Linear(8, 8),
        nn.ReLU(),
        nn.BatchNorm1d(8),
        nn.Linear(8, 2),
    )
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    run(network)
    policy = imported(stored(tmp_path, network.state_dict()), activation="relu", output="linear")
    np.testing.assert_allclose(policy(OBS), run(network.eval()), atol=1e-5)


def test_a_stored_action_scale_multiplies_a_linear_output(tmp_path):
    network = mlp()
    file = stored(tmp_path, network.state_dict() | {"action_scale": torch.tensor(0.25)})
    policy = imported(file, activation="relu", output="linear")
    np.testing.assert_allclose(policy(OBS * 9), 0.25 * run(network, OBS * 9), atol=1e-5)


def test_an_order_that_shapes_do_not_tell_is_asked_for(tmp_path):
    network, flags = mlp(sizes=(3, 8, 8, 8)), {"output": "linear"}
    save_file(named(network, "fc1", "neck", "head"), file := tmp_path / "weights")
    with pytest.raises(UsageError, match=r"(?s)keeps no order.*--layers fc1=linear,\?,head="):
        imported(file, activation="relu", **flags)
    with pytest.raises(UsageError, match="name each"):
        imported(file, layers="linear,relu,linear,relu,linear", **flags)
    policy = imported(file, layers="fc1=linear,relu,neck=linear,relu,head=linear", **flags)
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


def test_modules_that_were_made_out_of_order_are_put_in_the_one_that_fits(tmp_path):
    network = mlp()
    state = dict(reversed(named(network, "input", "hidden", "output").items()))
    policy = imported(stored(tmp_path, state), activation="relu", output="linear")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


def between(*middle):
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Linear(8, 2)).eval()


PLAIN_NORM = nn.LayerNorm(8, elementwise_affine=False)


@pytest.mark.parametrize(
    ("network", "template", "answer"),
    [
        (
            between(nn.Dropout(), nn.LayerNorm(8), nn.ReLU()),
            "linear,?,layer_norm,?,linear",
            "linear,dropout,layer_norm,relu,linear",
        ),
        (
            between(PLAIN_NORM, nn.ReLU()),
            "linear,?,?,linear",
            "linear,plain_layer_norm,relu,linear",
        ),
        (between(nn.ReLU(), nn.Dropout()), "linear,?,?,linear", "Linear, ReLU, Linear"),
        (between(nn.PReLU()), "linear,layer_norm,linear", "linear,prelu,linear"),
        (
            between(nn.GroupNorm(2, 8), nn.ELU(0.5), nn.Dropout()),
            "linear,layer_norm,?,?,linear",
            "linear,group_norm:2,elu:0.5,linear",
        ),
    ],
)
def test_what_lies_between_layers_is_asked_for(tmp_path, network, template, answer):
    file = stored(tmp_path, network.state_dict())
    with pytest.raises(UsageError) as caught:
        imported(file, activation="relu", output="linear")
    assert f"--layers {template}\n".replace(",?", "") in str(caught.value).replace(",?", "")
    policy = imported(file, layers=answer, output="linear")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ("linear,?,linear", "for each '.'"),
        ("linear,relu", "leaves out '2'"),
        ("linear,layer_norm,linear", "One without them is plain_layer_norm"),
        ("linear,rellu,linear", "Did you mean 'relu'"),
        ("linear,relu:2,linear", "takes no number"),
        ("linear,elu:x,linear", "above 0"),
        ("linear,relu,linear,tanh", "differ"),
    ],
)
def test_a_mistake_in_layers_is_named(tmp_path, layers, words):
    with pytest.raises(UsageError, match=words):
        imported(stored(tmp_path, between(nn.ReLU()).state_dict()), layers=layers, output="linear")


@pytest.mark.parametrize("middle", ["relu", "identity"])
def test_a_trunk_that_ends_in_a_linear_layer_leaves_a_place_for_an_activation(tmp_path, middle):
    network = mlp()
    file = stored(tmp_path, nn.ModuleDict({"trunk": network[:3], "mu": network[4]}).state_dict())
    with pytest.raises(UsageError, match=r"--layers linear,\?,linear,\?,linear\n"):
        imported(file, activation="relu", output="linear")
    network[3] = nn.ReLU() if middle == "relu" else nn.Identity()
    name = f"Imitating-{tmp_path.name}-v0"
    gymnasium.register(name, lambda: Imitating(lambda obs: run(network, obs)))
    policy = imported(file, env=name, activation="relu", output="linear")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


def test_a_module_after_the_last_layer_must_be_accounted_for(tmp_path):
    network = nn.Sequential(*mlp(), nn.Sigmoid())
    file = stored(tmp_path, network.state_dict())
    with pytest.raises(UsageError, match="the module after its last layer"):
        imported(file, activation="relu", output="linear")
    policy = imported(file, activation="relu", output="sigmoid")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


def test_a_head_with_deviations_is_asked_about_where_the_critic_shows_it(tmp_path):
    network = mlp(sizes=(3, 8, 8, 4))
    file = stored(tmp_path, {"actor": network.state_dict(), "critic": CRITIC})
    with pytest.raises(UsageError, match=r"half as many actions.*--output gaussian_mean,tanh"):
        imported(file, activation="relu", output="tanh", bounds="-1:1")
    policy = imported(file, activation="relu", output="gaussian_mean,tanh", bounds="-1:1")
    np.testing.assert_allclose(policy(OBS), np.tanh(run(network)[:, :2]), atol=1e-5)


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: mlp().state_dict() | {"obs_mean": torch.ones(3)}, "'obs_mean'"),
        (
            lambda _: {"actor": mlp().state_dict(), "obs_rms": {"mean": torch.ones(3)}},
            "'obs_rms.mean'",
        ),
        (lambda _: {"actor": mlp().state_dict(), "obs_mean": np.ones(3)}, "'obs_mean'"),
        (
            lambda _: named(mlp(), "l1", "l2", "l3") | named(mlp(), "l4", "l5", "l6"),
            "not one chain",
        ),
        (lambda _: prefixed("conv.", nn.Conv1d(1, 1, 1)) | mlp().state_dict(), "'conv.weight'"),
        (lambda _: {"weight": torch.full((2, 3), np.nan)}, "NaN"),
        (lambda _: prefixed("actor.", mlp()) | {"obsSigma": torch.ones(3)}, "'obsSigma'"),
        (lambda _: prefixed("actor.", mlp()) | {"default_pose": torch.ones(2)}, "'default_pose'"),
        (lambda _: mlp().state_dict() | {"mean_buffer": torch.ones(3)}, "'mean_buffer'"),
        (lambda _: {"actor": mlp().state_dict(), "obs_mean": [0.5, 1, 2]}, "'obs_mean'"),
        (lambda _: rsl_rl(3, mlp(), {}) | {"obs_scaler": STATISTICS}, "'obs_scaler._mean'"),
        (lambda _: {"actor": mlp().state_dict(), "scaler": {"mu": [0, 1.5, 2]}}, "'scaler.mu'"),
        (lambda _: mlp().state_dict() | {"buffer": {"state_mean": np.ones(3)}}, "state_mean"),
        (lambda _: {"actor": mlp().state_dict(), "obs_scale": 0.1}, "'obs_scale'"),
        (
            lambda _: (
                named(mlp(), "l1", "l2", "beta_head") | prefixed("alpha_head.", nn.Linear(8, 2))
            ),
            "not one chain",
        ),
        (lambda _: {"actor": mlp().state_dict(), "returns": deque([1.0])}, r'(?s)\["actor"\]'),
        (lambda _: {"step": 3}, "no weights"),
        (lambda _: mlp(), "torch.jit.trace"),
        (lambda folder: {"actor": Writes(folder / "written")}, "runs no code"),
    ],
)
def test_what_cannot_be_understood_is_refused_and_not_ignored(tmp_path, make, words):
    with pytest.raises(PolicyError, match=words):
        imported(stored(tmp_path, make(tmp_path)), **GIVEN)
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    "state",
    [
        named(mlp(), "a", "b", "c") | prefixed("ln.", nn.LayerNorm(8)),
        named(mlp(), "0", "2", "3"),
        named(mlp(), "1", "3", "5"),
        nn.ModuleDict({"net": mlp(), "ln": PLAIN_NORM}).state_dict(),
        nn.ModuleDict({"net": mlp(), "actor_norm": PLAIN_NORM}).state_dict(),
        nn.ModuleDict({"net": mlp(), "sigmoid": nn.Sigmoid()}).state_dict(),
        nn.ModuleDict({"net": mlp(sizes=(3, 8, 8, 4)), "mu": nn.Linear(4, 2)}).state_dict(),
    ],
)
def test_any_sign_of_more_than_activations_leads_to_a_question(tmp_path, state):
    with pytest.raises(UsageError, match="--layers "):
        imported(stored(tmp_path, state), **GIVEN)


class Imitating(gymnasium.Env):
    """Rewards the action that `teacher` gives."""

    observation_space, action_space = Box(-9, 9, (3,)), Box(-2, 2, (2,))

    def __init__(self, teacher):
        self.teacher = teacher

    def reset(self, seed=None, **_):
        super().reset(seed=seed)
        self.seen = self.np_random.normal(size=3).astype(np.float32) * 3
        return self.seen, {}

    def step(self, action):
        miss = np.abs(action - self.teacher(self.seen[None])[0]).sum()
        return self.seen, -float(miss), True, False, {}


@pytest.mark.parametrize(
    ("middle", "ending"),
    [
        ([nn.Dropout(), nn.LayerNorm(8), nn.ReLU()], lambda x: 2 * np.tanh(x)),
        ([nn.ReLU(), nn.LayerNorm(8), nn.Dropout()], lambda x: 2 * np.clip(x, -1, 1)),
        ([PLAIN_NORM, nn.ReLU()], np.tanh),
    ],
)
def test_episodes_settle_the_order_of_layers_and_the_scaling(tmp_path, middle, ending):
    network = between(*middle)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    name = f"Imitating-{tmp_path.name}-v0"
    gymnasium.register(name, lambda: Imitating(lambda obs: ending(run(network, obs))))
    policy = imported(stored(tmp_path, network.state_dict()), env=name, activation="relu")
    np.testing.assert_allclose(policy(OBS), ending(run(network)), atol=1e-5)


def test_episodes_that_settle_nothing_lead_to_a_question(tmp_path):
    file = stored(tmp_path, mlp(sizes=(3, 4, 4, 1)).state_dict())
    with pytest.raises(
        UsageError, match=r"(?s)Pass those that it was trained with.*--activation relu"
    ):
        imported(file, env="Pendulum-v1", output="tanh")
    contract = imported(file, env="Pendulum-v1", activation="relu", output="tanh").contract
    assert (contract.action_high[0], contract.period, contract.source["env"]) == (
        2,
        0.05,
        "Pendulum-v1",
    )
    assert 0.9 < contract.observation_high[0] <= 1
    with pytest.raises(UsageError, match="gives 2 observations, but the policy takes 3"):
        imported(file, env="MountainCarContinuous-v0", activation="relu", output="tanh")


@pytest.mark.parametrize("head", ["fc_mu", "fc_mean"])
def test_cleanrl_off_policy(tmp_path, head, capsys):
    network = mlp()
    actor = {"action_scale": torch.tensor([[2.0, 5]]), "action_bias": torch.tensor([[0.0, 5]])}
    actor |= named(network, "fc1", "fc2", head) | (
        prefixed("fc_logstd.", nn.Linear(8, 2)) if head == "fc_mean" else {}
    )
    policy = imported(stored(tmp_path, (actor, CRITIC, CRITIC)))
    np.testing.assert_allclose(policy(OBS), [0, 5] + [2, 5] * np.tanh(run(network)), atol=1e-5)
    assert "Took relu" in capsys.readouterr().err


def test_cleanrl_ppo_asks_for_the_normaliser_that_it_did_not_save(tmp_path):
    network = mlp(nn.Tanh)
    agent = (
        {"actor_logstd": torch.zeros(1, 2)}
        | prefixed("critic.", mlp())
        | prefixed("actor_mean.", network)
    )
    with pytest.raises(UsageError, match=r"(?s)does not save the statistics.*--normalizer none"):
        imported(stored(tmp_path, agent))
    policy = imported(stored(tmp_path, agent), normalizer="none")
    np.testing.assert_allclose(policy(OBS), run(network), atol=1e-5)


STATISTICS = {
    "_mean": torch.tensor([[1.0, -2, 300]]),
    "_std": torch.tensor([[0.02, 3, 0.5]]),
    "_var": torch.ones(1, 3),
    "count": torch.tensor(9),
}


def rsl_rl(version, network, memory):
    def inside(prefix, tensors):
        return {prefix + key: value for key, value in tensors.items()}

    if version == 4:
        actor = (
            inside("obs_normalizer.", STATISTICS)
            | prefixed("mlp.", network)
            | inside("rnn.rnn.", memory)
        )
        return {
            "actor_state_dict": actor | {"distribution.std_param": torch.ones(2)},
            "critic_state_dict": prefixed("mlp.", mlp()),
        }
    model = {"std": torch.ones(2)} | prefixed("actor.", network) | prefixed("critic.", mlp())
    model |= inside("memory_a.rnn.", memory) | inside("memory_c.rnn.", memory)
    if version == 3:
        return {
            "model_state_dict": model
            | inside("actor_obs_normalizer.", STATISTICS)
            | inside("critic_obs_normalizer.", STATISTICS)
        }
    return {"model_state_dict": model, "obs_norm_state_dict": STATISTICS, "iter": 5, "infos": None}


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize("cell", [None, nn.LSTM, nn.GRU])
def test_rsl_rl_with_its_normaliser(tmp_path, version, cell):
    network, memory = mlp(nn.ELU, (5 if cell else 3, 8, 8, 2)), cell(3, 5, 2) if cell else None
    file = stored(tmp_path, rsl_rl(version, network, memory.state_dict() if cell else {}))
    with pytest.raises(UsageError, match="--activation"):
        imported(file)
    observations = OBS * np.float32([0.02, 3, 0.5]) + np.float32([1, -2, 300])
    features = (torch.tensor(observations) - STATISTICS["_mean"]) / (STATISTICS["_std"] + 0.01)
    expected = network(memory(features)[0] if cell else features).detach()
    np.testing.assert_allclose(
        episode(imported(file, activation="elu"), observations), expected, atol=1e-5
    )


def test_fasttd3_has_its_normaliser_and_scales_for_isaac_lab(tmp_path):
    network = nn.Sequential(*mlp(sizes=(3, 16, 8, 4)), nn.ReLU(), nn.Linear(4, 2), nn.Tanh())
    actor = named(network, "net.0", "net.2", "fc_head.0", "fc_mu.0")
    actor |= {name: torch.ones(4, 1) for name in ("noise_scales", "std_min", "std_max")}
    saved = {"actor_state_dict": actor, "qnet_state_dict": CRITIC}
    saved |= {"obs_normalizer_state": STATISTICS, "critic_obs_normalizer_state": STATISTICS}
    observations = OBS + np.float32([1, -2, 300])
    features = (observations - STATISTICS["_mean"].numpy()) / (STATISTICS["_std"].numpy() + 0.01)
    for env, scale in (("Isaac-Lift-Cube-Franka-v0", 3), ("G1JoystickFlatTerrain", 1)):
        policy = imported(
            stored(tmp_path, saved | {"args": {"env_name": env, "action_bounds": 3.0}})
        )
        np.testing.assert_allclose(policy(observations), scale * run(network, features), atol=1e-5)


def test_a_checkpoint_beside_a_normalisers_file_asks_for_it(tmp_path):
    (tmp_path / "obs_rms.pkl").touch()
    with pytest.raises(UsageError, match=r"(?s)obs_rms.pkl lies beside it.*--normalizer none"):
        imported(stored(tmp_path, mlp().state_dict()), **GIVEN)
