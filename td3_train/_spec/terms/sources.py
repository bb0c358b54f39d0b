"""The nodes that compute a term's raw value: clocks, constants, and gravity from a quaternion."""

import math
from fractions import Fraction

import numpy as np
from onnx import TensorProto

from td3_serve._shared.observation import Doubles
from td3_train._exporters.graph import GraphBuilder
from td3_train._spec.terms.resolved import ResolvedTerm

# Counters are kept as multiples of a power of two. Those are exact in float32, so they never drift.
# They also stay below 1, so that the guard never takes one for memory that runs away.
_STEP = 2.0**-24
_MOST_TICKS = 2**22

# Gravity's x, y and z, and the squared length, as sums of products of a quaternion's parts.
_PRODUCTS = {
    "ww": (0, 0, -1, 1),
    "xx": (0, 0, 1, 1),
    "yy": (0, 0, 1, 1),
    "zz": (0, 0, -1, 1),
    "wy": (2, 0, 0, 0),
    "xz": (-2, 0, 0, 0),
    "wx": (0, -2, 0, 0),
    "yz": (0, -2, 0, 0),
}


def gravity(graph: GraphBuilder, quaternion: str, order: str) -> str:
    left, right = (
        graph.pick(quaternion, [order.index(pair[side]) for pair in _PRODUCTS]) for side in (0, 1)
    )
    sums = graph.node("MatMul", graph.node("Mul", left, right), list(_PRODUCTS.values()))
    return graph.node("Div", graph.columns(sums, 0, 3), graph.columns(sums, 3, 4))


def constant(graph: GraphBuilder, value: Doubles) -> str:
    """With a row for each of the batch."""
    return graph.node("Add", graph.node("Mul", graph.columns("obs", 0, 1), 0), value)


def step(graph: GraphBuilder, counter: str) -> tuple[str, str]:
    """Its value, and the next state."""
    return graph.node("Mul", counter, 1 / _STEP), graph.node("Add", counter, _STEP)


def _is_below(graph: GraphBuilder, value: str, limit: float) -> str:
    return graph.node("Cast", graph.node("Less", value, limit), to=TensorProto.FLOAT)


def clock(graph: GraphBuilder, counter: str, term: ResolvedTerm, seconds: float) -> tuple[str, str]:
    """Sine and cosine, and the next state. The counter is of ticks that divide step and cycle."""
    assert term.stated.period
    share = Fraction(seconds / term.stated.period).limit_denominator(_MOST_TICKS) % 1
    tick = 2.0 ** -share.denominator.bit_length()
    cycle, stride = share.denominator * tick, share.numerator * tick
    start = 2 * math.pi * (term.stated.start / term.stated.period % 1)
    angle = graph.node("Mul", counter, 2 * math.pi / cycle)
    value = graph.node("Sin", graph.node("Add", angle, [start, start + math.pi / 2]))
    kept = graph.node("Mul", _is_below(graph, counter, cycle - stride), cycle)
    return value, graph.node("Add", graph.node("Add", counter, stride - cycle), kept)


def is_still(graph: GraphBuilder, raw: str, command: ResolvedTerm, least: float) -> str:
    """1 while the command is shorter than `least`, and otherwise 0."""
    asked = graph.clip(graph.node("Sub", raw, command.offset), *command.clip)
    square = graph.node("MatMul", graph.node("Mul", asked, asked), np.ones((command.size, 1)))
    return _is_below(graph, square, float(np.float32(least) ** 2))
