"""The graph that makes a network's input of the terms, and keeps their history in the state."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import onnx

from td3_serve import _core
from td3_serve._shared.observation import Doubles
from td3_train._exporters.graph import GraphBuilder, is_batched
from td3_train._spec.network import Network, finish
from td3_train._spec.terms import sources
from td3_train._spec.terms.resolved import Layout, ResolvedTerm, Slot


def _joined(arrays: Iterable[Doubles]) -> Doubles:
    return np.concatenate(list(arrays))


class _Builder:
    def __init__(self, layout: Layout) -> None:
        self.graph, self.layout = GraphBuilder(), layout
        self.state_size = 0
        # For each part of the state, in order: its next value.
        self.next_state: dict[str, str] = {}
        self._started: str | None = None
        # For each clock with a `fill` that its min_command can silence: whether it does.
        self._is_silent: dict[str, str] = {}
        # The values so far, now and before, are the columns of `_pool`.
        self._pool: list[str] = []
        self._slots: list[Slot] = []
        encoders = layout.of_source("network")
        self._taken = layout.policy_slots + [s for e in encoders for s in layout.encoder_slots(e)]

    def remembered(self, size: int) -> str:
        """A new part of the state. It is zero after a reset."""
        self.state_size += size
        part = self.graph.columns("state_in", self.state_size - size, self.state_size)
        self.next_state[part] = part
        return part

    def _is_first_step(self) -> str:
        if self._started is None:
            self._started = self.remembered(1)
            self.next_state[self._started] = self.graph.node("Max", self._started, 1)
        return self.graph.node("Sub", 1, self._started)

    def picked(self, slots: Sequence[Slot]) -> str:
        self._pool = [self.graph.join(self._pool)]
        if list(slots) == self._slots:
            return self._pool[0]
        terms = self.layout.terms
        ends = accumulate((terms[name].size for name, _ in self._slots), initial=0)
        starts = dict(zip(self._slots, ends, strict=False))
        columns = [starts[slot] + i for slot in slots for i in range(terms[slot[0]].size)]
        return self.graph.pick(self._pool[0], columns)

    def _filled(self, past: list[Slot]) -> str | None:
        """What the history holds after a reset. None for zeros."""
        terms = [self.layout.terms[name] for name, _ in past]
        repeats = _joined(np.full(term.size, float(term.fill is None)) for term in terms)
        fixed = _joined(np.zeros(term.size) if term.fill is None else term.fill for term in terms)
        if not (repeats.any() or fixed.any() or self._is_silent):
            return None
        first = self.picked([(name, 0) for name, _ in past])
        if not repeats.all():
            first = self.graph.node("Add", self.graph.node("Mul", first, repeats), fixed)
        for name, is_silent in self._is_silent.items():
            silent = _joined(term.processed(np.zeros(term.size)) for term in terms)
            shift = (silent - fixed) * _joined(np.full(t.size, t.name == name) for t in terms)
            first = self.graph.node("Add", first, self.graph.node("Mul", is_silent, shift))
        return self.graph.node("Mul", self._is_first_step(), first)

    def add(self, raws: Mapping[str, str]) -> None:
        """Adds these terms' values to the pool, with as much of their past as is taken."""
        graph = self.graph
        depths = {name: age for name, age in sorted(self._taken) if name in raws}
        terms = [term for term in self.layout.terms.values() if term.name in depths]
        if not terms:
            return
        frame = graph.join([raws[term.name] for term in terms])
        frame = graph.node("Sub", frame, _joined(term.offset for term in terms))
        low, high = (_joined(term.clip[side] for term in terms) for side in (0, 1))
        frame = graph.clip(frame, low, high) if np.isfinite([low, high]).any() else frame
        self._pool.append(graph.node("Mul", frame, _joined(term.scale for term in terms)))
        self._slots += [(term.name, 0) for term in terms]

        # In the order in which it is taken, so that it moves in long runs.
        direction = -1 if self.layout.history.order == "oldest_first" else 1
        past = [(t.name, age) for t in terms for age in range(1, depths[t.name] + 1)[::direction]]
        if self.layout.history.layout == "by_frame":
            past.sort(key=lambda slot: direction * slot[1])
        if past:
            filled = self._filled(past)
            stored = self.remembered(sum(self.layout.terms[name].size for name, _ in past))
            self._pool.append(graph.node("Add", filled, stored) if filled else stored)
            self._slots += past
            self.next_state[stored] = self.picked([(name, age - 1) for name, age in past])

    def run(self, network: Network, inputs: str) -> str:
        own = self.remembered(network.state_size) if network.state_size else ""
        output, following = network.run_in(self.graph, inputs, own)
        if following:
            self.next_state[own] = following[0]
        return output

    def given(self) -> dict[str, str]:
        raws, start = {}, 0
        for term in self.layout.of_source(None):
            raw = self.graph.columns("obs", start, start := start + len(term.names))
            order = term.stated.quaternion
            raws[term.name] = sources.gravity(self.graph, raw, order) if order else raw
        return raws

    def computed(self, term: ResolvedTerm, given: Mapping[str, str]) -> str:
        graph, stated, layout = self.graph, term.stated, self.layout
        if term.source == "term":
            return given[stated.source_name]
        if term.source == "constant":
            return sources.constant(graph, np.asarray(term.value))
        counter = self.remembered(1)
        if term.source == "step":
            value, self.next_state[counter] = sources.step(graph, counter)
            return value
        value, self.next_state[counter] = sources.clock(graph, counter, term, layout.period or 0)
        if not stated.min_command:
            return value
        command = layout.command
        is_still = sources.is_still(graph, given[command.name], command, stated.min_command)
        self._is_silent |= {} if stated.fill is None else {term.name: is_still}
        return graph.node("Mul", value, graph.node("Sub", 1, is_still))


