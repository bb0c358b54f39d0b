"""Policy files in the runtimes that robots ship, with none of our code."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from agents import small_agent, uneven_agent
from graphs import imported, nodes_of, normal, onnx_model, plain_actions, saved
from programs import output_of
from real_policies import import_real

from td3_serve import Policy
from td3_train import export
from td3_train._exporters.contract import read_entries, write_entries

pytestmark = pytest.mark.filterwarnings("ignore:.*mjlab", "ignore:.*ONNX Runtime")

ONNX_RUNTIME = """
import onnxruntime
def opened(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run
"""
OPENCV = """
import cv2
def opened(path):
    net = cv2.dnn.readNetFromONNX(path)
    def run(outputs, inputs):
        for name, value in inputs.items():
            net.setInput(value, name)
        return net.forward(outputs)
    return run
"""
EPISODES = """
import json, sys, numpy
for path, rows, state_size in json.load(sys.stdin):
    run, actions = opened(path), []
    state = {"state_in": numpy.zeros((1, state_size), "f")} if state_size else {}
    for row in numpy.float32(rows):
        action, *after = run(["actions", *["state_out"] * len(state)],
                             {"obs": row[None], **state})
        state = dict(zip(state, map(numpy.copy, after)))
        actions.append(action.ravel().tolist())
    print(json.dumps(actions))
"""


def assert_runs_in(package, files):
    """Its check vectors, and the same far out of range, where the bounds apply."""
    if "TD3_OLD_RUNTIMES" not in os.environ:
        pytest.skip("needs the old runtimes that scripts/test installs with micromamba")
    folder = Path(os.environ["TD3_OLD_RUNTIMES"])
    contracts = [Policy(file).contract for file in files]
    jobs = [
        (
            str(file),
            [*(rows := c.check_observations).tolist(), (rows[0] * 1e3).tolist()],
            c.state_size,
        )
        for file, c in zip(files, contracts, strict=True)
    ]
    script = (OPENCV if "opencv" in package else ONNX_RUNTIME) + EPISODES
    path = os.pathsep.join(map(str, [folder / package, *folder.glob("numpy==*")]))
    command = [folder / "bin" / "python", "-S", "-c", script]
    lines = output_of(*command, input=json.dumps(jobs), env={"PYTHONPATH": path}).splitlines()
    for file, contract, line in zip(files, contracts, lines, strict=True):
        *actions, far = np.array(json.loads(line))
        assert (np.abs(actions - contract.check_actions) <= contract.tolerance).all(), file
        assert ((contract.action_low <= far) & (far <= contract.action_high)).all(), file


def agents():
    everything = {"history": 3, "previous_action": True, "normalize_observations": True}
    yield small_agent()
    yield uneven_agent(actor_activation="elu")
    agent = uneven_agent(actor_activation="silu", **everything)
    for row in normal(9, 2):
        agent.observe(row, agent.act(row), 0.0, row, False, False)
    yield agent


CONSTANTS = {
    "w": normal(6, 6),
    "wide": normal(6, 7),
    "gain": normal(6),
    "gains": normal(2, 3),
    "cube": np.array([-1, 2, 3]),
    "last": np.array([-1]),
    "pads": np.array([0, 1, 0, 1]),
    "two_pads": np.array([1, 1]),
    "places": np.array([[1, 1]]),
    "two": normal(1, 2),
}
# The source's nodes and opset, and the opset that they need.
GRAPHS = {
    "elu": (["h = Gemm x w gain", "y = Elu h"], 20, 13),
    "factors": ([("y = Gemm x w gain", {"alpha": 0.3, "beta": -2.0})], 20, 13),
    "layer-norm": (["y = LayerNormalization x gain gain"], 17, 13),
    "two-axes": (["c = Reshape x cube", ("y = LayerNormalization c gains", {"axis": 1})], 20, 13),
    "rms-norm": (["y = RMSNormalization x gain"], 23, 13),
    "gelu": (["h = Gemm x w", "y = Gelu h"], 20, 13),
    "gelu-tanh": (["h = Gemm x w", ("y = Gelu h", {"approximate": "tanh"})], 20, 13),
    "mish": (["h = Gemm x w", "y = Mish h"], 18, 13),
    "swish": (["h = Gemm x w", "y = Swish h"], 24, 13),
    "axes": (["n = ReduceL2 x last", "y = Div x n"], 18, 13),
    "uneven-split": (["p = Gemm x wide", ("a y = Split p", {"num_outputs": 2, "axis": 1})], 18, 13),
    "allowzero": ([("c = Reshape x cube", {"allowzero": 1}), "y = Softmax c"], 21, 13),
    "cast": ([("i = Cast x", {"to": 7}), ("y = Cast i", {"to": 1, "saturate": 1})], 21, 13),
    "hard-swish": (["h = HardSwish x", "y = LayerNormalization h gain"], 22, 14),
    "scatter": ([("y = ScatterElements x places two", {"axis": 1, "reduction": "add"})], 21, 16),
}
# Those that ONNX Runtime 1.11 lacks.
TOO_NEW = {
    "pad-axes": (["h = RMSNormalization x gain", "y = Pad h two_pads - last"], 23, 18),
    "wrap": ([("y = Pad x pads", {"mode": "wrap"})], 21, 19),
    "second-output": (["h mean = LayerNormalization x gain", "y = Add h mean"], 21, 17),
    "integer-relu": ([("i = Cast x", {"to": 6}), "r = Relu i", ("y = Cast r", {"to": 1})], 20, 14),
}


def source_of(name, folder):
    lines, opset, _ = (GRAPHS | TOO_NEW)[name]
    model = onnx_model(nodes_of(*lines), {"x": [1, 6]}, {"y": None}, CONSTANTS, opset)
    return saved(model, folder / f"{name}-source.onnx")


@pytest.mark.parametrize("name", GRAPHS | TOO_NEW)
def test_an_import_has_the_lowest_opset_that_it_needs(tmp_path, name):
    source, rows = source_of(name, tmp_path), normal(8, 6) * 3
    file, needed = imported(source).path, (GRAPHS | TOO_NEW)[name][2]
    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == needed
    assert model.ir_version == (7 if needed < 15 else 8 if needed < 19 else 9)
    np.testing.assert_allclose(plain_actions(file, rows), plain_actions(source, rows), atol=1e-5)


@pytest.mark.parametrize("name", ["layer-norm", "gelu", "gelu-tanh", "mish", "swish"])
def test_what_is_spelt_out_is_still_one_native_step(tmp_path, name):
    source = source_of(name, tmp_path)
    assert imported(source)._loaded.core.layers == Policy(source)._loaded.core.layers


def test_the_nodes_of_a_branch_are_lowered_too(tmp_path):
    def branch(op):
        result = onnx.helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, [1, 6])
        return onnx.helper.make_graph(nodes_of(f"{op} = {op} x"), op, [], [result])

    branches = {"then_branch": branch("Gelu"), "else_branch": branch("Mish")}
    nodes = nodes_of("s = ReduceSum x", "up = Greater s zero", ("y = If up", branches))
    model = onnx_model(nodes, {"x": [1, 6]}, {"y": None}, {"zero": np.float32(0)}, 21)
    source, rows = saved(model, tmp_path / "m.onnx"), normal(8, 6)
    file = imported(source).path
    assert onnx.load(file).opset_import[0].version == 13
    np.testing.assert_allclose(plain_actions(file, rows), plain_actions(source, rows), atol=1e-5)


def test_exporting_an_older_file_again_lowers_it(policy_file, tmp_path):
    model = onnx.load(policy_file)
    model.opset_import[0].version, model.ir_version = 20, 9
    write_entries(model, read_entries(model))
    again = export(saved(model, tmp_path / "older.onnx"), tmp_path / "p.onnx")
    assert again.read_bytes() == policy_file.read_bytes()


def test_exports_and_imports_run_in_old_onnx_runtimes(tmp_path):
    files = [export(agent, tmp_path / f"{i}.onnx") for i, agent in enumerate(agents())]
    files += [imported(source_of(n, tmp_path), tmp_path / f"{n}.onnx").path for n in GRAPHS]
    assert_runs_in("onnxruntime==1.11.1", files)
    assert_runs_in("onnxruntime==1.15.1", files)


def test_real_policies_run_in_old_onnx_runtimes(policies, tmp_path):
    files = [import_real(file, tmp_path / file.name) for file in policies.glob("*.onnx")]
    assert_runs_in("onnxruntime==1.11.1", files)
    assert_runs_in("onnxruntime==1.15.1", files)


def test_static_exports_run_in_opencv_4_6(tmp_path):
    sources = list(agents())
    for name in ("elu", "factors", "layer-norm", "mish"):
        out = tmp_path / f"{name}.onnx"
        sources.append(imported(source_of(name, tmp_path), out, bounds="-1:1").path)
    files = [export(each, tmp_path / f"{i}.onnx", static=True) for i, each in enumerate(sources)]
    assert_runs_in("opencv-python-headless==4.6.0.66", files)
