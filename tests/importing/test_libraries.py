"""Importing the checkpoints of robot teams' libraries, against each library's own action.

scripts/test has tests/library_checkpoints.py save them.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import episode, imported

from td3_serve import PolicyError
from td3_serve._shared.errors import UsageError

BOUNDS = {"bounds": "-2,0:2,10"}
ELU = {"activation": "elu"}
RL_GAMES = ELU | BOUNDS | {"output": "linear"}
RELU = {"activation": "relu"} | BOUNDS
# What each needs, and without which it must stop.
FLAGS = {
    "rl_games-mlp": RL_GAMES,
    "rl_games-tanh": RL_GAMES | {"output": "tanh"},
    "rl_games-d2rl": RL_GAMES,
    "rl_games-lstm": RL_GAMES,
    "rl_games-lstm-first": RL_GAMES,
    "rl_games-gru-first-concat": RL_GAMES,
    "rl_games-gru-concat": RL_GAMES,
    "rl_games-lstm-same-sizes": BOUNDS | {"layers": "lstm,linear,elu,linear", "output": "linear"},
    "rl_games-sac": ELU | BOUNDS,
    "skrl-ppo": ELU | {"output": "linear"},
    "skrl-td3": ELU | {"output": "tanh", "bounds": "-1:1"},
    "rsl_rl-sac": ELU,
    "rsl_rl-sac-residual": {},
    "rsl_rl-ppo": ELU,
    "rsl_rl-gru": ELU,
    "rsl_rl-heteroscedastic": ELU | {"output": "gaussian_mean"},
    "rsl_rl-beta": ELU | {"output": "beta_mean", "bounds": "-1:1"},
    "rsl_rl-deterministic": ELU,
    "tianshou-td3": RELU | {"max_action": "1"},
    "tianshou-td3-max-action": RELU | {"max_action": "3"},
    "tianshou-td3-head": RELU | {"activation": "tanh", "max_action": "1"},
    "tianshou-sac": RELU | {"max_action": "none"},
    "tianshou-ppo": RELU | {"max_action": "none", "output": "linear"},
    "tianshou-ppo-bounded": RELU | {"max_action": "1", "output": "linear"},
    **{f"d3rlpy-{name}": {} for name in ("td3bc", "sac", "iql", "bc")},
}


@pytest.fixture
def saved(tmp_path):
    """A copy of a case's folder."""
    if "TD3_LIBRARY_CHECKPOINTS" not in os.environ:
        pytest.skip("needs the libraries' checkpoints, which scripts/test makes")
    root = Path(os.environ["TD3_LIBRARY_CHECKPOINTS"])
    return lambda name: Path(shutil.copytree(root / name, tmp_path / name))


def assert_acts_as_the_library(folder, file="checkpoint", **flags):
    policy, library = imported(folder / file, **flags), np.load(folder / "actions.npz")
    assert policy.backend == "native"
    assert np.ptp(library["actions"], axis=0).min() > 0.01, "a constant would prove little"
    actions = episode(policy, library["observations"])
    np.testing.assert_allclose(actions, library["actions"], atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("name", FLAGS)
def test_each_gives_its_librarys_action_and_names_any_flag_that_is_missing(saved, name):
    folder, flags = saved(name), FLAGS[name]
    assert_acts_as_the_library(folder, **flags)
    for missing in flags:
        with pytest.raises(UsageError, match=f"--{missing.replace('_', '-')} "):
            imported(folder / "checkpoint", **{k: v for k, v in flags.items() if k != missing})


def test_rl_games_without_clip_actions_is_not_rescaled(saved):
    assert_acts_as_the_library(saved("rl_games-unclipped"), **ELU, output="linear", rescale=False)


def test_rl_games_with_a_spec_asks_for_the_envs_action_space(saved):
    folder, flags = saved("rl_games-mlp"), ELU | {"output": "linear"}
    with pytest.raises(UsageError, match="raw_clip"):
        imported(folder / "checkpoint", spec="action.scale = 1", **flags)
    spec = "action = {scale = 1, raw_clip = [[-2, 2], [0, 10]]}"
    assert_acts_as_the_library(folder, spec=spec, **flags)


def test_skrls_policy_that_was_stored_apart_asks_for_its_scaler(saved):
    folder, file, flags = saved("skrl-apart"), "checkpoints/policy_100.pt", FLAGS["skrl-ppo"]
    scaler = (folder / "checkpoints/observation_preprocessor_100.pt").rename(folder / "scaler.pt")
    with pytest.raises(UsageError, match=r"apart from its scaler.*--normalizer FILE"):
        imported(folder / file, **flags)
    with pytest.raises(UsageError, match="give this as --normalizer"):
        imported(scaler)
    assert_acts_as_the_library(folder, file, normalizer=str(scaler), **flags)


def test_skrl_before_version_2_called_observations_states(saved):
    folder = saved("skrl-ppo")
    agent = torch.load(folder / "checkpoint")
    agent["state_preprocessor"] = agent.pop("observation_preprocessor")
    torch.save(agent, folder / "checkpoint")
    assert_acts_as_the_library(folder, **FLAGS["skrl-ppo"])


def test_skrl_does_not_rescale_a_tanh_unless_told(saved):
    with pytest.raises(UsageError, match=r"--rescale.*--no-rescale"):
        imported(saved("skrl-td3") / "checkpoint", **ELU, **BOUNDS, output="tanh")


def test_a_spec_replaces_the_constants_of_a_files_own_scaler(saved):
    folder, flags = saved("skrl-ppo"), FLAGS["skrl-ppo"]
    policy = imported(
        folder / "checkpoint", spec='normalizer = {formula = "skrl", clip = 1}', **flags
    )
    far, farther = episode(policy, [[9, 2, 9, 9, 9], [99, 9, 99, 99, 99]])
    near = episode(policy, [[2, 1.5, -20, 4, 6]])[0]
    np.testing.assert_array_equal([near, far], [farther, farther])


@pytest.mark.parametrize("name", ["td3bc", "sac", "iql", "bc"])
def test_d3rlpys_save_model_asks_for_the_scalers_and_save_policy_needs_nothing(saved, name):
    folder = saved(f"d3rlpy-{name}")
    with pytest.raises(UsageError, match=r"(?s)action scaler.*--normalizer FILE"):
        imported(folder / "model.pt", activation="relu")
    assert_acts_as_the_library(folder, "model.pt", normalizer=str(folder / "params.json"))
    assert_acts_as_the_library(folder, "policy.pt")


def test_d3rlpys_save_model_without_scalers_needs_only_flags(saved):
    flags = {"activation": "relu", "bounds": "-1:1", "normalizer": "none"}
    assert_acts_as_the_library(saved("d3rlpy-bc"), "model.pt", **flags)


def test_an_algorithm_that_samples_its_action_is_refused(saved):
    with pytest.raises(PolicyError, match="BCQ"):
        imported(saved("d3rlpy-bcq") / "checkpoint")
