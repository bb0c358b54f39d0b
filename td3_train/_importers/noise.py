"""Makes a source graph deterministic."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from td3_serve._shared.errors import PolicyError
from td3_train._exporters import walk
from td3_train._importers import cleanup

_NOISE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_DRAWS = ("Multinomial", "Bernoulli")
_FIRST_OPSET_WITH_CONSTANT_OF_SHAPE = 9


def _expect_mean_exists(node: onnx.NodeProto) -> None:
    if node.op_type in _DRAWS:
        raise PolicyError(
            f"the action is drawn by {node.op_type}, which has no noise to set to zero. "
            "Choose a deterministic output with --action-output"
        )
    # In every opset, only training gives the statistics as outputs.
    if node.op_type == "BatchNormalization" and (
        any(node.output[1:]) or walk.attributes(node).get("training_mode")
    ):
        raise PolicyError(
            "it was exported in training mode, where BatchNormalization ignores its running "
            "statistics. Export it after model.eval()"
        )


def _stored_false(graph: onnx.GraphProto) -> set[str]:
    stored = {tensor.name: tensor for each in walk.graphs(graph) for tensor in each.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in walk.nodes(graph) if n.op_type == "Constant"}
    return {
        name
        for name, tensor in stored.items()
        if tensor.data_type == TensorProto.BOOL and not numpy_helper.to_array(tensor).any()
    }


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    return {
        value.name: value.type.tensor_type.elem_type
        for graph in walk.graphs(onnx.shape_inference.infer_shapes(model).graph)
        for value in [*graph.value_info, *graph.output]
    }


def _mean_of(node: onnx.NodeProto, types: dict[str, int]) -> list[onnx.NodeProto]:
    given, (output,) = walk.attributes(node), node.output
    middle = (given.get("low", 0) + given.get("high", 1)) / 2
    mean = given.get("mean", 0) if "Normal" in node.op_type else middle
    # Without a dtype, those that take an input have its type.
    kind = given.get("dtype") or types.get(output) or TensorProto.FLOAT
    shape = f"{output}/td3_shape"
    if node.input:
        first = helper.make_node("Shape", node.input, [shape])
    else:
        stored = numpy_helper.from_array(np.array(given["shape"], np.int64))
        first = helper.make_node("Constant", [], [shape], value=stored)
    value = helper.make_tensor("", kind, [1], [mean])
    return [first, helper.make_node("ConstantOfShape", [shape], [output], value=value)]


def without_noise(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """With each random number at its mean. Also returns how many nodes drew them."""
    for node in walk.nodes(model.graph):
        _expect_mean_exists(node)
    count = sum(node.op_type in _NOISE for node in walk.nodes(model.graph))
    if count and cleanup.opset(model) < _FIRST_OPSET_WITH_CONSTANT_OF_SHAPE:
        model = cleanup.upgraded(model)
    result, types = cleanup.copy(model), _element_types(model) if count else {}
    off = _stored_false(model.graph) | {""}
    for graph in reversed(list(walk.graphs(result.graph))):
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            if node.op_type == "Dropout" and not off.issuperset(node.input[2:]):
                del node.input[2:]  # without training_mode it passes its input on: the mean
                count += 1
            nodes += _mean_of(node, types) if node.op_type in _NOISE else [node]
        cleanup.set_nodes(graph, nodes)
    return result, count


def without_zero_terms(model: onnx.ModelProto) -> onnx.ModelProto:
    """`mean + 0 * deviation` becomes `mean`, so that the deviation is not computed."""
    result = cleanup.copy(model)
    zeros: set[str] = set()
    sums: dict[str, str] = {}
    for node in result.graph.node:
        if node.op_type == "ConstantOfShape":
            value = walk.attributes(node).get("value")
            if value is None or not numpy_helper.to_array(value).any():
                zeros.update(node.output)
        elif node.op_type in ("Mul", "Identity", "Cast") and zeros.intersection(node.input):
            zeros.update(node.output)
        elif node.op_type == "Add" and zeros.intersection(node.input):
            sums[node.output[0]] = node.input[node.input[0] in zeros]
    found = cleanup.shapes(model, {*sums, *sums.values()}) if sums else {}
    for node in result.graph.node:
        name = node.output[0]
        if name in sums and found[name] == found[sums[name]]:  # or else the zeros broadcast it
            node.CopyFrom(helper.make_node("Identity", [sums[name]], [name]))
    return cleanup.keeping(result, [port.name for port in result.graph.output])
