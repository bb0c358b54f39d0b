"""Which numbers of a bag a policy's terms get. The policy's actions are its observations."""

import json
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from bags import (
    EPOCH,
    header,
    imu,
    joint_state,
    message,
    odometry,
    quaternion,
    twist,
    vector,
    write_bag,
)
from mcap.writer import Writer
from scipy.spatial.transform import Rotation

# Between the policy's steps, so that no rounding decides which message is the latest.
TIMES = np.append(0, np.arange(0.005, 0.2, 0.01))
TURN = Rotation.from_euler("xyz", [0.3, -0.2, 1.1])


def wxyz(rotation):
    return np.roll(rotation.as_quat(), 1).tolist()


def bag(topics, times=TIMES, name="bag", form="mcap"):
    """Each topic has a function from a time to its message, or to None."""
    events = [(time, topic, make(time)) for time in times for topic, make in topics.items()]
    return write_bag(Path(name), [each for each in events if each[2] is not None], form)


def legs(time):
    return joint_state(time, ["Knee_joint", "neck", "hip"], [2, 9, time], [4, 9, 3])


def test_each_kind_binds_to_its_message(mirror, replay):
    policy = mirror("joint_pos", "joint_vel", "gyro", "gravity", "linvel", "cmd_vel")
    topics = {
        "/robot/joint_states": legs,
        "/robot/joint_targets": lambda t: joint_state(t, ["hip", "knee"], [7, 7], [7, 7]),
        "/sensor": lambda t: imu(t, wxyz(TURN), [5, 6, 7]),
        "/odom": lambda t: odometry(t, [8, 9, 10], [0, 0, 1]),
        "/cmd_vel": lambda t: message(
            "geometry_msgs/TwistStamped", header(t), twist([11, 12, 99], [99, 99, 13])
        ),
        "/teleop/cmd_vel_raw": lambda t: twist([99, 99, 99]),
    }
    actions = replay(policy, bag(topics))["actions"]
    down = TURN.inv().apply([0, 0, -1])
    np.testing.assert_allclose(actions[:, 0], np.append(0, np.arange(0.015, 0.18, 0.02)), atol=1e-7)
    np.testing.assert_allclose(actions[3, 1:], [*range(2, 8), *down, *range(8, 14)], atol=1e-6)


def test_odometry_stands_in_for_an_imu_and_a_missing_command_is_zero(mirror, replay):
    topics = {"/odom": lambda t: odometry(t, [0, 0, 0], [1, 2, 3], wxyz(TURN))}
    report = replay(mirror("gyro", "gravity", "cmd_vel"), bag(topics))
    expected = [1, 2, 3, *TURN.inv().apply([0, 0, -1]), 0, 0, 0]
    np.testing.assert_allclose(report["actions"][1], expected, atol=1e-6)
    assert report["notes"] == ["The bag has no velocity command, so cmd_vel is zero"]


@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
def test_a_term_that_takes_a_quaternion_gets_it_in_its_order(mirror, replay, order):
    policy = mirror({"name": "down", "kind": "gravity", "quaternion": order})
    actions = replay(policy, bag({"/imu": lambda t: imu(t, wxyz(TURN))}))["actions"]
    np.testing.assert_allclose(actions[0], TURN.inv().apply([0, 0, -1]), atol=1e-6)


@pytest.mark.parametrize("form", ["mcap", "ros1"])
def test_an_imus_readings_are_turned_into_the_base_by_the_static_frames(mirror, replay, form):
    bracket, chip = Rotation.from_euler("x", np.pi), Rotation.from_euler("z", 0.5)
    chain = [
        ("map", "base_link", TURN),
        ("base_link", "bracket", bracket),
        ("bracket", "chip", chip),
    ]
    transforms = [
        message(
            "geometry_msgs/TransformStamped",
            header(0, parent),
            child,
            message("geometry_msgs/Transform", vector([1, 2, 3]), quaternion(*wxyz(turn))),
        )
        for parent, child, turn in chain
    ]
    mount = bracket * chip
    topics = {
        "/imu": lambda t: imu(t, wxyz(TURN * mount), mount.inv().apply([1, 2, 3]), "chip"),
        "/tf_static": lambda t: (
            message("tf2_msgs/TFMessage", transforms) if t == TIMES[5] else None
        ),
    }
    report = replay(mirror("gyro", "gravity"), bag(topics, form=form))
    expected = [1, 2, 3, *TURN.inv().apply([0, 0, -1])]
    np.testing.assert_allclose(report["actions"][0], expected, atol=1e-6)
    assert "turned from chip to the base" in report["notes"][0]
    named = replay(
        "mirror.onnx", next(Path().glob("bag*")), "--topic", "gyro=/imu.angular_velocity"
    )
    np.testing.assert_array_equal(named["actions"], report["actions"])


