"""Whether a robot's readings agree with each other, which a wrong scale or place would spoil."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles

# A rate is summed over so many steps, which keeps an env's own noise from mattering.
_STEPS = 3
# How far a rate may be from the change that it causes. Samples miss what happens between them.
_LEAST, _MOST = 0.6, 1.6


class Series(NamedTuple):
    """A term in SI units, with an array for each episode."""

    name: str
    elements: Sequence[str]
    episodes: Sequence[Doubles]


def _ends(series: Series, element: int) -> Doubles:
    """A row for each step: the value before it, and after it."""
    pairs = [np.column_stack([each[:-1, element], each[1:, element]]) for each in series.episodes]
    return np.concatenate(pairs)


def _is_followed(rate: Series, element: int, least_correlation: float = 0.5) -> bool:
    """Whether it changes slowly enough for its samples to tell what it did."""
    ends = _ends(rate, element)
    return len(ends) > 30 and np.mean(np.diff(ends) ** 2) < 2 * (1 - least_correlation) * ends.var()


def _is_explained(speeds: Series, element: int, changes: Doubles) -> bool:
    """Whether a quick joint's moves are told by its speeds before and after them alike.

    So it is with a leg under random targets. A servo that arrives within a step fails this.
    """
    if not _is_followed(speeds, element, least_correlation=-0.25):
        return False
    weights = np.linalg.pinv(ends := _ends(speeds, element)) @ changes
    is_even = abs(weights[1] - weights[0]) < 0.5 * abs(weights.sum())
    return bool(is_even and np.var(changes - ends @ weights) < 0.25 * changes.var())


def _sums(rates: Sequence[Doubles], period: float) -> Doubles:
    """Over each run of _STEPS steps, by the trapezoid rule."""
    areas = [np.cumsum(each, 0) - each / 2 for each in rates]
    return period * _changes(areas)


def _changes(values: Sequence[Doubles]) -> Doubles:
    return np.concatenate([each[_STEPS:] - each[:-_STEPS] for each in values])


def _wrong_factors(causes: Doubles, effect: Doubles) -> Iterator[tuple[int, float]]:
    """By least squares: the causes whose factor is clearly not 1."""
    if len(effect) <= 2 * _STEPS * causes.shape[1]:
        return
    inverse = np.linalg.pinv(causes.T @ causes)
    factors = inverse @ causes.T @ effect
    # Neighbouring rows overlap, so they tell less than their number.
    errors = np.sqrt(np.mean((effect - causes @ factors) ** 2) * inverse.diagonal() * _STEPS)
    is_wrong = abs(factors - factors.clip(_LEAST, _MOST)) > 4 * errors
    for i in np.flatnonzero(is_wrong & causes.any(0)).tolist():
        yield i, factors[i]


def _refuse(rate: Series, element: int, effect: Series, factor: float) -> None:
    raise UsageError(
        f"by this spec, {effect.name!r} changed {factor:.2g} times as fast in the env as "
        f"{rate.elements[element]!r} says. Check the period, the order of the terms, and the "
        'scales of these two. If one is not what its name says, give it kind = "unknown"'
    )


def expect_upright_start(gravity: Series, max_tilt: float | None) -> None:
    """Nothing else tells gravity from the vector that points up."""
    if (max_tilt or 0) <= np.pi / 2 and all(each[0, 2] > 0 for each in gravity.episodes):
        raise UsageError(
            f"by this spec, {gravity.name!r} pointed up at the start of every episode, but an "
            "upright robot gives 0, 0, -1. Check the sign of its scale. If the robot does start on "
            "its back, give the term a max_tilt of 3.2"
        )


def checked_terms(by_kind: Mapping[str, Series], period: float | None) -> list[str]:
    """Those that could be checked. It raises for one that is wrong."""
    checked = []
    if gravity := by_kind.get("gravity"):
        length = np.median(np.linalg.norm(np.concatenate(gravity.episodes), axis=1))
        if abs(length - 1) > 0.1:
            raise UsageError(
                f"by this spec, {gravity.name!r} had a length of {length:.3g} in the env, where "
                "gravity has 1. Check the order of the terms, and this one's scale"
            )
        checked.append(gravity.name)
    if period and gravity and (gyro := by_kind.get("angular_velocity")):
        # Gravity changes by its cross product with the angular velocity: a cause for each axis.
        turns = [
            np.cross(down[:, None], np.eye(3)) * rate[:, :, None]
            for down, rate in zip(gravity.episodes, gyro.episodes, strict=True)
        ]
        causes = _sums(turns, period).transpose(0, 2, 1).reshape(-1, 3)
        for axis, factor in _wrong_factors(causes, _changes(gravity.episodes).ravel()):
            if _is_followed(gyro, axis):
                _refuse(gyro, axis, gravity, factor)
        checked += [gyro.name] * any(_is_followed(gyro, axis) for axis in range(3))
    positions, speeds = by_kind.get("joint_position"), by_kind.get("joint_velocity")
    if period and positions and speeds:
        places = {name.removeprefix(positions.name): i for i, name in enumerate(positions.elements)}
        causes, effects = _sums(speeds.episodes, period), _changes(positions.episodes)
        # Of numbered joints, only equal sizes say that they are the same.
        is_paired = ".0" not in places or len(places) == causes.shape[1]
        for i, name in enumerate(speeds.elements):
            place = places.get(name.removeprefix(speeds.name))
            # Beside joints that move, one that stands still is a wheel whose angle is left out.
            if place is None or not is_paired or (effects.any() and not effects[:, place].any()):
                continue
            changes = np.diff(_ends(positions, place))[:, 0]
            if not effects.any() and causes[:, i].any():
                _refuse(speeds, i, positions, 0)
            if _is_followed(speeds, i) or _is_explained(speeds, i, changes):
                for _, factor in _wrong_factors(causes[:, [i]], effects[:, place]):
                    _refuse(speeds, i, positions, factor)
                checked += [speeds.name] * (speeds.name not in checked)
    return checked
