"""examples/quadruped and docs/tutorial.md: training, the export, the rehearsal, the C++ loop."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import TD3, output_of
from robots import ROBOTS

from td3_serve import Policy, cmake_dir, read_recording
from td3_train import export

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "quadruped"
POLICY, MODEL = EXAMPLE / "policy.onnx", EXAMPLE / "robot.xml"
CHECKED = "agrees with the env in 'gravity', 'gyro', 'joint_vel', 'last_action'"


def tutorial_commands():
    """All but the install, which test_install.py covers, with fewer steps and a shorter walk."""
    page = (ROOT / "docs/tutorial.md").read_text()
    install, *blocks = re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
    assert "pip install" in install
    text = "".join(blocks)
    for long, short in {"--steps 1000000": "--steps 6400", ".td3rec 10 ": ".td3rec 3 "}.items():
        assert text.count(long) == 1
        text = text.replace(long, short)
    return text.replace("--video", "--seconds 0.2 --video").splitlines()


def test_the_tutorial_leads_from_an_empty_folder_to_the_cpp_loop(tmp_path):
    (tmp_path / "td3").symlink_to(ROOT)  # the clone
    path = f"{Path(TD3).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}}
    outputs = []
    for line in tutorial_commands():
        outputs.append(output_of("bash", "-c", f"{line} 2>&1", **options))
        if line.startswith("td3 export"):
            contract = Policy(tmp_path / "walk.onnx").contract
            assert (contract.is_legged, contract.observation_size) == (True, 33)
            shutil.copy(POLICY, tmp_path / "walk.onnx")  # so few steps teach no gait
    output = "".join(outputs)

    assert CHECKED in output
    assert output.count("followed the command for 20 s, with no fall and no fault") == 2
    assert "passive\nstand\nwalk\nstop\ndamping\nbase" in output
    *place, height = base_of(output)
    assert np.linalg.norm(np.subtract(place, [0.8 * 3, 0])) < 0.2 * 3  # within 0.2 m/s
    assert height < 0.2
    assert len(read_recording(tmp_path / "walk.td3rec")["action"]) == pytest.approx(3500, abs=3)
    assert (tmp_path / "walk.gif").stat().st_size


def test_one_script_trains_exports_and_rehearses_another_robot(tmp_path):
    if not (model := ROBOTS / "go1.xml").exists():
        pytest.skip(f"there is no {model}: set TD3_TEST_POLICIES")
    command = [sys.executable, EXAMPLE / "walk.py", model, "--steps", "6400", "--out", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert CHECKED in ended.stderr
    assert re.search(r"distance .* in 20 s", ended.stdout)
    assert ended.returncode == ("FELL" in ended.stdout or "LATCHED" in ended.stdout)
    contract = Policy(tmp_path / "policy.onnx").contract
    assert (contract.is_legged, contract.observation_size) == (True, 33)

    spec = runpy.run_path(str(EXAMPLE / "env.py"))["Quadrupeds"](str(model), 1).policy_spec
    spec["observation"][4]["scale"] = 0.05
    with pytest.raises(ValueError, match=r"'joint_pos' changed 0\.05\d* times as fast"):
        export(tmp_path, tmp_path / "wrong.onnx", spec=spec)


def built(source, build):
    options = f"-Dtd3_DIR={cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"
    output_of(
        "cmake", "-S", source, "-B", build, *options, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    )
    output_of("cmake", "--build", build)
    return build / "controller"


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    return built(EXAMPLE, tmp_path_factory.mktemp("quadruped"))


def base_of(output):
    return np.array(re.search("base at (.*) m", output)[1].split(), float)


def test_a_bad_reading_as_it_begins_to_stand_never_becomes_a_target(tmp_path):
    sdk = shutil.copytree(EXAMPLE, tmp_path / "example") / "robot.hpp"
    glitch = "static int reads; if (++reads >= 250 && reads < 252) readings.positions[0] = NAN;"
    watch = "for (float target : command.targets) if (!std::isfinite(target)) std::abort();"
    text, count = re.subn(r"(?s)(void read\(.*?)\n  }", rf"\1{glitch}}}", sdk.read_text())
    assert (count, text.count("mj_step(")) == (1, 1)
    sdk.write_text(text.replace("mj_step(", f"{watch}\nmj_step("))
    program = built(sdk.parent, tmp_path / "build")
    assert "walk" in output_of(program, POLICY, MODEL, tmp_path / "walk.td3rec", *"0000")


def test_an_argument_that_is_no_number_is_named(controller, tmp_path):
    command = [controller, POLICY, MODEL, tmp_path / "walk.td3rec", "3", "0,8", "0", "0"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (2, "error: 0,8 is not a number\n")


def test_the_emergency_stop_leaves_only_damping(controller, tmp_path):
    command = [controller, POLICY, MODEL, tmp_path / "walk.td3rec", "600", "0.3", "0", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(3)][-1] == "walk\n"
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert (process.returncode, output.splitlines()[:2]) == (1, ["latched: tripped", "damping"])
    assert base_of(output)[2] < 0.2  # it has sunk to the floor
