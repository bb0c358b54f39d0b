"""Whether logged transitions are of the env that a run learns for."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import Flags
from td3_train._envs.batch import Steps
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import bounds_of

# An element may be this share of its range outside it, and further in so many of the rows.
_SLACK, _MOST_STRAYS = 0.25, 0.05


def _expect_within(what: str, rows: Floats, ends: Doubles, names: Sequence[str]) -> None:
    """A few strays are sensors' noise. Many are other units, another order or another env."""
    low, high = ends
    slack = _SLACK * np.where(np.isfinite(high - low), high - low, 0) + 1e-6 * abs(rows).max(0)
    shares = ((rows < low - slack) | (rows > high + slack)).mean(0)
    for i in np.flatnonzero(shares > _MOST_STRAYS).tolist():
        raise UsageError(
            f"its {what} {names[i]} goes from {rows[:, i].min():g} to {rows[:, i].max():g}, "
            f"and is outside the run's {low[i]:g} to {high[i]:g} in {shares[i]:.0%} of the "
            "rows. Is it in the env's units and order?"
        )


def expect_observations_within(log: Steps, interface: Interface) -> None:
    stored = interface.stored_observations
    declared = interface.declared_range[:, interface.columns(stored)]
    _expect_within("observation", log.obs, declared, stored.labels)
    # A step that leaves the space may be what terminates an episode.
    if (goes_on := ~log.terminated).any():
        _expect_within("next observation", log.next_obs[goes_on], declared, stored.labels)


def expect_actions_within(log: Steps, interface: Interface) -> None:
    actions = interface.actions
    labels = actions.names or [f"element {i}" for i in range(actions.size)]
    _expect_within("action", log.action, np.array([actions.low, actions.high]), labels)


def expect_actions_covered(stated: Space[Any], interface: Interface) -> None:
    """A narrower space is that of a wrapper which rescales, and its actions mean something else."""
    (low, high), ours = bounds_of(stated), interface.exported.actions
    slack = 1e-3 * np.subtract(ours.high, ours.low)
    for i in np.flatnonzero((low > ours.low + slack) | (high < ours.high - slack)):
        raise UsageError(
            f"its space has action {i} from {low[i]:g} to {high[i]:g}, and the env's from "
            f"{ours.low[i]:g} to {ours.high[i]:g}. Was it logged under a wrapper that rescales?"
        )


def joins(log: Steps) -> Flags:
    """Whether the next row begins where each one ends."""
    return np.append((log.obs[1:] == log.next_obs[:-1]).all(axis=1), False)


def without_resets(log: Steps, source: Path) -> Steps:
    """A vector env gives the next episode's first observation in place of a time limit's last.

    A log that is only cut into episodes joins there too, but without a leap.
    """
    is_suspect = log.truncated & ~log.terminated & joins(log)
    if not is_suspect.any() or log.ended.all():
        return log
    moves = abs(log.next_obs - log.obs)
    if not (np.median(moves[is_suspect], 0) > 3 * np.quantile(moves[~log.ended], 0.9, 0)).any():
        return log
    warnings.warn(
        f"{source}: at {is_suspect.sum():,} time limits, next_obs is the next episode's first "
        "observation, so those steps are left out",
        stacklevel=2,
    )
    truncated = log.truncated | (np.roll(is_suspect, -1) & ~log.terminated)
    marked = log._replace(truncated=truncated, ended=log.terminated | truncated)
    return marked.only(np.flatnonzero(~is_suspect))


def expect_episodes(log: Steps) -> None:
    """For a learner that needs what came before a step, or after it."""
    within = ~log.ended[:-1]
    if within.sum() >= 20 and joins(log)[:-1][within].mean() < 0.1:
        raise UsageError(
            "hardly any row's obs is the next_obs of the row before, and history, previous_action "
            "and her need whole episodes. Give the rows in time order, one env after another"
        )
