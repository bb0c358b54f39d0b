"""A trained actor as a policy: its graph, and its contract."""

import json
from collections.abc import Collection
from importlib.metadata import version

import numpy as np
import onnx

from td3_serve._errors import UsageError
from td3_serve._observation import Floats
from td3_train._envs.arguments import EnvArguments
from td3_train._envs.make import short_name
from td3_train._exporters.contract import ContractDraft, seal
from td3_train._exporters.graph import GraphBuilder
from td3_train._exporters.safety import Safety
from td3_train._spaces import round_inward
from td3_train._trained import TrainedActor

_SAMPLES = 256


def _bounds(actor: TrainedActor) -> tuple[Floats, Floats]:
    actions = actor.interface.actions
    low, high = round_inward(actions.low, actions.high, np.float32)
    for i in np.flatnonzero(low > high):
        raise UsageError(
            f"no float32 lies within action {i}'s bounds, {actions.low[i]} to {actions.high[i]}"
        )
    return low, high


def _graph(actor: TrainedActor) -> onnx.ModelProto:
    """The state is: a flag and the last frames, if there is a history; then the previous action."""
    config, actions = actor.config, actor.interface.actions
    size, past = actor.interface.observations.size, config.history - 1
    frames_end = 1 + past * size if past else 0
    state_size = frames_end + (actions.size if config.previous_action else 0)
    graph = GraphBuilder()

    frames = "obs"
    if config.normalize_observations:
        # Not folded into the first layer: with a large mean and a small spread, float32 cancels.
        mean, deviation = actor.statistics.normalizer()
        frames = graph.node("Div", graph.node("Sub", frames, mean), deviation)
        frames = graph.clip(frames, -config.observation_clip, config.observation_clip)
    state = []
    if past:
        # After a reset the flag and the stored frames are zero, so this repeats the first frame.
        started = graph.columns("state_in", 0, 1)
        filling = graph.node("Mul", graph.node("Sub", 1, started), frames)
        stored = graph.node(
            "Add", graph.columns("state_in", 1, frames_end), graph.join([filling] * past)
        )
        frames = graph.join([stored, frames])
        state += [graph.node("Max", started, 1), graph.columns(frames, size, config.history * size)]
    previous = [graph.columns("state_in", frames_end, state_size)] if config.previous_action else []

    x = graph.join([frames, *previous])
    for depth, (weight, bias) in enumerate(actor.network.layers):
        if depth:
            x = graph.activate(x, config.actor_activation)
        x = graph.node(
            "Gemm", x, weight.detach().cpu().numpy(), bias.detach().cpu().numpy(), transB=1
        )
    unit = graph.node("Tanh", x)

    scaled = graph.node("Add", graph.node("Mul", unit, actions.half_range), actions.middle)
    graph.clip(scaled, *_bounds(actor), output="actions")
    if state_size:
        graph.join(state + ([unit] if config.previous_action else []), output="state_out")
    return graph.model(size, actions.size, state_size)


def _typical_observations(actor: TrainedActor) -> Floats:
    """Spread like those seen in training. Corners of their range would only saturate the tanh."""
    statistics = actor.statistics
    mean, deviation = statistics.normalizer()
    rows = mean + deviation * np.random.default_rng(0).standard_normal((_SAMPLES, mean.size))
    inside = np.clip(rows, statistics.low, statistics.high) if statistics.count[0] > 1 else rows
    return inside.astype(np.float32)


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
    if config.normalize_observations:
        source["normalizer"] = "in the graph"
    if checkpoint:
        source["checkpoint"] = checkpoint
    source |= EnvArguments(config.env_kwargs).entries()  # `seal` takes the secrets out
    if actor.interface.wrappers:
        source["wrappers"] = json.dumps(actor.interface.wrappers)
    return source


def actor_policy(
    actor: TrainedActor, checkpoint: str | None = None, keep: Collection[str] = ()
) -> onnx.ModelProto:
    """The check actions come from training's own code in float64, not from the graph."""
    interface, statistics = actor.interface, actor.statistics
    observations = _typical_observations(actor)
    exact = actor.in_float64().controller()
    draft = ContractDraft(
        observation_names=interface.observations.names,
        observation_terms=interface.observations.terms,
        observation_range=(statistics.low, statistics.high) if statistics.count[0] else None,
        action_names=interface.actions.names,
        action_bounds=_bounds(actor),
        safe_action=interface.actions.safe(actor.config),
        period=interface.period,
        source=_source(actor, checkpoint),
        safety=Safety(action_kinds=interface.actions.kinds),
    )
    actions = np.array([exact(row.astype(np.float64)) for row in observations])
    return seal(
        _graph(actor),
        draft,
        observations,
        actions,
        min(max(8, actor.config.history + 2), _SAMPLES),
        keep,
    )
