import gc
import json
import warnings
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import toy_envs
from agents import SMALL, SMALL_FLAGS, TOY_ENVS, stored
from gymnasium import wrappers
from gymnasium.spaces import Box, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from programs import td3
from toy_envs import Clock, Follow, OneArrayClock, Sampled

from td3_serve import Policy, Runner
from td3_train import export, train
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._run.metrics import read_metrics


def exported(run):
    return Policy(export(run, run.path / "p.onnx", checkpoint="latest"))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "kind", [SyncVectorEnv, AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)]
)
def test_only_true_transitions_are_stored_in_each_autoreset_mode(short_run, mode, kind):
    env = kind([Clock, Clock, lambda: Clock(3, terminates=True)], autoreset_mode=mode)
    try:
        features, _, returns, next_features, discounts = stored(short_run(env, gamma=0.5).agent)
    finally:
        env.close()
    rows = zip(np.ravel(features), returns, np.ravel(next_features), discounts, strict=True)
    assert set(rows) == {(0, 1, 1, 0.5), (1, 1, 2, 0.5), (2, 1, 3, 0)}
    assert len(returns) == 60


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_by_name_trains_and_evaluates(short_run, mode):
    run = short_run(f"{TOY_ENVS}:vector", env_kwargs={"mode": mode.value}, history=2)
    features, *_, next_features, _ = stored(run.agent)
    assert {(*a, *b) for a, b in zip(features, next_features, strict=True)} == {
        (0, 0, 0, 1),
        (0, 1, 1, 2),
    }
    assert evaluate(run.path, episodes=5)["returns"] == [2] * 5


def test_a_reset_that_was_due_does_not_count_as_a_step(short_run):
    """Without shared memory, gymnasium's processes remember it past a reset of all envs."""
    with closing(AsyncVectorEnv([Clock] * 2, shared_memory=False)) as env:
        run = short_run(env, eval_every=20, eval_episodes=4)
    assert set(stored(run.agent)[2]) == {1}
    assert {row["eval_length"] for row in read_metrics(run.path)} == {2}


class ResetsAtOnce(VectorWrapper):
    """Same-step mode, made of a vector env that does not reset itself."""

    def __init__(self, env):
        super().__init__(env)
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions):
        finals, *outcome, _ = self.env.step(actions)
        ended = outcome[1] | outcome[2]
        firsts = self.env.reset(options={"reset_mask": ended})[0] if ended.any() else finals
        return firsts, *outcome, {"final_obs": finals}


@pytest.mark.filterwarnings("ignore:wrappers may change")
def test_a_wrapper_may_change_the_autoreset_mode(short_run):
    env = ResetsAtOnce(SyncVectorEnv([Clock] * 2, autoreset_mode=AutoresetMode.DISABLED))
    features, _, _, next_features, _ = stored(short_run(env).agent)
    assert set(zip(np.ravel(features), np.ravel(next_features), strict=True)) == {(0, 1), (1, 2)}


def test_an_env_may_reuse_its_array(short_run):
    features, _, _, next_features, _ = stored(short_run(OneArrayClock()).agent)
    assert (features[:3], next_features[:3]) == ([[0], [1], [0]], [[1], [2], [1]])


@pytest.mark.parametrize(("kind", "ends"), [(SyncVectorEnv, {(1, 2)}), (AsyncVectorEnv, set())])
def test_a_final_observation_that_the_reset_overwrites_is_saved_or_left_out(short_run, kind, ends):
    with closing(kind([OneArrayClock], autoreset_mode=AutoresetMode.SAME_STEP)) as env:
        before, after = stored(short_run(env).agent, "obs", "next_obs")
    assert set(zip(np.ravel(before), np.ravel(after), strict=True)) == {(0, 1), *ends}


@pytest.mark.parametrize("name", ["toy_envs:Clock-v0", f"{TOY_ENVS}:Clock"])
def test_a_named_env_takes_keyword_arguments(short_run, name):
    run = short_run(name, env_kwargs={"length": 7})
    assert run.best_return == 7
    assert evaluate(run.path, episodes=1)["returns"] == [7]
    assert evaluate(exported(run).path, env=name, episodes=1)["returns"] == [7]


