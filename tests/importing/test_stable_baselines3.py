"""Importing the zips of Stable-Baselines3 and sb3-contrib, against `predict`."""

import io
import json
import pickle
import textwrap
import zipfile

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from agents import box
from graphs import episode, imported, normal
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import RescaleAction
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from td3_serve import PolicyError, Runner
from td3_serve._shared.errors import Td3Error, UsageError

OBS = normal(20, 3) * 3


class Uneven(gymnasium.Env):
    action_space = box([-2, 0.1], [0.5, 30])

    def __init__(self, observation_space=None):
        self.observation_space = observation_space or Box(5, 6, (3,))

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(-action.sum()), False, False, {}


def trained(algorithm, env=None, policy="MlpPolicy", use_sde=False, **network):
    on_policy = algorithm in ("PPO", "A2C", "TRPO", "RecurrentPPO")
    settings = {"n_steps": 16} if on_policy else {"learning_starts": 16, "buffer_size": 99}
    settings |= {} if algorithm == "A2C" else {"batch_size": 16}
    settings |= {"use_sde": True} if use_sde else {}
    network = {"net_arch": [16, 12]} | network
    model = (getattr(sb3, algorithm, None) or getattr(sb3_contrib, algorithm))(
        policy,
        env or Uneven(),
        policy_kwargs=network,
        learning_rate=0.01,
        seed=0,
        device="cpu",
        **settings,
    )
    return model.learn(32)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("TD3", {}),
        ("DDPG", {"activation_fn": nn.Tanh}),
        ("SAC", {}),
        ("SAC", {"use_sde": True, "clip_mean": 0.3}),
        ("PPO", {}),
        ("PPO", {"activation_fn": nn.LeakyReLU, "net_arch": {"pi": [], "vf": [4]}}),
        ("PPO", {"use_sde": True, "squash_output": True}),
        ("A2C", {"activation_fn": nn.ELU}),
        ("TRPO", {}),
        ("TQC", {}),
        ("CrossQ", {}),
        ("CrossQ", {"batch_norm_eps": 0.1, "use_sde": True, "activation_fn": nn.Hardswish}),
        ("CrossQ", {"batch_norm": False}),
    ],
)
def test_stable_baselines3_gives_predicts_actions(tmp_path, algorithm, options):
    model = trained(algorithm, **options)
    model.save(tmp_path / "model.zip")
    policy = imported(tmp_path / "model.zip")
    np.testing.assert_allclose(policy(OBS), model.predict(OBS, deterministic=True)[0], atol=2e-5)
    np.testing.assert_array_equal(policy.contract.action_low, Uneven.action_space.low)


def test_stable_baselines3_with_a_dict_observation(tmp_path):
    space = Dict([("speed", Box(-1, 1, (2, 2))), ("goal", box([0, 1], [1, 2]))])
    model = trained("TD3", Uneven(space), "MultiInputPolicy")
    model.save(tmp_path / "model.zip")
    observation = space.sample()
    action = Runner(imported(tmp_path / "model.zip")).step(observation)
    np.testing.assert_allclose(action, model.predict(observation)[0], atol=2e-5)
    with pytest.raises(UsageError, match="records the activation relu"):
        imported(tmp_path / "model.zip", activation="tanh")


