"""Quaternions, as w, x, y and z in the last axis, and how an IMU is mounted on the base."""

from typing import Any

import numpy as np

from td3_serve._shared.observation import Doubles

# A chain of fixed frames is followed up to the robot's base, and never into the world.
_BASES = {"base_link", "base", "base_footprint", "trunk", "pelvis", "body"}
_WORLDS = {"world", "map", "odom", "earth"}
_UNTURNED = np.array([1.0, 0, 0, 0])


def product(first: Doubles, second: Doubles) -> Doubles:
    (w, x, y, z), (a, b, c, d) = first.T, second.T
    return np.array(
        [
            w * a - x * b - y * c - z * d,
            w * b + x * a + y * d - z * c,
            w * c - x * d + y * a + z * b,
            w * d + x * c - y * b + z * a,
        ]
    ).T


def inverse(quaternion: Doubles) -> Doubles:
    return quaternion * [1, -1, -1, -1]


def rotated(quaternion: Doubles, vector: Doubles) -> Doubles:
    return product(product(quaternion, np.append(0, vector)), inverse(quaternion))[1:]


def is_unit(length: Any) -> Any:
    return abs(length - 1) < 0.05


def gravity(orientation: Doubles) -> Doubles:
    """The world's (0, 0, -1) in the base's frame. NaN unless the quaternion has length 1."""
    w, x, y, z = orientation.tolist()
    if not is_unit((square := w * w + x * x + y * y + z * z) ** 0.5):
        return np.full(3, np.nan)
    down = 2 * (w * y - x * z), -2 * (w * x + y * z), x * x + y * y - w * w - z * z
    return np.array([each / square for each in down])


class StaticFrames:
    """What /tf_static has said so far."""

    def __init__(self) -> None:
        self._parents: dict[str, tuple[str, Doubles]] = {}
        self._mounts: dict[str, Doubles | None] = {}

    def add(self, message: Any) -> None:
        for each in message.transforms:
            turn, parent = each.transform.rotation, each.header.frame_id.lstrip("/")
            quaternion = np.array([turn.w, turn.x, turn.y, turn.z])
            self._parents[each.child_frame_id.lstrip("/")] = parent, quaternion
        self._mounts.clear()

    def mount(self, frame: str) -> Doubles | None:
        """The frame's orientation in the base. None if it is not known to be turned."""
        if frame not in self._mounts:
            turn, child = _UNTURNED, frame.lstrip("/")
            for _ in self._parents:  # so that a cycle ends
                parent, step = self._parents.get(child, ("world", _UNTURNED))
                if child.rpartition("/")[2] in _BASES or parent.rpartition("/")[2] in _WORLDS:
                    break
                turn, child = product(step, turn), parent
            with np.errstate(invalid="ignore"):
                turn = turn / np.linalg.norm(turn)
            self._mounts[frame] = None if abs(turn[1:]).max() < 1e-6 else turn
        return self._mounts[frame]
