"""Real policies on real robots, from their vendors' files, through the commands."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from robots import ROBOTS, WALKS, spec_of, walker


@pytest.fixture(scope="module")
def walkers(policies, tmp_path_factory):
    return functools.cache(lambda name: walker(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def walk(sim, walkers):
    def run(name, command, *options, model=None, policy=None):
        files = policy or walkers(name).path, model or ROBOTS / WALKS[name][0]
        return sim("--command", command, *options, files=files)

    return run


@pytest.mark.parametrize(
    ("name", "command_text", "distance", "axis", "speed"),
    [
        ("go1", "1,0,0", 20.2, 0, 1.02),
        ("go1", "0,0.5,0", 9.3, 1, 0.47),
        ("go1", "0,0,1", None, 2, 0.86),
        # A plain loop with damping as a torque goes 10.7 m at 500 Hz, where the wrists ring. At
        # 4 kHz they do not, and it goes 9.48 m.
        ("lab", "0.5,0,0", 9.48, 0, 0.53),
        ("mjlab", "1,0,0", 18.8, 0, 0.97),
        ("gym", "0.5,0,0", 9.3, 0, 0.48),
    ],
)
def test_a_walk_comes_out_as_in_a_plain_loop(walk, name, command_text, distance, axis, speed):
    result = walk(name, command_text)
    assert (result.status, result.fell_at, result.faults, result.followed) == (0, None, 0, True)
    assert result.velocity[axis] == pytest.approx(speed, rel=0.1)
    assert result.distance == (
        pytest.approx(distance, rel=0.1) if distance else pytest.approx(0, abs=1)
    )
    assert result.saturated < 0.01


def test_the_legs_policy_walks_the_whole_g1_from_two_commands(policies, command, sim):
    _, network, config = WALKS["gym"]
    model, config = ROBOTS / "g1.xml", network.with_name(config)
    assert command("import", network, "--spec", config, "--robot", model, "-o", "g1.onnx")[0] == 0
    result = sim("--command", "0.5,0,0", files=("g1.onnx", model))
    assert (result.status, result.followed) == (0, True)
    assert result.distance == pytest.approx(9.3, rel=0.1)
    assert "Held at their starting pose" in result.notes[0]


def test_a_model_without_actuators_or_a_floor_walks_alike(walk):
    lines = (ROBOTS / "g1.xml").read_text().splitlines()
    kept = [line for line in lines if "<motor" not in line and '"floor"' not in line]
    Path("bare.xml").write_text("\n".join(kept))
    bare, whole = (walk("mjlab", "1,0,0", "--seconds", 4, model=m) for m in ("bare.xml", None))
    assert bare.distance == pytest.approx(whole.distance, rel=0.01)
    assert ["floor" in bare.notes[0], "no torque limit" in bare.notes[1]] == [True, True]


@pytest.mark.parametrize("name", ["go1", "lab"])
def test_a_nudge_is_survived_and_a_shove_is_a_fall(walk, name):
    assert walk(name, "0.5,0,0", "--seconds", 3, "--push", 40).status == 0
    result = walk(name, "0.5,0,0", "--seconds", 3, "--push", 1500)
    assert (result.status, result.seconds, result.followed) == (1, 3, False)
    assert 1.5 < result.fell_at <= result.latched_at < 2.5


def test_a_short_delay_is_survived_and_a_long_one_is_a_fall(walk):
    assert walk("lab", "0.5,0,0", "--seconds", 4, "--delay", 0.01).followed
    assert walk("lab", "0.5,0,0", "--seconds", 4, "--delay", 0.2).fell_at


def test_the_vendors_clip_of_the_command_is_named(walk):
    result = walk("lab", "0.5,0,1", "--seconds", 4)
    assert result.followed is False
    assert result.notes[0] == "The policy's own clip cuts the command's yaw of 1 to 0.2"


def test_a_ridge_under_its_belly_is_no_fall(walk):
    ridge = '<worldbody><geom type="box" size="2 .02 .15" pos="2.4 0 0"/>'
    Path("ridge.xml").write_text((ROBOTS / "go1.xml").read_text().replace("<worldbody>", ridge))
    result = walk("go1", "0.5,0,0", "--seconds", 2, model="ridge.xml")
    assert (result.distance > 0.6, result.fell_at) == (True, None)


def test_a_quadruped_that_sinks_level_has_fallen_before_any_latch(walk, tmp_path):
    policy = walker("go1", tmp_path, extras={"stiffness": 0.5, "damping": 0.1})
    result = walk("go1", "0,0,0", "--seconds", 1, policy=policy.path)
    assert -result.seen[round(result.fell_at / 0.02), 8] > np.cos(0.3)
    assert result.status == 1
    assert result.fell_at < (result.latched_at or np.inf)


def test_a_model_that_cuts_its_solver_short_walks_as_one_that_converges(walk, tmp_path):
    policy = walker("go1", tmp_path, extras={"stiffness": 35, "damping": 0.5}).path
    text = (ROBOTS / "go1.xml").read_text()
    thorough, count = re.subn(r' (ls_)?iterations="[15]"', "", text)
    Path("thorough.xml").write_text(thorough)
    short, converged = (
        walk("go1", "1,0,0", "--seconds", 2, policy=policy, model=model)
        for model in (None, "thorough.xml")
    )
    assert (count, short.distance) == (2, pytest.approx(converged.distance, rel=1e-6))


def term(spec, *names):
    return next(each for each in spec["observation"] if each["name"] in names)


def swap_two_joints(spec):
    names = spec["action"]["names"]
    names[0], names[1] = names[1], names[0]


def reverse_the_history(spec):
    spec["history"]["order"] = "newest_first"


def interleave_the_history(spec):
    spec["history"]["layout"] = "by_frame"


def triple_the_actions(spec):
    spec["action"]["scale"] = np.multiply(spec["action"]["scale"], 3).tolist()


def quarter_the_actions(spec):
    spec["action"]["scale"] = np.divide(spec["action"]["scale"], 4).tolist()


def leave_the_speeds_unscaled(spec):
    term(spec, "joint_vel")["scale"] = 1


def leave_the_command_unscaled(spec):
    term(spec, "velocity_command")["scale"] = 1


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        *[(name, swap_two_joints) for name in WALKS],
        ("lab", reverse_the_history),
        ("lab", interleave_the_history),
        ("lab", leave_the_speeds_unscaled),
        ("mjlab", triple_the_actions),
        ("go1", quarter_the_actions),
        ("gym", leave_the_command_unscaled),
    ],
)
def test_a_mistake_in_the_spec_never_gives_a_clean_report(walkers, walk, command, name, mistake):
    spec = spec_of(name, walkers(name))
    mistake(spec)
    Path("wrong.toml").write_text(tomli_w.dumps(spec))
    assert command("import", WALKS[name][1], "--spec", "wrong.toml", "-o", "wrong.onnx")[0] == 0
    result = walk(name, "0.5,0,0", "--seconds", 5, policy="wrong.onnx")
    assert result.followed is False
    assert result.status == 1 or result.velocity_error > 0.2


@pytest.mark.parametrize("name", WALKS)
def test_a_robot_walks_as_far_with_int8_weights(walk, name):
    exact, rounded = (walk(name, "0.5,0,0", *int8) for int8 in ((), ("--int8-tolerance", 100)))
    assert (rounded.status, rounded.fell_at, rounded.faults) == (0, None, 0)
    assert rounded.distance != exact.distance
    assert rounded.distance == pytest.approx(exact.distance, rel=0.03)
