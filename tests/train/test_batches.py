"""A batch of envs: made by td3, in a simulator's form, or in a loop of the user's."""

import gymnasium
import numpy as np
import pytest
import torch
from agents import SMALL_FLAGS, TOY_ENVS, buffer_of, small_agent, stored
from graphs import normal
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from simulator_forms import EnvPool, IsaacLab, ManiSkill, Mjlab, NewIsaacLab
from tensor_envs import Drift, arrays
from toy_envs import Clock

from td3_serve import Policy
from td3_train import export, train
from td3_train._config.presets import PRESETS

MEMORY = {"history": 3, "previous_action": True, "n_step": 3, "gamma": 0.5}


@pytest.mark.parametrize("env", [f"{TOY_ENVS}:Clock", "toy_envs:Clock-v0", Clock])
def test_num_envs_makes_that_many_from_a_name_or_a_function(short_run, env):
    run = short_run(env, num_envs=4, steps=62, env_kwargs={"length": 5})
    assert np.ravel(stored(run.agent, "obs")).tolist() == [step // 4 % 5 for step in range(62)]
    assert (run.agent.updates, run.best_return, run.metrics["episodes"][-1]) == (13, 5, 12)


def test_the_command_takes_num_envs_and_says_what_it_runs_on(command):
    status, _, said = command("train", "Pendulum-v1", "--num-envs", 3, "--steps", 60, *SMALL_FLAGS)
    assert (status, "with 3 envs, on cpu (C++ executor)" in said) == (0, True)


def test_each_env_has_seeds_of_its_own_and_evaluation_is_the_same_for_any_number(
    short_run, tmp_path
):
    still = {"learning_starts": 999, "eval_episodes": 5}
    with pytest.warns(UserWarning, match="untrained"):
        one, many = (
            short_run("Pendulum-v1", num_envs=n, out=tmp_path / str(n), **still) for n in (1, 4)
        )
    assert len(np.unique(stored(many.agent, "obs")[0][:4], axis=0)) == 4
    assert many.best_return == pytest.approx(one.best_return, rel=1e-4)


def test_a_vector_env_is_used_as_it_is_whatever_the_preset_says(short_run, monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "many", {"num_envs": 64})
    for i, env in enumerate([lambda: SyncVectorEnv([Clock] * 2), SyncVectorEnv([Clock] * 2)]):
        run = short_run(env, preset="many", out=tmp_path / str(i))
        assert np.ravel(stored(run.agent, "obs"))[:4].tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="num_envs is 5, but the env is made already, with 2"):
        short_run(SyncVectorEnv([Clock] * 2), num_envs=5)


def test_one_robot_cannot_be_several_envs(short_run):
    robot = Clock()
    with pytest.raises(ValueError, match="same env each time"):
        short_run(lambda: robot, num_envs=2)


def test_many_cheap_steps_are_not_saved_all_the_time(short_run):
    assert (
        short_run(Clock, num_envs=8, updates_per_step=0.25).agent.config.checkpoint_every == 40_000
    )


def rows(agent):
    obs, returns, after, discounts = stored(agent, "obs", "return", "next_obs", "discount")
    return {
        (*o, r, *n * (d > 0), d) for o, r, n, d in zip(obs, returns, after, discounts, strict=True)
    }


# With two-step returns and a discount of a half.
KNOWN = {
    (0, 1.5, 0),
    (1, 1, 0),
    (100, 1.5, 102, 0.25),
    (200, 1.5, 202, 0.25),
    (201, 1.5, 203, 0.25),
}
WITH_FINALS = {(101, 1.5, 103, 0.25), (102, 1, 103, 0.5), (202, 1.5, 204, 0.25), (203, 1, 204, 0.5)}
WITHOUT_FINALS = {(101, 1, 102, 0.5), (202, 1, 203, 0.5)}


