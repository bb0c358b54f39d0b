import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w
from graphs import imported, nodes_of, onnx_model, saved

from td3_serve import read_recording


@pytest.fixture
def toy(command):
    """Writes toy.onnx, whose network is `obs @ weights + bias`, and toy.xml."""

    def write(model, action, bias, terms=None, weights=None, period=0.02):
        terms = terms or [{"name": name, "names": "action"} for name in ("q", "v")]
        for term in terms:
            if kind := {"q": "joint_position", "v": "joint_velocity"}.get(term["name"]):
                term["kind"] = kind
        names = [term.get("names") for term in terms]
        size = sum(
            term.get("size") or len(bias if each == "action" else each)
            for term, each in zip(terms, names, strict=True)
        )
        weights = np.zeros((size, len(bias))) if weights is None else weights
        constants = {"w": np.float32(weights), "b": np.float32(bias)}
        nodes = nodes_of("p = MatMul x w", "y = Add p b")
        source = saved(
            onnx_model(nodes, {"x": [1, len(weights)]}, {"y": None}, constants), Path("net.onnx")
        )
        spec = {"action": action, "observation": terms} | ({"period": period} if period else {})
        imported(source, Path("toy.onnx"), spec=tomli_w.dumps(spec))
        Path("toy.xml").write_text(f"<mujoco>{model}</mujoco>")

    return write


@pytest.fixture
def sim(command, capsys):
    """The JSON's keys, the exit `status`, and what the runner saw and gave in each step."""

    def run(*options, files=("toy.onnx", "toy.xml")):
        capsys.readouterr()
        record = "--record", "steps.td3rec", "--force"
        status, out, err = command("sim", *files, *options, *record, "--json")
        assert (status in (0, 1), err) == (True, "")
        steps = read_recording("steps.td3rec")
        seen = {"seen": steps["observation"], "actions": steps["action"]}
        return SimpleNamespace(status=status, **json.loads(out), **seen)

    return run


@pytest.fixture
def puck(toy):
    """A free ball of 2 kg with a light rotor, and a policy that only watches. No friction."""

    def write(base='pos="0 0 1"', world="", option="", weights=None, **command_term):
        model = f"""{option}<default><geom condim="1"/></default><worldbody>{world}
            <body {base}><freejoint/><geom size="0.1" mass="2"/>
              <body><joint name="rotor"/><inertial pos="0 0 0" mass="1e-6" diaginertia="1 1 1"/>
            </body></body></worldbody>"""
        terms = [{"name": name, "size": 3} for name in ("gyro", "linvel", "gravity", "cmd_vel")]
        terms[3] |= command_term
        toy(model, {"names": ["rotor"], "kind": "joint_torque"}, [0], terms, weights)

    return write
