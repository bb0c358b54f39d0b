"""What `td3 ros` does, apart from ROS: when the policy runs, and how it stops."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, Unpack

import numpy as np

from td3_serve._core import StepWarning
from td3_serve._ros.layout import PolicyLayout
from td3_serve._ros.sensors import Sensors
from td3_serve._runtime.options import GuardOptions
from td3_serve._runtime.policy import Policy
from td3_serve._runtime.runner import Runner, describe_fault
from td3_serve._shared.observation import Floats

# So many commands in a row have the safe action before publishing ends.
_LAST_COMMANDS = 3
# In m/s and rad/s, for a policy that states no range.
_FASTEST_COMMAND = 2.0


class State(Enum):
    disabled = "publishes no command"
    enabled = "runs the policy"
    stopping = "is on its way to the safe action"
    latched = "gives the safe action, or nothing if it was tripped while disabled"


class StateMachine:
    """The services give a reason if they refuse, and otherwise an empty text."""

    def __init__(
        self, policy: Policy, sensors: Sensors, max_command: Any, **options: Unpack[GuardOptions]
    ) -> None:
        contract, self._sensors = policy.contract, sensors
        self._layout, self._max_age = PolicyLayout.of(contract), options.get("max_age") or 0
        self.runner = Runner(policy, "hold", **options)
        # It tries the first step, since a fault in that would have the safe action sent at once.
        self._trial = Runner(policy, "hold", **options | {"record_steps": 0})
        self.state, self.cause = State.disabled, ""
        self.ages = np.full(len(self._layout.terms), np.inf)
        self._is_publishing, self._repeats = False, 0
        self._action: Floats | None = None
        # A command beyond what the policy was trained on is clipped. Standing is always allowed.
        self._low, self._high = np.full((2, self._layout.size), [[-np.inf], [np.inf]], np.float32)
        for term in (term for term in self._layout.terms if term.kind == "velocity_command"):
            ends = np.array([-contract.observation_low, contract.observation_high])[:, term.place]
            usual = np.where(np.isfinite(ends), ends.clip(0), _FASTEST_COMMAND)
            limits = usual if max_command is None else np.minimum(ends.clip(0), max_command)
            self._low[term.place], self._high[term.place] = -limits[0], limits[1]
        self.is_command_clipped = False

    def _observe(self, now: float) -> Floats:
        given, self.ages = self._sensors.sample(now)
        observation: Floats = np.where(np.isfinite(given), given.clip(self._low, self._high), given)
        self.is_command_clipped = bool(((given < self._low) | (given > self._high)).any())
        return observation

    def late_terms(self) -> Iterator[str]:
        for term, age in zip(self._layout.terms, self.ages, strict=True):
            if problem := self._sensors.problem(term):
                yield f"{term.name}: {problem}"
            elif age > self._max_age:
                yield f"{term.name}: " + (
                    f"it is {age:.3g} s old" if age < np.inf else "no message yet"
                )

    def step(self, now: float) -> Floats | None:
        """The action to publish, if any."""
        observation = self._observe(now)
        if not self._is_publishing:
            return None
        action, before = self.runner.step(observation, age=float(self.ages.max())), self._action
        if self.state is State.enabled:
            status = self.runner.status
            self.cause = "" if status else self._describe_fault(self.runner)
            self.state = State.latched if status.latched else self.state
        elif self.state is State.stopping:
            self._repeats = self._repeats + 1 if np.array_equal(action, before) else 0  # type: ignore[arg-type]
            if self._repeats >= _LAST_COMMANDS:
                self.state, self._is_publishing = State.disabled, False
        self._action = action
        return action

    def _describe_fault(self, runner: Runner) -> str:
        cause = describe_fault(runner.status, runner.observation_names, runner.action_names)
        return "; ".join([cause, *self.late_terms()])

    def warnings(self) -> list[str]:
        names = ["the velocity command is clipped"] * self.is_command_clipped
        names += filter(None, [self._sensors.late_command])
        bits = self.runner.status.warnings if self.state is State.enabled else StepWarning(0)
        return names + [str(each.name) for each in bits]

    def enable(self, now: float) -> str:
        if self.state is State.latched:
            return f"it is latched, since {self.cause}. Call reset first"
        if self.state is not State.enabled:
            observation = self._observe(now)
            if late := "; ".join(self.late_terms()):
                return late
            for i in np.flatnonzero(~np.isfinite(observation)):
                term = next(term for term in self._layout.terms if i < term.place.stop)
                return f"{term.name}: it is NaN or infinite, or its quaternion is not of length 1"
            if self.state is State.stopping:
                return "it is still on its way to the safe action"
            self._trial.reset()
            self._trial.step(observation, age=0)
            if not self._trial.status:
                return self._describe_fault(self._trial)
            self.runner.reset()
            self.state, self.cause, self._is_publishing = State.enabled, "", True
        return ""

    def disable(self) -> str:
        """A latch stays."""
        if self.state is State.enabled:
            self.stop()
        return ""

    def trip(self) -> str:
        if self.state is not State.latched:
            if self._is_publishing:
                self.runner.trip()
            self.state, self.cause = State.latched, "it was tripped"
        return ""

    def reset(self) -> str:
        """It is disabled then: a robot must not start again by itself."""
        if self.state is State.latched:
            self.stop()
        return ""

    def stop(self) -> None:
        """Publishing ends once the safe action has been reached."""
        if self._is_publishing:
            self.runner.trip()
        self.state = State.stopping if self._is_publishing else State.disabled
        self.cause, self._repeats = "", 0