def test_stable_baselines3_before_version_2_had_shared_layers(tmp_path):
    model = trained("PPO")
    model.save(tmp_path / "new.zip")
    data = json.loads(zipfile.ZipFile(tmp_path / "new.zip").read("data"))
    for space in (data["observation_space"], data["action_space"]):
        space |= {":type:": "<class 'gym.spaces.box.Box'>", "shape": space.pop("_shape")}
    weights = {
        key.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): value
        for key, value in model.policy.state_dict().items()
    }
    torch.save(weights, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", file.getvalue())
    expected = model.predict(OBS, deterministic=True)[0]
    np.testing.assert_allclose(imported(tmp_path / "old.zip")(OBS), expected, atol=2e-5)


def test_vec_normalize_goes_in_by_the_lines_that_the_error_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = VecNormalize(DummyVecEnv([Uneven]))
    model = trained("PPO", env)
    model.save("model.zip")
    env.save("vecnormalize.pkl")
    messages = []
    for name in ("vecnormalize.pkl", "model.zip"):
        with pytest.raises(Td3Error, match=r"numpy\.savez") as caught:
            imported(tmp_path / name)
        messages.append(str(caught.value).split("\n\n"))
    (_, lines, _, spec), _ = messages
    assert len(lines.splitlines()) == 2
    exec(textwrap.dedent(lines), {"pickle": pickle})
    policy = imported(tmp_path / "model.zip", spec=textwrap.dedent(spec))
    observations = 5.5 + OBS
    assert np.abs(env.normalize_obs(observations)).max() == 10, "some are clipped"
    expected = model.predict(env.normalize_obs(observations), deterministic=True)[0]
    np.testing.assert_allclose(policy(observations), expected, atol=2e-5)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_vec_normalize_on_a_dict_normalises_and_clips_only_its_keys(
    tmp_path, monkeypatch, algorithm
):
    monkeypatch.chdir(tmp_path)
    space = Dict({"goal": Box(5, 6, (2,)), "speed": Box(5, 6, (2, 2), np.float64)})
    env = VecNormalize(DummyVecEnv([lambda: Uneven(space)]), norm_obs_keys=["speed"], clip_obs=2)
    model = trained(algorithm, env, "MultiInputPolicy")
    model.save("model.zip")
    env.save("statistics.pkl")
    with pytest.raises(UsageError, match="trained in VecNormalize") as caught:
        imported(tmp_path / "model.zip")
    lines, _, spec = str(caught.value).split("\n\n")[1:4]
    exec(textwrap.dedent(lines).replace("vecnormalize.pkl", "statistics.pkl"), {})
    observation = {"goal": np.float32([3, -4]), "speed": np.array([[5.5, 9], [5.4, 0]])}
    action = Runner(imported(tmp_path / "model.zip", spec=textwrap.dedent(spec))).step(observation)
    expected = model.predict(env.normalize_obs(observation), deterministic=True)[0]
    np.testing.assert_allclose(action, expected, atol=2e-5)


def test_an_off_policy_model_asks_where_anything_shows_vec_normalize(tmp_path):
    trained("TD3", VecNormalize(DummyVecEnv([Uneven]))).save(tmp_path / "inside.zip")
    with pytest.raises(UsageError, match="trained in VecNormalize"):
        imported(tmp_path / "inside.zip")
    trained("TD3").save(tmp_path / "model.zip")
    (tmp_path / "vec_normalize.pkl").touch()
    with pytest.raises(UsageError, match=r"vec_normalize\.pkl lies beside it"):
        imported(tmp_path / "model.zip")
    for answer in ({"spec": 'normalizer.formula = "none"'}, {"normalizer": "none"}):
        assert "warning" not in imported(tmp_path / "model.zip", **answer).contract.source


@pytest.mark.parametrize(
    "options", [{}, {"n_lstm_layers": 2, "enable_critic_lstm": False, "net_arch": []}]
)
def test_recurrent_ppo_keeps_its_lstms_state(tmp_path, options):
    model = trained("RecurrentPPO", policy="MlpLstmPolicy", lstm_hidden_size=6, **options)
    model.save(tmp_path / "model.zip")
    actions = episode(imported(tmp_path / "model.zip"), OBS)
    np.testing.assert_allclose(actions, recurrent_actions(model), atol=2e-5)


def recurrent_actions(model):
    state, actions = None, []
    for row in OBS:
        action, state = model.predict(row, state, deterministic=True)
        actions.append(action)
    return actions


@pytest.mark.parametrize("policy", ["MlpPolicy", "LinearPolicy"])
@pytest.mark.parametrize("options", [{}, {"squash_output": True}, {"squash_output": False}])
def test_ars_gives_predicts_actions(tmp_path, policy, options):
    model = sb3_contrib.ARS(policy, Uneven(), policy_kwargs=options, zero_policy=False, seed=0)
    model.save(tmp_path / "model.zip")
    actions = imported(tmp_path / "model.zip")(OBS)
    np.testing.assert_allclose(actions, model.predict(OBS)[0], atol=2e-5)


@pytest.mark.parametrize(
    "space",
    [
        Box(-0.004, 0.004, (2,)),
        Box(-1 / 3, np.array([0.1234567891, 7]), dtype=np.float64),
        Box(-0.004, 0.004, (1200,)),  # which NumPy abridges
    ],
)
def test_bounds_are_exact_however_numpy_prints(tmp_path, space):
    env = Uneven()
    env.action_space = space
    model = trained("TD3", env)
    with np.printoptions(precision=2, suppress=True):
        model.save(tmp_path / "model.zip")
    policy = imported(tmp_path / "model.zip")
    np.testing.assert_allclose(policy.contract.action_high, space.high, rtol=2e-7)
    np.testing.assert_allclose(policy(OBS), model.predict(OBS)[0], atol=1e-5 * space.high.max())


def test_a_model_that_was_trained_on_unit_actions_asks_about_other_bounds(tmp_path):
    model = trained("TD3", RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1))
    model.save(file := tmp_path / "model.zip")
    with pytest.raises(UsageError, match=r"--rescale.*--no-rescale"):
        imported(file, bounds="-2:2")
    actions = imported(file, bounds="-2:2", rescale=True)(OBS)
    np.testing.assert_allclose(actions, 2 * model.predict(OBS)[0], atol=2e-5)


