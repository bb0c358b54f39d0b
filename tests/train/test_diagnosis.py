"""Training says why it has failed, and an outlier neither spoils a run nor goes unnamed."""

import warnings
from functools import partial

import numpy as np
import pytest
from agents import small_agent
from gymnasium.spaces import Box
from plants import QUICK, Regulator

from td3_serve import Policy
from td3_train import evaluate, export, train
from td3_train._agent.agent import state_of

OFF = {"normalize_observations": False, "reward_scale": 1}


def glitching(step, **glitch):
    return partial(Regulator, glitches={str(step): glitch})


def quietly(call):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return call()


@pytest.mark.parametrize("settings", [{}, OFF, {"normalize_observations": True, "n_step": 3}])
@pytest.mark.parametrize(
    ("glitch", "words"),
    [
        ({"reward": -1e9}, r"the reward was -1e\+09 at step 700,"),
        ({"reward": -1e30}, r"the reward was -1e\+30 at step 700,"),
        ({"level": 3e38}, r"the observation 'level' was 3e\+38 at step 700,"),
        ({"level": -999}, "the observation 'level' was -999 at step 700,"),
    ],
)
def test_an_outlier_is_named_with_its_step_and_the_run_goes_on(tmp_path, settings, glitch, words):
    options = QUICK | settings | {"eval_env": Regulator, "out": tmp_path}
    with pytest.warns(UserWarning, match=words):
        train(glitching(700, **glitch), **options | {"steps": 710})
    with pytest.warns(UserWarning, match=words):
        run = train(Regulator, **options, resume=True)
    with pytest.warns(UserWarning, match=f"in training, {words}"):
        policy = export(run, tmp_path / "policy.onnx", checkpoint="latest")
    if settings is not OFF or glitch != {"level": -999}:  # which is learnt as it was asked for
        assert evaluate(policy, Regulator).mean_return > -1.5
    assert np.abs(Policy(policy).contract.observation_low).max() < 10
    assert np.abs(Policy(policy).contract.observation_high).max() < 10


@pytest.mark.parametrize("step", [1, 3, 60])
@pytest.mark.parametrize("glitch", [{"reward": -1e30}, {"level": 3e38}])
def test_an_outlier_among_the_very_first_steps_does_not_diverge(short_run, step, glitch):
    with pytest.warns(UserWarning, match=f"at step {step}, an outlier"):
        run = short_run(glitching(step, **glitch), steps=200, warmup_steps=0, eval_episodes=0)
    assert run.agent.updates == 200


@pytest.mark.parametrize("steps", [range(500, 510), range(400, 1500, 100), range(350, 1500, 40)])
def test_a_sensors_error_code_stays_an_outlier_when_it_lasts_or_returns(tmp_path, steps):
    glitches, units = {str(step): {"level": -999} for step in steps}, {"scale": 3, "offset": 350}
    with pytest.warns(UserWarning, match=f"'level' was -999 at step {steps[0]},"):
        run = train(
            partial(Regulator, glitches=glitches, **units),
            out=tmp_path,
            **QUICK | {"eval_episodes": 0},
        )
    assert state_of(run.agent).experience.scaling.divisor[1] < 4
    assert evaluate(run, partial(Regulator, **units)).mean_return > -2.5


def test_a_penalty_that_returns_is_said_to_be_taken_as_meant(tmp_path):
    env = partial(Regulator, glitches={str(n): {"reward": -1e6} for n in range(200, 900, 100)})
    with pytest.warns(UserWarning, match="at step 200,.* again and again"):
        train(env, out=tmp_path, **QUICK | {"steps": 900, "eval_episodes": 0})


def test_a_spike_does_not_set_the_scale_of_the_rewards(tmp_path):
    run = train(glitching(200, reward=-3e3), out=tmp_path, **QUICK | {"steps": 400})
    assert state_of(run.agent).experience.scaling.reward_divisor == 1


def test_with_a_given_scale_a_crash_penalty_is_learnt_as_it_is():
    agent = small_agent(reward_scale=1, batch_size=1000)
    for step in range(200):
        agent.observe([0], [0], -1e6 if step == 120 else -1, [0], True, False)
    with pytest.warns(UserWarning, match="learnt as it is"):
        assert agent.update().critic > 1e9


