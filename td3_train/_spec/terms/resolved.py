"""A spec's terms with all their sizes and numbers, and the order in which networks take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.observation import Doubles
from td3_train._envs.spaces import element_names
from td3_train._exporters.safety import is_command
from td3_train._spec.network import Bounds, Network
from td3_train._spec.schema import HistorySpec, Spec, Term, expect_distinct, limits, per_element

# A term's name, and its age in steps.
Slot = tuple[str, int]

_NO_HISTORY = HistorySpec(length=1, layout="by_term", order="oldest_first", fill="zeros")


@dataclass(frozen=True)
class ResolvedTerm:
    stated: Term
    # Of its value, which for a quaternion has three elements.
    size: int
    # Of the elements that the caller gives.
    names: Sequence[str]
    offset: Doubles
    clip: Bounds
    scale: Doubles
    range: Bounds
    # What its history holds after a reset. None is its first value.
    fill: Doubles | None
    # A constant's raw value, or an output's on the first step.
    value: Doubles | None

    @property
    def name(self) -> str:
        return self.stated.name

    @property
    def source(self) -> str | None:
        return self.stated.source_kind

    def processed(self, raw: Doubles) -> Doubles:
        return self.scale * np.clip(raw - self.offset, *self.clip)


@dataclass(frozen=True)
class Layout:
    terms: Mapping[str, ResolvedTerm]
    history: HistorySpec
    period: float | None
    # The terms of each of the network's inputs, in order.
    inputs: Sequence[Sequence[str]]
    # By the name of its term: an encoder, or the network with another output as its action.
    networks: Mapping[str, Network]

    def ages(self, length: int | None) -> list[int]:
        """The frames that are taken, in order, of a term with this `history` of its own."""
        if length is None and self.history.ages:
            return self.history.ages
        count = (self.history.length or 1) if length is None else length
        return list(range(count))[:: -1 if self.history.order == "oldest_first" else 1]

    def _slots(self, lengths: Mapping[str, int | None]) -> list[Slot]:
        ages = {name: self.ages(length) for name, length in lengths.items()}
        if self.history.layout == "by_term":
            return [(name, age) for name in ages for age in ages[name]]
        frames = max(ages.values(), key=len, default=[])
        return [(name, age) for age in frames for name in ages if age in ages[name]]

    def slots(self, names: Sequence[str]) -> list[Slot]:
        return self._slots({name: self.terms[name].stated.history for name in names})

    @property
    def policy_slots(self) -> list[Slot]:
        return [slot for names in self.inputs for slot in self.slots(names)]

    @cached_property
    def columns(self) -> dict[Slot, slice]:
        """In the network's input."""
        slots = self.policy_slots
        ends = accumulate((self.terms[name].size for name, _ in slots), initial=0)
        return dict(zip(slots, starmap(slice, pairwise(ends)), strict=True))

    def encoder_slots(self, term: ResolvedTerm) -> list[Slot]:
        return self._slots(dict.fromkeys(term.stated.inputs or (), term.stated.input_history))

    def of_source(self, *sources: str | None) -> list[ResolvedTerm]:
        return [term for term in self.terms.values() if term.source in sources]

    @property
    def command(self) -> ResolvedTerm:
        found = [t for t in self.of_source(None) if is_command(t.name, t.size, t.stated.kind)]
        if len(found) != 1:
            raise UsageError('min_command needs exactly one term of kind = "velocity_command"')
        return found[0]


def _size(term: Term, spec: Spec, actions: int, networks: Mapping[str, Network]) -> int:
    sizes = term.sizes(actions)
    if term.name in networks:
        sizes.add(networks[term.name].action_size)
    if term.source_kind == "term":
        sizes.add(_size(_named(spec, term.source_name, term, None), spec, actions, networks))
    if len(sizes) == 1 and 0 not in sizes:
        return sizes.pop()
    several = f"has the sizes {' and '.join(map(str, sorted(sizes)))} at once"
    raise UsageError(f"the term {term.name!r} {several if sizes else 'needs `size` or `names`'}")


def _named(spec: Spec, name: str, user: Term, *sources: str | None) -> Term:
    """The term that `user` refers to, which must have one of these sources if any are given."""
    terms = {term.name: term for term in spec.observation}
    if name not in terms:
        raise UsageError(
            f"{user.name!r} takes the term {name!r}, which is not there.{did_you_mean(name, terms)}"
        )
    kind = terms[name].source_kind
    if kind == "network" or (sources and kind not in sources):
        raise UsageError(f"{user.name!r} cannot take {name!r}, whose source is {kind}")
    return terms[name]


