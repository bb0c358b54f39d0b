import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from agents import SMALL, box, buffer_of, set_output, small_agent, stored
from gymnasium.spaces import Box, Dict, Discrete

from td3_serve import Policy
from td3_train import Agent, train
from td3_train._agent.agent import state_of


def explored(agent, count=4000):
    return np.array([agent.act([0]) for _ in range(count)])


@pytest.mark.parametrize(("terminated", "discounts"), [(False, [0.25, 0.5]), (True, [0, 0])])
def test_a_window_ends_with_its_episode(terminated, discounts):
    agent = small_agent(gamma=0.5, n_step=3)
    agent.observe([0], [0], 1.0, [1], False, False)
    agent.observe([1], [0], 2.0, [2], terminated, not terminated)
    agent.observe([7], [0], 100.0, [8], False, False)
    assert stored(agent) == [[[0], [1]], [[0], [0]], [2, 2], [[2], [2]], discounts]


def test_no_window_crosses_the_write_position_or_another_env():
    agent = small_agent(gamma=0.5, n_step=3, buffer_size=17)
    for t in range(50):
        for index, start in enumerate((0, 1000)):
            agent.observe(
                [start + t], [0], start + t, [start + t + 1], False, False, env_index=index
            )
    features, _, returns, next_features, discounts = map(np.squeeze, stored(agent))
    assert len(features) == 17
    np.testing.assert_array_equal(returns, features + (features + 1) / 2 + (features + 2) / 4)
    np.testing.assert_array_equal(next_features, features + 3)
    assert set(discounts) == {0.125}


def test_a_zero_output_is_the_middle_of_the_bounds():
    agent = small_agent(action_space=Box(0, 10, (1,)))
    set_output(state_of(agent).learner.actor, 0)
    assert agent.act([3], explore=False).tolist() == [5]
    actions = explored(agent)
    assert (actions.mean(), actions.std()) == pytest.approx((5, 0.5), abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        {"exploration_noise": 1},
        {"exploration_noise": 1, "noise_kind": "ou", "ou_dt": 1, "ou_theta": 0.9},
        {"warmup_steps": 9},
        {"warmup_steps": 9, "warmup_kind": "gaussian", "warmup_noise": 1},
    ],
)
def test_exploration_is_independent_and_within_each_dimensions_bounds(settings):
    space = box([-1, 0, 0], [1, 1, 1])
    agent = small_agent(action_space=space, **settings)
    set_output(state_of(agent).learner.actor, 0)
    actions = explored(agent)
    assert all(space.contains(action) for action in actions)
    np.testing.assert_allclose([actions.min(0), actions.max(0)], [space.low, space.high], atol=0.01)
    np.testing.assert_allclose(actions.mean(0), [0, 0.5, 0.5], atol=0.04)
    np.testing.assert_allclose(np.corrcoef(actions.T), np.eye(3), atol=0.06)


def test_ou_noise_is_correlated_in_time_and_starts_anew_with_each_episode():
    agent = small_agent(noise_kind="ou", exploration_noise=0.1, ou_theta=0.4, ou_dt=0.25)
    set_output(state_of(agent).learner.actor, 0)
    noise = explored(agent, 8000)[:, 0]
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(0.9, abs=0.02)
    assert noise.std() == pytest.approx(0.05 / np.sqrt(1 - 0.9**2), rel=0.1)
    assert np.std([agent.reset() or agent.act([0]) for _ in range(1000)]) == pytest.approx(
        0.05, rel=0.1
    )


def test_oparl_actors_take_turns_and_only_the_main_one_is_evaluated():
    agent = small_agent(preset="oparl")
    set_output(state_of(agent).learner.actor, -0.5)
    set_output(state_of(agent).learner.optimistic_actor, 0.5)
    actions = explored(agent, 400)
    for turn, sign in enumerate((-1, 1)):
        assert (actions[turn::2].mean(), actions[turn::2].std()) == pytest.approx(
            (sign * np.tanh(0.5), 0.1), abs=0.03
        )
    assert [agent.act([0], explore=False)[0] for _ in range(2)] == pytest.approx(
        [-np.tanh(0.5)] * 2
    )


