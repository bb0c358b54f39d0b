"""Rewrites of a graph for the old runtimes that robots ship. None changes what it computes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from td3_serve._shared.observation import Floats
from td3_train._exporters import walk
from td3_train._exporters.opsets import lower_opset


def _name_nodes(graph: onnx.GraphProto) -> None:
    """ONNX Runtime 1.18 names a fused node after its parts, and refuses a name that repeats."""
    taken = {node.name for node in graph.node}
    for i, node in enumerate(graph.node):
        if not node.name:
            node.name = f"{node.op_type}_{i}"
            while node.name in taken:
                node.name += "_"


def _simplify_gemms(graph: onnx.GraphProto) -> None:
    """OpenCV 4.6 takes a missing transB for 1, and ignores alpha and beta, without an error."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in (each for each in graph.node if each.op_type == "Gemm" and not each.domain):
        given = {"transB": 0} | walk.attributes(node)
        for i, factor in ((1, "alpha"), (2, "beta")):
            if given.get(factor, 1) != 1 and i < len(node.input) and node.input[i] in stored:
                values = numpy_helper.to_array(stored[node.input[i]])
                node.input[i] = f"{node.output[0]}_{factor}"
                scaled = np.asarray(values * given.pop(factor), values.dtype)
                graph.initializer.append(numpy_helper.from_array(scaled, node.input[i]))
        if given != walk.attributes(node):
            del node.attribute[:]
            node.attribute.extend(helper.make_attribute(*each) for each in sorted(given.items()))
    walk.remove_unused_constants(graph)


def make_portable(model: onnx.ModelProto) -> None:
    lower_opset(model)
    _simplify_gemms(model.graph)
    _name_nodes(model.graph)


def _as_product(name: str, row: Floats, graph: onnx.GraphProto) -> onnx.NodeProto:
    """OpenCV 4.6's Min and Max take no constant, and it folds any node of constants but Gemm."""
    factors = {f"{name}_one": np.ones((1, 1), np.float32), f"{name}_values": row.T}
    graph.initializer.extend(numpy_helper.from_array(v, key) for key, v in factors.items())
    return helper.make_node("Gemm", list(factors), [name], name, transB=1)


def _repeated(name: str, value: str, count: int) -> onnx.NodeProto:
    """OpenCV 4.6 does not broadcast one computed number along a row."""
    return helper.make_node("Concat", [value] * count, [name], name, axis=1)


def make_static(model: onnx.ModelProto) -> None:
    """Fix the batch at 1, and use that for forms that OpenCV reads. The native plan is the same."""
    graph = model.graph
    for port in [*graph.input, *graph.output]:
        port.type.tensor_type.shape.dim[0].dim_value = 1
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*inferred.input, *inferred.value_info, *inferred.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    nodes = []
    for node in graph.node:
        shape = shapes.get(node.output[0], [])
        gives_a_row = len(shape) == 2 and shape[0] == 1 and shape[1] > 0
        for i, operand in enumerate(node.input if gives_a_row else []):
            name = f"{node.output[0]}_operand_{i}"
            is_one_number = operand not in stored and shapes.get(operand) == [1, 1] != shape
            if node.op_type in ("Min", "Max") and operand in stored:
                row = np.broadcast_to(numpy_helper.to_array(stored[operand]), shape)
                nodes.append(_as_product(name, row, graph))
                node.input[i] = name
            elif node.op_type in ("Add", "Sub", "Mul", "Div") and is_one_number:
                nodes.append(_repeated(name, operand, shape[1]))
                node.input[i] = name
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    walk.remove_unused_constants(graph)
