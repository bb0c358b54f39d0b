"""A wrapped env behaves as given, and is judged by its own rewards."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from agents import stored
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from toy_envs import Clock, Follow

from td3_serve import Policy
from td3_train import evaluate, export
from td3_train._envs.wrappers import unwrap


class Clipping(gymnasium.Wrapper):
    """It relies on actions from -1 to 1."""

    def step(self, action):
        return self.env.step(np.clip(action, -1, 1))


def test_a_wrapper_with_its_own_step_keeps_the_rescaling_beneath_it(short_run):
    pendulum, torques = gymnasium.make("Pendulum-v1"), []
    env = Clipping(wrappers.RescaleAction(pendulum, np.float32(-1), np.float32(1)))
    with pytest.warns(UserWarning, match="'Clipping', 'RescaleAction'"):
        run = short_run(env, callback=lambda _: torques.append(pendulum.unwrapped.last_u))
    assert np.abs(torques).max() > 1.8
    assert Policy(export(run, run.path / "p.onnx")).contract.action_high == 1


def test_a_run_that_began_without_an_inner_wrapper_goes_on_without_it():
    env = Clipping(wrappers.NormalizeObservation(Follow()))
    assert unwrap(env).remaining == ["Clipping", "NormalizeObservation"]
    assert unwrap(env, kept=["Clipping"]).env.reset(seed=0)[0] > 90


def transformed(function):
    env = wrappers.NormalizeObservation(Follow())
    return wrappers.TransformObservation(env, function, Box(-np.inf, np.inf, (1,)))


def test_a_normaliser_under_a_clip_is_in_the_graph_with_that_clip(short_run):
    run = short_run(transformed(lambda obs: np.clip(obs, -2, 2)))
    policy = Policy(export(run, run.path / "p.onnx"))
    assert ("wrappers" not in policy.contract.source, run.agent.config.observation_clip) == (
        True,
        2,
    )
    assert min(np.ravel(stored(run.agent, "obs"))) > 90
    low, middle, high, higher = policy([[96], [100], [120], [150]]).ravel()
    assert low != middle != high == higher


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformed(np.tanh),
        lambda: transformed(lambda obs: np.clip(obs, -1, 5)),
        lambda: Clipping(wrappers.NormalizeObservation(Clock())),
        lambda: AsyncVectorEnv([lambda: wrappers.NormalizeObservation(Clock())]),
    ],
)
def test_a_normaliser_that_cannot_be_in_the_graph_stops_the_export(short_run, make):
    with closing(make()) as env, pytest.warns(UserWarning, match="cannot be exported"):
        run = short_run(env)
    with pytest.raises(ValueError, match="set normalize_observations"):
        export(run, run.path / "p.onnx")


def normalized_clock():
    return wrappers.NormalizeReward(Clock(5))


@pytest.mark.parametrize(
    "make",
    [
        normalized_clock,
        lambda: wrappers.ClipReward(normalized_clock(), -0.1, 0.1),
        lambda: SyncVectorEnv([normalized_clock] * 2, autoreset_mode="SameStep"),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([lambda: Clock(5)] * 2)),
        lambda: AsyncVectorEnv([normalized_clock] * 2),
    ],
)
def test_returns_are_the_envs_own_while_learning_has_the_normalised_rewards(short_run, make):
    with closing(make()) as env:
        run = short_run(env, eval_every=20)
        assert evaluate(run, env, episodes=3).returns == pytest.approx([5] * 3)
    for name in ("eval_return", "episode_return"):
        returns = run.metrics[name][~np.isnan(run.metrics[name])]
        assert (len(returns) > 1, returns) == (True, pytest.approx(5))
    assert 1 not in stored(run.agent, "return")[0]


@pytest.mark.filterwarnings("ignore:wrappers may change")
def test_a_resumed_run_has_the_same_wrappers_though_two_share_a_name(short_run):
    def make():
        doubled = wrappers.TransformObservation(
            Follow(), lambda obs: 2 * obs, Box(180, 220, (1,), float)
        )
        return wrappers.TransformObservation(
            wrappers.NormalizeObservation(doubled), lambda obs: obs.clip(-9, 9), None
        )

    short_run(make)
    assert np.min(stored(short_run(make, resume=True, steps=80).agent, "obs")) > 180


def test_a_wrappers_class_may_be_the_function_that_makes_the_env(short_run):
    class Generous(gymnasium.RewardWrapper):
        def __init__(self):
            super().__init__(Clock())

        def reward(self, reward):
            return 3 * reward

    assert short_run(Generous).best_return == 6
