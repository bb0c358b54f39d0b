"""Writes ONNX graphs node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Older robot runtimes stop here. The `onnx` package's own defaults are much newer.
OPSET = 13
IR_VERSION = 7


def port(name: str, size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])


class GraphBuilder:
    """Values are names. Where an input is not one, it becomes a float32 constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def node(self, op: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = output or f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def columns(self, value: str, start: int, end: int) -> str:
        return self.node("Slice", value, *(self.constant([n], np.int64) for n in (start, end, 1)))

    def join(self, parts: list[str], output: str | None = None) -> str:
        if len(parts) == 1 and output is None:
            return parts[0]
        return self.node("Concat", *parts, axis=1, output=output)

    def clip(self, value: str, low: Any, high: Any, output: str | None = None) -> str:
        """Clip takes only one bound for all elements."""
        return self.node("Max", self.node("Min", value, high), low, output=output)

    def activate(self, value: str, activation: str) -> str:
        if activation == "silu":
            return self.node("Mul", value, self.node("Sigmoid", value))
        return self.node(activation.capitalize(), value)

    def model(self, observations: int, actions: int, state: int) -> onnx.ModelProto:
        inputs, outputs = [port("obs", observations)], [port("actions", actions)]
        if state:
            inputs.append(port("state_in", state))
            outputs.append(port("state_out", state))
        graph = helper.make_graph(self.nodes, "policy", inputs, outputs, self.constants)
        return helper.make_model(
            graph,
            producer_name="td3",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
