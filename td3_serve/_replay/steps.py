"""A piece of any log, in the policy's own order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.observation import Doubles, Floats


@dataclass(frozen=True)
class LoggedSteps:
    observations: Floats
    # The columns of the source's `logged_actions`.
    actions: Doubles
    starts_episode: NDArray[np.bool_]
    # Where there is an action to compare with, if not on every row.
    has_action: NDArray[np.bool_] | None = None
    # These only from a recording: where it has this policy's state, and where it had latched.
    has_state: NDArray[np.bool_] | None = None
    states: Floats | None = None
    is_latched: NDArray[np.bool_] | None = None
    # Only from a bag: where a sensor's message is too old for the policy to run.
    is_stale: NDArray[np.bool_] | None = None

    @property
    def fresh(self) -> NDArray[np.bool_]:
        return np.ones(len(self.observations), bool) if self.is_stale is None else ~self.is_stale
