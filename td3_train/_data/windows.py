"""Sums n-step returns on their way into the replay buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.observation import Doubles
from td3_train._arrays import HOST, Flags, Indices, Rows, device_of, with_rows
from td3_train._data.buffer import Fields, ReplayBuffer


class Windows:
    """Each env's last steps, until each has n rewards or its episode ends.

    Rows are whole before they enter the buffer, so none can reach across an episode's end, another
    env's steps or the ring's write position.
    """

    def __init__(self, length: int, gamma: float, buffer: ReplayBuffer) -> None:
        self._length, self._gamma, self._buffer = length, gamma, buffer
        self._discounts = np.array([gamma, 0])  # by whether the step terminated
        self._weights = gamma ** np.arange(length)
        # A buffer's row is: the fields of a window's start, the return, its end's, the discount.
        names = list(buffer.columns)
        self._starts, self._ends = names[: (place := names.index("return"))], names[place + 1 : -1]
        start = buffer.columns["return"].start
        end = buffer.columns["discount"].start - start - 1
        self._arrays: dict[str, Rows] = {
            # By env and age, the newest first.
            "starts": np.zeros((0, length, start), np.float32),
            "returns": np.zeros((0, length)),  # discounted, from that step on
            # By env.
            "ends": np.zeros((0, end), np.float32),
            "held": np.zeros(0, np.intp),
            "so_far": np.zeros(0),
        }

    def reserve(self, count: int) -> None:
        self._arrays = {name: with_rows(array, count) for name, array in self._arrays.items()}

    def push(
        self, envs: Indices, fields: Fields, rewards: Doubles, terminated: Flags, ended: Flags
    ) -> None:
        """One step of each of these envs. `fields` lack the return and the discount."""
        start, end = [fields[name] for name in self._starts], [fields[name] for name in self._ends]
        if self._length == 1:
            return self._store(start, rewards, end, self._discounts.take(terminated))
        device, arrays, here = device_of(start[0]), self._arrays, HOST.index(envs)
        join, there = device.xp.concatenate, device.index(envs)
        arrays["starts"], arrays["ends"] = device.put(arrays["starts"]), device.put(arrays["ends"])
        newest = join(start, axis=1)[:, None]
        arrays["starts"][there] = starts = join([newest, arrays["starts"][there, :-1]], axis=1)
        arrays["ends"][there] = end[0] if len(end) == 1 else join(end, axis=1)
        returns = rewards[:, None] * self._weights
        returns[:, 1:] += arrays["returns"][here, :-1]
        arrays["returns"][here] = returns
        if min(arrays["held"][here].tolist()) == self._length - 1 and not np.count_nonzero(ended):
            # As on most steps, each env completes its oldest window.
            discounts = [self._gamma**self._length] * len(envs)
            return self._store([starts[:, -1]], returns[:, -1], end, discounts)
        arrays["held"][here] += 1
        self._release(envs, ~ended * (self._length - 1), terminated)

    def discounted(self, envs: Indices, rewards: Doubles, ended: Flags) -> list[float]:
        """Each env's rewards so far in its episode, the older the more discounted."""
        so_far = self._arrays["so_far"][envs] * self._gamma + rewards
        self._arrays["so_far"][envs] = so_far * ~ended
        return so_far.tolist()  # type: ignore[no-any-return]

    def forget_discounted(self) -> None:
        self._arrays["so_far"][:] = 0

    def end(self, envs: Indices) -> None:
        """As at a time limit: the steps that are held bootstrap from the newest observation."""
        self._arrays["so_far"][envs] = 0
        self._release(envs, np.zeros(len(envs), np.intp), np.zeros(len(envs), bool))

    def _release(self, envs: Indices, kept: Indices, terminated: Flags) -> None:
        """All but the `kept` newest steps of each env."""
        arrays = self._arrays
        oldest_first, held = np.arange(self._length - 1, -1, -1), arrays["held"][envs]
        is_due = (oldest_first < held[:, None]) & (oldest_first >= kept[:, None])
        places, columns = np.nonzero(is_due)
        if not len(places):
            return
        arrays["held"][envs] = np.minimum(held, kept)
        due, ages = envs[places], oldest_first[columns]
        which, when = device_of(arrays["starts"]).put(np.array([due, ages]))
        discounts = self._gamma ** (ages + 1) * ~terminated[places]
        start, end = arrays["starts"][which, when], arrays["ends"][which]
        self._store([start], arrays["returns"][due, ages], [end], discounts)

    def _store(self, start: list[Rows], returns: Any, end: list[Rows], discounts: Any) -> None:
        numbers = device_of(start[0]).put(np.array([returns, discounts], np.float32).T)
        self._buffer.add([*start, numbers[:, :1], *end, numbers[:, 1:]])

    def capture(self) -> dict[str, NDArray[Any]]:
        return {name: HOST.put(array) for name, array in self._arrays.items()}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        self._arrays = {name: arrays[name] for name in self._arrays}
