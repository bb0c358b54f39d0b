"""Python's side of the guard, which itself is C++."""

import os
from typing import Any, Literal, TypedDict, Unpack

from td3_serve import _core
from td3_serve._core import Fault
from td3_serve.errors import StepError, UsageError
from td3_serve.observation import Flattener, Floats, as_floats
from td3_serve.policy import Policy

Fallback = Literal["raise", "hold", "safe"]

_CAUSES = {
    Fault.non_finite_observation: "observation {observation} is NaN or infinite",
    Fault.non_finite_action: "the policy computed NaN or infinity for action {action}",
    Fault.non_finite_state: "the policy's memory became NaN or infinite",
    Fault.stale_observation: "the observation is older than max_age",
    Fault.observation_beyond_limit: "observation {observation} is beyond observation_limit",
    Fault.wrong_size: "a buffer has the wrong size",
    Fault.missed_deadline: "the server did not answer by the deadline",
    Fault.backend_failed: "the back end failed",
}


class GuardOptions(TypedDict, total=False):
    """The keywords that `Runner` and `Client` share. See docs/running.md."""

    hold_steps: int
    safe_action: Any
    max_age: float | None
    observation_limit: float | None


def _hold_steps(fallback: str, given: int | None) -> int:
    if fallback not in ("raise", "hold", "safe"):
        raise UsageError(f"fallback must be 'raise', 'hold' or 'safe', not {fallback!r}")
    if given is None:
        return {"raise": _core.never_latch, "hold": 3, "safe": 0}[fallback]
    if fallback != "hold":
        raise UsageError(f"hold_steps needs fallback='hold', not {fallback!r}")
    if not 0 <= given < _core.never_latch:
        raise UsageError(f"hold_steps must be from 0 to {_core.never_latch - 1}, not {given}")
    return given


class Guarded(_core.Runner):
    """`step`, `reset` and `status` over any back end, local or remote."""

    def __init__(self, core: _core.Policy, fallback: Fallback, options: GuardOptions) -> None:
        for name in options.keys() - GuardOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() has no option {name!r}")
        safe_action = options.get("safe_action")
        safe = [] if safe_action is None else as_floats(safe_action, "safe_action").ravel().tolist()
        try:
            super().__init__(
                core,
                _hold_steps(fallback, options.get("hold_steps")),
                safe,
                options.get("max_age"),
                options.get("observation_limit"),
            )
        except _core.Error as error:
            raise UsageError(str(error)) from None
        self._contract = contract = core.contract
        self._raises = fallback == "raise"
        self._flatten = Flattener(
            contract.observation_size, contract.observation_names, contract.observation_terms
        )

    @property
    def contract(self) -> _core.Contract:
        return self._contract

    def _as_observation(self, observation: Any) -> Floats:
        """Called by `step` for anything but a float32 array of the right size."""
        return self._flatten(observation)

    def _on_fault(self, exception: BaseException | None) -> None:
        """Called by `step` before it gives the fallback, with what the back end raised."""
        if exception is not None and not isinstance(exception, Exception):
            raise exception  # Ctrl-C is no fault to ride through
        if self._raises:
            raise StepError(
                f"{self._cause(exception)}. To get an action all the same, "
                "choose fallback='hold' or fallback='safe'",
                self.status,
            ) from exception

    def _cause(self, exception: BaseException | None) -> str:
        element = self.status.element

        def label(names: list[str] | None) -> str:
            if names and element is not None and element < len(names):
                return f"{element} ({names[element]!r})"
            return str(element)

        cause = _CAUSES[self.status.fault].format(
            observation=label(self._contract.observation_names),
            action=label(self._contract.action_names),
        )
        return cause if exception is None else f"{cause}: {exception}"


class Runner(Guarded):
    """One control loop's use of a policy. `fallback` says what a step does on a fault:

    - "raise": raise `StepError`.
    - "hold": repeat the last good action up to `hold_steps` times, then latch the safe action.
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
