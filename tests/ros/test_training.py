"""Bags in `--data`."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from agents import SMALL, SMALL_FLAGS, stored
from bags import imu, joint_state, message, write_bag
from gymnasium.spaces import Box, Dict

from td3_serve import Policy
from td3_serve._shared.errors import UsageError
from td3_train import export, train

SETTINGS = SMALL | {"offline": True, "steps": 10, "eval_episodes": 0, "progress": False}


class Leg(gymnasium.Env):
    observation_space = Dict({"joint_pos": Box(-99, 99, (2,)), "gyro": Box(-99, 99, (3,))})
    observation_names = "joint_pos.hip", "joint_pos.knee", "gyro.x", "gyro.y", "gyro.z"
    action_space, action_names, dt = Box(-1, 1, (2,)), ("hip", "knee"), 0.02


def events(gyro_unit=1):
    """In period i the hip is at i. The IMU is silent in the periods from 20 to 25."""
    for step in range(200):
        time, period = step * 0.005, step // 4
        yield time, "/joint_states", joint_state(time, ["knee", "hip"], [-1, step / 4], [0, step])
        if not 80 < step < 104:
            turn = np.cos(time / 2), 0, 0, np.sin(time / 2)
            yield time, "/imu", imu(time, turn, [0, 0, gyro_unit])
        if step % 4 == 0:
            yield time, "/joint_commands", joint_state(time, ["knee", "hip"], [0.5, period / 100])


def reward(obs, action, next_obs):
    return next_obs["joint_pos"][0]


def test_a_bag_gives_the_periods_whose_readings_are_fresh(tmp_path):
    bag = write_bag(tmp_path / "bag", [e for e in events() if e[1] != "/imu" or e[0] != 0.4])
    agent = train(Leg, data=bag, reward=reward, out=tmp_path / "run", **SETTINGS).agent
    obs, actions, returns, next_obs, discounts = stored(agent)
    periods = [*range(22), *range(26, 49)]
    assert obs == [[0, 0, 1, i, -1] for i in periods]
    assert (returns, [row[3] for row in next_obs]) == ([i + 1 for i in periods],) * 2
    np.testing.assert_allclose(actions, [[i / 100, 0.5] for i in periods], atol=1e-6)
    assert 0 not in discounts


def test_without_an_env_the_policy_takes_the_commanded_joints_and_the_imu(command):
    write_bag(Path("bag"), events(), "sqlite3")
    Path("task.py").write_text("def reward(obs, action, next_obs): return obs['gyro'][2]")
    flags = ["--offline", "--data", "bag", "--reward", "task.py:reward", "--steps", 10]
    bounds = ["--set", "action_low=-1", "--set", "action_high=1", "--set", "eval_episodes=0"]
    status, _, said = command("train", *flags, *SMALL_FLAGS, *bounds, "--out", "run")
    assert status == 0, said
    contract = Policy(export("run", "policy.onnx")).contract
    assert (contract.action_names, contract.period, contract.is_legged) == (
        ["knee", "hip"],
        0.02,
        True,
    )
    assert "Replayed 50 rows" in command("replay", "policy.onnx", "bag")[1]


def test_commands_in_an_array_need_their_topic_and_a_gyro_in_degrees_is_refused(tmp_path):
    def as_array(sent):
        return message(
            "std_msgs/Float64MultiArray",
            message("std_msgs/MultiArrayLayout", [], 0),
            sent.position[::-1].copy(),
        )

    def start(name, events, env=Leg, **options):
        bag = write_bag(tmp_path / name, events)
        return train(env, data=bag, reward=reward, out=tmp_path / "run", **SETTINGS | options)

    arrays = [(t, topic, as_array(m) if "commands" in topic else m) for t, topic, m in events()]
    with pytest.raises(UsageError, match="--topic action=TOPIC"):
        start("unnamed", arrays)
    with pytest.raises(UsageError, match="degrees for radians"):
        start("degrees", events(57.3), None)
    agent = start("named", arrays, topics=["action=/joint_commands"]).agent
    np.testing.assert_allclose(stored(agent, "action")[0][3], [0.03, 0.5], atol=1e-6)
