"""`action_delay`: each episode's actions reach the env some steps late."""

from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError, listing
from td3_train._arrays import HOST, Indices, Rows, device_of
from td3_train._config.schema import Config
from td3_train._envs.batch import Steps
from td3_train._envs.declared import DeclaredSpec
from td3_train._envs.interface import Interface
from td3_train._run.checkpoint import Arrays


def _last_action_terms(interface: Interface) -> list[tuple[slice, Rows]]:
    """Of each that the env's spec names: its columns, and rows of its scale, low and high."""
    size, spec = interface.actions.size, interface.spec or DeclaredSpec("")
    if spec.last_actions is None:
        raise UsageError(
            "action_delay cannot be used with an env that stacks its past actions. Let the env "
            "give one frame, and set history"
        )
    if spec.last_actions and interface.unwrapped:
        raise UsageError(
            "action_delay cannot be used with an env that observes its last action through "
            f"{listing(interface.affine_wrappers)}. Leave that out"
        )
    places = [(slice(term.start, term.start + size), term) for term in spec.last_actions]
    return [(at, np.array([spec.scales[at], term.low, term.high])) for at, term in places]


class DelayLine:
    """The delay is part of the env, so the steps that it gives have the actions as chosen.

    An env that observes its last action sees the delayed one, where a policy file remembers its
    newest. So that term is moved by their difference.
    """

    def __init__(self, config: Config, interface: Interface, envs: int, seed: int) -> None:
        self._least, self._most = config.action_delay
        self._random = np.random.default_rng([seed, self._most])
        self._terms = _last_action_terms(interface)
        # For each env: its episode's delay, or -1 before that begins; its actions, newest first.
        self._delays = np.full(envs, -1)
        self._queues: Rows = np.zeros((envs, self._most + 1, interface.actions.size))
        self._shifts: Rows = np.zeros((envs, interface.stored_observations.size), np.float32)

    def observed(self, envs: Indices, rows: Rows) -> Rows:
        device = device_of(rows)
        self._shifts = device.put(self._shifts)
        return rows + self._shifts[device.put(envs)]

    def delayed(self, envs: Indices, actions: Rows) -> Rows:
        """Until an episode's first action is due, it is given early."""
        device, is_new = device_of(actions), self._delays[envs] < 0
        count, which = np.count_nonzero(is_new), device.put(envs)
        self._delays[envs[is_new]] = self._random.integers(self._least, self._most + 1, count)
        self._queues, newest = device.put(self._queues), device.cast(actions, "float64")[:, None]
        older = device.xp.where(device.put(is_new[:, None, None]), newest, self._queues[which, :-1])
        self._queues[which] = device.xp.concatenate([newest, older], axis=1)
        return self._queues[which, device.put(self._delays[envs])]

    def as_chosen(self, steps: Steps) -> Steps:
        """From the env's own steps."""
        device = device_of(steps.action)
        which, before = device.put(steps.envs), self.observed(steps.envs, steps.obs)
        ages = device.put(self._delays[steps.envs])
        chosen, given = self._queues[which, 0], self._queues[which, ages]
        shifts = self._shifts[which]
        for columns, numbers in self._terms:
            scale, low, high = device.put(numbers)
            shifts[:, columns] = scale * (chosen.clip(low, high) - given.clip(low, high))
        self._shifts[which] = shifts
        self.end(steps.envs[steps.ended])
        return steps._replace(obs=before, action=chosen, next_obs=steps.next_obs + shifts)

    def end(self, envs: Indices) -> None:
        self._shifts[device_of(self._shifts).put(envs)] = 0
        self._delays[envs] = -1

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {"delays": self._delays, "queues": self._queues, "shifts": self._shifts}
        return dict(self._random.bit_generator.state), {n: HOST.put(a) for n, a in arrays.items()}

    def restore(self, random: dict[str, Any], arrays: Arrays) -> bool:
        """Whether the episodes can go on, which needs the same longest delay and number of envs."""
        self._random.bit_generator.state = random
        if fits := bool(arrays["queues"].shape == self._queues.shape):
            self._delays, self._queues, self._shifts = (
                arrays[name] for name in ("delays", "queues", "shifts")
            )
        return fits
