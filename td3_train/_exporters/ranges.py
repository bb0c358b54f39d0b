"""The range of a graph's action, as far as its last nodes show it."""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from td3_serve._shared.observation import Doubles
from td3_train._exporters import walk

_Range = tuple[Any, Any]

_OPEN: _Range = (-np.inf, np.inf)
_DEEPEST = 24
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_CLIPS = {"Min": np.minimum, "Max": np.maximum}
_KEEP_ORDER = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_MOVES = ("Slice", "Split", "Gather", "Transpose")


class _Ranges:
    def __init__(self, graph: onnx.GraphProto, with_clips: bool) -> None:
        self._writers, self._with_clips = walk.writers(graph), with_clips
        self._stored = {tensor.name: tensor for tensor in graph.initializer}

    def _constant(self, name: str) -> Doubles:
        return numpy_helper.to_array(self._stored[name]).astype(float).ravel()

    def of(self, name: str, depth: int = 0) -> _Range:
        node = self._writers.get(name)
        if node is None or depth > _DEEPEST:
            return _OPEN
        op, live = node.op_type, [each for each in node.input if each and each not in self._stored]
        if op == "Tanh":
            return -1.0, 1.0
        if len(live) != 1 and op != "Concat":
            return _OPEN
        if op == "Concat":
            parts = [self.of(each, depth + _DEEPEST // 3) for each in node.input]
            return min(np.min(low) for low, _ in parts), max(np.max(high) for _, high in parts)
        low, high = self.of(live[0], depth + 1)
        if op in _KEEP_ORDER or (op in (*_CLIPS, "Clip") and not self._with_clips):
            return low, high
        if op in _MOVES:
            return np.min(low), np.max(high)
        if op == "Clip" and live[0] == node.input[0]:
            names = [*node.input[1:], "", ""][:2]
            ends = [self._constant(n) if n else end for n, end in zip(names, _OPEN, strict=True)]
            return np.clip(low, *ends), np.clip(high, *ends)
        function = (_ARITHMETIC | _CLIPS).get(op)
        if not function or len(node.input) != 2 or (op == "Div" and live[0] != node.input[0]):
            return _OPEN
        a, b = (
            function(*(end if each in live else self._constant(each) for each in node.input))
            for end in (low, high)
        )
        return np.minimum(a, b), np.maximum(a, b)


def action_range(model: onnx.ModelProto, size: int, with_clips: bool = True) -> Doubles:
    """[low, high], infinite where it is not known. Without its clips, only a tanh bounds it."""
    try:
        with np.errstate(all="ignore"):
            ends = _Ranges(model.graph, with_clips).of("actions")
        return np.array([np.broadcast_to(end, size) for end in ends])
    except ValueError:  # a constant that broadcasts along another axis
        return np.array([np.full(size, end) for end in _OPEN])
