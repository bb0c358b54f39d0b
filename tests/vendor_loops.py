"""What each vendor's deploy code does in one control step, in NumPy and with none of our code.

A loop is called with what the robot's SDK gives, and answers with a `Motor` for each SDK number
that it commands. The first call is the first step after the vendor's own reset.
"""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from graphs import plain_session

DOWN = np.array([0.0, 0.0, -1.0])


class Reading(NamedTuple):
    position: np.ndarray  # by SDK number
    velocity: np.ndarray
    quaternion: np.ndarray  # w, x, y, z of the IMU in the world
    gyro: np.ndarray  # in the IMU's frame
    command: np.ndarray  # m/s, m/s, rad/s
    linear_velocity: np.ndarray  # no SDK gives it, but rl_sar has a term for it


class Motor(NamedTuple):
    position: float
    velocity: float
    kp: float
    kd: float


def rotation(quaternion):
    w, (x, y, z) = quaternion[0], quaternion[1:]
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def gravity(reading):
    return rotation(reading.quaternion).T @ DOWN


def clock(turns):
    return np.array([np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)])


class _IgnoringTags(yaml.SafeLoader):
    pass


_IgnoringTags.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)


def read(path):
    return yaml.load(Path(path).read_text(), _IgnoringTags)


def network(path):
    """A function of one vector, or of several by the names of the inputs."""
    if path.suffix == ".pt":
        import torch

        module = torch.jit.load(path)
        return lambda x: module(torch.tensor(np.float32([x]))).detach().numpy().ravel()
    session = plain_session(path)

    def run(x):
        feed = {}
        for port in session.get_inputs():
            shape = [size if isinstance(size, int) else 1 for size in port.shape]
            feed[port.name] = np.float32(x[port.name] if isinstance(x, dict) else x).reshape(shape)
        return session.run(None, feed)[0].ravel()

    return run


class UnitreeLab:
    """unitree_rl_lab, and unitree_rl_mjlab, whose deploy code is a later version of the same."""

    def __init__(self, config, policy):
        self.config, self.policy = read(config), network(policy)
        self.motors = self.config["joint_ids_map"]
        self.phase, self.by_frame, self.groups = 0.0, False, {}
        tables = self.config["observations"]
        if "params" in next(iter(tables.values())):
            tables = {"obs": tables}
        for group, table in tables.items():
            self.groups[group], scale_first = [], False
            for name, term in table.items():
                if name == "scale_first":  # only for the terms below it
                    scale_first = term
                elif name == "use_gym_history":  # for all groups
                    self.by_frame = term
                else:
                    frames = deque(maxlen=term.get("history_length", 1))
                    self.groups[group].append((name, term, scale_first, frames))
        self.sizes = {
            name: len(term.get("joint_ids") or self.motors)
            for name, term in self.config["actions"].items()
        }
        self.action = np.zeros(sum(self.sizes.values()))

    def command(self, reading):
        ranges = self.config["commands"]["base_velocity"]["ranges"]
        low, high = np.transpose([ranges[key] for key in ("lin_vel_x", "lin_vel_y", "ang_vel_z")])
        return np.clip(reading.command, low, high)

    def measure(self, name, params, reading):
        if name in ("gait_phase", "gait_phase_my"):  # each use moves the one clock, a reset too
            self.phase = (self.phase + self.config["step_dt"] / params["period"]) % 1
            stands = name == "gait_phase_my" and np.linalg.norm(self.command(reading)) < 0.1
            return clock(self.phase) * (not stands)
        if name == "velocity_commands":
            return self.command(reading)
        joints = params.get("asset_cfg", {}).get("joint_ids") or slice(None)
        position = reading.position[self.motors]
        return {
            "base_ang_vel": reading.gyro,
            "projected_gravity": gravity(reading),
            "keyboard_velocity_commands": reading.command,
            "joint_pos": position[joints],
            "joint_pos_rel": (position - self.config["default_joint_pos"])[joints],
            "joint_vel_rel": reading.velocity[self.motors][joints],
            "last_action": self.action,
        }[name]

    def observe(self, reading, is_reset=False):
        for terms in self.groups.values():
            for name, term, scale_first, frames in terms:
                value = self.measure(name, term["params"], reading)
                scale, clip = np.array(term["scale"] or 1), term["clip"] or (-np.inf, np.inf)
                if scale_first:
                    value = np.clip(value * scale, *clip)
                else:
                    value = np.clip(value, *clip) * scale
                frames.extend([value] * (frames.maxlen if is_reset else 1))

    def stacked(self, terms):
        histories = [frames for *_, frames in terms]
        if self.by_frame:
            return np.hstack([each[i] for i in range(len(histories[0])) for each in histories])
        return np.hstack([frame for each in histories for frame in each])

    def __call__(self, reading):
        if not next(iter(self.groups.values()))[0][-1]:
            self.observe(reading, is_reset=True)
        self.observe(reading)
        self.action = self.policy({name: self.stacked(each) for name, each in self.groups.items()})
        targets = []
        for name, term in self.config["actions"].items():
            raw = self.action[len(targets) :][: self.sizes[name]]
            values = raw * np.array(term["scale"] or 1) + np.array(term["offset"] or 0)
            if term["clip"]:
                values = np.clip(values, *np.transpose(term["clip"]))
            # No robot of theirs sends a velocity yet. This is the only sense that it can have.
            targets += [(0, v) if name == "JointVelocityAction" else (v, 0) for v in values]
        kp, kd = self.config["stiffness"], self.config["damping"]
        return {m: Motor(*t, kp[m], kd[m]) for m, t in zip(self.motors, targets, strict=True)}


