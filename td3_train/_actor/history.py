"""What the actor sees: the last frames, oldest first, and then the previous action."""

from collections.abc import Mapping

import numpy as np

from td3_train._arrays import HOST, Indices, Rows, device_of, with_rows


class History:
    """Each env's past. An episode starts with its first frame repeated, and an action of zero."""

    def __init__(self, frame_size: int, frames: int, action_size: int) -> None:
        self._frame_size, self._frames, self._action_size = frame_size, frames, action_size
        self.size = frames * frame_size + action_size
        self.is_needed = self.size > frame_size
        # The inputs of each env's last step, with that step's action in place of the one before it.
        self.past: Rows = np.zeros((0, self.size), np.float32)
        self.has_past = np.zeros(0, bool)

    def reserve(self, count: int) -> None:
        self.past, self.has_past = with_rows(self.past, count), with_rows(self.has_past, count)

    def inputs(self, envs: Indices, frames: Rows) -> Rows:
        """For these envs' newest frames, before any normaliser. The past stays as it is."""
        if not self.is_needed:
            return frames
        device, end = device_of(frames), self._frames * self._frame_size
        self.past = device.put(self.past)
        past, xp = self.past[device.index(envs)], device.xp
        later = xp.concatenate([past[:, self._frame_size : end], frames, past[:, end:]], axis=1)
        if np.count_nonzero(has_past := self.has_past[envs]) == len(envs):
            return later
        first = xp.concatenate([frames] * self._frames + [xp.zeros_like(past[:, end:])], axis=1)
        return xp.where(device.put(has_past[:, None]), later, first)

    def advance(self, envs: Indices, inputs: Rows, unit_actions: Rows) -> None:
        if not self.is_needed:
            return
        device = device_of(inputs)
        self.past, which = device.put(self.past), device.index(envs)
        self.past[which], self.has_past[envs] = inputs, True
        if self._action_size:
            self.past[which, -self._action_size :] = unit_actions

    def end(self, envs: Indices) -> None:
        self.has_past[envs] = False

    def follow(self, other: "History", envs: Indices) -> None:
        """Takes these envs' past from the other."""
        device = device_of(other.past)
        self.past, which = device.put(self.past), device.index(envs)
        self.past[which], self.has_past[envs] = other.past[which], other.has_past[envs]

    def capture(self) -> dict[str, Rows]:
        return {"past": HOST.put(self.past), "has_past": self.has_past}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        self.past, self.has_past = arrays["past"], arrays["has_past"]
