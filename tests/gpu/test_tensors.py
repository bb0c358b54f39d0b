"""Each back end with batches that are on the GPU already."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gpus
import numpy as np
import pytest
import torch
from agents import uneven_agent
from graphs import episode, nodes_of, normal, onnx_model, saved

from td3_serve import Policy, _core
from td3_serve._runtime import devices
from td3_serve._shared.errors import UsageError
from td3_train import export


@pytest.fixture(params=["native", "onnxruntime", "torchscript"])
def load(request, device, tmp_path):
    """Gives an agent's policy on the GPU, and on the CPU's native back end."""
    gpus.skip_unless_there(request.param, device)

    def load(static=False, **settings):
        reference = export(uneven_agent(**settings), tmp_path / "p.onnx", static=static)
        is_script = request.param == "torchscript"
        path = export(reference, tmp_path / "p.pt") if is_script else reference
        return Policy(path, request.param, "cuda"), Policy(reference)

    return load


def assert_close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_steps_and_batches_agree_with_the_cpu_faults_included(load, device, static):
    policy, reference = load(static, history=2, previous_action=True)
    observations, states = normal(9, 2), normal(9, policy.contract.state_size)
    assert policy.device == "cuda:0"
    assert_close(episode(policy, observations), episode(reference, observations))
    observations[2, 1], states[5, 0] = np.nan, -np.inf
    expected = reference(observations, states)
    on_device = policy(*(torch.tensor(array, device=device) for array in (observations, states)))
    assert [result.device for result in on_device] == [device] * 2
    for results in (on_device, policy(observations, states)):
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)
    assert_close(policy(torch.tensor(observations, device=device))[1], reference(observations)[1])


def test_any_layout_type_and_library_is_taken(load, device):
    policy, reference = load()
    rows = normal(6, 2).round(0)
    tensor, expected = torch.tensor(rows, device=device), reference(rows)
    negated = torch.complex(tensor, -tensor).conj().imag
    for given in (tensor.T.contiguous().T, tensor.double(), tensor.half(), tensor.int(), negated):
        assert_close(policy(given), expected)
    assert_close(policy(tensor.clone().requires_grad_()), expected)
    assert_close(policy(gpus.Foreign(tensor)).tensor, expected)
    assert policy(tensor[:0]).shape == (0, 3)


def test_what_does_not_fit_is_refused(load, device):
    policy, reference = load(history=2)
    tensor = torch.zeros(4, 2, device=device)
    for call, words in [
        (lambda: policy(tensor[0]), r"shape \(2,\) instead of \(rows, 2\)"),
        (lambda: policy(tensor, tensor[:1]), r"the state has the shape \(1, 2\)"),
        (lambda: policy(tensor, np.zeros((4, 3))), "the state is on cpu, and the policy on cuda:0"),
        (lambda: policy(tensor * 1j), "real numbers"),
        (lambda: reference(tensor), "on cuda:0, and the policy on cpu"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()


def test_onnx_runtime_takes_a_graph_in_float64(device, tmp_path):
    gpus.skip_unless_there("onnxruntime", device)
    model = onnx_model(nodes_of("y = Add x x"), {"x": ["B", 2]}, {"y": None}, dtype=np.float64)
    policy = Policy(saved(model, tmp_path / "m.onnx"), "onnxruntime", "cuda")
    assert_close(policy(torch.tensor(normal(3, 2), device=device)), 2 * normal(3, 2))


def test_the_callers_lower_precision_is_not_the_policys(load, device):
    policy, reference = load(actor_hidden=[256, 256])
    rows = normal(64, 2)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            assert_close(policy(torch.tensor(rows, device=device)), reference(rows))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_steps_that_arrive_during_a_batch_are_joined_and_fail_together(tmp_path):
    model = onnx_model(nodes_of("y = Neg x"), {"x": [1, 1]}, {"y": None})
    contract = Policy(saved(model, tmp_path / "m.onnx")).contract
    sizes, together = [], threading.Barrier(6)

    def run(observations, _, actions, __):
        sizes.append(len(observations))
        threading.Event().wait(0.01)
        if (observations < 0).any():
            raise ValueError("it is hot")
        actions[...] = 2 * observations

    core = _core.joining_policy(contract, run)

    def step(value):
        evaluator, reply = _core.Evaluator(core), np.zeros(1, np.float32)
        together.wait()
        status = evaluator.answer(np.float32([value]), reply)
        return reply[0] if status.ok else str(_core.take_backend_exception())

    with ThreadPoolExecutor(6) as pool:
        for _ in range(10):
            assert list(pool.map(step, range(6))) == [0, 2, 4, 6, 8, 10]
        assert sum(sizes) == 60 > len(sizes)
        assert list(pool.map(step, [-1] * 6)) == ["it is hot"] * 6


@pytest.mark.parametrize(
    ("place", "expected"), [((2, 3), 3), ((13, 0), 0), ((1, 0), None), ((3, 0), None)]
)
def test_dlpack_tells_where_an_array_is(place, expected):
    array = type("Array", (), {"__dlpack_device__": lambda _: place})()
    assert devices.gpu_holding(array) == expected


@gpus.needs_torch
@gpus.needs_driver
def test_a_batch_keeps_to_the_callers_stream_and_can_be_captured(policy_file):
    policy, rows = Policy(policy_file, device="cuda"), normal(500, 3)
    source, batch = torch.tensor(rows, device="cuda"), torch.zeros(500, 3, device="cuda")
    policy(batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actions = policy(batch.copy_(source))
        assert not torch.cuda.current_stream().query()
        assert_close(actions, Policy(policy_file)(rows))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actions = policy(batch)
    batch.neg_()
    graph.replay()
    assert_close(actions, Policy(policy_file)(-rows))


@gpus.needs_torch
@gpus.needs_driver
def test_cupy_gets_its_own_arrays_on_its_own_stream(policy_file):
    cupy = pytest.importorskip("cupy")
    policy, rows = Policy(policy_file, device="cuda"), normal(500, 3)
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            actions = policy(cupy.asarray(rows) * 2)
            assert_close(actions.get(), Policy(policy_file)(2 * rows))