def test_a_gross_glitch_is_clipped_however_often_it_comes(tmp_path):
    env = partial(Regulator, glitches={str(n): {"reward": -1e12} for n in range(200, 1500, 100)})
    with pytest.warns(UserWarning, match="at step 200,.* clipped"):
        run = train(env, out=tmp_path, eval_env=Regulator, **QUICK)
    assert evaluate(run, Regulator).mean_return > -4


def test_a_cold_start_stays_ordinary_when_it_has_left_the_buffer():
    agent, random = small_agent(buffer_size=1200, learning_starts=10**6), np.random.default_rng(0)
    for step in range(3000):
        obs = [350 - 57 * 0.9**step + 0.01 * random.standard_normal()]
        agent.observe(obs, [0], -1, obs, False, False)
        quietly(agent.update)
    assert state_of(agent).trained().usual_range[0] == pytest.approx(293, abs=0.1)


def test_the_step_of_an_outlier_counts_the_transitions_of_all_envs(short_run):
    envs = iter([Regulator(), Regulator(glitches={"100": {"reward": 1e7}}), Regulator()])
    with pytest.warns(UserWarning, match="at step 299,"):
        short_run(lambda: next(envs), num_envs=3, steps=330, eval_episodes=0)


def test_a_simulator_that_blows_up_is_one_warning():
    agent, random = small_agent(Box(-np.inf, np.inf, (20,))), np.random.default_rng(0)
    for step in range(500):
        obs, following = random.standard_normal((2, 20))
        agent.observe(obs, [0], -1, following * (1e9 if step == 300 else 1), True, False)
    with pytest.warns(UserWarning, match="and so were 19 other observations") as warned:
        agent.update()
    assert len(warned) == 1


def test_an_outlier_in_logged_data_is_named():
    agent, rows = small_agent(), np.random.default_rng(0).standard_normal((500, 1))
    reward = np.where(np.arange(500) == 77, 1e9, rows[:, 0])
    ends = {"next_obs": rows, "terminated": np.ones(500)}
    agent.add_data({"obs": rows, "action": 0 * rows, "reward": reward} | ends)
    with pytest.warns(UserWarning, match=r"reward was 1e\+09 in logged"):
        agent.update()


def test_a_goal_that_is_reached_again_and_again_is_learnt_in_full():
    agent, random = small_agent(critic_lr=1e-2, batch_size=256), np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(1500):
            is_goal = step > 300 and step % 20 == 0
            reward = 100.0 if is_goal else -1e-3 * random.random()
            agent.observe([is_goal], [0], reward, [0], True, False)
            agent.update()
    batch = {"obs": [[1]], "action": [[0]], "reward": [100], "next_obs": [[0]], "terminated": [1]}
    assert agent.update(batch).q_value == pytest.approx(100, rel=0.1)


def test_a_plant_that_leaves_its_rest_has_no_outlier():
    agent, random = small_agent(), np.random.default_rng(0)
    for step in range(700):
        obs = [1e-3 * random.standard_normal() + 5 * (step > 500)]
        agent.observe(obs, [0], -1, obs, False, False)
        quietly(agent.update)


def test_a_run_that_has_learnt_is_not_reported(tmp_path):
    run = quietly(lambda: train(partial(Regulator, 10, 350, 1e3), out=tmp_path, **QUICK))
    quietly(lambda: export(run, tmp_path / "policy.onnx"))


class PaysForEffort(Regulator):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0] * np.sign(self.state[0])), *rest


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (
            partial(Regulator, [1, 10], [0, 1e5]),
            {"normalize_observations": False},
            "is constant: .* 1 \\(saturated .* scale of the observations .*'level'",
        ),
        (partial(Regulator, scale=0), {}, "is constant: .* none of its observations has ever"),
        (partial(Regulator, reward=0), {"actor_lr": 0.1}, "is (con|sat).* reward has been 0 on"),
        (Regulator, {"actor_lr": 1.0}, "is (constant|saturated): .* learning rate"),
        (PaysForEffort, {}, r"is saturated: .* on 9\d% of the steps.* the reward pays for that"),
    ],
)
def test_training_and_the_export_report_an_actor_that_does_not_answer(
    tmp_path, capsys, env, settings, words
):
    with pytest.warns(UserWarning, match=words.replace(" 1 ", " -?1 ")):
        run = train(env, out=tmp_path, **QUICK | settings)
    said = capsys.readouterr().err
    assert ", but constant)" in said or ", but saturated)" in said
    for source in (run, run.agent):
        with pytest.warns(UserWarning, match=words.replace(" 1 ", " -?1 ")):
            export(source, tmp_path / "policy.onnx")
