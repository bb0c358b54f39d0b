"""The other end of `td3 ros`: robot.py SCENE POLICY ARGUMENT... writes what it saw to seen.json.

It runs where rclpy is, in namespaces of its own that have only a loopback interface. With discovery
off, only nodes of one process meet, so the command runs in this one. The clock is the simulator's,
and waits for each command, so that a busy machine changes no result.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Quaternion, Twist, TwistStamped, Vector3
from nav_msgs.msg import Odometry
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from robots import Robot
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, JointState
from std_msgs.msg import Float64MultiArray
from std_srvs.srv import SetBool, Trigger

from td3_serve import Policy
from td3_serve._cli.main import main

TD3 = [sys.executable, "-c", "from td3_serve._cli.main import main; main()", "ros"]
PATIENCE, START = 60, 100


def fence_in():
    """Brings up loopback, without multicast, and hides the machine's shared memory."""
    assert os.getpid() == 1, "it needs namespaces of its own"
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)


def vector(values):
    return Vector3(**dict(zip("xyz", map(float, values), strict=True)))


class Peer:
    """A simulated robot with best-effort sensors, whose joints are named as in its model."""

    def __init__(self, name, policy):
        self.policy, self.contract = policy, Policy(policy).contract
        self.robot, self.executor = Robot(name, self.contract), SingleThreadedExecutor()
        self.node = rclpy.create_node("robot", use_global_arguments=False)
        self.executor.add_node(self.node)
        self.joints = [self.robot.model.joint(d.joint).name for d in self.robot.binding.drives]
        self.commands, self.stiffness, self.statuses, self.publishers = [], [], [], {}
        self.ticks, self.silent, self.command = 0, set(), None
        self.listen(Float64MultiArray, "/td3/stiffness", lambda m: self.stiffness.append(m.data[0]))
        self.listen(DiagnosticArray, "/diagnostics", lambda m: self.statuses.append(m.status[0]))

    def listen(self, kind, topic, callback):
        self.node.create_subscription(kind, topic, callback, 100)

    @property
    def now(self):
        return START + self.ticks * self.contract.period

    def publish(self, topic, message):
        if topic not in self.publishers:
            qos = 10 if topic == "/clock" else qos_profile_sensor_data
            self.publishers[topic] = self.node.create_publisher(type(message), topic, qos)
        if hasattr(message, "header"):
            message.header.stamp = Time(seconds=self.now).to_msg()
        if topic not in self.silent:
            self.publishers[topic].publish(message)

    def wait_for(self, condition, meanwhile=lambda: None, patience=PATIENCE):
        end = time.monotonic() + patience
        while not condition():
            assert time.monotonic() < end, [each.message for each in self.statuses[-1:]]
            meanwhile()
            self.executor.spin_once(0.02)

    def sense(self):
        kinds = self.contract.observation_kinds
        seen = {kinds[term]: values.tolist() for term, values in self.robot.observe().items()}
        position, velocity = (seen[kind][::-1] for kind in ("joint_position", "joint_velocity"))
        state = JointState(name=self.joints[::-1], position=position, velocity=velocity)
        self.publish("/joint_states", state)
        turn = Quaternion(**dict(zip("wxyz", self.robot.data.qpos[3:7].tolist(), strict=True)))
        gyro = vector(seen["angular_velocity"])
        self.publish("/base/imu", Imu(orientation=turn, angular_velocity=gyro))
        odometry = Odometry()
        odometry.twist.twist.linear = vector(seen.get("linear_velocity", [0, 0, 0]))
        self.publish("/odom", odometry)
        if self.command:
            self.publish("/cmd_vel", self.command)
        time.sleep(0.002)  # so that they arrive before the clock
        self.publish("/clock", Clock(clock=Time(seconds=self.now + 1e-6).to_msg()))

    def call(self, service, data=None):
        kind = Trigger if data is None else SetBool
        client = self.node.create_client(kind, f"/td3/{service}")
        self.wait_for(client.service_is_ready)
        future = client.call_async(kind.Request() if data is None else kind.Request(data=data))
        self.wait_for(future.done)
        return future.result().success, future.result().message

    def enable(self):
        self.wait_for(lambda: self.call("enable", True)[0], self.sense)

    def action(self, message):
        if isinstance(message, Float64MultiArray):
            return list(message.data)[::-1]
        return [message.position[message.name.index(joint)] for joint in self.joints]

    def run(self, seconds):
        """Gives the actions."""
        actions = []
        for _ in range(round(seconds / self.contract.period)):
            self.ticks, count = self.ticks + 1, len(self.commands)
            self.wait_for(lambda count=count: len(self.commands) > count, self.sense_once())
            actions.append(self.action(self.commands[-1]))
            self.robot.motors.command(np.float32(actions[-1]), self.contract.extras)
            for _ in range(self.robot.substeps):
                self.robot.step()
        return actions

    def sense_once(self):
        """And again if a best-effort message may have been lost."""
        last = [0.0]

        def sense():
            if time.monotonic() - last[0] > 0.2:
                self.sense()
                last[0] = time.monotonic()

        return sense

    def idle(self, periods):
        """Lets the clock go on without physics. Gives the commands that came."""
        count = len(self.commands)
        for _ in range(periods):
            self.ticks += 1
            self.sense()
            end = time.monotonic() + 0.02
            self.wait_for(lambda end=end: time.monotonic() > end)
        return self.commands[count:]

    def status(self, state):
        self.wait_for(lambda: self.statuses and self.statuses[-1].message.startswith(state))
        last = self.statuses[-1]
        return {"level": last.level[0], "text": last.message} | {
            e.key: e.value for e in last.values
        }


