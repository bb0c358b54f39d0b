"""A Dict or Tuple of Boxes trains, and each value lands on the element that it was meant for."""

from contextlib import closing

import gymnasium
import numpy as np
import plant_envs
import pytest
import torch
from agents import SMALL, stored
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple, flatten
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from plant_envs import Arm

from td3_serve import Policy
from td3_train import Agent, evaluate, export

NAMES = ["arm.move.0", "arm.move.1", "arm.turn.0", "arm.turn.1", "gripper", "wheels.0", "wheels.1"]
KINDS = ["delta"] * 4 + ["gripper"] + ["joint_velocity"] * 2
SEEN, ONE, TWO = Box(-1, 1, (2,)), Box(-1, 1, (1,)), Box(-1, 1, (2,))


def contract_of(source, tmp_path):
    return Policy(export(source, tmp_path / "p.onnx")).contract


def test_a_nested_dict_is_learnt_and_exported_under_its_names(short_run, tmp_path):
    run = short_run(Arm, steps=500, warmup_steps=100, gamma=0, actor_lr=3e-3, critic_lr=1e-2)
    policy = Policy(export(run, tmp_path / "p.onnx"))
    contract, action = policy.contract, dict(zip(NAMES, policy([[0, 0]])[0], strict=True))
    assert (contract.action_names, contract.action_kinds) == (NAMES, KINDS)
    assert contract.action_high == pytest.approx([0.1, 0.1, 0.5, 0.5, 1, 3, 4])
    assert min(action["gripper"], 10 * action["arm.move.1"], -action["wheels.0"] / 3) > 0.7
    assert evaluate(policy, Arm).returns == pytest.approx(evaluate(run, Arm).returns, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        Arm,
        lambda: SyncVectorEnv([Arm] * 2, autoreset_mode="SameStep"),
        lambda: AsyncVectorEnv([Arm] * 2, shared_memory=False),
    ],
)
def test_each_form_of_env_gets_its_terms_and_resumes(short_run, make, tmp_path):
    with closing(make()) as env:
        short_run(env)
        run = short_run(env, resume=True, steps=90)
    unit, rewards = map(np.array, stored(run.agent, "action", "return"))
    assert rewards.ravel() == pytest.approx(
        (unit[:, 4] + 1) / 2 + unit[:, 1] - unit[:, 2] / 2 - unit[:, 5], abs=1e-5
    )
    assert contract_of(run, tmp_path).action_kinds == KINDS


def test_the_command_takes_settings_by_term(command, tmp_path):
    settings = [
        "action_kinds.wheels.1=joint_torque",
        "safe_action.gripper=0.5",
        "action_high.wheels=2",
    ]
    settings += ["action_names.arm.move=x,y", "actor_hidden=8", "critic_hidden=8", "batch_size=8"]
    options = [part for each in settings for part in ("--set", each)]
    env = f"{plant_envs.__file__}:arm"
    assert command("train", env, "--steps", 30, "--out", "run", *options)[0] == 0
    for steps, setting in ((35, "safe_action.gripper=0.25"), (40, "safe_action.wheels.0=1")):
        assert (
            command("train", "--resume", "--steps", steps, "--out", "run", "--set", setting)[0] == 0
        )
    contract = contract_of(tmp_path / "run", tmp_path)
    assert contract.action_names == ["arm.move.x", "arm.move.y", *NAMES[2:]]
    assert contract.action_kinds == [*KINDS[:-1], "joint_torque"]
    assert contract.safe_action.tolist() == [0, 0, 0, 0, 0.25, 1, 0]
    assert contract.action_high[-3:].tolist() == [1, 2, 2]


def test_an_agent_gives_and_takes_elements_of_the_space(tmp_path):
    space, obs = Arm().action_space, np.float32([0.5, -0.5])
    agent = Agent(SEEN, space, **SMALL | {"warmup_steps": 0})
    action = agent.act(obs, explore=False)
    assert action in space
    assert flatten(space, action) == pytest.approx(
        Policy(export(agent, tmp_path / "p.onnx"))([obs])[0], abs=1e-6
    )
    agent.observe(obs, dict(reversed(action.items())), 1, obs, False, False)
    agent.observe(obs, flatten(space, action), 1, obs, False, False)
    rows = torch.tensor(np.array([obs] * 3))
    batch = agent.act(rows, explore=False)
    assert (batch["arm"]["turn"].shape, batch["wheels"][1].dtype) == ((3, 1, 2), torch.float64)
    agent.observe(rows, batch, np.ones(3), rows, np.zeros(3), np.zeros(3))
    (units,) = stored(agent, "action")
    assert (len(units), np.ptp(units, axis=0).max()) == (5, pytest.approx(0, abs=1e-6))
    with pytest.raises(ValueError, match=r"the action has the terms 'gripper' instead of"):
        agent.observe(obs, {"gripper": [0]}, 1, obs, False, False)
    agent.save(tmp_path / "a.safetensors")
    assert Agent.load(tmp_path / "a.safetensors").act(obs) in space


