"""Reads the policy to start from, binds it to the env, and checks that the actor equals it."""

import math
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from td3_serve import Policy, _core
from td3_serve._runtime.backends.torchscript_archive import unpack
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles
from td3_train._actor.actor import Actor
from td3_train._actor.layers import Linear
from td3_train._actor.trained import chosen_actor
from td3_train._arrays import Indices
from td3_train._config.schema import Config
from td3_train._config.settings import Settings, is_whole, resolve, validate
from td3_train._envs.interface import Interface
from td3_train._exporters.actor import actor_policy, plain_network
from td3_train._exporters.contract import write_entries
from td3_train._importers.options import Options
from td3_train._importers.torchscript import read_torchscript
from td3_train._init.conversion import as_actor
from td3_train._init.trace import (
    UNKNOWN,
    DenseChain,
    Elements,
    Plan,
    UnrepresentableError,
    elements,
    trace,
)
from td3_train._run.folder import is_training_output
from td3_train._spec.of_run import fitted
from td3_train._spec.processing import processed

_STEPS = 24


def _read_policy(source: Path) -> tuple[Policy, bytes]:
    """A run gives its best actor, without the env's spec."""
    if not is_training_output(source):
        return Policy(source), source.read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "policy.onnx")
        file.write_bytes(actor_policy(chosen_actor(source, None, "main")[1]).SerializeToString())
        return Policy(file), file.read_bytes()


def _plan(policy: Policy, data: bytes) -> Plan:
    contract = policy.contract
    if policy.backend == "torchscript":
        options = Options(input_shape=[f"obs={contract.observation_size}"])
        if contract.state_size:
            shapes = [*options.input_shape, f"state_in={contract.state_size}"]
            options = Options(input_shape=shapes, state=["state_in=output_1"])
        model = read_torchscript(unpack(data), options, {}).model
        write_entries(model, contract.metadata)
        data = model.SerializeToString()
    elif policy.backend != "native":
        raise UnrepresentableError(policy.fallback_reason)
    try:
        return dict(_core.PolicyFile(data).plan())
    except _core.Error as error:
        raise UnrepresentableError(str(error)) from None


def _order(
    what: str, wanted: Sequence[str] | None, given: Sequence[str] | None, size: int
) -> Indices:
    """For each name that is wanted, its place among those given."""
    if not (wanted and given):
        return np.arange(size)
    if set(wanted) == set(given):
        return np.array([given.index(name) for name in wanted])
    if moved := [
        name for name, own in zip(wanted, given, strict=True) if name != own and name in given
    ]:
        raise UsageError(
            f"its {what} are not the env's, and have {listing(moved)} in another place"
        )
    warnings.warn(f"the policy's {what} have other names, and are taken by position", stacklevel=2)
    return np.arange(size)


def _exported_observation(interface: Interface) -> Elements:
    """What the env beneath its wrappers gives, in terms of what the actor sees."""
    if not (mapping := interface.actor_map):
        return elements(np.arange(interface.actor_observations.size))
    if not mapping.sources:
        raise UsageError(f"the env's {listing(interface.affine_wrappers)} mixes observations")
    sources, scales = np.array(mapping.sources), 1 / np.array(mapping.weights)
    found = elements(np.full(len(mapping.centre), UNKNOWN))
    offsets = np.array(mapping.centre)[sources] - scales * mapping.offset
    found[sources] = elements(np.arange(len(sources)), scales, offsets)
    return found


def _episode(policy: Policy) -> tuple[Doubles, Doubles]:
    """Ordinary observations, and the policy's actions for them."""
    contract, random = policy.contract, np.random.default_rng(0)
    rows = contract.check_observations
    if not len(rows):
        rows = random.standard_normal((_STEPS, contract.observation_size), np.float32)
    rows = rows[np.arange(max(len(rows), _STEPS)) % len(rows)]
    state, actions = np.zeros((1, contract.state_size), np.float32), []
    for row in rows:
        action, state = policy(row[None], state)
        actions.append(action[0])
    return rows.astype(float), np.array(actions, float)


def _expect_same_actions(ours: Doubles, theirs: Doubles, contract: _core.Contract) -> None:
    allowed = 1e-4 * abs(theirs).max() + (4 * contract.tolerance if contract.sealed else 1e-5)
    for step, i in np.argwhere(~(abs(ours - theirs) <= allowed))[:1]:
        raise UnrepresentableError(
            f"on step {step + 1} of an episode its action {i} is {theirs[step, i]:.6g}, and the "
            f"nearest actor's {ours[step, i]:.6g}"
        )


