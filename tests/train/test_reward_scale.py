"""`normalize_rewards` finds one scale however the steps arrive, and no glitch sets it."""

import numpy as np
import pytest
from agents import small_agent

from td3_train import Agent
from td3_train._agent.agent import state_of

pytestmark = pytest.mark.filterwarnings("ignore:the reward was")


def scaling_agent(**settings):
    return small_agent(normalize_rewards=True, learning_starts=10**6, **settings)


def log_of(rewards, length=500):
    steps = np.arange(len(rewards))
    obs = np.sin(np.append(steps, len(steps)))[:, None]
    ends = {"terminated": steps < 0, "truncated": steps % length == length - 1}
    return {"obs": obs[:-1], "action": 0 * obs[1:], "reward": rewards, "next_obs": obs[1:], **ends}


def observed(agent, log):
    for step in zip(*map(log.get, [*list(log)[:4], "terminated", "truncated"]), strict=True):
        agent.observe(*step)
        agent.update()
    return state_of(agent).experience.reward_divisor


def logged(agent, log):
    agent.add_data(log)
    agent.update()
    return state_of(agent).experience.reward_divisor


def in_batches(agent, log):
    for start in range(0, len(log["reward"]), 200):
        agent.update({name: column[start : start + 200] for name, column in log.items()})
    return state_of(agent).experience.reward_divisor


def dense(count=1000):
    return np.random.default_rng(0).uniform(0, 1, count)


@pytest.mark.parametrize("settings", [{}, {"n_step": 2}, {"history": 2}])
@pytest.mark.parametrize("feed", [observed, logged])
def test_a_log_gives_the_scale_that_its_steps_would(feed, settings):
    returns = (1 - 0.99 ** np.arange(1, 501)) / 0.01
    assert feed(scaling_agent(**settings), log_of(np.ones(1000))) == pytest.approx(returns.std())


def test_a_shuffled_log_gives_about_that_scale_too():
    log, order = log_of(np.ones(2000)), np.random.default_rng(0).permutation(2000)
    shuffled = {name: column[order] for name, column in log.items()}
    assert logged(scaling_agent(), shuffled) == pytest.approx(logged(scaling_agent(), log), rel=0.2)


@pytest.mark.parametrize("glitch", [-1e9, 1e6])
@pytest.mark.parametrize("steps", [[0], [5, 6], [400]])
@pytest.mark.parametrize(
    ("feed", "n_step"), [(observed, 1), (observed, 3), (logged, 1), (logged, 3), (in_batches, 1)]
)
def test_after_a_glitch_the_values_fill_the_atoms_as_without_it(feed, n_step, steps, glitch):
    """Rewards of 0.5 are worth 50, and the atoms end at 5."""
    rewards = dense(600)
    clean = feed(scaling_agent(n_step=n_step), log_of(rewards))
    rewards[steps] = glitch
    assert 50 / 5 < feed(scaling_agent(n_step=n_step), log_of(rewards)) < 1.25 * clean


@pytest.mark.parametrize("step", [0, 100, 450])
@pytest.mark.parametrize("feed", [observed, logged])
def test_among_sparse_rewards_a_glitch_counts_at_most_as_ten_of_them(feed, step):
    rewards = 1.0 * (np.arange(600) % 200 == 199)
    rewards[step] = -10
    most = logged(scaling_agent(), log_of(rewards, 200))
    rewards[step] = -1e9
    assert 1 / 5 <= feed(scaling_agent(), log_of(rewards, 200)) <= 1.001 * most


def test_a_glitch_is_not_taken_to_recur_because_ordinary_rewards_grow():
    rewards = np.exp(np.arange(6000) / 2000)
    rewards[300] = -1e6
    agent = scaling_agent(buffer_size=6000)
    assert observed(agent, log_of(rewards)) < 100 * rewards[-1] / 4
    assert state_of(agent).experience.scaling.clips_rewards


@pytest.mark.parametrize("usual", [-0.05, 1])
def test_the_first_bonus_fits_the_atoms(usual):
    rewards = usual * dense(450)
    rewards[400] = 100
    at_the_goal = rewards[:401] @ 0.99 ** np.arange(400, -1, -1)
    divisor = observed(scaling_agent(), log_of(rewards, 401))
    assert 4.5 < max(at_the_goal, 100) / divisor < 5.01


@pytest.mark.parametrize("stop", [50, 200, 420])
def test_the_scale_resumes_exactly_around_a_glitch_and_a_bonus(tmp_path, stop):
    rewards = dense(450)
    rewards[[0, 400]] = -1e9, 100
    log, agent = log_of(rewards), scaling_agent()
    observed(agent, {name: column[:stop] for name, column in log.items()})
    agent.save(tmp_path / "agent.safetensors")
    rest = {name: column[stop:] for name, column in log.items()}
    assert observed(Agent.load(tmp_path / "agent.safetensors"), rest) == observed(agent, rest)
