"""What an affine wrapper does is in the graph, and nothing else is taken for one."""

import json
from contextlib import closing

import gymnasium
import numpy as np
import onnxruntime
import pytest
from agents import stored
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from plant_envs import Tank

from td3_serve import Policy
from td3_train import Agent, evaluate, export

OPEN = Box(-np.inf, np.inf, (3,), float)
MEAN, SPREAD = np.array([330, 330, 1e5]), np.array([30, 30, 1e3])
CALLS = []


def rescaled(env=None):
    return wrappers.RescaleObservation(env or Tank(), np.float64(-1), np.float64(1))


def transformed(function, env=None, space=OPEN):
    return wrappers.TransformObservation(env or Tank(), function, space)


class Features(gymnasium.ObservationWrapper):
    """It mixes two elements, and has names of its own."""

    observation_names = ("error", "celsius", "bar")

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.zero = OPEN, 273.15

    def bar(self, pascal):
        return pascal / 1e5

    def observation(self, obs):
        return np.float32([(obs[1] - obs[0]) / 30, (obs[0] - self.zero) / 100, self.bar(obs[2])])


class Mixer(gymnasium.ActionWrapper):
    def __init__(self, env, size=2):
        super().__init__(env)
        self.action_space = Box(-1, 1, (size,))

    def action(self, action):
        return np.array([50 + 20 * action[0] + 30 * action[-1], action[0] / 2])


class Batched(gymnasium.vector.VectorObservationWrapper):
    def observations(self, rows):
        return (rows - MEAN) / SPREAD


def in_terms():
    space = Dict(tank=Box(280, 400, (2,), float), pressure=Box(9e4, 11e4, (1,), float))
    return transformed(lambda obs: {"tank": obs[:2], "pressure": obs[2:]}, space=space)


AFFINE = {
    "gymnasium's": rescaled,
    "float32": lambda: transformed(
        lambda obs: (obs.astype("f") - MEAN.astype("f")) / SPREAD.astype("f")
    ),
    "mixing": lambda: Features(Tank()),
    "stacked": lambda: transformed(lambda obs: 2 * obs[::-1], wrappers.TimeLimit(rescaled(), 10)),
    "through a dict": lambda: rescaled(wrappers.FlattenObservation(in_terms())),
    "actions": lambda: Mixer(rescaled()),
    "fewer actions": lambda: Mixer(rescaled(), 1),
    "over RescaleAction": lambda: wrappers.TransformAction(
        wrappers.RescaleAction(rescaled(), np.float32(0), np.float32(1)), lambda a: 1 - a, None
    ),
}


@pytest.mark.filterwarnings("error:wrappers may change", "ignore:zero is outside")
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("name", AFFINE)
def test_the_policy_gives_the_plant_what_the_wrapped_actor_gave_it(short_run, name, normalizes):
    make, env = AFFINE[name], AFFINE[name]()
    settings = {"normalize_observations": normalizes, "history": 1 + normalizes}
    run = short_run(make, eval_env=env, eval_episodes=1, **settings)
    file = export(run, run.path / "p.onnx")
    # Training's own last evaluation, which went through the wrappers.
    observations, actions = map(np.array, zip(*env.unwrapped.steps[-10:], strict=True))
    returns = evaluate(run, make, episodes=1).returns
    policy, agent = Policy(file), Agent.load(run.path, checkpoint="best")
    session, state = (
        onnxruntime.InferenceSession(file),
        np.zeros((1, policy.contract.state_size), "f"),
    )
    for obs, action in zip(observations, actions, strict=True):
        inputs = {"obs": np.float32([obs])} | ({"state_in": state} if state.size else {})
        given, *rest = session.run(None, inputs)
        state = rest[0] if rest else state
        assert given[0] == pytest.approx(action, rel=1e-5, abs=1e-4)
        assert agent.act(obs, explore=False) == pytest.approx(action, rel=1e-5, abs=1e-4)
    for each in (make, Tank):
        assert evaluate(policy, each, episodes=1).returns == pytest.approx(returns, rel=1e-5)
    contract = policy.contract
    assert contract.observation_names == ["temperature", "set_point", "pressure"]
    assert (contract.action_names, "wrappers" in contract.source) == (["heat", "valve"], False)
    assert (contract.observation_low > [280, 270, 98e3]).all()
    assert (contract.observation_high < [370, 390, 102e3]).all()
    assert contract.observation_space_high[2] == 11e4
    assert (contract.action_low[0], contract.action_high[0]) == (0, 100)


@pytest.mark.filterwarnings("error:wrappers may change")
@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([rescaled] * 2),
        lambda: AsyncVectorEnv([lambda: Mixer(rescaled())] * 2),
        lambda: wrappers.vector.RescaleObservation(SyncVectorEnv([Tank] * 2), -1.0, 1.0),
        lambda: Batched(SyncVectorEnv([lambda: Mixer(Tank())] * 3)),
    ],
)
def test_those_of_vector_envs_are_in_the_graph_too(short_run, make):
    with closing(make()) as env:
        run = short_run(env)
        policy = Policy(export(run, run.path / "p.onnx"))
        returns = evaluate(run, env, episodes=2).returns
        assert policy.contract.observation_space_low.tolist() == [280, 300, 9e4]
        assert evaluate(policy, env, episodes=2).returns == pytest.approx(returns, rel=1e-5)
    assert evaluate(policy, Tank, episodes=2).returns == pytest.approx(returns, rel=1e-5)


