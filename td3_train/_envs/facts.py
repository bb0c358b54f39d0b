"""What an env says of itself: the names of its elements, its control period, its id."""

import math
import numbers
import warnings

import gymnasium

from td3_train._envs.forms import AnyEnv, attribute, is_vector, single_spaces
from td3_train._envs.interface import EnvFacts
from td3_train._envs.spaces import Actions, Observations
from td3_train._envs.wrappers import Unwrapping


def _period(env: AnyEnv) -> float | None:
    # robosuite and dm_control, Isaac Lab and mjlab, then gymnasium.
    for name in ("control_timestep", "step_dt", "dt"):
        value = attribute(env, name)
        value = value() if callable(value) else value
        if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
            return float(value)
    return None


def _actuator_names(env: AnyEnv, size: int) -> list[str] | None:
    """gymnasium's MuJoCo envs have one action per actuator."""
    if not any(
        kind.__name__ == "MujocoEnv" for kind in type(getattr(env, "unwrapped", env)).__mro__
    ):
        return None
    model = attribute(env, "model")
    names = [model.actuator(i).name for i in range(model.nu)]
    return names if len(names) == size and all(names) else None


def _names(env: AnyEnv, key: str, size: int) -> list[str] | None:
    given = attribute(env, key)
    if given is None:
        return None
    names = [str(name) for name in (given() if callable(given) else given)]
    if len(names) == len(set(names)) == size and all(names):
        return names
    warnings.warn(f"the env's {key} are not {size} distinct names: left out", stacklevel=2)
    return None


def _action_kinds(env: AnyEnv) -> list[str] | None:
    given = attribute(env, "action_kinds")
    return None if given is None else [given] if isinstance(given, str) else list(map(str, given))


def read_facts(found: Unwrapping) -> EnvFacts:
    env = found.env
    observation_space, action_space = single_spaces(env)
    actions, observations = Actions.of(action_space).size, Observations.of(observation_space).size
    return EnvFacts(
        _names(env, "observation_names", observations),
        _names(env, "action_names", actions) or _actuator_names(env, actions),
        _period(env),
        tuple(found.remaining),
        _action_kinds(env),
    )


def outline(env: AnyEnv) -> str:
    """Its class, id and time limit, which tell most envs apart."""
    spec, kind = attribute(env, "spec"), type(getattr(env, "unwrapped", env)).__name__
    return f"{kind} {getattr(spec, 'id', None)} {getattr(spec, 'max_episode_steps', None)}"


def registered_id(found: Unwrapping) -> str | None:
    """The id of an env object, if `gymnasium.make(id)` would give the same env."""
    env = found.env
    spec = None if is_vector(env) or found.remaining else env.spec
    known = gymnasium.registry.get(spec.id) if spec else None
    if spec is None or known is None:
        return None
    kwargs = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    added = {wrapper.name for wrapper in spec.additional_wrappers} - {"RecordEpisodeStatistics"}
    same = repr(kwargs) == repr(known.kwargs) and spec.max_episode_steps == known.max_episode_steps
    return spec.id if same and not added else None