@pytest.mark.parametrize("limit", [np.inf, np.finfo(np.float32).max])
def test_unbounded_actions_are_refused_with_the_way_to_give_bounds(limit):
    space = box([-1, -limit], [1, limit])
    with pytest.raises(ValueError, match=r"action 1 is unbounded.*action_low"):
        small_agent(action_space=space)
    actions = explored(
        small_agent(action_space=space, action_low=[-1, 2], action_high=[1, 3], warmup_steps=9), 500
    )
    np.testing.assert_allclose([actions.min(0), actions.max(0)], [[-1, 2], [1, 3]], atol=0.05)
    with pytest.raises(ValueError, match="not within the env's"):
        small_agent(action_space=space, action_low=-2, action_high=2)


@pytest.mark.parametrize("space", [Discrete(2), Box(0, 5, (1,), np.int64)])
def test_discrete_actions_are_refused(space):
    with pytest.raises(ValueError, match="continuous"):
        small_agent(action_space=space)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_actions_are_elements_of_their_space(dtype):
    space = box([[-0.1, 0.3], [1 / 3, 2]], [[0.7, 0.9], [0.6, 2]], dtype)
    agent = small_agent(Box(-1, 1, (1,), np.float64), space, exploration_noise=3)
    for _ in range(50):
        action = agent.act(np.zeros(1))
        assert space.contains(action)
        agent.observe(np.zeros(1), action, np.float64(1), np.zeros(1), False, False)
        assert np.isfinite(agent.update().critic)


def test_the_buffer_is_normalised_when_sampled(monkeypatch):
    agent = small_agent(normalize_observations=True, batch_size=400, executor="torch")
    for value in [10, *[2] * 9, *[4] * 8, *[6] * 6]:
        agent.observe([value], [0], float(value), [10], False, False)
    normalizer = state_of(agent).experience.scaling.normalizer()
    assert (normalizer.mean, normalizer.divisor) == (4, 2)
    batches = []
    monkeypatch.setattr(state_of(agent).learner, "descend", lambda batch, *_: batches.append(batch))
    agent.update()
    assert set(batches[0].inputs[batches[0].returns == 10].ravel().tolist()) == {3}
    assert set(batches[0].next_inputs.ravel().tolist()) == {3}


@pytest.mark.parametrize("field", ["obs", "action", "reward", "next_obs"])
def test_a_step_that_is_not_finite_changes_nothing(field):
    agent = small_agent()
    step = {
        "obs": [0],
        "action": [0],
        "reward": 0.0,
        "next_obs": [0],
        "terminated": False,
        "truncated": False,
    }
    with pytest.raises(ValueError, match=f"step 1: .*{field}.* infinite"):
        agent.observe(**step | {field: np.array([np.inf])})
    assert (
        agent.steps,
        state_of(agent).trained().scaling.statistics.count[0],
        stored(agent)[0],
    ) == (
        0,
        0,
        [],
    )


@pytest.mark.parametrize(("ratio", "updates"), [(1, 21), (3, 63), (0.25, 5), (0.1, 2)])
def test_updates_follow_the_steps_once_learning_starts(ratio, updates):
    agent = small_agent(learning_starts=10, updates_per_step=ratio)
    for _ in range(30):
        agent.observe([0], [0], 0.0, [0], False, False)
        assert agent.update() is None or agent.steps >= 10
    assert agent.updates == updates


def test_a_saved_agent_goes_on_exactly(tmp_path):
    def go_on(agent, times):
        actions = []
        for t in times:
            actions.append(agent.act([t]))
            agent.observe([t], actions[-1], t % 3, [t + 1], False, t % 10 == 9)
            agent.update()
        return np.array(actions)

    agent = small_agent(
        preset="oparl", n_step=3, history=2, previous_action=True, noise_kind="ou", buffer_size=16
    )
    agent.choose_critics([0, 2])
    go_on(agent, range(25))
    agent.save(tmp_path / "agent")
    np.testing.assert_array_equal(
        go_on(Agent.load(tmp_path / "agent"), range(25, 45)), go_on(agent, range(25, 45))
    )


