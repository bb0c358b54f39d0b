"""The affine wrappers next to the actor. Training keeps them, and the export does their work."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import VectorizeTransformAction, VectorizeTransformObservation

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._config.schema import Config
from td3_train._envs.actions import Actions
from td3_train._envs.affine import ROUNDING, Affine
from td3_train._envs.forms import AnyEnv
from td3_train._envs.interface import Interface, stored_bounds
from td3_train._envs.probing import WrapperMethod, affine_map
from td3_train._envs.spaces import Observations, bounds_of
from td3_train._envs.terms import terms_of
from td3_train._envs.wrappers import Unwrapping, names_inside, touches, unwrap_further

# For each side: the classes that change only that, and the method that does it.
_KINDS: dict[str, dict[Any, str]] = {
    "obs": {
        gymnasium.ObservationWrapper: "observation",
        VectorizeTransformObservation: "observation",
        vector.VectorObservationWrapper: "observations",
    },
    "action": {
        gymnasium.ActionWrapper: "action",
        VectorizeTransformAction: "action",
        vector.VectorActionWrapper: "actions",
    },
}
# The most of the actor's unit that may be lost by giving the policy float32.
_COARSEST = 0.01


@dataclass(frozen=True)
class WrapperChain:
    """Affine wrappers, from the outermost on, with the map of them all."""

    names: tuple[str, ...]
    map: Affine
    beneath: Any
    space: gymnasium.Space[Any]
    layers: tuple[WrapperMethod, ...]


def _space(env: Any, side: str) -> Any:
    name = "observation_space" if side == "obs" else "action_space"
    return getattr(env, f"single_{name}" if isinstance(env, vector.VectorEnv) else name)


def _subclass_names(kind: type) -> set[str]:
    return {kind.__name__}.union(*map(_subclass_names, kind.__subclasses__()))


def _members(env: Any) -> Iterator[Any]:
    """Of a vector env. Those in other processes are made once more, and closed at once."""
    if isinstance(env, SyncVectorEnv):
        yield from env.envs
    elif isinstance(env, AsyncVectorEnv):
        known = _subclass_names(gymnasium.ObservationWrapper) | _subclass_names(
            gymnasium.ActionWrapper
        )
        for make in env.env_fns if known & set(names_inside(env)) else ():
            (member := make()).close()
            yield member


def _stacks(env: Any) -> list[list[Any]]:
    """For each env in it: its wrappers from the outermost on, and then the env itself."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return [[env, *stack] for stack in _stacks(env.env)]
    with suppress(Exception):  # an env may refuse to be made twice
        return [[env, *stack] for member in _members(env) for stack in _stacks(member)] or [[env]]
    return [[env]]


def _wrappers(stack: Sequence[Any], side: str) -> list[Any]:
    """Those that may change this side."""
    are_wrappers = (each for each in stack if isinstance(each, gymnasium.Wrapper | VectorWrapper))
    return [each for each in are_wrappers if side in touches(each)]


def _layer(wrapper: Any, side: str, stack: Sequence[Any]) -> WrapperMethod | None:
    """None if it has a `step` or a `reset` of its own, which may do anything."""
    kind = next((kind for kind in _KINDS[side] if isinstance(wrapper, kind)), None)
    if not kind or any(
        getattr(type(wrapper), n) is not getattr(kind, n) for n in ("step", "reset")
    ):
        return None
    worker, method = wrapper, _KINDS[side][kind]
    if kind in (VectorizeTransformObservation, VectorizeTransformAction):
        if getattr(type(wrapper), f"{method}s") is not getattr(kind, f"{method}s"):
            return None
        worker = wrapper.wrapper
    inner, outer = _space(wrapper.env, side), _space(wrapper, side)
    held = [stack[-1], *filter(_has_own_step, stack)]
    shared = {id(value) for each in held for value in getattr(each, "__dict__", {}).values()}
    return WrapperMethod(
        worker, method, *((inner, outer) if side == "obs" else (outer, inner)), shared
    )


