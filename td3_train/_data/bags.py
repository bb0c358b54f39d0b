"""A ROS bag as transitions, bound to an env's terms as `td3 replay` binds it to a policy's."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from td3_serve._ros.bags import open_bag
from td3_serve._ros.commands import Commands
from td3_serve._ros.fields import split_choice
from td3_serve._ros.layout import ACTION, PolicyLayout, terms_of
from td3_serve._ros.readers import ACTION_FIELDS, IMU, JOINT_STATE, TRAJECTORY, JointReader
from td3_serve._ros.sampling import Sample, Sampler, topic_choice
from td3_serve._ros.topics import COMMAND_TOPIC, TopicChoice
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.kinds import implied_kind
from td3_train._data.recordings import Reward, expect_the_envs_units, with_rewards
from td3_train._envs.interface import EnvFacts, Interface

if TYPE_CHECKING:
    from td3_serve._ros.bags.bag import Bag


def _commands(
    bag: "Bag", choice: TopicChoice, topics: Sequence[str]
) -> tuple[list[str], str, float]:
    """The joints that a controller commands, the kind of action, and its period."""
    named = [choice.named(field) for name, field in map(split_choice, topics) if name == ACTION]
    candidates = choice.candidates([JOINT_STATE, TRAJECTORY], True)
    for source in (named or choice.one_of(candidates, ACTION, COMMAND_TOPIC))[-1:]:
        is_named = bag.types[source.topic] in (JOINT_STATE, TRAJECTORY)
        joints = choice.joints_of(source.topic) if is_named else []
        for kind, field in ACTION_FIELDS.items() if joints else ():
            if source.path in ("", f".{field}"):
                reader = JointReader(joints, [field] * len(joints))
                commands = Commands(bag, {source: reader}, len(joints))
                if commands.has_values and commands.interval:
                    return joints, kind, float(f"{commands.interval:.2g}")
    raise UsageError(
        "it has no commands for named joints, which a run without an env takes its actions from. "
        "Give an env, whose terms and actions it is then bound to"
    )


def described(path: Path, topics: Sequence[str]) -> tuple[tuple[Any, Any], EnvFacts]:
    """The spaces and the facts of a run without an env: the commanded joints, and any IMU."""
    with open_bag(path) as bag:
        joints, kind, period = _commands(bag, choice := topic_choice(bag), topics)
        terms: dict[str, Sequence[str]] = {"joint_pos": joints, "joint_vel": joints}
        terms |= dict.fromkeys(["gyro", "gravity"] if IMU in bag.types.values() else (), "xyz")
        terms |= {"velocity_command": ("x", "y", "yaw")} if choice.velocity_commands() else {}
    boxes = [(name, spaces.Box(-np.inf, np.inf, (len(each),))) for name, each in terms.items()]
    names = [f"{term}.{name}" for term, each in terms.items() for name in each]
    facts = EnvFacts(names, joints, period, [kind] * len(joints))
    return (spaces.Dict(boxes), spaces.Box(-np.inf, np.inf, (len(joints),))), facts


def _layout(interface: Interface) -> PolicyLayout:
    observations, actions = interface.exported.stored_observations, interface.exported.actions
    if not interface.period:
        raise UsageError("the env has no period to sample it at. Give the setting period")
    kinds = {name: implied_kind(name, size) for name, size in observations.terms}
    terms = terms_of(observations.places, observations.size, observations.names, kinds, {})
    action_kinds = actions.kinds or ["unknown"] * actions.size
    return PolicyLayout(terms, actions.names, action_kinds, interface.period)


def _columns(piece: list[Sample], layout: PolicyLayout) -> Iterator[Any]:
    none = np.full(len(layout.action_kinds), np.nan)
    yield np.array([each.observation for each in piece])
    yield np.array([each.action if each.sent else none for each in piece])
    yield np.array([each.sent[0] if each.sent else none for each in piece])
    yield np.array([each.time for each in piece])
    yield np.array([each.starts for each in piece])
    yield np.array([each.ages > layout.usual_max_age for each in piece])


def transitions(
    path: Path, topics: Sequence[str], interface: Interface, reward: Reward | None
) -> dict[str, Any]:
    """One for each period that has a command, and fresh, finite readings at both of its ends."""
    expect_the_envs_units(interface)
    layout = _layout(interface)
    with open_bag(path) as bag:
        if not (sampler := Sampler(bag, layout, topics)).commands:
            raise UsageError("it has no commands for the actions. Name them: --topic action=TOPIC")
        pieces = [list(_columns(piece, layout)) for piece in sampler.pieces()]
        cut = bag.cut_files
    for term, _, detail in sampler.imu_faults(False):
        raise UsageError(f"{term}: {detail}")
    for note in [*sampler.notes(), *[f"{listing(cut)} is cut off or damaged"] * bool(cut)]:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    obs, action, first, times, starts, is_stale = map(np.concatenate, zip(*pieces, strict=True))
    is_good = np.isfinite(obs).all(1) & ~is_stale.any(1)
    is_whole = is_good[:-1] & is_good[1:] & ~starts[1:] & np.isfinite(action[:-1]).all(1)
    is_whole &= abs(np.diff(times) / layout.period - 1) < 0.4
    if not is_whole.any():
        late = [
            t.name for t, share in zip(layout.terms, is_stale.mean(0), strict=True) if share > 0.3
        ]
        cause = f": {listing(late)} is often over {layout.usual_max_age:g} s old" * bool(late)
        raise UsageError(f"none of its {len(obs):,} steps has a command and fresh readings{cause}")
    arrays = {
        "obs": obs[:-1],
        "action": action[:-1],
        "first_action": first[:-1],
        "next_obs": obs[1:],
    }
    arrays["truncated"] = ~np.append(is_whole[1:], False)
    arrays["terminated"] = np.zeros_like(is_whole)
    whole = {name: rows[is_whole] for name, rows in arrays.items()}
    return with_rewards(whole, EnvFacts(), interface, reward)
