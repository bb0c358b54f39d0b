"""Python's side of the guard, which itself is C++."""

import math
import os
import warnings
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Unpack

from td3_serve import _core
from td3_serve._core import Fault
from td3_serve._runtime.guard_summary import action_labels, unobserved
from td3_serve._runtime.options import Fallback, GuardOptions, native_options, per_action
from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import (
    PolicyError,
    RecordingError,
    StepError,
    UsageError,
    did_you_mean,
    reraised_as,
)
from td3_serve._shared.observation import Flattener, Floats

_CAUSES = {
    Fault.non_finite_observation: "observation {observation} is NaN or infinite",
    Fault.non_finite_action: "the policy computed NaN or infinity for action {action}",
    Fault.non_finite_state: "the policy's memory became NaN or infinite",
    Fault.stale_observation: "the observation is older than max_age",
    Fault.observation_beyond_limit: "observation {observation} is beyond observation_limit, "
    "outside the space with limit_to_space, or gravity or a quaternion that is not of length 1",
    Fault.wrong_size: "a buffer has the wrong size",
    Fault.missed_deadline: "no answer from the server was collected by the deadline",
    Fault.backend_failed: "the back end failed",
    Fault.tilted: "the robot is tilted beyond max_tilt, by observation {observation}",
    Fault.tripped: "trip() was called",
    Fault.frozen_observation: "the term of observation {observation} has stopped changing",
    Fault.runaway: "the policy's memory or action has run away",
}


def describe_fault(
    status: _core.Status, observation_names: list[str] | None, action_names: list[str] | None
) -> str:
    element = status.element
    culprit = ", after an outlier in observation {observation}"
    cause = _CAUSES[status.fault] + culprit * (
        status.fault == Fault.runaway and element is not None
    )

    def label(names: list[str] | None) -> str:
        if names and element is not None and element < len(names):
            return f"{element} ({names[element]!r})"
        return str(element)

    return cause.format(observation=label(observation_names), action=label(action_names))


class Counters(NamedTuple):
    """Since the runner was made. The four warnings count the steps that had them."""

    steps: int
    evaluations: int
    faults: int
    latches: int
    action_clipped: int
    change_limited: int
    observation_out_of_range: int
    resets: int
    swaps: int
    observation_outside_space: int


