"""A process that never ends is restarted, and an env's own limit is left alone."""

import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from agents import stored
from gymnasium.wrappers import TimeLimit
from plants import QUICK, Regulator
from safetensors.numpy import load_file

from td3_train import evaluate, export, sweep, train

Endless = partial(Regulator, length=None)
IDLE = {"learning_starts": 10**6, "buffer_size": 10_000, "eval_every": 10**6, "progress": False}

pytestmark = pytest.mark.filterwarnings("ignore:the actor is untrained")


def test_an_env_that_never_ends_is_learnt_as_well_as_with_a_time_limit(tmp_path, capsys):
    settings = QUICK | {"steps": 8000}
    limited = train(partial(Regulator, length=200), out=tmp_path / "limited", **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        endless = train(Endless, out=tmp_path / "endless", **settings)
        policy = export(endless, tmp_path / "policy.onnx")
        ours, theirs = evaluate(policy, Endless), evaluate(limited, partial(Regulator, length=1000))
        assert evaluate(endless, Endless, episodes=1).lengths == [1000]
    assert "restarted every 200 steps" in capsys.readouterr().err
    assert ours.lengths == theirs.lengths
    assert ours.mean_return > theirs.mean_return - 1 > -15


def test_the_restart_is_a_time_limit_and_no_termination(short_run):
    run = short_run(env := Endless(), max_episode_steps=25, eval_episodes=0)
    obs, next_obs, discounts = map(np.array, stored(run.agent, "obs", "next_obs", "discount"))
    assert env.lengths == [25, 25, 10]
    assert discounts == pytest.approx(0.99)
    assert obs[:, 0].tolist() == next_obs[:, 0].tolist()  # no row spans two set-points
    assert run.metrics["episode_length"][-1] == 25


def test_an_env_object_shows_by_its_first_episode_that_it_never_ends(short_run):
    short_run(env := Endless(), steps=2500, eval_episodes=0, **IDLE)
    assert env.lengths == [2000, 200, 200, 100]


@pytest.mark.parametrize("off", [0, None, "off", False])
def test_a_real_plant_turns_it_off(short_run, off):
    short_run(env := Endless(), steps=2500, eval_episodes=0, max_episode_steps=off, **IDLE)
    assert env.lengths == [2500]


def test_runs_with_other_settings_are_evaluated_over_the_same_length(short_run, tmp_path):
    for gamma in (0.9, 0.998):
        run = short_run(Endless, steps=2100, gamma=gamma, out=tmp_path / str(gamma), **IDLE)
        assert run.metrics["eval_length"][-1] == 1000


def test_a_sweep_does_not_rank_returns_over_different_lengths(tmp_path):
    with pytest.raises(ValueError, match=r"different lengths.*eval_max_steps=100"):
        sweep("Pendulum-v1", grid={"max_episode_steps": [100, 150]}, out=tmp_path)


class Batch(Regulator):
    """It is done after some 1,500 steps of work, which an untrained actor does not do."""

    def step(self, action):
        self.done = (self.lengths[-1] and self.done) + (abs(action[0]) > 0.5)
        observation, reward, *_ = super().step(action)
        return observation, reward, bool(self.done == 750), False, {}


def test_an_env_that_ends_when_its_task_is_done_keeps_its_goal(short_run):
    made, settings = [], IDLE | {"eval_every": 500, "warmup_steps": 5000}
    with pytest.warns(UserWarning, match="did not end"):
        short_run(lambda: made.append(Batch()) or made[-1], steps=3300, **settings)
    assert made[0].lengths[:2] == pytest.approx([1500, 1500], abs=150)


def test_an_attribute_that_only_looks_like_a_limit_is_outlasted(short_run):
    (env := Endless()).horizon = 10
    short_run(env, steps=2300, eval_episodes=0, **IDLE)
    assert env.lengths == [2000, 200, 100]


def test_the_limit_of_an_env_for_evaluation_is_its_own(short_run):
    run = short_run(Endless(), eval_env=Regulator(length=1500), steps=2100, **IDLE)
    assert run.metrics["eval_length"][-1] == 1500


def test_a_stated_limit_is_left_alone(short_run):
    short_run(TimeLimit(env := Endless(), 2300), steps=2500, eval_episodes=0, **IDLE)
    assert env.lengths == [2300, 200]


def test_so_is_one_that_the_env_keeps_to_itself(short_run):
    made = []
    short_run(lambda: made.append(Regulator(length=2300)) or made[-1], steps=2500, **IDLE)
    assert made[0].lengths == [2300, 200]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_is_restarted_and_evaluated(short_run, mode):
    envs = gymnasium.vector.SyncVectorEnv([Endless] * 3, autoreset_mode=mode)
    run = short_run(envs, max_episode_steps=10, steps=300, eval_every=100)
    obs, next_obs = map(np.array, stored(run.agent, "obs", "next_obs"))
    assert obs[:, 0].tolist() == next_obs[:, 0].tolist()
    assert max(max(env.lengths) for env in envs.envs) == 10
    lengths = run.metrics["eval_length"]
    assert lengths[~np.isnan(lengths)].tolist() == [10] * 3


@pytest.mark.parametrize(("limit", "stop"), [(70, 333), ("auto", 1900), ("auto", 2333)])
def test_a_resumed_run_restarts_where_an_unbroken_one_does(tmp_path, limit, stop):
    settings = QUICK | {"max_episode_steps": limit, "eval_episodes": 1, "steps": 2500}
    whole = train(Endless, out=tmp_path / "whole", **settings)

    def interrupt(progress):
        if progress.step == stop:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(Endless, out=tmp_path / "parts", callback=interrupt, **settings)
    parts = train(Endless, out=tmp_path / "parts", resume=True)
    np.testing.assert_equal(*(load_file(run.path / "latest.safetensors") for run in (parts, whole)))
