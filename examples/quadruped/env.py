"""Quadrupeds that follow a joystick, on MuJoCo's batched stepping.

It takes any model with a floor, a free base, an actuator on each joint, and a keyframe `home` in
which the robot stands.
"""

import math
import os
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from mujoco.batch import Batch
from numpy.typing import NDArray

Array = NDArray[Any]

ROBOT = str(Path(__file__).with_name("robot.xml"))
PERIOD, EPISODE_STEPS = 0.02, 300
COMMAND_LIMITS = np.array([1.0, 0.5, 1.0])  # forward and sideways in m/s, turning in rad/s
ACTION_SCALE = 0.5  # radians from the home pose
STRIDE, FOOT_LIFT = 0.5, 0.07  # seconds and metres


def with_servos(path: str, stiffness: float, damping: float) -> Any:
    """The model, with a PD controller for each motor, as a robot's drivers have."""
    model = mujoco.MjModel.from_xml_path(path)
    joints = np.arange(1, model.njnt)
    if model.nq != 7 + model.nu or not np.array_equal(np.sort(model.actuator_trnid[:, 0]), joints):
        raise ValueError(f"{path} needs a free base, and one actuator on each other joint")
    if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home") < 0:
        raise ValueError(f"{path} needs a keyframe named home, in which the robot stands")
    is_motor = (model.actuator_biastype == 0) & (model.actuator_ctrllimited != 0)
    model.actuator_forcerange[is_motor] = model.actuator_ctrlrange[is_motor]
    model.actuator_forcerange *= abs(model.actuator_gear[:, :1])
    model.actuator_forcelimited[is_motor], model.actuator_ctrllimited[:] = True, False
    model.actuator_biastype[:], model.actuator_gear[:, 0] = mujoco.mjtBias.mjBIAS_AFFINE, 1
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, :3] = stiffness, [0, -stiffness, 0]
    model.dof_damping[6:] += damping
    model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_EULERDAMP)
    model.opt.iterations, model.opt.ls_iterations = 100, 50  # implicit damping blows up with few
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
    model.opt.timestep = PERIOD / math.ceil(PERIOD / model.opt.timestep - 1e-6)
    return model


def in_base_frame(quaternions: Array, vectors: Array) -> Array:
    w, axis = quaternions[:, :1], quaternions[:, 1:]
    return np.asarray(vectors + 2 * np.cross(axis, np.cross(axis, vectors) - w * vectors))


def closeness(error: Array, width: float) -> Array:
    """1 at no error. Unlike a Gaussian, it still has a slope far away."""
    return 1 / (1 + (error / width) ** 2)


