"""Sums n-step returns on their way into the replay buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._observation import Doubles
from td3_train._arrays import HOST, Flags, Indices, Rows, device_of, with_rows
from td3_train._data.buffer import Fields, ReplayBuffer


class Windows:
    """Each env's last steps, until each has n rewards or its episode ends.

    Rows are whole before they enter the buffer, so none can reach across an episode's end, another
    env's steps or the ring's write position.
    """

    def __init__(self, length: int, gamma: float, buffer: ReplayBuffer) -> None:
        self._length, self._gamma, self._buffer = length, gamma, buffer
        # A ring of steps for each env; of a "next_" field, only the newest step's.
        self._rows: dict[str, Rows] = {
            name: np.zeros(
                (0, 1 if name.startswith("next_") else length, c.stop - c.start), np.float32
            )
            for name, c in buffer.columns.items()
            if name not in ("return", "discount") and length > 1
        }
        # By age, the newest first: the discounted rewards from that step on.
        self._returns = np.zeros((0, length))
        self._taken, self._held = np.zeros(0, np.intp), np.zeros(0, np.intp)

    def reserve(self, count: int) -> None:
        self.restore({name: with_rows(array, count) for name, array in self._state().items()})

    def push(
        self, envs: Indices, fields: Fields, rewards: Doubles, terminated: Flags, ended: Flags
    ) -> None:
        """One step of each of these envs. `fields` lack the return and the discount."""
        if self._length == 1:
            return self._store(fields, rewards, self._gamma * ~terminated)
        device = device_of(fields["obs"])
        which, slots = device.put(np.array([envs, self._taken[envs] % self._length]))
        for name, rows in fields.items():
            self._rows[name] = ring = device.put(self._rows[name])
            ring[which, 0 if name.startswith("next_") else slots] = rows
        returns = rewards[:, None] * self._gamma ** np.arange(self._length)
        returns[:, 1:] += self._returns[envs, :-1]
        self._returns[envs] = returns
        self._taken[envs] += 1
        self._held[envs] += 1
        self._release(envs, ~ended * (self._length - 1), terminated)

    def end(self, envs: Indices) -> None:
        """As at a time limit: the steps that are held bootstrap from the newest observation."""
        if self._length > 1:
            self._release(envs, np.zeros(len(envs), np.intp), np.zeros(len(envs), bool))

    def _release(self, envs: Indices, kept: Indices, terminated: Flags) -> None:
        oldest_first, held = np.arange(self._length - 1, -1, -1), self._held[envs]
        places, columns = np.nonzero(
            (oldest_first < held[:, None]) & (oldest_first >= kept[:, None])
        )
        if not len(places):
            return
        self._held[envs] = np.minimum(held, kept)
        due, ages = envs[places], oldest_first[columns]
        slots = (self._taken[due] - 1 - ages) % self._length
        which, where = device_of(self._rows["obs"]).put(np.array([due, slots]))
        fields = {
            n: ring[which, 0 if n.startswith("next_") else where] for n, ring in self._rows.items()
        }
        self._store(
            fields, self._returns[due, ages], self._gamma ** (ages + 1) * ~terminated[places]
        )

    def _store(self, fields: Fields, returns: Doubles, discounts: NDArray[Any]) -> None:
        numbers = device_of(fields["obs"]).put(np.array([returns, discounts], np.float32).T)
        self._buffer.add({**fields, "return": numbers[:, :1], "discount": numbers[:, 1:]})

    def _state(self) -> dict[str, Rows]:
        return {**self._rows, "returns": self._returns, "taken": self._taken, "held": self._held}

    def capture(self) -> dict[str, NDArray[Any]]:
        return {name: HOST.put(array) for name, array in self._state().items()}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        self._rows = {name: arrays[name] for name in self._rows}
        self._returns, self._taken, self._held = (arrays[n] for n in ("returns", "taken", "held"))
