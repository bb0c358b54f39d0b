"""An actor's layers. Each is computed twice: on arrays or tensors, and as ONNX nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from td3_serve._shared.errors import PolicyError
from td3_train._arrays import Device, Rows, device_of

if TYPE_CHECKING:
    from td3_train._exporters.graph import Build

# The recurrent layers' states in one episode. One that is absent is zero.
Memory = dict["Layer", Rows]


@dataclass(frozen=True, eq=False)
class Layer:
    """Values have the shape [rows, width]. An import adds kinds that training does not make."""

    name: str

    @property
    def takes(self) -> int | None:
        """The width of its input, if its weights fix that."""
        return None

    def __call__(self, x: Rows, memory: Memory) -> Rows:
        return x

    def build(self, build: "Build", x: str, width: int) -> str:
        return x

    def on(self, device: Device) -> "Layer":
        return self


@dataclass(frozen=True, eq=False)
class Linear(Layer):
    weight: Rows  # [outputs, inputs]
    bias: Rows

    @property
    def takes(self) -> int:
        return int(self.weight.shape[1])

    @property
    def gives(self) -> int:
        return len(self.weight)

    def __call__(self, x: Rows, memory: Memory) -> Rows:
        return x @ self.weight.T + self.bias

    def build(self, build: "Build", x: str, width: int) -> str:
        return build.graph.node("Gemm", x, np.asarray(self.weight), np.asarray(self.bias), transB=1)

    def on(self, device: Device) -> "Linear":
        return Linear(self.name, device.put(self.weight), device.put(self.bias))


_ACTIVATIONS: dict[str, Callable[[Any, Rows], Rows]] = {
    "relu": lambda _, x: x.clip(0),
    "tanh": lambda xp, x: xp.tanh(x),
    "elu": lambda xp, x: x.clip(0) + xp.expm1(x.clip(None, 0)),
    "silu": lambda xp, x: x * (1 + xp.tanh(x / 2)) / 2,
}


@dataclass(frozen=True, eq=False)
class Activation(Layer):
    """One of those that training has."""

    def __call__(self, x: Rows, memory: Memory) -> Rows:
        return _ACTIVATIONS[self.name](device_of(x).xp, x)

    def build(self, build: "Build", x: str, width: int) -> str:
        return build.graph.activate(x, self.name)


def run(layers: Sequence[Layer], x: Rows, memory: Memory) -> Rows:
    for layer in layers:
        if layer.takes not in (None, x.shape[1]):
            raise PolicyError(
                f"its layers are not one chain: {layer.name!r} takes {layer.takes} numbers, and "
                f"gets {x.shape[1]}"
            )
        x = layer(x, memory)
    return x
