"""`offline`, the formats of `data`, and going on online with logs."""

import json
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from agents import SMALL, SMALL_FLAGS, buffer_of, small_agent, stored
from graphs import amplifier, normal
from minari.data_collector import EpisodeBuffer

from td3_serve import Policy, Runner
from td3_serve._shared.errors import UsageError
from td3_train import evaluate, export, train
from td3_train._agent.agent import state_of

OFFLINE = SMALL | {"offline": True, "steps": 20, "progress": False}


def logged(count=60, width=3):
    """Episodes of 20 steps, of which the second terminates."""
    obs, rows = normal(count + 1, width).clip(-1, 1), np.arange(count)
    return {
        "obs": obs[:-1],
        "action": np.float32(np.linspace(-0.5, 1.5, count))[:, None],
        "reward": np.float32(rows),
        "next_obs": obs[1:],
        "terminated": rows == 39,
        "truncated": (rows % 20 == 19) & (rows != 39),
    }


@pytest.fixture
def log_file(tmp_path):
    np.savez(tmp_path / "log.npz", **logged())
    return tmp_path / "log.npz"


def test_without_an_env_the_bounds_are_the_datas_and_nothing_is_called_best(log_file, command):
    flags = [*SMALL_FLAGS, "--set", "eval_episodes=0", "--data", log_file, "--offline"]
    status, _, said = command("train", *flags, "--steps", 30, "--out", "run")
    assert (status, "from -0.5 to 1.5" in said) == (0, True)
    run = train(out="run", resume=True, steps=50)
    assert (run.agent.steps, run.agent.updates, run.best_return) == (50, 50, None)
    assert not (run.path / "best.safetensors").exists()
    contract = Policy(export(run, "policy.onnx")).contract
    assert (contract.action_low, contract.action_high) == (-0.5, 1.5)
    bounded = train(data=log_file, out="other", **OFFLINE | {"action_low": -2, "eval_episodes": 0})
    assert (bounded.agent.config.action_low, bounded.agent.config.action_high) == ((-2,), (1.5,))


def test_an_env_only_evaluates_and_a_resumed_run_goes_on_exactly(tmp_path, log_file):
    whole = train("Pendulum-v1", data=log_file, out=tmp_path / "a", **OFFLINE | {"steps": 40})
    train("Pendulum-v1", data=log_file, out=tmp_path / "b", **OFFLINE)
    parts, rows = train(out=tmp_path / "b", resume=True, steps=40), normal(5, 3)
    np.testing.assert_array_equal(*(run.agent.act(rows, explore=False) for run in (whole, parts)))
    assert (len(buffer_of(whole.agent)), whole.best_return < 0) == (60, True)


@pytest.mark.parametrize("executor", ["auto", "torch"])
def test_the_actor_follows_the_gradient_of_td3_plus_bc(executor):
    """Adam's first step is the gradient's sign."""
    agent = small_agent(
        bc_weight=0.4,
        policy_delay=1,
        executor=executor,
        critic_lr=1e-12,
        reward_scale=1,
        normalize_observations=False,
    )
    learner, batch = state_of(agent).learner, logged(16, 1) | {"action": normal(16, 1).clip(-1, 1)}
    inputs, before = torch.tensor(batch["obs"]), [p.clone() for p in learner.actor.parameters()]
    actions = learner.actor(inputs).tanh()
    values = learner.critics(torch.cat([inputs, actions], 1), [0])
    loss = (actions - torch.tensor(batch["action"])).square().mean()
    loss = loss - 2.5 / values.abs().mean().detach() * values.mean()
    gradients = torch.autograd.grad(loss, list(learner.actor.parameters()))
    assert agent.update(batch).actor == pytest.approx(
        (0.4 * loss * values.abs().mean()).item(), 1e-4
    )
    for old, new, gradient in zip(before, learner.actor.parameters(), gradients, strict=True):
        is_clear = gradient.abs() > 1e-5
        assert torch.equal((old - new).sign()[is_clear], gradient.sign()[is_clear])


