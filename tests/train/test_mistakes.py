"""What a new user gets wrong on the way from an env file to a policy."""

import json

import numpy as np
import pytest
from agents import SMALL, box, small_agent
from gymnasium.spaces import Box, Dict, Tuple

from td3_serve import Policy, Runner, UsageError
from td3_train import TrainingError, export, train
from td3_train._agent.agent import state_of
from td3_train._evaluate.command import evaluate_and_report as evaluate

DRONE = """
import gymnasium, numpy as np
class Drone(gymnasium.Env):
    observation_space, observation_names = gymnasium.spaces.Box(-9, 9, (2,)), ["a", "b"]
    action_space = gymnasium.spaces.Box(2, 20)
    def __init__(self, pay=1, model=None, dt=0.05, values=5):
        self.pay, self.dt, self.values = pay * (3 if model else 1), dt, values
    def reset(self, **_): return np.zeros(2, "f"), {}
    def step(self, action): return (np.zeros(2, "f"), self.pay, True, False, {})[:self.values]
"""
# As written, and not as gymnasium sorts it.
TERMS = Dict({"vel": Box(-1, 1, (2,)), "battery": Box(0, 1, (1,))})


@pytest.fixture
def drone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "drone.py").write_text(DRONE)
    return lambda **more: train("drone.py:Drone", out="run", **SMALL | {"steps": 60} | more)


def test_names_that_begin_with_their_term_go_to_it(tmp_path):
    agent = small_agent(TERMS, observation_names=["vel.x", "vel.z", "battery"])
    runner = Runner(export(agent, tmp_path / "p.onnx"))
    assert runner.observation_names == ["battery", "vel.x", "vel.z"]
    expected = agent.act({"vel": [0.1, -0.9], "battery": [0.7]}, explore=False)
    given = {"vel.x": 0.1, "vel.z": -0.9, "battery": 0.7}
    np.testing.assert_allclose(runner.step(given), expected, atol=1e-6)


def test_other_names_are_not_taken_in_silence():
    for names in (["vx", "vz", "battery"], ["vel.x", "vel.y", "vel.z"]):
        with pytest.raises(UsageError, match=r"\{'battery': 1, 'vel': 2\}, in that order"):
            small_agent(TERMS, observation_names=names)
    with pytest.warns(UserWarning, match="'vx is in battery'"):
        small_agent(TERMS, observation_names=["vx", "vz", "charge"])
    with pytest.warns(UserWarning, match="'vx is in 0.battery'"):
        small_agent(Tuple([TERMS]), observation_names=["vx", "vz", "charge"])
    agent = small_agent(TERMS, observation_names=["vel.1", "vel.0", "battery"])
    assert state_of(agent).interface.observations.names == ("battery", "vel.0", "vel.1")


def test_another_period_is_pointed_out(drone):
    run = drone(safe_action=9)
    for source in (run.path, export(run, "p.onnx")):
        with pytest.warns(UserWarning, match=r"period is 0\.05 s, but the env's 0\.01 s"):
            evaluate(source, env="drone.py:Drone", env_kwargs={"dt": 0.01})


def test_a_policy_that_contradicts_the_env_is_pointed_out(drone, tmp_path):
    run = drone(observation_names=["b", "a"], safe_action=9)
    for source in (run.path, export(run, "p.onnx")):
        with pytest.warns(UserWarning, match="observations in another order, 'a', 'b'"):
            evaluate(source, env="drone.py:Drone")
    (tmp_path / "weak.py").write_text(DRONE.replace("2, 20", "2, 10"))
    with pytest.warns(UserWarning, match="another order"), pytest.warns(UserWarning, match="wider"):
        evaluate(tmp_path / "p.onnx", env="weak.py:Drone")


def test_a_runs_config_describes_its_best_checkpoint_too(drone, tmp_path):
    with pytest.warns(UserWarning, match="safe action is the nearest bound"):
        before = Policy(export(drone(), "before.onnx"))
    drone(resume=True, action_names=["thrust"], period=0.1)
    with pytest.raises(UsageError, match="period has replaced"):
        drone(resume=True, period=None)
    config = tmp_path / "run/config.toml"
    config.write_text(f"safe_action = 9.8\n{config.read_text()}")
    after = Policy(export("run", "after.onnx", checkpoint="best"))
    assert (before.contract.safe_action, after.contract.safe_action) == (2, np.float32(9.8))
    assert (after.contract.action_names, after.contract.period) == (["thrust"], 0.1)
    assert after([[0.5, 1]]) == before([[0.5, 1]])


def test_a_safe_action_must_fit():
    with pytest.raises(UsageError, match="action 1 the value 0, which is not within"):
        small_agent(action_space=box([-1, 2], [1, 20]), safe_action=0)
    with pytest.raises(UsageError, match="2 numbers for 1 actions"):
        small_agent(safe_action=[0, 0])


def test_an_env_that_fails_at_once_can_be_mended_and_tried_again(drone, tmp_path):
    with pytest.raises(TrainingError, match=r"returned 4 values.*terminated, truncated"):
        drone(env_kwargs={"values": 4}, safe_action=9)
    with pytest.warns(UserWarning, match="untrained"):
        export("run", "p.onnx", checkpoint="latest")
    assert drone().agent.steps == 60
    assert len(json.loads((tmp_path / "run/versions.json").read_text())) == 1
    with pytest.raises(UsageError, match="already holds a run"):
        drone()


@pytest.mark.parametrize("kept", [{"eval_every": 10}, {"log_every": 10}, None])
def test_a_run_that_died_before_its_first_checkpoint_keeps_what_it_has(drone, tmp_path, kept):
    def die(progress):
        if progress.step == 15:
            raise KeyError

    with pytest.raises(KeyError):
        drone(callback=die, **kept or {})
    if kept is None:
        with (tmp_path / "run/config.toml").open("a") as config:
            config.write("# my notes")
    with pytest.raises(UsageError, match="already holds a run"):
        drone()


def test_a_function_named_like_a_module_gets_a_hint(drone):
    with pytest.raises(UsageError, match=r"Did you mean 'drone\.py:Drone'"):
        train("drone:Drone", out="run")