def _has_own_step(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper | VectorWrapper) and len(touches(layer)) == 2


def _keeps_precision(chain: WrapperChain, seen: Doubles) -> bool:
    """A policy takes float32, so a float64 count must lose a large offset before that."""
    is_bounded = np.isfinite(seen).all(0)
    low, high = np.where(is_bounded, seen, [[-1], [1]])
    is_wide = [t.dtype != "float32" for t, _ in terms_of(chain.space) for _ in range(t.size)]
    usual = np.abs(chain.map.inverse((low + high) / 2)).astype(np.float32)
    lost = chain.map.magnified(np.spacing(usual) / 2 * np.array(is_wide))
    return bool((lost <= _COARSEST * (high - low) / 2).all())


def _chains(stack: Sequence[Any], side: str, actions: Actions) -> list[WrapperChain]:
    """Ever longer ones."""
    chains: list[WrapperChain] = []
    bounds = np.array([actions.low, actions.high])
    for wrapper in _wrappers(stack, side):
        last = chains[-1] if chains else None
        domain = None if side == "obs" else np.array(last.map.image(*bounds)) if last else bounds
        if not ((layer := _layer(wrapper, side, stack)) and (found := affine_map(layer, domain))):
            break
        if last:
            found = last.map.after(found) if side == "obs" else found.after(last.map)
        names, layers = (last.names, last.layers) if last else ((), ())
        space = _space(wrapper.env, side)
        chain = WrapperChain(
            (*names, type(wrapper).__name__), found, wrapper.env, space, (*layers, layer)
        )
        try:
            Observations.of(space) if side == "obs" else Actions.of(space)
        except UsageError:
            break
        # Logged actions have to be traced back.
        if not (
            found.is_recoverable.all()
            if side == "action"
            else _keeps_precision(chain, bounds_of(_space(stack[0], side)))
        ):
            break
        chains.append(chain)
    return chains


def _expect_as_probed(name: str, layer: WrapperMethod, fingerprint: str) -> None:
    if layer.isolated().fingerprint != fingerprint:
        raise UsageError(
            f"the numbers of the wrapper {name} have changed, but the policy's graph would have "
            "those of the start. To leave its work to the robot's code, give it a `reset` method "
            "of its own, and start a new run"
        )


def _common_chain(
    stacks: Sequence[Sequence[Any]], side: str, actions: Actions
) -> tuple[WrapperChain | None, list[Callable[[], None]]]:
    """The longest that all envs have alike, and checks that it stays so."""
    common = _chains(stacks[0], side, actions)
    for stack in stacks[1:]:
        if not common or _wrappers(stack, side) == _wrappers(stacks[0], side):
            continue
        own = _chains(stack, side, actions)
        are_alike = [
            a.names == b.names and a.map.is_like(b.map) for a, b in zip(common, own, strict=False)
        ]
        common = common[: [*are_alike, False].index(False)]
    if not common:
        return None, []
    pairs = zip(common[-1].names, common[-1].layers, strict=True)
    return common[-1], [
        partial(_expect_as_probed, name, layer, layer.isolated().fingerprint)
        for name, layer in pairs
    ]


def _unfolded(
    remaining: Sequence[str], stacks: Sequence[Sequence[Any]], *chains: WrapperChain | None
) -> list[str]:
    """Two wrappers may share a name."""
    folded_names = {name for chain in chains if chain for name in chain.names}
    others = {
        type(wrapper).__name__
        for stack in stacks
        for side, chain in zip(_KINDS, chains, strict=True)
        for wrapper in _wrappers(stack, side)[len(chain.names) if chain else 0 :]
    }
    return [name for name in remaining if name in others or name not in folded_names]


