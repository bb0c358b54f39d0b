"""What a review of the scaling has chosen and found, in words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from td3_train._data.scaling import Scaling
from td3_train._data.statistics import IGNORED

_MOST_LISTED = 12


class Outlier(NamedTuple):
    # 0 for logged data, and where a checkpoint does not tell.
    step: int
    # Of the stored observation, or one past its last for the reward.
    element: int
    text: str


def outliers(scaling: Scaling, names: Sequence[str]) -> list[Outlier]:
    """The furthest on each side of each element."""
    extremes, found = scaling.statistics.extremes, []
    is_beyond = (extremes < scaling.fences[0]) | (extremes > scaling.fences[1])
    for side, i in np.argwhere(is_beyond & scaling.has_outlier).tolist():
        step, (low, high) = int(scaling.statistics.steps[side, i]), scaling.usual[:, i]
        what = f"the observation {names[i]!r}" if i < len(names) else "the reward"
        when = f"at step {step}" if step else "in logged or earlier data"
        text = (
            f"{what} was {extremes[side, i]:.4g} {when}, an outlier among values from {low:.4g} "
            f"to {high:.4g}"
        )
        found.append(Outlier(step, i, text))
    return found


def treatment(scaling: Scaling, element: int) -> str:
    """What training does with this element's outliers."""
    if scaling.is_clipped[element]:
        return "Training goes on with it clipped"
    if element == len(scaling.mean) and scaling.recurs:
        return "It comes again and again, so it is taken as meant, and may drown the other rewards"
    return "Since the settings fix its scale, it is learnt as it is, and may spoil the run"


def choice(scaling: Scaling, names: Sequence[str]) -> list[str]:
    """The lines to show. There are none for what stays raw."""
    lines, scaled = [], np.flatnonzero(scaling.scaled)
    if len(scaled):
        share = "the" if len(scaled) == len(names) else f"{len(scaled)} of the {len(names)}"
        lines.append(f"Standardising {share} observations:")
    for i in scaled[:_MOST_LISTED]:
        mean, divisor = scaling.mean[i], scaling.divisor[i]
        centred = f"x {'-' if mean >= 0 else '+'} {abs(mean):.6g}"
        how = f"({centred}) / {divisor:.3g}"
        lines.append(f"  {names[i]}: {f'constant at {mean:.6g}' if divisor == IGNORED else how}")
    if len(scaled) > _MOST_LISTED:
        lines.append(f"  and {len(scaled) - _MOST_LISTED} more")
    if scaling.reward_divisor != 1:
        lines.append(
            f"Dividing the rewards by {scaling.reward_divisor:.3g} for the critics. Returns and "
            "values are reported in the env's own units"
        )
    return lines
