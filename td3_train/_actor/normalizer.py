"""Standardises observations: in training, in an import, and in the graph of either."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from td3_train._arrays import HOST, Device, Rows, device_of

if TYPE_CHECKING:
    from td3_train._exporters.graph import GraphBuilder


@dataclass(frozen=True)
class Normalizer:
    """clip((x - mean) / divisor, -limit, limit), with a number of each for every element."""

    mean: Rows
    divisor: Rows
    limit: Rows

    def __call__(self, rows: Rows) -> Rows:
        with np.errstate(over="ignore"):
            scaled = (rows - self.mean) / self.divisor
        return device_of(scaled).clip(scaled, -self.limit, self.limit)

    def build(self, graph: "GraphBuilder", value: str) -> str:
        # Not folded into the first layer: with a large mean and a small spread, float32 cancels.
        value = graph.node("Div", graph.node("Sub", value, self.mean), self.divisor)
        limit = self.limit if (self.limit != self.limit[0]).any() else self.limit[0]
        return graph.clip(value, -limit, limit) if np.isfinite(limit).any() else value

    def on(self, device: Device) -> "Normalizer":
        return Normalizer(*map(device.put, vars(self).values()))

    def picked(self, columns: Rows) -> "Normalizer":
        """For these elements, on the host. The column -1 passes unchanged."""
        unchanged = np.array([[0], [1], [np.inf]], np.float32)
        return Normalizer(*np.hstack([list(vars(self.on(HOST)).values()), unchanged])[:, columns])
