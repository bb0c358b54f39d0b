"""The C++ update against torch's, which is the reference."""

import os
from dataclasses import astuple

import numpy as np
import pytest
import torch
from agents import small_agent
from graphs import normal
from gymnasium.spaces import Box
from hypothesis import example, given, settings, strategies as st

from td3_serve import instruction_sets
from td3_train import Agent
from td3_train._agent.agent import state_of
from td3_train._config.presets import PRESETS
from td3_train._errors import TrainingError
from td3_train._learn.native import NativeExecutor

ACTIVATION = st.sampled_from(["relu", "relu", "tanh", "elu", "silu"])
WIDTHS = st.lists(st.integers(1, 20) | st.sampled_from([64, 65, 128, 150, 270]), max_size=3)


def use_instruction_set(state, name):
    state.executor = NativeExecutor(state.learner, state.experience, name)


def made(features, actions, preset="td3", **settings):
    return small_agent(Box(-9, 9, (features,)), Box(-1, 1, (actions,)), preset, **settings)


def batch(agent, rows, seed=0):
    features, actions = (
        state_of(agent).interface.observations.size,
        state_of(agent).interface.actions.size,
    )
    return {
        "obs": normal(rows, features, seed=seed),
        "action": np.tanh(normal(rows, actions, seed=seed + 1000)),
        "reward": 2 * normal(rows, seed=seed),
        "next_obs": normal(rows, features, seed=seed + 2000),
        "terminated": normal(rows, seed=seed + 3000) > 0.5,
    }


def tensors(agent):
    return {name: tensor.clone() for name, tensor in state_of(agent).learner.tensors().items()}


def assert_same_update(ours, reference, rows, seed=0):
    """From the same state, so that rounding does not add up over several."""
    before = tensors(reference)
    for name, tensor in state_of(ours).learner.tensors().items():
        tensor.copy_(before[name])
    actual, expected = (astuple(a.update(batch(a, rows, seed))) for a in (ours, reference))
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), 1e-4, 1e-6)
    for name, wanted in tensors(reference).items():
        # Against how far it moved. Adam makes a whole step of a gradient that is only rounding.
        share = 1e-3 if name.startswith("adam") else 0.05
        allowed = share * (wanted - before[name]).norm() + 2e-7 * wanted.norm() + 1e-9
        assert (tensors(ours)[name] - wanted).norm() <= allowed, name


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"strong", "legged"}))
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_each_preset_on_each_instruction_set(preset, instruction_set):
    spaces = Box(-9, 9, (17,)), Box(-1, 1, (6,))
    ours, reference = (
        Agent(*spaces, preset, buffer_size=1000, device="cpu", executor=name)
        for name in ("auto", "torch")
    )
    assert [state_of(each).executor.name for each in (ours, reference)] == ["C++", "torch"]
    use_instruction_set(state_of(ours), instruction_set)
    for seed in range(2 * ours.config.policy_delay):
        assert_same_update(ours, reference, 40, seed)


@settings(max_examples=60)
@given(
    st.integers(1, 70),
    st.integers(1, 20),
    st.integers(1, 70) | st.just(300),
    st.fixed_dictionaries(
        {
            "actor_hidden": WIDTHS,
            "critic_hidden": WIDTHS,
            "actor_activation": ACTIVATION,
            "critic_activation": ACTIVATION,
            "critic_members": st.sampled_from([None, [1], [0, 2]]),
            "loss": st.sampled_from(["squared", "huber"]),
            "actor_objective": st.sampled_from(["first", "min"]),
            "target_update": st.sampled_from(["with_actor", "every_update"]),
            "optimistic_actor": st.booleans(),
            "critic_layer_norm": st.booleans(),
            "tau": st.sampled_from([0.1, 1]),
            "reward_scale": st.sampled_from([1, 0.3]),
            "target_noise": st.sampled_from([0.2, 3]),
            "target_noise_clip": st.sampled_from([0.5, 2]),
        }
    ),
    st.sampled_from(instruction_sets()),
)
@example(1, 1, 1, {"actor_hidden": [1], "critic_hidden": [1, 1]}, instruction_sets()[0])
def test_any_shape_and_setting(features, actions, rows, chosen, instruction_set):
    if min(chosen["critic_hidden"], default=3) < 3:
        # Two values standardise to ±1 whatever they are, so their gradient is only rounding.
        chosen["critic_layer_norm"] = False
    ours, reference = (
        made(features, actions, critics=3, executor=name, **chosen) for name in ("auto", "torch")
    )
    use_instruction_set(state_of(ours), instruction_set)
    for seed in range(2):
        assert_same_update(ours, reference, rows + seed, seed)
    for name, tensor in state_of(ours).learner.tensors().items():
        tensor.copy_(state_of(reference).learner.tensors()[name])
    row = normal(features)
    np.testing.assert_allclose(*(a.act(row, explore=False) for a in (ours, reference)), atol=1e-5)


def test_critics_that_tie_share_the_actors_gradient():
    options = {"actor_objective": "min", "policy_delay": 1}
    ours, reference = (made(3, 2, executor=name, **options) for name in ("auto", "torch"))
    for name, tensor in state_of(reference).learner.tensors().items():
        if name.startswith("critics"):
            tensor[1] = tensor[0]
    assert_same_update(ours, reference, 8)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one processor")
@pytest.mark.parametrize("preset", ["td3", "oparl", "ddpg"])
def test_threads_change_no_bit(preset):
    sizes = {"actor_hidden": [200, 130], "critic_hidden": [200, 130]}
    agents = [made(17, 6, preset, threads=threads, **sizes) for threads in (1, 2, 5)]
    losses = [[agent.update(batch(agent, 100, seed)) for seed in range(10)] for agent in agents]
    assert losses[0] == losses[1] == losses[2]
    for other in agents[1:]:
        torch.testing.assert_close(tensors(other), tensors(agents[0]), rtol=0, atol=0)


@pytest.mark.parametrize(("first", "second"), [("auto", "torch"), ("torch", "auto")])
def test_each_resumes_the_others_checkpoint(tmp_path, first, second):
    agent = made(3, 2, "oparl", executor=first)
    for row in normal(30, 3):
        agent.observe(row, agent.act(row), row[0], -row, False, False)
        agent.update()
    agent.save(tmp_path / "agent.safetensors")
    resumed = Agent.load(tmp_path / "agent.safetensors", executor=second)
    assert state_of(resumed).executor.name == second.replace("auto", "C++")
    torch.testing.assert_close(tensors(resumed), tensors(agent), rtol=0, atol=0)
    for _ in range(6):
        actual, expected = (np.array(astuple(a.update()), float) for a in (resumed, agent))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-6)


@pytest.mark.parametrize("owner", ["critics", "target_critics", "target_actor", "actor"])
def test_nan_is_not_hidden_by_a_relu_or_a_minimum(owner):
    agent = made(3, 2, policy_delay=1, actor_hidden=[130, 130], critic_hidden=[130, 130])
    state_of(agent).learner.tensors()[f"{owner}.bias0"].view(-1)[-1] = torch.nan
    with pytest.raises(
        TrainingError, match=f"the {'actor' if owner == 'actor' else 'critic'} loss"
    ):
        agent.update(batch(agent, 8))
    assert sum(int(tensor.isnan().sum()) for tensor in tensors(agent).values()) == 1
