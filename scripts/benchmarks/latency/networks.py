"""The dense networks that are timed, each as weights and as an ONNX file."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from td3_serve._shared.observation import Floats
from td3_train._exporters.graph import GraphBuilder
from td3_train._importers import Options, import_policy


class Layer(NamedTuple):
    weights: Floats  # (outputs, inputs)
    bias: Floats
    activation: str  # "relu", "elu", "tanh" or "none"


def _activate(x: NDArray[np.float64], activation: str) -> NDArray[np.float64]:
    if activation in ("relu", "elu"):
        return np.maximum(x, 0) + (np.expm1(np.minimum(x, 0)) if activation == "elu" else 0)
    return np.tanh(x) if activation == "tanh" else x


@dataclass(frozen=True)
class Network:
    layers: list[Layer]
    observations: Floats
    path: Path

    @property
    def sizes(self) -> list[int]:
        return [self.observations.shape[1], *(len(layer.bias) for layer in self.layers)]

    def reference(self, rows: Floats) -> NDArray[np.float64]:
        x = rows.astype(np.float64)
        for weights, bias, activation in self.layers:
            x = _activate(x @ weights.T + bias, activation)
        return x

    def weight_count(self, only_active: bool = False) -> int:
        """With the biases. `only_active` leaves out those that meet a zero, on average."""
        x, count = self.observations.astype(np.float64), 0.0
        for weights, bias, activation in self.layers:
            count += weights.size * (np.mean(x != 0) if only_active else 1) + bias.size
            x = _activate(x @ weights.T + bias, activation)
        return round(count)

    def written(self, path: Path) -> "Network":
        graph, x = GraphBuilder(), "obs"
        for weights, bias, activation in self.layers:
            x = graph.node("Gemm", x, weights, bias, transB=1)
            if activation != "none":
                x = graph.node(activation.title(), x)
        graph.nodes[-1].output[0] = "actions"
        onnx.save(graph.model(self.sizes[0], self.sizes[-1], 0), path)
        return replace(self, path=path)

    def sealed(self, path: Path) -> "Network":
        """As `td3 import` writes it: with a checksum and check vectors."""
        with redirect_stderr(io.StringIO()):
            import_policy(self.path, path, Options())
        return replace(self, path=path)

    def all_active(self, path: Path) -> "Network":
        """The same weights, with biases that keep every ReLU unit above zero: the worst case."""
        x, layers = self.observations.astype(np.float64), []
        for weights, _, activation in self.layers:
            sums = x @ weights.T
            bias = 0.1 - sums.min(0) if activation == "relu" else -sums.mean(0)
            layers.append(Layer(weights, bias.astype(np.float32), activation))
            x = _activate(sums + bias, activation)
        return replace(self, layers=layers).written(path)


def yardstick(folder: Path) -> Network:
    path = folder / "td3-halfcheetah.onnx"
    graph = onnx.load(path).graph
    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in graph.initializer
    }
    layers = [
        Layer(stored[gemm.input[1]], stored[gemm.input[2]], activation.op_type.lower())
        for gemm, activation in zip(graph.node[::2], graph.node[1::2], strict=True)
    ]
    return Network(layers, np.load(folder / "td3-halfcheetah.obs.npy"), path)


def untrained(sizes: list[int], hidden: str, last: str, path: Path) -> Network:
    """Seeded weights that keep the activations near one, and standard normal observations."""
    random = np.random.default_rng(0)

    def normal(scale: float, *shape: int) -> Floats:
        return random.normal(0, scale, shape).astype(np.float32)

    layers = [Layer(normal(n**-0.5, m, n), normal(0.1, m), hidden) for n, m in pairwise(sizes)]
    layers[-1] = layers[-1]._replace(activation=last)
    return Network(layers, normal(1, 4096, sizes[0]), path).written(path)
