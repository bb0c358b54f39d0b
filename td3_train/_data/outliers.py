"""Tells the values that an element usually has from those that lie far from all others."""

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import Indices

# With fewer values, the next may well be much larger, and only a gross one counts.
_ENOUGH, _GROSS = 100, 1e9
# Up to this share of the values may be a sensor's error code, or be this many times too far.
_MOST_SHARE, _WIDE = 0.05, 1e4


def median(sample: Doubles) -> Doubles:
    """One of each column's own values. Of two in the middle, it is the one nearer to zero."""
    ordered = np.sort(sample, axis=0)
    lower, upper = ordered[(len(sample) - 1) // 2], ordered[len(sample) // 2]
    return np.asarray(np.where(abs(lower) < abs(upper), lower, upper))


def fences(
    sample: Doubles, centre: Doubles, usual: Doubles, factor: float, repeats: int
) -> tuple[Doubles, Indices]:
    """For each column: low and high, beyond which a value is an outlier; and how many rows vary.

    Outliers lie behind a gap of `factor` in the distances from the centre. `usual` are two values
    that are known to be none, and one step shows in up to `repeats` rows. Rows at the centre do not
    count, so that a contact or a sparse reward is compared with its like.
    """
    distances = np.sort(np.vstack([0 * centre, abs(sample - centre)]), axis=0)[::-1]
    varied, known = np.count_nonzero(distances, axis=0), abs(usual - centre).max(0)
    # At each rank from the top: the values down to there would be the outliers.
    top = min(round(_MOST_SHARE * len(sample)) + 3 + repeats, len(sample))
    count, above = np.arange(1, top + 1)[:, None], distances[:top]
    below = np.maximum(distances[1 : top + 1], known)
    is_few = count <= np.minimum(2 + repeats + varied // 500, np.maximum(varied // 2, repeats))
    is_odd = (above == distances[0]) | (above > _WIDE * below)
    may_be_outliers = is_few | (is_odd & (count <= _MOST_SHARE * varied))

    def reach(spread: Doubles) -> Doubles:
        size = np.maximum(spread, abs(centre))
        return np.where(varied >= _ENOUGH, factor * spread, _GROSS * np.where(size, size, 1))

    is_gap = may_be_outliers & (above > reach(below))
    furthest = np.maximum(distances[0], known)
    width = reach(np.where(is_gap, below, furthest).min(0))
    return np.array([centre - width, centre + width]), varied