def _resolved(term: Term, spec: Spec, size: int) -> ResolvedTerm:
    action, name = spec.action, term.name
    if term.offset == "action" and action.offset is None:
        raise UsageError(f"the term {name!r} takes the action's offset, but [action] has none")
    if term.source == "gait_phase" and not spec.period:
        raise UsageError(f"the clock {name!r} needs the policy's `period`, at the spec's top")
    elements = action.names if term.names == "action" else term.names or list(term.quaternion or "")
    names = [f"{name}.{each}" for each in elements or ()] or element_names([(name, size)])
    offset = action.offset if term.offset == "action" else term.offset
    resolved = ResolvedTerm(
        term,
        size,
        () if term.source else names,
        per_element(offset, size, f"{name}'s offset"),
        limits(term.clip, size, f"{name}'s clip"),
        per_element(term.scale, size, f"{name}'s scale"),
        limits(term.range, len(names), f"{name}'s range"),
        None if spec.history and spec.history.fill == "first" else np.zeros(size),
        None if term.value is None else per_element(term.value, size, f"{name}'s value"),
    )
    if term.fill is None:
        return resolved
    return replace(
        resolved, fill=resolved.processed(per_element(term.fill, size, f"{name}'s fill"))
    )


def _expect_sum(layout: Layout, slots: list[Slot], size: int, taker: str) -> None:
    names = [name for name, _ in slots]
    rows = [(n, layout.terms[n].size, names.count(n)) for n in layout.terms if n in names]
    if (total := sum(each * count for _, each, count in rows)) != size:
        width = max(map(len, names), default=1)
        lines = [f"  {name:{width}}  {each:4} x {n} = {each * n}" for name, each, n in rows]
        raise UsageError(
            "\n".join([f"the spec's terms add up to {total}, but {taker} takes {size}:", *lines])
        )


def _inputs(
    spec: Spec, size: int, ports: Sequence[tuple[str, int]]
) -> list[tuple[str, int, list[str]]]:
    """For each input: what to call it, its size, and its terms."""
    taken = [term for term in spec.observation if term.history != 0]
    named = {term.input for term in taken}
    if named == {None} or (len(named) == 1 and not ports):
        return [("the network", size, [term.name for term in taken])]
    for term in (term for term in taken if term.input not in dict(ports)):
        has = f"the inputs {listing(dict(ports))}" if ports else "only one input"
        problem = f"is for the input {term.input!r}" if term.input else "names no `input`"
        raise UsageError(f"the term {term.name!r} {problem}, but the network has {has}")
    return [
        (f"the input {port!r}", size, [term.name for term in taken if term.input == port])
        for port, size in ports
    ]


def _with_first_outputs(layout: Layout) -> Layout:
    """An output that only looks up the step, as a reference motion does, is known in advance."""
    terms, random = dict(layout.terms), np.random.default_rng(0)

    def first_input() -> Doubles:
        return np.concatenate(
            [
                term.processed(np.zeros(term.size) if term.value is None else term.value)
                if term.source in ("step", "constant")
                else random.uniform(0, 1, term.size)
                for term in (layout.terms[name] for name, _ in layout.policy_slots)
            ]
        )

    for term in (term for term in layout.of_source("output") if term.value is None):
        first, *others = (layout.networks[term.name].reference()(first_input()) for _ in range(4))
        is_known = all(np.array_equal(first, other) for other in others)
        terms[term.name] = replace(term, value=first if is_known else np.zeros(term.size))
    return replace(layout, terms=terms)


def lay_out(
    spec: Spec,
    observations: int,
    actions: int,
    ports: Sequence[tuple[str, int]],
    networks: Mapping[str, Network],
) -> Layout:
    """For a network of these sizes, whose input may have several `ports`."""
    expect_distinct([term.name for term in spec.observation], "the term")
    terms = {
        term.name: _resolved(term, spec, _size(term, spec, actions, networks))
        for term in spec.observation
    }
    inputs = _inputs(spec, observations, ports)
    history = spec.history or _NO_HISTORY
    layout = Layout(terms, history, spec.period, [names for *_, names in inputs], networks)
    for taker, size, names in inputs:
        _expect_sum(layout, layout.slots(names), size, taker)
    used = {name for name, _ in layout.policy_slots}
    for term in layout.of_source("network"):
        used |= {_named(spec, name, term.stated).name for name in term.stated.inputs or ()}
        size = networks[term.name].observation_size
        _expect_sum(layout, layout.encoder_slots(term), size, term.stated.source_name)
    for term in terms.values():
        # The guard or another term may be all that a caller's term is for.
        if term.source and term.name not in used:
            raise UsageError(f"no network takes the term {term.name!r}")
    if not layout.of_source(None):
        raise UsageError("the spec has no term that the caller gives")
    expect_distinct([name for term in terms.values() for name in term.names], "the observation")
    return _with_first_outputs(layout)
