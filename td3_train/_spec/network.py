"""A policy on its way from a source file to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._envs.actions import round_inward
from td3_train._envs.spaces import LARGEST_BOUND
from td3_train._exporters import walk
from td3_train._exporters.contract import ContractDraft, port_sizes
from td3_train._exporters.graph import GraphBuilder, is_batched

Bounds = tuple[Doubles, Doubles]
# One episode: each call is the next step.
Controller = Callable[[Doubles], Doubles]


@dataclass(frozen=True)
class Network:
    """`model` has our ports. `reference` computes the same from the source, without that graph."""

    model: onnx.ModelProto
    reference: Callable[[], Controller]
    draft: ContractDraft = field(default_factory=ContractDraft)
    # The source's own, which are kept.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The centre and spread of ordinary observations, where something hints at them.
    typical: tuple[Doubles, Doubles] | None = None

    @property
    def observation_size(self) -> int:
        return port_sizes(self.model)["obs"]

    @property
    def action_size(self) -> int:
        return port_sizes(self.model)["actions"]

    @property
    def state_size(self) -> int:
        return port_sizes(self.model).get("state_in", 0)

    def noting(self, **source: str) -> "Network":
        return replace(self, draft=replace(self.draft, source={**self.draft.source, **source}))

    def run_in(
        self, graph: GraphBuilder, obs: str, state: str = "state_in"
    ) -> tuple[str, list[str]]:
        """Add it to a larger graph. Returns the action, and the next state if there is one."""
        outputs = graph.embed(self.model, {"obs": obs, "state_in": state})
        return outputs["actions"], [outputs["state_out"]] if self.state_size else []

    def wrapped(self, graph: GraphBuilder, action: str, state: list[str]) -> onnx.ModelProto:
        """The larger graph as a model with the same ports."""
        return finish(
            graph,
            action,
            state,
            (self.observation_size, self.action_size, self.state_size),
            is_batched(self.model),
        )


def finish(
    graph: GraphBuilder, action: str, state: list[str], sizes: tuple[int, int, int], batched: bool
) -> onnx.ModelProto:
    """Name the outputs. `sizes` are those of observation, action and state."""
    for port, value in [
        ("actions", action),
        *([("state_out", graph.join(state))] if state else []),
    ]:
        writers = [node for node in graph.nodes if value in node.output]
        read = any(value in node.input or any(walk.subgraphs(node)) for node in graph.nodes)
        if writers and not read and [action, *state].count(value) <= 1:
            writers[0].output[list(writers[0].output).index(value)] = port
        else:
            graph.node("Identity", value, output=port)
    return graph.model(*sizes, batched)


def open_ended(low: Doubles, high: Doubles) -> Bounds:
    """With infinity for the placeholders that stand for it."""
    return np.where(low <= -LARGEST_BOUND, -np.inf, low), np.where(
        high >= LARGEST_BOUND, np.inf, high
    )


def bounded(network: Network, bounds: Bounds | None, enforce: bool = False) -> Network:
    """Clipped to `bounds` too. Unless `enforce` is set, the graph keeps to its draft's already."""
    if bounds is None or not np.isfinite(bounds := open_ended(*bounds)).any():
        return network
    low, high = round_inward(*bounds, np.float32)
    if known := network.draft.action_bounds:
        low, high = np.maximum(low, known[0]), np.minimum(high, known[1])
        if not enforce and np.array_equal([low, high], known):
            return network
    for i in np.flatnonzero(low > high):
        raise UsageError(f"the bounds of action {i} leave no room: {low[i]:g} is above {high[i]:g}")
    graph = GraphBuilder()
    action, state = network.run_in(graph, "obs")

    def reference() -> Controller:
        inner = network.reference()
        return lambda obs: np.clip(inner(obs), low, high)

    return replace(
        network,
        model=network.wrapped(graph, graph.clip(action, low, high), state),
        reference=reference,
        draft=replace(network.draft, action_bounds=(low, high)),
    )


def scaled(network: Network, scale: Doubles, offset: Doubles) -> Network:
    """offset + scale * action. It has no bounds, until it is given new ones."""
    graph = GraphBuilder()
    action, state = network.run_in(graph, "obs")
    action = graph.node("Add", graph.node("Mul", action, scale), offset)

    def reference() -> Controller:
        inner = network.reference()
        return lambda obs: offset + scale * inner(obs)

    return replace(
        network,
        model=network.wrapped(graph, action, state),
        reference=reference,
        draft=replace(network.draft, action_bounds=None),
    )


def rescaled(network: Network, bounds: Bounds) -> Network:
    """-1 and 1 become the bounds, and what lies beyond them is clipped."""
    low, high = bounds
    if not ((low == -1).all() and (high == 1).all()):
        network = scaled(network, (high - low) / 2, (high + low) / 2)
    return bounded(network, bounds)
