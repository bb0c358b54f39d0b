"""The native back end on a GPU, or on its simulator. Operators are in tests/serve."""

import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from benchmarks.latency import networks
from gpus import DRIVER, NATIVE_GPUS, Stream, counted, needs_driver, needs_simulator
from graphs import episode, imported, nodes_of, normal, onnx_model, saved
from hypothesis import example, given, settings, strategies as st
from programs import output_of, td3
from real_policies import FOLDER, import_real
from servers import HTTP, PATIENCE, TCP, fetch, inference

from td3_serve import Client, Policy, PolicyError, Runner, StepError, _core, cmake_dir
from td3_serve.server import Server

pytestmark = needs_driver

# On the simulator and on an H100, these reach each size of tile, whole and cut short.
ROWS = [1, 3, 8, 31, 33, 133, 1100]


@pytest.fixture(params=NATIVE_GPUS)
def index(request):
    return request.param


@pytest.fixture
def on_gpu(index):
    return partial(Policy, backend="native", device=f"cuda:{index}")


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 20) | st.integers(1, 300), min_size=2, max_size=4),
    st.sampled_from(["relu", "elu", "tanh"]),
    st.sampled_from(ROWS[:-1]),
)
@example([17, 256, 256, 6], "relu", 1100)
@example([48, 512, 256, 128, 12], "elu", 33)
@example([3, 2100, 1], "relu", 40)
def test_dense_networks_agree_with_float64(tmp_path, on_gpu, sizes, activation, rows):
    network = networks.untrained(sizes, activation, "tanh", tmp_path / "n.onnx")
    policy, observations = on_gpu(network.path), network.observations[:rows]
    expected = network.reference(observations)
    np.testing.assert_allclose(policy(observations), expected, atol=1e-5)
    np.testing.assert_allclose(episode(policy, observations[:2]), expected[:2], atol=1e-5)


@pytest.mark.parametrize("sizes", [[4, 2100, 2100, 3], [3, 60_000, 2]], ids=["deep", "wide"])
def test_what_is_too_large_to_fuse_runs_as_a_graph(tmp_path, sizes):
    network = networks.untrained(sizes, "relu", "tanh", tmp_path / "n.onnx")
    policy, observations = Policy(network.path, device="cuda"), network.observations[:9]
    expected = network.reference(observations)
    np.testing.assert_allclose(policy(observations), expected, atol=2e-5)
    np.testing.assert_allclose(episode(policy, observations[:1]), expected[:1], atol=2e-5)


@pytest.mark.filterwarnings("ignore:.*mjlab")
@pytest.mark.parametrize("name", sorted(file.name for file in FOLDER.glob("*.onnx")))
def test_real_policies_pass_their_check_vectors(tmp_path, name):
    path = import_real(FOLDER / name, tmp_path / "p.onnx")
    policy = Policy(path, "native", "cuda")
    assert policy.check_error <= policy.contract.tolerance.max()
    assert len(policy._loaded.core.layers) == len(
        _core.PolicyFile(path.read_bytes()).plan()["steps"]
    )


def test_a_batch_larger_than_the_buffers_goes_through_in_parts(tmp_path, on_gpu):
    nodes = nodes_of("y = Mul x gain", "sum_out = Add y sum_in")
    model = onnx_model(
        nodes, {"x": [1, 3], "sum_in": [1, 3]}, {"sum_out": None}, {"gain": np.float32(2)}
    )
    policy = on_gpu(imported(saved(model, tmp_path / "m.onnx")).path)
    observations, states = normal(17_000, 3), normal(17_000, 3, seed=1)
    for result in policy(observations, states):
        np.testing.assert_allclose(result, 2 * observations + states, atol=1e-6)


