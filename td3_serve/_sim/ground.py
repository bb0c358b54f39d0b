"""The ground: adding one, standing a robot on it, and telling when the robot has fallen."""

import copy
import math
from typing import Any

import mujoco
import numpy as np

from td3_serve._shared.observation import Doubles

_ALL_BITS = 2**31 - 1
_REACH, _STRIDE = 20.0, 0.01  # metres: how far the ground is looked for, and in what steps
_FALLEN_TILT = 1.0  # radians
# Shares of the heights at the start. With its centre of mass at the first, a robot is down. At the
# second it is if a link is at the third, since a humanoid on its knees is still at 0.6.
_DOWN, _LOW, _LINK_DOWN = 1 / 2, 3 / 4, 1 / 3
_GROUP_0 = np.array([1, 0, 0, 0, 0, 0], np.uint8)


def add_floor(spec: Any) -> None:
    plane = mujoco.mjtGeom.mjGEOM_PLANE
    spec.worldbody.add_geom(
        type=plane, size=[0, 0, 0.05], contype=_ALL_BITS, conaffinity=_ALL_BITS, group=0
    )


def _is_ground(model: Any) -> Any:
    """For each geom: whether it is fixed to the world, and can collide."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    return collides & (model.body_weldid[model.geom_bodyid] == 0)


def put_down(model: Any, data: Any, free_joint: int) -> bool:
    """Moves the base up or down until the robot just touches the ground. False if there is none."""
    place, is_ground = model.jnt_qposadr[free_joint] + 2, _is_ground(model)
    is_own = model.body_rootid[model.geom_bodyid] == model.jnt_bodyid[free_joint]

    def touches(height: float) -> bool:
        data.qpos[place] = height
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        pairs = data.contact.geom[(data.contact.dist <= 0) & (data.contact.geom >= 0).all(1)]
        return bool((is_own[pairs].any(1) & is_ground[pairs].any(1)).any())

    if not is_ground.any():
        return False
    start = data.qpos[place]
    is_inside = touches(start)
    stride = _STRIDE if is_inside else -_STRIDE
    heights = start + stride * np.arange(1, _REACH / _STRIDE)
    beyond = next((height for height in heights if touches(height) != is_inside), None)
    if beyond is None:
        return False
    low, high = sorted([beyond, beyond - stride])
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if touches(middle) else (low, middle)
    data.qpos[place] = high
    return True


class FallDetector:
    """It compares with the pose that `data` has at first. It needs no contacts, since in many
    models only the feet collide."""

    def __init__(self, model: Any, data: Any, base: int) -> None:
        self._data, self._base = data, base
        # A ray picks geoms by their group, and passes through those that are not drawn.
        self._terrain = terrain = copy.copy(model)
        terrain.geom_group[:] = ~_is_ground(model)
        terrain.geom_rgba[:, 3], terrain.geom_matid[:] = 1, -1
        bodies = np.flatnonzero(model.body_rootid == base)
        geoms = np.flatnonzero(np.isin(model.geom_bodyid, bodies))
        self._level = lowest = float(data.geom_xpos[geoms, 2].min())
        self._centre = data.subtree_com[base]  # a view
        level = self._level = self._level_under(self._centre)
        heights, self._height = data.xpos[:, 2] - level, self._centre[2] - level
        self._feet = geoms[data.geom_xpos[geoms, 2] <= lowest + self._height / 4]
        self._links = bodies[data.xpos[bodies, 2] > lowest + self._height / 4]  # no feet or wheels
        self._link_heights = heights[self._links]
        self._up = data.xmat[base, 6:].copy()  # in the base's frame

    def _level_under(self, point: Doubles) -> float:
        """Of the ground. Over a gap, or once the robot has sunk in, it is the last level known."""
        origin, down = np.array([*point[:2], self._centre[2]]), np.array([0, 0, -1.0])
        distance = mujoco.mj_ray(self._terrain, self._data, origin, down, _GROUP_0, True, -1, None)
        return float(origin[2] - distance) if distance >= 0 else self._level

    def cause(self) -> str | None:
        """How the robot has fallen, if it has."""
        data = self._data
        if data.xmat[self._base, 6:] @ self._up < math.cos(_FALLEN_TILT):
            return f"it tilted by more than {_FALLEN_TILT:g} rad"
        self._level = self._level_under(self._centre)
        if self._centre[2] - self._level >= _LOW * self._height:
            return None
        # It may be stepping over something, so the ground that counts is under its feet.
        levels = [self._level_under(foot) for foot in data.geom_xpos[self._feet]]
        height = self._centre[2] - np.mean(levels)
        is_link_down = data.xpos[self._links, 2] - min(levels) < _LINK_DOWN * self._link_heights
        if height < (_LOW if is_link_down.any() else _DOWN) * self._height:
            return f"its centre of mass sank from {self._height:.2f} m to {height:.2f} m"
        return None