def test_d4rls_hdf5_gives_no_transition_across_an_episodes_end(tmp_path):
    log, names = logged(), {"obs": "observations", "action": "actions", "reward": "rewards"}
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        for ours, theirs in (names | {"terminated": "terminals", "truncated": "timeouts"}).items():
            file[theirs] = log[ours]
        file["infos/qpos"], file["metadata/algorithm"] = np.zeros(7), "SAC"
    run = train(
        "Pendulum-v1",
        data=tmp_path / "log.hdf5",
        out=tmp_path / "run",
        **OFFLINE,
        n_step=2,
        gamma=0.5,
    )
    rows = {
        log["obs"].tolist().index(obs): rest
        for obs, _, *rest in zip(*stored(run.agent), strict=True)
    }
    assert set(range(60)) - rows.keys() == {19, 59}
    assert rows[17] == [17 + 18 / 2, log["obs"][19].tolist(), 0.25]
    assert rows[18] == [18, log["obs"][19].tolist(), 0.5]
    assert (rows[38][::2], rows[39][::2]) == ([38 + 39 / 2, 0], [39, 0])


def stronger_pendulum():
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.action_space = gymnasium.spaces.Box(-4, 4, (1,))
    return env


def test_a_minari_dataset_is_read_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    log, env = logged(), gymnasium.make("Pendulum-v1")
    episodes = [
        EpisodeBuffer(
            observations=np.vstack([log["obs"][part], log["next_obs"][part][-1:]]),
            actions=log["action"][part],
            rewards=log["reward"][part].tolist(),
            terminations=log["terminated"][part].tolist(),
            truncations=log["truncated"][part].tolist(),
        )
        for part in (slice(start, start + 20) for start in (0, 20, 40))
    ]
    with warnings.catch_warnings(action="ignore"):  # of the author and licence that it lacks
        minari.create_dataset_from_buffers("toy/swing-v0", episodes, env)
    settings = OFFLINE | {"eval_episodes": 0, "data": "minari:toy/swing-v0"}
    agent = train(out=tmp_path / "run", **settings).agent
    obs, units, returns, next_obs, discounts = stored(agent)
    assert (obs, returns, next_obs) == tuple(log[n].tolist() for n in ("obs", "reward", "next_obs"))
    np.testing.assert_allclose(units, log["action"] / 2)  # the bounds are its space's
    assert np.flatnonzero(np.equal(discounts, 0)).tolist() == [39]

    with pytest.raises(UsageError, match="action 0 from -2 to 2, and the env's from -4 to 4"):
        train(stronger_pendulum, out=tmp_path / "wide", **settings)
    with pytest.raises(UsageError, match="minari download toy/none-v0"):
        train(out=tmp_path / "none", **settings | {"data": "minari:toy/none-v0"})
    metadata = next((tmp_path / "store").rglob("data/metadata.json"))
    stated = json.loads(metadata.read_text())
    metadata.write_text(json.dumps({k: v for k, v in stated.items() if k != "action_space"}))
    with pytest.raises(UsageError, match="would run the code that it names"):
        train(out=tmp_path / "code", **settings)


@pytest.fixture
def recording(tmp_path):
    """Not in the policy's order. Step i observes i; 3 is a fault, and 7 follows a reset."""
    order = {"observation_names": ["foot", "leg"], "action_names": ["toe", "hip", "knee"]}
    runner = Runner(amplifier(tmp_path / "policy", 0.1), "hold", record_steps=99, **order)
    for step in range(10):
        if step == 7:
            runner.reset()
        runner.step([np.nan if step == 3 else step, -step, 0.5])
    runner.dump(tmp_path / "robot.td3rec")
    return tmp_path / "robot.td3rec"


class Arm(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-10, 10, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (3,))
    observation_names, action_names = ("leg.hip", "leg.knee", "foot.toe"), ("hip", "knee", "toe")
    dt = 0.02

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 0.0, True, False, {}


def test_a_recording_gives_the_steps_that_no_fault_or_reset_touches(tmp_path, recording):
    def reward(obs, action, next_obs):
        return 10 * next_obs[2] + action[2], next_obs[2] == 9

    settings = OFFLINE | {"eval_episodes": 0, "data": recording, "reward": reward}
    obs, actions, returns, next_obs, discounts = stored(
        train(Arm, out=tmp_path / "run", **settings).agent
    )
    steps = np.array([0, 1, 4, 5, 7, 8])
    assert obs == [[-step, 0.5, step] for step in steps]
    assert [row[2] for row in next_obs] == (steps + 1).tolist()
    np.testing.assert_allclose(actions, np.array(obs) / 10, atol=1e-6)
    np.testing.assert_allclose(returns, 10 * (steps + 1) + steps / 10, atol=1e-5)
    assert np.equal(discounts, 0).tolist() == [False] * 5 + [True]