def test_an_agent_leaves_the_global_random_states_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    agent = small_agent()
    agent.observe([0], agent.act([0]), 0.0, [0], False, False)
    agent.update()
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_array_equal(np.random.get_state()[1], before[1])


def test_a_million_halfcheetah_transitions_take_under_250_megabytes():
    env = gymnasium.make("HalfCheetah-v5")
    rows = buffer_of(Agent(env.observation_space, env.action_space, n_step=3)).table
    assert len(rows) == 1_000_000
    assert rows.nbytes < 250e6


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"takes 20,000.0 GB.*buffer_size"):
        small_agent(buffer_size=10**12)


LOG = {
    "obs": [[0], [1], [5], [6]],
    "action": [[0], [10], [5], [5]],
    "reward": [1, 2, 4, 8],
    "next_obs": [[1], [2], [6], [7]],
    "terminated": [0, 0, 0, 1],
}


@pytest.mark.parametrize(
    "names",
    [
        list(LOG),
        ["observations", "actions", "rewards", "next_observations", "terminals"],
        ["States", "Action", "Reward", "Next_States", "Terminations"],
    ],
)
def test_logged_data_fills_the_buffer_and_a_gap_ends_an_episode(tmp_path, names):
    np.savez_compressed(tmp_path / "log.npz", **dict(zip(names, LOG.values(), strict=True)))
    agent = small_agent(action_space=Box(0, 10, (1,)), gamma=0.5, n_step=3, warmup_steps=4)
    assert agent.add_data(tmp_path / "log.npz") == 4
    assert stored(agent) == [
        LOG["obs"],
        [[-1], [1], [0], [0]],
        [2, 2, 8, 8],
        [[2], [2], [7], [7]],
        [0.25, 0.5, 0, 0],
    ]
    assert agent.update() is not None


def test_logged_dict_observations_are_matched_by_name():
    agent = small_agent(Dict(a=Box(0, 9, (1,)), b=Box(0, 9, (2,))))
    terms = {"obs.b": [[2, 3]], "obs.a": [1], "next_obs/b": [[5, 6]], "next_obs/a": [[4]]}
    agent.add_data(terms | {"action": [0], "reward": [0], "dones": [1], "timeouts": [1]})
    assert stored(agent)[::3] == [[[1, 2, 3]], [[4, 5, 6]]]
    assert stored(agent)[4] == [pytest.approx(0.99)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward": [1, 2, np.nan, 8]}, "'reward' is NaN or infinite in row 2"),
        ({"obs": np.zeros((4, 2))}, r"'obs' has the shape \(4, 2\), not \(4, 1\)"),
        ({"next_obs": None}, "no array 'next_obs'"),
        ({"terminated": None, "done": [0, 0, 0, 1]}, "time limit"),
        ({"action": np.array([{}] * 4)}, "plain arrays"),
    ],
)
def test_unusable_data_is_refused_before_the_run_starts(tmp_path, changes, words):
    np.savez(tmp_path / "log.npz", **{k: v for k, v in (LOG | changes).items() if v is not None})
    with pytest.raises(ValueError, match=words):
        train("toy_envs:Clock-v0", data=tmp_path / "log.npz", out=tmp_path / "run", **SMALL)
    assert not (tmp_path / "run").exists()


def test_actions_in_other_units_are_pointed_out():
    with pytest.warns(UserWarning, match="outside the action space"):
        small_agent().add_data(LOG)


def test_the_own_loop_example_runs(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "own_loop.py"
    subprocess.run([sys.executable, example, "1005"], cwd=tmp_path, check=True)
    assert Agent.load(tmp_path / "agent.safetensors").updates == 6
    assert Policy(tmp_path / "policy.onnx").contract.period == 0.05
