"""A runner's recording as transitions. It has no rewards, so the user's function gives them."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve import Fault, read_recording
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Floats
from td3_train._envs.interface import EnvFacts, Interface
from td3_train._envs.make import describe_failure
from td3_train._envs.spaces import Observations

# From an observation, an action and the next observation to the reward, or to that and whether the
# step has terminated the episode.
Reward = Callable[[Any, Floats, Any], float | tuple[float, bool]]


def recorded_transitions(path: Path) -> tuple[dict[str, Any], EnvFacts]:
    """One for each period of the policy that has no fault, reset or missing step.

    A tilt is a termination. Any other fault means that the next observation cannot be trusted.
    """
    recording = read_recording(path)
    header, faults = recording.header, recording["fault"]
    marks = np.flatnonzero(recording["due"] | recording["reset"] | (faults != Fault.none))
    starts, ends = marks[:-1], marks[1:]
    has_fallen = faults[ends] == Fault.tilted
    is_whole = recording["evaluated"][starts] & ~recording["reset"][ends]
    is_whole &= (recording["step"][ends] - recording["step"][starts]).astype(int) == ends - starts
    is_whole &= np.isfinite(recording["observation"][ends]).all(axis=1)
    is_whole &= has_fallen | (
        (faults[ends] == Fault.none) & (ends - starts == header.steps_per_period)
    )
    if not is_whole.any():
        raise UsageError(f"none of its {len(recording):,} steps is followed by a good one")
    sent = np.add.reduceat(recording["action"].astype(float), marks)[:-1] / (ends - starts)[:, None]
    arrays = {
        "obs": recording["observation"][starts],
        "action": sent,
        "first_action": recording["action"][starts],
        "next_obs": recording["observation"][ends],
        "terminated": has_fallen,
        "truncated": ~has_fallen & ~np.append(is_whole[1:], False),
    }
    facts = EnvFacts(header.observation_names, header.action_names, header.period)
    return {name: rows[is_whole] for name, rows in arrays.items()}, facts


def _columns(
    what: str, size: int, ours: Sequence[str] | None, theirs: Sequence[str] | None, recorded: int
) -> Any:
    if ours and theirs and (missing := [name for name in ours if name not in theirs]):
        raise UsageError(f"it lacks the env's {what} {listing(missing)}, and has {listing(theirs)}")
    if ours and theirs:
        return [theirs.index(name) for name in ours]
    if recorded != size:
        raise UsageError(f"it has {recorded} {what}, and the env {size}")
    return slice(None)


def as_the_env_gives(rows: Floats, observations: Observations) -> Any:
    places = observations.places
    return {term: rows[..., place] for term, place in places.items()} if places else rows


def expect_the_envs_period(facts: EnvFacts, interface: Interface) -> None:
    if (
        facts.period
        and interface.period
        and not math.isclose(facts.period, interface.period, rel_tol=1e-6)
    ):
        raise UsageError(f"its period is {facts.period:g} s, and the env's {interface.period:g} s")


def expect_the_envs_units(interface: Interface) -> None:
    if interface.spec:
        from td3_train._spec.schema import checked_spec

        if checked_spec(json.loads(interface.spec.text), "the env's policy_spec").changes_values:
            raise UsageError(
                "it has the robot's readings and commands, which the env's policy_spec makes other "
                "numbers of. Train on it without an env, or with one in the robot's own units"
            )


def columns_for(recorded: Mapping[str, Any], facts: EnvFacts, interface: Interface) -> Any:
    """Those of the env's observations, and those of its actions."""
    observations, actions = interface.exported.stored_observations, interface.exported.actions
    sizes = (recorded[name].shape[1] for name in ("obs", "action"))
    return (
        _columns(
            "observations",
            observations.size,
            observations.names,
            facts.observation_names,
            next(sizes),
        ),
        _columns("actions", actions.size, actions.names, facts.action_names, next(sizes)),
    )


def with_rewards(
    recorded: Mapping[str, Any], facts: EnvFacts, interface: Interface, reward: Reward | None
) -> dict[str, Any]:
    """In the env's order. The action is the mean of those that were sent in a period."""
    if reward is None:
        raise UsageError("it has no rewards. Give their function in --reward FILE.py:NAME")
    expect_the_envs_period(facts, interface)
    expect_the_envs_units(interface)
    observations, actions = interface.exported.stored_observations, interface.exported.actions
    seen, sent = columns_for(recorded, facts, interface)
    obs, next_obs = recorded["obs"][:, seen], recorded["next_obs"][:, seen]
    is_once = np.equal(actions.kinds or "unknown", "delta")
    action = np.where(is_once, recorded["first_action"][:, sent], recorded["action"][:, sent])
    action = action.astype(np.float32)
    rewards, terminated = np.zeros(len(obs)), recorded["terminated"].copy()
    for row in range(len(obs)):
        before, after = (
            as_the_env_gives(rows[row].copy(), observations) for rows in (obs, next_obs)
        )
        try:
            result = reward(before, action[row].copy(), after)
            earned, has_ended = result if isinstance(result, tuple) else (result, False)
            rewards[row] = np.asarray(earned, float).item()
            terminated[row] |= bool(has_ended)
        except Exception as error:
            cause = describe_failure(error)
            raise UsageError(
                f"on its transition {row}, the reward function failed: {cause}"
            ) from error
    return {
        "obs": as_the_env_gives(obs, observations),
        "action": action,
        "reward": rewards,
        "next_obs": as_the_env_gives(next_obs, observations),
        "terminated": terminated,
        "truncated": recorded["truncated"] & ~terminated,
    }
