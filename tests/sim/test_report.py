"""What is measured of a free base, and how it is put."""

import json
from pathlib import Path

import numpy as np
import pytest

TURNED = 'pos="0 0 1" euler="0 0 90"'


@pytest.mark.parametrize("timestep", [0.002, 0.007])
def test_a_push_gives_its_impulse_halfway_and_to_the_robots_left(puck, sim, timestep):
    puck(TURNED, option=f'<option timestep="{timestep}"/>')
    result = sim("--push", 10, "--seconds", 6, "--command", "0.3,0,0")
    times = 0.02 * np.arange(301)
    speeds = 10 / 2 * (times - 3).clip(0, 0.2)
    np.testing.assert_allclose(result.seen[:, 4], speeds[:-1], atol=1e-4)
    np.testing.assert_allclose(result.velocity, [0, speeds[101:].mean(), 0], atol=1e-4)
    assert result.velocity_error == pytest.approx(np.hypot(0.3, speeds[101:].mean()), abs=1e-4)
    assert result.distance == pytest.approx(0.1 + 2.8, abs=0.005)
    assert (result.status, result.fell_at, result.followed) == (0, None, False)


def test_the_json_has_these_keys(puck, command):
    puck()
    assert list(json.loads(command("sim", "toy.onnx", "toy.xml", "--seconds", 1, "--json")[1])) == [
        *("seconds", "distance", "velocity", "velocity_error", "followed", "fell_at", "latched_at"),
        *("diverged_at", "faults", "saturated", "action_rate", "notes"),
    ]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ([], "The robot followed the command"),
        (["--command", "0.05,0,0"], "NOT FOLLOWED: the velocity is off by 0.05 m/s."),
        (["--command", "0,0,-0.1"], "NOT FOLLOWED: the velocity is off by 0.10 rad/s."),
        (["--command", "1,0,0", "--seconds", 2], "too short to judge"),
    ],
)
def test_keeping_still_passes_only_for_a_command_of_zero(puck, command, options, verdict):
    puck()
    status, out, _ = command("sim", "toy.onnx", "toy.xml", "--seconds", 2.2, *options)
    assert (status, verdict in out.splitlines()[0]) == (0, True)


def test_a_command_that_the_policy_cuts_or_ignores_is_named(puck, sim):
    weights = np.zeros((12, 1))
    weights[[9, 11]] = 1e-3
    puck(weights=weights, clip=[[-1, 1], [-1, 1], [-0.2, 0.3]])
    assert sim("--command", "0.99,0.5,-1", "--seconds", 0.1).notes[:2] == [
        "The policy takes the command's y of 0.5 as 0",
        "The policy's own clip cuts the command's yaw of -1 to -0.2",
    ]


def test_a_command_outside_the_policys_range_is_named(puck, sim):
    puck(range=[-1, 1])
    assert "5 of 5 steps" in (note := sim("--command", "0,2,0", "--seconds", 0.1).notes[-1])
    assert "'cmd_vel.1'" in note


def test_a_seed_draws_the_pose_and_the_pushs_side(toy, sim):
    model = """<worldbody><body><freejoint/><geom size=".1" condim="1" priority="1"/>
        <body><joint name="j"/><geom size=".05"/></body></body></worldbody>"""
    action = {"names": ["j"], "offset": 0.5, "extras": {"stiffness": 1, "damping": 1}}
    toy(model, action, [0], [{"name": "q", "names": ["j"]}, {"name": "linvel", "size": 3}])
    options = "--push", 50, "--seconds", 0.2
    assert sim(*options).seen[0, 0] == 0.5
    runs = np.array([sim(*options, "--seed", seed).seen for seed in (0, 1, 2, 3, 4, 0)])
    np.testing.assert_array_equal(runs[0], runs[-1])
    assert len(set(runs[:, 0, 0])) == 5
    assert np.abs(runs[:, 0, 0] - 0.5).max() <= 0.05
    assert set(np.sign(runs[:, -1, 2])) == {-1, 1}


# Only its foot collides. Each slide lowers what is above it: the trunk alone, or the knee too.
STILT = """<worldbody><body pos="0 0 1"><freejoint/>
    <inertial pos="0 0 0" mass="9" diaginertia="1 1 1"/>
    <body pos="0 0 -.6"><joint name="thigh" type="slide"/>
      <inertial pos="0 0 0" mass=".01" diaginertia="1 1 1"/>
      <body pos="0 0 -.38"><joint name="shin" type="slide"/>
        <geom type="box" size=".3 .3 .02" mass=".1"/></body></body></body>{}</worldbody>"""


@pytest.mark.parametrize("world", ["", '<geom type="box" size="1 1 1" pos="0 0 -5"/>'])
@pytest.mark.parametrize(
    ("thigh", "shin", "falls"),
    [(0.25, 0.15, False), (0.05, 0.33, True), (0.55, 0, True)],
    ids=["a squat", "kneeling at the same height", "down on its belly"],
)
def test_a_collapse_is_a_fall_without_any_tilt_or_contact(toy, sim, world, thigh, shin, falls):
    action = {"names": ["thigh", "shin"], "extras": {"stiffness": 2e4, "damping": 2e3}}
    model = STILT.format(world).replace('type="slide"', 'type="slide" actuatorfrcrange="-300 20"')
    toy(model, action, [thigh, shin])
    result = sim("--seconds", 1)
    assert (result.status, result.fell_at is not None, result.faults) == (falls, falls, 0)


def test_a_tilt_is_a_fall_whatever_the_guard_makes_of_it(puck, sim):
    puck()
    model = Path("toy.xml")
    rolling = model.read_text().replace('condim="1"', "").replace('"1 1 1"', '"1e-6 1e-6 1e-6"')
    model.write_text(rolling)
    result = sim("--push", 5, "--seconds", 1)
    tilted = np.argmax(-result.seen[:, 8] < np.cos(1))
    assert (result.status, result.latched_at) == (1, None)
    assert result.fell_at == pytest.approx(0.02 * tilted)


def test_a_models_names_cannot_steer_the_terminal(toy, command):
    link = '<body><joint name="{}"/><geom size=".1"/>'
    model = f"<worldbody>{link.format('a')}{link.format('&#27;[2J')}</body></body></worldbody>"
    toy(model, {"names": ["a"], "kind": "joint_torque"}, [0])
    out = command("sim", "toy.onnx", "toy.xml", "--seconds", 0.1)[1]
    assert ("[2J" in out, "\x1b" in out) == (True, False)


def test_a_recording_replays_and_is_replaced_only_by_force(puck, command, tmp_path):
    puck(weights=np.full((12, 1), 0.01))
    call = "sim", "toy.onnx", "toy.xml", "--push", 1, "--seconds", 1, "--record", "new/a.td3rec"
    assert command(*call)[0] == 0
    first = Path("new/a.td3rec").read_bytes()
    assert command("replay", "toy.onnx", "new/a.td3rec")[0] == 0
    status, _, err = command(*call)
    assert (status, "--force" in err, Path("new/a.td3rec").read_bytes()) == (2, True, first)
    assert command(*call, "--force")[0] == 0
    assert [file.name for file in Path("new").iterdir()] == ["a.td3rec"]
