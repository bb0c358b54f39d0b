import io
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import xxhash
from graphs import onnx_model, plain_actions, saved
from onnx import numpy_helper
from onnx.helper import make_node

from td3_serve import FallbackWarning, Policy, PolicyError, Runner, _core
from td3_serve._runtime.backends import torchscript_archive as archive
from td3_train import export
from td3_train._exporters.contract import read_entries, write_entries

ONNX_BACKENDS = ["native", "onnxruntime"]


@pytest.fixture(scope="module")
def script_file(policy_file):
    return export(policy_file, policy_file.with_name("for-policy-tests.pt"))


def test_importing_td3_serve_loads_only_numpy(policy_file):
    script = (
        "import os, sys, td3_serve\n"
        f"td3_serve.Runner({str(policy_file)!r}).step([0, 0, 0])\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], *{name.split('.')[0] for name in sys.modules})"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    telemetry, *modules = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).split()
    assert telemetry == "1"
    assert not {"torch", "gymnasium", "onnx", "onnxruntime", "rich", "typer", "td3_train"} & set(
        modules
    )


def test_the_contract_is_read_only(policy_file):
    contract = Policy(policy_file).contract
    assert contract.observation_names == ["cos", "sin", "speed"]
    assert (contract.action_names, contract.period) == (["torque"], 0.05)
    assert (contract.action_low.tolist(), contract.action_high.tolist()) == ([-2], [2])
    with pytest.raises(ValueError, match="read-only"):
        contract.action_high[0] = 9


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_one_changed_byte_in_the_weights_is_refused(policy_file, tmp_path, backend):
    data = bytearray(policy_file.read_bytes())
    data[data.index(onnx.load(policy_file).graph.initializer[0].raw_data)] ^= 1  # the lowest bit
    (tmp_path / "p.onnx").write_bytes(data)
    with pytest.raises(PolicyError, match="checksum"):
        Policy(tmp_path / "p.onnx", backend)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_a_changed_bound_is_refused(policy_file, tmp_path, backend):
    model = onnx.load(policy_file)
    next(e for e in model.metadata_props if e.key == "td3.action_high").value = "[3.0]"
    with pytest.raises(PolicyError, match="checksum"):
        Policy(saved(model, tmp_path / "p.onnx"), backend)


@pytest.mark.parametrize("entry", ["data/0", "extra/td3.action_high"])
def test_a_changed_torchscript_file_is_refused(script_file, tmp_path, entry):
    entries = archive.unpack(script_file.read_bytes())
    entries[entry] = entries[entry][:1] + bytes([entries[entry][1] ^ 1]) + entries[entry][2:]
    (tmp_path / "p.pt").write_bytes(archive.pack(entries))
    with pytest.raises(PolicyError, match="checksum"):
        Policy(tmp_path / "p.pt")


def test_saving_again_with_onnx_keeps_the_checksum(policy_file, tmp_path):
    model = onnx.shape_inference.infer_shapes(onnx.load(policy_file))
    model.doc_string = "looked at"
    model.graph.node[0].name = "first"
    model.metadata_props.add(key="owner", value="lab")
    model.metadata_props.reverse()
    model.graph.initializer.reverse()
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor).ravel()
        tensor.ClearField("raw_data")
        tensor.float_data.extend(values)
    again = Policy(saved(model, tmp_path / "p.onnx"))
    assert again.contract.checksum == Policy(policy_file).contract.checksum


def test_the_checksum_is_xxh64():
    for size in [*range(70), 100_003]:
        graph = np.random.default_rng(size).bytes(size)
        expected = xxhash.xxh64_hexdigest(b"", seed=xxhash.xxh64_intdigest(graph))
        assert _core.checksum(graph, {}) == f"xxh64:{expected}"


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_check_vectors_catch_a_graph_that_was_sealed_wrong(policy_file, tmp_path, backend):
    model = onnx.load(policy_file)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Tanh"
    write_entries(model, read_entries(model))
    with pytest.raises(PolicyError, match="check vector 0 fails"):
        Policy(saved(model, tmp_path / "p.onnx"), backend)


def test_auto_falls_back_and_names_the_operator(tmp_path):
    nodes = [make_node("Hardmax", ["x"], ["y"])]
    path = saved(onnx_model(nodes, {"x": ["n", 3]}, {"y": ["n", 3]}), tmp_path / "p.onnx")
    with pytest.warns(FallbackWarning, match="Hardmax"):
        policy = Policy(path)
    assert policy.backend == "onnxruntime"
    assert Runner(policy).step([1, 5, 2]).tolist() == [0, 1, 0]
    with pytest.raises(PolicyError, match="Hardmax"):
        Policy(path, "native")


