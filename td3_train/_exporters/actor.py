"""A trained actor as a policy: its graph, and its contract."""

import json
from collections.abc import Collection
from importlib.metadata import version

import numpy as np
import onnx

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles, Floats
from td3_train._actor.actor import Actor, ActorController
from td3_train._actor.trained import TrainedActor
from td3_train._envs.actions import Actions, round_inward
from td3_train._envs.affine import Affine
from td3_train._envs.arguments import EnvArguments
from td3_train._envs.interface import Interface
from td3_train._envs.make import short_name
from td3_train._exporters.contract import ContractDraft, seal
from td3_train._exporters.graph import Build, GraphBuilder
from td3_train._exporters.observed import observed_ranges
from td3_train._exporters.safety import Safety
from td3_train._spec.network import Controller, Network


def _bounds(actions: Actions) -> tuple[Floats, Floats]:
    low, high = round_inward(actions.low, actions.high, np.float32)
    for i in np.flatnonzero(low > high):
        raise UsageError(
            f"no float32 lies within action {i}'s bounds, {actions.low[i]} to {actions.high[i]}"
        )
    return low, high


def _frame(graph: GraphBuilder, actor: Actor, mapping: Affine | None) -> str:
    """The newest observation, as the first layer takes it."""
    size = actor.inputs.observations.size
    normalizer = actor.normalizer and actor.normalizer.picked(range(size))
    frame = mapping.build(graph, "obs") if mapping else "obs"
    if mapping and normalizer:  # a large offset would round the frame, only to be taken off again
        normalizer = normalizer._replace(mean=normalizer.mean - np.array(mapping.offset))
    elif mapping:
        frame = graph.node("Add", frame, mapping.offset)
    return normalizer.build(graph, frame) if normalizer else frame


def _scaled(graph: GraphBuilder, unit: str, interface: Interface) -> str:
    actions = interface.actions
    if not interface.action_map:
        return graph.node("Add", graph.node("Mul", unit, actions.half_range), actions.middle)
    mapping = interface.action_map.around(actions.middle, actions.half_range)
    return graph.node("Add", mapping.build(graph, unit), mapping.offset)


def _graph(actor: Actor, interface: Interface, centre: Doubles) -> onnx.ModelProto:
    """The state is: a flag and the last frames, if there is a history; then the previous action.

    `centre` is an ordinary observation, in float32 numbers.
    """
    inputs, actions, build = actor.inputs, interface.exported.actions, Build()
    graph, size, past = build.graph, inputs.observations.size, inputs.frames - 1
    frames_end = 1 + past * size if past else 0
    state_size = frames_end + inputs.action_size

    # Every frame has the same normaliser, so the state holds them normalised.
    frames = _frame(graph, actor, interface.actor_map and interface.actor_map.around(centre))
    state = []
    if past:
        # After a reset the flag and the stored frames are zero, so this repeats the first frame.
        started = graph.columns("state_in", 0, 1)
        filling = graph.node("Mul", graph.node("Sub", 1, started), frames)
        stored = graph.node(
            "Add", graph.columns("state_in", 1, frames_end), graph.join([filling] * past)
        )
        frames = graph.join([stored, frames])
        state += [graph.node("Max", started, 1), graph.columns(frames, size, inputs.frames * size)]
    previous = [graph.columns("state_in", frames_end, state_size)] if inputs.action_size else []

    unit, width = graph.join([frames, *previous]), inputs.size
    for layer in actor.layers:
        unit, width = layer.build(build, unit, width), getattr(layer, "gives", width)

    graph.clip(_scaled(graph, unit, interface), *_bounds(actions), output="actions")
    if state_size:
        graph.join(state + ([unit] if inputs.action_size else []), output="state_out")
    return graph.model(len(centre), actions.size, state_size)


