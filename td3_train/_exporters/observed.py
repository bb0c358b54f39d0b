"""What the contract says of a trained actor's observations: seen, ordinary, and possible."""

from collections.abc import Sequence

import numpy as np

from td3_serve._shared.observation import Doubles, Floats
from td3_train._envs.affine import ROUNDING, Affine
from td3_train._envs.interface import Interface

Range = tuple[Floats, Floats]

# On each side, of the width that training saw. It saw only some episodes, and an early actor's.
MARGIN = 0.5
_OPEN = np.array([[-np.inf], [np.inf]])


def _beneath(mapping: Affine | None, ends: Sequence[Floats]) -> tuple[Doubles, Doubles]:
    """The range in the policy's units, and how far rounding may have moved it."""
    seen = np.array(ends, float)
    if not mapping:
        return seen, np.zeros(seen.shape[1])
    own = np.array(mapping.inverse.image(*seen))
    slack = mapping.inverse.magnified(mapping.rounding(np.abs(own).max(0)))
    return np.where(mapping.is_recoverable, own, _OPEN), slack


def _rounded(ends: Doubles) -> Range:
    """As a caller's observations are, so that one at an end stays there."""
    with np.errstate(over="ignore"):
        return ends[0].astype(np.float32), ends[1].astype(np.float32)


def observed_ranges(
    interface: Interface, usual: Sequence[Floats], extremes: Sequence[Floats]
) -> list[Range | None]:
    """The range seen, the one that warns, and the env's Box for elements that never left it.

    Both arguments are low and high of the actor's observations: without outliers, and with them.
    """
    exported = interface.exported
    seen, (furthest, slack) = (
        _beneath(interface.actor_map, usual)[0],
        _beneath(interface.actor_map, extremes),
    )
    declared = exported.declared_range[:, exported.columns(exported.actor_observations)]
    declared = np.array(_rounded(declared), float)
    has_held = (furthest[0] >= declared[0] - slack) & (furthest[1] <= declared[1] + slack)
    space = np.where(has_held, declared, _OPEN)
    seen = np.clip(seen, *space)
    margin = MARGIN * (seen[1] - seen[0]) + ROUNDING * np.abs(seen).max(0) + slack
    warning = np.clip([seen[0] - margin, seen[1] + margin], *space)
    return [_rounded(ends) if np.isfinite(ends).any() else None for ends in (seen, warning, space)]