def test_an_orientation_that_nobody_filled_in_gives_no_gravity(mirror, replay, refusal):
    policy = mirror("gravity")
    report = replay(policy, bag({"/imu": lambda t: imu(t, (0, 0, 0, 0))}))
    assert (report["found"][0], np.isnan(report["actions"]).all()) == (("gravity", "unit"), True)
    unknown = imu(0)
    unknown.orientation_covariance = np.full(9, -1.0)
    assert "has no orientation" in refusal(policy, bag({"/imu": lambda t: unknown}, name="b"))


@pytest.mark.parametrize("topics", [("/joint_states",) * 2, ("/a/joint_states", "/b/joint_states")])
def test_joints_from_several_publishers_each_have_their_own_age(mirror, replay, topics):
    events = [(t, topics[0], joint_state(t, ["hip"], [1])) for t in TIMES]
    events += [(t, topics[1], joint_state(t, ["knee"], [2])) for t in TIMES[:6]]
    report = replay(mirror("joint_pos"), write_bag(Path("bag"), sorted(events, key=lambda e: e[0])))
    assert report["actions"][:6].tolist() == [[1, 2]] * 6
    assert (report["found"], report["findings"][0]["row"]) == ([("joint_pos", "stale")], 7)


def test_two_sources_of_the_same_readings_are_refused(mirror, refusal):
    def in_turn(time):
        return (
            legs(time)
            if round(time * 1000) % 30 != 15
            else joint_state(time, ["hip", "knee"], [0, 0])
        )

    path = bag({"/joint_states": in_turn, "/a": imu, "/b": imu})
    assert "from two publishers" in refusal(mirror("joint_pos"), path)
    both = "--topic", "gyro=/a", "--topic", "gyro=/b"
    assert "only named joints can share" in refusal(mirror("gyro"), path, *both)


def test_a_quaternion_for_a_term_without_a_kind_needs_its_order(mirror, replay, refusal):
    policy, path = mirror({"name": "tool", "size": 4}), bag({"/imu": lambda t: imu(t, wxyz(TURN))})
    assert ":wxyz or :xyzw" in refusal(policy, path, "--topic", "tool=/imu.orientation")
    actions = replay(policy, path, "--topic", "tool=/imu.orientation:xyzw")["actions"]
    np.testing.assert_allclose(actions[0], TURN.as_quat(), atol=1e-6)


def test_a_velocity_command_that_comes_too_late_is_pointed_out(mirror, replay):
    def late(time):
        return message("geometry_msgs/TwistStamped", header(time - 0.7), twist([1, 0, 0]))

    report = replay(mirror("cmd_vel"), bag({"/cmd_vel": late}))
    assert (report["actions"].any(), "0.7 s old" in report["notes"][0]) == (False, True)


def test_an_age_counts_from_the_stamp_unless_that_is_of_another_clock(mirror, replay):
    policy = mirror("joint_pos")
    late = replay(
        policy, bag({"/joint_states": lambda t: joint_state(t - 0.1, ["hip", "knee"], [t, 1])})
    )
    assert late["found"] == [("joint_pos", "stale")]
    other = replay(
        policy,
        bag(
            {"/joint_states": lambda t: joint_state(t - 500, ["hip", "knee"], [t, 1])}, name="other"
        ),
    )
    assert (other["found"], "another clock" in other["notes"][0]) == ([], True)


def test_a_velocity_command_that_goes_stale_is_zero_and_no_finding(mirror, replay):
    topics = {"/cmd_vel": lambda t: twist([1, 0, 0]) if t < 0.1 else None, "/joint_states": legs}
    report = replay(mirror("cmd_vel", "joint_pos"), bag(topics, np.arange(0, 1, 0.03)))
    assert report["actions"][:, 0].tolist() == [1] * 30 + [0] * 20
    assert {name.partition(".")[0] for name, _ in report["found"]} <= {"joint_pos"}