def with_faults(contract, rows):
    observations, states = (
        normal(rows, contract.observation_size),
        normal(rows, contract.state_size),
    )
    observations[::5, -1], states[1::7, 0] = np.nan, np.inf
    return observations, states


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_batch_on_the_device_is_checked_as_on_the_cpu(memory_file, index, on_gpu, rows, in_place):
    policy = on_gpu(memory_file)
    observations, states = with_faults(policy.contract, rows)
    expected = Policy(memory_file)(observations, states)
    with Stream(index) as stream:
        arrays = [stream.send(a) for a in (observations, states, *map(np.zeros_like, expected))]
        arrays[3] = arrays[1] if in_place else arrays[3]
        _core.run_on_gpu(policy._loaded.core, rows, *arrays, stream.handle)
        for address, wanted in zip(arrays[2:], expected, strict=True):
            np.testing.assert_allclose(stream.fetch(address), wanted, atol=1e-5)
    for result, wanted in zip(policy(observations, states), expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_overflow_is_a_fault_and_an_action_is_clipped(tmp_path, index, on_gpu):
    nodes = nodes_of("e = Exp x", "d = Sub e e", "h = Relu d", "y = Add h x")
    model = saved(onnx_model(nodes, {"x": [1, 1]}, {"y": None}), tmp_path / "m.onnx")
    file = _core.PolicyFile(imported(model, bounds="-1:1").path.read_bytes())
    core = _core.load_on_gpu(file, index, None)
    with Stream(index) as stream:
        observations, actions = stream.send([0.5, -7, 200]), stream.send([0, 0, 0])
        _core.run_on_gpu(core, 3, observations, 0, actions, 0, stream.handle)
        np.testing.assert_array_equal(stream.fetch(actions), [0.5, -1, np.nan])


def test_two_streams_share_one_policy(memory_file, index, on_gpu):
    policy, batches = on_gpu(memory_file), [normal(40, 2, seed=seed) for seed in range(2)]
    with Stream(index) as first, Stream(index) as second:
        waiting = []
        for stream, batch in zip((first, second), batches, strict=True):
            expected = Policy(memory_file)(batch)
            observations, *outputs = (
                stream.send(a * k) for a, k in zip((batch, *expected), (1, 0, 0), strict=True)
            )
            _core.run_on_gpu(policy._loaded.core, 40, observations, 0, *outputs, stream.handle)
            waiting.append((stream, outputs[0], expected[0]))
        for stream, actions, expected in reversed(waiting):
            np.testing.assert_allclose(stream.fetch(actions), expected, atol=1e-5)


def test_memory_that_is_not_the_gpus_is_refused(policy_file):
    host = np.zeros(3, np.float32)
    core = Policy(policy_file, device="cuda")._loaded.core
    with Stream() as stream, pytest.raises(_core.Error, match="observations are not in the memory"):
        _core.run_on_gpu(core, 1, host.ctypes.data, 0, stream.send([0]), 0, stream.handle)


def test_float16_weights_are_those_of_the_cpu_and_need_a_tolerance(tmp_path, on_gpu):
    network = networks.untrained([9, 70, 33, 5], "elu", "tanh", tmp_path / "n.onnx")
    path, rows = network.sealed(tmp_path / "p.onnx").path, network.observations[:50]
    actions = on_gpu(path, float16_tolerance=0.01)(rows)
    np.testing.assert_allclose(actions, Policy(path, float16_tolerance=0.01)(rows), atol=1e-5)
    assert abs(actions - network.reference(rows)).max() > 1e-4
    with pytest.raises(PolicyError, match="the tolerance of 1e-06"):
        on_gpu(path, float16_tolerance=1e-6)


def test_a_gpu_that_is_not_there_is_named(policy_file):
    with pytest.raises(PolicyError, match="on cuda:63: there is no GPU 63"):
        Policy(policy_file, device="cuda:63")


def test_concurrent_clients_get_what_each_would_alone(memory_file, on_gpu):
    policy, episodes = on_gpu(memory_file), [normal(10, 2, seed=seed) for seed in range(8)]
    with Server({"p": policy}, TCP, HTTP) as server, ThreadPoolExecutor(8) as pool:

        def run(seed):
            with Client(server.urls[seed % 4 == 0], PATIENCE) as client:
                return [client.step(row) for row in episodes[seed]]

        for actions, rows in zip(pool.map(run, range(8)), episodes, strict=True):
            np.testing.assert_array_equal(actions, episode(policy, rows))


def test_the_commands_take_a_device(policy_file):
    reports = [
        json.loads(
            td3(
                "eval", policy_file, "--episodes", 1, "--max-steps", 20, "--device", name, "--json"
            ).stdout
        )
        for name in ("cpu", "cuda")
    ]
    assert [report["device"] for report in reports] == ["cpu", "cuda:0"]
    assert reports[1]["returns"] == pytest.approx(reports[0]["returns"], rel=1e-4)
    shown = td3("bench", policy_file, "--device", "cuda", "--steps", 10).stdout
    assert "td3 (native, cuda:0)" in shown
    assert "The GPU beats the CPU from" in shown or "The CPU is still ahead" in shown


def test_a_cpp_project_needs_no_cuda_of_its_own(tmp_path, policy_file):
    examples = Path(__file__).parents[2] / "cpp" / "examples"
    output_of("cmake", "-S", examples, "-B", tmp_path, "-G", "Ninja", f"-Dtd3_DIR={cmake_dir()}")
    output_of("cmake", "--build", tmp_path, "--target", "gpu_step")
    action = float(output_of(tmp_path / "gpu_step", policy_file))
    assert action == pytest.approx(Runner(policy_file).step([0, 0, 0])[0], abs=1e-5)


@needs_simulator
def test_a_step_is_one_kernel_and_a_batch_on_the_device_waits_for_nothing(memory_file):
    fused, graph = (Policy(memory_file, device=f"cuda:{index}") for index in (0, 1))
    for policy, expected in [(fused, {"kernels": 1}), (graph, {"kernels": 2, "graphs": 1})]:
        used = counted(partial(Runner(policy).step, [1, 2]))
        used.pop("waits", None)  # the simulator lets some polls time out
        assert used == expected
    assert counted(lambda: fused(normal(99, 2))) == {"kernels": 1, "copies": 2, "waits": 1}
    with Stream() as stream:
        sizes = 2, 3, fused.contract.state_size
        observations, *outputs = (stream.send(normal(99, size)) for size in sizes)
        arguments = fused._loaded.core, 99, observations, 0, *outputs, stream.handle
        assert counted(lambda: _core.run_on_gpu(*arguments)) == {"kernels": 1}


@needs_simulator
def test_the_server_joins_requests_that_arrive_together(tmp_path):
    network = networks.untrained([4, 900, 900, 2], "relu", "tanh", tmp_path / "n.onnx")
    together = threading.Barrier(8)
    with Server(Policy(network.path, device="cuda"), TCP) as server, ThreadPoolExecutor(8) as pool:

        def run(row):
            with Client(server.urls[0], PATIENCE) as client:
                for _ in range(10):
                    together.wait()
                    client.step(row)

        assert counted(lambda: list(pool.map(run, network.observations[:8])))["kernels"] < 80


@needs_simulator
def test_a_gpu_that_fails_is_a_fault_with_its_cause(policy_file, caplog):
    policy = Policy(policy_file, device="cuda")
    holding = Runner(policy, fallback="hold")
    good = holding.step([1, 0, 0])
    with Server({"p": policy}, TCP, HTTP) as server, Client(server.urls[0], PATIENCE) as client:
        DRIVER.simulator_fail(719)
        try:
            assert holding.step([0, 1, 0]) == good
            assert holding.status.fault == _core.Fault.backend_failed
            with pytest.raises(StepError, match=r"could not start a kernel.*CUDA error 719"):
                Runner(policy).step([0, 1, 0])
            with pytest.raises(PolicyError, match="CUDA error 719"):
                policy([[0, 1, 0]])
            with pytest.raises(StepError, match="back end"):
                client.step([0, 1, 0])
            assert fetch(f"{server.urls[1]}/v2/models/p/infer", inference([[0, 1, 0]]))[0] == 500
        finally:
            DRIVER.simulator_fail(0)
    assert caplog.text.count("CUDA error 719") == 2


@needs_simulator
@pytest.mark.parametrize("kernel", ["td3_fused_1", "td3_fused_8", "td3_fused_32"])
def test_the_check_vectors_try_every_kernel(policy_file, kernel):
    DRIVER.simulator_break(kernel.encode())
    try:
        with pytest.raises(PolicyError, match="check vector"):
            Policy(policy_file, device="cuda")
    finally:
        DRIVER.simulator_break(b"")


@needs_simulator
def test_memory_goes_back_at_the_next_load_unless_a_graph_holds_it(policy_file):
    def capture(policy):
        with Stream(int(policy.device[-1])) as stream:
            arrays = stream.send([1, 0, 0]), 0, stream.send([0]), 0
            DRIVER.simulator_capture(True)
            try:
                _core.run_on_gpu(policy._loaded.core, 1, *arrays, stream.handle)
            finally:
                DRIVER.simulator_capture(False)

    def load():
        policies.append(Policy(policy_file, device="cuda"))

    gc.collect()
    policies = []
    load()
    assert counted(policies.clear) == {}
    assert counted(load)["frees"]
    capture(policies.pop())
    assert "frees" not in counted(load)
    with pytest.raises(_core.Error, match="cannot be captured"):
        capture(Policy(policy_file, device="cuda:1"))


def test_a_process_ends_well_while_a_daemon_thread_steps(policy_file):
    script = """
import sys, threading, time, td3_serve
runner = td3_serve.Runner(td3_serve.Policy(sys.argv[1], device="cuda"))
def run():
    while True:
        runner.step([1, 0, 0])
threading.Thread(target=run, daemon=True).start()
time.sleep(0.1)
print("done")
"""
    assert output_of(sys.executable, "-c", script, policy_file) == "done\n"