def test_a_bare_file_in_float64_runs_on_onnx_runtime(tmp_path):
    model = onnx_model(
        [make_node("Add", ["x", "x"], ["y"])], {"x": [1, 2]}, {"y": [1, 2]}, dtype=np.float64
    )
    with pytest.warns(FallbackWarning, match="float64"):
        runner = Runner(saved(model, tmp_path / "p.onnx"))
    assert runner.step([1, 2]).tolist() == [2, 4]
    assert runner.contract.action_names is None
    assert runner.contract.action_high.tolist() == [np.inf, np.inf]


def test_a_bare_file_with_two_inputs_is_shown_the_import_command(tmp_path):
    model = onnx_model([make_node("Add", ["a", "b"], ["y"])], {"a": [1], "b": [1]}, {"y": [1]})
    with pytest.raises(PolicyError, match=r"'a', 'b'.*td3 import \S+two.onnx -o"):
        Policy(saved(model, tmp_path / "two.onnx"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:63"}, "on cuda:63: .*GPU"),
        ({"backend": "tensorrt"}, "no back end 'tensorrt'"),
        ({"backend": "torchscript"}, "this is an ONNX file"),
        ({"instruction_set": "mmx"}, "'mmx' cannot run here"),
    ],
)
def test_what_is_not_there_is_a_policy_error(policy_file, options, words):
    with pytest.raises(PolicyError, match=words):
        Policy(policy_file, **options)


@pytest.mark.parametrize("backend", [*ONNX_BACKENDS, "torchscript"])
@pytest.mark.parametrize("static", [False, True])
def test_a_batch_with_memory_equals_a_runner_per_row(memory_file, tmp_path, backend, static):
    name = "p.pt" if backend == "torchscript" else "p.onnx"
    policy = Policy(export(memory_file, tmp_path / name, static=static), backend)
    observations = np.random.default_rng(0).normal(size=(4, 5, 2))
    state, history = None, []
    for batch in observations:
        actions, state = policy(batch, state)
        history.append(actions)
    for row in range(5):
        expected = plain_actions(memory_file, observations[:, row])
        assert (np.abs(np.array(history)[:, row] - expected) <= policy.contract.tolerance).all()

    observations[0, 2, 1] = np.inf
    actions, after = policy(observations[0], state)
    assert np.isnan(actions).any(axis=1).tolist() == [False, False, True, False, False]
    np.testing.assert_array_equal(after[2], state[2])
    assert policy(np.empty((0, 2)))[0].shape == (0, 3)


def test_a_graph_that_mixes_its_rows_is_run_row_by_row(tmp_path):
    nodes = [make_node("ReduceMax", ["x"], ["m"], axes=[0]), make_node("Add", ["x", "m"], ["y"])]
    path = saved(onnx_model(nodes, {"x": ["n", 1]}, {"y": ["n", 1]}), tmp_path / "p.onnx")
    assert Policy(path, "onnxruntime")([[1], [5]]).tolist() == [[2], [10]]


def test_a_batch_of_the_wrong_shape_is_a_value_error(policy_file):
    for batch in (np.zeros(3), np.zeros((2, 4))):
        with pytest.raises(ValueError, match=r"\(rows, 3\)"):
            Policy(policy_file)(batch)


def test_threads_share_one_policy(policy_file):
    policy = Policy(policy_file)
    batches = np.random.default_rng(0).normal(size=(16, 2000, 3))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(policy, batches)), [policy(b) for b in batches])


@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        ("code/__torch__.py", b"torch.tanh(", b"torch.from_file("),
        ("code/__torch__.py", b"def forward", b"def __setstate__"),
        ("data.pkl", b"collections\nOrderedDict", b"builtins\nprint"),
    ],
)
def test_torchscript_that_could_do_more_than_arithmetic_is_refused(
    script_file, tmp_path, entry, old, new
):
    entries = archive.unpack(script_file.read_bytes())
    assert old in entries[entry]
    entries[entry] = entries[entry].replace(old, new)
    contract = {key: value.decode() for key, value in archive.metadata(entries).items()}
    entries["extra/td3.checksum"] = _core.checksum(
        archive.canonical_form(entries), contract
    ).encode()
    (tmp_path / "p.pt").write_bytes(archive.pack(entries))
    with pytest.raises(PolicyError, match="runs no code"):
        Policy(tmp_path / "p.pt")


def test_a_truncated_or_foreign_archive_is_named(script_file, tmp_path):
    (tmp_path / "cut.pt").write_bytes(script_file.read_bytes()[:-30])
    with pytest.raises(PolicyError, match="truncated"):
        Policy(tmp_path / "cut.pt")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as other:
        other.writestr("archive/data.pkl", b"")
    (tmp_path / "other.pt").write_bytes(file.getvalue())
    with pytest.raises(PolicyError, match="td3 import"):
        Policy(tmp_path / "other.pt")
