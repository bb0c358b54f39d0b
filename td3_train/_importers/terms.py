"""Puts a spec's observation terms before a network, with their history and the previous action."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from td3_serve._errors import UsageError
from td3_serve._observation import Doubles
from td3_train._envs.spaces import element_names
from td3_train._exporters.graph import GraphBuilder, is_batched
from td3_train._importers.network import Bounds, Controller, Network, finish
from td3_train._importers.spec import (
    Action,
    History,
    Spec,
    Term,
    expect_distinct,
    limits,
    per_element,
)

# A term's number, and its age in steps.
_Slot = tuple[int, int]

_NO_HISTORY = History(length=1, layout="by_term", order="oldest_first", fill="zeros")


@dataclass(frozen=True)
class _Term:
    """A spec's term, with a number for each element."""

    name: str
    names: Sequence[str]
    is_action: bool
    length: int
    offset: Doubles
    clip: Bounds
    scale: Doubles
    range: Bounds

    @classmethod
    def of(cls, term: Term, action: Action, actions: int, history: History) -> "_Term":
        like_action = term.source or "action" in (term.names, term.offset)
        elements = action.names if isinstance(term.names, str) else term.names
        sizes = {
            term.size,
            None if elements is None else len(elements),
            actions if like_action else None,
        } - {None}
        if len(sizes) != 1 or not (size := min(s or 0 for s in sizes)):
            problem = (
                f"has the sizes {' and '.join(map(str, sizes))} at once"
                if sizes
                else "needs `size` or `names`"
            )
            raise UsageError(f"the term {term.name!r} {problem}")
        if term.offset == "action" and action.offset is None:
            raise UsageError(
                f"the term {term.name!r} takes the action's offset, but [action] has none"
            )
        return cls(
            term.name,
            [f"{term.name}.{each}" for each in elements]
            if elements
            else element_names([(term.name, size)]),
            term.source is not None,
            term.history or history.length,
            per_element(
                action.offset if term.offset == "action" else term.offset,
                size,
                f"{term.name}'s offset",
            ),
            limits(term.clip, size, f"{term.name}'s clip"),
            per_element(term.scale, size, f"{term.name}'s scale"),
            limits(term.range, size, f"{term.name}'s range"),
        )

    @property
    def size(self) -> int:
        return len(self.names)


def _expect_sum(terms: list[_Term], size: int) -> None:
    total = sum(term.size * term.length for term in terms)
    if total != size:
        width = max(len(term.name) for term in terms)
        lines = [
            f"  {t.name:{width}}  {t.size:4} x {t.length} = {t.size * t.length}" for t in terms
        ]
        raise UsageError(
            "\n".join(
                [f"the spec's terms add up to {total}, but the network takes {size}:", *lines]
            )
        )


def _reference(network: Network, terms: list[_Term], history: History) -> Controller:
    """The loop that deploy code has, which shares no index arithmetic with the graph."""
    inner, previous = network.reference(), np.zeros(network.action_size)
    pasts: list[deque[Doubles]] = [deque(maxlen=term.length) for term in terms]  # newest first

    def step(obs: Doubles) -> Doubles:
        nonlocal previous
        for term, past in zip(terms, pasts, strict=True):
            raw, obs = (previous, obs) if term.is_action else np.split(obs, [term.size])
            value = term.scale * np.clip(raw - term.offset, *term.clip)
            if not past:
                past.extend([value * (history.fill == "first")] * term.length)
            past.appendleft(value)
        direction = -1 if history.order == "oldest_first" else 1
        if history.layout == "by_term":
            parts = [frame for past in pasts for frame in list(past)[::direction]]
        else:
            ages = range(max(map(len, pasts)))[::direction]
            parts = [past[age] for age in ages for past in pasts if age < len(past)]
        previous = inner(np.concatenate(parts))
        return previous

    return step


def _joined(arrays: Any) -> Doubles:
    return np.concatenate(list(arrays))


def _starts(terms: list[_Term], slots: list[_Slot]) -> dict[_Slot, int]:
    """The first column of each slot, when they lie end to end."""
    return dict(zip(slots, accumulate((terms[i].size for i, _ in slots), initial=0), strict=False))


