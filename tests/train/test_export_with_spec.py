"""`td3 export --spec`, on an env that scales its terms and keeps a clock, as legged_gym's do."""

import copy
import re

import gymnasium
import numpy as np
import onnxruntime
import pytest
import tomli_w
from agents import SMALL
from gymnasium.spaces import Box, Dict
from programs import TD3, output_of
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from td3_serve import Policy, Runner
from td3_serve._shared.errors import UsageError
from td3_train import Agent, evaluate, export, train
from td3_train._spec.kinematics import Series, checked_terms

HOME = np.array([0.3, -0.8])
SPEC = {
    "action": {
        "names": ["hip", "knee"],
        "scale": 0.25,
        "offset": HOME.tolist(),
        "extras": {"stiffness": 20, "damping": 0.5},
    },
    "observation": [
        {"name": "gyro", "size": 3, "scale": 0.25},
        {"name": "gravity", "size": 3},
        {"name": "command", "size": 3, "scale": [2, 2, 0.25]},
        {"name": "joint_pos", "names": "action", "offset": "action"},
        {"name": "joint_vel", "names": "action", "scale": 0.05},
        {"name": "last_action", "source": "previous_action"},
        {"name": "clock", "source": "gait_phase", "period": 0.7},
    ],
}


class Leg(gymnasium.Env):
    """Two joints that follow their targets, on a base that sways."""

    action_space, dt = Box(-1, 1, (2,)), 0.02

    def __init__(self, is_dict=False, draws_phase=False):
        self.is_dict, self.draws_phase = is_dict, draws_phase
        terms = self.reset(seed=0)[0]
        self.observation_space = (
            Dict({name: Box(-99, 99, each.shape) for name, each in terms.items()})
            if is_dict
            else Box(-99, 99, terms.shape)
        )

    def readings(self):
        gravity = self.turn.inv().apply([0, 0, -1])
        parts = self.gyro, gravity, self.command, self.positions, self.speeds
        return dict(
            zip(("gyro", "gravity", "command", "joint_pos", "joint_vel"), parts, strict=True)
        )

    def observe(self):
        terms, angle = self.readings(), 2 * np.pi * self.time / 0.7
        terms["gyro"], terms["joint_vel"] = 0.25 * self.gyro, 0.05 * self.speeds
        terms["command"], terms["joint_pos"] = self.command * [2, 2, 0.25], self.positions - HOME
        terms |= {"last_action": self.action, "clock": np.array([np.sin(angle), np.cos(angle)])}
        return terms if self.is_dict else np.concatenate(list(terms.values()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn, self.gyro = Rotation.identity(), np.zeros(3)
        self.positions, self.speeds, self.action = HOME, np.zeros(2), np.zeros(2)
        self.command, self.steps = self.np_random.uniform(-1, 1, 3), 0
        self.time = self.np_random.random() * self.draws_phase
        return self.observe(), {}

    def step(self, action):
        self.action, self.time, self.steps = action.astype(float), self.time + 0.02, self.steps + 1
        sway = self.np_random.normal(0, 20, 3)
        for _ in range(4):
            pull = 300 * (HOME + 0.25 * action - self.positions) - 15 * self.speeds
            self.speeds = self.speeds + 0.005 * pull
            self.positions = self.positions + 0.005 * self.speeds
            self.gyro = self.gyro + 0.005 * (sway - 5 * self.gyro - 20 * self.turn.as_rotvec())
            self.turn *= Rotation.from_rotvec(0.005 * self.gyro)
        return self.observe(), -abs(self.speeds[0] - self.command[0]), False, self.steps == 100, {}


def trained(folder, env, **settings):
    settings = SMALL | {"steps": 400, "warmup_steps": 350, "eval_episodes": 0} | settings
    return train(env, out=folder, progress=False, **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("leg"), Leg(), normalize_observations=True)


def expect_to_act_alike(file, agent, env):
    """In closed loop: the file on the raw readings, and the actor on the env's own observation."""
    runner, (obs, _) = Runner(file), env.reset(seed=5)
    agent.reset()
    for _ in range(100):
        action = agent.act(obs, explore=False)
        np.testing.assert_allclose(runner.step(env.readings()), HOME + 0.25 * action, atol=2e-5)
        obs = env.step(action)[0]


def test_the_file_takes_raw_readings_and_gives_joint_targets_with_gains(run, tmp_path):
    (tmp_path / "leg.toml").write_text(tomli_w.dumps(SPEC))
    output_of(TD3, "export", run.path, "-o", "leg.onnx", "--spec", "leg.toml", cwd=tmp_path)
    contract = Policy(file := tmp_path / "leg.onnx").contract
    assert contract.is_legged
    assert list(contract.observation_kinds.values()) == [
        *("angular_velocity", "gravity", "velocity_command", "joint_position", "joint_velocity")
    ]
    assert (contract.extras["stiffness"].tolist(), contract.period) == ([20, 20], 0.02)
    np.testing.assert_allclose(contract.safe_action, HOME)
    np.testing.assert_allclose(
        [contract.action_low, contract.action_high], [HOME - 0.25, HOME + 0.25], 1e-6
    )
    positions = contract.observation_terms["joint_pos"]
    seen = np.array([contract.observation_low, contract.observation_high])[:, positions]
    assert (seen[0] < HOME).all()
    assert (abs(seen - HOME) < 0.5).all()
    expect_to_act_alike(file, run.agent, Leg())

    row, memory = contract.check_observations[:1], np.zeros((1, contract.state_size), "f")
    theirs = onnxruntime.InferenceSession(file).run(["actions"], {"obs": row, "state_in": memory})
    np.testing.assert_allclose(theirs[0][0], Runner(file).step(row[0]), atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"history": 3, "previous_action": True}])
