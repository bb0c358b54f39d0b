"""The faults that the guard would have for a log which a runner did not record."""

from collections import Counter

from td3_serve import _core
from td3_serve._core import Fault
from td3_serve._replay.findings import Finding, counted_rows
from td3_serve._replay.steps import LoggedSteps
from td3_serve._runtime.policy import Policy
from td3_serve._runtime.runner import Runner, describe_fault

# NaN and infinity have findings of their own.
_REPORTED = (Fault.tilted, Fault.observation_beyond_limit, Fault.frozen_observation, Fault.runaway)


class GuardChecks:
    """Each row is a step under default options. After a latch, the runner is reset."""

    def __init__(self, policy: Policy) -> None:
        rules = _core.Rules(policy.contract)
        has_rules = rules.tilts or rules.limit_low or rules.frozen or rules.runaway
        self._runner = (
            Runner(policy, "hold", hold_steps=_core.never_latch - 1) if has_rules else None
        )
        self._rows = 0
        self._counts: Counter[Fault] = Counter()
        self._onsets: dict[Fault, tuple[int, _core.Status]] = {}

    def add(self, steps: LoggedSteps) -> None:
        if not (runner := self._runner) or steps.states is not None:  # a recording has its own
            return
        rows = zip(steps.observations, steps.starts_episode, steps.fresh, strict=True)
        for observation, starts, is_fresh in rows:
            if starts or runner.status.latched:
                runner.reset()
            self._rows += 1
            if not is_fresh:
                continue
            runner.step(observation)
            if not (status := runner.status) and status.fault in _REPORTED:
                self._counts[status.fault] += 1
                self._onsets.setdefault(status.fault, (self._rows, status))

    def findings(self, names: list[str]) -> list[Finding]:
        return [
            Finding(
                "runner",
                "fault",
                f"{fault.name} in {counted_rows(self._counts[fault])}, first in row {row:,}: "
                + describe_fault(status, names, None),
                row,
            )
            for fault, (row, status) in self._onsets.items()
        ]
