"""The layers that other libraries have, beside training's. torch computes them in float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from td3_serve._shared.errors import PolicyError
from td3_train._actor.layers import Layer, Linear, Memory, run
from td3_train._exporters.graph import Build
from td3_train._importers.checkpoints import functions


@dataclass(frozen=True, eq=False)
class UnknownLayer(Layer):
    """A module without weights, or a place for the actor's own code: a file does not say which."""

    # Its neighbours have their activations as modules, so there may well be nothing here.
    may_be_empty: bool = False


@dataclass(frozen=True, eq=False)
class Function(Layer):
    """One of functions.FUNCTIONS."""

    parameter: float | None = None

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        return functions.compute(self.name, x, self.parameter)

    def build(self, build: Build, x: str, width: int) -> str:
        return functions.build(self.name, build.graph, x, self.parameter, width)


@dataclass(frozen=True, eq=False)
class ScaleShift(Layer):
    """gain * x + shift, element by element."""

    gain: Tensor | None = None
    shift: Tensor | None = None

    @property
    def takes(self) -> int | None:
        return None if self.gain is None or len(self.gain) == 1 else len(self.gain)

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        x = x if self.gain is None else x * self.gain
        return x if self.shift is None else x + self.shift

    def build(self, build: Build, x: str, width: int) -> str:
        for op, values in (("Mul", self.gain), ("Add", self.shift)):
            x = x if values is None else build.graph.node(op, x, values.numpy())
        return x


