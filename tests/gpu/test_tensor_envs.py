"""An env that gives tensors is learnt from as the same env is with arrays."""

import gpus
import numpy as np
import pytest
import tensor_envs
import torch
from agents import SMALL, buffer_of, small_agent, stored
from gymnasium.vector import AutoresetMode
from tensor_envs import Drift, SingleTensors, VectorTensors, arrays
from torch.utils._pytree import tree_map

from td3_train import export, train
from td3_train._agent.agent import state_of
from td3_train._errors import TransitionError
from td3_train._evaluate.command import evaluate_and_report as evaluate

# The actor stands still and does not explore, so that the actions are a function of the env.
STILL = SMALL | {
    **{"warmup_steps": 0, "learning_starts": 10_000, "exploration_noise": 0, "steps": 61},
    **{"eval_episodes": 4, "progress": False, "buffer_size": 50},
}
MEMORY = {"history": 3, "previous_action": True, "normalize_observations": True, "n_step": 3}

pytestmark = pytest.mark.filterwarnings("ignore:.* actor is untrained")


def assert_same_experience(ours, reference):
    actual, expected = (state_of(run.agent).experience for run in (ours, reference))
    assert (actual.buffer.added, ours.agent.steps) == (expected.buffer.added, 61)
    np.testing.assert_allclose(actual.buffer.on_host(), expected.buffer.on_host(), atol=1e-4)
    actual, expected = (
        state_of(run.agent).trained().scaling.statistics for run in (ours, reference)
    )
    for name in ("count", "mean", "squares", "low", "high", "resting"):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-4, atol=1e-5
        )
    assert ours.best_return == pytest.approx(reference.best_return, abs=1e-4)


@pytest.mark.parametrize("mode", [*(mode.value for mode in AutoresetMode), "listed"])
@pytest.mark.parametrize("settings", [{}, MEMORY], ids=["plain", "memory"])
@pytest.mark.parametrize("agent_device", ["cuda", "cpu"])
def test_a_vector_env_in_each_mode(device, tmp_path, mode, settings, agent_device):
    listed, mode = mode == "listed", mode.replace("listed", "SameStep")
    env, options = VectorTensors(arrays(mode), device, lists_finals=listed), STILL | settings
    ours = train(env, out=tmp_path / "a", **options | {"device": agent_device})
    assert_same_experience(ours, train(arrays(mode), out=tmp_path / "b", **options))


def test_a_single_env_of_another_library(device, tmp_path):
    env, options = SingleTensors(Drift(), device, gpus.Foreign), STILL | MEMORY
    ours = train(env, out=tmp_path / "a", **options | {"device": "cuda"})
    assert_same_experience(ours, train(Drift(), out=tmp_path / "b", **options))


@pytest.mark.parametrize("noise_kind", ["gaussian", "ou"])
def test_warm_up_and_exploration_draw_the_same_noise(device, tmp_path, noise_kind):
    noisy = {"warmup_steps": 9, "exploration_noise": 0.3, "noise_kind": noise_kind, "steps": 60}
    options, env = STILL | noisy, VectorTensors(arrays("SameStep"), device)
    runs = [
        train(env, out=tmp_path / "a", **options | {"device": "cuda"}),
        train(arrays("SameStep"), out=tmp_path / "b", **options),
    ]
    np.testing.assert_allclose(
        *(state_of(run.agent).experience.buffer.on_host() for run in runs), atol=1e-4
    )


def test_no_row_comes_to_the_host_but_for_a_rare_sample(device, tmp_path, monkeypatch):
    class Many(VectorTensors):
        def step(self, action):
            with monkeypatch.context() as own:
                own.setattr(torch.Tensor, "cpu", cpu)
                return super().step(action)

    cpu, shapes = torch.Tensor.cpu, []

    def watch(progress):
        spy = cpu if progress.step > 55 else lambda t: shapes.append(tuple(t.shape)) or cpu(t)
        monkeypatch.setattr(torch.Tensor, "cpu", spy)

    env = Many(arrays(count=5), device)
    options = STILL | MEMORY | {"learning_starts": 20, "device": "cuda"}
    assert train(env, out=tmp_path, callback=watch, **options).agent.updates == 42
    # The reward and two flags of five envs, six statistics of three elements, and their extremes:
    # in float32, and at first also of each term as the env gives it.
    samples = [shape for shape in shapes if shape not in {(3, 5), (6, 3), (4, 3), (2, 1), (2, 2)}]
    assert {width for _, width in samples} == {26}  # the buffer's
    assert len(samples) <= 3 < shapes.count((6, 3))


