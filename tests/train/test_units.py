"""A task is learnt in any units, and one that is well scaled already is left alone."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from agents import small_agent
from gymnasium.spaces import Box, Dict
from plants import QUICK, Regulator
from safetensors.numpy import load_file

from td3_serve import Policy
from td3_train import Agent, evaluate, export, train
from td3_train._agent.agent import state_of
from td3_train._config.presets import PRESETS

TANK = Path(__file__).parents[2] / "examples" / "heated_tank.py"


def earned(folder, preset="td3", settings=None, **units):
    """By the exported policy, in the plain task's units."""
    env = partial(Regulator, **units)
    run = train(env, preset, out=folder, **QUICK | (settings or {}))
    policy = export(run, folder / "policy.onnx")
    return evaluate(policy, env, episodes=20).mean_return / units.get("reward", 1)


def random_units(seed):
    random = np.random.default_rng(seed)
    scale = 10 ** random.uniform(-6, 6, 2)
    offset = scale * random.choice([-1, 1], 2) * 10 ** random.uniform(0, 3.5, 2)
    return {"scale": scale, "offset": offset, "reward": 10 ** random.uniform(-6, 6)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    result = earned(tmp_path_factory.mktemp("plain"))
    assert result > -1
    return result


@pytest.mark.parametrize("seed", range(8))
def test_a_task_in_random_units_earns_what_the_plain_one_does(tmp_path, plain, seed):
    assert earned(tmp_path, **random_units(seed)) == pytest.approx(plain, abs=0.15)


@pytest.mark.parametrize(
    "units", [{"scale": [11, 0.11], "offset": [0, 1.8]}, {"scale": [0.11, 10]}]
)
def test_so_does_one_whose_units_are_only_uneven(tmp_path, plain, units):
    settings = {"warmup_steps": 1000, "steps": 2500}  # it takes that many to tell
    assert earned(tmp_path, settings=settings, **units) == pytest.approx(plain, abs=0.15)


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"td3"}))
def test_every_preset_learns_in_physical_units(tmp_path, preset):
    units = {"scale": [4e-5, 3e3], "offset": [1e-3, 1e5], "reward": 5e3}
    often = {"policy_delay": 2, "updates_per_step": 1, "num_envs": 1}  # for so short a run
    assert earned(tmp_path, preset, often, **units) > -1


def test_the_same_task_fails_without_the_scaling(tmp_path):
    off = {"normalize_observations": False, "reward_scale": 1}
    with pytest.warns(UserWarning, match="is constant"):
        assert earned(tmp_path, settings=off, scale=10, offset=1e5, reward=5e3) < -10


def test_the_running_normaliser_scales_up_a_signal_of_a_millionth(tmp_path, plain):
    result = earned(tmp_path, settings={"normalize_observations": True}, scale=1e-6)
    assert result == pytest.approx(plain, abs=0.15)


@pytest.mark.parametrize("env", ["Pendulum-v1", "Ant-v5", "HalfCheetah-v5", "Walker2d-v5"])
def test_a_well_scaled_task_is_learnt_bit_for_bit_as_without_scaling(
    short_run, tmp_path, capsys, env
):
    settings = {"steps": 1300, "warmup_steps": 1000, "eval_episodes": 0}
    auto = short_run(env, **settings)
    assert "well scaled" in capsys.readouterr().err
    off = {"normalize_observations": False, "reward_scale": 1}
    raw = short_run(env, out=tmp_path / "raw", **settings | off)
    ours, theirs = (load_file(run.path / "latest.safetensors") for run in (auto, raw))
    for name in ("actor.weight0", "critics.weight0"):
        np.testing.assert_array_equal(ours[name], theirs[name])


def test_training_shows_what_it_chose(command):
    flags = ["--steps", 210, "--set", "warmup_steps=200", "--set", "eval_episodes=0"]
    status, _, said = command("train", f"{TANK}:make_env", *flags)
    assert status == 0
    assert "  pressure: (x - " in said
    assert "Dividing the rewards by " in said


def feed(agent, observations, rewards):
    for obs, reward in zip(observations, rewards, strict=True):
        agent.observe(obs, [0], reward, obs, True, False)
        losses = agent.update()
    return losses


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("executor", ["auto", "torch"])
@pytest.mark.parametrize("reward", [3e-6, 3e6])
def test_values_are_reported_in_the_envs_own_units(executor, reward):
    agent = small_agent(critic_lr=1e-2, executor=executor)
    assert feed(agent, normal(400, 1), [reward] * 400).q_value == pytest.approx(reward, rel=0.02)