@dataclass(frozen=True, eq=False)
class LayerNorm(ScaleShift):
    """With `groups` it is GroupNorm, and unless `centred` it is RMSNorm."""

    epsilon: float = 1e-5
    centred: bool = True
    groups: int = 1

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        rows = x.reshape(self.groups, -1)
        if self.centred:
            rows = functional.layer_norm(rows, rows.shape[1:], eps=self.epsilon)
        else:
            rows = functional.rms_norm(rows, list(rows.shape[1:]), eps=self.epsilon)
        return super().__call__(rows.reshape(x.shape), memory)

    def build(self, build: Build, x: str, width: int) -> str:
        graph = build.graph
        x = graph.reshape(x, -1, width // self.groups) if self.groups > 1 else x
        if self.centred:
            x = graph.node("Sub", x, graph.node("ReduceMean", x, axes=[1]))
        variance = graph.node("ReduceMean", graph.node("Mul", x, x), axes=[1])
        x = graph.node("Div", x, graph.node("Sqrt", graph.node("Add", variance, self.epsilon)))
        return super().build(build, graph.reshape(x, -1, width) if self.groups > 1 else x, width)


@dataclass(frozen=True, eq=False)
class BatchNorm(Layer):
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    epsilon: float = 1e-5

    @property
    def takes(self) -> int:
        return len(self.mean)

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        return functional.batch_norm(
            x, self.mean, self.variance, self.gain, self.shift, eps=self.epsilon
        )

    def build(self, build: Build, x: str, width: int) -> str:
        stored = (each.numpy() for each in (self.gain, self.shift, self.mean, self.variance))
        return build.graph.node("BatchNormalization", x, *stored, epsilon=self.epsilon)


@dataclass(frozen=True, eq=False)
class PRelu(ScaleShift):
    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        assert self.gain is not None
        return functional.prelu(x, self.gain)

    def build(self, build: Build, x: str, width: int) -> str:
        return build.graph.node("PRelu", x, np.asarray(self.gain))


@dataclass(frozen=True, eq=False)
class Recurrent(Layer):
    """One layer of torch's LSTM or GRU. Its state is h, and then an LSTM's c."""

    from_input: Linear
    from_state: Linear

    @property
    def takes(self) -> int:
        return self.from_input.takes

    @property
    def gives(self) -> int:
        return self.from_state.takes

    @property
    def is_lstm(self) -> bool:
        return self.from_state.gives == 4 * self.gives

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        halves = (self.from_input, self.from_state)
        weights = [half.weight for half in halves] + [half.bias for half in halves]
        state = memory.get(self, x.new_zeros(1, self.gives * (1 + self.is_lstm)))
        if self.is_lstm:
            memory[self] = torch.cat(torch.lstm_cell(x, state.chunk(2, 1), *weights), 1)
        else:
            memory[self] = torch.gru_cell(x, state, *weights)
        result: Tensor = memory[self][:, : self.gives]
        return result

    def build(self, build: Build, x: str, width: int) -> str:
        graph, size, first = build.graph, self.gives, build.state_size
        hidden = graph.columns("state_in", first, first + size)
        fresh = self.from_input.build(build, x, width)
        held = self.from_state.build(build, hidden, size)
        sums = graph.node("Add", fresh, held)

        def gate(value: str, number: int, op: str = "Identity") -> str:
            return graph.node(op, graph.columns(value, number * size, (number + 1) * size))

        if self.is_lstm:  # input, forget, cell, output
            cell = graph.columns("state_in", first + size, first + 2 * size)
            added = graph.node("Mul", gate(sums, 0, "Sigmoid"), gate(sums, 2, "Tanh"))
            cell = graph.node("Add", graph.node("Mul", gate(sums, 1, "Sigmoid"), cell), added)
            after = [graph.node("Mul", gate(sums, 3, "Sigmoid"), graph.node("Tanh", cell)), cell]
        else:  # reset, update, candidate
            recalled = graph.node("Mul", gate(sums, 0, "Sigmoid"), gate(held, 2))
            candidate = graph.node("Tanh", graph.node("Add", gate(fresh, 2), recalled))
            kept = graph.node("Mul", gate(sums, 1, "Sigmoid"), graph.node("Sub", hidden, candidate))
            after = [graph.node("Add", candidate, kept)]
        build.state += after
        build.state_size += size * len(after)
        return after[0]


@dataclass(frozen=True, eq=False)
class Branches(Layer):
    """Each path gets the input. An empty one passes it on, as a skip connection."""

    name: Literal["concat", "sum"]
    paths: Sequence[Sequence[Layer]]

    def __call__(self, x: Tensor, memory: Memory) -> Tensor:
        ends = [run(path, x, memory) for path in self.paths]
        return torch.cat(ends, 1) if self.name == "concat" else reduce(torch.add, ends)

    def build(self, build: Build, x: str, width: int) -> str:
        ends = [build_all(path, build, x, width) for path in self.paths]
        if self.name == "concat":
            return build.graph.join(ends)
        return reduce(lambda a, b: build.graph.node("Add", a, b), ends)


def width_after(layers: Sequence[Layer], width: int) -> int:
    try:
        return int(run(layers, torch.zeros(1, width, dtype=torch.float64), {}).shape[1])
    except RuntimeError as error:
        raise PolicyError(f"its layers are not one chain: {error}") from None


def build_all(layers: Sequence[Layer], build: Build, x: str, width: int) -> str:
    for layer in layers:
        x, width = layer.build(build, x, width), width_after([layer], width)
    return x


def flat(layers: Sequence[Layer]) -> Iterator[Layer]:
    """With the layers of branches in their place."""
    for layer in layers:
        if isinstance(layer, Branches):
            for path in layer.paths:
                yield from flat(path)
        else:
            yield layer


def of_kind(layers: Sequence[Layer], kind: Any) -> list[Any]:
    return [layer for layer in flat(layers) if isinstance(layer, kind)]


def input_size(layers: Sequence[Layer]) -> int:
    return next(layer.takes for layer in flat(layers) if layer.takes)


def filled(layers: Sequence[Layer], fill: Callable[[UnknownLayer], Sequence[Layer]]) -> list[Layer]:
    """With other layers for each gap."""
    result: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Branches):
            layer = replace(layer, paths=[filled(path, fill) for path in layer.paths])
        result += fill(layer) if isinstance(layer, UnknownLayer) else [layer]
    return result