def test_a_recording_alone_gives_the_policy_its_names_and_period(tmp_path, recording, command):
    (tmp_path / "task.py").write_text("def reward(obs, action, next_obs):\n    return -obs[0]")
    flags = ["--offline", "--data", recording, "--steps", 20, "--out", "run"]
    assert "has no rewards" in command("train", *flags)[2]
    assert command("train", *flags, "--reward", "task.py:reward")[0] == 0
    contract = Policy(export("run", "policy.onnx")).contract
    assert (contract.action_names, contract.period) == (["toe", "hip", "knee"], 0.02)


def test_data_that_does_not_fit_the_env_is_refused_by_its_cause(tmp_path, recording):
    def refusal(env, data, **settings):
        if isinstance(data, dict):
            np.savez(tmp_path / "log.npz", **logged() | data)
            data = tmp_path / "log.npz"
        with pytest.raises(UsageError) as error:
            train(env, data=data, out=tmp_path / "run", **OFFLINE | settings)
        assert not (tmp_path / "run").exists()
        return str(error.value)

    assert "(60, 4), not (60, 3)" in refusal("Pendulum-v1", {"obs": normal(60, 4)})
    assert "action element 0 goes from" in refusal("Pendulum-v1", {"action": 57 * normal(60, 1)})
    assert "observation element 0 goes from" in refusal("Pendulum-v1", {"obs": 9 * normal(60, 3)})
    assert "next observation element 0" in refusal("Pendulum-v1", {"next_obs": 9 * normal(60, 3)})
    shuffled = {"obs": logged()["obs"][::-1]}
    assert "need whole episodes" in refusal("Pendulum-v1", shuffled, history=2)
    glitch = {"action": np.where(np.arange(60) == 7, 9999, logged()["action"][:, 0])}
    assert "also 9999, which would become its bound" in refusal(None, glitch, eval_episodes=0)
    assert "Give them in --data" in refusal("Pendulum-v1", None)
    assert "--reward is for recordings" in refusal("Pendulum-v1", {}, reward=max)
    assert "period is 0.02 s, and the env's 0.05 s" in refusal("Pendulum-v1", recording, reward=max)
    assert "lacks the env's actions" in refusal(
        Arm, recording, reward=max, action_names=list("abc")
    )
    assert "transition 0, the reward function" in refusal(Arm, recording, reward=max)


