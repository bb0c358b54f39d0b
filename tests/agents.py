"""Agents and runs that are small enough for a test, and a look inside them."""

from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

TOY_ENVS = Path(__file__).with_name("toy_envs.py")

# Settings under which a run of a few hundred steps takes about a second.
SMALL = {
    "actor_hidden": [16],
    "critic_hidden": [16],
    "batch_size": 16,
    "buffer_size": 2000,
    "warmup_steps": 50,
    "eval_every": 200,
    "eval_episodes": 1,
    "log_every": 100,
    "device": "cpu",
}

SMALL_FLAGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def box(low, high, dtype=np.float32):
    return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


def small_agent(observation_space=None, action_space=None, preset="td3", **settings):
    from td3_train import Agent

    observation_space = (
        Box(-np.inf, np.inf, (1,)) if observation_space is None else observation_space
    )
    action_space = Box(-1, 1, (1,)) if action_space is None else action_space
    return Agent(observation_space, action_space, preset, **SMALL | {"warmup_steps": 0} | settings)


def uneven_agent(**settings):
    return small_agent(Box(-np.inf, np.inf, (2,)), box([-2, 0, 10], [2, 1, 30]), **settings)


def set_output(network, value):
    """Make the last layer give `value` for any input."""
    weight, bias = network.layers[-1]
    weight.data.zero_()
    bias.data.fill_(value)


def buffer_of(agent):
    from td3_train._agent.agent import state_of

    return state_of(agent).experience.buffer


def stored(agent, *fields):
    """These fields of the buffer as lists; by default, all that every buffer has."""
    rows, columns = buffer_of(agent).on_host(), buffer_of(agent).columns
    return [
        (
            rows[:, columns[name].start]
            if name in ("return", "discount")
            else rows[:, columns[name]]
        ).tolist()
        for name in fields or ("obs", "action", "return", "next_obs", "discount")
    ]


def expect_rewards_of_their_goals(agent, count):
    """In the buffer of a run with `her` on goal_envs.Reach."""
    returns, after = map(np.array, stored(agent, "return", "next_obs"))
    is_there = np.linalg.norm(after[:, :3] - after[:, 3:6], axis=1) <= 0.12
    assert (len(returns), 0.1 < is_there.mean() < 0.9) == (count, True)
    np.testing.assert_array_equal(returns, is_there - 1)
