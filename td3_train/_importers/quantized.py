"""Graphs whose inputs or outputs are quantised integers, as TensorFlow Lite's often are."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from td3_serve._shared.errors import PolicyError
from td3_train._exporters import walk
from td3_train._exporters.graph import GraphBuilder
from td3_train._importers import cleanup
from td3_train._reporter import say

_SMALL_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


def _parameters(node: onnx.NodeProto, stored: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The scale and the zero point."""
    names = [name for name in node.input[1:] if name]
    if not stored.keys() >= set(names) or walk.attributes(node).get("block_size"):
        raise PolicyError("its inputs or outputs are quantised in a way that td3 does not know")
    return [*(stored[name] for name in names), np.zeros((), np.uint8)][:2]


def _add_real(graph: GraphBuilder, node: onnx.NodeProto, stored: dict[str, np.ndarray]) -> None:
    """The node on real numbers: what was an integer now holds the value that it stood for."""
    (scale, zero), source, target = _parameters(node, stored), node.input[0], node.output[0]
    if node.op_type == "DequantizeLinear" and source in stored:
        shape = np.ones(stored[source].ndim, int)
        if scale.size > 1:
            shape[walk.attributes(node).get("axis", 1)] = -1
        steps = stored[source].astype(float) - np.broadcast_to(zero, scale.shape).reshape(shape)
        graph.node("Identity", steps * scale.reshape(shape), output=target)
    elif node.op_type == "DequantizeLinear":
        graph.node("Identity", source, output=target)
    elif scale.size == 1:
        ends = np.iinfo(zero.dtype)
        low, high = ((end - float(zero.item())) * scale.item() for end in (ends.min, ends.max))
        graph.node("Clip", source, low, high, output=target)
    else:
        raise PolicyError("it quantises an activation element by element")


def in_real_units(model: onnx.ModelProto) -> onnx.ModelProto:
    """A caller has real numbers, and would otherwise have to know each port's scale.

    Rounding is left out: runtimes differ in it by a whole step, which no check would accept.
    """
    graph, writers = model.graph, walk.writers(model.graph)
    decoded = {node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    inputs = [port for port in graph.input if port.type.tensor_type.elem_type in _SMALL_INTEGERS]
    for port in inputs:
        if port.name not in decoded and port.type.tensor_type.elem_type == TensorProto.INT8:
            raise PolicyError(
                f"the input {port.name!r} is quantised, and the graph lacks its scale. Convert the "
                "model again, without --dequantize"
            )
    ends = [writers[port.name].op_type for port in graph.output if port.name in writers]
    if "QuantizeLinear" not in ends and not decoded & {port.name for port in inputs}:
        return model

    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    known = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}
    result, real = cleanup.copy(model), GraphBuilder()
    for node in result.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            if known.keys() & set(node.input):
                raise PolicyError(f"its {node.op_type} works on quantised integers")
            real.nodes.append(node)
            continue
        if before := known.get(node.input[0]):
            pairs = zip(_parameters(before, stored), _parameters(node, stored), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                raise PolicyError("it reads a quantised value with another scale than it wrote")
        if node.input[0] in {port.name for port in inputs}:  # it saturates like any other value
            node = helper.make_node("QuantizeLinear", node.input, node.output)
        _add_real(real, node, stored)
    cleanup.set_nodes(result.graph, real.nodes)
    result.graph.initializer.extend(real.constants)
    for port in result.graph.input:
        if port.name in decoded:
            port.type.tensor_type.elem_type = TensorProto.FLOAT
    say("Its ports are quantised. The policy takes and gives real numbers, and does not round")
    return result
