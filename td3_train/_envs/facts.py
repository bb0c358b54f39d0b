"""What an env says of itself: the names of its elements, its control period, its id."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium

from td3_serve._shared.errors import UsageError
from td3_train._config.schema import Config
from td3_train._envs.actions import Actions
from td3_train._envs.declared import DeclaredSpec, spec_as_json
from td3_train._envs.folding import WrapperChain, folded
from td3_train._envs.forms import AnyEnv, attribute, is_vector, single_spaces
from td3_train._envs.interface import EnvFacts, Interface
from td3_train._envs.spaces import Observations
from td3_train._envs.wrappers import Unwrapping


def _period(env: AnyEnv) -> float | None:
    # robosuite and dm_control, Isaac Lab and mjlab, then gymnasium.
    for name in ("control_timestep", "step_dt", "dt"):
        value = _declared(env, name)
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


def _declared(env: AnyEnv, key: str) -> Any:
    given = attribute(env, key)
    return given() if callable(given) else given


def _names(env: AnyEnv, key: str, size: int) -> list[str] | None:
    given = _declared(env, key)
    if given is None:
        return None
    names = [str(name) for name in given]
    if len(names) == len(set(names)) == size and all(names):
        return names
    warnings.warn(f"the env's {key} are not {size} distinct names: left out", stacklevel=2)
    return None


def _action_names(env: AnyEnv, actions: Actions) -> Sequence[str] | None:
    given = _declared(env, "action_names")
    if not (actions.terms or isinstance(given, Mapping)):
        return _names(env, "action_names", actions.size) or _actuator_names(env, actions.size)
    try:
        return actions.described(given, None).names
    except UsageError as error:
        warnings.warn(f"the env's {error}. They are left out", stacklevel=2)
        return actions.names


def action_kinds(env: AnyEnv, actions: Actions) -> Sequence[str] | None:
    """In the space's order."""
    if (given := _declared(env, "action_kinds")) is None:
        return None
    names = isinstance(given, Mapping) and _action_names(env, actions)
    return replace(actions, names=tuple(names) if names else None).described(None, given).kinds


def read_facts(found: Unwrapping) -> EnvFacts:
    """Names and period, to hold a policy's against."""
    env = found.env
    observation_space, action_space = single_spaces(env)
    names = _names(env, "observation_names", Observations.of(observation_space).size)
    return EnvFacts(names, _action_names(env, Actions.of(action_space)), _period(env))


def _facts_beneath(
    env: AnyEnv, observed: WrapperChain | None, acted: WrapperChain | None
) -> EnvFacts:
    """What a wrapper says of its own elements holds beneath it only if it just rescales them."""

    def speaker(chain: WrapperChain | None) -> AnyEnv:
        return env if not chain or chain.map.is_elementwise else chain.beneath

    observation_space, action_space = single_spaces(env)
    size = Observations.of(observed.space if observed else observation_space).size
    actions = Actions.of(acted.space if acted else action_space)
    spec = _declared(env, "policy_spec")
    return EnvFacts(
        _names(speaker(observed), "observation_names", size),
        _action_names(speaker(acted), actions),
        _period(env),
        action_kinds(speaker(acted), actions),
        None if spec is None else DeclaredSpec(spec_as_json(spec, "the env's policy_spec")),
    )


def with_env(
    interface: Interface, members: Sequence[Unwrapping], config: Config, may_fold: bool = True
) -> tuple[Interface, EnvFacts]:
    """With these envs' wrappers, and what the first says of the exported policy's interface."""
    interface = replace(interface, wrappers=tuple(members[0].remaining))
    interface, observed, acted = (
        folded(interface, members, config) if may_fold else (interface, None, None)
    )
    return interface, _facts_beneath(members[0].env, observed, acted)


def described(interface: Interface, facts: EnvFacts, config: Config) -> Interface:
    """The settings overrule the env."""
    facts = replace(facts, observation_names=None) if config.observation_names else facts
    return replace(interface.described_by(facts).described_by(config), spec=facts.spec)


def interface_of(members: Sequence[Unwrapping], config: Config) -> Interface:
    """Of a new run."""
    interface = Interface.of(*single_spaces(members[0].env), config)
    return described(*with_env(interface, members, config), config)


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
