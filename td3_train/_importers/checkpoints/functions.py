"""Layers without weights, by the names that `--activation`, `--output` and `--layers` take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from td3_train._exporters import graph as graphs
from td3_train._exporters.graph import GraphBuilder


class _Function(NamedTuple):
    compute: Callable[[Tensor, Any], Tensor]
    # From the graph, the input, the parameter and the input's width.
    build: Callable[[GraphBuilder, str, Any, int], str]
    # Of the parameter. None if there is none.
    default: float | None = None


def _plain(name: str) -> _Function:
    compute = getattr(functional, name)
    return _Function(lambda x, _: compute(x), lambda graph, x, *_: graph.activate(x, name))


def _with_alpha(name: str, op: str, default: float) -> _Function:
    return _Function(
        getattr(functional, name), lambda graph, x, a, _: graph.node(op, x, alpha=a), default
    )


def _gelu_tanh(graph: GraphBuilder, x: str, *_: Any) -> str:
    cubic = graph.node("Add", graph.node("Mul", graph.node("Mul", x, x), 0.044715), 1)
    inner = graph.node("Mul", graph.node("Mul", x, cubic), math.sqrt(2 / math.pi))
    gate = graph.node("Add", graph.node("Tanh", inner), 1)
    return graph.node("Mul", graph.node("Mul", x, gate), 0.5)


def _beta_mean(x: Tensor, _: Any) -> Tensor:
    alpha, beta = (functional.softplus(x) + 1).chunk(2, 1)
    return 2 * alpha / (alpha + beta) - 1


def _build_beta_mean(graph: GraphBuilder, x: str, _: Any, width: int) -> str:
    both = graph.node("Add", graph.node("Softplus", x), 1)
    alpha, beta = graph.columns(both, 0, width // 2), graph.columns(both, width // 2, width)
    return graph.node("Div", graph.node("Sub", alpha, beta), graph.node("Add", alpha, beta))


def _build_unit_length(graph: GraphBuilder, x: str, epsilon: float, _: int) -> str:
    return graph.node("Div", x, graph.node("Add", graph.node("ReduceL2", x, axes=[1]), epsilon))


def _build_softmax(graph: GraphBuilder, x: str, groups: float, width: int) -> str:
    rows = graph.reshape(x, -1, width // int(groups))
    return graph.reshape(graph.node("Softmax", rows, axis=1), -1, width)


ACTIVATIONS = {
    **{name: _plain(name) for name in graphs.ACTIVATIONS},
    "elu": _with_alpha("elu", "Elu", 1.0),
    "celu": _with_alpha("celu", "Celu", 1.0),
    "leaky_relu": _with_alpha("leaky_relu", "LeakyRelu", 0.01),
    "gelu_tanh": _Function(lambda x, _: functional.gelu(x, approximate="tanh"), _gelu_tanh),
    "relu6": _Function(lambda x, _: functional.relu6(x), lambda graph, x, *_: graph.clip(x, 0, 6)),
    "hardtanh": _Function(
        lambda x, limit: x.clamp(-limit, limit),
        lambda graph, x, limit, _: graph.clip(x, -limit, limit),
        1.0,
    ),
    "hardswish": _Function(
        lambda x, _: functional.hardswish(x),
        lambda graph, x, *_: graph.node("Mul", x, graph.node("HardSigmoid", x, alpha=1 / 6)),
    ),
}
FUNCTIONS = ACTIVATIONS | {
    "scale": _Function(Tensor.mul, lambda graph, x, factor, _: graph.node("Mul", x, factor), 1.0),
    # Of a head that gives a distribution's two parameters, each for all actions.
    "gaussian_mean": _Function(
        lambda x, _: x.unflatten(1, (2, -1))[:, 0],
        lambda graph, x, _, width: graph.columns(x, 0, width // 2),
    ),
    "beta_mean": _Function(_beta_mean, _build_beta_mean),
    "unit_length": _Function(
        lambda x, epsilon: x / (x.norm(dim=1, keepdim=True) + epsilon), _build_unit_length, 1e-8
    ),
    "softmax": _Function(
        lambda x, groups: x.reshape(int(groups), -1).softmax(1).reshape(x.shape), _build_softmax, 1
    ),
}


def compute(name: str, x: Tensor, parameter: float | None) -> Tensor:
    function = FUNCTIONS[name]
    return function.compute(x, function.default if parameter is None else parameter)


def build(name: str, graph: GraphBuilder, x: str, parameter: float | None, width: int) -> str:
    function = FUNCTIONS[name]
    return function.build(graph, x, function.default if parameter is None else parameter, width)
