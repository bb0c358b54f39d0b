"""The closed loop of a runner and a robot, and what is measured in it."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import mujoco
import numpy as np

from td3_serve import Runner
from td3_serve._core import Status, StepWarning
from td3_serve._shared.observation import Doubles, Floats
from td3_serve._sim.ground import FallDetector
from td3_serve._sim.model import collecting_warnings
from td3_serve._sim.robot import Robot

SETTLING_SECONDS = 2  # left out of the mean velocity
PUSH_SECONDS = 0.2
_FRAME_RATE = 25

# It is called for each frame, and ends the rehearsal by returning False.
Watcher = Callable[[], bool]


@dataclass(frozen=True)
class Scenario:
    seconds: float  # may be infinite
    delay: float
    push: float  # newtons, to the robot's left
    push_at: float


@dataclass(frozen=True)
class Event:
    time: float
    cause: str = ""
    status: Status | None = None


@dataclass
class RehearsalResult:
    seconds: float = 0
    distance: float = 0
    # Means after the settling time.
    velocity: Doubles | None = None
    command: Doubles | None = None
    is_steered: bool = False
    saturated: float = 0
    action_rate: float = 0
    fall: Event | None = None
    first_fault: Event | None = None
    latch: Event | None = None
    divergence: Event | None = None
    warnings: list[str] = field(default_factory=list)  # MuJoCo's
    # How often each element of the observation was named as out of its range.
    unusual: Counter[int] = field(default_factory=Counter)


def steps_per_frame(robot: Robot) -> int:
    return max(1, round(1 / (_FRAME_RATE * robot.timestep)))


class Rehearsal:
    """The runner steps once a period, and the motors at each physics step."""

    def __init__(self, robot: Robot, runner: Runner, plan: Scenario) -> None:
        self._robot, self._runner, self._plan = robot, runner, plan
        self._outcome, self._extras = RehearsalResult(), runner.extras
        base = robot.binding.base
        self._falls = FallDetector(robot.model, robot.data, base) if robot.is_mobile else None
        self._start, self._first_command = robot.position, robot.command.copy()
        self.delay_steps = round(plan.delay / robot.timestep)
        # Actions on their way to the motors: the step at which each arrives, and its gains.
        self._pending: deque[tuple[int, Floats, dict[str, Floats]]] = deque()
        self._push = np.zeros(3)
        self._action: Floats | None = None
        self._sums, self._samples = np.zeros((2, 3)), 0  # of the velocity and the command
        self._squared_changes, self._changes = 0.0, 0

    def _measure(self, time: float) -> None:
        robot, outcome = self._robot, self._outcome
        outcome.seconds = time
        if self._falls is None:
            return
        outcome.distance = math.dist(robot.position, self._start)
        if not outcome.fall and (cause := self._falls.cause()):
            outcome.fall = Event(time, cause)
        outcome.is_steered |= bool((robot.command != self._first_command).any())
        if time > SETTLING_SECONDS + 1e-9:
            self._sums += robot.velocity, robot.command
            self._samples += 1

    def _act(self, step: int, observation: Floats) -> None:
        action, outcome = self._runner.step(observation), self._outcome
        status = self._runner.status
        if not status.ok:
            event = Event(step * self._robot.timestep, status=status)
            outcome.first_fault = outcome.first_fault or event
            outcome.latch = outcome.latch or (event if status.latched else None)
        elif status.element is not None and StepWarning.action_clipped not in status.warnings:
            outcome.unusual[status.element] += 1
        if self._action is not None:
            change = np.subtract(action, self._action, dtype=float)
            self._squared_changes += change @ change
            self._changes += len(change)
        self._action = action
        gains = {name: values.copy() for name, values in self._extras.items()}
        self._pending.append((step + self.delay_steps, action, gains))

    def _shove(self, steps_in: int) -> None:
        """Level, and across the heading that the robot has when the push begins."""
        robot, base = self._robot, self._robot.binding.base
        if steps_in == 0:
            heading = math.atan2(robot.data.xmat[base, 3], robot.data.xmat[base, 0])
            self._push = self._plan.push * np.array([-math.sin(heading), math.cos(heading), 0])
        share = min(max(PUSH_SECONDS / robot.timestep - steps_in, 0), 1)
        robot.data.xfrc_applied[base, :3] = share * self._push

    def _loop(self, watchers: Sequence[Watcher]) -> None:
        robot, plan, pending = self._robot, self._plan, self._pending
        substeps, frame_steps, timestep = robot.substeps, steps_per_frame(robot), robot.timestep
        end, saturated = plan.seconds / timestep - 1e-6, 0
        push_start = round(plan.push_at / timestep)
        push_end = push_start + math.ceil(PUSH_SECONDS / timestep) if plan.push else -1
        for step in count():
            if step % substeps == 0:
                if robot.divergence():
                    return
                observation = robot.observe()
                self._measure(step * timestep)
                self._outcome.saturated = saturated / max(step, 1)
                if step and step >= end:
                    return
                self._act(step, observation)
            is_frame = watchers and step % frame_steps == 0
            if is_frame and (robot.divergence() or not all(watch() for watch in watchers)):
                return
            if pending and pending[0][0] == step:
                robot.motors.command(*pending.popleft()[1:])
            if push_start <= step <= push_end:
                self._shove(step - push_start)
            saturated += robot.step()

    def run(self, watchers: Sequence[Watcher] = ()) -> RehearsalResult:
        """To the end of the period in which the plan's time is up."""
        outcome = self._outcome
        with collecting_warnings() as warnings:
            try:
                self._loop(watchers)
                failure = self._robot.divergence()
            except mujoco.FatalError as error:
                failure = str(error)
        if failure:
            outcome.divergence = Event(outcome.seconds, " ".join(failure.split()))
        else:
            outcome.warnings = [" ".join(each.split()) for each in dict.fromkeys(warnings)]
        if self._samples:
            outcome.velocity, outcome.command = self._sums / self._samples
        period = self._robot.substeps * self._robot.timestep
        outcome.action_rate = math.sqrt(self._squared_changes / max(self._changes, 1)) / period
        return outcome
