"""What a rehearsal showed, as JSON and in words."""

import math
from typing import Any

import numpy as np

from td3_serve import Policy, Runner
from td3_serve._runtime.runner import describe_fault
from td3_serve._shared.errors import printable
from td3_serve._shared.observation import Doubles, Floats
from td3_serve._sim.rehearsal import SETTLING_SECONDS, Event, RehearsalResult

_AXES = "x", "y", "yaw"
# A command is followed within this share of it. A robot that should keep still, or not turn, may
# drift by these, in m/s and rad/s.
_TOLERANCE, _DRIFT, _TURNING = 0.25, 0.1, 0.1
_SATURATED = 0.2  # the share of steps that is worth a warning


def command_cuts(policy: Policy, observation: Floats, command: Doubles) -> list[str]:
    """A clip is inside the graph, so it shows only in that a smaller command does the same."""
    contract = policy.contract
    terms = [t for t, kind in contract.observation_kinds.items() if kind == "velocity_command"]
    starts = np.array([contract.observation_terms[term].start for term in terms], int)

    def effect(axis: int, share: float) -> Floats:
        row = observation[None].copy()
        row[0, starts + axis] = share * command[axis]
        return np.hstack(policy(row, None) if contract.state_size else [policy(row)])

    cuts = []
    for axis in np.flatnonzero(command).tolist():
        whole, low, high = effect(axis, 1), 0.0, 0.99
        asked = f"the command's {_AXES[axis]} of {command[axis]:g}"
        if not np.array_equal(effect(axis, high), whole):
            continue
        if np.array_equal(effect(axis, 0), whole):
            cuts.append(f"The policy takes {asked} as 0")
            continue
        for _ in range(24):
            middle = (low + high) / 2
            is_cut = np.array_equal(effect(axis, middle), whole)
            low, high = (low, middle) if is_cut else (middle, high)
        cuts.append(f"The policy's own clip cuts {asked} to {high * command[axis]:.3g}")
    return cuts


def _misses(velocity: Doubles, command: Doubles) -> list[str]:
    speed, error = math.hypot(*command[:2]), math.dist(velocity[:2], command[:2])
    yaw_error = abs(velocity[2] - command[2])

    def allowed(size: float, drift: float) -> float:
        """At most half the command, so that keeping still never passes for following it."""
        return max(_TOLERANCE * size, min(drift, size / 2)) if size else drift

    misses = [f"{error:.2f} m/s"] * (error > allowed(speed, _DRIFT))
    return misses + [f"{yaw_error:.2f} rad/s"] * int(yaw_error > allowed(abs(command[2]), _TURNING))


def _time(event: Event | None) -> float | None:
    return round(event.time, 6) if event else None


def _triple(values: Doubles) -> str:
    x, y, yaw = values.round(2) + 0.0
    return f"x {x:5.2f}  y {y:5.2f} m/s  yaw {yaw:5.2f} rad/s"


