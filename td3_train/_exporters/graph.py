"""Writes ONNX graphs node by node."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from td3_train._exporters import walk

# Older robot runtimes stop here. The `onnx` package's own defaults are much newer.
OPSET = 13
_IR_VERSION = 7

# Those that are one node. The others are spelt out, since opset 13 lacks them.
_ACTIVATION_NODES = {
    "relu": "Relu",
    "tanh": "Tanh",
    "elu": "Elu",
    "leaky_relu": "LeakyRelu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "softsign": "Softsign",
}
ACTIVATIONS = (*_ACTIVATION_NODES, "silu", "gelu", "mish")


def ir_version_for(opsets: Iterable[onnx.OperatorSetIdProto]) -> int:
    """The oldest that has them all. Vendors' operator sets are tied to no IR version."""
    return max(_IR_VERSION, helper.find_min_ir_version_for(list(opsets), ignore_unknown=True))


def is_batched(model: onnx.ModelProto) -> bool:
    return not model.graph.input[0].type.tensor_type.shape.dim[0].dim_value


class GraphBuilder:
    """Values are names. Where an input is not one, it becomes a float32 constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._opsets = {"": OPSET}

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

    def pick(self, value: str, columns: Any) -> str:
        return self.node("Gather", value, self.constant(columns, np.int64), axis=1)

    def reshape(self, value: str, *shape: int) -> str:
        return self.node("Reshape", value, self.constant(shape, np.int64))

    def activate(self, value: str, activation: str) -> str:
        if activation == "silu":
            return self.node("Mul", value, self.node("Sigmoid", value))
        if activation == "mish":
            return self.node("Mul", value, self.node("Tanh", self.node("Softplus", value)))
        if activation == "gelu":
            gate = self.node("Add", self.node("Erf", self.node("Div", value, 2**0.5)), 1)
            return self.node("Mul", self.node("Mul", value, gate), 0.5)
        return self.node(_ACTIVATION_NODES[activation], value)

    def embed(self, model: onnx.ModelProto, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add another model's nodes, fed with these values. Returns the values of its outputs."""
        prefix = f"value_{len(self.nodes)}_"
        names: dict[str, str] = defaultdict(lambda: f"{prefix}{len(names)}", inputs)
        graph = onnx.GraphProto()
        graph.CopyFrom(model.graph)
        walk.rename(graph, names.__getitem__)
        self.nodes += graph.node
        self.constants += graph.initializer
        used = {node.domain for node in walk.nodes(graph)} | {""}
        self._opsets |= {
            each.domain: each.version for each in model.opset_import if each.domain in used
        }
        return {port.name: names[port.name] for port in model.graph.output}

    def model(
        self, observations: int, actions: int, state: int, batched: bool = True
    ) -> onnx.ModelProto:
        def port(name: str, size: int) -> onnx.ValueInfoProto:
            shape = ["batch" if batched else 1, size]
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs, outputs = [port("obs", observations)], [port("actions", actions)]
        if state:
            inputs.append(port("state_in", state))
            outputs.append(port("state_out", state))
        graph = helper.make_graph(self.nodes, "policy", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        return helper.make_model(
            graph, producer_name="td3", ir_version=ir_version_for(opsets), opset_imports=opsets
        )


@dataclass
class Build:
    """A graph under way, and the next state of its recurrent layers so far."""

    graph: GraphBuilder = field(default_factory=GraphBuilder)
    state: list[str] = field(default_factory=list)
    state_size: int = 0
