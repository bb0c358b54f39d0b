"""The walking robots of ../shared, in closed loop with a runner in MuJoCo."""

import tomllib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnx
import tomli_w
from graphs import imported, saved
from real_policies import FOLDER

from td3_serve import Policy
from td3_serve._sim import robot
from td3_train._exporters.contract import write_entries

DEPLOY, ROBOTS = FOLDER.parent / "deploy", FOLDER.parent / "robots"

# The model, the network, and its vendor's config or a spec.
WALKS = {
    "go1": ("go1.xml", FOLDER / "playground-go1.onnx", "playground-go1.spec.toml"),
    "lab": ("g1.xml", FOLDER / "unitree-lab-g1.onnx", "unitree-lab-g1.deploy.yaml"),
    "mjlab": ("g1.xml", FOLDER / "unitree-mjlab-g1-external.onnx", "unitree-mjlab-g1.deploy.yaml"),
    "gym": ("g1-12dof.xml", DEPLOY / "unitree-gym-g1.pt", "unitree-gym-g1.yaml"),
}
# A sensor's kind, the names that it has in these policies, and the deviation of its noise.
SENSORS = {
    "linear_velocity": ("linvel", 0.03),
    "angular_velocity": ("gyro base_ang_vel", 0.05),
    "gravity": ("gravity projected_gravity", 0.01),
    "velocity_command": ("command velocity_command", 0),
    "joint_position": ("joint_pos", 0.005),
    "joint_velocity": ("joint_vel", 0.3),
}
KINDS = {name: kind for kind, (names, _) in SENSORS.items() for name in names.split()}


def walker(name, folder, **action):
    """The policy of a walk. `action` adds to its spec's table."""
    model, source, config = WALKS[name]
    policy = imported(source, folder / f"{name}.onnx", spec=DEPLOY / config, robot=ROBOTS / model)
    if not action:
        return policy
    table = spec_of(name, policy)
    table["action"] |= action
    return imported(source, folder / f"{name}.onnx", spec=tomli_w.dumps(table))


def spec_of(name, policy):
    """As a table. For a vendor's config, it is the one that the import wrote."""
    config = DEPLOY / WALKS[name][2]
    file = config if config.suffix == ".toml" else policy.path.with_suffix(".spec.toml")
    return tomllib.loads(file.read_text())


@dataclass
class Step:
    time: float
    status: object
    action: np.ndarray
    tilt: float
    is_saturated: bool


def _with_kinds(contract):
    """So that a policy of format version 1 can be bound too."""
    members = {name: getattr(contract, name) for name in dir(contract) if name[0] != "_"}
    kinds = {"observation_kinds": KINDS, "action_kinds": ["joint_position"] * contract.action_size}
    return SimpleNamespace(**members | kinds)


class Robot(robot.Robot):
    """That of `td3 sim`, with noise, and with a runner that is called at each physics step."""

    def __init__(self, name, contract):
        super().__init__(ROBOTS / WALKS[name][0], _with_kinds(contract))
        self.period, self.noise, self._random = self.timestep, 0, np.random.default_rng(0)
        self._terms, self._spreads = contract.observation_terms, np.zeros(contract.observation_size)
        for term, place in self._terms.items():
            self._spreads[place] = SENSORS[KINDS[term]][1]

    @property
    def pose(self):
        return self.data.qpos[self.model.jnt_qposadr[[d.joint for d in self.binding.drives]]]

    @property
    def tilt(self):
        _, x, y, _ = self.data.qpos[3:7]
        return float(np.arccos(np.clip(1 - 2 * (x * x + y * y), -1, 1)))

    def observe(self):
        """By term."""
        row = super().observe()
        if self.noise:
            row += self.noise * self._spreads * self._random.standard_normal(len(row))
        return {term: row[place] for term, place in self._terms.items()}

    def run(self, runner, seconds, corrupt=None, push=(0, 0, 0)):
        """`corrupt` may change each observation in place. `push` is a force on the base."""
        steps, gains = [], runner.extras
        self.data.xfrc_applied[self.binding.base, :3] = push
        for _ in range(round(seconds / self.period)):
            observation, time, tilt = self.observe(), self.data.time, self.tilt
            if corrupt:
                corrupt(observation)
            action = runner.step(np.concatenate([observation[t] for t in self._terms], dtype="f"))
            self.motors.command(action, gains)
            steps.append(Step(time, runner.status, action, tilt, self.step()))
        assert not self.divergence()
        return steps


def without_kinds(policy, out):
    """The same policy as format version 1 has it."""
    model, new = onnx.load(policy.path), ("_kinds", "_saturates", "checksum")
    kept = {entry.key: entry.value for entry in model.metadata_props if not entry.key.endswith(new)}
    write_entries(model, kept | {"td3.format_version": "1"})
    return Policy(saved(model, out))
