"""`her`: steps are stored again for goals that their episodes did reach."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from agents import SMALL, expect_rewards_of_their_goals, stored
from goal_envs import CostlyReach, Reach
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from td3_serve import Runner
from td3_serve._shared.errors import UsageError
from td3_train import Agent, export, train

# The columns of a stored observation, whose terms gymnasium has sorted.
ACHIEVED, DESIRED = slice(0, 3), slice(3, 6)
COLLECTING = SMALL | {"her": True, "warmup_steps": 10_000, "eval_episodes": 0, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:the actor is untrained")


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("kind", [Reach, CostlyReach])
def test_each_row_is_what_the_env_gives_for_its_goal(tmp_path, kind, n_step):
    """Each row is played again in the env, from its start and with its episode's actions."""
    make = partial(kind, stops=True, length=6, radius=0.25)
    settings = {"steps": 120, "num_envs": 2, "n_step": n_step, "gamma": 0.5, "out": tmp_path}
    agent = train(make, **COLLECTING | settings).agent
    agent.reset()
    obs, actions, returns, next_obs, discounts = map(np.array, stored(agent))
    assert len(obs) == 5 * 120
    taken = {
        tuple(np.round(row[ACHIEVED], 4)): action for row, action in zip(obs, actions, strict=True)
    }
    for row in range(len(obs)):
        env, total, discount = make(), 0, 1
        env.at, env.goal, env.age = obs[row, ACHIEVED], obs[row, DESIRED], 0
        for _ in range(n_step):
            place = min(taken, key=lambda each: np.abs(env.at - each).max())
            _, reward, terminated, *_ = env.step(taken[place])
            total, discount = total + discount * reward, discount * 0.5 * (not terminated)
            if terminated or np.allclose(env.at, next_obs[row, ACHIEVED], atol=1e-5):
                break
        np.testing.assert_allclose([returns[row], discounts[row]], [total, discount], atol=1e-5)
        np.testing.assert_allclose(next_obs[row, :6], [*env.at, *env.goal], atol=1e-5)
    assert 0.3 < np.mean(discounts == 0) < 0.9


def test_a_new_goal_is_one_that_the_same_episode_reached_later(tmp_path):
    agent = train(
        partial(Reach, length=5), **COLLECTING | {"steps": 5, "history": 2, "out": tmp_path}
    ).agent
    obs, next_obs = (np.reshape(each, (25, 2, 9)) for each in stored(agent, "obs", "next_obs"))
    reached = next_obs[:5, 1, ACHIEVED].tolist()
    for step, (before, after) in enumerate(zip(obs[5:], next_obs[5:], strict=True)):
        goal, *others = [*before[:, DESIRED].tolist(), *after[:, DESIRED].tolist()]
        assert goal in reached[step // 4 :]
        assert others == [goal] * 3


def test_a_resumed_run_goes_on_exactly(tmp_path):
    settings = SMALL | {"her": True, "n_step": 2, "num_envs": 3, "progress": False}
    whole = train(CostlyReach, **settings, steps=300, out=tmp_path / "a").agent
    train(CostlyReach, **settings, steps=159, out=tmp_path / "b")
    resumed = train(CostlyReach, resume=True, steps=300, out=tmp_path / "b", progress=False).agent
    assert stored(resumed) == stored(whole)
    assert resumed.updates == whole.updates > 0


@pytest.mark.parametrize("offline", [False, True])
def test_logged_episodes_are_relabelled_too(tmp_path, offline):
    env, steps = Reach(length=5), []
    for seed in range(4):
        obs = env.reset(seed=seed)[0]
        for action in np.random.default_rng(seed).uniform(-1, 1, (5, 3)):
            after, reward, terminated, truncated, _ = env.step(action)
            row = {"action": action, "reward": reward, "done": truncated, "terminated": terminated}
            row |= {f"obs.{n}": obs[n] for n in obs} | {f"next_obs.{n}": after[n] for n in obs}
            steps.append(row)
            obs = after
    np.savez(tmp_path / "log.npz", **{name: [row[name] for row in steps] for name in steps[0]})
    options = {"data": tmp_path / "log.npz", "offline": offline, "steps": 5, "out": tmp_path / "r"}
    agent = train(partial(Reach, length=5), **COLLECTING | options).agent
    expect_rewards_of_their_goals(agent, 5 * (20 if offline else 25))


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_env_lends_its_members_functions(tmp_path, vector):
    agent = train(
        lambda: vector([partial(Reach, length=5)] * 2), **COLLECTING, steps=20, out=tmp_path
    ).agent
    (returns,) = stored(agent, "return")
    assert (len(returns), set(returns)) == (100, {0, -1})


def test_what_cannot_be_relabelled_is_refused(tmp_path):
    class Silent(Reach):
        compute_reward = None

    def refusal(env, **settings):
        with pytest.raises(UsageError) as error:
            train(env, **COLLECTING | settings, steps=50, out=tmp_path / str(id(env)))
        return str(error.value)

    assert "achieved_goal and desired_goal" in refusal("Pendulum-v1")
    assert "compute_reward(" in refusal(Silent)
    assert "desired_goal among the actor" in refusal(Reach, actor_observations=["observation"])
    doubled = gymnasium.wrappers.TransformReward(Reach(), lambda reward: 2 * reward)
    assert "gives -1 for a step whose reward was -2" in refusal(doubled)
    seen = {"critic_observations": ["observation", "achieved_goal"]}
    assert "desired_goal among the critic" in refusal(partial(Reach), **seen)
    bonus = gymnasium.wrappers.TransformReward(Reach(True, radius=1), lambda reward: reward or 100)
    assert "whose reward was 100" in refusal(bonus)
    with pytest.raises(UsageError, match="her is for `train`"):
        Agent(Reach.observation_space, Reach.action_space, her=True)


def test_it_learns_a_sparse_task_that_the_learner_alone_does_not(tmp_path):
    def success(her):
        settings = {"actor_hidden": [64, 64], "critic_hidden": [64, 64], "batch_size": 128}
        settings |= {"gamma": 0.9, "tau": 0.02, "actor_lr": 1e-3, "critic_lr": 1e-3, "threads": 1}
        run = train(Reach, **settings, her=her, steps=8000, out=tmp_path / str(her), progress=False)
        runner, env, reached = Runner(export(run, run.path / "policy.onnx")), Reach(), []
        assert set(runner.contract.observation_terms) == set(Reach.observation_space)
        for seed in range(100):
            obs = env.reset(seed=seed)[0]
            for _ in range(env.length):
                obs, *_, info = env.step(runner.step(obs))
            reached.append(info["is_success"])
        return np.mean(reached)

    assert success(False) < 0.2
    assert success(True) >= 0.9
