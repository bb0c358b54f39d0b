"""An affine map of rows: what a wrapper does that only changes units, order or axes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import Flags, Rows, device_of

if TYPE_CHECKING:
    from td3_train._exporters.graph import GraphBuilder

# A few steps of arithmetic in float32, in which a wrapper may compute.
ROUNDING = 4 * float(np.finfo(np.float32).eps)


def _numbers(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


@dataclass(frozen=True)
class Affine:
    """weights @ (x - centre) + offset. A centre near the inputs keeps float32 from cancelling."""

    centre: tuple[float, ...]
    offset: tuple[float, ...]
    # With `sources`, one for each output. Without, the whole matrix, output by output.
    weights: tuple[float, ...]
    # The one input that each output follows.
    sources: tuple[int, ...] | None

    @classmethod
    def of(cls, weights: Doubles, centre: Any, offset: Any) -> "Affine":
        """`weights` is the matrix, or its diagonal."""
        sources: Any = np.arange(len(weights)) if weights.ndim == 1 else None
        if sources is None and np.count_nonzero(weights, axis=1).max() <= 1:
            sources, weights = np.abs(weights).argmax(1), weights.sum(1)
        picks = None if sources is None else _numbers(sources)
        return cls(_numbers(centre), _numbers(offset), _numbers(weights), picks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Affine, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _arrays(self) -> tuple[Doubles, Doubles, Doubles]:
        shape = (-1,) if self.sources else (len(self.offset), -1)
        return np.array(self.centre), np.array(self.offset), np.reshape(self.weights, shape)

    def _times(self, rows: Rows, weights: Doubles) -> Rows:
        device = device_of(rows)
        if self.sources:
            return rows[..., device.put(np.array(self.sources))] * device.put(weights)
        return rows @ device.put(weights).T

    def __call__(self, rows: Rows) -> Rows:
        """In float64."""
        (centre, offset, weights), device = self._arrays, device_of(rows)
        with np.errstate(invalid="ignore"):  # the caller names what is not finite
            return self._times(rows - device.put(centre), weights) + device.put(offset)

    def magnified(self, sizes: Doubles) -> Doubles:
        """The most that each output moves, if each input moves by this much."""
        return self._times(sizes, np.abs(self._arrays[2]))  # type: ignore[no-any-return]

    def rounding(self, rows: Doubles) -> Doubles:
        """What float32 may make the outputs differ by."""
        centre, offset, _ = self._arrays
        return ROUNDING * (self.magnified(np.abs(rows) + np.abs(centre)) + np.abs(offset)) + 1e-37

    def is_like(self, other: "Affine") -> bool:
        if (self.sources, len(self.weights), len(self.centre)) != (
            other.sources,
            len(other.weights),
            len(other.centre),
        ):
            return False
        centre = self._arrays[0]
        is_near = np.abs(self(centre) - other(centre)) <= self.rounding(centre)
        return bool(is_near.all()) and np.allclose(self.weights, other.weights, ROUNDING, 0)

    def inputs_of(self, outputs: Sequence[int]) -> set[int]:
        """Those that these outputs depend on."""
        weights = self._arrays[2]
        if self.sources:
            return {self.sources[i] for i in outputs if weights[i]}
        return set(np.flatnonzero(weights[list(outputs)].any(0)).tolist())

    def between(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Affine":
        """For some outputs, from inputs among which are all that they depend on."""
        centre, offset, weights = self._arrays
        centre, offset, weights = (
            centre[list(inputs)],
            offset[list(outputs)],
            weights[list(outputs)],
        )
        if not self.sources:
            return Affine.of(weights[:, list(inputs)], centre, offset)
        places = {column: i for i, column in enumerate(inputs)}
        sources = tuple(places.get(self.sources[i], 0) for i in outputs)
        return Affine(_numbers(centre), _numbers(offset), _numbers(weights), sources)

    def after(self, first: "Affine") -> "Affine":
        """`first`, and then this."""
        centre, offset, _ = first._arrays
        if self.sources and first.sources:
            weights, sources = (
                self._times(first._arrays[2], self._arrays[2]),
                np.take(first.sources, self.sources),
            )
            return Affine(
                first.centre, _numbers(self(offset)), _numbers(weights), _numbers(sources)
            )
        columns = first._times(np.eye(len(centre)), first._arrays[2])
        return Affine.of(self._times(columns, self._arrays[2]).T, centre, self(offset))

    @property
    def is_elementwise(self) -> bool:
        return self.sources == tuple(range(len(self.centre)))

    def around(self, centre: Doubles, scales: Doubles | None = None) -> "Affine":
        """The same map, or with `scales` that of (x - centre) / scales."""
        weights, offset = self._arrays[2], _numbers(self(centre))
        if scales is None:
            return Affine(_numbers(centre), offset, self.weights, self.sources)
        scaled = weights * (scales[list(self.sources)] if self.sources else scales)
        return Affine(_numbers(0 * centre), offset, _numbers(scaled), self.sources)

    @cached_property
    def _inverse(self) -> tuple["Affine", Flags]:
        centre, offset, weights = self._arrays
        if self.sources:
            sources, inverted = np.zeros(len(centre), int), np.zeros(len(centre))
            for output in np.flatnonzero(weights):
                sources[self.sources[output]] = output
                inverted[self.sources[output]] = 1 / weights[output]
            return Affine(
                self.offset, self.centre, _numbers(inverted), _numbers(sources)
            ), inverted != 0
        # Units may differ by many orders, which would pass for a lower rank.
        by_input = np.where(weights.any(0), np.abs(weights).max(0), 1)
        by_output = np.where(weights.any(1), np.abs(weights / by_input).max(1), 1)
        even = weights / by_input / by_output[:, None]
        matrix = np.linalg.pinv(even, 1e-6)
        is_known = np.isclose((matrix * even.T).sum(1), 1)
        matrix = matrix / by_input[:, None] / by_output
        for output in np.flatnonzero(np.count_nonzero(weights, axis=1) == 1):
            source = np.abs(weights[output]).argmax()  # it tells this input most sharply
            matrix[source] = np.eye(1, len(offset), int(output)) / weights[output, source]
        return Affine.of(matrix, offset, centre), is_known

    @property
    def inverse(self) -> "Affine":
        """To inputs that give these outputs."""
        return self._inverse[0]

    @property
    def is_recoverable(self) -> Flags:
        """For each input, whether the outputs tell it."""
        return self._inverse[1]

    def image(self, low: Doubles, high: Doubles) -> tuple[Doubles, Doubles]:
        """The range of the outputs, for a finite range of the inputs."""
        middle, reach = self((low + high) / 2), self.magnified((high - low) / 2)
        return middle - reach, middle + reach

    def build(self, graph: "GraphBuilder", value: str) -> str:
        """Without the offset, which the caller may have a better place for."""
        centre, _, weights = self._arrays
        value = graph.node("Sub", value, centre) if centre.any() else value
        if not self.sources:
            return graph.node("MatMul", value, weights.T)
        if not self.is_elementwise:
            value = graph.pick(value, self.sources)
        return graph.node("Mul", value, weights)