def test_logged_and_observed_steps_are_in_the_plants_units(short_run):
    agent = short_run(lambda: Mixer(rescaled())).agent
    obs, action = np.array([340, 360, 9e4]), np.array([90, 0.25])
    agent.add_data(
        {"obs": [obs], "next_obs": [obs], "action": [action], "reward": [0], "terminated": [1]}
    )
    agent.observe(obs, action, 0, obs, True, False)
    rows, actions = stored(agent, "obs", "action")
    assert np.hstack([rows, actions])[-2:] == pytest.approx(
        np.array([[0, 1, -1, 0.5, 1]] * 2), abs=1e-6
    )


def test_a_term_that_a_wrapper_leaves_out_is_not_asked_of_the_robot(short_run):
    class Terms(Tank):
        def __init__(self):
            super().__init__(names=None)
            self.observation_space = in_terms().observation_space

        def reset(self, **options):
            obs, info = super().reset(**options)
            return {"tank": obs[:2], "pressure": obs[2:]}, info

        def step(self, action):
            obs, *rest = super().step(action)
            return {"tank": obs[:2], "pressure": obs[2:]}, *rest

    def make():
        return rescaled(wrappers.FlattenObservation(wrappers.FilterObservation(Terms(), ["tank"])))

    run = short_run(make)
    policy = Policy(export(run, run.path / "p.onnx"))
    assert policy.contract.observation_names == ["tank.0", "tank.1"]
    assert evaluate(policy, make).returns == pytest.approx(evaluate(run, make).returns, rel=1e-5)


class Drifting(gymnasium.ObservationWrapper):
    calls = 0

    def observation(self, obs):
        self.calls += 1
        return obs + (self.calls > 100_000)


class Relative(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs - getattr(self.unwrapped, "age", 0)


class Biased(gymnasium.ObservationWrapper):
    bias = 0

    def reset(self, **options):
        self.bias += 1
        return super().reset(**options)

    def observation(self, obs):
        return obs + self.bias


def counted(obs):
    CALLS.append(obs)
    return obs


def filtered():
    last = np.zeros(3)

    def smooth(obs):
        last[:] = 0.5 * (last + obs)
        return last.copy()

    return transformed(smooth)


def sharing():
    env = Tank()
    env.goal = goal = np.zeros(3)
    return transformed(lambda obs: obs - goal, env)


def counting_far_from_zero():
    env = Tank()
    return transformed(lambda obs: (obs - MEAN) * [1, 1, 1e3], env)


OTHERS = {
    "a far clip": lambda: transformed(lambda obs: np.clip(obs, -1e9, 1e9)),
    "rounding": lambda: transformed(lambda obs: obs.round(2)),
    "a dead band": lambda: transformed(lambda obs: np.where(abs(obs) < 1e-3, 0, obs)),
    "a marker": lambda: transformed(lambda obs: np.where(obs == -999, 0, obs)),
    "NaN replaced": lambda: transformed(np.nan_to_num),
    "rare noise": lambda: transformed(lambda obs: obs * (np.random.random() > 1e-9)),
    "a counter": lambda: Drifting(Tank()),
    "a filter": filtered,
    "the env's state": lambda: Relative(Tank()),
    "the env's array": sharing,
    "its own reset": lambda: Biased(Tank()),
    "digits that float32 lacks": counting_far_from_zero,
    "a clipped action": lambda: wrappers.TransformAction(Tank(), lambda a: a.clip(-1, 99), None),
    "unlike members": lambda: SyncVectorEnv(
        [lambda k=k: transformed(lambda x: k * x) for k in (1, 2)]
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_wrapper_is_left_to_the_controller_and_named(short_run, name):
    with pytest.warns(UserWarning, match="the robot's code must do the same"):
        run = short_run(OTHERS[name](), steps=20, normalize_observations=True)
    source = Policy(export(run, run.path / "p.onnx", checkpoint="latest")).contract.source
    assert ("wrappers" in source, "wrappers_in_graph" in source) == (True, False)


@pytest.mark.filterwarnings("ignore:wrappers may change")
def test_probing_leaves_no_trace(short_run):
    CALLS.clear()
    env = Drifting(Tank())
    short_run(transformed(counted, env), steps=20, eval_episodes=0)
    assert len(CALLS) == env.calls == 22


def test_only_those_next_to_the_actor_are_in_the_graph(short_run):
    def make():
        return transformed(lambda obs: obs / 10, transformed(np.log))

    with pytest.warns(UserWarning, match="'TransformObservation'"):
        run = short_run(make)
    policy = Policy(export(run, run.path / "p.onnx"))
    assert json.loads(policy.contract.source["wrappers"]) == ["TransformObservation"]
    assert policy.contract.observation_high[2] == pytest.approx(np.log(1e5), abs=0.1)
    assert evaluate(policy, make).returns == pytest.approx(evaluate(run, make).returns, rel=1e-5)


def test_a_wrapper_whose_numbers_change_later_stops_the_run(short_run):
    env = Features(Tank())
    with pytest.raises(Exception, match="the numbers of the wrapper Features have changed"):
        short_run(env, callback=lambda _: setattr(env, "zero", 0))


def test_a_run_its_file_and_a_function_all_meet_the_plant_itself(short_run):
    def make():
        return Mixer(transformed(lambda obs: (obs - MEAN) / SPREAD))

    run = short_run(make)
    policy = Policy(export(run, run.path / "p.onnx"))
    with pytest.warns(UserWarning, match="the function acts beneath"):
        results = [
            evaluate(run, make, against=other) for other in (policy, lambda obs: policy([obs]))
        ]
    for result in results:
        assert result.against.returns == pytest.approx(result.returns, rel=1e-5)
    with pytest.warns(UserWarning, match="not affine, so it stays on"):
        disturbed = evaluate(run, lambda: transformed(lambda obs: obs.clip(0, 320)))
    assert disturbed.returns != pytest.approx(results[0].returns, rel=1e-5)
