"""The compiled update against the eager one, from which it is traced."""

import warnings
import zipfile
from contextlib import nullcontext
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from agents import small_agent
from gymnasium.spaces import Box
from torch.fx.experimental.proxy_tensor import make_fx

from td3_train import Agent, TrainingError
from td3_train._agent.agent import state_of
from td3_train._learn import compiled, compiler, products

# One hidden layer each: compiling takes longer with every tensor.
SHAPE = {"actor_hidden": [32], "critic_hidden": [32], "batch_size": 64}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def fed(preset="strong", **settings):
    agent = small_agent(Box(-9, 9, (5,)), Box(-1, 1, (2,)), preset, **SHAPE | settings)
    obs, next_obs = np.random.default_rng(0).normal(size=(2, 500, 5))
    action = np.tanh(next_obs[:, :2])
    columns = {"obs": obs, "action": action, "next_obs": next_obs, "terminated": obs[:, 4] > 1}
    agent.add_data(columns | {"reward": obs[:, 0] * action[:, 0]})
    return agent


def tensors(agent):
    return {name: tensor.clone() for name, tensor in state_of(agent).learner.tensors().items()}


def test_it_equals_the_eager_update_is_cached_and_resumes_exactly(tmp_path, capsys, monkeypatch):
    ours, eager = fed(executor="compiled"), fed(executor="torch")
    start = tensors(eager)
    for _ in range(20):
        actual, expected = (np.float64(astuple(agent.update())) for agent in (ours, eager))
        np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.01)  # bfloat16's rounding
    for name, wanted in tensors(eager).items():
        if not name.startswith("adam"):
            assert (tensors(ours)[name] - wanted).norm() <= 0.1 * (wanted - start[name]).norm(), (
                name
            )
    assert capsys.readouterr().err.count("Compiling") == 1
    assert len(list((tmp_path / "torch" / "td3").glob("*.pt2"))) == 2

    monkeypatch.setattr(compiler, "_compile", None)
    ours.save(tmp_path / "agent.safetensors")
    resumed = Agent.load(tmp_path / "agent.safetensors")
    assert [resumed.update() for _ in range(5)] == [ours.update() for _ in range(5)]
    torch.testing.assert_close(tensors(resumed), tensors(ours), rtol=0, atol=0)

    state_of(ours).learner.tensors()["target_critics.bias1"].fill_(np.nan)
    with pytest.raises(TrainingError, match="diverged"):
        ours.update()
    for name in ("actor.weight0", "critics.weight0"):
        torch.testing.assert_close(tensors(ours)[name], tensors(resumed)[name])


@pytest.mark.parametrize(("steps", "tries"), [(7000, 0), (9000, 1)])
def test_only_a_long_run_is_compiled_after_its_first_updates(monkeypatch, steps, tries):
    def fail(*_):
        tried.append(agent.updates)
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compiled, "compile_function", fail)
    monkeypatch.setattr(compiled, "_EAGER_AT_FIRST", 3)
    agent, eager, tried = fed(steps=steps), fed(steps=steps, executor="torch"), []
    with pytest.warns(UserWarning, match="eager torch") if tries else nullcontext():
        assert [agent.update() for _ in range(6)] == [eager.update() for _ in range(6)]
    assert tried == [3] * tries


def test_a_failure_without_a_message_leaves_the_update_eager_too(monkeypatch):
    def fail(*_):
        raise AssertionError

    monkeypatch.setattr(compiled, "compile_function", fail)
    with pytest.warns(UserWarning, match=r"eager torch.*\(AssertionError\)"):
        assert fed(executor="compiled").update() == fed(executor="torch").update()


CODE = b"machine code" * 99


@pytest.fixture
def load(monkeypatch):
    """With a stand-in for torch's compiler. Gives the code loaded, and the files it compiled."""

    def write(_graph, _inputs, file):
        with zipfile.ZipFile(file, "w") as package:
            package.writestr("model.so", CODE)
        written.append(file)

    def read(file):
        with zipfile.ZipFile(file) as package:
            return SimpleNamespace(loader=SimpleNamespace(run=package.read("model.so")))

    def load():
        written.clear()
        return compiler.compile_function(torch.neg, [torch.ones(1)], None, list), list(written)

    written = []
    monkeypatch.setattr(compiler, "_compile", write)
    monkeypatch.setattr("torch._inductor.aoti_load_package", read)
    return load


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:99] + bytes(9) + b[108:], lambda _: b""]
)
def test_a_damaged_cache_is_compiled_again(load, damage):
    _, (file,) = load()
    file.write_bytes(damage(file.read_bytes()))
    assert [load(), load()] == [(CODE, [file]), (CODE, [])]


def test_without_a_cache_folder_it_compiles_into_a_temporary_one(load, tmp_path):
    (tmp_path / "torch").touch()
    code, (file,) = load()
    assert (code, file.parent.exists()) == (CODE, False)


@pytest.mark.parametrize(
    ("product", "tolerance"), [(products._in_bfloat16, 0.1), (products._by_onednn, 1e-5)]
)
@pytest.mark.parametrize("outputs", [1, 7])
def test_each_product_stands_in_for_torchs_in_both_directions(product, tolerance, outputs):
    def function(x, weight, bias):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = torch.baddbmm(bias, x, weight) + torch.addmm(bias[0], x[0], weight[1])
        return y, *torch.autograd.grad(y.sin().mean(), (x, weight))

    random = torch.Generator().manual_seed(0)
    shapes = (2, 9, 5), (2, 5, outputs), (2, 1, outputs)
    inputs = [torch.randn(shape, generator=random) for shape in shapes]
    graph = make_fx(function, products.replacements(product), tracing_mode="fake")(*inputs)
    assert "addmm" not in graph.code
    torch.testing.assert_close(graph(*inputs), function(*inputs), atol=tolerance, rtol=0)


def test_onednns_product_compiles_with_weights_that_change():
    random = torch.Generator().manual_seed(0)
    first, later = torch.randn(2, 2, 8, 8, generator=random)
    run = compiler.compile_function(torch.mm, list(first), products._by_onednn, lambda: None)
    torch.testing.assert_close(run(list(later))[0], later[0] @ later[1])


@pytest.mark.parametrize(
    ("preset", "executor", "bc_weight"),
    [
        ("td3", "compiled", 0),
        ("huber", "compiled", 0),
        ("oparl", "compiled", 0),
        ("td3", "auto", 1),
    ],
)
def test_the_trace_of_any_preset_does_as_the_eager_update(monkeypatch, preset, executor, bc_weight):
    """With `bc_weight`, the C++ executor has the actor's turn traced."""
    graphs = []

    def traced(function, inputs, product, _):
        graph = make_fx(function, products.replacements(product), tracing_mode="fake")(*inputs)
        graphs.append(graph)
        return lambda given: graph(*given)

    monkeypatch.setattr(compiled, "compile_function", traced)
    monkeypatch.setattr(compiled, "_EAGER_AT_FIRST", 0)
    ours, eager = (fed(preset, executor=name, bc_weight=bc_weight) for name in (executor, "torch"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be compiled")
        for _ in range(4):
            actual, expected = (np.float64(astuple(agent.update())) for agent in (ours, eager))
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    assert len(graphs) == (2 if executor == "compiled" else 1)
