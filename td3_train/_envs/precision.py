"""Names the elements of an observation whose changes are lost when it is rounded to float32."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import HOST, device_of, is_tensor

# Looks before the first verdict. Then ever more observations pass between two: 30 take 10,000.
_LOOKS = 100
# A range of fewer steps of float32 is too coarse to control by.
_FEWEST_LEVELS = 32
# A smaller share of the value is the env's own rounding.
_NOISE = 1e-12
_MOST_NAMED = 3


class PrecisionWatch:
    """It sees the env's own arrays, since after rounding such an element may look constant."""

    def __init__(self, places: Mapping[str, slice], names: Sequence[str]) -> None:
        self._places, self._names = places, names
        self._low, self._high = np.full(len(names), np.inf), np.full(len(names), -np.inf)
        self._is_named = np.zeros(len(names), bool)
        # Of the first env: its last value, and how far it has gone, back and forth.
        self._last, self._travel = np.full(len(names), np.nan), np.zeros(len(names))
        self._looks = 0
        # Observations until the next look.
        self.wait = 0

    def look(self, terms: Mapping[str, Any]) -> None:
        """Each term is of one env or of several, and has passed the reader's checks."""
        self._looks += 1
        self.wait = max(self._looks - _LOOKS, 0) ** 2
        for name, values in terms.items():
            is_plain = isinstance(values, np.ndarray | list | float | int | np.number)
            if name in self._places and (is_plain or is_tensor(values)):
                self._widen(self._places[name], values)
        if self._looks >= _LOOKS:
            self._judge()

    @np.errstate(all="ignore")
    def _widen(self, place: slice, values: Any) -> None:
        size = place.stop - place.start
        if is_tensor(values):  # only its ends leave a GPU
            wide = values.reshape(-1, size).double()
            values = HOST.put(device_of(wide).xp.stack(wide.aminmax(dim=0)))
        rows: Doubles = np.asarray(values, float).reshape(-1, size)
        self._travel[place] += np.nan_to_num(abs(rows[0] - self._last[place]))
        self._last[place] = rows[0]
        self._low[place] = np.fmin(self._low[place], rows.min(0))
        self._high[place] = np.fmax(self._high[place], rows.max(0))

    @np.errstate(all="ignore")
    def _judge(self) -> None:
        width, size = self._high - self._low, abs(self._high)
        step = np.spacing(size.astype(np.float32))
        is_lost = (width > _NOISE * size) & (width < _FEWEST_LEVELS * step) & (size > 1e-30)
        # One that only drifts may be on its way to a wide range.
        is_lost &= (self._travel > 2 * width) | (self._looks > _LOOKS + 30)
        found = np.flatnonzero(is_lost & ~self._is_named)
        self._is_named |= is_lost
        if len(found):
            facts = "; ".join(
                f"{self._names[i]!r} has changed by {width[i]:.3g} near {self._high[i]:.6g}, "
                f"where its steps are {step[i]:.2g}"
                for i in found[:_MOST_NAMED]
            )
            more = f"; and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)
            warnings.warn(
                f"float32, in which a policy works, cannot hold these changes: {facts}{more}. If "
                "they matter, subtract the offset in the env and on the machine, or observe a "
                "difference",
                stacklevel=2,
            )