@pytest.mark.filterwarnings("ignore:the actor is untrained")
class TestGoingOn:
    SETTINGS = OFFLINE | {"eval_episodes": 0}

    def test_an_earlier_runs_logs_bind_by_name_and_need_its_period(self, tmp_path, recording):
        options = self.SETTINGS | {"data": recording, "reward": lambda *_: 0}
        first = train(out=tmp_path / "a", action_low=-1, action_high=1, **options)
        direct = train(Arm, out=tmp_path / "b", **options).agent
        carried = train(Arm, init=first.path, out=tmp_path / "c", **self.SETTINGS).agent
        for ours, theirs in zip(stored(carried), stored(direct), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
        with pytest.warns(UserWarning, match="left out: .* its period is 0.02 s"):
            slower = train(Arm, init=first.path, out=tmp_path / "d", period=0.1, steps=1, **SMALL)
        assert state_of(slower.agent).logged == 0

    def test_new_data_joins_an_earlier_runs_logs_and_replaces_the_same_steps(self, tmp_path):
        log = logged(80)
        np.savez(tmp_path / "a.npz", **{name: rows[:60] for name, rows in log.items()})
        log["reward"] = log["reward"] + 100
        np.savez(tmp_path / "b.npz", **{name: rows[40:] for name, rows in log.items()})
        first = train("Pendulum-v1", data=tmp_path / "a.npz", out=tmp_path / "a", **self.SETTINGS)
        options = {"init": first.path / "latest.safetensors", "data": tmp_path / "b.npz"}
        agent = train("Pendulum-v1", out=tmp_path / "b", **options, **self.SETTINGS).agent
        assert sorted(stored(agent, "return")[0]) == [*range(40), *range(140, 180)]

    def test_a_resumed_run_reads_what_a_file_has_gained_and_no_other_outcomes(self, tmp_path):
        def run(rows, **changes):
            log = {name: each[:rows] for name, each in (logged(80) | changes).items()}
            np.savez(tmp_path / "log.npz", **log)
            options = {"data": tmp_path / "log.npz", "out": tmp_path / "run", "resume": rows > 60}
            return train("Pendulum-v1", **options, **self.SETTINGS).agent

        run(60)
        for _ in range(2):
            assert stored(run(80), "return")[0] == list(range(80))
        for change in ({"reward": np.zeros(80)}, {"terminated": np.zeros(80)}):
            with pytest.raises(UsageError, match="other rewards or terminations"):
                run(80, **change)


def test_a_time_limit_whose_next_observation_is_a_reset_is_left_out(tmp_path):
    rows = np.arange(60)
    obs = np.float32(np.outer(np.arange(61) % 20, [0.04] * 3))
    log = logged() | {"obs": obs[:-1], "next_obs": obs[1:], "terminated": rows < 0}
    np.savez(tmp_path / "log.npz", **log | {"truncated": rows % 20 == 19, "state": rows})
    with pytest.warns(UserWarning, match="at 2 time limits"):
        run = train("Pendulum-v1", data=tmp_path / "log.npz", out=tmp_path / "run", **OFFLINE)
    assert set(rows) - set(stored(run.agent, "return")[0]) == {19, 39}


def drawn_share(agent):
    """Of logged rows, which alone have rewards of 0 or more on Pendulum."""
    buffer, config = buffer_of(agent), agent.config
    places = buffer.draw(np.random.default_rng(0), 200, config.recency)
    return np.mean(buffer.take(places)[:, buffer.columns["return"]] >= 0)


@pytest.mark.parametrize("recency", [0, 3])
def test_logs_are_half_of_each_batch_also_after_the_buffer_has_turned_over(
    tmp_path, log_file, recency
):
    settings = SMALL | {"buffer_size": 200, "num_envs": 7, "recency": recency, "eval_episodes": 0}
    agent = train("Pendulum-v1", data=log_file, steps=700, out=tmp_path / "run", **settings).agent
    assert drawn_share(agent) == 0.5
    assert sorted(each for each in stored(agent, "return")[0] if each >= 0) == list(range(60))


@pytest.mark.parametrize("way", ["init", "resume"])
def test_an_offline_run_goes_on_online_with_its_logs(tmp_path, log_file, way):
    first = train("Pendulum-v1", data=log_file, out=tmp_path / "first", **OFFLINE)
    log_file.unlink()
    if way == "init":
        run = train("Pendulum-v1", init=first.path, steps=150, out=tmp_path / "second", **SMALL)
    else:
        run = train(out=first.path, resume=True, offline=False, steps=170)
    assert (len(buffer_of(run.agent)), drawn_share(run.agent)) == (210, 0.5)
    assert run.agent.config.bc_weight == 0.4


def test_it_does_better_than_the_noisy_episodes_that_it_learns_from(tmp_path, swinger):
    env, runner, random, rows = (
        gymnasium.make("Pendulum-v1"),
        Runner(swinger),
        np.random.default_rng(0),
        [],
    )
    for seed in range(60):
        obs = env.reset(seed=seed)[0]
        for _ in range(200):
            action = np.float32(
                random.uniform(-2, 2, 1) if random.random() < 0.55 else runner.step(obs)
            )
            after, *outcome, _ = env.step(action)
            rows.append((obs, action, after, *outcome))
            obs = after
    names = "obs", "action", "next_obs", "reward", "terminated", "truncated"
    np.savez(
        tmp_path / "log.npz", **(log := dict(zip(names, zip(*rows, strict=True), strict=True)))
    )

    def score(**settings):
        settings |= {
            "actor_hidden": [64, 64],
            "critic_hidden": [64, 64],
            "gamma": 0.98,
            "tau": 0.02,
        }
        settings |= {
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "batch_size": 128,
            "threads": 1,
            "steps": 5000,
        }
        out = tmp_path / str(len(settings))
        run = train(offline=True, data=tmp_path / "log.npz", out=out, progress=False, **settings)
        return evaluate(export(run, out / "policy.onnx"), "Pendulum-v1", episodes=30).mean_return

    assert score() > 50 + max(np.sum(log["reward"]) / 60, score(bc_weight=1e6))
