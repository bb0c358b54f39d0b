"""The settings that prepare a policy for a real robot: delay, sensor noise and smoothness."""

import gymnasium
import numpy as np
import pytest
import torch
from agents import SMALL, small_agent, stored
from gymnasium.spaces import Box, Dict

from td3_serve._shared.errors import UsageError
from td3_train import Agent, export, train
from td3_train._agent.agent import state_of
from td3_train._config.settings import parse_assignments, resolve

LENGTH = 10


class Echo(gymnasium.Env):
    """It observes its age, and twice the action that it was last given."""

    observation_space, action_space = Box(-99, 99, (2,)), Box(-1, 1, (1,))

    def __init__(self, declares=False):
        self.received = []
        memory = {"name": "last", "source": "previous_action", "scale": 2}
        self.policy_spec = (
            {"observation": [{"name": "age", "size": 1}, memory]} if declares else None
        )

    def reset(self, *, seed=None, options=None):
        self.received.append([])
        return np.zeros(2, "f"), {}

    def step(self, action):
        (episode := self.received[-1]).append(float(action[0]))
        observation = np.array([len(episode), 2 * action[0]], "f")
        return observation, -abs(float(action[0]) - 0.3), False, len(episode) == LENGTH, {}


class TensorEcho(gymnasium.vector.VectorWrapper):
    def __init__(self):
        super().__init__(gymnasium.vector.SyncVectorEnv([Echo]))
        self.policy_spec = Echo(declares=True).policy_spec

    def reset(self, **options):
        return torch.tensor(self.env.reset(**options)[0]), {}

    def step(self, actions):
        return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}


def run(env, out, **settings):
    settings = SMALL | {"steps": 400, "eval_episodes": 0} | settings
    return train(env, out=out, progress=False, **settings)


def test_each_episode_draws_a_delay_and_the_buffer_has_the_chosen_actions(tmp_path):
    agent = run(env := Echo(), tmp_path, action_delay=(1, 3), warmup_steps=390).agent
    delays = []
    for chosen, received in zip(
        np.reshape(stored(agent, "action"), (-1, LENGTH))[:39], env.received, strict=False
    ):
        late = {d: chosen[np.maximum(np.arange(LENGTH) - d, 0)] for d in range(5)}
        (delay,) = (d for d, expected in late.items() if np.allclose(received, expected))
        delays.append(delay)
    assert set(delays) == {1, 2, 3}


@pytest.mark.parametrize("has_tensors", [False, True])
def test_under_a_delay_the_actor_sees_its_newest_action_as_its_file_will(tmp_path, has_tensors):
    trained = run(TensorEcho() if has_tensors else Echo(declares=True), tmp_path, action_delay=2)
    obs, action, next_obs = map(np.array, stored(trained.agent, "obs", "action", "next_obs"))
    np.testing.assert_allclose(next_obs[:, 1:], 2 * action, atol=1e-6)
    goes_on = obs[1:, 0] > 0
    np.testing.assert_array_equal(obs[1:][goes_on], next_obs[:-1][goes_on])
    assert not obs[::LENGTH].any()
    assert export(trained, tmp_path / "policy.onnx").exists()


def test_a_last_action_that_was_delayed_in_training_is_not_exported(tmp_path):
    trained = run(Echo(), tmp_path, action_delay=(0, 1))
    with pytest.raises(UsageError, match=r"'last' was the delayed action.*policy_spec"):
        export(trained, tmp_path / "policy.onnx", spec=Echo(declares=True).policy_spec)


@pytest.mark.parametrize("envs", [1, 3])
def test_a_run_with_all_three_resumes_exactly_in_mid_episode(tmp_path, envs):
    settings = {"action_delay": (0, 3), "observation_noise": {"age": 0.1}, "action_smoothness": 1}
    settings |= {"n_step": 3, "num_envs": envs}

    def make():
        return Echo(declares=True)

    whole = run(make, tmp_path / "whole", **settings, steps=201).agent
    run(make, tmp_path / "parts", **settings, steps=132)
    parts = run(make, tmp_path / "parts", **settings, steps=201, resume=True).agent
    assert stored(parts) == stored(whole)
    assert parts.act([1, 0], explore=False) == whole.act([1, 0], explore=False)


