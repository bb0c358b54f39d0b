"""Each executor says what it supports, and works wherever it is called."""

from contextlib import nullcontext

import pytest
import torch
from agents import small_agent
from gymnasium.spaces import Box, Dict

from td3_train import Agent, Config
from td3_train._agent.agent import state_of
from td3_train._arrays import gpu
from td3_train._learn import networks
from td3_train._learn.cuda_graph import CudaGraphExecutor
from td3_train._learn.native import NativeExecutor


def learn(agent):
    for step in range(4):
        agent.observe([step], agent.act([step]), 1.0, [step + 1], False, False)
        losses = agent.update()
    return losses


@pytest.mark.parametrize("executor", [NativeExecutor, CudaGraphExecutor])
def test_a_setting_that_an_executor_has_never_heard_of_is_not_ignored(executor):
    class Newer(Config):
        dropout: float = 0
        loss: str = "squared"

    interface = state_of(small_agent()).interface
    assert executor.lacks(Newer(), interface) == []
    assert executor.lacks(Newer(dropout=0.1, loss="cosh"), interface) == [
        "loss = 'cosh'",
        "dropout = 0.1",
    ]


@pytest.mark.parametrize("executor", [NativeExecutor, CudaGraphExecutor])
def test_an_executor_names_only_settings_that_exist(executor):
    assert executor.supports.keys() <= Config.model_fields.keys()


def test_what_the_cpp_executor_lacks_goes_to_torch_saying_so(capsys):
    agent = small_agent(Dict(policy=Box(0, 1, (1,)), critic=Box(0, 1, (1,))))
    assert "runs in torch: the C++ executor lacks critics that see other" in capsys.readouterr().err
    assert state_of(agent).executor.name == "torch"


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
@pytest.mark.parametrize("executor", ["auto", "torch"])
def test_the_callers_modes_of_torch_change_nothing(mode, executor):
    results = []
    for context in (mode, nullcontext):
        with context():
            results.append(learn(small_agent(executor=executor)))
    assert results[0] == results[1]


def test_running_statistics_reach_the_targets_and_the_checkpoint(monkeypatch, tmp_path):
    make = networks.Critics.__init__

    def with_statistics(critics, *arguments):
        make(critics, *arguments)
        critics.register_buffer("mean", torch.zeros(2, 3))

    monkeypatch.setattr(networks.Critics, "__init__", with_statistics)
    agent = small_agent(executor="torch")
    state_of(agent).learner.critics.mean += 7
    learn(agent)
    agent.save(tmp_path / "agent.safetensors")
    learner = state_of(Agent.load(tmp_path / "agent.safetensors")).learner
    assert (
        learner.critics.mean.unique().tolist()
        == learner.target_critics.mean.unique().tolist()
        == [7]
    )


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
