"""Whether a policy fits an env, and whether two policies can fairly share one."""

import math
import warnings
from collections.abc import Iterator

from td3_serve._shared.errors import UsageError, listing
from td3_train._envs.facts import read_facts
from td3_train._envs.forms import AnyEnv, single_spaces
from td3_train._envs.interface import EnvFacts
from td3_train._envs.make import short_name
from td3_train._envs.spaces import Observations
from td3_train._envs.wrappers import Unwrapping
from td3_train._evaluate.subjects import Subject

# These leave observations and rewards alone, so each policy may have them or not.
_ACTION_WRAPPERS = {"RescaleAction", "ClipAction"}


def _periods_differ(ours: EnvFacts, theirs: EnvFacts) -> bool:
    one, other = ours.period, theirs.period
    return bool(one and other and not math.isclose(one, other, rel_tol=0.01))


def _reordered(ours: EnvFacts, theirs: EnvFacts) -> Iterator[tuple[str, str]]:
    """The kinds of element that they have in another order, and that order."""
    for kind, names, others in (
        ("observation", ours.observation_names, theirs.observation_names),
        ("action", ours.action_names, theirs.action_names),
    ):
        if names and others and set(names) == set(others) and list(names) != list(others):
            yield kind, listing(others)


def point_out_differences(ours: EnvFacts, env: AnyEnv) -> None:
    theirs = read_facts(Unwrapping(env))
    if _periods_differ(ours, theirs):
        message = f"the policy's period is {ours.period:g} s, but the env's {theirs.period:g} s"
        warnings.warn(message, stacklevel=3)
    elements = theirs.observation_names or Observations.of(single_spaces(env)[0]).names
    for kind, order in _reordered(ours, EnvFacts(elements, theirs.action_names)):
        warnings.warn(
            f"the env has the policy's {kind}s in another order, {order}. They are passed by "
            "position, so this return says little",
            stacklevel=3,
        )


def expect_comparable(source: Subject, other: Subject, env: AnyEnv, is_plotted: bool) -> None:
    """Refuses a pair of which one would be at a disadvantage in any env. Both are open."""
    ours, theirs = source.expects, other.expects
    if _periods_differ(ours, theirs):
        raise UsageError(
            f"its period is {theirs.period:g} s, but the other policy's {ours.period:g} s, so one "
            "of them would run at the wrong rate. Evaluate each in its own env"
        )
    for kind, order in _reordered(ours, theirs):
        raise UsageError(
            f"it has the other policy's {kind}s in another order, {order}, and they are passed by "
            "position. Evaluate each in its own env"
        )
    unshared = set(source.unwrap(env).remaining) ^ set(other.unwrap(env).remaining)
    if unshared - _ACTION_WRAPPERS:
        raise UsageError(
            f"only one of the two acts through {listing(sorted(unshared))}, so they would not meet "
            "the same env. Give --env without it"
        )
    if is_plotted and "RescaleAction" in unshared:
        raise UsageError(
            "only one of the two acts through 'RescaleAction', so their actions have other units. "
            "Leave out --plot, and draw each alone"
        )
    known = [set(each.wrappers) for each in (source, other) if each.wrappers is not None]
    if known and (unshared := known[0] ^ known[-1]):
        raise UsageError(
            f"only one of the two was trained behind {listing(sorted(unshared))}, which may "
            "change observations or actions. Evaluate each in its own env"
        )
    if source.env and other.env and short_name(source.env) != short_name(other.env):
        warnings.warn(
            f"it was trained on {short_name(other.env)!r}, and the other policy on "
            f"{short_name(source.env)!r}. Both run in one env",
            stacklevel=3,
        )