class UnitreeGym:
    """unitree_rl_gym in MuJoCo, where a joint's number is its place in the model."""

    def __init__(self, config, policy):
        self.config, self.policy = read(config), network(policy)
        self.steps, self.action = 0, np.zeros(self.config["num_actions"])

    def legs(self, motors, period, reading, down, gyro, command):
        config = self.config
        self.steps += 1
        parts = [
            gyro * config["ang_vel_scale"],
            down,
            command * config["cmd_scale"],
            (reading.position[motors] - config["default_angles"]) * config["dof_pos_scale"],
            reading.velocity[motors] * config["dof_vel_scale"],
            self.action,
            clock(self.steps * period / 0.8),
        ]
        self.action = self.policy(np.hstack(parts))
        targets = self.action * config["action_scale"] + config["default_angles"]
        rows = zip(motors, targets, config["kps"], config["kds"], strict=True)
        return {motor: Motor(target, 0, kp, kd) for motor, target, kp, kd in rows}

    def __call__(self, reading):
        period = self.config["simulation_dt"] * self.config["control_decimation"]
        motors = list(range(len(self.action)))
        return self.legs(motors, period, reading, gravity(reading), reading.gyro, reading.command)


class UnitreeGymReal(UnitreeGym):
    """unitree_rl_gym on the robot. A stick at its end asks for `max_cmd`."""

    def __call__(self, reading):
        config, down, gyro = self.config, gravity(reading), reading.gyro
        keys = [f"arm_waist_{key}" for key in ("joint2motor_idx", "target", "kps", "kds")]
        held = {m: Motor(q, 0, kp, kd) for m, q, kp, kd in zip(*map(config.get, keys), strict=True)}
        if config["imu_type"] == "torso":
            waist = next(iter(held))
            half = reading.position[waist] / 2
            turn = rotation([np.cos(half), 0, 0, np.sin(half)])
            down, gyro = turn @ down, turn @ gyro - [0, 0, reading.velocity[waist]]
        command = np.clip(reading.command / config["max_cmd"], -1, 1) * config["max_cmd"]
        motors, period = config["leg_joint2motor_idx"], config["control_dt"]
        return self.legs(motors, period, reading, down, gyro, command) | held