def _source(actor: TrainedActor, checkpoint: str | None) -> dict[str, str]:
    config = actor.config
    source = {
        "td3_version": version("td3"),
        "algorithm": "td3",
        "preset": config.preset,
        "env": short_name(config.env) if config.env else "unknown",
        "seed": str(config.seed),
        "steps": str(actor.steps),
        "actor": actor.which,
    }
    if actor.scaling.scaled.any():
        source["normalizer"] = "in the graph"
    if actor.time_limit:
        source["max_episode_steps"] = str(actor.time_limit)
    if checkpoint:
        source["checkpoint"] = checkpoint
    source |= EnvArguments(config.env_kwargs).entries()  # `seal` takes the secrets out
    if wrappers := actor.interface.exported.wrappers:
        source["wrappers"] = json.dumps(wrappers)
    if wrappers := actor.interface.affine_wrappers:
        source["wrappers_in_graph"] = json.dumps(wrappers)
    return source


def typical_observations(actor: TrainedActor) -> Floats:
    observations, mapping = actor.typical_observations, actor.interface.actor_map
    return mapping.inverse(observations).astype(np.float32) if mapping else observations


def actor_graph(actor: TrainedActor) -> onnx.ModelProto:
    if "NormalizeObservation" in (wrappers := actor.interface.wrappers):
        raise UsageError(
            "this actor learnt from the env's NormalizeObservation, whose statistics the run "
            f"lacks: td3 could not take it over among {listing(wrappers)}. Train without that "
            "wrapper, and set normalize_observations"
        )
    centre = np.median(typical_observations(actor), axis=0).astype(np.float64)
    return _graph(actor.actor, actor.interface, centre)


def plain_network(
    actor: Actor,
    interface: Interface,
    model: onnx.ModelProto | None = None,
    draft: ContractDraft | None = None,
) -> Network:
    """Without a spec. Its graph and its draft are the barest, unless they are given."""
    exported, one = interface.exported, np.arange(1)

    def reference() -> Controller:
        controller, mapping = ActorController(actor, 1, "float64"), interface.actor_map
        return lambda obs: interface.unwrapped_actions(
            controller(one, mapping(obs[None]) if mapping else obs[None])
        )[0]

    size, terms = exported.actor_observations.size, exported.actor_observations.terms
    return Network(
        model or _graph(actor, interface, np.zeros(size)),
        reference,
        draft or ContractDraft(observation_terms=terms, action_bounds=_bounds(exported.actions)),
    )


def actor_draft(actor: TrainedActor, checkpoint: str | None) -> ContractDraft:
    interface, statistics = actor.interface, actor.scaling.statistics
    size, exported = interface.actor_observations.size, interface.exported
    observed = tuple(actor.usual_range[:, :size])
    extremes = statistics.low[:size], statistics.high[:size]
    ranges = observed_ranges(interface, observed, extremes) if statistics.count[0] else [None] * 3
    return ContractDraft(
        observation_names=exported.actor_observations.names,
        observation_terms=exported.actor_observations.terms,
        observation_range=ranges[0],
        warning_range=ranges[1],
        observation_space=ranges[2],
        action_names=exported.actions.names,
        action_bounds=_bounds(exported.actions),
        safe_action=exported.actions.safe(actor.config),
        period=interface.period,
        source=_source(actor, checkpoint),
        safety=Safety(action_kinds=exported.actions.kinds),
    )


def actor_policy(
    actor: TrainedActor, checkpoint: str | None = None, keep: Collection[str] = ()
) -> onnx.ModelProto:
    """The check actions come from training's own code in float64, not from the graph."""
    model, observations = actor_graph(actor), typical_observations(actor)
    mapping = actor.interface.actor_map
    inputs = mapping(observations) if mapping else observations.astype(np.float64)
    actions = ActorController(actor.actor, 1, "float64").episode(inputs)
    return seal(
        model,
        actor_draft(actor, checkpoint),
        observations,
        actor.interface.unwrapped_actions(actions),
        min(max(8, actor.config.history + 2), len(observations)),
        keep,
    )
