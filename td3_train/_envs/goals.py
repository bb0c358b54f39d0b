"""A goal env's own functions, which say what a step would have been worth for another goal."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles, Floats
from td3_train._arrays import HOST, Flags, Indices
from td3_train._envs.forms import AnyEnv, attribute
from td3_train._envs.interface import Interface
from td3_train._envs.make import describe_failure

# Takes rows of achieved and of desired goals, and an array of their steps' infos.
Batched = Callable[[Floats, Floats, NDArray[Any]], Doubles]
# From some of an episode's steps, and a goal for each, to their rewards and terminations.
Outcomes = Callable[[Indices, Floats], tuple[Doubles, Flags]]

_TERMS = ("achieved_goal", "desired_goal")
# Of a goal's size. Rows of float32 may land on the other side of a threshold than the env's own.
_ROUNDING = 1e-5


def _function(env: Any, name: str) -> Callable[..., Any] | None:
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv):
        env = inner.envs[0]
    elif isinstance(inner, AsyncVectorEnv):
        is_there = inner.call("has_wrapper_attr", name)[0]
        return (lambda *given: inner.call(name, *given)[0]) if is_there else None
    return found if callable(found := attribute(env, name)) else None


def _for_rows(function: Callable[..., Any], name: str, *rows: NDArray[Any]) -> Doubles:
    """In one call where the function takes a batch, as gymnasium-robotics' do, or else in many.

    With as many rows as a goal has elements, the result's length would not tell which it is.
    """
    count, size = rows[0].shape
    padded = np.arange(count + (count in (1, size)) + (count == 1 and size == 2)) % count
    try:
        whole = HOST.floats(function(*(each[padded] for each in rows)), name)
        if whole.shape == padded.shape:
            return np.asarray(whole[:count], float)
    except Exception:  # it may be written for one goal, and the calls below tell
        pass
    try:
        return np.array([function(*each) for each in zip(*rows, strict=True)], float).reshape(count)
    except Exception as error:
        raise UsageError(f"her: the env's {name} raised {describe_failure(error)}") from error


class Goals:
    """`achieved` and `desired` are columns of a stored observation."""

    def __init__(self, env: AnyEnv, interface: Interface) -> None:
        places = interface.stored_observations.places
        if missing := [term for term in _TERMS if term not in places]:
            has = f"has {listing(places)}" if places else "is one array"
            raise UsageError(
                f"her needs a Dict observation with {' and '.join(missing)}, which the actor or "
                f"the critics see. This one {has}"
            )
        self.achieved, self.desired = (places[term] for term in _TERMS)
        if len({each.stop - each.start for each in (self.achieved, self.desired)}) > 1:
            raise UsageError("her needs an achieved_goal and a desired_goal of one size")
        if "desired_goal" not in interface.actor_observations.places:
            raise UsageError("her needs desired_goal among the actor_observations")
        if interface.critic_terms and "desired_goal" not in interface.critic_terms:
            raise UsageError("her needs desired_goal among the critic_observations")
        if interface.observation_map:
            raise UsageError(
                f"her needs the goals in the env's own units, so leave out "
                f"{listing(interface.affine_wrappers)}"
            )
        reward, ends = (_function(env, name) for name in ("compute_reward", "compute_terminated"))
        if reward is None:
            raise UsageError(
                "her needs the env's compute_reward(achieved_goal, desired_goal, info)"
            )
        self._reward: Batched = partial(_for_rows, reward, "compute_reward")
        self._ends: Batched | None = ends and partial(_for_rows, ends, "compute_terminated")
        self._has_warned = False

    def judge(
        self, achieved: Floats, desired: Floats, infos: NDArray[Any], rewards: Floats, ended: Flags
    ) -> Outcomes:
        """For one episode, on which the functions must first give what the env gave."""
        computed = self._reward(achieved, desired, infos)
        slack = 1e-3 * abs(rewards) + 1e-4 * abs(rewards).max()
        if len(wrong := np.flatnonzero(~(abs(computed - rewards) <= slack))):
            away = _ROUNDING * np.sign(achieved - desired) * (abs(achieved) + abs(desired))
            near = [self._reward(achieved + side * away, desired, infos) for side in (-1, 1)]
            low, high = np.sort([*near, computed], axis=0)[[0, -1]]
            wrong = np.flatnonzero(~((low - slack <= rewards) & (rewards <= high + slack)))
        if len(wrong):
            raise UsageError(
                f"her: compute_reward gives {computed[wrong[0]]:g} for a step whose reward was "
                f"{rewards[wrong[0]]:g}. It must give the whole reward, from the goals and the "
                "numbers in info, and no wrapper may change that"
            )
        if ended.any() and not self._ends and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "her: the env has no compute_terminated, so its episodes are taken to end alike "
                "for every goal. If reaching the goal ends them, add that function",
                stacklevel=2,
            )
        # What the goal does not explain, such as a fall, ends the episode for any goal.
        failed = ended & (self._ends(achieved, desired, infos) == 0) if self._ends else ended

        def outcomes(steps: Indices, goals: Floats) -> tuple[Doubles, Flags]:
            given = achieved[steps], goals, infos[steps]
            if not np.isfinite(earned := self._reward(*given)).all():
                raise UsageError(
                    "her: compute_reward gives NaN or infinity for a goal that was reached"
                )
            return earned, failed[steps] | (self._ends(*given) != 0 if self._ends else False)

        return outcomes