@pytest.mark.parametrize("change", [{"action_delay": 3}, {"action_delay": 0}, {"num_envs": 2}])
def test_an_episode_whose_delayed_actions_are_lost_at_a_resume_starts_again(tmp_path, change):
    def make():
        return Echo(declares=True)

    settings = {"action_delay": 2, "num_envs": 3}
    run(make, tmp_path, **settings, steps=135)
    with pytest.warns(UserWarning, match="starts again"):
        trained = run(make, tmp_path, **settings | change, steps=201, resume=True)
    assert export(trained, tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("action_delay=0.02", "whole steps"),
        ("action_delay=[0, 0.02]", "whole steps"),
        ("action_delay=2,1", "the least delay and then the most"),
        ("action_delay=1,2,3", "or the least and the most"),
        ("action_delay=-1", "action_delay cannot be"),
        ("observation_noise.gyro=-1", "observation_noise cannot be"),
    ],
)
def test_a_mistaken_value_is_named(assignment, cause):
    with pytest.raises(UsageError, match=cause):
        resolve(parse_assignments([assignment]))


def test_a_loop_of_ones_own_cannot_be_given_a_delay():
    with pytest.raises(UsageError, match="action_delay is for `train`"):
        small_agent(action_delay=1)


SENSORS = Dict(
    state=Dict(gyro=Box(-9, 9, (2,)), tilt=Box(-9, 9, (1,))), privileged_state=Box(-9, 9, (1,))
)


def test_noise_reaches_the_actors_terms_and_neither_the_critics_nor_the_buffer():
    noise = {"state": 0.1, "state.gyro": 0.5}
    agent = small_agent(SENSORS, observation_noise=noise, history=2, previous_action=True)
    obs = {"state": {"gyro": [1, 2], "tilt": [3]}, "privileged_state": [4]}
    agent.observe(obs, [0], 0, obs, False, False)
    exact, state = [1, 2, 3, 1, 2, 3, 0], state_of(agent)
    assert stored(agent, "obs") == [[exact]]

    draws = state.executor.draw_noise(np.random.default_rng(0), 4000)
    batch, _ = state.executor.batch(state.experience.buffer.take([0] * 4000), None, draws)
    for inputs in (batch.inputs, batch.next_inputs):
        np.testing.assert_allclose(inputs.std(0), [0.5, 0.5, 0.1] * 2 + [0], rtol=0.05)
        np.testing.assert_allclose(inputs.mean(0), exact, atol=0.03)
    assert (batch.critic_inputs == [*exact, 4]).all()
    assert (batch.next_critic_inputs == [*exact, 4]).all()


def test_the_actor_explores_on_noisy_readings_and_is_evaluated_on_exact_ones():
    agent = small_agent(observation_noise=1, exploration_noise=0)
    assert np.ptp([agent.act([0.5]) for _ in range(20)]) > 0.01
    assert np.ptp([agent.act([0.5], explore=False) for _ in range(20)]) == 0


def test_noise_for_a_term_that_the_actor_lacks_is_refused():
    with pytest.raises(UsageError, match=r"no term 'state\.gyr'.*state\.gyro"):
        small_agent(SENSORS, observation_noise={"state.gyr": 0.1})
    with pytest.raises(UsageError, match="no term 'privileged_state'"):
        small_agent(SENSORS, observation_noise={"privileged_state": 0.1})


@pytest.mark.parametrize("n_step", [1, 3])
def test_smoothness_compares_consecutive_steps_whatever_the_n_step(n_step):
    agent = small_agent(action_smoothness=1, n_step=n_step)
    for step in range(8):
        agent.observe([step], [0], 0, [step + 1], False, False)
    state = state_of(agent)
    rows, draws = state.experience.buffer.take(range(4)), np.ones((4, 2), "f")
    batch, _ = state.executor.batch(rows, None, draws)
    np.testing.assert_allclose(batch.neighbours.ravel(), [1, 2, 3, 4, 0.2, 1.2, 2.2, 3.2], 1e-6)


def test_smoothness_flattens_an_actor_that_would_switch():
    def swing(smoothness):
        agent = small_agent(
            action_smoothness=smoothness, actor_lr=3e-3, critic_lr=3e-3, executor="torch"
        )
        obs, action = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 1))
        reward = (np.sign(obs) * action).ravel()
        ends = np.ones(1000, bool)
        agent.add_data(
            {"obs": obs, "action": action, "reward": reward, "next_obs": -obs, "terminated": ends}
        )
        for _ in range(500):
            agent.update()
        return float(np.ptp([agent.act([x], explore=False) for x in (-0.5, 0.5)]))

    assert swing(2) < 0.2 < 1.5 < swing(0)


def test_smoothness_cannot_be_switched_on_in_a_buffer_that_lacks_its_column(tmp_path):
    small_agent(n_step=3).save(path := tmp_path / "agent.safetensors")
    with pytest.raises(UsageError, match="not switch it on or off"):
        Agent.load(path, action_smoothness=1)