class Report:
    def __init__(
        self, outcome: RehearsalResult, runner: Runner, is_mobile: bool, notes: list[str]
    ) -> None:
        self._outcome, self._runner, self._is_mobile = outcome, runner, is_mobile
        self._is_commanded = takes_command(runner.policy)
        self._notes = notes + self._warnings()
        self.has_failed = bool(outcome.fall or outcome.latch or outcome.divergence)
        self._error: float | None = None
        self._misses: list[str] | None = None  # None where that cannot be judged
        if self._is_commanded and outcome.velocity is not None and outcome.command is not None:
            self._error = math.dist(outcome.velocity[:2], outcome.command[:2])
            if not outcome.is_steered:
                self._misses = _misses(outcome.velocity, outcome.command)

    def _warnings(self) -> list[str]:
        counters, names = self._runner.counters, self._runner.observation_names
        lines = [f"MuJoCo warns: {each.rstrip('.')}" for each in self._outcome.warnings[:3]]
        if unusual := counters.observation_out_of_range:
            which = [
                f", most often {names[i]!r}"
                for i, _ in self._outcome.unusual.most_common(1)
                if names
            ]
            lines.append(
                f"In {unusual} of {counters.steps} steps a reading was out of the policy's range"
                + "".join(which)
            )
        if counters.action_clipped:
            lines.append(
                f"In {counters.action_clipped} of {counters.steps} steps a bound cut the action"
            )
        return lines

    def document(self) -> dict[str, Any]:
        outcome = self._outcome
        return {
            "seconds": round(outcome.seconds, 6),
            "distance": outcome.distance if self._is_mobile else None,
            "velocity": None if outcome.velocity is None else outcome.velocity.tolist(),
            "velocity_error": self._error,
            "followed": None if self._misses is None else not (self._misses or self.has_failed),
            "fell_at": _time(outcome.fall),
            "latched_at": _time(outcome.latch),
            "diverged_at": _time(outcome.divergence),
            "faults": self._runner.counters.faults,
            "saturated": outcome.saturated,
            "action_rate": outcome.action_rate,
            "notes": self._notes,
        }

    def _fault(self, event: Event) -> str:
        assert event.status is not None
        runner = self._runner
        cause = describe_fault(event.status, runner.observation_names, runner.action_names)
        return f"at {event.time:.2f} s: {cause}"

    def _troubles(self) -> list[str]:
        outcome, lines = self._outcome, []
        if event := outcome.divergence:
            lines.append(
                f"The simulation DIVERGED after {event.time:.2f} s, and ends there. Check the "
                f"gains, and try a shorter timestep. MuJoCo says: {event.cause.rstrip('.')}"
            )
        if event := outcome.fall:
            lines.append(f"The robot FELL at {event.time:.2f} s: {event.cause}")
        if outcome.latch:
            lines.append(f"The guard LATCHED {self._fault(outcome.latch)}")
        if outcome.first_fault and outcome.first_fault is not outcome.latch:
            lines.append(f"The first FAULT was {self._fault(outcome.first_fault)}")
        if self._misses:
            misses = " and ".join(self._misses)
            lines.append(f"The command was NOT FOLLOWED: the velocity is off by {misses}")
        if outcome.saturated > _SATURATED:
            lines.append(f"A motor was SATURATED in {outcome.saturated:.0%} of the steps")
        return lines

    def _all_is_well(self) -> str:
        time = f"{self._outcome.seconds:g} s"
        if self._misses is not None:
            return f"The robot followed the command for {time}, with no fall and no fault"
        if not self._is_mobile:
            return f"No fault in {time}. The base has no free joint, so no motion of it is judged"
        if not self._is_commanded:
            why = "The policy takes no command"
        elif self._outcome.is_steered:
            why = "The command was steered, so whether it was followed is not judged"
        else:
            why = (
                "That is too short to judge whether the command is followed: give more than "
                f"{SETTLING_SECONDS} s"
            )
        return f"No fall and no fault in {time}. {why}"

    def text(self) -> str:
        outcome, rows = self._outcome, {}
        if self._error is not None and outcome.command is not None:
            rows["mean command" if outcome.is_steered else "command"] = _triple(outcome.command)
        if outcome.velocity is not None:
            rows["velocity"] = f"{_triple(outcome.velocity)}  (mean after {SETTLING_SECONDS} s)"
        if self._error is not None:
            rows["velocity error"] = f"{self._error:.2f} m/s"
        if self._is_mobile:
            rows["distance"] = f"{outcome.distance:.2f} m in {outcome.seconds:g} s"
        counters = self._runner.counters
        rows["faults"] = f"{counters.faults} of {counters.steps} steps"
        rows["saturated"] = f"{outcome.saturated:.1%} of the physics steps"
        rows["action rate"] = f"{outcome.action_rate:.3g} per second"
        lines = [f"{line}." for line in self._troubles() or [self._all_is_well()]]
        lines += [f"  {label:<16}{value}" for label, value in rows.items()]
        return "\n".join(map(printable, lines + [f"{note}." for note in self._notes]))


def takes_command(policy: Policy) -> bool:
    return "velocity_command" in policy.contract.observation_kinds.values()
