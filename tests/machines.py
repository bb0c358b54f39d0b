"""Small policies of machines that are not legged, and one that is. Each acts on its "goal"."""

import numpy as np
import tomli_w
from graphs import imported, nodes_of, onnx_model, saved

GAINS = {"stiffness": [200, 200, 50], "damping": [5, 5, 1]}
JOINTS = ["shoulder", "elbow", "gripper"]
IMU = [{"name": "gyro", "size": 3}, {"name": "gravity", "size": 3}]
ENCODERS = [{"name": "joint_pos", "names": "action"}, {"name": "joint_vel", "names": "action"}]

# The action's table, and the terms after the goal.
MACHINES = {
    "arm": ({"extras": GAINS, "kind": ["joint_position", "joint_position", "gripper"]}, ENCODERS),
    "delta arm": ({"kind": ["delta", "delta", "gripper"]}, ENCODERS),
    "drone": ({}, [*IMU, {"name": "command", "size": 3}]),
    "wheeled": ({"extras": GAINS | {"stiffness": [200, 200, 0]}}, IMU + ENCODERS),
    "legged": ({"extras": GAINS}, IMU + ENCODERS),
}


def machine(name, folder, gain=1, terms=None, **action):
    """Its action is `gain` times its goal. `terms` and `action` add to the spec's tables."""
    table, rest = MACHINES[name]
    observation = [{"name": "goal", "size": 3}, *rest]
    spec = {
        "period": 0.02,
        "action": {"names": JOINTS} | table | action,
        "observation": [term | (terms or {}).get(term["name"], {}) for term in observation],
    }
    size = 3 * len(observation)
    weights = {"w": gain * np.eye(size, 3, dtype="f")}
    model = onnx_model(nodes_of("y = MatMul x w"), {"x": [1, size]}, {"y": None}, weights)
    folder.mkdir(exist_ok=True)
    return imported(saved(model, folder / "source.onnx"), spec=tomli_w.dumps(spec))


def seen(policy, **given):
    """An observation of a machine that stands upright and still, but for what is given."""
    terms = dict.fromkeys(policy.contract.observation_terms, 0) | {"gravity": [0, 0, -1]} | given
    return np.concatenate(
        [np.resize(terms[t], 3) for t in policy.contract.observation_terms], dtype="f"
    )
