"""The newest value of each element of the observation, and how old it is."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from td3_serve._ros import rotations
from td3_serve._ros.fields import Field
from td3_serve._ros.layout import PolicyLayout, PolicyTerm
from td3_serve._ros.readers import (
    JointReader,
    Reader,
    expect_by_name,
    find_joint,
    stamp_of,
    term_reader,
)
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles, Floats

# Seconds after which a velocity command becomes zero, as in ros2_controllers' drives.
COMMAND_TIMEOUT = 0.5
_MOST_WAITING = 1000
# Seconds. Joints that change hands three times in so long have two publishers.
_CONTEST = 3.0


@dataclass
class _Latest:
    term: PolicyTerm
    # Gravity has room for a quaternion, with w first.
    values: Doubles
    # When each was measured. Minus infinity if it has never come.
    times: Doubles
    readers: dict[Field, Reader] = field(default_factory=dict)
    is_quaternion: bool = False
    # Why the newest message could not be read.
    problem: str = ""
    # For each joint, which list of names had it last; and the latest times at which that changed.
    owners: dict[int, object] = field(default_factory=dict)
    takeovers: deque[float] = field(default_factory=lambda: deque([-math.inf] * 3, 3))

    def note_owner(self, owner: object, places: list[int], time: float) -> None:
        if any(self.owners.get(place, owner) != owner for place in places):
            self.takeovers.append(time)
        self.owners |= dict.fromkeys(places, owner)


class Sensors:
    """`receive` each message, and `sample` once a period. Times are seconds on one clock.

    A message is only decoded if no newer one has replaced all that it has.
    """

    def __init__(
        self,
        layout: PolicyLayout,
        command_timeout: float = COMMAND_TIMEOUT,
        most_lag: float = math.inf,
        decode: Callable[[str, Any], Any] = lambda _, message: message,
    ) -> None:
        """A topic whose first stamp is over `most_lag` from its arrival is timed by arrival."""
        self._layout, self._timeout = layout, command_timeout
        self._most_lag, self._decode = most_lag, decode
        self.frames = rotations.StaticFrames()
        self._latest = {}
        for term in layout.terms:
            size = 4 if term.kind == "gravity" else term.size
            self._latest[term.name] = _Latest(term, np.full(size, np.nan), np.full(size, -np.inf))
        self._by_topic: dict[str, list[tuple[_Latest, Field, Reader]]] = {}
        self._waiting: dict[str, deque[tuple[float, Any]]] = {}
        # By topic: whether its stamps count.
        self.uses_stamps: dict[str, bool] = {}
        # A text, once a velocity command has been too old when it came.
        self.late_command = ""
        self._now = -math.inf

    def bind(self, term: PolicyTerm, source: Field, message_type: str) -> None:
        latest = self._latest[term.name]
        latest.readers[source] = reader = term_reader(term, source, message_type, self.frames)
        expect_by_name(term.name, latest.readers.values())
        self._by_topic.setdefault(source.topic, []).append((latest, source, reader))
        self._waiting.setdefault(source.topic, deque(maxlen=_MOST_WAITING))

    def receive(self, topic: str, time: float, message: Any) -> None:
        self._waiting[topic].append((time, message))

    def _measured_at(self, topic: str, arrival: float, message: Any) -> float:
        """A stamp far in the future is as little to be trusted as one that far in the past."""
        stamp = stamp_of(message)
        if stamp is None or 0 < stamp - arrival < self._layout.usual_max_age:
            return arrival
        lag = abs(arrival - stamp)
        return arrival - lag * self.uses_stamps.setdefault(topic, lag <= self._most_lag)

    def _read(self, topic: str, until: float) -> None:
        users, too_new = self._by_topic[topic], []
        lacking = [np.ones(len(latest.values), bool) for latest, _, _ in users]
        for arrival, raw in reversed(self._waiting[topic]):
            message = self._decode(topic, raw)
            time = self._measured_at(topic, arrival, message)
            if time > until:
                too_new.append((arrival, raw))
                continue
            for (latest, source, reader), is_lacking in zip(users, lacking, strict=True):
                try:
                    places, values = reader(message)
                except UsageError as error:
                    latest.problem, is_lacking[:] = f"{source}: {error}", False
                    continue
                if latest.term.kind == "velocity_command" and arrival - time > self._timeout:
                    self.late_command = (
                        f"velocity commands on {topic} are {arrival - time:.2g} s old by their "
                        "stamps when they come, and so count as zero"
                    )
                if isinstance(reader, JointReader):
                    latest.note_owner((source, hash(reader.last_names)), places.tolist(), arrival)
                    places, values = places[is_lacking[places]], values[is_lacking[places]]
                    latest.times[places], is_lacking[places] = time, False
                elif is_lacking[0]:
                    latest.times[:], is_lacking[:] = time, False
                    latest.is_quaternion = latest.term.kind == "gravity" and len(values) == 4
                else:
                    continue
                latest.values[places], latest.problem = values, ""
            if not any(each.any() for each in lacking):
                break
        self._waiting[topic] = deque(reversed(too_new), _MOST_WAITING)

    def _forget(self, now: float) -> None:
        """A simulator's clock has jumped back, and what was old would become new again."""
        for latest in self._latest.values():
            latest.times[:] = -np.inf
            latest.takeovers.extend([-math.inf] * 3)
        for topic, waiting in self._waiting.items():
            self._waiting[topic] = deque((e for e in waiting if e[0] <= now), _MOST_WAITING)

    def is_contested(self, term: PolicyTerm) -> bool:
        return self._now - self._latest[term.name].takeovers[0] < _CONTEST

    def sample(self, now: float, until: float = math.inf) -> tuple[Floats, Doubles]:
        """The observation, and each term's age: infinite if a part of it has never come.

        What was measured after `until` is kept for the next sample.
        """
        if now < self._now:
            self._forget(now)
        self._now = now
        for topic in (topic for topic, waiting in self._waiting.items() if waiting):
            self._read(topic, until)
        observation, ages = np.empty(self._layout.size), np.empty(len(self._latest))
        for i, latest in enumerate(self._latest.values()):
            term, values = latest.term, latest.values
            ages[i] = now - latest.times.min()
            if term.kind == "velocity_command":
                values, ages[i] = (values if ages[i] <= self._timeout else np.zeros(3)), 0
            elif term.quaternion:
                values = values[["wxyz".index(axis) for axis in term.quaternion]]
            elif term.kind == "gravity":
                values = rotations.gravity(values) if latest.is_quaternion else values[:3]
            observation[term.place] = np.nan if self.is_contested(term) else values
        with np.errstate(over="ignore"):
            return observation.astype(np.float32), ages

    def timed(self, term: PolicyTerm) -> Doubles:
        """When a term was measured, and then its values: gravity's quaternion, or else NaN."""
        latest = self._latest[term.name]
        is_known = latest.is_quaternion or term.kind != "gravity"
        return np.append(latest.times[0], latest.values * (1 if is_known else np.nan))

    def joints_seen(self) -> list[str]:
        """As the robot spells them."""
        readers = (reader for users in self._by_topic.values() for _, _, reader in users)
        return list({n: 0 for each in readers if isinstance(each, JointReader) for n in each.seen})

    def problem(self, term: PolicyTerm) -> str:
        """Why messages that have come do not give the term, or nothing."""
        latest, seen = self._latest[term.name], self.joints_seen()
        sources = " and ".join(map(str, latest.readers))
        if self.is_contested(term):
            return f"{sources} has the same joints from two publishers, in turn"
        is_by_name = any(isinstance(each, JointReader) for each in latest.readers.values())
        if latest.problem or not (is_by_name and seen and term.joints):
            return latest.problem
        absent = [n for n, time in zip(term.joints, latest.times, strict=True) if time == -np.inf]
        if unknown := [name for name in absent if find_joint(name, seen) is None]:
            spare = [name for name in seen if find_joint(name, term.joints) is None]
            others = f". Its other joints are {listing(spare, 30)}" * bool(spare)
            return f"{sources} has no joint {listing(unknown, 30)}{others}"
        return f"{sources} has an empty field for {listing(absent)}" if absent else ""