def _plain(policy: Policy, plan: Plan, interface: Interface) -> Actor:
    """The policy takes what the env gives, and gives what it takes."""
    contract, env = policy.contract, interface.exported
    sizes = env.actor_observations.size, env.actions.size
    if (contract.observation_size, contract.action_size) != sizes:
        raise UsageError(
            f"it has {contract.observation_size} observations and {contract.action_size} actions, "
            f"and the env {sizes[0]} and {sizes[1]}"
            + ". If it sees only some terms, set actor_observations"
            * bool(env.observations.terms)
        )
    seen = _order(
        "observations", contract.observation_names, env.actor_observations.names, sizes[0]
    )
    given = _order("actions", env.actions.names, contract.action_names, sizes[1])
    observation, size = _exported_observation(interface)[seen], interface.actor_observations.size
    chain = DenseChain.of(plan)
    traced = trace(plan, observation, size, (plan["observation"], plan["action"]))
    actor = as_actor(chain, traced._replace(actions=traced.actions[given]), interface)
    (rows, actions), control = _episode(policy), plain_network(actor, interface).reference()
    ours = np.array([control(row) for row in rows[:, np.argsort(seen)]])
    _expect_same_actions(ours, actions[:, given], contract)
    return actor


def _within_the_spec(policy: Policy, plan: Plan, interface: Interface) -> Actor:
    """The policy has the env's spec around its network.

    The plan does not say where that ends. So each pair of buffers that could be the env's
    observation and action is tried, until the spec around their actor gives the policy's actions.
    """
    assert interface.spec
    spec, chain = (
        fitted(interface.spec.text, interface, "the env's policy_spec")[0],
        DenseChain.of(plan),
    )
    outputs = [plan["observation"], *(step["output"] for step in plan["steps"])]
    first, last = (outputs.index(chain.layers[i]["output"]) for i in (0, -1))
    env, (rows, actions) = interface.exported, _episode(policy)
    for ports in product(
        [each for each in outputs[:first] if plan["sizes"][each] == env.actor_observations.size],
        [each for each in outputs[last:] if plan["sizes"][each] == env.actions.size],
    ):
        with suppress(UnrepresentableError):
            size = interface.actor_observations.size
            actor = as_actor(
                chain, trace(plan, _exported_observation(interface), size, ports), interface
            )
            whole = processed(plain_network(actor, interface), spec, {})
            if (whole.observation_size, whole.action_size) == (rows.shape[1], actions.shape[1]):
                ours = np.array(list(map(whole.reference(), rows)))
                _expect_same_actions(ours, actions, policy.contract)
                return actor
    raise UnrepresentableError("what it does around its network is not the env's policy_spec")


def _starting_actor(source: Path, interface: Interface) -> Actor:
    policy, data = _read_policy(source)
    contract = policy.contract
    try:
        plan, period = _plan(policy, data), interface.period
        if contract.period and period and not math.isclose(contract.period, period, rel_tol=1e-6):
            warnings.warn(
                f"{source} was made for a period of {contract.period:g} s, and the env has "
                f"{period:g} s",
                stacklevel=2,
            )
        if interface.spec and contract.source.get("spec") == "applied":
            return _within_the_spec(policy, plan, interface)
        if contract.source.get("units") == "the spec's":
            raise UsageError(
                "it is in the units of the spec that it was exported with. Give its run, or "
                "declare that spec as the env's policy_spec"
            )
        return _plain(policy, plan, interface)
    except UnrepresentableError as error:
        raise UsageError(f"--init {source}: an actor cannot represent it, since {error}") from None
    except UsageError as error:
        raise UsageError(f"--init {source}: {error}") from None


def _scaling(actor: Actor) -> Settings:
    """The settings that its normaliser contradicts, unless they are so."""
    assert actor.normalizer
    mean, divisor, limit = actor.normalizer
    settings: Settings = (
        {"normalize_observations": True} if mean.any() or (divisor != 1).any() else {}
    )
    clips = np.unique(limit[np.isfinite(limit)])
    return settings | ({"observation_clip": float(f"{clips[0]:.5g}")} if len(clips) == 1 else {})


def adopt(config: Config, given: Settings, interface: Interface) -> tuple[Config, Actor]:
    """The actor of `config.init`, and the config with its shape."""
    assert config.init
    actor = _starting_actor(Path(config.init), interface)
    hidden = tuple(layer.gives for layer in actor.layers[:-2] if isinstance(layer, Linear))
    shape: Settings = {
        "actor_hidden": hidden,
        "actor_activation": actor.layers[1].name if hidden else config.actor_activation,
        "history": actor.inputs.frames,
        "previous_action": actor.inputs.action_size > 0,
    }
    for side in ("low", "high"):
        if (ends := getattr(actor.actions, side)) != getattr(interface.actions, side):
            shape[f"action_{side}"] = ends
    # A run's whole config also lists what nobody chose.
    usual = dict(resolve({"preset": config.preset})) if is_whole(given) else {}
    for name, value in (shape | ({} if interface.is_asymmetric else _scaling(actor))).items():
        if name in given and getattr(config, name) not in (value, usual.get(name), None):
            raise UsageError(f"{name} is {value} in {config.init}, so leave that setting out")
    return validate(config.model_dump() | shape), actor