def test_a_policy_file_cannot_name_code_to_run(short_run):
    with pytest.raises(ValueError, match=r"--env. It was trained on 'toy_envs.py:Clock'"):
        evaluate(exported(short_run(f"{TOY_ENVS}:Clock")).path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sampled(Box(0, 255, (3, 2, 2), np.uint8), Box(-1, 3, (2, 2), np.float64)),
        lambda: Sampled(Box(-1, 1, ()), Box(-1, 1, ())),
        lambda: Sampled(Tuple([Box(-1, 1, (2,)), Box(-1, 1, (3,))])),
        toy_envs.nested,
    ],
)
def test_the_runner_takes_observations_as_the_env_gives_them(short_run, make):
    env = make()
    run = short_run(env, normalize_observations=True)
    runner = Runner(exported(run))
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        expected = run.agent.act(observation, explore=False)
        np.testing.assert_allclose(runner.step(observation), expected.ravel(), atol=1e-5)


def test_terms_and_elements_of_a_nested_space_are_named(short_run):
    contract = exported(short_run(toy_envs.nested())).contract
    assert {n: s.stop - s.start for n, s in contract.observation_terms.items()} == {
        "arm.q": 2,
        "arm.grip": 1,
        "pair.0": 4,
        "pair.1": 1,
    }
    assert contract.observation_names[:3] == ["arm.q.0", "arm.q.1", "arm.grip"]


@pytest.mark.parametrize("make", [Follow, lambda: SyncVectorEnv([Follow] * 2)])
def test_names_and_period_come_from_the_env_unless_set(short_run, make):
    contract = exported(short_run(make(), action_names=["mine"])).contract
    assert (contract.observation_names, contract.action_names, contract.period) == (
        ["goal"],
        ["mine"],
        0.02,
    )


def test_mujoco_gives_its_actuators_and_period(short_run):
    contract = exported(short_run("HalfCheetah-v5", eval_episodes=0)).contract
    assert contract.action_names == ["bthigh", "bshin", "bfoot", "fthigh", "fshin", "ffoot"]
    assert (contract.observation_names, contract.period) == (None, 0.05)


def wrapped_follow():
    rescaled = wrappers.RescaleAction(Follow(), np.float64(-1), np.float64(1))
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(rescaled))


def vector_wrapped_follow():
    return wrappers.vector.NormalizeObservation(
        wrappers.vector.RescaleAction(SyncVectorEnv([Follow] * 2), -1.0, 1.0)
    )


@pytest.mark.parametrize(
    "make", [wrapped_follow, vector_wrapped_follow, lambda: SyncVectorEnv([wrapped_follow] * 2)]
)
def test_the_export_works_in_the_unwrapped_envs_units(short_run, make):
    env = make()
    before = repr(env), env.action_space
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="wrappers")
        run = short_run(
            env,
            steps=700,
            gamma=0,
            actor_lr=1e-2,
            critic_lr=1e-2,
            critic_hidden=[64],
            batch_size=64,
            warmup_steps=200,
        )
    policy = exported(run)
    assert (policy.contract.action_low[0], policy.contract.action_high[0]) == (90, 110)
    assert "wrappers" not in policy.contract.source
    # It has learnt the task: raw goals in, the same positions out.
    np.testing.assert_allclose(policy([[96], [100], [104]]), [[96], [100], [104]], atol=1.5)
    assert (repr(env), env.action_space) == before


def test_envs_may_differ_in_the_ranges_that_their_normalisers_hid(short_run):
    envs = [wrappers.NormalizeObservation(Sampled(Box(0, top, (2,)))) for top in (1, 2)]
    features = stored(short_run(SyncVectorEnv([lambda e=e: e for e in envs])).agent)[0]
    assert np.min(features) >= 0
    assert 1 < np.max(features) <= 2


def test_rescaling_stays_where_the_envs_bounds_differ_beneath_it(short_run):
    def make(top):
        env = Sampled(Box(0, 1, (2,)), Box(0, top, (1,)))
        return wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    with pytest.warns(UserWarning, match="RescaleAction"):
        contract = exported(short_run(SyncVectorEnv([partial(make, 2), partial(make, 4)]))).contract
    assert (contract.action_low[0], contract.action_high[0]) == (-1, 1)