@pytest.mark.parametrize(
    ("make", "ends"),
    [
        (IsaacLab, WITHOUT_FINALS),
        (lambda: gymnasium.wrappers.OrderEnforcing(IsaacLab()), WITHOUT_FINALS),
        (NewIsaacLab, WITH_FINALS),
        (Mjlab, WITHOUT_FINALS),
        (ManiSkill, WITH_FINALS),
        (EnvPool, WITH_FINALS),
    ],
)
def test_a_simulators_envs_give_only_true_transitions(short_run, make, ends):
    run = short_run(make(), n_step=2, gamma=0.5, eval_every=20, eval_episodes=3, steps=120)
    assert rows(run.agent) == KNOWN | ends
    assert (run.agent.steps, run.metrics["eval_return"][-1]) == (120, 3)
    contract = Policy(export(run, run.path / "p.onnx")).contract
    assert (contract.observation_size, contract.period) == (1, None if make is EnvPool else 0.02)


def test_a_simulator_that_exists_once_is_not_made_again_for_evaluation(short_run):
    made = []
    short_run(lambda: made.append(IsaacLab()) or made[-1], eval_every=20)
    assert [env.resets for env in made] == [2]  # for training, and for the last evaluation


def test_forms_that_would_be_misread_are_refused(short_run):
    with pytest.raises(ValueError, match="auto_reset=True"):
        short_run(Mjlab(auto_reset=False))
    with pytest.raises(ValueError, match="ManiSkillVectorEnv"):
        short_run(type("Bare", (IsaacLab,), {"is_vector_env": False})())
    with pytest.raises(ValueError, match="batch_size"):
        short_run(type("Partial", (EnvPool,), {"is_async": True})())


def test_evaluation_cuts_no_episode_of_a_vector_env(tmp_path):
    env, small = gymnasium.make_vec("Pendulum-v1", 64), {"actor_hidden": [8], "critic_hidden": [8]}
    run = train(env, steps=15_000, out=tmp_path, updates_per_step=0.01, progress=False, **small)
    lengths = run.metrics["episode_length"]
    assert (run.metrics["episodes"][-1], set(lengths[lengths > 0])) == (64, {200})
    assert run.best_return < 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_is_evaluated_on_whole_episodes_that_are_not_learnt_from(short_run, mode):
    evaluations = []
    run = short_run(
        SyncVectorEnv([lambda: Clock(7)] * 4, autoreset_mode=mode),
        **{"steps": 300, "eval_every": 50, "eval_episodes": 3},
        callback=lambda p: evaluations.append(p.evaluation.lengths) if p.evaluation else None,
    )
    assert evaluations[:4] == [[7, 7, 7]] * 4
    times = np.bincount(np.ravel(stored(run.agent, "obs")).astype(int))
    assert (times.sum(), np.ptp(times) <= 4) == (300, True)
    lengths = run.metrics["episode_length"]
    assert set(lengths[lengths > 0]) == {7}


def test_an_episode_that_outlasts_several_evaluations_is_not_cut(short_run):
    run = short_run(Clock(45), eval_every=10)
    assert np.ravel(stored(run.agent, "obs")).tolist() == [step % 45 for step in range(60)]
    assert run.metrics["step"][run.metrics["eval_return"] > 0].tolist() == [45, 60]


@pytest.mark.parametrize("settings", [{}, MEMORY, {"preset": "oparl", "noise_kind": "ou"}])
def test_an_agent_does_with_a_batch_what_it_does_with_its_rows(settings):
    spaces = Drift.observation_space, Drift.action_space
    whole, apart = (small_agent(*spaces, **settings) for _ in range(2))
    env = arrays("Disabled")
    obs = env.reset(seed=0)[0]
    for _ in range(30):
        actions = whole.act(obs)
        after, *outcome, _ = env.step(actions)
        whole.observe(obs, actions, outcome[0], after, *outcome[1:])
        for i in range(3):
            one, next_one = (
                {name: rows[i] for name, rows in each.items()} for each in (obs, after)
            )
            np.testing.assert_allclose(apart.act(one, env_index=i), actions[i], atol=1e-5)
            apart.observe(
                one, actions[i], outcome[0][i], next_one, outcome[1][i], outcome[2][i], env_index=i
            )
        ended = outcome[1] | outcome[2]
        obs = env.reset(options={"reset_mask": ended})[0] if ended.any() else after
    np.testing.assert_allclose(*(buffer_of(each).on_host() for each in (whole, apart)), atol=1e-6)
    whole.update()
    assert (whole.steps, whole.updates) == (90, 3)


