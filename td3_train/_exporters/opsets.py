"""Writes a graph at the lowest opset that has its operators, since robots ship old runtimes.

Exporters stamp their own newest opset on a graph, whatever is in it. onnx's version converter
lacks most of the ways down.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from td3_serve import _core
from td3_train._exporters import walk
from td3_train._exporters.graph import OPSET, ir_version_for

# Up to this opset, a native operator changed only by more types, by new attributes and inputs whose
# defaults mean what it did before, and by the attribute values below.
_NEWEST_COMPARED = 29
_VALUES_SINCE: dict[tuple[str, str, Any], int] = {
    ("AveragePool", "ceil_mode", 1): 22,
    ("MaxPool", "ceil_mode", 1): 22,
    ("Mod", "fmod", 0): 28,
    ("Pad", "mode", b"wrap"): 19,
    **{
        (op, "reduction", kind): 18
        for op in ("ScatterElements", "ScatterND")
        for kind in (b"max", b"min")
    },
}
_ML = "ai.onnx.ml"


class _TooNew(Exception):
    """A node has no form at the target opset."""


def _defaults(schema: defs.OpSchema) -> dict[str, Any]:
    return {
        name: helper.get_attribute_value(each.default_value) if each.default_value.name else None
        for name, each in schema.attributes.items()
    }


class _Rewriter:
    """Turns the nodes of one opset into those of a lower one."""

    def __init__(self, model: onnx.ModelProto, current: int, target: int) -> None:
        """`model` has its inferred shapes."""
        self._current, self._target = current, target
        graphs = list(walk.graphs(model.graph))
        self._stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._shapes = {
            value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
            for graph in graphs
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        taken = {*self._stored, *self._shapes, *(n for e in graphs for n in walk.writers(e))}
        self._names: Iterator[str] = (n for i in count() if (n := f"lowered_{i}") not in taken)
        self._nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def rewritten(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.domain:
            return [node]
        new = defs.get_schema(node.op_type, self._current)
        if new.since_version <= self._target:
            return [node]
        given, self._nodes = _defaults(new) | walk.attributes(node), []
        if defs.has(node.op_type, self._target):
            return [self._older_form(node, new, given)]
        spell_out = _SPELT_OUT.get(node.op_type)
        if not spell_out or new.since_version > _NEWEST_COMPARED or any(node.output[1:]):
            raise _TooNew
        spell_out(self, *filter(None, node.input), **given)
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes

    def _older_form(
        self, node: onnx.NodeProto, new: defs.OpSchema, given: dict[str, Any]
    ) -> onnx.NodeProto:
        op, old = node.op_type, defs.get_schema(node.op_type, self._target)
        defaults, inputs = _defaults(new), list(node.input)
        only_types_changed = (old.doc, _defaults(old)) == (new.doc, defaults)
        is_compared = op in _core.native_operators() and new.since_version <= _NEWEST_COMPARED
        if not (only_types_changed or is_compared) or op == "GroupNormalization":
            raise _TooNew
        for (owner, name, value), since in _VALUES_SINCE.items():
            if owner == op and given.get(name) == value and self._target < since <= self._current:
                raise _TooNew

        result = helper.make_node(op, [], node.output, node.name)
        if op.startswith("Reduce") and "axes" in old.attributes and any(inputs[1:]):
            if axes := self._numbers(inputs.pop()):
                result.attribute.append(helper.make_attribute("axes", axes))
                given["noop_with_empty_axes"] = 0
        elif op == "Reshape" and given["allowzero"] and "allowzero" not in old.attributes:
            given["allowzero"] = int(0 in self._numbers(inputs[1]))
        elif op == "Split" and given["num_outputs"] and "num_outputs" not in old.attributes:
            inputs[1:] = [self._split_sizes(inputs[0], given["axis"], given["num_outputs"])]
            given["num_outputs"] = None
        elif op == "AveragePool" and set(given.get("dilations") or []) == {1}:
            given["dilations"] = None
        if any(given[name] != defaults[name] for name in defaults.keys() - old.attributes.keys()):
            raise _TooNew
        if any(inputs[old.max_input :]):
            raise _TooNew
        result.input.extend(inputs[: old.max_input])
        result.attribute.extend(each for each in node.attribute if each.name in old.attributes)
        return result

    def _numbers(self, name: str) -> list[int]:
        if name not in self._stored:
            raise _TooNew
        return list(numpy_helper.to_array(self._stored[name]).ravel().tolist())

    def _split_sizes(self, value: str, axis: int, parts: int) -> str:
        shape = self._shapes.get(value)
        if not shape or not shape[axis]:
            raise _TooNew
        each = -(-shape[axis] // parts)
        return self._constant([each] * (parts - 1) + [shape[axis] - each * (parts - 1)], np.int64)

    def _constant(self, values: Any, dtype: Any = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), next(self._names)))
        return self.constants[-1].name

    def node(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = next(self._names)
        self._nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def mean(self, value: str, like: str, axis: int) -> str:
        """Over the axes of `like` from `axis` on."""
        if axis >= 0 and not self._shapes.get(like):
            raise _TooNew
        axes = list(range(axis - len(self._shapes[like]) if axis >= 0 else axis, 0))
        if "axes" in defs.get_schema("ReduceMean", self._target).attributes:
            return self.node("ReduceMean", value, axes=axes)
        return self.node("ReduceMean", value, self._constant(axes, np.int64))


# Each of these is the form that cpp/src/plan/fusion/patterns.cpp makes one step of again.


def _scaled_by_root_mean_square(
    graph: _Rewriter, x: str, like: str, gain: str, axis: int, epsilon: float
) -> str:
    squares = graph.mean(graph.node("Pow", x, 2), like, axis)
    root = graph.node("Sqrt", graph.node("Add", squares, epsilon))
    return graph.node("Mul", graph.node("Div", x, root), gain)


def _rms_norm(graph: _Rewriter, x: str, gain: str, *, axis: int, epsilon: float, **_: Any) -> str:
    return _scaled_by_root_mean_square(graph, x, x, gain, axis, epsilon)


def _layer_norm(
    graph: _Rewriter, x: str, gain: str, shift: str = "", *, axis: int, epsilon: float, **_: Any
) -> str:
    centred = graph.node("Sub", x, graph.mean(x, x, axis))
    scaled = _scaled_by_root_mean_square(graph, centred, x, gain, axis, epsilon)
    return graph.node("Add", scaled, shift) if shift else scaled


def _mish(graph: _Rewriter, x: str) -> str:
    return graph.node("Mul", x, graph.node("Tanh", graph.node("Softplus", x)))


def _swish(graph: _Rewriter, x: str, alpha: float) -> str:
    scaled = x if alpha == 1 else graph.node("Mul", x, alpha)
    return graph.node("Mul", x, graph.node("Sigmoid", scaled))


def _gelu(graph: _Rewriter, x: str, approximate: bytes) -> str:
    if approximate == b"tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        slope = 2 * (2 / np.pi) ** 0.5
        square = graph.node("Mul", graph.node("Mul", x, x), 0.044715 * slope)
        inner = graph.node("Mul", x, graph.node("Add", square, slope))
        return graph.node("Mul", x, graph.node("Sigmoid", inner))
    gate = graph.node("Add", graph.node("Erf", graph.node("Div", x, 2**0.5)), 1)
    return graph.node("Mul", graph.node("Mul", x, gate), 0.5)


_SPELT_OUT: dict[str, Callable[..., str]] = {
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "Mish": _mish,
    "RMSNormalization": _rms_norm,
    "Swish": _swish,
}


def _at_opset(model: onnx.ModelProto, rewriter: _Rewriter, target: int) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    for each in reversed(list(walk.graphs(graph))):  # a node is copied with its nested graphs
        nodes = [new for node in each.node for new in rewriter.rewritten(node)]
        del each.node[:]
        each.node.extend(nodes)
    graph.initializer.extend(rewriter.constants)
    walk.remove_unused_constants(graph)
    next(each for each in result.opset_import if not each.domain).version = target
    try:
        # The older operators take fewer types.
        onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        raise _TooNew from None
    return result


def lower_opset(model: onnx.ModelProto) -> None:
    """Give `model` the lowest opset, from ours on, and the lowest IR version that it needs."""
    current = next(each.version for each in model.opset_import if not each.domain)
    if OPSET < current <= defs.onnx_opset_version():
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
        for target in range(OPSET, current):
            try:
                model.CopyFrom(_at_opset(model, _Rewriter(inferred, current, target), target))
                break
            except (_TooNew, defs.SchemaError):
                continue
    for each in model.opset_import:
        if each.domain == _ML:
            ops = {node.op_type for node in walk.nodes(model.graph) if node.domain == _ML}
            needs = [defs.get_schema(op, each.version, _ML).since_version for op in ops]
            each.version = max(needs, default=1)
    model.ir_version = ir_version_for(model.opset_import)
