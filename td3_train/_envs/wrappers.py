"""Wrappers that stand between a policy and the unwrapped env.

A robot has none of them. So those whose work the learner does itself are taken off, affine ones go
into its graph, and any other that changes observations or actions is named. Nothing is taken from
beneath one that stays and may build on it, so the env behaves as given.
"""

import copy
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorRewardWrapper,
    VectorWrapper,
)

from td3_serve._shared.observation import Doubles
from td3_train._envs.forms import AnyEnv
from td3_train._envs.taps import Copying, tapped, unnormalized

# gymnasium's own, by name: its single and vector wrappers share their names.
_ABSORBED = {"NormalizeObservation": "obs", "RescaleAction": "action", "ClipAction": "action"}
_HARMLESS = frozenset(
    {
        *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "DictInfoToList"),
        *("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection"),
        *("NormalizeReward", "ClipReward", "TransformReward", "AddWhiteNoise", "ObstructView"),
    }
)


@dataclass
class Unwrapping:
    """The env to train on, and what was found around it."""

    env: AnyEnv
    normalizes: bool = False
    # Of the normalised observations.
    clip: float | None = None
    # Outermost first.
    remaining: list[str] = field(default_factory=list)
    # From a step's rewards, those beneath NormalizeReward. None if there is no such wrapper.
    own_rewards: Callable[[Any], Doubles] | None = None
    # Each raises if an affine wrapper's numbers have changed.
    checks: list[Callable[[], None]] = field(default_factory=list)


def _is_gymnasiums(wrapper: Any) -> bool:
    return bool(type(wrapper).__module__.startswith(wrappers.__name__))


def touches(wrapper: Any) -> set[str]:
    """What a wrapper changes, or may: nothing shows what a `step` of its own does."""
    kind = type(wrapper)
    if isinstance(wrapper, gymnasium.RewardWrapper | VectorRewardWrapper) or (
        _is_gymnasiums(wrapper) and kind.__name__ in _HARMLESS
    ):
        return set()
    if isinstance(
        wrapper, gymnasium.ObservationWrapper | gymnasium.vector.VectorObservationWrapper
    ):
        return {"obs"}
    if isinstance(wrapper, gymnasium.ActionWrapper | gymnasium.vector.VectorActionWrapper):
        return {"action"}
    base = VectorWrapper if isinstance(wrapper, VectorWrapper) else gymnasium.Wrapper
    return set() if kind.step is base.step and kind.reset is base.reset else {"obs", "action"}


def _is(wrapper: Any, name: str) -> bool:
    return _is_gymnasiums(wrapper) and type(wrapper).__name__ == name


def _clip_of_normalized(wrapper: Any) -> float | None:
    """The limit, if this TransformObservation only clips a NormalizeObservation."""
    if not (_is(wrapper, "TransformObservation") and _is(wrapper.env, "NormalizeObservation")):
        return None
    shape = wrapper.env.observation_space.shape
    try:
        limit = float(np.max(wrapper.func(np.full(shape, 1e30))))
        draws = np.random.default_rng(0).standard_normal((40, *shape))
        probes = [
            draw * scale for draw, scale in zip(draws, np.geomspace(1e-3, 1e6, 40), strict=True)
        ]
        is_clip = all(np.array_equal(wrapper.func(x.copy()), x.clip(-limit, limit)) for x in probes)
    except Exception:  # the user's function, on input that it may not expect
        return None
    return limit if is_clip and 0 < limit < 1e30 else None


def _copy(env: Any) -> Any:
    """It lives as long as `env`, since gymnasium 1.1 closes a vector env that is collected."""
    copied = copy.copy(env)
    if isinstance(env, VectorEnv):
        weakref.finalize(env, lambda _: None, copied)
    return copied


def names_inside(env: AsyncVectorEnv) -> list[str]:
    """Of the wrappers that are out of reach in other processes."""
    names = env.call("__str__")[0].rstrip(">").split("<")[1:]  # "<Outer<Inner<Env instance>>>"
    return list(names[: -2 if env.call("spec")[0] else -1])


def _in_this_process(env: AsyncVectorEnv) -> SyncVectorEnv:
    """The same envs, made anew where wrappers can be taken off. They are closed after `env`."""
    made = SyncVectorEnv(
        env.env_fns, observation_mode="different", autoreset_mode=env.autoreset_mode
    )
    weakref.finalize(env, made.close)
    return made