def test_a_batch_may_be_of_some_envs_in_any_order():
    agent, zeros = small_agent(n_step=2, gamma=0.5), np.zeros(2)
    agent.observe([[0], [10]], zeros, [1, 10], [[1], [11]], zeros, zeros, env_index=[4, 9])
    agent.observe([[11], [1]], zeros, [20, 2], [[12], [2]], zeros, zeros, env_index=[9, 4])
    assert rows(agent) == {(0, 2, 2, 0.25), (10, 20, 12, 0.25)}
    assert agent.act([[3]], env_index=[4]).shape == (1, 1)
    with pytest.raises(ValueError, match="distinct"):
        agent.act([[0], [0]], env_index=[4, 4])
    with pytest.raises(ValueError, match="the reward is NaN, in env 9"):
        agent.observe([[0], [0]], zeros, [0, np.nan], [[0], [0]], zeros, zeros, env_index=[4, 9])
    assert agent.steps == 4


def test_one_observation_of_any_shape_is_not_taken_for_a_batch():
    agent = small_agent(Box(-1, 1, (3, 2)))
    assert [agent.act(normal(*shape)).shape for shape in [(3, 2), (6,), (1, 6), (3, 3, 2)]] == [
        (1,),
        (1,),
        (1,),
        (3, 1),
    ]


def test_logged_episodes_are_stored_as_if_they_had_been_observed():
    log = {"obs": normal(41, 1)[:-1], "next_obs": normal(41, 1)[1:], "reward": normal(40)}
    log |= {"action": np.tanh(normal(40, 1)), "terminated": np.arange(40) % 11 == 3}
    logged, observed = small_agent(**MEMORY), small_agent(**MEMORY)
    logged.add_data(log)
    for i in range(40):
        observed.observe(**{name: column[i] for name, column in log.items()}, truncated=i == 39)
    assert rows(logged) == rows(observed)


@pytest.mark.filterwarnings("ignore:.*cut at the cap")
def test_training_has_the_right_past_for_the_rest_of_an_episode_that_evaluation_capped(short_run):
    env = SyncVectorEnv([lambda: Clock(9)] * 3, autoreset_mode="SameStep")
    run = short_run(env, steps=200, eval_every=30, eval_max_steps=4, history=2)
    assert {tuple(obs) for obs in stored(run.agent, "obs")[0]} == {
        (max(t - 1, 0), t) for t in range(9)
    }
    lengths = run.metrics["episode_length"]
    assert (set(lengths[lengths > 0]), np.nansum(run.metrics["eval_capped"]) > 2) == ({9}, True)


def test_the_last_actor_is_evaluated_though_an_earlier_ones_episode_ends_with_the_run(short_run):
    env = SyncVectorEnv([lambda: Clock(10)] * 2, autoreset_mode="SameStep")
    run = short_run(env, steps=30, eval_every=20, warmup_steps=0)
    assert Policy(export(run, run.path / "p.onnx")).contract.source["steps"] == "30"


def test_one_envs_index_may_be_any_name():
    agent = small_agent(n_step=2, gamma=0.5)
    for time in range(2):
        for index, start in (("left", 0), (torch.tensor(1), 10)):
            agent.observe([start + time], [0], 1, [start + time + 1], False, None, env_index=index)
    assert rows(agent) == {(0, 1.5, 2, 0.25), (10, 1.5, 12, 0.25)}
