"""A trained actor inside a spec, so that the file takes a robot's readings and drives joints."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles, Floats
from td3_train._actor.trained import TrainedActor
from td3_train._data.first_steps import Recorded, recorded_episodes
from td3_train._exporters.actor import actor_draft, actor_graph, plain_network, typical_observations
from td3_train._exporters.contract import ContractDraft, seal
from td3_train._reporter import say
from td3_train._spec import check
from td3_train._spec.kinematics import Series, checked_terms, expect_upright_start
from td3_train._spec.network import Network
from td3_train._spec.of_run import fitted
from td3_train._spec.processing import processed
from td3_train._spec.schema import Spec, per_element
from td3_train._spec.terms.resolved import Layout

_MOST_STEPS = 128


def _episodes(trained: TrainedActor, spec: Spec) -> list[Recorded]:
    """In the units of the env beneath its wrappers, and with the actions as the file keeps them."""
    interface, mapping = trained.interface, trained.interface.actor_map
    clip = spec.action.raw_limits(interface.exported.actions.size)
    episodes = recorded_episodes(trained.arrays, interface.actor_observations.size)
    if not episodes:
        raise UsageError(
            "this checkpoint has no episode to check it against. Train on for a few episodes with "
            "--resume, and export with --checkpoint latest"
        )
    return [
        Recorded(
            mapping.inverse(obs) if mapping else obs,
            interface.unwrapped_actions(actions).clip(*clip),
        )
        for obs, actions in episodes
    ]


def _expect_undelayed_memory(trained: TrainedActor, layout: Layout) -> None:
    declared = trained.interface.spec
    is_delayed = trained.config.action_delay[1] and not (declared and declared.last_actions)
    for term in layout.of_source("previous_action") if is_delayed else ():
        raise UsageError(
            f"under action_delay, the env's {term.name!r} was the delayed action, but the file "
            "would remember its newest. Declare the spec as the env's policy_spec, and train again"
        )


def _with_safe_action(spec: Spec, safe: Floats | None) -> Spec:
    """The setting is in the env's units."""
    action = spec.action
    if safe is None or action.safe is not None or not action.rescales:
        return spec
    scale, offset = (
        per_element(usual if given is None else given, len(safe), "the action's scale or offset")
        for given, usual in ((action.scale, 1), (action.offset, 0))
    )
    action = action.model_copy(update={"safe": (offset + scale * safe).tolist()})
    return spec.model_copy(update={"action": action})


def _in_readings(
    layout: Layout, ends: tuple[Floats, Floats] | None
) -> tuple[Floats, Floats] | None:
    """A range of the env's observations as one of the caller's, where the spec states none."""
    parts = []
    for term in layout.of_source(None):
        with np.errstate(invalid="ignore"):
            own = ends and check.values_of(term, layout, np.array(ends, float))
        if own is None or term.stated.quaternion or term.stated.range:
            parts.append(np.array(term.range))
        else:
            parts.append(np.where(term.scale, np.sort(own, axis=0), term.range))
    low, high = np.hstack(parts).astype(np.float32)
    return (low, high) if np.isfinite([low, high]).any() else None


def _series(layout: Layout, name: str, episodes: Sequence[Recorded]) -> Series:
    term = layout.terms[name]
    values = (check.values_of(term, layout, each.observations) for each in episodes)
    return Series(name, term.names, [each for each in values if each is not None])


def _keeps_units(spec: Spec, layout: Layout | None) -> bool:
    """Whether the env's own terms and actions are what the file takes and gives."""
    terms = layout.of_source(None) if layout else []
    is_raw = all(
        (term.scale == 1).all() and not (term.offset.any() or term.stated.quaternion)
        for term in terms
    )
    is_by_name = all(term.stated.input == term.name for term in terms)
    return is_raw and is_by_name and not (spec.action.rescales or spec.hold)


def _with_checked_terms(
    plain: Network, whole: Network, layout: Layout, episodes: Sequence[Recorded]
) -> tuple[ContractDraft, Doubles]:
    """The draft with training's ranges, and the readings of one episode."""
    draft, own = whole.draft, plain.draft
    kinds = draft.completed_safety(whole.action_size).term_kinds
    commands = [name for name, kind in kinds.items() if kind == "velocity_command"]
    check.expect_same_inputs(plain, layout, episodes, commands)
    taken = [name for name in kinds if (name, 0) in layout.columns]
    by_kind = {kinds[name]: _series(layout, name, episodes) for name in reversed(taken)}
    checked = checked_terms(by_kind, draft.period)
    if gravity := by_kind.get("gravity"):
        expect_upright_start(gravity, layout.terms[gravity.name].stated.max_tilt)
    checked += [term.name for term in layout.terms.values() if term.source]
    if checked:
        steps = sum(len(each.actions) for each in episodes)
        say(f"On {steps:,} steps of training, the spec agrees with the env in {listing(checked)}")
    draft = replace(
        draft,
        observation_range=_in_readings(layout, own.observation_range),
        warning_range=_in_readings(layout, own.warning_range),
    )
    is_gravity = [name for name, kind in kinds.items() if kind == "gravity"]
    return draft, check.readings(layout, episodes[0].observations, is_gravity)


def policy_with_spec(
    trained: TrainedActor, text: str, origin: str, checkpoint: str | None, keep: Collection[str]
) -> onnx.ModelProto:
    """`text` is the spec as JSON. The check vectors are an episode of training."""
    spec, layout = fitted(text, trained.interface, origin)
    plain = plain_network(
        trained.actor, trained.interface, actor_graph(trained), actor_draft(trained, checkpoint)
    )
    try:
        whole = processed(plain, _with_safe_action(spec, plain.draft.safe_action), {})
        draft = whole.draft
        if layout:
            _expect_undelayed_memory(trained, layout)
            draft, rows = _with_checked_terms(plain, whole, layout, _episodes(trained, spec))
        else:
            rows = typical_observations(trained).astype(np.float64)
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None
    source = dict(draft.source) | ({"spec": "applied"} if spec.changes_values else {})
    if not _keeps_units(spec, layout):
        source["units"] = "the spec's"
        say(
            "Training does not show the other offsets and scales, or the gains. Rehearse the file "
            "with `td3 sim`"
        )
    least = max(8, spec.longest_history + trained.config.history + 1)
    steps = max(least, min(len(rows), _MOST_STEPS))
    observations = np.resize(rows.astype(np.float32), (steps, rows.shape[1]))
    actions = np.array(list(map(whole.reference(), observations.astype(np.float64))))
    return seal(whole.model, replace(draft, source=source), observations, actions, least, keep)