@pytest.mark.parametrize(
    "columns",
    [
        lambda a: {"action.hand": a[:, 2], "action/arm": a[:, :2]},
        lambda a: {"actions": {"hand": a[:, 2:], "arm": a[:, :2]}},
        lambda a: {"action": a},
    ],
)
def test_logged_actions_may_come_by_term(columns):
    agent = Agent(SEEN, Dict({"hand": ONE, "arm": TWO}), **SMALL)
    actions, obs = np.random.default_rng(0).uniform(-1, 1, (9, 3)), np.zeros((9, 2))
    log = {"obs": obs, "next_obs": obs, "reward": obs[:, 0], "terminated": obs[:, 0]} | columns(
        actions
    )
    agent.add_data(log)
    assert stored(agent, "action")[0] == pytest.approx(actions, abs=1e-6)
    assert agent.update(log).critic >= 0


@pytest.mark.parametrize(
    ("parts", "settings"),
    [
        ({"hand": ONE, "arm": TWO}, {"action_kinds": ["gripper", "delta", "delta"]}),
        ({"valve": ONE, "heat": ONE}, {"safe_action": [1, 0]}),
        ({"valve": ONE, "heat": ONE}, {"action_low": [0, -1]}),
        ({"hand": ONE, "arm": TWO}, {"action_high": [0.5, 1, 1]}),
        ({"hand": ONE, "arm": TWO}, {"action_names": ["grip", "x", "y"]}),
    ],
)
def test_a_list_that_may_be_in_another_order_than_the_keys_is_refused(parts, settings):
    with pytest.raises(ValueError, match=r"gymnasium sorts a Dict's keys.*Give it by term"):
        Agent(SEEN, Dict(parts), **settings)


@pytest.mark.parametrize(
    ("space", "names", "kinds"),
    [
        (
            Dict({"hand": ONE, "arm": TWO}),
            ["hand", "arm.x", "arm.y"],
            ["delta", "delta", "gripper"],
        ),
        (Dict([("hand", ONE), ("arm", TWO)]), ["grip", "x", "y"], ["gripper", "delta", "unknown"]),
        (Tuple([TWO, ONE]), ["x", "y", "grip"], ["delta", "unknown", "gripper"]),
    ],
)
def test_a_list_that_can_mean_only_one_thing_is_taken(space, names, kinds, tmp_path):
    contract = contract_of(
        Agent(SEEN, space, action_names=names, action_kinds=kinds, **SMALL), tmp_path
    )
    assert contract.action_kinds == kinds
    assert contract.action_names == (["arm.x", "arm.y", "hand"] if "hand" in names else names)


def test_a_misspelt_term_is_named():
    with pytest.raises(ValueError, match=r"no term 'griper'\. Did you mean 'gripper'"):
        Agent(SEEN, Arm().action_space, action_kinds={"griper": "gripper"})


@pytest.mark.parametrize("other", [Discrete(3), MultiBinary(1), Box(0, 2, (1,), int)])
def test_a_box_beside_a_discrete_is_refused_with_a_recipe(other):
    with pytest.raises(ValueError, match=r"the action 'gear' is .* round it in an ActionWrapper"):
        Agent(SEEN, Dict({"gas": ONE, "gear": other}))


def test_the_recipe_for_a_discrete_action_works(short_run):
    gears = []

    class Car(Arm):
        action_kinds = None

        def __init__(self):
            self.observation_space, self.action_space = SEEN, Dict(gas=ONE, gear=Discrete(3))

        def step(self, action):
            assert action in self.action_space
            gears.append(action["gear"])
            return np.zeros(2, "f"), 0.0, True, False, {}

    def rounded(action):
        return action | {"gear": int(np.clip(np.rint(action["gear"][0]), 0, 2))}

    env = gymnasium.wrappers.TransformAction(
        Car(), rounded, Dict(gas=ONE, gear=Box(-0.5, 2.5, (1,)))
    )
    with pytest.warns(UserWarning, match="the robot's code must do the same"):
        short_run(env)
    assert set(gears) == {0, 1, 2}
