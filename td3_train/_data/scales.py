"""What counts as well scaled. gymnasium's MuJoCo runners, on which TD3 was tuned, do."""

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import Flags

# In a task with so few elements, each of them matters.
_FEW = 8


def poorly_scaled(
    mean: Doubles, deviation: Doubles, width: Doubles, moving: Doubles, slack: Doubles | float = 1
) -> Flags:
    """`moving` is the share of the steps on which an element is away from its median."""
    is_large = (abs(mean) > slack * np.maximum(2, 1.5 * deviation)) | (deviation > 12 * slack)
    is_small, is_varying = width < 0.2 / slack, moving > 0.1
    if is_varying.any():
        least = np.where(np.median(deviation[is_varying]) < 0.2 / slack, 0.2, 0)
        if np.count_nonzero(is_varying) <= _FEW:
            uneven = np.maximum(deviation[is_varying].max() / 10, abs(mean) / 4)
            least = np.maximum(least, uneven * (slack == 1))
        is_small |= is_varying & (deviation < least / slack)
    return is_large | ((moving > 0) & is_small)


def are_well_scaled(typical: float, peak: float, slack: float = 1) -> bool:
    """Of rewards. Sparse ones are small on average, whatever their size."""
    return typical <= 10 * slack and (typical >= 0.1 / slack or peak >= 0.9 / slack or not peak)