def test_a_silence_of_years_is_stale_and_takes_no_time(mirror, replay):
    report = replay(mirror("joint_pos"), bag({"/joint_states": legs}, [*TIMES, *TIMES + 1e8]))
    assert ("joint_pos", "stale") in report["found"]
    assert (report["rows"] < 200, report["actions"][-1, 1]) == (True, 2)


def vendors_state(_):
    motors = [message("acme/Motor", 10 + i, 20 + i) for i in range(4)]
    return message("acme/State", np.float32(wxyz(TURN)), np.float32([1, 2, 3]), motors, "walk")


@pytest.mark.parametrize("form", ["mcap", "sqlite3", "ros1"])
def test_a_topic_can_name_a_field_of_a_type_that_the_bag_defines(mirror, replay, form):
    policy = mirror("joint_pos", "joint_vel", "gravity", {"name": "spin", "size": 1})
    fields = {
        "joint_pos": "/state.motors[1:3].q",
        "joint_vel": "state.motors[3, 0].dq",
        "gravity": "/state.quaternion:wxyz",
        "spin": "/state.gyro[2]",
    }
    options = [word for pair in fields.items() for word in ("--topic", "=".join(pair))]
    actions = replay(policy, bag({"/state": vendors_state}, form=form), *options)["actions"]
    expected = [11, 12, 23, 20, *TURN.inv().apply([0, 0, -1]), 3]
    np.testing.assert_allclose(actions[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("term", "choice", "cause"),
    [
        ("gyro", None, "could come from '/front', '/rear'. Choose with --topic gyro=TOPIC"),
        ("linvel", None, "has no Odometry for 'linvel'"),
        ("wind", None, "'wind' has no kind"),
        ("joint_pos", None, "has no joint 'knee'. Its other joints are 'shin'"),
        ("joint_pos", "joint_pos=/state.motors.q", "has 4 numbers, where 2 are needed"),
        ("joint_pos", "joint_pos=/state.motors[3:5].q", "beyond the array's 4 elements"),
        ("joint_pos", "joint_pos=/state.motors[:2]", "no number. Name one of 'q', 'dq'"),
        ("joint_vel", "joint_vel=/commands", "has an empty field for 'hip', 'knee'"),
        ("gravity", "gravity=/state.quaternion", "Add :wxyz or :xyzw"),
        ("gyro", "gyro=/state.gyros", "no field 'gyros', only 'quaternion', 'gyro'"),
        ("gyro", "gyro=/state.mode", "it is text"),
        ("gyro", "gyro=/state.__class__", "is not TERM=TOPIC"),
        ("gyro", "gyro=/frnt", "Did you mean '/front'?"),
        ("gyro", "giro=/front", "Did you mean 'gyro'?"),
        ("cmd_vel", "cmd_vel=/state.quaternion", "has 4 numbers, where 3 are needed"),
    ],
)
def test_what_cannot_be_bound_is_refused_by_its_cause(mirror, refusal, term, choice, cause):
    topics = {"/front": imu, "/rear": imu, "/state": vendors_state}
    topics["/joint_states"] = lambda t: joint_state(t, ["hip", "shin"], [1, 2], [3, 4])
    topics["/commands"] = lambda t: joint_state(t, ["hip", "knee"], [1, 2])
    assert cause in refusal(mirror(term), bag(topics), *["--topic", choice] * bool(choice))


def test_a_policy_needs_a_period_and_the_options_need_a_bag(mirror, refusal):
    assert "has no period" in refusal(mirror("gyro", period=None), bag({"/imu": imu}))
    Path("log.csv").write_text("1,2,3\n")
    assert "are for bags" in refusal(mirror("gyro"), "log.csv", "--topic", "gyro=/imu")


def test_a_split_bag_is_read_in_the_order_of_its_numbers(mirror, replay, refusal):
    policy, whole = mirror("joint_pos"), bag({"/joint_states": legs})
    Path("split").mkdir()
    for number, times in enumerate(np.array_split(TIMES, 11)):
        bag({"/joint_states": legs}, times, f"split/run_{number}", "bare")
    expected = replay(policy, whole / "metadata.yaml")["actions"]
    np.testing.assert_array_equal(replay(policy, "split")["actions"], expected)
    bag({"/joint_states": legs}, TIMES, "split/other", "bare")
    assert "holds several bags" in refusal(policy, "split")


def test_an_sqlite_bag_without_definitions_has_the_standard_types(mirror, replay, refusal):
    folder = bag(
        {"/imu": lambda t: imu(t, gyro=[1, 2, 3]), "/state": vendors_state}, form="sqlite3"
    )
    with closing(sqlite3.connect(next(folder.glob("*.db3")))) as database:
        database.execute("DROP TABLE message_definitions")
    assert replay(policy := mirror("gyro"), folder)["actions"][0].tolist() == [1, 2, 3]
    assert "lacks the definition of acme" in refusal(policy, folder, "--topic", "gyro=/state.gyro")


def written(schema, encoding, data):
    with open("own.mcap", "wb") as file:
        writer = Writer(file)
        writer.start()
        channel = writer.register_channel("/own", encoding, writer.register_schema(*schema))
        for time in TIMES:
            writer.add_message(channel, EPOCH + round(time * 1e9), data, 0)
        writer.finish()
    return "own.mcap", "--topic", "gyro=/own.rates"


def test_messages_may_be_json_defined_in_idl_or_padded(mirror, replay, refusal):
    policy, rates = mirror("gyro"), json.dumps({"rates": {"x": 1, "y": 2, "z": 3}}).encode()
    as_json = written(("State", "jsonschema", b"{}"), "json", rates)
    assert replay(policy, *as_json)["actions"][0].tolist() == [1, 2, 3]
    text = "=" * 80 + "\nIDL: a/msg/S\nmodule a { module msg { struct S { float rates[3]; }; }; };"
    data = b"\0\1\0\0" + np.float32([4, 5, 6]).tobytes()
    as_idl = written(("a/msg/S", "ros2idl", text.encode()), "cdr", data)
    assert replay(policy, *as_idl)["actions"][0].tolist() == [4, 5, 6]
    padded = written(("a/msg/S", "ros2msg", b"float32[3] rates"), "cdr", data + b"as rclpy")
    assert replay(policy, *padded)["actions"][0].tolist() == [4, 5, 6]
    assert "are in 'protobuf'" in refusal(
        policy, *written(("S", "protobuf", b""), "protobuf", b"x")
    )
    odd = "a/msg/S: print('run')\n#", "ros2msg", b"float32[3] rates"
    assert "is not the name of a message type" in refusal(policy, *written(odd, "cdr", data))


@pytest.mark.parametrize("form", ["bare zstd", "sqlite3", "ros1"])
def test_a_long_bag_takes_no_more_memory_than_a_short_one(mirror, command, form):
    policy, peaks, reading = mirror("gyro"), [], imu(None)
    for seconds in (1, 50, 150):
        path = bag({"/imu": lambda _: reading}, np.arange(0, seconds, 0.02), f"b{seconds}", form)
        tracemalloc.start()
        assert command("replay", policy, path)[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 200_000  # the bytes of the extra messages alone are 1.6 MB


@pytest.mark.parametrize("form", ["mcap", "sqlite3", "ros1 lz4"])
def test_a_damaged_bag_gives_a_report_or_a_message(mirror, command, form):
    policy, path, random = (
        mirror("joint_pos"),
        bag({"/j": legs}, form=form),
        np.random.default_rng(0),
    )
    file = next(path.glob("bag*")) if path.is_dir() else path
    whole = np.frombuffer(file.read_bytes(), np.uint8)
    for trial in range(40):
        damaged = whole[: random.integers(len(whole)) if trial % 4 == 0 else None].copy()
        damaged[random.choice(np.flatnonzero(damaged), 3)] = random.integers(256, size=3)
        file.write_bytes(damaged.tobytes())
        assert command("replay", policy, file)[0] in (0, 2)


def test_a_row_that_a_cut_runs_through_is_never_used(mirror, replay):
    policy, times = mirror("gyro"), np.arange(0, 2, 0.02)
    file = next(
        bag({"/imu": lambda t: imu(t, gyro=[1, 2, 3])}, times, form="sqlite3").glob("*.db3")
    )
    whole = file.read_bytes()
    for cut in range(100, 5000, 130):
        file.write_bytes(whole[:-cut])
        report = replay(policy, file, "--max-age", 9)
        assert ("bag", "left_out") in report["found"]
        assert (report["actions"] == [1, 2, 3]).all()