@dataclass
class _Stripper:
    """The caller's own objects are never changed: a wrapper that needs a new inside is copied."""

    found: Unwrapping
    # The wrappers that stayed when a run began, if this env is for that run.
    kept: Collection[str] | None
    # Those still to come whose work a policy file does, outermost first.
    in_graph: list[str]
    is_affine: Callable[[Any], bool]

    def strip(self, env: Any, blocked: frozenset[str]) -> Any:
        """`blocked` has the sides, "obs" and "action", that an outer wrapper touches."""
        found, name = self.found, type(env).__name__
        if isinstance(env, SyncVectorEnv):
            return self._strip_each(env, blocked)
        if isinstance(env, AsyncVectorEnv):
            names = names_inside(env)
            if set(names) & set(self.in_graph):
                return self._strip_each(_in_this_process(env), blocked | {"obs", "action"})
            found.remaining += [name for name in names if name not in _HARMLESS]
            found.own_rewards = (
                unnormalized(env) if "NormalizeReward" in names else found.own_rewards
            )
            return env
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            return env

        if name in self.in_graph and self.is_affine(env):
            self.in_graph.remove(name)
            return self.strip(env.env, blocked | touches(env))
        was_taken_off = self.kept is not None and name not in self.kept
        was_kept = "NormalizeObservation" in (self.kept or ())
        if "obs" not in blocked and not was_kept and (limit := _clip_of_normalized(env)):
            found.clip = limit
            return self.strip(env.env, blocked)
        if (
            _is_gymnasiums(env)
            and name in _ABSORBED
            and (was_taken_off or _ABSORBED[name] not in blocked)
        ):
            found.normalizes |= name == "NormalizeObservation"
            return self.strip(env.env, blocked)
        if touches(env):
            found.remaining.append(name)
        inside = self.strip(env.env, blocked | touches(env))
        if _is(env, "NormalizeReward") and not found.own_rewards:
            inside, found.own_rewards = tapped(inside)
        return env if inside is env.env else self._relinked(env, inside)

    def _relinked(self, wrapper: Any, inside: Any) -> Any:
        relinked = _copy(wrapper)
        relinked.env = inside
        # A wrapper that copied the spaces beneath it must show the new ones.
        for space in ("observation_space", "action_space"):
            for name in (space, f"single_{space}"):
                if hasattr(wrapper, name) and getattr(wrapper, name) == getattr(wrapper.env, name):
                    setattr(relinked, name, getattr(inside, name))
        return relinked

    def _members(self, env: SyncVectorEnv, blocked: frozenset[str]) -> list[Unwrapping]:
        return [
            _unwrap(each, self.kept, blocked, self.in_graph, self.is_affine) for each in env.envs
        ]

    def _strip_each(self, env: SyncVectorEnv, blocked: frozenset[str]) -> SyncVectorEnv:
        # Wrappers may be all that gives the envs one action space, which they need.
        members, found = self._members(env, blocked), self.found
        if any(each.env.action_space != members[0].env.action_space for each in members):
            members = self._members(env, blocked | {"action"})
        found.normalizes |= any(each.normalizes for each in members)
        found.clip = found.clip or members[0].clip
        found.remaining += [name for each in members for name in each.remaining]
        if any(each.own_rewards for each in members):
            sources = [each.own_rewards or np.asarray for each in members]
            found.own_rewards = lambda rewards: np.concatenate(
                [source([reward]) for source, reward in zip(sources, rewards, strict=True)]
            )
        inner: list[Any] = [each.env for each in members]
        if env.autoreset_mode == AutoresetMode.SAME_STEP:
            inner = list(map(Copying, inner))
        if all(new is old for new, old in zip(inner, env.envs, strict=True)):
            return env
        are_alike = all(each.observation_space == inner[0].observation_space for each in inner)
        makers: list[Any] = [lambda each=each: each for each in inner]
        rebuilt: SyncVectorEnv = _copy(
            env
        )  # of the same class, and with what the user has set on it
        SyncVectorEnv.__init__(
            rebuilt,
            makers,
            observation_mode="same" if are_alike else "different",
            autoreset_mode=env.autoreset_mode,
        )
        rebuilt.metadata = env.metadata
        return rebuilt


def _unwrap(
    env: AnyEnv,
    kept: Collection[str] | None,
    blocked: frozenset[str],
    in_graph: Sequence[str] = (),
    is_affine: Callable[[Any], bool] = bool,
) -> Unwrapping:
    found = Unwrapping(env)
    found.env = _Stripper(found, kept, list(in_graph), is_affine).strip(env, blocked)
    found.remaining = list(dict.fromkeys(found.remaining))
    return found


def unwrap(env: AnyEnv, kept: Collection[str] | None = None) -> Unwrapping:
    """With the wrappers that a run has `kept`, the env is as that run's actor knows it."""
    return _unwrap(env, kept, frozenset())


def unwrap_further(
    env: AnyEnv, kept: Collection[str], in_graph: Sequence[str], is_affine: Callable[[Any], bool]
) -> Unwrapping:
    """Also without one affine wrapper for each name `in_graph`."""
    return _unwrap(env, kept, frozenset(), in_graph, is_affine)


def as_given(env: AnyEnv) -> Unwrapping:
    """For a policy that was trained elsewhere: no wrapper is taken off."""
    return _unwrap(env, None, frozenset({"obs", "action"}))
