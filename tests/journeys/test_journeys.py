"""Users' ways from first command to last, through nothing but the installed product.

A firmware engineer's is an example in docs/embedding.md, which test_docs.py runs.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from agents import SMALL_FLAGS, TOY_ENVS
from graphs import plain_actions
from programs import TD3, output_of
from servers import PATIENCE, TCP, Process

from td3_serve import Client, Fault, Policy, read_recording


def test_a_researcher_compares_presets_and_serves_the_better(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("arm.py").write_text(f"{TOY_ENVS.read_text()}\nmake_env = Follow\n")
    sweep = ["sweep", "arm.py:make_env", "--grid", "preset=td3,ddpg", "--seeds", 2, "--steps", 200]
    report = json.loads(output_of(TD3, *sweep, *SMALL_FLAGS, "--out", "compare", "--json"))
    returns = {"td3": [], "ddpg": []}
    for trial in report["trials"]:
        returns[trial["settings"]["preset"]].append(trial["return"])
    better = max(returns, key=lambda preset: np.mean(returns[preset]))

    output_of(TD3, "export", report["best_run"], "-o", "arm.onnx")
    assert Policy("arm.onnx").contract.source["preset"] == better
    goals = [[92.0], [100.0], [109.0]]
    with Process(["arm.onnx"], [TCP]) as server, Client(server.urls[0], timeout=PATIENCE) as client:
        actions = [client.step({"goal": goal}) for (goal,) in goals]
    np.testing.assert_allclose(actions, plain_actions("arm.onnx", goals), rtol=1e-6)


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controller")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(robot CXX)\nfind_package(td3 REQUIRED)\n"
        f'add_executable(controller "{Path(__file__).with_name("g1_controller.cpp")}")\n'
        "target_link_libraries(controller PRIVATE td3::td3)\n"
    )
    package = output_of(TD3, "--cmake-dir").strip()
    output_of("cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", f"-Dtd3_DIR={package}")
    output_of("cmake", "--build", folder / "build")
    return folder / "build" / "controller"


def test_a_controls_engineer_finds_the_joint_in_degrees(policies, controller, tmp_path):
    source, policy = policies / "unitree-lab-g1.onnx", tmp_path / "g1.onnx"
    output_of(TD3, "import", source, "--spec", source.with_suffix(".spec.toml"), "-o", policy)

    def findings(joint_in_degrees):
        log = tmp_path / f"{joint_in_degrees}.td3rec"
        output_of(controller, policy, log, joint_in_degrees)
        recording = read_recording(log)
        assert len(recording) == 2000
        faults = {Fault(each) for each in recording["fault"]} - {Fault.none}
        report = json.loads(output_of(TD3, "replay", policy, log, "--json"))
        return faults, [(each["element"], each["kind"]) for each in report["findings"]]

    assert findings("none") == (set(), [])
    faults, found = findings("right_knee")
    assert (faults, found[0]) == (
        {Fault.observation_beyond_limit},
        ("joint_pos.right_knee", "unit"),
    )
