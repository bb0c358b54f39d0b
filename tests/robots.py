"""The walking robots of ../shared, in closed loop with a runner in MuJoCo."""

import tomllib
from dataclasses import dataclass

import mujoco
import numpy as np
import onnx
import tomli_w
import yaml
from graphs import imported, saved
from real_policies import FOLDER

from td3_serve import Policy
from td3_train._exporters.contract import write_entries

DEPLOY, ROBOTS = FOLDER.parent / "deploy", FOLDER.parent / "robots"


def _joint_names(model):
    return [model.joint(i).name.removesuffix("_joint") for i in range(1, model.njnt)]


def _vendor_spec(model, pose, scale, stiffness, damping, gyro=1, command=1, speed=1):
    names = _joint_names(mujoco.MjModel.from_xml_path(str(ROBOTS / model)))
    extras = {"stiffness": stiffness, "damping": damping}
    terms = [
        {"name": "base_ang_vel", "size": 3, "scale": gyro},
        {"name": "projected_gravity", "size": 3},
        {"name": "command", "size": 3, "scale": command},
        {"name": "joint_pos", "names": "action", "offset": "action"},
        {"name": "joint_vel", "names": "action", "scale": speed},
        {"name": "last_action", "source": "previous_action"},
    ]
    action = {"names": names, "scale": scale, "offset": pose, "extras": extras}
    return {"period": 0.02, "action": action, "observation": terms}


def _mjlab_spec():
    config = yaml.safe_load((DEPLOY / "unitree-mjlab-g1.deploy.yaml").read_text())
    scale = config["actions"]["JointPositionAction"]["scale"]
    gains = config["stiffness"], config["damping"]
    return _vendor_spec("g1.xml", config["default_joint_pos"], scale, *gains)


def _gym_spec():
    c = yaml.safe_load((DEPLOY / "unitree-gym-g1.yaml").read_text())
    scales = c["ang_vel_scale"], c["cmd_scale"], c["dof_vel_scale"]
    action = c["default_angles"], c["action_scale"], c["kps"], c["kds"]
    spec = _vendor_spec("g1-12dof.xml", *action, *scales)
    return spec | {"observation": [*spec["observation"], {"name": "clock", "size": 2}]}


def _toml(path):
    return lambda: tomllib.loads(path.read_text())


# The model, the network and its spec.
WALKS = {
    "go1": ("go1.xml", FOLDER / "playground-go1.onnx", _toml(DEPLOY / "playground-go1.spec.toml")),
    "lab": ("g1.xml", FOLDER / "unitree-lab-g1.onnx", _toml(FOLDER / "unitree-lab-g1.spec.toml")),
    "mjlab": ("g1.xml", FOLDER / "unitree-mjlab-g1-external.onnx", _mjlab_spec),
    "gym": ("g1-12dof.xml", DEPLOY / "unitree-gym-g1.pt", _gym_spec),
}


def walker(name, folder, **action):
    """The policy of a walk. `action` adds to its spec's table."""
    _, source, spec = WALKS[name]
    table = spec()
    table["action"] |= action
    return imported(source, folder / f"{name}.onnx", spec=tomli_w.dumps(table))


@dataclass
class Step:
    time: float
    status: object
    action: np.ndarray
    tilt: float
    is_saturated: bool


class Robot:
    """It stands in the policy's default pose. Motors follow the runner's action and live gains."""

    def __init__(self, name, contract):
        self.model = model = mujoco.MjModel.from_xml_path(str(ROBOTS / WALKS[name][0]))
        self.data, self.period = mujoco.MjData(model), model.opt.timestep
        self.command, self.noise, self._random = np.zeros(3), 0, np.random.default_rng(0)
        self._terms = list(contract.observation_terms)
        self._joints = np.array([_joint_names(model).index(n) for n in contract.action_names])
        self._motors = np.argsort(model.actuator_trnid[:, 0])[self._joints]
        limits = model.jnt_actfrcrange[1:, 1][self._joints]
        self._limits = np.where(limits > 0, limits, model.actuator_ctrlrange[self._motors, 1])
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, self.data, 0)
        self.data.qpos[7 + self._joints] = contract.safe_action
        mujoco.mj_forward(model, self.data)

    @property
    def pose(self):
        return self.data.qpos[7 + self._joints]

    @property
    def tilt(self):
        return float(np.arccos(np.clip(self.data.xmat[1, 8], -1, 1)))

    def observe(self):
        data, rotation = self.data, self.data.xmat[1].reshape(3, 3)
        phase = 2 * np.pi * data.time / 0.8
        # Each sensor's value, and the deviation of its noise.
        sensors = {
            "linvel": (data.qvel[:3] @ rotation, 0.03),
            "gyro base_ang_vel": (data.qvel[3:6], 0.05),
            "gravity projected_gravity": (-rotation[2], 0.01),
            "command velocity_command": (self.command, 0),
            "joint_pos": (self.pose, 0.005),
            "joint_vel": (data.qvel[6 + self._joints], 0.3),
            "clock": (np.array([np.sin(phase), np.cos(phase)]), 0),
        }
        return {
            name: value + self.noise * spread * self._random.standard_normal(len(value))
            for names, (value, spread) in sensors.items()
            for name in names.split()
            if name in self._terms
        }

    def _drive(self, target, gains):
        """Whether a motor is at its limit."""
        data, speeds = self.data, self.data.qvel[6 + self._joints]
        if not gains:  # the model has its own position control
            data.ctrl[self._motors] = target
            return False
        # MuJoCo integrates the damping, since the wrists are too light for it to be a torque.
        self.model.dof_damping[6 + self._joints] = gains["damping"]
        damping = gains["damping"] * speeds
        torque = gains["stiffness"] * (target - self.pose) - damping
        data.ctrl[self._motors] = np.clip(torque, -self._limits, self._limits) + damping
        return bool((np.abs(torque) >= self._limits).any())

    def run(self, runner, seconds, corrupt=None, push=(0, 0, 0)):
        """`corrupt` may change each observation in place. `push` is a force on the base."""
        steps, gains = [], runner.extras
        self.data.xfrc_applied[1, :3] = push
        for _ in range(round(seconds / self.period)):
            observation, time, tilt = self.observe(), self.data.time, self.tilt
            if corrupt:
                corrupt(observation)
            action = runner.step(np.concatenate([observation[t] for t in self._terms], dtype="f"))
            steps.append(Step(time, runner.status, action, tilt, self._drive(action, gains)))
            mujoco.mj_step(self.model, self.data)
        return steps


def without_kinds(policy, out):
    """The same policy as format version 1 has it."""
    model, new = onnx.load(policy.path), ("_kinds", "_saturates", "checksum")
    kept = {entry.key: entry.value for entry in model.metadata_props if not entry.key.endswith(new)}
    write_entries(model, kept | {"td3.format_version": "1"})
    return Policy(saved(model, out))
