"""Whether an orientation and a gyroscope tell of the same motion."""

import math
from collections.abc import Iterator

import numpy as np

from td3_serve._ros import rotations
from td3_serve._shared.observation import Doubles

# How a quaternion that was read as w, x, y, z is put right, by what is wrong with it.
_MISTAKES = {
    "has w first where it should be last": ([1, 2, 3, 0], 1),
    "has w last where it should be first": ([3, 0, 1, 2], 1),
    "is inverted: it is the world's orientation in the base": ([0, 1, 2, 3], [1, -1, -1, -1]),
}
_LEAST_SAMPLES = 20
# Seconds between two samples, beyond which the mean of their rates says little of the turn.
_LONGEST_STEP = 0.15
# Rad/s. Slower turning may be a filter's drift.
_LEAST_RATE = 0.02
_AGREES = 0.6


class ImuCheck:
    """It needs no range, so it also works for a vendor's policy, which has none."""

    def __init__(self) -> None:
        self._last = np.full((1, 9), np.nan)
        # As read, and then with each mistake put right.
        self._products, self._uprightness = np.zeros((2, 1 + len(_MISTAKES)))
        self._turn_squares = self._gyro_squares = 0.0
        self._count = self._orientations = 0
        self._odd_count, self._odd_length = 0, 0.0

    @np.errstate(all="ignore")
    def add(self, rows: Doubles) -> None:
        """Each row has a time and a quaternion, and then a time and an angular velocity."""
        rows = np.vstack([self._last, rows])
        self._last, seconds = rows[-1:], np.diff(rows[:, 0])
        lengths = np.linalg.norm(rows[:, 1:5], axis=1, keepdims=True)
        is_odd = np.isfinite(lengths) & ~rotations.is_unit(lengths)
        self._odd_count += int(is_odd[1:].sum())
        self._odd_length = lengths[is_odd][0] if is_odd.any() else self._odd_length
        given = np.where(is_odd, np.nan, rows[:, 1:5] / lengths)
        gyro, is_known = (rows[1:, 6:] + rows[:-1, 6:]) / 2, np.isfinite(given.sum(1))
        usable = (seconds > 0) & (seconds < _LONGEST_STEP) & np.isfinite(gyro).all(1)
        usable &= is_known[1:] & is_known[:-1]
        for i, (order, signs) in enumerate([([0, 1, 2, 3], 1), *_MISTAKES.values()]):
            corrected = given[:, order] * signs
            turn = rotations.product(rotations.inverse(corrected[:-1]), corrected[1:])[usable]
            rates = 2 * np.sign(turn[:, :1]) * turn[:, 1:] / seconds[usable, None]
            self._products[i] += np.sum(rates * gyro[usable])
            self._uprightness[i] += np.nansum(1 - 2 * np.square(corrected[1:, 1:3]).sum(1))
        self._turn_squares += np.square(rates).sum()  # no mistake changes their size
        self._gyro_squares += np.square(gyro[usable]).sum()
        self._count += int(usable.sum())
        self._orientations += int(is_known[1:].sum())

    def _agreement(self) -> Doubles | None:
        """The correlation of each reading with the gyroscope. None if too little has turned."""
        has_turned = self._turn_squares > self._count * _LEAST_RATE**2 and self._gyro_squares > 0
        if self._count < _LEAST_SAMPLES or not has_turned:
            return None
        return self._products / math.sqrt(self._turn_squares * self._gyro_squares)

    def faults(self, stands_upright: bool) -> Iterator[tuple[str, str, str]]:
        """The kind of term, the kind of finding, and its text."""
        agreement, mistakes = self._agreement(), list(_MISTAKES)
        if self._odd_count > 0.1 * self._orientations:  # a filter may take a moment to start
            yield "gravity", "unit", f"its quaternion has a length of {self._odd_length:.3g}, not 1"
        if agreement is not None and agreement.max() > _AGREES:
            best = int(agreement.argmax())
            # About one axis alone, several readings turn alike.
            if best and agreement[0] < agreement[best] - 0.3:
                evidence = "only then does it turn as the gyroscope says"
                yield "gravity", "order", f"its quaternion {mistakes[best - 1]}: {evidence}"
                stands_upright = False
            factor = math.sqrt(self._gyro_squares / self._turn_squares)
            if not 0.2 < factor < 5:
                units = {180 / math.pi: "degrees for radians", math.pi / 180: "radians for degrees"}
                unit = next((f" ({n})" for f, n in units.items() if 0.5 < factor / f < 2), "")
                detail = f"is {factor:.3g} times the rate at which the orientation turns{unit}"
                yield "angular_velocity", "unit", detail
        cosines = self._uprightness / max(self._orientations, 1)
        if stands_upright and cosines[0] < -0.5 and cosines[1] > 0.9:
            causes = f"Either its quaternion {mistakes[0]}, or the IMU is mounted so"
            yield "gravity", "order", f"the robot seems to be upside down. {causes}"