def test_the_critics_keep_their_values_when_much_larger_rewards_arrive():
    agent = small_agent(critic_lr=1e-2)
    feed(agent, normal(400, 1), [3e-4] * 400)
    divisor = state_of(agent).experience.scaling.reward_divisor
    assert agent.update().q_value == pytest.approx(3e-4, rel=0.1)
    for _ in range(4):
        agent.observe([0], [0], 2.0, [0], True, False)
    assert agent.update().q_value == pytest.approx(3e-4, rel=0.1)
    assert state_of(agent).experience.scaling.reward_divisor > 40 * divisor


def test_a_given_reward_scale_is_the_only_one():
    agent = small_agent(critic_lr=1e-2, reward_scale=1e-6)
    assert feed(agent, normal(400, 1), [3e6] * 400).q_value == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("size", [1e-6, 0.02, 80, 1e6])
def test_an_element_that_only_moves_later_is_scaled_then_and_alone(size):
    agent, rows = small_agent(Box(-np.inf, np.inf, (2,))), normal(1500, 2) * [1, size]
    rows[:1200, 1] = 0
    feed(agent, rows, normal(1500))
    inputs = state_of(agent).experience.scaling.normalizer()(np.float32(rows))
    assert inputs[:, 0].tolist() == np.float32(rows[:, 0]).tolist()
    assert 0.8 < abs(inputs[1200:, 1]).max() < 1.3  # by its amplitude, since it mostly rests


def test_a_rare_event_in_tiny_units_is_scaled_to_its_amplitude():
    agent, rows = small_agent(Box(-np.inf, np.inf, (2,))), normal(1200, 2) + np.array([300, 0])
    rows[:, 1] = 1e-6 * (np.arange(1200) % 50 == 25)
    feed(agent, rows, normal(1200))
    inputs = state_of(agent).experience.scaling.normalizer()(np.float32(rows))
    assert inputs[:, 1].max() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stop", [40, 333, 1111])
def test_a_resumed_run_scales_as_an_unbroken_one(tmp_path, stop):
    env, settings = partial(Regulator, **random_units(0)), QUICK | {"n_step": 2, "history": 2}
    whole = train(env, out=tmp_path / "whole", **settings)
    train(env, out=tmp_path / "parts", callback=lambda p: p.step < stop, **settings)
    parts = train(env, out=tmp_path / "parts", resume=True)
    ours, theirs = (load_file(run.path / "latest.safetensors") for run in (parts, whole))
    np.testing.assert_equal(ours, theirs)


def test_the_agent_and_its_export_act_alike_in_physical_units(tmp_path):
    agent = small_agent(Box(-np.inf, np.inf, (2,)))
    feed(agent, rows := normal(200, 2) * [10, 1e-6] + [350, 4e-5], normal(200))
    actions = Policy(export(agent, tmp_path / "policy.onnx"))(np.float32(rows))
    np.testing.assert_allclose(actions, agent.act(rows, explore=False), atol=1e-5)
    assert 0.01 < np.ptp(actions) < 1.9


@pytest.mark.parametrize(
    ("offset", "scale"), [(2e7, 1), (2e7, 5), (-1e5, 1e-3), (1, 1e-8), (1.7e9, 100)]
)
def test_an_element_whose_changes_float32_cannot_hold_is_named(short_run, offset, scale):
    env = Regulator(scale=[1, scale], offset=[0, offset])
    with pytest.warns(UserWarning, match=r"float32.*: 'level' has changed.*subtract the offset"):
        short_run(env, steps=150)


def test_an_element_that_drifts_slowly_is_not_named():
    agent = Agent(Box(0, 2e5, (1,), np.float64), Box(-1, 1, (1,)), buffer_size=300)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(2000):
            agent.act(np.array([101325 + 1e-3 * step]))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_that_holds_for_a_dicts_term_in_a_loop_of_ones_own(batch):
    space = Dict({"count": Box(0, 2**40, (1,), np.int64), "fixed": Box(0, 1e9, (1,), np.float64)})
    agent = Agent(space, Box(-1, 1, (1,)), buffer_size=300)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(120):
            count = np.full((*batch, 1), 20_000_000 + step % 2)
            agent.act({"count": count, "fixed": np.full((*batch, 1), 2e7)})
    (message,) = (str(each.message) for each in caught)
    assert "'count' has changed by 1 near 2e+07" in message
    assert "fixed" not in message