def beside_td3(name, policy, kind, parameters, scene):
    """Runs the command in this thread, which gets the signals, and the scene in another."""
    is_over = threading.Event()

    def play():
        try:
            while not rclpy.ok():
                time.sleep(0.01)
            peer = Peer(name, policy)
            peer.listen(kind, "/joint_commands", peer.commands.append)
            peer.wait_for(lambda: peer.node.count_publishers("/joint_commands"))
            return scene(peer, is_over)
        finally:
            is_over.is_set() or os.kill(os.getpid(), signal.SIGTERM)

    def shut_down_after_the_scene(shut_down=rclpy.try_shutdown):
        is_over.set()
        played.exception()
        shut_down()

    arguments = [word for each in ("use_sim_time:=true", *parameters) for word in ("-p", each)]
    sys.argv = ["td3", "ros", policy, "--ros-args", "-r", "imu:=/base/imu", *arguments]
    played = ThreadPoolExecutor().submit(play)
    with mock.patch.object(rclpy, "try_shutdown", shut_down_after_the_scene):
        try:
            main()
        except SystemExit as end:
            return played.result() | {"status": end.code}


def walk(peer, _):
    seen = {}
    seen["without sensors"] = peer.call("enable", True)
    peer.command = Twist(linear=vector([0.6, 0, 0]))
    peer.wait_for(lambda: peer.node.count_subscribers("/cmd_vel"), peer.sense)
    peer.idle(10)
    for cause, place, wrong in (("upside down", slice(3, 7), [0, 1, 0, 0]), ("a turn off", 8, 9)):
        right, peer.robot.data.qpos[place] = peer.robot.data.qpos[place].copy(), wrong
        peer.idle(5)
        seen[cause] = peer.call("enable", True)
        peer.robot.data.qpos[place] = right
    second = peer.node.create_publisher(JointState, "/joint_states", 1)
    peer.idle(5)
    seen["two publishers"] = peer.call("enable", True)
    peer.node.destroy_publisher(second)
    seen["commands while disabled"] = len(peer.commands)
    peer.enable()
    peer.run(10)
    seen["walk"] = {"x": peer.robot.position[0], "tilt": peer.robot.tilt} | peer.status("enabled")
    peer.command = None
    peer.run(2.5)
    seen["stand"] = {"speed": float(np.hypot(*peer.robot.velocity[:2]))} | peer.status("enabled")
    peer.silent.add("/base/imu")
    seen["actions after the IMU"] = peer.run(1)
    seen["latch"] = peer.status("latched")
    peer.silent.clear()
    seen["actions with the IMU back"] = peer.run(0.1)
    seen["enable while latched"] = peer.call("enable", True)
    return seen


def stops(peer, is_over):
    seen = {}
    peer.command = TwistStamped(twist=Twist(linear=vector([0.3, 0, 0])))
    peer.wait_for(lambda: peer.node.count_subscribers("/cmd_vel"), peer.sense)
    peer.enable()
    peer.run(2)
    seen["walk"] = {"x": peer.robot.position[0], "stiffness": peer.stiffness[-1]}
    peer.call("trip")
    peer.wait_for(lambda: peer.stiffness[-1] == 0)  # although the clock stands
    seen["trip"] = {"action": peer.run(0.6)[-1], "stiffness": peer.stiffness[-1]}
    peer.robot = Robot("gym", peer.contract)  # somebody has stood it up
    seen["reset"] = peer.call("reset")
    peer.wait_for(lambda: peer.statuses[-1].message.startswith("disabled"), lambda: peer.idle(1))
    seen["commands after reset"] = len(peer.idle(5)[1:])
    peer.enable()
    seen["before the signal"] = peer.run(0.3)[-1]
    os.kill(os.getpid(), signal.SIGTERM)
    peer.wait_for(is_over.is_set)
    peer.idle(10)
    seen["exit"] = {"action": peer.action(peer.commands[-1]), "stiffness": peer.stiffness[-1]}
    return seen


def refusals(policy, *cases):
    runs = (
        subprocess.run(
            [*TD3, policy, "--ros-args", *case.split()], capture_output=True, text=True, timeout=60
        )
        for case in cases
    )
    return [(each.returncode, each.stderr) for each in runs]


if __name__ == "__main__":
    fence_in()
    os.environ["ROS_LOG_DIR"] = str(Path.cwd())
    scene, policy, *rest = sys.argv[1:]
    if scene == "walk":
        seen = beside_td3("go1", policy, JointState, rest, walk)
    elif scene == "stops":
        seen = beside_td3("gym", policy, Float64MultiArray, rest, stops)
    else:
        seen = refusals(policy, *rest)
    Path("seen.json").write_text(json.dumps(seen))
