"""A run goes on only in the env that it knows, and the best actor can be loaded."""

import numpy as np
import pytest
from agents import stored
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from plant_envs import Arm, Tank
from toy_envs import Clock

from td3_serve import Policy
from td3_train import Agent, evaluate, export

pytestmark = pytest.mark.filterwarnings("ignore:wrappers may change")
SWAPPED = ("set_point", "temperature", "pressure")


def having(env, **attributes):
    vars(env).update(attributes)
    return env


def scaled(factor):
    return wrappers.TransformObservation(Tank(), lambda obs: obs * factor, None)


def clipped():
    return wrappers.TransformObservation(Tank(), lambda obs: obs.clip(0, 2e5), None)


def renamed_arm():
    parts = dict(Arm().action_space.spaces)
    parts["hand"] = parts.pop("gripper")
    return having(Arm(), action_space=Dict(parts))


CHANGES = [
    (Tank, lambda: Tank(dt=0.1), r"period is 0.1 s, but the run's is 0.5 s \(--set period=0.1"),
    (Tank, lambda: Tank(names=SWAPPED), "'set_point' for 'temperature' at element 0"),
    (Tank, lambda: having(Tank(), action_names=("valve", "heat")), "action_names have 'valve'"),
    (Arm, lambda: having(Arm(), action_kinds="delta"), "'delta' for 'gripper' at element 4"),
    (Arm, renamed_arm, "the env's actions are .*'hand'"),
    (
        Tank,
        lambda: Tank(power=200),
        "action 'heat' goes from 0 to 200, but the run's from 0 to 100",
    ),
    (Tank, lambda: Tank(top=500), "observation 'temperature' goes from 280 to 500"),
    (lambda: scaled(0.01), lambda: scaled(0.02), "scale the observations otherwise"),
    (Tank, clipped, "wrappers are 'TransformObservation', but the run's are none"),
    (clipped, Tank, "wrappers are none"),
]


@pytest.mark.parametrize(("before", "after", "message"), CHANGES)
def test_a_resume_names_the_change_and_loses_nothing(short_run, before, after, message):
    folder = short_run(before, steps=20).path
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=f"the env has changed.*{message}.*undo the change"):
        short_run(after, resume=True, steps=30)
    assert files == {path: path.read_bytes() for path in files}
    assert short_run(before, resume=True, steps=30).agent.steps == 30


def test_settings_overrule_what_the_env_says(short_run):
    short_run(Tank, steps=20, observation_names=["a", "b", "c"], action_high=[50, 1])
    run = short_run(Tank(0.1, SWAPPED, power=200), resume=True, period=0.1)
    contract = Policy(export(run, run.path / "p.onnx")).contract
    assert (contract.period, contract.observation_names) == (0.1, ["a", "b", "c"])


def test_a_resume_points_out_what_the_env_has_begun_to_declare(short_run):
    short_run(Tank, steps=20)
    with pytest.warns(UserWarning, match="now declares 'action_kinds'"):
        short_run(having(Tank(), action_kinds="joint_torque"), resume=True, steps=30)


@pytest.mark.parametrize(
    ("own", "other", "message"), [*CHANGES[:4], CHANGES[7], (lambda: scaled(2), Tank, "scale")]
)
def test_an_eval_env_must_mean_the_same(short_run, own, other, message):
    with pytest.raises(ValueError, match=f"eval_env differs.*{message}"):
        short_run(own, eval_env=other)


@pytest.mark.parametrize("other", [lambda: Tank(top=500, power=200, names=None), clipped])
def test_an_eval_env_may_be_wider_or_have_other_wrappers(short_run, other):
    assert short_run(Tank, eval_env=other, steps=20).best_return < 0


def clocks(*lengths):
    return SyncVectorEnv([lambda n=n: Clock(n) for n in lengths], autoreset_mode="Disabled")


class Forgetful(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class Copying(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options={**(options or {})})


class Blanking(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        rows, info = self.env.reset(seed=seed, options=options)
        return rows * mask[:, None], info


class Travelling(Clock):
    """It starts anywhere, so a reset moves it far."""

    def __init__(self, length):
        super().__init__(length)
        self.observation_space = Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.start = np.float32(self.np_random.uniform(0, 1000))
        return obs[:1] + self.start, info

    def step(self, action):
        obs, *rest = super().step(action)
        return obs[:1] + self.start, *rest


def travellers():
    return SyncVectorEnv([lambda n=n: Travelling(n) for n in (3, 5, 7)], autoreset_mode="Disabled")


@pytest.mark.parametrize(
    "make", [lambda: Forgetful(clocks(3, 5)), lambda: Copying(Forgetful(travellers()))]
)
def test_a_vector_env_that_ignores_the_reset_mask_is_refused(short_run, make):
    with pytest.raises(Exception, match=r"ignores options\['reset_mask'\]"):
        short_run(make(), eval_episodes=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Copying(travellers()),
        lambda: Blanking(travellers()),
        lambda: Forgetful(clocks(4, 4)),
    ],
)
def test_one_that_loses_no_episode_by_its_resets_gives_right_rows(short_run, make):
    before, after = stored(short_run(make(), steps=120, eval_episodes=0).agent, "obs", "next_obs")
    assert np.subtract(after, before)[:, 0] == pytest.approx(1, abs=1e-3)


@pytest.fixture
def worse_at_the_end(short_run):
    """Its last updates came after its last evaluation."""
    short_run(Tank, history=2, normalize_observations=True)
    return short_run(Tank, resume=True, steps=120, eval_episodes=0)


def test_either_checkpoint_loads_and_acts_as_its_export(worse_at_the_end, tmp_path):
    folder, obs, actions = worse_at_the_end.path, np.float32([320, 340, 1e5]), []
    for name, agents in (
        ("best", [Agent.load(folder, checkpoint="best"), Agent.load(folder / "best.safetensors")]),
        ("latest", [Agent.load(folder), Agent.load(folder, checkpoint="latest")]),
    ):
        policy = Policy(export(folder, tmp_path / "p.onnx", checkpoint=name))
        actions.append(policy([obs], np.zeros((1, policy.contract.state_size)))[0][0])
        for agent in agents:
            agent.act(obs + 9)
            agent.reset()
            assert agent.act(obs, explore=False) == pytest.approx(actions[-1], abs=1e-4)
    assert actions[0] != pytest.approx(actions[1], abs=1e-2)


def test_the_best_agent_is_the_runs_export_and_refuses_to_learn(worse_at_the_end, tmp_path):
    folder, obs = worse_at_the_end.path, np.zeros(3)
    with (folder / "config.toml").open("r+") as config:
        text = config.read()
        config.seek(0)
        config.write(f"safe_action = [5, 0]\n{text}")
    agent = Agent.load(folder, checkpoint="best")
    files = [export(source, tmp_path / f"{i}.onnx") for i, source in enumerate((agent, folder))]
    assert (files[0].read_bytes() == files[1].read_bytes(), agent.steps) == (True, 60)
    assert evaluate(agent, Tank).returns == evaluate(folder, Tank).returns
    for call in (
        agent.update,
        agent.snapshot_critics,
        lambda: agent.observe(obs, [0, 0], 0, obs, False, False),
        lambda: agent.save(tmp_path / "a.safetensors"),
    ):
        with pytest.raises(Exception, match=r"only an actor.*load latest\.safetensors"):
            call()
    with pytest.raises(ValueError, match="'best' or 'latest', not 'last'"):
        Agent.load(folder, checkpoint="last")