class Quadrupeds(VectorEnv[Any, Any, Any]):
    def __init__(
        self,
        model: str = ROBOT,
        num_envs: int = 64,
        stiffness: float = 35.0,
        damping: float = 0.5,
        randomize: bool = True,
    ) -> None:
        self.model = robot = with_servos(model, stiffness, damping)
        self.num_envs, self.dt, self.randomize = num_envs, PERIOD, randomize
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.sim = Batch(robot, num_envs, nthread=len(os.sched_getaffinity(0)))
        self.home = robot.key("home").qpos.copy()
        self._find_feet()
        self.command, self.age = np.zeros((num_envs, 3)), np.zeros(num_envs, int)
        self.action, self.load = np.zeros((num_envs, robot.nu)), np.ones((num_envs, 2))

        self.single_action_space = Box(-1, 1, (robot.nu,))
        first = self.reset(seed=0)[0]
        self.single_observation_space = Dict(
            {name: Box(-np.inf, np.inf, rows.shape[1:]) for name, rows in first.items()}
        )
        # What `observe` and `step` do, for the exported policy to do the same on the robot.
        self.policy_spec = {
            "action": {
                "names": [robot.joint(i).name for i in range(1, robot.njnt)],
                "scale": ACTION_SCALE,
                "offset": self.home[7:],
                "extras": {"stiffness": stiffness, "damping": damping},
            },
            "observation": [
                {"name": "gyro", "size": 3},
                {"name": "gravity", "size": 3},
                {"name": "command", "size": 3, "clip": np.outer(COMMAND_LIMITS, [-1, 1])},
                {"name": "joint_pos", "names": "action", "offset": "action"},
                {"name": "joint_vel", "names": "action"},
                {"name": "last_action", "source": "previous_action"},
                {"name": "clock", "source": "gait_phase", "period": STRIDE},
            ],
        }

    def _find_feet(self) -> None:
        """They are the four lowest geoms. In a trot, those on a diagonal swing together."""
        data = mujoco.MjData(self.model)
        data.qpos[:] = self.home
        mujoco.mj_kinematics(self.model, data)
        own = np.flatnonzero(
            (self.model.body_rootid[self.model.geom_bodyid] > 0)
            & (self.model.geom_contype | self.model.geom_conaffinity != 0)
        )
        self.feet = own[np.argsort(data.geom_xpos[own, 2])[:4]]
        x, y, self.foot_height = (data.geom_xpos[self.feet] - [*self.home[:2], 0]).T
        self.diagonal = np.sign(x * y)

    def observe(self) -> dict[str, Array]:
        qpos, qvel = self.sim.qpos, self.sim.qvel
        self.gravity = in_base_frame(qpos[:, 3:7], np.array([0.0, 0, -1]))
        self.velocity = in_base_frame(qpos[:, 3:7], qvel[:, :3])
        self.feet_at = self.sim.geom_xpos[:, self.feet]
        self.clearance = self.feet_at[..., 2] - self.foot_height
        phase = 2 * np.pi * PERIOD / STRIDE * self.age[:, None]
        self.clock = np.hstack([np.sin(phase), np.cos(phase)])
        joints = qpos[:, 7:] - self.home[7:], qvel[:, 6:]
        state = qvel[:, 3:6], self.gravity, self.command, *joints, self.action, self.clock
        # No robot measures these, so only the critics see them.
        privileged = self.velocity, qpos[:, 2:3], self.clearance, self.load
        return {"state": np.hstack(state), "privileged_state": np.hstack(privileged)}

    def reward(self, speed_error: Array, turn_error: Array) -> Array:
        wanted = FOOT_LIFT * np.maximum(self.clock[:, :1] * self.diagonal, 0)
        # Feet that are due on the ground keep still. Otherwise it shuffles, ten times a second.
        slip = np.linalg.norm(self.foot_velocity, axis=2) * (wanted == 0)
        return np.asarray(
            3 * closeness(speed_error, 0.25)
            + 1.5 * closeness(turn_error, 0.3)
            + 1.5 * closeness(np.linalg.norm(self.clearance - wanted, axis=1), 0.04)
            - 0.4 * slip.sum(1)
            + 0.5 * closeness(self.sim.qpos[:, 2] - self.home[2], 0.04)
            - 5 * (self.gravity[:, :2] ** 2).sum(1)
        )

    def _restart(self, envs: Array) -> None:
        random, count = self.np_random, len(envs)
        self.sim.reset(envs)
        self.sim.qpos[envs] = self.home
        self.sim.qpos[envs, 7:] += random.uniform(-0.05, 0.05, (count, self.model.nu))
        self.sim.forward(envs)
        self.command[envs] = COMMAND_LIMITS * random.uniform(-1, 1, (count, 3))
        self.age[envs] = self.action[envs] = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.sim.bind("geom_xpos")
        if self.randomize:  # each robot gets its own mass and friction
            self.load = self.np_random.uniform([0.85, 0.4], [1.3, 1.25], (self.num_envs, 2))
            heavier, friction = self.load.T[..., None]
            self.sim.expand("body_mass")[:] = heavier * self.model.body_mass
            self.sim.expand("body_inertia")[:] = heavier[..., None] * self.model.body_inertia
            self.sim.expand("geom_friction")[..., 0] = friction
            self.sim.set_const()
        self._restart(np.arange(self.num_envs))
        return self.observe(), {}

    def step(self, actions: Array) -> Any:
        self.action = actions.astype(float)
        targets = self.home[7:] + ACTION_SCALE * self.action
        self.sim.ctrl = targets[:, self.model.actuator_trnid[:, 0] - 1]
        if self.randomize:  # a push, about every four seconds
            pushed = np.flatnonzero(self.np_random.random(self.num_envs) < PERIOD / 4)
            self.sim.qvel[pushed, :2] += self.np_random.uniform(-0.5, 0.5, (len(pushed), 2))
        self.sim.step(nstep=round(PERIOD / self.model.opt.timestep))
        self.age += 1
        self.foot_velocity = (self.sim.geom_xpos[:, self.feet] - self.feet_at) / PERIOD

        observation = self.observe()
        speed_error = np.linalg.norm(self.velocity[:, :2] - self.command[:, :2], axis=1)
        turn_error = abs(self.sim.qvel[:, 5] - self.command[:, 2])
        reward = self.reward(speed_error, turn_error)
        fell = (self.gravity[:, 2] > -0.7) | (self.sim.qpos[:, 2] < 0.7 * self.home[2])
        timed_out = self.age == EPISODE_STEPS
        info = {"velocity_error": speed_error, "turn_error": turn_error, "final_obs": observation}
        if len(ended := np.flatnonzero(fell | timed_out)):
            self._restart(ended)
            observation = self.observe()
        return observation, reward, fell, timed_out, info