def _without_duplicates(model: onnx.ModelProto) -> onnx.ModelProto:
    """What two copies of a network share is stored and computed once."""
    import onnx_ir
    from onnx_ir.passes import common

    merging = onnx_ir.from_proto(model)
    common.DeduplicateInitializersPass(size_limit=_core.max_file_bytes)(merging)
    common.CommonSubexpressionEliminationPass()(merging)
    common.RemoveUnusedNodesPass()(merging)
    return onnx_ir.to_proto(merging)


def build(network: Network, layout: Layout) -> onnx.ModelProto:
    builder = _Builder(layout)
    graph, raws = builder.graph, builder.given()
    for term in layout.of_source("term", "constant", "step", "gait_phase"):
        raws[term.name] = builder.computed(term, raws)
    remembering = layout.of_source("previous_action")
    previous = builder.remembered(network.action_size) if remembering else ""
    raws |= {term.name: previous for term in remembering}
    # The state has each output less its first value.
    outputs = {term.name: builder.remembered(term.size) for term in layout.of_source("output")}
    raws |= {n: graph.node("Add", part, layout.terms[n].value) for n, part in outputs.items()}
    builder.add(raws)
    builder.add(
        {
            t.name: builder.run(layout.networks[t.name], builder.picked(layout.encoder_slots(t)))
            for t in layout.of_source("network")
        }
    )

    inputs = builder.picked(layout.policy_slots)
    action = builder.run(network, inputs)
    builder.next_state |= {previous: action} if previous else {}
    for name, part in outputs.items():
        output = builder.run(layout.networks[name], inputs)
        builder.next_state[part] = graph.node("Sub", output, layout.terms[name].value)
    observations = sum(len(term.names) for term in layout.terms.values())
    model = finish(
        graph,
        action,
        list(builder.next_state.values()),
        (observations, network.action_size, builder.state_size),
        all(is_batched(each.model) for each in (network, *layout.networks.values())),
    )
    return _without_duplicates(model) if outputs else model
