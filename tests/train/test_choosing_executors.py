"""Each executor says what it supports, and works wherever it is called."""

from contextlib import nullcontext

import pytest
import torch
from agents import small_agent
from gymnasium.spaces import Box, Dict

from td3_train import Agent, Config
from td3_train._agent.agent import state_of
from td3_train._arrays import gpu
from td3_train._learn import native


def learn(agent):
    for step in range(4):
        agent.observe([step], agent.act([step]), 1.0, [step + 1], False, False)
        losses = agent.update()
    return losses


def test_a_setting_that_an_executor_has_never_heard_of_is_not_ignored():
    class Newer(Config):
        dropout: float = 0
        loss: str = "squared"

    interface = state_of(small_agent()).interface
    assert native.lacks(Newer(), interface) == []
    assert native.lacks(Newer(dropout=0.1, loss="cosh"), interface) == [
        "loss = 'cosh'",
        "dropout = 0.1",
    ]


def test_an_executor_names_only_settings_that_exist():
    assert native.CLASSIC.keys() <= Config.model_fields.keys()


@pytest.mark.parametrize("settings", [{}, {"actor_observations": "*", "batch_norm": True}])
def test_what_the_cpp_executor_lacks_is_left_to_the_python_update(settings):
    agent = small_agent(Dict(policy=Box(0, 1, (1,)), critic=Box(0, 1, (1,))), **settings)
    assert state_of(agent).executor.name == "compiled"


def test_a_run_that_stays_eager_says_so(short_run, capsys):
    short_run("Pendulum-v1", preset="strong", steps=60)
    assert "(torch executor)" in capsys.readouterr().err


def test_a_preset_without_its_stochastic_actor_is_not_kept_from_cpp_by_its_deviation():
    interface = state_of(small_agent()).interface
    assert native.lacks(Config(actor_deviation=0.1), interface) == []


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
@pytest.mark.parametrize("executor", ["auto", "torch"])
@pytest.mark.parametrize("preset", ["td3", "strong"])
def test_the_callers_modes_of_torch_change_nothing(mode, executor, preset):
    results = []
    for context in (mode, nullcontext):
        with context():
            results.append(learn(small_agent(preset=preset, executor=executor)))
    assert results[0] == results[1]


def test_running_statistics_reach_the_target_actor_and_the_checkpoint(tmp_path):
    learn(agent := small_agent(batch_norm=True))
    agent.save(tmp_path / "agent.safetensors")
    learner = state_of(Agent.load(tmp_path / "agent.safetensors")).learner
    assert learner.actor.mean0.any()
    assert torch.equal(learner.actor.mean0, learner.target_actor.mean0)


def test_a_gpu_for_which_torch_has_no_kernels_yields_to_the_cpu(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    assert gpu.choose_device("auto") == torch.device("cpu")
    assert "Using the CPU, since torch" in (said := capsys.readouterr().err)
    assert said.endswith("no kernel image is available\n")
    with pytest.raises(ValueError, match=r"no kernel image.*--device cpu"):
        gpu.choose_device("cuda")
