"""Whether a spec makes the observations that the env made, in episodes that training recorded."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._data.first_steps import Recorded
from td3_train._spec.network import Controller, Network
from td3_train._spec.terms.reference import Episode
from td3_train._spec.terms.resolved import Layout, ResolvedTerm

# Of a term's scale. An env's clock in float32 drifts by nearly as much.
_TOLERANCE = 2e-3


def values_of(term: ResolvedTerm, layout: Layout, observations: Doubles) -> Doubles | None:
    """Before its offset and scale. None if the network does not take its newest value."""
    if not (columns := layout.columns.get((term.name, 0))):
        return None
    return term.offset + observations[:, columns] / np.where(term.scale, term.scale, np.inf)


def _quaternions(gravity: Doubles, order: str) -> Doubles:
    """The shortest turns that give it."""
    x, y, z = gravity.T
    parts = {"w": np.linalg.norm(gravity, axis=1) - z + 1e-12, "x": -y, "y": x, "z": 0 * z}
    turns = np.column_stack([parts[each] for each in order])
    return np.asarray(turns / np.linalg.norm(turns, axis=1, keepdims=True))


def readings(layout: Layout, observations: Doubles, is_gravity: Sequence[str] = ()) -> Doubles:
    """What a caller would have given. A term that only the guard takes is at rest."""
    parts = []
    for term in layout.of_source(None):
        if (values := values_of(term, layout, observations)) is None:
            is_down = term.stated.quaternion or term.name in is_gravity
            values = np.tile([0.0, 0, -1] if is_down else term.offset, (len(observations), 1))
        order = term.stated.quaternion
        parts.append(_quaternions(values, order) if order else values)
    return np.hstack(parts)


def _with_random_starts(layout: Layout, episodes: Sequence[Recorded]) -> list[Layout]:
    """For each episode. Where an env draws a clock's first phase, the actor knows every one.

    Of clocks that one draw moves together, it knows only their one offset from each other.
    """
    each = [dict(layout.terms) for _ in episodes]
    firsts = np.array([episode.observations[0] for episode in episodes])
    draws: list[Doubles] = []
    for term in sorted(layout.of_source("gait_phase"), key=lambda term: -(term.stated.period or 0)):
        if (values := values_of(term, layout, firsts)) is None:
            continue
        is_running = np.linalg.norm(values, axis=1) > 0.5
        if not is_running.all() or np.ptp(values, axis=0).max() < _TOLERANCE:
            continue
        speed, phases = math.tau / (term.stated.period or 1), np.arctan2(*values.T)
        draws.append(phases / speed - term.stated.start)
        offsets = [np.exp(1j * (phases - speed * draw)) for draw in draws]
        first = next(i for i, each in enumerate(offsets) if abs(each - each[0]).max() < _TOLERANCE)
        for terms, start in zip(each, (term.stated.start + draws[first]).tolist(), strict=True):
            terms[term.name] = replace(term, stated=term.stated.model_copy(update={"start": start}))
    return [replace(layout, terms=terms) for terms in each]


def _network_inputs(network: Network, layout: Layout, episode: Recorded) -> Doubles:
    """What the spec gives a network that answers as the actor did."""
    inputs: list[Doubles] = []

    def answer() -> Controller:
        def step(given: Doubles) -> Doubles:
            inputs.append(given)
            return np.asarray(episode.actions[len(inputs) - 1])

        return step

    run = Episode(replace(network, reference=answer), layout)
    for row in readings(layout, episode.observations):
        run(row)
    return np.array(inputs)


def expect_same_inputs(
    network: Network, layout: Layout, episodes: Sequence[Recorded], commands: Collection[str]
) -> None:
    """A reading is taken from its newest frame, so this tests its clip and what the file keeps."""
    history = " and of the history" * any(age for _, age in layout.columns)
    for episode, own in zip(episodes, _with_random_starts(layout, episodes), strict=True):
        made = _network_inputs(network, own, episode)
        for (name, age), columns in layout.columns.items():
            term = layout.terms[name]
            ours, theirs = made[:, columns], episode.observations[:, columns]
            # A quaternion loses gravity's length, which noise in the env may have changed.
            if term.stated.quaternion:
                continue
            if name in commands:  # a clip may allow the robot less than it was trained for
                ends = np.where(term.scale, term.scale, 1) * np.array(term.clip)
                theirs = theirs.clip(ends.min(0), ends.max(0))
            allowed = _TOLERANCE * abs(term.scale) + 1e-5 * abs(theirs)
            for step, i in np.argwhere(abs(ours - theirs) > allowed)[:1].tolist():
                when = f" from {age} step{'s' * (age > 1)} before" * bool(age)
                raise UsageError(
                    f"the file would not act as the actor did: on step {step + 1} of an episode, "
                    f"element {i} of {name!r}{when} was {theirs[step, i]:.4g} in the env, but the "
                    f"spec makes {ours[step, i]:.4g}. Check the order of the terms{history}, and "
                    "this one's keys"
                )