class RlSar:
    """rl_sar, with a gyro that measures in the body's frame."""

    def __init__(self, config, policy):
        base = next(path for folder in config.parents for path in folder.glob("base.yaml"))
        (under,), (over,) = read(base).values(), read(config).values()
        self.config, self.policy = under | over, network(policy)
        self.steps, self.action = 0, np.zeros(self.config["num_of_dofs"])
        self.is_wheel = np.isin(range(len(self.action)), self.config["wheel_indices"])
        self.frames = []  # the newest first

    def frame(self, reading):
        config, motors = self.config, self.config["joint_mapping"]
        angles = np.where(self.is_wheel, 0, reading.position[motors] - config["default_dof_pos"])
        values = {
            "lin_vel": reading.linear_velocity * config["lin_vel_scale"],
            "ang_vel": reading.gyro * config["ang_vel_scale"],
            "gravity_vec": gravity(reading),
            "commands": reading.command * config["commands_scale"],
            "dof_pos": angles * config["dof_pos_scale"],
            "dof_vel": reading.velocity[motors] * config["dof_vel_scale"],
            "actions": self.action,
            "RoboMimic_Deploy/phase": [self.steps * config["dt"] * config["decimation"] / 18],
        }
        most = config["clip_obs"]
        return [np.clip(values[name], -most, most) for name in config["observations"]]

    def __call__(self, reading):
        config, ages = self.config, self.config["observations_history"] or [0]
        self.steps += 1
        frame = self.frame(reading)
        older = self.frames or [[0 * part for part in frame]] * max(ages)
        self.frames = [frame, *older[: max(ages)]]
        rows = [self.frames[age] for age in ages]
        if config["observations_history_priority"] == "term":
            rows = zip(*rows, strict=True)
        self.action = self.policy(np.hstack([part for row in rows for part in row]))
        low, high = config.get("clip_actions_lower"), config.get("clip_actions_upper")
        if low and high:
            self.action = np.clip(self.action, low, high)
        scaled = self.action * np.array(config["action_scale"])
        position = np.where(self.is_wheel, 0, scaled) + config["default_dof_pos"]
        velocity = np.where(self.is_wheel, scaled, 0)
        motors = map(Motor, position, velocity, config["rl_kp"], config["rl_kd"])
        return dict(zip(config["joint_mapping"], motors, strict=True))


class Limx:
    """TRON 1 with point feet, trained in Isaac Gym. Its default pose is all zeros."""

    KP, KD, SCALE, MAX_TORQUE = 42, 3.5, 0.25, 80
    GAIT = (2.0, 0.5, 0.5, 0.1)  # Hz, offset, duration, swing height

    def __init__(self, encoder, policy):
        self.encoder, self.policy = network(encoder), network(policy)
        self.phase, self.action, self.frames = 0.0, np.zeros(6), deque(maxlen=10)

    def __call__(self, reading):
        self.phase += 0.02 * self.GAIT[0]
        if self.phase > 1:
            self.phase = 0.0
        sensed = 0.25 * reading.gyro, gravity(reading), reading.position, 0.05 * reading.velocity
        frame = np.hstack([*sensed, self.action, clock(self.phase), self.GAIT])
        self.frames.extend([frame] * (1 if self.frames else 10))
        latent = self.encoder(np.hstack(self.frames))
        action = self.policy(np.hstack([latent, frame.clip(-100, 100), reading.command]))
        # The target without torque, and how far from it the torque is within its limit.
        idle = reading.position + self.KD * reading.velocity / self.KP
        reach = self.MAX_TORQUE / self.KP
        targets = np.clip(self.SCALE * action.clip(-100, 100), idle - reach, idle + reach)
        self.action = targets / self.SCALE
        return {i: Motor(target, 0, self.KP, self.KD) for i, target in enumerate(targets)}
