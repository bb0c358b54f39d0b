"""A bag as a policy's steps: the latest messages, once a period."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from td3_serve._ros.commands import Commands
from td3_serve._ros.fields import parse_choices
from td3_serve._ros.imu_check import ImuCheck
from td3_serve._ros.layout import ACTION, PolicyLayout
from td3_serve._ros.readers import IMU, STATIC_FRAMES, action_reader, expect_by_name
from td3_serve._ros.sensors import Sensors
from td3_serve._ros.topics import TopicChoice
from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles, Floats

if TYPE_CHECKING:
    from td3_serve._ros.bags.bag import Bag

# Seconds. Stamps further than this from the bag's own times are of another clock.
_MOST_LAG = 1.0
# Seconds by which a recorder may write messages out of order.
_DISORDER = 2.0
# Seconds at the start of a topic that show the fixed frames, or that a joint is missing.
_SURVEYED = 10.0
# Periods without a command, after which its message is taken to be lost, and a step is sampled.
_PATIENCE = 1.5
# Seconds without a command, after which the controller starts anew.
_PAUSE = 0.5
# Of a longer silence on all topics, only so many periods are sampled.
_LONGEST_SILENCE = 100
# Seconds. A float has a time since 1970 to a quarter of that.
_ROUNDING = 1e-6
_PIECE = 1000


@dataclass
class Sample:
    time: float
    observation: Floats
    # Of each term.
    ages: Doubles
    # The bag's first sample, the first after a silence, or the first of a controller's run.
    starts: bool
    # The commands from here to the next sample.
    sent: list[Doubles] = field(default_factory=list)

    @property
    def action(self) -> Doubles:
        return self.sent[0] if len(self.sent) == 1 else np.mean(self.sent, axis=0)


def topic_choice(bag: "Bag") -> TopicChoice:
    @cache
    def joints_of(topic: str) -> list[str]:
        messages = (bag.decode(topic, data) for _, _, data in islice(bag.messages([topic]), 50))
        lists = (
            getattr(each, "joint_names", None) or getattr(each, "name", ()) for each in messages
        )
        return list({name: 0 for names in lists for name in names})

    return TopicChoice(bag.types, joints_of)


class Sampler:
    """Where commands come at the policy's pace, it samples when the controller did."""

    def __init__(self, bag: "Bag", layout: PolicyLayout, choices: Iterable[str]) -> None:
        self._bag, self._layout = bag, layout
        self._sensors = Sensors(layout, most_lag=_MOST_LAG, decode=bag.decode)
        chosen, choice = parse_choices(choices, layout), topic_choice(bag)
        # By term, and for the actions.
        self.sources = {name: list(map(choice.named, each)) for name, each in chosen.items()}
        for term in layout.terms:
            if term.name not in self.sources:
                self.sources[term.name] = choice.for_term(term)
            for source in self.sources[term.name]:
                self._sensors.bind(term, source, bag.types[source.topic])
        self._topics = {each.topic for term in layout.terms for each in self.sources[term.name]}
        self.commands = self._commands(choice)
        self._least_gaps = self.commands and self.commands.least_gaps(layout.period)
        self.is_in_step = bool(self._least_gaps)
        self._turned_frames = self._read_static_frames()
        self.imu_check = ImuCheck()
        kinds = {term.kind: term for term in layout.terms}
        self._gravity, self._gyro = kinds.get("gravity"), kinds.get("angular_velocity")
        self._imu_rows: list[Doubles] = []
        # When each topic's first message came, and the newest of all.
        self._first_times: dict[str, float] = {}
        self._end = math.nan

    def _commands(self, choice: TopicChoice) -> Commands | None:
        layout, is_taken = self._layout, any(term.name == ACTION for term in self._layout.terms)
        named = [] if is_taken else self.sources.pop(ACTION, [])
        sources, types = named or choice.for_actions(layout), self._bag.types
        readers = {each: action_reader(layout, each, types[each.topic]) for each in sources}
        expect_by_name(ACTION, readers.values())
        commands = Commands(self._bag, readers, len(layout.action_kinds)) if sources else None
        if commands and commands.has_values:
            self.sources.setdefault(ACTION, sources)
            return commands
        if named:
            raise UsageError(f"{' with '.join(map(str, named))} never has all of the actions")
        return None

    def _read_static_frames(self) -> list[str]:
        """Gives the IMUs' frames that are turned against the base."""
        bag, frames, start = self._bag, dict[str, str](), None
        turned = [t for t in self._layout.terms if t.kind in ("gravity", "angular_velocity")]
        topics = {each.topic for term in turned for each in self.sources[term.name]}
        imus = {topic for topic in topics if bag.types[topic] == IMU}
        static = {t for t, kind in bag.types.items() if kind == STATIC_FRAMES and "static" in t}
        for time, topic, data in bag.messages(imus | static) if imus and static else ():
            if topic in static:
                self._sensors.frames.add(bag.decode(topic, data))
            elif topic not in frames:
                frames[topic], start = bag.decode(topic, data).header.frame_id, time
            elif start is not None and time > start + _SURVEYED * 1e9:
                break
        return [each for each in frames.values() if self._sensors.frames.mount(each) is not None]

    def _events(self) -> Iterator[tuple[float, bool, int, str, bytes]]:
        """By time, with a command after the sensors' messages of the same time."""
        commands, waiting = self.commands, list[tuple[float, bool, int, str, bytes]]()
        topics = self._topics | (commands.topics if commands else set())
        for number, (nanoseconds, topic, data) in enumerate(self._bag.messages(topics)):
            time = nanoseconds / 1e9
            if time < self._end - _DISORDER:
                raise UsageError(
                    f"its messages go back in time by {self._end - time:.3g} s. Have them sorted, "
                    "as by `rosbags-convert`"
                )
            self._end = max(time, self._end)
            if topic in self._topics:
                heapq.heappush(waiting, (time, False, number, topic, data))
            if commands and topic in commands.topics:
                heapq.heappush(waiting, (time, True, number, topic, data))
            while waiting[0][0] < time - _DISORDER:
                yield heapq.heappop(waiting)
        yield from sorted(waiting)

    def _expect_readable(self, ages: Doubles, now: float) -> None:
        """A term is given up once its topics have had a while to bring it."""
        for term, age in zip(self._layout.terms, ages, strict=True):
            topics = [each.topic for each in self.sources[term.name]]
            began = max((self._first_times.get(each, math.inf) for each in topics), default=0)
            is_given_up = math.isinf(age) and (now - began > _SURVEYED or math.isinf(now))
            is_command = term.kind == "velocity_command"
            if (
                is_given_up
                or self._sensors.is_contested(term)
                or (is_command and self._sensors.problem(term))
            ):
                problem = self._sensors.problem(term) or f"{topics[0]} has no message in time"
                raise UsageError(f"for {term.name!r}, {problem}")

    def _sample(self, time: float, starts: bool, until: float = math.inf) -> Sample | None:
        """None until each sensor has been heard."""
        observation, ages = self._sensors.sample(time, until)
        self._expect_readable(ages, time)
        if np.isinf(ages).any():
            return None
        if self._gravity:
            gyro = self._sensors.timed(self._gyro) if self._gyro else np.full(4, np.nan)
            self._imu_rows.append(np.append(self._sensors.timed(self._gravity), gyro))
        return Sample(time, observation, ages, starts)

    def _samples(self) -> Iterator[Sample | None]:
        """One is given when the next is taken, since it has its commands only then."""
        period, (if_changed, if_repeated) = self._layout.period, self._least_gaps or (math.inf,) * 2
        current: Sample | None = None
        due, led_at, starts, before = math.nan, -math.inf, True, np.empty(0)
        for time, is_command, _, topic, data in self._events():
            due = time if math.isnan(due) else due
            for _ in range(_LONGEST_SILENCE):
                if time < due + _ROUNDING:
                    break
                yield current
                current = self._sample(due, starts)
                due, starts = due + period, starts and not current
            else:
                due, starts = time, True
            if not is_command:
                self._first_times.setdefault(topic, time)
                self._sensors.receive(topic, time, data)
                continue
            if not self.commands or (content := self.commands.read(topic, data)) is None:
                continue
            least = if_repeated if np.array_equal(content, before) else if_changed
            if math.isfinite(least) and time - led_at >= least:
                yield current
                # The controller cannot have seen what was measured after it made the command.
                stamp = self.commands.stamp or math.inf
                until = stamp + _ROUNDING if 0 <= time - stamp < period else math.inf
                current = self._sample(time, starts or time - led_at > _PAUSE + 2 * period, until)
                due, led_at, starts = time + _PATIENCE * period, time, starts and not current
            if current:
                current.sent.append(content)
            before = content
        yield current
        if not current:
            self._expect_readable(self._sensors.sample(self._end)[1], math.inf)

    def pieces(self) -> Iterator[list[Sample]]:
        samples = filter(None, self._samples())
        while piece := list(islice(samples, _PIECE)):
            if self._imu_rows:
                self.imu_check.add(np.array(self._imu_rows))
                self._imu_rows.clear()
            yield piece

    def imu_faults(self, stands_upright: bool) -> Iterator[tuple[str, str, str]]:
        """The term, the kind of finding, and its text."""
        for kind, finding, detail in self.imu_check.faults(stands_upright):
            if term := self._gravity if kind == "gravity" else self._gyro:
                yield term.name, finding, detail

    def notes(self) -> Iterator[str]:
        """What was assumed. Whole once the bag has been read."""
        for name in (name for name, sources in self.sources.items() if not sources):
            yield f"The bag has no velocity command, so {name} is zero"
        if self._sensors.late_command:
            yield self._sensors.late_command.capitalize()
        for frame in self._turned_frames:
            yield f"The IMU's readings are turned from {frame} to the base, by the static frames"
        for topic in (topic for topic, is_used in self._sensors.uses_stamps.items() if not is_used):
            yield f"The stamps of {topic} are of another clock, so ages count from arrival"
