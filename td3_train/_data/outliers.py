"""Tells the values that an element usually has from those that lie far from all others."""

from typing import NamedTuple

import numpy as np

from td3_serve._observation import Doubles
from td3_train._arrays import Indices

# With fewer values, the next may well be much larger, and only a gross one counts.
_ENOUGH, _GROSS = 100, 1e9


class Fences(NamedTuple):
    """For each column of a sample. Beyond `low` and `high`, a value is an outlier."""

    low: Doubles
    high: Doubles
    # The rows that are away from the centre.
    varied: Indices


def median(sample: Doubles) -> Doubles:
    """One of each column's own values. Of two in the middle, it is the one nearer to zero."""
    ordered = np.sort(sample, axis=0)
    lower, upper = ordered[(len(sample) - 1) // 2], ordered[len(sample) // 2]
    return np.asarray(np.where(abs(lower) < abs(upper), lower, upper))


def fences(sample: Doubles, centre: Doubles, factor: float, repeats: int) -> Fences:
    """`factor` spreads from the centre. One step shows in up to `repeats` rows.

    Rows at the centre do not count, so that a contact or a sparse reward is compared with its like.
    """
    distances = np.sort(np.vstack([0 * centre, abs(sample - centre)]), axis=0)
    varied = np.count_nonzero(distances, axis=0)
    left_out = np.minimum(2 + repeats + varied // 500, np.maximum(varied // 2, repeats))
    spread = distances[np.maximum(len(sample) - left_out, 0), np.arange(sample.shape[1])]
    size = np.maximum(spread, abs(centre))
    reach = np.where(varied >= _ENOUGH, factor * spread, _GROSS * np.where(size, size, 1))
    return Fences(centre - reach, centre + reach, varied)
