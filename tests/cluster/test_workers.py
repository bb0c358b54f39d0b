"""`td3 train --workers`."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import goal_envs
import gymnasium
import lab_envs
import numpy as np
import pytest
import ray
from agents import SMALL, SMALL_FLAGS, expect_rewards_of_their_goals, stored
from clusters import PATIENCE, started, two_nodes
from lab_envs import events
from plant_envs import Arm

from td3_serve._shared.errors import UsageError
from td3_train import Agent, TrainingError, sweep, train
from td3_train._agent.agent import state_of
from td3_train._cluster.session import connected
from td3_train._collect.worker import Worker
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._run.checkpoint import read_state
from td3_train._run.folder import LATEST
from td3_train._run.metrics import read_metrics

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Here:
    def open(self):
        return "Pendulum-v1"


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
def test_a_worker_acts_as_the_agent_would(run, activation):
    env, seen = gymnasium.make("Pendulum-v1"), {"history": 2, "previous_action": True}
    agent = Agent(
        *(env.observation_space, env.action_space, "oparl"),
        **SMALL | seen | {"warmup_steps": 0, "exploration_noise": 0, "worker_steps": 210},
        **{"actor_activation": activation, "normalize_observations": True, "executor": "torch"},
    )
    state_of(agent).learner.optimistic_actor.layers[-1][1].data.add_(0.5)
    state = state_of(agent)
    state.experience.scaling.restore(state_of(run.agent).trained().scaling.arrays())
    actors = [state.trained(which).actor for which in ("main", "optimistic")]
    batches = Worker(agent.config, state.interface, Here(), 0).collect(actors, 0).batches(0, 999)
    assert len(batches) == 210
    for steps in batches:
        np.testing.assert_allclose(steps.action[0], agent.act(steps.obs[0]), atol=1e-5)
        if steps.truncated[0]:
            agent.reset()


def test_a_worker_steps_terms_and_affine_wrappers_and_refuses_another_env(short_run):
    class Shipment:
        def __init__(self, **attributes):
            self.attributes = attributes

        def open(self):
            vars(arm := Arm()).update(self.attributes)
            return lambda: gymnasium.wrappers.RescaleObservation(arm, np.float32(0), np.float32(9))

    state = state_of(short_run(Shipment(dt=0.1).open(), eval_episodes=0).agent)
    sent = pickle.loads(pickle.dumps((state.config, state.interface)))
    same, other = (Worker(*sent, Shipment(dt=dt), 0).collect([], 99) for dt in (0.1, 0.2))
    assert (same.failure, same.steps.action.shape) == (None, (16, 7))
    assert (other.steps, "its period is 0.2 s" in str(other.failure)) == (None, True)


def test_a_worker_loads_no_torch():
    program = "import sys, td3_train._collect.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def assert_each_step_is_there_once(agent, n_step):
    """Of a Witness that pays 1, without a discount."""
    features, _, returns, next_features, _ = (np.array(c) for c in stored(agent))
    assert len(np.unique(features, axis=0)) == len(features)
    assert (features[:, :2] == next_features[:, :2]).all()
    assert (returns == (next_features - features)[:, 2] * 1024).all()
    assert set(returns) == set(range(1, n_step + 1))
    for episode in np.unique(features[:, :2], axis=0):
        times = features[(features[:, :2] == episode).all(1), 2] * 1024
        assert times.tolist() == list(range(len(times)))


def test_workers_on_this_machine(tmp_path):
    """In one test, since Ray is slow to start."""
    with connected(None):
        lost_workers_are_replaced(tmp_path / "lost", "Witness")
        lost_workers_are_replaced(tmp_path / "vector", "witnesses")
        a_failing_env_stops_the_run(tmp_path / "failing")
        an_env_that_exits_stops_the_run(tmp_path / "exiting")
        pendulum_is_solved(tmp_path / "pendulum")
        reserved_cpus_are_counted_once(tmp_path / "reserved")
        workers_episodes_are_relabelled(tmp_path / "her")


def workers_episodes_are_relabelled(folder):
    options = {"her": True, "workers": 2, "env_kwargs": {"length": 5}, "eval_episodes": 0}
    run = train(f"{goal_envs.__file__}:Reach", **SMALL | options, steps=100, out=folder)
    run.agent.reset()
    expect_rewards_of_their_goals(run.agent, 500)


def reserved_cpus_are_counted_once(folder):
    options = SMALL | {"steps": 100, "workers": 1, "out": folder}
    with pytest.raises(UsageError, match="Lower worker_cpus"):
        train("Pendulum-v1", worker_cpus=1024, **options)
    if (spare := int(ray.cluster_resources()["CPU"]) - 1) > 0:
        assert (
            sweep("Pendulum-v1", seeds=1, worker_cpus=spare, **options).trials[0]["error"] is None
        )


def lost_workers_are_replaced(folder, name):
    folder.mkdir()
    env_kwargs = {"log": str(folder / "log"), "dies_at": 75, "length": 50}
    options = {"n_step": 3, "gamma": 1, "updates_per_step": 0.5, "eval_episodes": 3, "steps": 701}
    with pytest.warns(UserWarning, match="was lost, and is replaced"):
        run = train(
            f"{lab_envs.__file__}:{name}",
            **SMALL | options | {"workers": 2, "env_kwargs": env_kwargs, "out": folder / "run"},
        )
    run.agent.reset()
    assert (run.agent.steps, len(stored(run.agent)[0]), run.agent.updates) == (701, 701, 326)
    assert_each_step_is_there_once(run.agent, 3)
    rows = read_metrics(run.path)
    assert {row[n] for row in rows for n in ("episode_return", "eval_return") if n in row} == {50}
    # Which worker took which steps is up to the scheduler, so the first may be between episodes.
    running = [env for env, *_ in read_state(run.path / LATEST)["episodes"]["running"]]
    with pytest.warns(UserWarning, match="episode starts again") if 0 in running else nullcontext():
        agent = train(out=run.path, resume=True, steps=800, workers=1).agent
    assert_each_step_is_there_once(agent, 3)


def an_env_that_exits_stops_the_run(folder):
    folder.mkdir()
    (folder / "quit.py").write_text(
        "import sys, gymnasium\n"
        "def make(method):\n"
        "    env = gymnasium.make('Pendulum-v1')\n"
        "    setattr(env, method, lambda *_: sys.exit(0))\n"
        "    return env\n"
    )
    for method, steps in ("step", 0), ("close", 60):
        options = SMALL | {"workers": 1, "steps": 60, "out": folder / method}
        with pytest.raises(TrainingError, match=r"worker 0: .*exit\(0\) .*quit.py, line 4"):
            train(f"{folder}/quit.py:make", env_kwargs={"method": method}, **options)
        assert Agent.load(folder / method).steps == steps


def a_failing_env_stops_the_run(folder):
    folder.mkdir()
    options = SMALL | {"workers": 1, "out": folder / "run"}
    env_kwargs = {"log": str(folder / "log"), "breaks_at": 40}
    with pytest.raises(TrainingError, match=r"worker 0: .*motor is hot.*saved at step 39"):
        train(f"{lab_envs.__file__}:Witness", env_kwargs=env_kwargs, **options)

    (folder / "crash.py").write_text(
        "import os, gymnasium\n"
        "class Crash(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Box(-1, 1)\n"
        "    def reset(self, **_): os._exit(1)\n"
    )
    with (
        pytest.raises(TrainingError, match="lost 3 times"),
        pytest.warns(UserWarning, match="lost"),
    ):
        train(f"{folder}/crash.py:Crash", **options | {"out": folder / "crash"})


def pendulum_is_solved(folder):
    """It stops when it is, since how long that takes differs from run to run."""
    sizes = {
        "actor_hidden": [64, 64],
        "critic_hidden": [64, 64],
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
    }
    run = train(
        "Pendulum-v1",
        **sizes | {"steps": 60_000, "warmup_steps": 1000, "eval_every": 2000, "batch_size": 128},
        **{"workers": 2, "device": "cpu", "out": folder, "eval_episodes": 20},
        callback=lambda at: not at.evaluation or at.evaluation.mean_return < -190,
    )
    assert run.best_return >= -190
    same = evaluate(folder, episodes=20, seed=1_000_000)["mean_return"]
    assert same == pytest.approx(run.best_return, abs=1)


def test_a_killed_nodes_workers_are_replaced_on_the_other(lab, monkeypatch):
    monkeypatch.chdir(lab)
    log, errors = lab.parent / "log", lab.parent / "errors"
    settings = [f"env_kwargs.log={log}", "env_kwargs.wait_at=45", "n_step=3", "gamma=1"]
    sets = [word for setting in settings for word in ("--set", setting)]
    with two_nodes(lab.parent) as (address, environment, kill):
        options = ["--workers", 3, "--address", address, "--steps", 2000, "--out", "run"]
        command = ["train", "beside.py:Witness", *SMALL_FLAGS, *sets, *options]
        with started(*command, log=errors, env=environment) as process:
            process.until(lambda: len(events(log, "wait")) == 3)
            assert {Path(e["file"]).parent == lab for e in events(log, "wait")} == {True, False}
            kill()
            process.until(lambda: len(events(log, "wait")) > 3)
            (lab.parent / "go").touch()
            assert process.wait(PATIENCE) == 0, errors.read_text()
    assert "was lost, and is replaced" in errors.read_text()
    (agent := Agent.load(lab / "run")).reset()
    assert len(stored(agent)[0]) == 2000
    assert_each_step_is_there_once(agent, 3)