@pytest.mark.parametrize("is_dict", [False, True])
def test_an_env_declares_it_and_a_dicts_terms_go_by_name(tmp_path, is_dict, settings):
    (env := Leg(is_dict)).policy_spec = SPEC
    own = trained(tmp_path, env, **settings)
    expect_to_act_alike(export(own.path, tmp_path / "leg.onnx"), own.agent, env)


def test_the_caller_may_give_a_quaternion(run, tmp_path):
    spec, env = copy.deepcopy(SPEC), Leg()
    spec["observation"][1] = {"name": "gravity", "quaternion": "xyzw"}
    env.readings = lambda: Leg.readings(env) | {"gravity": env.turn.as_quat()}
    env.observe = lambda: Leg.observe(_WithGravity(env))
    expect_to_act_alike(export(run, tmp_path / "leg.onnx", spec=spec), run.agent, env)


class _WithGravity:
    def __init__(self, env):
        vars(self).update(vars(env), readings=lambda: Leg.readings(env))


def swapped(terms, one, other):
    terms[one], terms[other] = terms[other], terms[one]


MISTAKES = {
    "a gyro's scale": (lambda t: t[0].pop("scale"), r"'gravity' changed \S+ times as fast.*gyro"),
    "a gyro's sign": (lambda t: t[0].update(scale=[0.25, -0.25, 0.25]), r"-\S+ times.*'gyro\.1'"),
    "a speed's scale": (lambda t: t[4].update(scale=0.1), r"'joint_pos' changed .*joint_vel\.hip"),
    "gravity's scale": (lambda t: t[1].update(scale=9.81), "had a length of 0.102"),
    "swapped gyro and command": (lambda t: swapped(t, 0, 2), "'gravity' changed"),
    "swapped gyro and gravity": (lambda t: swapped(t, 0, 1), "had a length of"),
    "swapped positions and speeds": (lambda t: swapped(t, 3, 4), "'joint_pos' changed"),
    "swapped clock and action": (lambda t: swapped(t, 5, 6), "would not act as the actor did"),
    "a clock's period": (lambda t: t[6].update(period=0.71), "element 0 of 'clock' was"),
    "a clock's start": (lambda t: t[6].update(start=0.02), "on step 1 of an episode"),
    "the last action's scale": (lambda t: t[5].update(scale=0.25), "step 2 .* of 'last_action'"),
    "gravity's sign": (lambda t: t[1].update(scale=-1), "pointed up at the start"),
    "a reading's clip": (lambda t: t[3].update(clip=[-0.01, 0.01]), "of 'joint_pos' was"),
    "a missing term": (lambda t: t.pop(2), "add up to 14, but the network takes 17"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_spec_that_differs_from_the_env_is_refused(run, tmp_path, mistake):
    spec, (change, cause) = copy.deepcopy(SPEC), MISTAKES[mistake]
    change(spec["observation"])
    with pytest.raises(UsageError, match=cause):
        export(run, tmp_path / "leg.onnx", spec=spec)
    assert not list(tmp_path.iterdir())


def test_a_clock_may_start_anywhere_if_the_env_draws_its_phase(tmp_path):
    own, spec = trained(tmp_path, Leg(draws_phase=True)), copy.deepcopy(SPEC)
    expect_to_act_alike(export(own, tmp_path / "leg.onnx", spec=spec), own.agent, Leg())
    spec["observation"][6]["period"] = 0.6
    with pytest.raises(UsageError, match="of 'clock' was"):
        export(own, tmp_path / "leg.onnx", spec=spec)


def test_a_robot_may_start_on_its_back_or_be_allowed_less_than_it_was_trained_for(run, tmp_path):
    spec = copy.deepcopy(SPEC)
    spec["observation"][1] |= {"scale": -1, "max_tilt": 3.2}
    spec["observation"][2]["clip"] = [-0.1, 0.1]
    assert export(run, tmp_path / "leg.onnx", spec=spec).exists()


def test_positions_that_stand_still_beside_speeds_that_do_not_are_refused():
    series = {
        kind: Series(kind, [f"{kind}.0"], [values])
        for kind, values in [
            ("joint_position", np.ones((50, 1))),
            ("joint_velocity", np.random.default_rng(0).normal(size=(50, 1))),
        ]
    }
    with pytest.raises(UsageError, match="'joint_position' changed 0 times as fast"):
        checked_terms(series, 0.02)


@pytest.mark.parametrize("delay", [0, (0, 2)])
def test_raw_clip_is_checked_against_the_last_action(run, tmp_path, delay):
    spec = SPEC | {"action": SPEC["action"] | {"raw_clip": [-0.5, 0.5]}}
    with pytest.raises(UsageError, match="of 'last_action' was"):
        export(run, tmp_path / "leg.onnx", spec=spec)
    (env := Leg()).policy_spec = spec
    env.step = lambda action: Leg.step(env, action.clip(-0.5, 0.5))
    assert export(trained(tmp_path, env, action_delay=delay), tmp_path / "leg.onnx").exists()


def test_a_drawn_phase_is_seen_in_episodes_longer_than_all_the_steps_that_are_kept(tmp_path):
    env = gymnasium.wrappers.TimeLimit(leg := Leg(draws_phase=True), 1030)
    leg.step = lambda action: (*Leg.step(leg, action)[:3], False, {})
    own = trained(tmp_path, env, steps=1100, warmup_steps=1090)
    assert export(own, tmp_path / "leg.onnx", spec=SPEC).exists()


class TwoClocks(Leg):
    def __init__(self, period, is_apart):
        self.period, self.is_apart = period, is_apart
        super().__init__(draws_phase=True)

    def observe(self):
        if not self.steps:
            self.lead = self.np_random.random() if self.is_apart else 0.1
        angle = 2 * np.pi * (self.time + self.lead) / self.period
        return np.append(super().observe(), [np.sin(angle), np.cos(angle)])


@pytest.mark.parametrize(("period", "is_apart"), [(0.7, False), (0.35, False), (0.7, True)])
def test_clocks_that_are_drawn_together_keep_their_offset(tmp_path, period, is_apart):
    own = trained(tmp_path, TwoClocks(period, is_apart))
    other = {"name": "other", "source": "gait_phase", "period": period}
    spec = SPEC | {"observation": [*SPEC["observation"], other]}
    if not is_apart:
        with pytest.raises(UsageError, match=r"on step 1 .* of 'other' was"):
            export(own, tmp_path / "leg.onnx", spec=spec)
        other["start"] = 0.1
    assert export(own, tmp_path / "leg.onnx", spec=spec).exists()


def test_a_declared_file_that_is_missing_is_named(tmp_path):
    (env := Leg()).policy_spec = tmp_path / "leg.toml"
    with pytest.raises(UsageError, match=r"cannot read the env's policy_spec from .*leg\.toml"):
        trained(tmp_path / "run", env)


@pytest.mark.parametrize("order", ["oldest_first", "newest_first"])
def test_the_order_of_an_envs_own_history_is_checked(tmp_path, order):
    with pytest.warns(UserWarning, match="FrameStackObservation"):
        own = trained(tmp_path, env := gymnasium.wrappers.FrameStackObservation(Leg(), 3))
    spec = SPEC | {"history": {"length": 3, "layout": "by_frame", "order": order, "fill": "first"}}
    if order == "newest_first":
        with pytest.raises(UsageError, match="order of the terms and of the history"):
            export(own, tmp_path / "leg.onnx", spec=spec)
    else:
        env.readings = env.unwrapped.readings
        expect_to_act_alike(export(own, tmp_path / "leg.onnx", spec=spec), own.agent, env)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"period": 0.01}, "its period is 0.01 s, but the run's is 0.02 s"),
        ({"normalizer": {"formula": "none"}}, "leave out [normalizer]"),
        ({"action": {"names": ["hip"]}}, "1 names, but the env takes 2"),
        ({"actoin": {}}, "there is no key 'actoin'"),
    ],
)
def test_a_declared_spec_that_cannot_fit_stops_the_run_at_its_start(tmp_path, change, cause):
    (env := Leg()).policy_spec = SPEC | change
    with pytest.raises(UsageError, match=f"the env's policy_spec: .*{re.escape(cause)}"):
        trained(tmp_path, env)


