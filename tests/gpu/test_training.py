"""Training on a GPU is the CPU's training."""

import weakref
from dataclasses import astuple

import gpus
import numpy as np
import pytest
import torch
from agents import SMALL, box, small_agent, uneven_agent
from graphs import normal
from gymnasium.spaces import Box, Dict

from td3_serve import Runner
from td3_train import Agent, export, train
from td3_train._agent.agent import state_of
from td3_train._config.presets import PRESETS
from td3_train._errors import TrainingError
from td3_train._learn.losses import Losses
from td3_train._run.metrics import read_metrics

STARTS = {"learning_starts": 20, "buffer_size": 30}


def feed(agent, steps, reward=1.0):
    """The same transitions for any agent. Gives each update's losses."""
    losses = []
    for step in range(agent.steps, agent.steps + steps):
        obs, next_obs = normal(2, seed=step) + 3, normal(2, seed=step + 1) + 3
        action = np.tanh(normal(3, seed=step)) * [2, 0.5, 10] + [0, 0.5, 20]
        agent.observe(obs, action, reward * obs[0], next_obs, step % 7 == 6, False)
        losses.append(agent.update())
    return losses


def numbers(losses):
    return np.array([astuple(each) for each in losses if each], float)


def weights(agent):
    return {
        name: tensor.cpu().clone() for name, tensor in state_of(agent).learner.tensors().items()
    }


def pair(**settings):
    return (uneven_agent(**STARTS | settings, device=name) for name in ("cuda", "cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        *({"preset": preset, "updates_per_step": 1} for preset in PRESETS),
        {"action_smoothness": 0.3, "observation_noise": 0.1, "n_step": 3},
        {"normalize_observations": True, "history": 2, "previous_action": True, "n_step": 3},
        {"critics": 4, "critic_members": [0, 3], "updates_per_step": 2.5},
        {"preset": "oparl", "optimistic_reset": 5},
    ],
    ids=str,
)
def test_each_preset_learns_as_on_the_cpu(device, settings):
    ours, reference = pair(**settings)
    actual, expected = (numbers(feed(agent, 60)) for agent in (ours, reference))
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)
    assert state_of(ours).experience.buffer.table.device == device
    np.testing.assert_array_equal(
        *(state_of(a).experience.buffer.on_host() for a in (ours, reference))
    )
    assert any(graphed._replay for graphed in state_of(ours).executor.graphs.values())


def test_critics_with_their_own_observations_learn_as_on_the_cpu(device):
    space = Dict(state=Box(-9, 9, (1,)), privileged_state=Box(-9, 9, (1,)))
    settings = STARTS | {"normalize_observations": True, "history": 2}
    ours, reference = (
        small_agent(space, box([-2, 0, 10], [2, 1, 30]), **settings, device=n)
        for n in ("cuda", "cpu")
    )
    np.testing.assert_allclose(
        numbers(feed(ours, 60)), numbers(feed(reference, 60)), rtol=2e-3, atol=1e-4
    )
    assert state_of(ours).executor.graphs


def test_a_replayed_update_is_the_eager_one(device):
    agents = [
        uneven_agent(**STARTS, critics=3, device="cuda", executor=e) for e in ("auto", "torch")
    ]
    for agent in agents:
        feed(agent, 40)
        snapshot = agent.snapshot_critics([1])
        agent.choose_critics([0, 2])
        feed(agent, 12)
        agent.restore_critics(snapshot)
        agent.choose_critics()
        feed(agent, 4)
    torch.testing.assert_close(*map(weights, agents), rtol=0, atol=0)


def test_the_emulated_graph_refuses_to_wait_for_a_value():
    tensor = torch.ones(1)
    with pytest.raises(gpus.HostReadError):
        gpus.TapeRecorder(None).capture(tensor.item)


@gpus.needs_torch
def test_an_update_never_waits():
    agent = uneven_agent(**STARTS, normalize_observations=True, device="cuda")
    feed(agent, 40)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = feed(agent, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(losses[-1].critic)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_checkpoint_moves_between_devices(device, tmp_path, first, second):
    agent = uneven_agent(**STARTS, n_step=2, normalize_observations=True, device=first)
    feed(agent, 40)
    agent.save(tmp_path / "agent.safetensors")
    moved = Agent.load(tmp_path / "agent.safetensors", device=second)
    torch.testing.assert_close(weights(moved), weights(agent), rtol=0, atol=0)
    limits = {"rtol": 0} if first == second else {"rtol": 2e-3, "atol": 1e-4}
    np.testing.assert_allclose(numbers(feed(moved, 12)), numbers(feed(agent, 12)), **limits)


def test_divergence_moves_no_weight_and_is_raised_even_if_no_one_looks(device):
    agent = uneven_agent(**STARTS, device="cuda")
    feed(agent, 40)
    before = weights(agent)
    state_of(agent).experience.buffer.table[:] = 1e30
    (losses,) = feed(agent, 1)
    with pytest.raises(TrainingError, match="diverged"):
        _ = losses.critic
    for name, tensor in weights(agent).items():
        assert name.startswith("target_") or torch.equal(tensor, before[name])
    state_of(agent).experience.buffer.table[:] = 0
    (losses,) = feed(agent, 1)
    assert losses == Losses(*astuple(losses))  # it was raised once, and training goes on
    state_of(agent).experience.buffer.table[:] = 1e30
    with pytest.raises(TrainingError, match="diverged"):
        [(feed(agent, 1), agent.act([0, 0])) for _ in range(3)]


def test_a_dropped_agent_frees_its_buffer_at_once(device):
    agent = uneven_agent(**STARTS, device="cuda")
    feed(agent, 40)
    buffer = weakref.ref(state_of(agent).experience.buffer)
    del agent
    assert buffer() is None


def test_a_run_is_logged_exported_and_resumed_on_the_cpu(device, tmp_path):
    run = train("Pendulum-v1", steps=200, out=tmp_path / "run", **SMALL | {"device": "cuda"})
    row = read_metrics(run.path)[-1]
    assert {"critic_loss", "actor_loss", "q_value", "eval_return"} <= row.keys()
    action = Runner(export(run.agent, tmp_path / "p.onnx")).step([1, 0, 0])
    np.testing.assert_allclose(action, run.agent.act([1, 0, 0], explore=False), atol=1e-5)
    resumed = train(out=run.path, resume=True, steps=220, device="cpu")
    assert resumed.agent.updates == run.agent.updates + 20
