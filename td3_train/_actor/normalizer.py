"""Standardises observations: in training, in an import, and in the graph of either."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from td3_train._arrays import Device, Rows, device_of

if TYPE_CHECKING:
    from td3_train._exporters.graph import GraphBuilder

_UNCHANGED = np.array([[0], [1], [np.inf]], np.float32)


class Normalizer(NamedTuple):
    """clip((x - mean) / divisor, -limit, limit), with a number of each for every element."""

    mean: Rows
    divisor: Rows
    limit: Rows

    @classmethod
    def identity(cls, size: int) -> "Normalizer":
        return cls(*_UNCHANGED.repeat(size, 1))

    @np.errstate(over="ignore")
    def __call__(self, rows: Rows) -> Rows:
        scaled = (rows - self.mean) / self.divisor
        return device_of(scaled).clip(scaled, -self.limit, self.limit)

    def build(self, graph: "GraphBuilder", value: str) -> str:
        # Not folded into the first layer: with a large mean and a small spread, float32 cancels.
        value = graph.node("Div", graph.node("Sub", value, self.mean), self.divisor)
        limit = self.limit if (self.limit != self.limit[0]).any() else self.limit[0]
        return graph.clip(value, -limit, limit) if np.isfinite(limit).any() else value

    def on(self, device: Device) -> "Normalizer":
        if device_of(self.mean) is device:
            return self
        return Normalizer(*map(device.put, self))

    def picked(self, columns: Any) -> "Normalizer":
        """For these elements. On the host, the column -1 passes unchanged."""
        if isinstance(columns, slice):
            return Normalizer(self.mean[columns], self.divisor[columns], self.limit[columns])
        table = np.concatenate([self, _UNCHANGED], axis=1)
        return Normalizer(*table.take(columns, 1))