def test_a_run_does_not_go_on_with_another_declared_spec(tmp_path):
    (env := Leg()).policy_spec = SPEC
    trained(tmp_path, env)
    env.policy_spec = SPEC | {"action": SPEC["action"] | {"scale": 0.5}}
    with pytest.raises(UsageError, match="its policy_spec is another"):
        trained(tmp_path, env, steps=500, resume=True)


def test_the_file_is_not_evaluated_in_an_env_that_has_other_units(run, tmp_path):
    file = export(run, tmp_path / "leg.onnx", spec={"action": SPEC["action"]})
    with pytest.raises(UsageError, match="Evaluate its run, or rehearse"):
        evaluate(file, Leg())


def test_without_a_recorded_episode_nothing_is_exported_unchecked(tmp_path):
    agent = Agent(Leg().observation_space, Leg.action_space, **SMALL, period=0.02)
    with pytest.raises(UsageError, match="no episode to check it against"):
        export(agent, tmp_path / "leg.onnx", spec=SPEC)


def test_a_safe_action_of_the_run_is_scaled_like_any_other(tmp_path):
    file = export(trained(tmp_path, Leg(), safe_action=[1, 0]), tmp_path / "leg.onnx", spec=SPEC)
    np.testing.assert_allclose(Policy(file).contract.safe_action, HOME + np.array([0.25, 0]))


@pytest.mark.parametrize(("stiffness", "damping"), [(5e3, 30), (4e4, 400), (2e4, 20), (1e6, 1e4)])
def test_the_true_speeds_of_a_quick_servo_are_confirmed_or_left_unjudged(stiffness, damping):
    step, state, states = expm(0.02 * np.array([[0, 1], [-stiffness, -damping]])), np.zeros(2), []
    for target in np.random.default_rng(0).uniform(-1, 1, (1000, 1)) * [1, 0]:
        states.append(state := target + step @ (state - target))
    series = {
        kind: Series(kind, [f"{kind}.0"], [np.array(states)[:, [i]]])
        for i, kind in enumerate(["joint_position", "joint_velocity"])
    }
    assert checked_terms(series, 0.02) == ["joint_velocity"] * (stiffness == 5e3)
