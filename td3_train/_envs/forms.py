"""The forms that an env comes in: gymnasium's two, and simulators that only resemble them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from td3_serve._shared.errors import UsageError

# Or any object with their methods that says `is_vector_env`, as Isaac Lab's and mjlab's do.
AnyEnv: TypeAlias = "gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]"


def attribute(env: AnyEnv, name: str) -> Any:
    """From the outermost wrapper that has it, or the env's metadata; None if there is none."""
    layer: Any = env
    while not hasattr(layer, name) and isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        layer = layer.env
    for owner in (layer, getattr(layer, "unwrapped", None)):
        if hasattr(owner, name):
            return getattr(owner, name)
    # Asking a worker process for an attribute that it lacks would end it.
    has_members = isinstance(layer, SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)
    if has_members and layer.call("has_wrapper_attr", name)[0]:
        return layer.call(name)[0]
    return getattr(env, "metadata", {}).get(name)


def is_vector(env: Any) -> bool:
    return isinstance(env, VectorEnv) or attribute(env, "is_vector_env") is True


def is_env(env: Any) -> bool:
    is_object = hasattr(env, "step") and not isinstance(env, type)
    return is_object and (isinstance(env, gymnasium.Env) or is_vector(env))


def env_count(envs: Sequence[AnyEnv]) -> int:
    """Of one vector env, or of single ones."""
    return int(attribute(envs[0], "num_envs")) if is_vector(envs[0]) else len(envs)


def is_one_per_process(env: AnyEnv) -> bool:
    """Such a simulator cannot be made a second time, for evaluation."""
    return is_vector(env) and not isinstance(env, VectorEnv)


def as_gymnasium_space(space: Any) -> Any:
    """mjlab has space classes of its own."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict(
            [(name, as_gymnasium_space(part)) for name, part in space.spaces.items()]
        )
    if not all(hasattr(space, name) for name in ("low", "high", "shape")):
        raise UsageError(f"the env has {space!r} for a space; td3 needs Box, Dict or Tuple")
    low, high = (np.full(space.shape, end, np.float32) for end in (space.low, space.high))
    return spaces.Box(low, high)


def single_spaces(env: AnyEnv) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observation and action space of one env, also within a vector env."""
    is_batched = attribute(env, "single_action_space") is not None
    if is_batched and not is_vector(env) and (attribute(env, "num_envs") or 1) > 1:
        raise UsageError(
            "the env has several in it (num_envs), but is no vector env. Wrap ManiSkill's in "
            "ManiSkillVectorEnv. One that resets its envs itself needs is_vector_env = True"
        )
    prefix = "single_" if is_vector(env) else ""
    observations, actions = (
        attribute(env, f"{prefix}{n}_space") for n in ("observation", "action")
    )
    return as_gymnasium_space(observations), as_gymnasium_space(actions)


def autoreset_mode(env: Any) -> AutoresetMode:
    """That of the outermost wrapper which changes it, or else the env's own."""
    if any(getattr(each, "auto_reset", True) is False for each in (env, attribute(env, "cfg"))):
        raise UsageError("the env does not reset its episodes itself. Give it auto_reset=True")
    if attribute(env, "is_async") is True:
        raise UsageError("the env answers for only some of its envs. Leave out its batch_size")
    key = "autoreset_mode"
    while isinstance(env, VectorWrapper) and env.metadata.get(key) == env.env.metadata.get(key):
        env = env.env
    # The attribute comes first: some gymnasium versions share `metadata` between vector envs.
    own = None if isinstance(env, VectorWrapper) else getattr(env, key, None)
    metadata = getattr(env, "metadata", {})
    is_inherited = metadata is gymnasium.Env.metadata and not isinstance(env, VectorEnv)
    mode = own or (None if is_inherited else metadata.get(key))
    if mode is None and isinstance(env, VectorEnv):
        raise UsageError(
            "the vector env does not say how it resets, so its episodes' ends cannot be read. "
            "Set its metadata['autoreset_mode']"
        )
    return AutoresetMode(mode or AutoresetMode.SAME_STEP)


def share_a_robot(first: AnyEnv, second: AnyEnv) -> bool:
    """Whether a reset of one resets the other, since one object lies beneath both."""

    def robots(env: AnyEnv) -> set[int]:
        inner = getattr(env, "unwrapped", env)
        members = inner.envs if isinstance(inner, SyncVectorEnv) else [inner]
        return {id(getattr(each, "unwrapped", each)) for each in members}

    return not robots(first).isdisjoint(robots(second))
