"""ROS bags for tests, written by rosbags and by mcap."""

import numpy as np
from mcap.writer import CompressionType, Writer as McapWriter
from robots import Robot
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from td3_serve import Runner

# The bags' clock, in nanoseconds since 1970.
EPOCH = 1_700_000_000 * 10**9
VENDORS_TYPES = {
    "acme/msg/Motor": "float32 q\nfloat32 dq",
    "acme/msg/State": "float32[4] quaternion\nfloat32[3] gyro\nacme/Motor[] motors\nstring mode",
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}
STORE = get_typestore(Stores.ROS2_JAZZY)
ROS1_STORE = get_typestore(Stores.ROS1_NOETIC)
for store in (STORE, ROS1_STORE):
    for name, text in VENDORS_TYPES.items():
        store.register(get_types_from_msg(text, name))


def message(kind, *fields):
    return STORE.types[kind.replace("/", "/msg/")](*fields)


def header(seconds, frame=""):
    nanoseconds = EPOCH + round(seconds * 1e9) if seconds is not None else 0
    stamp = message("builtin_interfaces/Time", *divmod(nanoseconds, 10**9))
    return message("std_msgs/Header", stamp, frame)


def vector(values):
    return message("geometry_msgs/Vector3", *map(float, values))


def quaternion(w, x, y, z):
    return message("geometry_msgs/Quaternion", x, y, z, w)


def joint_state(time, names, position=(), velocity=(), effort=()):
    arrays = (np.array(each, float) for each in (position, velocity, effort))
    return message("sensor_msgs/JointState", header(time), list(names), *arrays)


def imu(time, orientation=(1, 0, 0, 0), gyro=(0, 0, 0), frame=""):
    none = np.zeros(9)
    parts = quaternion(*orientation), none, vector(gyro), none, vector([0, 0, 9.8]), none
    return message("sensor_msgs/Imu", header(time, frame), *parts)


def twist(linear=(0, 0, 0), angular=(0, 0, 0)):
    return message("geometry_msgs/Twist", vector(linear), vector(angular))


def odometry(time, linear, angular=(0, 0, 0), orientation=(1, 0, 0, 0)):
    point, none = message("geometry_msgs/Point", 0.0, 0.0, 0.0), np.zeros(36)
    pose = message("geometry_msgs/Pose", point, quaternion(*orientation))
    return message(
        "nav_msgs/Odometry",
        header(time),
        "base_link",
        message("geometry_msgs/PoseWithCovariance", pose, none),
        message("geometry_msgs/TwistWithCovariance", twist(linear, angular), none),
    )


def _serialized(events):
    """Each event has its seconds, its topic and its message."""
    for seconds, topic, each in events:
        kind = each.__msgtype__
        yield topic, kind, EPOCH + round(seconds * 1e9), bytes(STORE.serialize_cdr(each, kind))


def _write(writer, store, events, convert=lambda data, _: data):
    connections = {}
    with writer:
        for topic, kind, time, data in _serialized(events):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=store)
            writer.write(connections[topic], time, convert(data, kind))


def write_bag(path, events, form="mcap"):
    """`form` is a storage, and perhaps a compression. Gives the folder or the file."""
    storage, *options = form.split()
    if storage == "bare":
        return _bare_mcap(path.with_suffix(".mcap"), events, *options)
    if storage == "ros1":
        writer = rosbag1.Writer(path := path.with_suffix(".bag"))
        for name in options:
            writer.set_compression(writer.CompressionFormat[name.upper()])
        _write(writer, ROS1_STORE, events, STORE.cdr_to_ros1)
        return path
    plugin = rosbag2.StoragePlugin[storage.upper()]
    writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
    for mode in options:
        writer.set_compression(
            rosbag2.CompressionMode[mode.upper()], rosbag2.CompressionFormat.ZSTD
        )
    _write(writer, STORE, events)
    return path


def _bare_mcap(path, events, compression="none"):
    with path.open("wb") as file:
        options = {"use_chunking": False}
        if compression != "unchunked":
            options = {"compression": CompressionType[compression.upper()], "chunk_size": 1 << 16}
        writer, channels = McapWriter(file, **options), {}
        writer.start("")
        for topic, kind, time, data in _serialized(events):
            if topic not in channels:
                text = STORE.generate_msgdef(kind, ros_version=2)[0].encode()
                schema = writer.register_schema(kind, "ros2msg", text)
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            writer.add_message(channels[topic], time, data, time)
        writer.finish()
    return path


def walk(name, policy, seconds, command=(0.4, 0, 0.1)):
    """A controller that goes by the latest messages, with each topic at its own rate.

    Gives the events, with the joints in the reverse order, and the controller's observations.
    """
    contract, runner, events, rows = policy.contract, Runner(policy), [], []
    robot, joints, latest = Robot(name, contract), contract.action_names[::-1], {}
    terms = {kind: term for term, kind in contract.observation_kinds.items()}
    robot.command[:], robot.noise = command, 0.3
    for step in range(round(seconds / robot.timestep)):
        time, seen = step * robot.timestep, robot.observe()
        seen = {kind: seen[term] for kind, term in terms.items()}
        seen["gravity"] = -robot.data.xmat[robot.binding.base, 6:]  # the quaternion has no noise

        def is_due(period, step=step):
            return step % max(round(period / robot.timestep), 1) == 0

        def publish(topic, content, *kinds, time=time, seen=seen):
            events.append((time, topic, content))
            latest.update({terms[kind]: seen[kind].copy() for kind in kinds})

        if is_due(0.006):
            kinds = "joint_position", "joint_velocity"
            state = joint_state(time, joints, *(seen[kind][::-1] for kind in kinds))
            publish("/joint_states", state, *kinds)
        if is_due(0.004):
            reading = imu(time, robot.data.qpos[3:7].tolist(), seen["angular_velocity"])
            publish("/imu/data", reading, "gravity", "angular_velocity")
        if is_due(0.1):
            publish("/cmd_vel", twist([*command[:2], 0], [0, 0, command[2]]), "velocity_command")
        if is_due(contract.period):
            rows.append(np.concatenate([latest[term] for term in contract.observation_terms]))
            robot.motors.command(action := runner.step(rows[-1]), runner.extras)
            publish("/joint_commands", joint_state(time, joints, action[::-1]))
        robot.step()
    assert robot.tilt < 0.3
    return events, np.array(rows)