class Guarded(_core.Runner):
    """`step`, `reset` and `status` over any back end, local or remote."""

    def __init__(self, core: _core.Policy, fallback: Fallback, options: GuardOptions) -> None:
        known = GuardOptions.__annotations__
        for name in options.keys() - known.keys():
            raise TypeError(
                f"{type(self).__name__}() has no option {name!r}.{did_you_mean(name, known)}"
            )
        self._contract = contract = core.contract
        with reraised_as(UsageError):
            native = native_options(fallback, options, contract)
            super().__init__(core, native)
        self._raises = fallback == "raise"
        self._observation_names, self._action_names = (names or None for names in self._names())
        self._flatten = Flattener(contract.observation_size, self._observation_names, self._terms())
        self._extra_names = list(contract.extras)
        self._blind_starts = self._find_blind_starts(native)
        self._lacks_pose = bool(self._blind_starts)

    def _find_blind_starts(self, options: _core.RunnerOptions) -> list[int]:
        """The actions that a limit or a blend would start from a guess, in the policy's order."""
        if not (options.blend_time or options.max_change):
            return []
        contract, limits = self._contract, options.max_change or [math.inf]
        own, callers = contract.action_names, self._action_names

        def is_limited(i: int) -> bool:
            place = callers.index(own[i]) if own and callers else i
            return bool(options.blend_time) or limits[place % len(limits)] < math.inf

        return list(filter(is_limited, unobserved(contract, _core.Rules(contract))))

    def _terms(self) -> dict[str, slice]:
        """In the caller's order. A term whose elements are not side by side there is left out."""
        terms = {}
        for name in self._contract.observation_terms:
            with suppress(_core.Error):
                terms[name] = self._place(name)
        return terms

    @property
    def contract(self) -> _core.Contract:
        """In the policy's own order."""
        return self._contract

    @property
    def observation_names(self) -> list[str] | None:
        """In the caller's order, like everything else that the runner takes and gives."""
        return self._names()[0] or None

    @property
    def action_names(self) -> list[str] | None:
        return self._names()[1] or None

    @property
    def extras(self) -> dict[str, Floats]:
        """Send these with each action: a latch, a reset and a swap change the arrays in place."""
        return {name: self._extra(name) for name in self._extra_names}

    @property
    def counters(self) -> Counters:
        """Any thread may read them."""
        return Counters(*self._counters())

    def prepare(self) -> None:
        """Call it shortly before the observation arrives, to make the step quicker.

        It warms the caches, and computes what depends only on the memory. No action changes.
        """
        _core.Runner.step(self, self._rehearsal, None, 0.0)

    def observation(self, name: str | None = None) -> Floats:
        """A buffer to fill and pass to `step`, or the part of it that holds a term or an element.

        It starts as NaN, so that a forgotten part is a fault.
        """
        with reraised_as(UsageError):
            return self._observation(name)

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write the steps that `record_steps` has kept to a new file."""
        with reraised_as(RecordingError):
            self._dump(path)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} belongs to one control loop, and cannot be pickled or "
            "copied. Make one in each process: a Policy can be sent there"
        )

    def _on_lost_recorder(self) -> NoReturn:
        """Called by `step`, before it does anything."""
        raise RecordingError(
            "this runner's Recorder stayed with the process that made it, and would miss the steps "
            "of this forked one. Make a new Recorder here, or close() that one to go on without"
        )

    def _on_missing_pose(self) -> None:
        """Called by the first `step`, before it does anything."""
        warnings.warn(
            f"no joint_position term has {action_labels(self._contract, self._blind_starts)}, so "
            "max_change and blend_time start from the safe action, wherever the robot is. Call "
            "reset(pose) before the first step, or give the term that kind and the actions' names",
            stacklevel=2,
        )

    def _as_pose(self, pose: Any) -> list[float]:
        """Called by `reset`."""
        return per_action(pose, "the pose", self._action_names)

    def _as_observation(self, observation: Any) -> Floats:
        """Called by `step` for anything but a float32 array of the right size."""
        return self._flatten(observation)

    def _on_fault(self, exception: BaseException | None) -> None:
        """Called by `step` before it gives the fallback, with what the back end raised."""
        if exception is not None and not isinstance(exception, Exception):
            raise exception  # Ctrl-C is no fault to ride through
        if self._raises:
            latched = ". The runner is latched until reset()" * self.status.latched
            raise StepError(
                f"{self._cause(exception)}{latched}. To get an action all the same, "
                "choose fallback='hold' or fallback='safe'",
                self.status,
            ) from exception

    def _cause(self, exception: BaseException | None) -> str:
        cause = describe_fault(self.status, self._observation_names, self._action_names)
        return cause if exception is None else f"{cause}: {exception}"


class Runner(Guarded):
    """One control loop's use of a policy. `fallback` says what a step does on a fault:

    - "raise": raise `StepError`. A tilt or a trip latches first.
    - "hold": repeat the last good action for three periods, then latch the safe action.
    - "safe": latch the safe action at once.
    """

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str],
        fallback: Fallback = "raise",
        **options: Unpack[GuardOptions],
    ) -> None:
        self._policy = policy if isinstance(policy, Policy) else Policy(policy)
        super().__init__(self._policy._loaded.core, fallback, options)

    @property
    def policy(self) -> Policy:
        return self._policy

    def swap(self, policy: Policy | str | os.PathLike[str]) -> None:
        """From any thread: `policy` takes over before the next step, with empty memory.

        Unless it has the same names, sizes, kinds and period, this raises PolicyError.
        """
        policy = policy if isinstance(policy, Policy) else Policy(policy)
        with reraised_as(PolicyError):
            self._swap(policy._loaded.core)
        self._policy, self._contract = policy, policy.contract
