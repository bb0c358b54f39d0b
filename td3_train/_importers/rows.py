"""Whether a graph computes each row of a batch from that row alone.

Samples cannot show it: a graph may mix rows only for rare inputs. So the graph is run at two batch
sizes for its shapes, which tell each value's batch axis, and no node may act along that axis.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from td3_serve._runtime.backends.onnx_runtime import open_session
from td3_train._exporters import walk
from td3_train._exporters.contract import port_sizes
from td3_train._importers import cleanup

_Values = Mapping[str, NDArray[Any]]

_BATCH = 7
# Ops that cannot mix rows without losing the batch axis, or without giving a value two of them.
_SAFE_BY_SHAPE = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos
    Cosh Div Dropout Elu Equal Erf Exp Expand Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg
    Not Or Pow PRelu Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Transpose Where Xor
    QuantizeLinear DequantizeLinear""".split()  # noqa: SIM905
)
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_BATCH_FIRST = frozenset(
    """AveragePool BatchNormalization Conv GlobalAveragePool GlobalMaxPool GroupNormalization
    InstanceNormalization MaxPool""".split()  # noqa: SIM905
)
# Ops that act along their attribute `axis`, and its default.
_ALONG_AXIS = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "LpNormalization"], -1),
    **dict.fromkeys(["Concat", "Split", "Gather", "GatherElements", "ScatterElements"], 0),
}


def _run(model: onnx.ModelProto, rows: int) -> _Values:
    sizes = port_sizes(model)
    feed = {p.name: np.full((rows, sizes[p.name]), 0.5, np.float32) for p in model.graph.input}
    names = [name for node in model.graph.node for name in node.output if name]
    results = open_session(cleanup.keeping(model, names).SerializeToString()).run(names, feed)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    return stored | feed | dict(zip(names, results, strict=True))


def _batch_axis(one: NDArray[Any], many: NDArray[Any]) -> int | None:
    """The only axis whose length depends on the batch, if it is a multiple of it."""
    if one.ndim != many.ndim:
        return None
    axes = [i for i, (a, b) in enumerate(zip(one.shape, many.shape, strict=True)) if a != b]
    return (
        axes[0] if len(axes) == 1 and many.shape[axes[0]] == _BATCH * one.shape[axes[0]] else None
    )


def _mixed_axes(node: onnx.NodeProto, position: int, values: _Values) -> Iterable[int] | None:
    """The axes of one input along which the node moves or combines elements. None for all."""
    op, given, rank = node.op_type, walk.attributes(node), values[node.input[position]].ndim
    others = [values[name] if name else None for name in node.input[1:]] + [None] * 3
    if op in _SAFE_BY_SHAPE or (op, position) in (("Gather", 1), ("Gemm", 2)):
        return []
    if op in _ALONG_AXIS:
        return [given.get("axis", _ALONG_AXIS[op])]
    if op == "MatMul":
        return [-2 if position and rank > 1 else -1]
    if op == "Gemm":
        return [1 ^ position ^ bool(given.get("transB" if position else "transA"))]
    if op in ("LSTM", "GRU", "RNN") and position in (0, 5, 6):
        return [1, 2] if given.get("layout") else [0, 2]
    if position:
        return None
    if op in _BATCH_FIRST:
        return range(1, rank)
    if op in ("LayerNormalization", "RMSNormalization"):
        return range(given.get("axis", -1) % rank, rank)
    if op == "Slice":  # a slice that keeps the axis whole may still reverse it
        axes = range(len(values[node.input[1]])) if others[2] is None else others[2]
        return (
            []
            if others[3] is None
            else [a for a, by in zip(axes, others[3], strict=True) if by != 1]
        )
    if op == "Tile":
        return np.flatnonzero(values[node.input[1]] != 1)
    if op == "Pad" and others[2] is None:
        return np.flatnonzero(values[node.input[1]].reshape(2, -1).any(0))
    return None


def _is_sound(node: onnx.NodeProto, axes: Mapping[str, int], one: _Values, many: _Values) -> bool:
    for position, name in enumerate(node.input):
        if name not in axes:
            # Such a value may follow the batch's size only as a shape, or by being repeated.
            is_shape = position == 1 and node.op_type in ("Reshape", "Expand")
            if name and not is_shape and not (many[name] == one[name]).all():
                return False
        elif node.op_type in _RESHAPES:
            before, after = ((many[n].shape[: axes[n]]) for n in (name, node.output[0]))
            if position or math.prod(before) != math.prod(after):
                return False
        else:
            mixed = _mixed_axes(node, position, many)
            if mixed is None or axes[name] in [axis % many[name].ndim for axis in mixed]:
                return False
    return True


def keeps_rows_apart(model: onnx.ModelProto) -> bool:
    """`model` has our ports, with an open batch. False also where that cannot be shown."""
    if any(node.domain or any(walk.subgraphs(node)) for node in model.graph.node):
        return False
    try:
        one, many = _run(model, 1), _run(model, _BATCH)
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    axes = {port.name: 0 for port in model.graph.input}  # of the values that depend on an input
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size") or axes.keys().isdisjoint(node.input):
            continue
        for name in filter(None, node.output):
            if (axis := _batch_axis(one[name], many[name])) is None:
                return False
            axes[name] = axis
        try:
            if not _is_sound(node, axes, one, many):
                return False
        except ValueError:  # a value has shapes that do not broadcast
            return False
    sizes = port_sizes(model)
    return all(many[port.name].shape == (_BATCH, sizes[port.name]) for port in model.graph.output)
