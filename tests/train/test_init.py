"""`init`: a run starts from an earlier run, or from a policy file."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from agents import SMALL, SMALL_FLAGS
from graphs import episode, imported, nodes_of, normal, onnx_model, plain_actions, saved

from td3_serve import Policy
from td3_serve._shared.errors import UsageError
from td3_train import export, train

QUADRUPED = Path(__file__).parents[2] / "examples" / "quadruped"
ROWS = normal(30, 3)
SETTINGS = {name: value for name, value in SMALL.items() if name != "actor_hidden"}
LAYERS = ("s = MatMul n w", "h = Elu s", "p = MatMul h v", "u = Tanh p", "y = Mul u scale")


def started(source, folder, env="Pendulum-v1", **settings):
    """Exported before any update of its actor."""
    settings = SETTINGS | {"steps": 70, "actor_starts": 1000} | settings
    run = train(env, init=source, out=folder / "run", progress=False, **settings)
    return run, Policy(export(run, folder / "started.onnx", checkpoint="latest"))


def network(folder, *lines, inputs=3, scale=2, **constants):
    constants = {"w": normal(inputs, 8) / 2, "v": normal(8, 1) / 2, "scale": scale} | constants
    nodes = nodes_of(*lines or ("n = Identity x", *LAYERS))
    used = {
        n: np.float32(v) for n, v in constants.items() if any(n in each.input for each in nodes)
    }
    return saved(onnx_model(nodes, {"x": [1, inputs]}, {"y": None}, used), folder / "net.onnx")


@pytest.mark.parametrize("preset", ["td3", "strong", "oparl"])
@pytest.mark.parametrize("kind", ["run", "policy.onnx", "policy.pt"])
def test_it_starts_with_the_actions_of_an_earlier_run(tmp_path, kind, preset):
    shape = {"history": 3, "previous_action": True, "actor_activation": "silu", "action_high": 1.5}
    first = train("Pendulum-v1", "strong", steps=150, out=tmp_path / "first", **SMALL | shape)
    source = first.path if kind == "run" else export(first, tmp_path / kind)
    run, policy = started(source, tmp_path, preset=preset)
    expected = plain_actions(export(first, tmp_path / "first.onnx"), ROWS)
    np.testing.assert_allclose(episode(policy, ROWS), expected, atol=2e-5)
    config = run.agent.config
    assert (config.history, config.actor_hidden, config.action_high) == (3, (16,), (1.5,))
    assert run.metrics["step"][0] == 0
    assert run.metrics["eval_return"][0] == pytest.approx(first.best_return, rel=1e-3)


def test_an_imports_scales_clips_and_history_are_adopted(tmp_path):
    spec = """
    action = {scale = -0.5, offset = 0.25}
    history = {length = 2, layout = "by_term", order = "newest_first", fill = "first"}
    observation = [
      {name = "angle", size = 2, scale = [3, -2], offset = 0.2},
      {name = "speed", size = 1, clip = [-0.5, 1], scale = 0.1},
      {name = "last", source = "previous_action", history = 1},
    ]
    """
    source = imported(network(tmp_path, inputs=7), spec=spec).path
    run, policy = started(source, tmp_path)
    np.testing.assert_allclose(episode(policy, ROWS), plain_actions(source, ROWS), atol=2e-5)
    assert (run.agent.config.action_low, run.agent.config.action_high) == ((-0.75,), (1.25,))


def test_observations_bind_by_name_and_through_a_wrappers_units(tmp_path):
    terms = ", ".join(f'{{name = "{name}", size = 1}}' for name in "cab")
    source = imported(network(tmp_path), spec=f"observation = [{terms}]").path
    names = [Policy(source).contract.observation_names[i] for i in (1, 2, 0)]

    def make():
        env = gymnasium.wrappers.RescaleObservation(
            gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(5)
        )
        return gymnasium.wrappers.RescaleAction(env, np.float32(0), np.float32(1))

    policy = started(source, tmp_path, make, observation_names=names)[1]
    expected = plain_actions(source, ROWS[:, [2, 0, 1]])
    np.testing.assert_allclose(episode(policy, ROWS), expected, atol=2e-5)


def test_a_policy_with_the_envs_spec_around_it_is_unwrapped(tmp_path):
    source = QUADRUPED / "policy.onnx"
    options = {
        "config": QUADRUPED / "settings.toml",
        "steps": 400,
        "eval_episodes": 0,
    }
    policy = started(source, tmp_path, f"{QUADRUPED / 'env.py'}:Quadrupeds", **options)[1]
    rows = Policy(source).contract.check_observations
    np.testing.assert_allclose(episode(policy, rows), plain_actions(source, rows), atol=1e-4)


@pytest.mark.parametrize(
    ("lines", "spec", "part"),
    [
        (("n = Identity x", *LAYERS[:2], "y = MatMul h v"), None, "does not go through a tanh"),
        (("n = Sin x", *LAYERS), None, "before its first layer it has the function Sin"),
        (("n = Relu x", *LAYERS), None, "the function Relu"),
        (("s = MatMul x w", "h = Softsign s", *LAYERS[2:]), None, "activation is Softsign"),
        (("s = MatMul x w", "h = Softmax s", *LAYERS[2:]), None, "after its layer 1 it has"),
        (("n = Identity x", *LAYERS[:4], "y = Mul u u"), None, "does more than scale the action"),
        ((), "action.scale = 3", "action 0 goes from -6 to 6, and the env takes -2 to 2"),
        ((), "action = {low = -1, high = 1}", "clips its action within"),
        ((), "action.low_pass = 0.5", "does more than scale the action"),
        (
            (),
            'history = {length = 1, layout = "by_term", order = "oldest_first", fill = "zeros"}\n'
            'observation = [{name = "x", size = 1, history = 3}]',
            "it has 1 observations and 1 actions, and the env 3 and 1",
        ),
    ],
)
def test_what_an_actor_cannot_represent_is_refused_by_its_part(tmp_path, lines, spec, part):
    source = imported(network(tmp_path, *lines), spec=spec).path
    with pytest.raises(UsageError, match=part):
        started(source, tmp_path)
    assert not (tmp_path / "run").exists()


def test_a_history_of_zeros_and_a_contrary_setting_are_refused(tmp_path):
    spec = 'history = {length = 2, layout = "by_frame", order = "oldest_first", fill = "zeros"}\n'
    source = imported(
        network(tmp_path, inputs=6), spec=spec + 'observation = [{name = "x", size = 3}]'
    )
    with pytest.raises(UsageError, match="starts its history with zeros"):
        started(source.path, tmp_path)
    with pytest.raises(UsageError, match=r"actor_hidden is \(8,\) in .*leave that setting out"):
        started(network(tmp_path), tmp_path, actor_hidden=[256, 256])
    scaled = network(tmp_path, "n = Mul x scale", *LAYERS)
    with pytest.raises(UsageError, match="normalize_observations is True in"):
        started(scaled, tmp_path, normalize_observations=False)


def test_the_critics_learn_alone_first_and_a_resumed_run_needs_no_source(tmp_path, command):
    source, seen = network(tmp_path), []
    options = SETTINGS | {"init": source, "actor_starts": 40, "progress": False}
    whole = train(
        "Pendulum-v1", steps=150, out="whole", callback=lambda p: seen.append(p.losses), **options
    )
    moved = [losses.actor is not None for losses in seen if losses]
    assert moved[:44] == [False] * 41 + [True, False, True]

    flags = [*SMALL_FLAGS[2:], "--set", "actor_starts=40", "--out", "parts"]
    assert command("train", "Pendulum-v1", "--init", source, "--steps", 70, *flags)[0] == 0
    source.unlink()
    resumed = train(out="parts", resume=True, steps=150, progress=False)
    np.testing.assert_array_equal(*(run.agent.act(ROWS, explore=False) for run in (whole, resumed)))


def fine_tuned_returns(policy, env, folder):
    """They are negative."""
    options = {"critic_hidden": [64, 64], "batch_size": 128, "threads": 1, "eval_episodes": 20}
    run = train(env, init=policy, steps=8000, eval_every=2000, out=folder, **options)
    return run.metrics["eval_return"][np.isfinite(run.metrics["eval_return"])]


def test_a_policy_stays_good_on_a_heavier_pendulum(tmp_path, swinger):
    """It has next to nothing to gain there."""

    def heavier():
        env = gymnasium.make("Pendulum-v1")
        env.unwrapped.m = 1.7
        return env

    first, *later = fine_tuned_returns(swinger, heavier, tmp_path)
    assert min(later) > 1.25 * first


@pytest.mark.filterwarnings("ignore:wrappers may change")
def test_a_policy_adapts_to_a_crooked_sensor_without_a_drop(tmp_path, swinger):
    class Crooked(gymnasium.ObservationWrapper):
        def observation(self, obs):
            angle = np.arctan2(obs[1], obs[0]) + 0.35
            return np.float32([np.cos(angle), np.sin(angle), obs[2]])

    first, *later = fine_tuned_returns(
        swinger, lambda: Crooked(gymnasium.make("Pendulum-v1")), tmp_path
    )
    assert min(later) > 1.25 * first
    assert later[-1] > 0.8 * first


def test_the_critics_get_layer_norm_unless_it_is_switched_off(tmp_path, run):
    def start(name, **settings):
        return started(run.path, tmp_path / name, **settings)[0]

    plain = start("plain", critic_layer_norm=False)
    assert not start("again", config=plain.path / "config.toml").agent.config.critic_layer_norm
    assert not run.agent.config.critic_layer_norm
    assert start("new", config=run.path / "config.toml").agent.config.critic_layer_norm
    legged = start("legged", preset="legged", num_envs=2).agent.config
    assert (legged.critic_layer_norm, legged.updates_per_step) == (False, 1 / 8)
