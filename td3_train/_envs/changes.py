"""Whether an env is still the one that a run knows."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError, listing
from td3_train._config.schema import Config
from td3_train._envs.actions import Actions
from td3_train._envs.affine import Affine
from td3_train._envs.facts import described, with_env
from td3_train._envs.forms import AnyEnv, single_spaces
from td3_train._envs.interface import EnvFacts, Interface, stored_bounds
from td3_train._envs.spaces import Observations, element_names
from td3_train._envs.wrappers import Unwrapping, unwrap


def _is_early(run: Interface) -> bool:
    """Such a run has no affine maps, and has named only some kinds of wrapper."""
    return run.observation_bounds is None


def _found(
    run: Interface, config: Config, members: Sequence[Unwrapping]
) -> tuple[Interface, EnvFacts]:
    """As a run would find it now, that has this one's terms and action bounds."""
    observation_space, action_space = single_spaces(members[0].env)
    run.expect_fit(observation_space, action_space)
    bare = Interface(
        Observations.of(observation_space),
        replace(Actions.of(action_space), low=run.actions.low, high=run.actions.high),
        actor_terms=run.actor_terms,
        critic_terms=run.critic_terms,
        observation_bounds=stored_bounds(observation_space),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the run started
        return with_env(bare, members, config, may_fold=not _is_early(run))


def _described(run: Interface, config: Config, members: Sequence[Unwrapping]) -> Interface:
    now, facts = _found(run, config, members)
    names = run.observations.names
    is_as_listed = _is_early(run) and tuple(facts.observation_names or ()) == names
    if is_as_listed:  # it took a Dict's names in the order of their list
        now, facts = (
            replace(now, observations=run.observations),
            replace(facts, observation_names=None),
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return described(now, facts, config)


def _is_same_map(ours: Affine | None, theirs: Affine | None) -> bool:
    return ours.is_like(theirs) if ours and theirs else ours is theirs


def _other_maps(run: Interface, now: Interface) -> Iterator[str]:
    for side, ours, theirs in (
        ("observations", run.observation_map, now.observation_map),
        ("actions", run.action_map, now.action_map),
    ):
        if not _is_same_map(ours, theirs):
            yield (
                f"its wrappers ({listing(now.affine_wrappers) or 'none'}) scale the {side} "
                f"otherwise than the run's ({listing(run.affine_wrappers) or 'none'})"
            )


def _has_same_elements(ours: Interface, theirs: Interface) -> bool:
    def layout(each: Interface) -> Any:
        return (
            each.observations.size,
            dict(each.observations.terms),
            each.actions.size,
            each.actions.terms,
        )

    return bool(layout(ours) == layout(theirs))


def _declared(interface: Interface, like: Interface) -> dict[str, Sequence[str] | None]:
    """By their settings, in the order of `like`. None for what nobody has declared."""
    observations, actions = interface.observations, interface.actions
    if observations.terms:
        observations = observations.only(like.observations.places)
    numbered = element_names([(term.name, term.size) for term in actions.terms])
    return {
        "observation_names": None
        if observations.names == element_names(observations.terms)
        else observations.names,
        "action_names": None if actions.names == numbered else actions.names,
        "action_kinds": None if set(actions.kinds or ()) <= {"unknown"} else actions.kinds,
    }


def _other_descriptions(ours: Interface, theirs: Interface, may_rename: bool) -> Iterator[str]:
    if ours.period and theirs.period and not math.isclose(ours.period, theirs.period, rel_tol=1e-6):
        yield (
            f"its period is {theirs.period:g} s, but the run's is {ours.period:g} s "
            f"(--set period={theirs.period:g} takes the new one)"
        )
    if not _has_same_elements(ours, theirs):
        return
    for (setting, old), new in zip(
        _declared(ours, ours).items(), _declared(theirs, ours).values(), strict=True
    ):
        if not (old and new) or old == new:
            continue
        if not (may_rename and setting.endswith("names") and set(old) != set(new)):
            pairs = [(i, a, b) for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b]
            places = ", ".join(f"{b!r} for {a!r} at element {i}" for i, a, b in pairs[:4])
            yield (
                f"its {setting} have {places}{', and more' * (len(pairs) > 4)} (if the elements "
                f"still mean the same, the setting {setting} overrules them)"
            )


def _other_bounds(what: str, old: Any, new: Any, names: Sequence[str] | None) -> Iterator[str]:
    for i in np.flatnonzero(~np.isclose(old, new, 1e-6, 0).all(0))[:1].tolist():
        yield (
            f"its {what} {names[i] if names else i!r} goes from {new[0][i]:g} to {new[1][i]:g}, "
            f"but the run's from {old[0][i]:g} to {old[1][i]:g}"
        )


def _changes(run: Interface, now: Interface, config: Config, env: AnyEnv) -> Iterator[str]:
    ours, theirs = run.exported, now.exported
    yield from _other_descriptions(ours, theirs, may_rename=False)
    if run.spec and now.spec and run.spec.text != now.spec.text:
        yield "its policy_spec is another (to correct only the export, give that a --spec)"
    if set(run.wrappers) - set(now.wrappers) or (
        run.wrappers != now.wrappers and not _is_early(run)
    ):
        new, old = (listing(each.wrappers) or "none" for each in (now, run))
        yield f"its wrappers are {new}, but the run's are {old}"
        return
    yield from _other_maps(run, now)
    own, actions = Actions.of(single_spaces(env)[1]), run.actions
    ends = [
        actions.low if config.action_low else own.low,
        actions.high if config.action_high else own.high,
    ]
    yield from _other_bounds("action", [actions.low, actions.high], ends, actions.names)
    if not _has_same_elements(ours, theirs):
        yield "its observations or actions have other terms beneath the wrappers"
    elif not _is_early(run):
        declared = theirs.declared_range[:, theirs.columns(ours.observations)]
        yield from _other_bounds(
            "observation", ours.declared_range, declared, ours.observations.names
        )


def _point_out_additions(ours: Interface, theirs: Interface) -> None:
    known, new = ({**_declared(each, ours), "period": each.period} for each in (ours, theirs))
    if added := [setting for setting, value in new.items() if value and not known[setting]]:
        warnings.warn(
            f"the env now declares {listing(added)}, which the run lacks. For the export to have "
            "that, give it as a setting",
            stacklevel=3,
        )


def expect_unchanged(run: Interface, config: Config, envs: Sequence[AnyEnv]) -> list[Unwrapping]:
    """The envs to train on. The buffer and the export would be of the old one if it had changed."""
    members = [unwrap(env, run.wrappers) for env in envs]
    try:
        now = _described(run, config, members)
        changes = list(_changes(run, now, config, members[0].env))
    except UsageError as error:
        changes = [str(error)]
    if changes:
        raise UsageError(
            f"the env has changed since the run started: {'; '.join(changes)}. The run is as it "
            "was: undo the change to go on with it, or start a new one"
        )
    _point_out_additions(run.exported, now.exported)
    if now.spec and not run.spec:
        warnings.warn(
            "the env now declares a policy_spec, which the run lacks. Export with --spec",
            stacklevel=2,
        )
    return members


def expect_alike(run: Interface, config: Config, eval_env: AnyEnv) -> None:
    """It may have other wrappers and wider spaces, but each element must mean the same."""
    members = [unwrap(eval_env, run.wrappers)]
    found = _found(run, config, members)[0]
    is_comparable = _has_same_elements(run.exported, found.exported)
    # Any other wrapper may hide an affine one, and then nothing can be said of the maps.
    differences = (
        list(_other_maps(run, found)) if run.exported.wrappers == found.exported.wrappers else []
    )
    if is_comparable:
        differences += _other_descriptions(
            run.exported, _described(run, config, members).exported, may_rename=True
        )
    if differences:
        raise UsageError(f"eval_env differs from the env of training: {'; '.join(differences)}")