def _needed_terms(
    interface: Interface, chain: WrapperChain, seen: Observations
) -> tuple[str, ...] | None:
    """Of those beneath the wrappers. A robot need not give a term that they leave out."""
    whole, inputs = Observations.of(chain.space), chain.map.inputs_of(interface.columns(seen))
    return tuple(term for term in whole.places if inputs & set(whole.columns([term]))) or None


def _actions_beneath(chain: WrapperChain, actions: Actions) -> Actions:
    own, ends = Actions.of(chain.space), np.array([actions.low, actions.high])
    declared, reached = np.array([own.low, own.high]), np.array(chain.map.image(*ends))
    slack = ROUNDING * np.abs(reached).max(0)
    low, high = np.where(np.abs(declared - reached) <= slack, declared, reached).tolist()
    return replace(own, low=tuple(low), high=tuple(high))


def _with_chains(
    interface: Interface,
    unfolded: Sequence[str],
    observed: WrapperChain | None,
    acted: WrapperChain | None,
) -> Interface:
    """With the interface beneath these wrappers."""
    if not (observed or acted):
        return interface
    unwrapped = replace(interface, wrappers=tuple(unfolded))
    if observed:
        unwrapped = replace(
            unwrapped,
            observations=Observations.of(observed.space),
            observation_bounds=stored_bounds(observed.space),
            actor_terms=_needed_terms(interface, observed, interface.actor_observations),
            critic_terms=_needed_terms(interface, observed, interface.stored_observations),
        )
    if acted:
        unwrapped = replace(unwrapped, actions=_actions_beneath(acted, interface.actions))
    return replace(
        interface,
        unwrapped=unwrapped,
        observation_map=observed.map if observed else None,
        action_map=acted.map if acted else None,
        affine_wrappers=tuple(name for chain in (observed, acted) if chain for name in chain.names),
    )


def _is_only_for(wrapped: Collection[int], unwrapped: Collection[int], *settings: Any) -> bool:
    """Whether a list among the settings has an entry for each of the wrapper's elements instead."""
    counts = {len(each) for each in settings if isinstance(each, tuple)}
    return any(count in wrapped and count not in unwrapped for count in counts)


def folded(
    interface: Interface, members: Sequence[Unwrapping], config: Config
) -> tuple[Interface, WrapperChain | None, WrapperChain | None]:
    """With the chains of the observations and the actions. The first member gets their checks."""
    if not interface.wrappers:
        return interface, None, None
    stacks = [stack for member in members for stack in _stacks(member.env)]
    (observed, some), (acted, more) = (
        _common_chain(stacks, side, interface.actions) for side in _KINDS
    )
    both = interface, _with_chains(interface, (), observed, acted).exported
    wrapped, unwrapped = ([each.observations.size, each.actor_observations.size] for each in both)
    if _is_only_for(wrapped, unwrapped, config.observation_names):
        observed, some = None, []
    sizes = [interface.actions.size], [both[1].actions.size]
    lists = (each for each in (config.action_kinds, config.safe_action) if len(each or ()) > 1)
    if _is_only_for(*sizes, config.action_names, *lists):
        acted, more = None, []
    members[0].checks += some + more
    unfolded = _unfolded(interface.wrappers, stacks, observed, acted)
    return _with_chains(interface, unfolded, observed, acted), observed, acted


def beneath(env: AnyEnv, kept: Collection[str], in_graph: Sequence[str]) -> Unwrapping:
    """The env as a policy file knows it, whose graph does the work of the wrappers `in_graph`."""

    def is_affine(wrapper: Any) -> bool:
        """One that adds noise for an evaluation may have the name of one that scales."""
        layer = _layer(wrapper, "obs", [wrapper.unwrapped])
        if "obs" not in touches(wrapper) or (layer and affine_map(layer)):
            return True
        if (name := type(wrapper).__name__) not in kept:
            warnings.warn(
                f"the policy does the work of a {name} itself. The env's is not affine, "
                "so it stays on",
                stacklevel=2,
            )
        return False

    return unwrap_further(env, kept, in_graph, is_affine)