class Ninth(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations) / 9


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize(
    ("algorithm", "space"),
    [
        ("TD3", None),
        ("SAC", None),
        ("PPO", None),
        ("PPO", Dict(a=Box(5, 6, (1,)), b=Box(5, 6, (2,)))),
    ],
)
def test_a_policy_class_of_ones_own_is_refused_with_lines_that_export_it(
    tmp_path, monkeypatch, algorithm, space
):
    monkeypatch.chdir(tmp_path)

    class Own(getattr(sb3, algorithm).policy_aliases["MultiInputPolicy" if space else "MlpPolicy"]):
        def __init__(self, *given, **options):
            super().__init__(
                *given, **options, **{} if space else {"features_extractor_class": Ninth}
            )

    model = trained(algorithm, Uneven(space), Own)
    model.save("model.zip")
    with pytest.raises(PolicyError, match="does not hold its code") as caught:
        imported(tmp_path / "model.zip")
    exec(textwrap.dedent(str(caught.value).split("\n\n")[1]), {"model": model})
    expected = model.predict(
        {"a": OBS[:, :1], "b": OBS[:, 1:]} if space else OBS, deterministic=True
    )
    np.testing.assert_allclose(imported(tmp_path / "actor.pt")(OBS), expected[0], atol=2e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
def test_recurrent_ppo_with_an_extractor_gets_lines_that_keep_its_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = trained(
        "RecurrentPPO", policy="MlpLstmPolicy", lstm_hidden_size=6, features_extractor_class=Ninth
    )
    model.save("model.zip")
    with pytest.raises(PolicyError, match="--state h=output_1 --state c=output_2") as caught:
        imported(tmp_path / "model.zip")
    exec(textwrap.dedent(str(caught.value).split("\n\n")[1]), {"model": model})
    policy = imported(tmp_path / "actor.pt", state=["h=output_1", "c=output_2"])
    np.testing.assert_allclose(episode(policy, OBS), recurrent_actions(model), atol=2e-5)


def test_discrete_actions_are_refused(tmp_path):
    trained("PPO", "CartPole-v1").save(tmp_path / "model.zip")
    with pytest.raises(PolicyError, match="Discrete"):
        imported(tmp_path / "model.zip")
