"""What ONNX's specification allows a source, though exporters seldom write it."""

import hashlib

import numpy as np
import onnx
import pytest
from graphs import imported, nodes_of, normal, onnx_model, saved
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

from td3_serve import Policy, PolicyError
from td3_train import export

W = normal(3, 2)
OBS = normal(12, 3)
ON_ONNX_RUNTIME = pytest.mark.filterwarnings("ignore:.*Scaler")


def model_of(*lines, opset=13, dtype="float32", **constants):
    constants["w"] = W.astype(dtype)
    return onnx_model(nodes_of(*lines), {"x": [1, 3]}, {"y": None}, constants, opset, dtype)


def policy_of(model, folder):
    return imported(saved(model, folder / "m.onnx"))


def doubling(source, result):
    return helper.make_node(
        "Scaler", [source], [result], domain="ai.onnx.ml", scale=[2.0], offset=[0.0]
    )


@pytest.mark.parametrize("opset", [7, 14, 15, 19, 21])
def test_the_opset_and_ir_version_are_those_that_the_graph_needs(tmp_path, opset):
    model = onnx.load(policy_of(model_of("y = MatMul x w", opset=opset), tmp_path).path)
    assert (model.opset_import[0].version, model.ir_version) == (13, 7)


@ON_ONNX_RUNTIME
def test_the_machine_learning_opset_is_lowered_too(tmp_path):
    model = model_of("h = MatMul x w")
    model.graph.node.append(doubling("h", "y"))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    written = onnx.load(policy_of(model, tmp_path).path)
    assert ([each.version for each in written.opset_import], written.ir_version) == ([13, 1], 7)


@pytest.mark.parametrize(("dtype", "opset"), [("float64", 13), ("float16", 13), ("float32", 7)])
def test_noise_of_any_type_and_opset_is_set_to_its_mean(tmp_path, dtype, opset):
    lines = "h = MatMul x w", ("n = RandomUniformLike h", {"high": 3.0}), "y = Add h n"
    policy = policy_of(model_of(*lines, opset=opset, dtype=dtype), tmp_path)
    np.testing.assert_allclose(policy(OBS), OBS @ W.astype(dtype) + 1.5, atol=1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_off_even_where_it_is_too_rare_for_the_checks(tmp_path, capsys, training):
    lines = "h = MatMul x w", "y = Dropout h ratio training"
    policy = policy_of(model_of(*lines, ratio=np.float32(1e-4), training=training), tmp_path)
    assert [node.op_type for node in onnx.load(policy.path).graph.node] == ["MatMul"]
    np.testing.assert_allclose(policy(OBS), OBS @ W, atol=1e-6)
    assert ("1 random node" in capsys.readouterr().err) == training


def test_batch_normalisation_in_training_mode_is_refused(tmp_path):
    line = "y mean variance = BatchNormalization x one one one one", {"training_mode": 1}
    with pytest.raises(PolicyError, match="training mode"):
        policy_of(model_of(line, opset=15, one=np.ones(3, np.float32)), tmp_path)


@ON_ONNX_RUNTIME
def test_a_function_may_import_other_opsets_than_the_model(tmp_path):
    model = model_of("h = MatMul x w", opset=18)
    model.graph.node.append(helper.make_node("Head", ["h"], ["y"], domain="local"))
    model.opset_import.add(domain="local", version=1)
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)]
    body = [*nodes_of("t = Tanh a"), doubling("t", "b")]
    model.functions.append(helper.make_function("local", "Head", ["a"], ["b"], body, opsets))
    np.testing.assert_allclose(policy_of(model, tmp_path)(OBS), 2 * np.tanh(OBS @ W), atol=1e-5)


def test_external_weights_must_have_the_checksum_that_the_model_states(tmp_path):
    model, data = model_of("y = MatMul x w"), b"junk" + W.tobytes()
    (weights,) = model.graph.initializer
    set_external_data(weights, "w.bin", offset=4, checksum=hashlib.sha1(data).hexdigest().upper())
    weights.ClearField("raw_data")
    (tmp_path / "w.bin").write_bytes(data)
    np.testing.assert_allclose(policy_of(model, tmp_path)(OBS), OBS @ W, atol=1e-6)
    (tmp_path / "w.bin").write_bytes(b"junk" + (-W).tobytes())
    with pytest.raises(PolicyError, match="another model's weights"):
        policy_of(model, tmp_path)


@pytest.mark.parametrize("place", ["initializer", "attribute"])
def test_sparse_weights_are_refused_by_name(tmp_path, place):
    values, indices = numpy_helper.from_array(W.ravel(), "s"), numpy_helper.from_array(np.arange(6))
    model, sparse = model_of("y = MatMul x s"), helper.make_sparse_tensor(values, indices, W.shape)
    if place == "initializer":
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    with pytest.raises(PolicyError, match="sparse tensors"):
        policy_of(model, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        *(("h = Flatten cube", {"axis": axis}) for axis in (0, 3, -1, -2, -3)),
        "h = Selu cube",
        ("h = Selu cube", {"alpha": 0.5, "gamma": 2.0}),
        "h = Squeeze cube",
        "h = Transpose cube",
        "h = ReduceMean cube",
    ],
    ids=str,
)
def test_torchscript_has_an_operators_defaults_and_all_its_axes(tmp_path, line):
    # The sum broadcasts, so a wrong shape gives other actions.
    lines = "cube = Reshape x shape", line, "y = Add h column"
    model = model_of(*lines, shape=np.array([1, 3, 1]), column=normal(3, 1))
    policy = policy_of(model, tmp_path)
    script = Policy(export(policy.path, tmp_path / "p.pt"))
    np.testing.assert_allclose(script(OBS), policy(OBS), atol=1e-6)


def test_torchscript_has_an_operators_optional_outputs(tmp_path):
    lines = "h mean = LayerNormalization x one", "y = Add h mean"
    policy = policy_of(model_of(*lines, opset=17, one=np.ones(3, np.float32)), tmp_path)
    script = Policy(export(policy.path, tmp_path / "p.pt"))
    np.testing.assert_allclose(script(OBS), policy(OBS), atol=1e-5)
