"""`td3 convert`, read back by mcap's own decoder for ROS 2, which shares no code with rosbags."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from graphs import normal
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory

from td3_serve import Runner, read_recording


def recorded(policy, rows, **options):
    runner = Runner(policy, "hold", record_steps=len(rows), **options)
    for step, row in enumerate(rows):
        runner.step(row, age=0.001 * step)
    runner.dump("run.td3rec")
    return read_recording("run.td3rec")


def read(path):
    topics = defaultdict(list)
    with open(path, "rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        assert reader.get_header().profile == "ros2"
        for _, channel, record, message in reader.iter_decoded_messages():
            assert (
                record.log_time == message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
            )
            message.time = record.log_time
            topics[channel.topic].append(message)
    return topics


def column(messages, field):
    return [getattr(each, field) for each in messages]


def test_the_recorded_values_come_back_with_names_status_and_time(mirror, command):
    rows = normal(30, 7)
    rows[20:, 2] = np.nan
    order = ["gyro", "joint_pos.knee", "joint_pos.hip", "joint_vel"]
    recording = recorded(mirror("joint_pos", "joint_vel", "gyro"), rows, observation_names=order)
    assert command("convert", "run.td3rec", "-o", "run.mcap")[0] == 0
    topics, equal = read("run.mcap"), np.testing.assert_array_equal
    joints, status = topics["/joint_states"], topics["/status"]
    assert joints[0].name == ["knee", "hip"]
    equal(column(joints, "position"), rows[:, [3, 4]])
    equal(column(joints, "velocity"), rows[:, [6, 5]])
    equal(column(topics["/observation/gyro"], "position"), rows[:, :3])
    for field in ("action", "raw_action"):
        equal(column(topics[f"/{field}"], "position"), recording[field])
    for field in (
        "step",
        "age",
        "checksum",
        "fault",
        "latched",
        "evaluated",
        "element",
        "warnings",
    ):
        equal(column(status, field), recording[field])
    equal(column(joints, "time"), recording["time_ns"] + recording.header.epoch_ns)
    assert (status[-1].fault_name, status[-1].latched) == ("non_finite_observation", True)


def test_the_memory_and_unnamed_elements_come_back(memory_file, command):
    recording = recorded(memory_file, normal(10, 2))
    assert command("convert", "run.td3rec", "-o", "run.mcap")[0] == 0
    topics = read("run.mcap")
    for field in ("observation", "state"):
        np.testing.assert_array_equal(column(topics[f"/{field}"], "position"), recording[field])


def test_only_its_own_output_is_replaced(policy_file, command):
    recorded(policy_file, normal(5, 3))
    Path("robot.mcap").write_bytes(b"\x89MCAP0\r\n of a robot")
    assert "would overwrite" in command("convert", "run.td3rec", "-o", "robot.mcap")[2]
    assert [command("convert", "run.td3rec", "-o", "run.mcap")[0] for _ in range(2)] == [0, 0]
    assert "must end in .mcap" in command("convert", "run.td3rec", "-o", "run.csv")[2]
    assert "no recording" in command("convert", policy_file, "-o", "other.mcap")[2]
