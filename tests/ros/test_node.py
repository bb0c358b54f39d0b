"""`td3 ros` on a real rclpy, with robot.py at the other end."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from robots import walker

from td3_serve import read_recording

HERE = Path(__file__).parent
NAMESPACES = [
    "unshare",
    "--user",
    "--map-root-user",
    "--net",
    "--ipc",
    "--mount",
    "--pid",
    "--fork",
    "--kill-child",
]


@pytest.fixture
def scene(policies, tmp_path):
    if not (python := os.environ.get("TD3_RCLPY")):
        pytest.skip("needs a Python with rclpy in TD3_RCLPY, which scripts/test installs")
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs namespaces of its own, to keep DDS off the network")

    def run(*arguments):
        fence = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF", "PYTHONPATH": str(HERE.parent)}
        fence["TD3_TEST_POLICIES"] = str(policies.absolute())
        command = [*NAMESPACES, python, HERE / "robot.py", *arguments]
        subprocess.run(command, env=os.environ | fence, cwd=tmp_path, check=True, timeout=400)
        return json.loads((tmp_path / "seen.json").read_text())

    return run


def test_it_walks_the_go1_and_latches_when_the_imu_stops(scene, tmp_path):
    policy = walker("go1", tmp_path)
    seen, safe = scene("walk", policy.path, "max_age:=0.05"), policy.contract.safe_action
    assert seen["without sensors"][0] is False
    assert "nothing publishes /base/imu" in seen["without sensors"][1]
    causes = {"upside down": "tilted", "a turn off": "FR_thigh", "two publishers": "2 publishers"}
    for case, cause in causes.items():
        assert (seen[case][0], cause in seen[case][1]) == (False, True), seen[case]
    assert seen["commands while disabled"] == 0
    walk, stand, latch = seen["walk"], seen["stand"], seen["latch"]
    assert (4.5 < walk["x"] < 7, walk["tilt"] < 0.2, walk["faults"]) == (True, True, "0")
    # The velocity command has stopped, which is no fault.
    assert (stand["speed"] < 0.1, stand["level"], stand["faults"]) == (True, 0, "0"), stand

    # A held action repeats. The first that then changes is the latch's, on its way to the safe one.
    actions = np.array(seen["actions after the IMU"])
    changes = np.diff(actions, axis=0).any(1)
    held = np.flatnonzero(~changes)[0]
    latched_after = (held + np.flatnonzero(changes[held:])[0] + 2) * 0.02
    assert 0.05 < latched_after <= 4 * 0.02 + 0.05
    assert (latch["level"], latch["fault"]) == (2, "stale_observation")
    assert "gyro: it is" in latch["text"]
    np.testing.assert_allclose([actions[-1], *seen["actions with the IMU back"]], [safe] * 6)
    assert seen["enable while latched"][0] is False


def test_a_trip_and_a_shutdown_end_at_the_safe_action_without_stiffness(scene, tmp_path):
    policy = walker("gym", tmp_path)
    contract = policy.contract
    order = json.dumps(contract.action_names[::-1])
    options = "command_type:=array", f"joints:={order}", "record:=steps.td3rec", "blend_time:=0"
    seen = scene("stops", policy.path, *options)
    assert seen["walk"]["x"] > 0.2
    assert seen["walk"]["stiffness"] == contract.extras["stiffness"][-1]
    for stop in ("trip", "exit"):
        np.testing.assert_allclose(seen[stop]["action"], contract.safe_action)
        assert seen[stop]["stiffness"] == 0
    assert (seen["reset"][0], seen["commands after reset"], seen["status"]) == (True, 0, 0)
    assert abs(seen["before the signal"] - contract.safe_action).max() > 0.01
    assert read_recording(tmp_path / "steps.td3rec")["latched"][-1]


def test_parameters_that_do_not_fit_are_refused_by_their_cause(scene, tmp_path):
    cases = {
        "-p max_ag:=0.1": "Did you mean 'max_age'?",
        "-p max_age:=soon": "max_age cannot be 'soon'",
        "-p control_period:=0.003": "whole multiple",
        "-p command_type:=array": "give the receiver's order",
        "-p joints:=[FR_hip]": "each of the policy's actions once",
        "-p topics:=[giro=/imu]": "Did you mean 'gyro'?",
        "--nonsense": "ROS refuses its arguments",
    }
    seen = scene("refusals", walker("go1", tmp_path).path, *cases)
    for (status, said), cause in zip(seen, cases.values(), strict=True):
        assert (status, cause in said) == (2, True), said


def test_without_ros_it_says_what_to_do(command, policy_file):
    status, _, said = command("ros", policy_file)
    assert (status, "Source ROS's setup.bash" in said) == (2, True)