def _frame(graph: GraphBuilder, terms: list[_Term], previous: str) -> str:
    """This step's value of every term, end to end."""
    parts, start = [], 0
    for term in terms:
        parts.append(previous if term.is_action else graph.columns("obs", start, start + term.size))
        start += 0 if term.is_action else term.size
    frame = graph.node("Sub", graph.join(parts), _joined(term.offset for term in terms))
    low, high = (_joined(term.clip[side] for term in terms) for side in (0, 1))
    frame = graph.clip(frame, low, high) if np.isfinite([low, high]).any() else frame
    return graph.node("Mul", frame, _joined(term.scale for term in terms))


def _around(network: Network, terms: list[_Term], history: History) -> Network:
    """The state is: a flag and the past frames, the previous action, the network's own state."""
    # What the network takes, in its order. The pool is this frame, then the past.
    sign = -1 if history.order == "oldest_first" else 1
    wanted = [(i, age) for i, term in enumerate(terms) for age in range(term.length)]
    pool = sorted(wanted, key=lambda slot: (slot[1] > 0, slot[0], sign * slot[1]))
    wanted.sort(
        key=lambda s: (s[0], sign * s[1]) if history.layout == "by_term" else (sign * s[1], s[0])
    )
    starts = _starts(terms, pool)
    past = pool[len(terms) :]

    def columns(slots: list[_Slot]) -> list[int]:
        return [starts[i, age] + element for i, age in slots for element in range(terms[i].size)]

    flag = int(bool(past) and history.fill == "first")
    past_end = flag + len(columns(past))
    action_end = past_end + network.action_size * any(term.is_action for term in terms)
    state_size = action_end + network.state_size

    graph, state = GraphBuilder(), []
    previous = graph.columns("state_in", past_end, action_end) if action_end > past_end else ""
    values = _frame(graph, terms, previous)
    if past:
        stored = graph.columns("state_in", flag, past_end)
        if flag:
            # After a reset the flag and the stored frames are zero, so this repeats the first one.
            started = graph.columns("state_in", 0, 1)
            first = graph.pick(values, columns([(i, 0) for i, _ in past]))
            stored = graph.node(
                "Add", graph.node("Mul", graph.node("Sub", 1, started), first), stored
            )
            state.append(graph.node("Max", started, 1))
        values = graph.join([values, stored])
        state.append(graph.pick(values, columns([(i, age - 1) for i, age in past])))
        values = graph.pick(values, columns(wanted))
    own = graph.columns("state_in", action_end, state_size) if network.state_size else ""
    action, own_next = network.run_in(graph, values, own)
    state += [action] * bool(previous) + own_next

    given = [term for term in terms if not term.is_action]
    names = [name for term in given for name in term.names]
    expect_distinct(names, "the observation")
    low, high = (_joined(term.range[side] for term in given).astype(np.float32) for side in (0, 1))
    draft = replace(
        network.draft,
        observation_names=names,
        observation_terms=[(term.name, term.size) for term in given],
        observation_range=(low, high) if np.isfinite([low, high]).any() else None,
        warning_range=None,
        observation_space=None,
    )
    return replace(
        network,
        model=finish(
            graph,
            action,
            state,
            (len(names), network.action_size, state_size),
            is_batched(network.model),
        ),
        reference=lambda: _reference(network, terms, history),
        draft=draft,
        typical=_typical(network, terms, wanted),
    )


def _typical(network: Network, terms: list[_Term], slots: list[_Slot]) -> tuple[Doubles, Doubles]:
    """Raw values that give the network what is ordinary for it."""
    size = network.observation_size
    centre, spread = network.typical or (np.zeros(size), np.full(size, 0.3))
    starts = _starts(terms, slots)
    centres, spreads = [], []
    for i, term in enumerate(terms):
        if not term.is_action:
            place, scale = (
                slice(starts[i, 0], starts[i, 0] + term.size),
                np.where(term.scale == 0, 1, term.scale),
            )
            centres.append(term.offset + centre[place] / scale)
            spreads.append(spread[place] / np.abs(scale))
    return _joined(centres), _joined(spreads)


def with_terms(network: Network, spec: Spec) -> Network:
    history = spec.history or _NO_HISTORY
    expect_distinct([term.name for term in spec.observation], "the term")
    terms = [_Term.of(term, spec.action, network.action_size, history) for term in spec.observation]
    _expect_sum(terms, network.observation_size)
    if all(term.is_action for term in terms):
        raise UsageError("the spec has no term that the caller gives")
    return _around(network, terms, history)