@pytest.mark.parametrize(
    ("breaks", "words"),
    [("reward", "the reward is NaN"), ("place", r"\(next_obs\) is infinite in element 'place.1'")],
)
def test_what_is_not_finite_is_named_and_not_stored(device, tmp_path, breaks, words):
    with pytest.raises(TransitionError, match=f"{words}.*saved at step 3"):
        train(
            VectorTensors(arrays(breaks=breaks), device), out=tmp_path, **STILL | {"device": "cuda"}
        )


def test_a_run_resumes_and_is_evaluated_as_run_and_as_file(device, tmp_path):
    name = f"{tensor_envs.__file__}:tensors"
    options = STILL | MEMORY | {"env_kwargs": {"device": str(device)}, "device": "cuda"}
    train(name, out=tmp_path / "run", **options)
    with pytest.warns(UserWarning, match="starts again"):
        run = train(out=tmp_path / "run", resume=True, steps=90, progress=False)
    run.agent.reset()
    assert state_of(run.agent).experience.buffer.added == 90
    file = export(run, tmp_path / "p.pt", checkpoint="best")
    expected = evaluate(file, env=f"{tensor_envs.__file__}:arrays", episodes=5)["returns"]
    actual = evaluate(run.path, episodes=5, device="cuda")["returns"]
    assert actual == pytest.approx(expected, abs=1e-4)
    if device.type == "cuda":
        assert evaluate(
            file, env=name, env_kwargs={"device": str(device)}, episodes=5, device="cuda"
        )["returns"] == pytest.approx(expected, abs=1e-4)


def test_a_file_is_evaluated_on_an_env_with_tensors_on_the_cpu(tmp_path):
    file = export(
        train(arrays(), out=tmp_path / "run", **STILL | MEMORY),
        tmp_path / "p.onnx",
        checkpoint="best",
    )
    ours, expected = (
        evaluate(file, env=f"{tensor_envs.__file__}:{name}", episodes=5)["returns"]
        for name in ("tensors", "arrays")
    )
    assert ours == pytest.approx(expected, abs=1e-4)


def test_a_step_whose_final_observation_the_reset_overwrote_is_left_out(device, tmp_path):
    env = VectorTensors(arrays("SameStep"), device)
    env.finals = lambda _: env.kept
    agent = train(env, out=tmp_path, **STILL | {"device": "cuda"}).agent
    before, after, discounts = map(np.array, stored(agent, "obs", "next_obs", "discount"))
    assert set((after - before)[discounts > 0, 2]) == {1}  # the age


def test_the_reward_of_a_dummy_row_does_not_count(device, tmp_path):
    class Unknown(VectorTensors):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward.masked_fill(observation["age"][:, 0] == 0, np.nan), *rest

    ours = train(Unknown(arrays(), device), out=tmp_path / "a", **STILL | {"device": "cuda"})
    assert_same_experience(ours, train(arrays(), out=tmp_path / "b", **STILL))


def test_a_checkpoint_changes_nothing_that_is_learnt(device, tmp_path):
    options = STILL | MEMORY | {"learning_starts": 20, "device": "cuda"}
    often, once = (
        train(VectorTensors(arrays(), device), out=tmp_path / str(n), checkpoint_every=n, **options)
        for n in (1, 1000)
    )
    assert stored(often.agent) == stored(once.agent)


def test_an_agent_takes_a_batch_of_tensors_as_it_takes_arrays(device):
    spaces = Drift.observation_space, Drift.action_space
    ours, reference = (small_agent(*spaces, **MEMORY, device=name) for name in ("cuda", "cpu"))
    for agent, env in (
        (ours, VectorTensors(arrays("Disabled"), device)),
        (reference, arrays("Disabled")),
    ):
        obs = env.reset(seed=5)[0]
        for _ in range(9):
            before = tree_map(lambda x: x * 1, obs)
            action = agent.act(obs)
            obs, *outcome, _ = env.step(action)
            agent.observe(before, action, outcome[0], obs, *outcome[1:])
            ended = np.array((outcome[1] | outcome[2]).tolist())
            obs = env.reset(options={"reset_mask": ended})[0] if ended.any() else obs
    np.testing.assert_allclose(
        *(buffer_of(each).on_host() for each in (ours, reference)), atol=1e-4
    )
