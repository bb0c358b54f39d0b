"""A policy's actions for a log's rows, with its memory carried from one to the next."""

import numpy as np

from td3_serve import _core
from td3_serve._replay.steps import LoggedSteps
from td3_serve._runtime.policy import Policy
from td3_serve._shared.observation import Floats


class Replayer:
    """A row with a fault gets NaN actions, and leaves the memory as it was."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._evaluator = policy, _core.Evaluator(policy._loaded.core)
        self._state = np.zeros(policy.contract.state_size, np.float32)

    def __call__(self, steps: LoggedSteps) -> Floats:
        if not self._state.size:
            return np.where(steps.fresh[:, None], self._policy(steps.observations), np.nan)
        size = self._policy.contract.action_size
        actions = np.full((len(steps.observations), size), np.nan, np.float32)
        reply = np.empty(size + self._state.size, np.float32)
        for row, (observation, is_fresh) in enumerate(
            zip(steps.observations, steps.fresh, strict=True)
        ):
            if steps.starts_episode[row]:
                self._state[:] = 0
            if steps.states is not None and steps.has_state is not None and steps.has_state[row]:
                self._state[:] = steps.states[row]
            request = np.concatenate([observation, self._state])
            if is_fresh and self._evaluator.answer(request, reply).ok:
                actions[row], self._state[:] = reply[:size], reply[size:]
        return actions
