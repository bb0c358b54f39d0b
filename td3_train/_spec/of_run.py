"""A spec that describes a run's env: how it makes observations, and what it does to actions."""

import json
import math
from dataclasses import replace

import numpy as np

from td3_serve._shared.errors import UsageError, listing
from td3_train._envs.declared import DeclaredSpec, LastAction
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import Observations
from td3_train._spec.schema import Spec, Term, checked_spec
from td3_train._spec.terms.resolved import Layout, ResolvedTerm, lay_out


def _with_inputs(terms: list[Term], observations: Observations) -> list[Term]:
    """gymnasium sorts a Dict's keys, so a spec's terms go to the env's by name, never by order."""
    if len(observations.terms) < 2:
        return terms

    def placed(term: Term) -> Term:
        found = [name for name in observations.places if f".{name}".endswith(f".{term.name}")]
        if len(found) != 1:
            raise UsageError(
                f"the term {term.name!r} is not one of the env's, {listing(observations.places)}. "
                "Name the one that it is part of in `input`"
            )
        return term.model_copy(update={"input": found[0]})

    return [term if term.input or term.history == 0 else placed(term) for term in terms]


def _expect_agreement(spec: Spec, interface: Interface) -> None:
    if spec.normalizer:
        raise UsageError("the run has its own normaliser in the graph, so leave out [normalizer]")
    for term in (term for term in spec.observation if term.source_kind in ("network", "output")):
        raise UsageError(
            f"{term.name!r} has the source {term.source_kind}, which only `td3 import` takes"
        )
    period, ours, theirs = interface.period, interface.actions.names, spec.action.names
    if spec.period and period and not math.isclose(spec.period, period, rel_tol=1e-6):
        raise UsageError(f"its period is {spec.period:g} s, but the run's is {period:g} s")
    if ours and theirs and set(ours) == set(theirs) and list(ours) != theirs:
        raise UsageError(f"[action] has the env's names in another order than {listing(ours)}")
    if theirs and len(theirs) != interface.actions.size:
        raise UsageError(
            f"[action] has {len(theirs)} names, but the env takes {interface.actions.size} actions"
        )


def fitted(text: str, interface: Interface, origin: str) -> tuple[Spec, Layout | None]:
    """With the run's period and names where it has none. The layout is of its terms, if any."""
    spec, exported = checked_spec(json.loads(text), origin), interface.exported
    observations, actions = exported.actor_observations, exported.actions
    try:
        _expect_agreement(spec, exported)
        names = spec.action.names or list(actions.names or ()) or None
        spec = spec.model_copy(
            update={
                "period": spec.period or exported.period,
                "action": spec.action.model_copy(update={"names": names}),
                "observation": _with_inputs(spec.observation, observations),
            }
        )
        if not spec.observation:
            return spec, None
        layout = lay_out(spec, observations.size, actions.size, observations.terms, {})
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None
    known = observations.names or ()
    for term in layout.of_source(None):
        columns = layout.columns.get((term.name, 0), slice(0))
        ours, theirs = (
            [n.rpartition(".")[2] for n in each] for each in (known[columns], term.names)
        )
        if set(ours) == set(theirs) and ours != theirs:
            raise UsageError(
                f"{origin}: {term.name!r} has the env's names in another order than {listing(ours)}"
            )
    return spec, layout


def _last_action(spec: Spec, term: ResolvedTerm, start: int) -> LastAction:
    raw = spec.action.raw_limits(term.size)
    ends = np.clip(raw, *(term.offset + end for end in term.clip))
    low, high = np.nan_to_num(ends).tolist()  # a checkpoint's JSON has no infinity
    return LastAction(start, tuple(low), tuple(high))


def with_located_terms(interface: Interface) -> Interface:
    """Refuses a declared spec that does not fit, before anything is trained."""
    if not interface.spec:
        return interface
    spec, layout = fitted(interface.spec.text, interface, "the env's policy_spec")
    if not layout:
        return interface
    terms = [layout.terms[name] for name, _ in layout.policy_slots]
    remembered = [
        (age, _last_action(spec, layout.terms[name], columns.start))
        for (name, age), columns in layout.columns.items()
        if layout.terms[name].source == "previous_action"
    ]
    located = DeclaredSpec(
        interface.spec.text,
        tuple(term.name for term in terms for _ in range(term.size)),
        tuple(scale for term in terms for scale in term.scale.tolist()),
        None if any(age for age, _ in remembered) else tuple(term for _, term in remembered),
    )
    return replace(interface, spec=located)
