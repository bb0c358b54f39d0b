"""What each term reads, which body is the base, and what cannot be bound."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from td3_serve import Policy
from td3_serve._sim.robot import Robot

GAINS = {"extras": {"stiffness": 20, "damping": 2}}
WEIGHTLESS = '<option gravity="0 0 0"/>'


def levers(*names, actuators="", more=""):
    """An arm of level links, which gravity pulls down."""
    link = """<body pos=".2 0 0"><joint name="{}" axis="0 1 0"/>
        <geom type="capsule" size=".01" fromto="0 0 0 .2 0 0" mass=".2" contype="0"/>"""
    bodies = "".join(map(link.format, names)) + "</body>" * len(names)
    return f"<worldbody>{bodies}</worldbody><actuator>{actuators}</actuator>{more}"


def test_each_element_is_bound_by_its_own_name(toy, sim):
    motors = '<motor name="motor3" joint="c"/><motor joint="A_joint"/><motor joint="b"/>'
    terms = [{"name": "v", "names": ["b"]}, {"name": "q", "names": ["b", "c", "a"]}]
    action = {"names": ["motor3", "a", "b"], "offset": [0.3, 0.1, 0.2]} | GAINS
    toy(levers("A_joint", "b", "c", actuators=motors, more=WEIGHTLESS), action, [-1, 0, 0.5], terms)
    seen = sim("--seconds", 1.5).seen
    np.testing.assert_allclose(seen[[0, -1]], [[0, 0.2, 0.3, 0.1], [0, 0.7, -0.7, 0.1]], atol=1e-3)
    assert seen[3, 0] > 1


def test_a_wheel_may_be_called_a_foot(toy, sim):
    model = levers("FL_wheel_joint", more=WEIGHTLESS)
    toy(model, {"names": ["FL_foot"]} | GAINS, [0.5], [{"name": "q", "names": ["FL_foot"]}])
    assert sim("--seconds", 1.5).seen[-1, 0] == pytest.approx(0.5, abs=1e-3)


HOME = '<keyframe><key name="lying" qpos="1 1"/><key name="home" qpos="0 -0.3"/></keyframe>'


@pytest.mark.parametrize("second", ['<motor joint="b"/>', '<position joint="b" kp="1"/>'])
def test_a_joint_without_an_action_is_held_where_it_starts(toy, sim, second):
    model = levers("a", "b", actuators=f'<motor joint="a"/>{second}', more=HOME)
    toy(model, {"names": ["a"]} | GAINS, [0], [{"name": "q", "names": ["b"]}])
    result = sim("--seconds", 1)
    np.testing.assert_allclose(result.seen, -0.3, atol=0.025)
    assert "Held at their starting pose, since the policy does not drive them: 'b'" in result.notes


@pytest.mark.parametrize("actuators", ['<motor joint="a"/>', ""])
def test_a_pole_without_a_motor_swings(toy, sim, actuators):
    model, terms = levers("a", "b", actuators=actuators), [{"name": "q", "names": ["b"]}]
    toy(model, {"names": ["a"]} | GAINS, [0], terms)
    result = sim("--seconds", 1)
    assert result.seen.max() > 2
    assert "Left free, as passive joints: 'b'" in result.notes


def test_in_a_model_without_actuators_what_the_policy_does_not_know_is_held(toy):
    toy(levers("a", "b"), {"names": ["a"]} | GAINS, [0])
    robot = Robot(Path("toy.xml"), Policy("toy.onnx").contract)
    for _ in range(500):
        robot.step()
    assert abs(robot.data.joint("b").qpos[0]) < 0.025


def test_the_bases_terms_are_in_its_own_frame_and_it_is_not_another_free_body(toy):
    crate = '<body pos="3 0 1"><freejoint/><geom size=".1"/></body>'
    model = f"""<worldbody>{crate}<body pos="0 0 1"><freejoint name="base"/><geom size=".1"/>
        <inertial pos=".05 .02 0" euler="10 20 30" mass="1" diaginertia=".1 .2 .25"/>
        <body><joint name="j"/><geom size=".05"/></body></body></worldbody>"""
    terms = [{"name": name, "size": 3} for name in ("gyro", "linvel", "gravity", "cmd_vel")]
    terms += [
        {"name": each, "size": 4, "kind": "gravity", "quaternion": each}
        for each in ("wxyz", "xyzw")
    ]
    toy(model, {"names": ["j"]} | GAINS, [0], terms, np.zeros((18, 1)))
    robot = Robot(Path("toy.xml"), Policy("toy.onnx").contract)
    base, robot.command[:] = robot.data.joint("base"), [0.1, 0.2, 0.3]
    base.qpos[2:], base.qvel[:] = [5, 0.8, 0.2, -0.4, 0.4], [1, 2, 3, 0.4, 0.5, 0.6]
    before = base.qpos.copy()
    robot.step()
    old, new = (Rotation.from_quat(pose[3:], scalar_first=True) for pose in (before, base.qpos))
    expected = [
        (old.inv() * new).as_rotvec() / 0.002,
        new.inv().apply(base.qpos[:3] - before[:3]) / 0.002,
        new.inv().apply([0, 0, -1]),
        [0.1, 0.2, 0.3],
        new.as_quat(scalar_first=True),
        new.as_quat(),
    ]
    np.testing.assert_allclose(robot.observe(), np.concatenate(expected), atol=1e-5)


GROUNDS = {
    "none": ("", 0),
    "a plane": ('<geom type="plane" size="0 0 1" pos="0 0 -2"/>', -2),
    "a platform": ('<geom type="plane" size="0 0 1"/><geom type="box" size="1 1 .3"/>', 0.3),
    "only a picture": (
        '<geom type="plane" size="0 0 1" pos="0 0 -2" contype="0" conaffinity="0"/>',
        0,
    ),
    "only a wall": ('<geom type="box" size="1 1 1" pos="5 0 0"/>', 0),
}


@pytest.mark.parametrize("height", [0, 3])
@pytest.mark.parametrize("ground", GROUNDS)
def test_a_robot_starts_on_the_ground_and_gets_one_if_need_be(puck, ground, height):
    world, level = GROUNDS[ground]
    puck(f'pos="0 0 {height}"', world)
    robot = Robot(Path("toy.xml"), Policy("toy.onnx").contract)
    assert robot.data.qpos[2] == pytest.approx(level + 0.1, abs=1e-4)
    for _ in range(100):
        robot.step()
    assert robot.data.qpos[2] == pytest.approx(level + 0.1, abs=1e-3)
    assert any("got a floor" in note for note in robot.notes) == (level == 0)


def refusal(command, *options):
    status, out, err = command("sim", "toy.onnx", "toy.xml", *options)
    assert (status, out) == (2, "")
    return err


def test_all_that_cannot_be_bound_is_named_at_once(toy, command):
    terms = [
        {"name": "lidar", "size": 2},
        {"name": "q", "size": 2},
        {"name": "v", "names": ["toe"]},
    ]
    kinds = ["joint_position", "joint_velocity", "unknown", "joint_torque", *["joint_torque"] * 2]
    action = {"names": ["a", "b", "c", "tail", "d", "d_joint"], "kind": kinds}
    toy(levers(*"abcd"), action, [0] * 6, terms, period=None)
    problems = refusal(command).split("\n- ")[1:]
    expected = [
        "no period",
        "without a kind: 'lidar'",
        "'q' does not name its joints",
        "without a kind: 'c'",
        "drive one joint: 'd', 'd_joint'",
        "position actuator of the model has gains for 'a'",
        "velocity actuator of the model has gains for 'b'",
        "named 'toe', 'tail'",
    ]
    assert [words in line for words, line in zip(expected, problems, strict=True)] == [True] * 8


def test_a_bare_network_is_told_all_that_a_spec_must_add(toy, command):
    toy(levers("a"), {"names": ["a"]} | GAINS, [0])
    Path("net.onnx").replace("toy.onnx")
    err = refusal(command)
    assert all(words in err for words in ("no period", "no terms", "no names", "no kind"))


def test_the_joints_of_two_robots_are_refused(toy, command):
    one = (
        '<body><freejoint/><geom size=".1"/><body><joint name="{}"/><geom size=".1"/></body></body>'
    )
    model = f"<worldbody>{one.format('a')}{one.format('b')}</worldbody>"
    toy(model, {"names": ["a", "b"]} | GAINS, [0, 0])
    assert "several robots" in refusal(command)


def test_a_robot_that_cannot_touch_a_floor_is_refused(puck, command):
    puck()
    model = Path("toy.xml")
    model.write_text(model.read_text().replace('condim="1"', 'contype="0" conaffinity="0"'))
    assert "none of its geoms collides" in refusal(command)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--command", "1,0"], "three numbers"),
        (["--command", "nan,0,0"], "three numbers"),
        (["--command", "-1,0,0"], "velocity_command"),
        (["--seconds", "0"], "--seconds"),
        (["--seconds", "nan"], "--seconds"),
        (["--delay", "-1"], "--delay"),
        (["--push", "inf"], "--push"),
        (["--push", "10"], "free joint"),
        (["--video", "walk.avi"], ".mp4"),
        (["--record", "toy.onnx", "--force"], ".td3rec"),
    ],
)
def test_an_option_that_cannot_be_used_is_refused(toy, command, options, words):
    toy(levers("a"), {"names": ["a"]} | GAINS, [0])
    assert words in refusal(command, *options)


def test_a_model_that_does_not_load_is_named(toy, command):
    toy("<nonsense/>", {"names": ["a"]} | GAINS, [0])
    assert "MuJoCo cannot load toy.xml" in refusal(command)
    Path("toy.xml").unlink()
    assert "toy.xml is no file" in refusal(command)