def test_a_vector_env_keeps_its_own_ways_when_wrappers_come_off_inside_it(short_run):
    class Generous(SyncVectorEnv):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, 5 * rewards, *rest

    env = Generous([lambda: wrappers.NormalizeObservation(Clock())] * 2)
    env.metadata = env.metadata | {"action_names": ["valve"]}
    run = short_run(env)
    assert (run.best_return, exported(run).contract.action_names) == (10, ["valve"])


def test_the_callers_vector_env_stays_open(short_run, monkeypatch):
    """gymnasium 1.1 closes a vector env when it is collected, and training makes copies."""
    monkeypatch.setattr(VectorEnv, "__del__", lambda env: env.close(), raising=False)
    closed, robot = [], Clock()
    robot.close = lambda: closed.append(robot)
    inner = SyncVectorEnv([lambda: wrappers.NormalizeObservation(robot)])
    short_run(env := wrappers.vector.RecordEpisodeStatistics(inner))
    gc.collect()
    assert not closed
    env.close()
    assert closed == [robot]


def test_one_robot_in_two_vector_envs_is_not_reset_behind_the_trainings_back(short_run):
    robot = Clock(7)
    env, judge = (SyncVectorEnv([lambda: robot]) for _ in range(2))
    features, _, _, next_features, _ = stored(short_run(env, eval_env=judge, eval_every=10).agent)
    assert set(np.ravel(next_features) - np.ravel(features)) == {1}


def test_reward_wrappers_in_other_processes_are_not_named(short_run):
    with closing(AsyncVectorEnv([lambda: wrappers.ClipReward(Clock(), 0, 1)])) as env:
        assert "wrappers" not in exported(short_run(env)).contract.source


class Doubler(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(2 * action)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: wrappers.FrameStackObservation(Clock(), 2), ["FrameStackObservation"]),
        (lambda: wrappers.TransformAction(Clock(), np.sin, None), ["TransformAction"]),
        (lambda: Doubler(wrappers.NormalizeReward(Clock())), ["Doubler"]),
        (lambda: AsyncVectorEnv([lambda: Doubler(gymnasium.make("Pendulum-v1"))]), ["Doubler"]),
    ],
)
def test_any_other_wrapper_is_named_in_a_warning_and_the_contract(short_run, make, names):
    env = make()
    with pytest.warns(UserWarning, match=names[0]):
        run = short_run(env)
    env.close()
    assert json.loads(exported(run).contract.source["wrappers"]) == names


def test_an_env_object_is_recorded_by_id_only_if_the_id_gives_the_same_env(tmp_path):
    for i, (kwargs, recorded) in enumerate([({}, "Pendulum-v1"), ({"g": 1.0}, None)]):
        run = train(
            gymnasium.make("Pendulum-v1", **kwargs), out=tmp_path / str(i), steps=60, **SMALL
        )
        assert run.agent.config.env == recorded


def test_evaluating_on_the_training_env_waits_for_the_episode_to_end(short_run):
    evaluated = []
    run = short_run(
        Clock(7),
        eval_every=10,
        steps=30,
        warmup_steps=5,
        callback=lambda p: evaluated.append(p.step) if p.evaluation else None,
    )
    assert evaluated == [14, 21]
    assert np.ravel(stored(run.agent)[0]).tolist() == [t % 7 for t in range(30)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Pendulm-v1", "Did you mean 'Pendulum-v1'"),
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("no_such_module:Env-v0", "No module named 'no_such_module'"),
        ("missing.py:make", "no env file"),
        (f"{TOY_ENVS}:Clok", "Did you mean 'Clock'"),
        (f"{TOY_ENVS}", "name the function"),
        (f"{TOY_ENVS}:Sampled", "could not be made: TypeError"),
    ],
)
def test_an_env_that_cannot_be_made_is_explained(short_run, tmp_path, name, words):
    with pytest.raises(ValueError, match=words):
        short_run(name)
    assert not (tmp_path / "run").exists()


def test_gymnasiums_warnings_come_without_their_colours(tmp_path):
    done = td3("train", "Pendulum", "--steps", 60, "--out", tmp_path, *SMALL_FLAGS)
    (line,) = {line for line in done.stderr.splitlines() if "unversioned" in line}
    assert line.startswith("warning: Using the latest")
    assert line.endswith("`Pendulum`.")
