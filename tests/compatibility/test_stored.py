"""What users have stored. The files in version1 must always open: never write them again.

Their expected actions are plain ONNX Runtime's. The policy is the run's best actor, and the
recording has its episode, a step with NaN, a reset, and the first step once more.
"""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from agents import buffer_of, small_agent
from graphs import episode, normal
from mid_episode import feed
from programs import td3
from safetensors.numpy import load_file

from td3_serve import Fault, Policy, PolicyError, UsageError, read_recording
from td3_train import Agent, export, sweep, train
from td3_train._agent.agent import state_of
from td3_train._data.datasets import read_transitions
from td3_train._evaluate.plot import curves
from td3_train._run.checkpoint import read_state, write_checkpoint
from td3_train._sweeps.record import Record

FILES = Path(__file__).with_name("version1")
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FILES, tmp_path / "stored"))


def assert_acts_as(checkpoint, policy):
    actions = episode(policy, EXPECTED["observations"])
    np.testing.assert_allclose(actions, EXPECTED[checkpoint], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("policy.onnx", "native"), ("policy.onnx", "onnxruntime"), ("policy.pt", "torchscript")],
)
def test_the_policy(name, backend):
    policy = Policy(FILES / name, backend)
    assert_acts_as("best", policy)
    contract = policy.contract
    assert (contract.sealed, contract.period, contract.source["env"]) == (True, 0.05, "Pendulum-v1")
    assert (contract.observation_names, contract.action_names) == (
        ["cos", "sin", "speed"],
        ["torque"],
    )
    assert [*contract.action_low, *contract.safe_action, *contract.action_high] == [-2, 0, 2]


@pytest.mark.parametrize("checkpoint", ["best", "latest"])
def test_the_run_exports(stored, checkpoint):
    assert_acts_as(checkpoint, export(stored / "run", stored / "new.onnx", checkpoint=checkpoint))


def test_the_run_learns_on_as_it_would_have(stored):
    """These losses depend on every network, the optimisers, the buffer and the random state."""
    agent = Agent.load(stored / "run")
    assert (agent.steps, agent.updates) == (130, 81)
    losses = [agent.update().critic for _ in range(40)]
    assert losses[9::10] == pytest.approx(EXPECTED["critic_losses"], rel=1e-4)


def test_the_runs_buffer_stands_for_the_rewards_that_it_saw(stored):
    experience = state_of(Agent.load(stored / "run")).experience
    returns = experience.buffer.on_host()[:, experience.buffer.columns["return"]]
    assert experience.scaling.statistics.rewards.tolist() == [returns.min(), returns.max()]


# Another processor's sines may keep the running episode from being replayed.
@pytest.mark.filterwarnings("ignore:.*episode starts again")
def test_the_run_resumes(stored):
    metrics = (stored / "run/metrics.csv").read_text()
    assert train(out=stored / "run", resume=True, steps=150).agent.updates == 101
    assert (stored / "run/metrics.csv").read_text().startswith(metrics)


@pytest.mark.filterwarnings("ignore:.*episode starts again")
def test_a_run_that_holds_an_unknown_outlier_resumes(stored, monkeypatch):
    arrays = load_file(file := stored / "run/latest.safetensors")
    arrays["buffer.0"][23, buffer_of(Agent.load(file)).columns["return"]] = -1e30
    with monkeypatch.context() as patch:
        patch.setattr("td3_train._run.checkpoint.FORMAT_VERSION", 1)
        write_checkpoint(file, read_state(file), arrays)
    with pytest.warns(UserWarning, match=r"reward was -1e\+30 in logged or earlier data"):
        assert train(out=file.parent, resume=True, steps=400).agent.steps == 400


def test_the_sweep(stored):
    found = sweep(out=stored / "sweep", resume=True)
    assert [(row["settings"], row["steps"]) for row in found.ranking] == [({"gamma": 0.9}, 30)]
    assert set(found.ranking[0]) >= {"rank", "iqm", "low", "high", "seeds", "note"}
    assert set(found.trials[0]) >= {"rank", "seed", "return", "best_return", "run", "error"}
    assert Agent.load(found.best_run).steps == 30
    assert [curve.runs for curve in curves([found.path])] == [1]


def test_the_recording():
    recording = read_recording(FILES / "steps.td3rec")
    header, good = recording.header, [0, 1, 2, 3, 4, 5, 0]
    assert (header.observation_names, header.period) == (["speed", "cos", "sin"], 0.05)
    assert header.checksum == Policy(FILES / "policy.onnx").contract.checksum
    assert recording["step"].tolist() == list(range(8))
    assert recording["fault"].tolist() == [0] * 6 + [Fault.non_finite_observation, 0]
    assert (recording["element"][6], recording["reset"][7]) == (1, True)
    ran = recording["evaluated"]
    observations = np.float32(EXPECTED["observations"])[good][:, [2, 0, 1]]
    np.testing.assert_array_equal(recording["observation"][ran], observations)
    np.testing.assert_allclose(
        recording["action"][ran], np.array(EXPECTED["best"])[good], atol=1e-5
    )

    report = json.loads(td3("replay", "policy.onnx", "steps.td3rec", "--json", cwd=FILES).stdout)
    assert report["largest_difference"] < 1e-5
    assert [(f["element"], f["row"]) for f in report["findings"]] == [("cos", 7), ("runner", 7)]


def test_a_newer_policy_is_refused_as_such_whatever_else_has_changed(tmp_path):
    model = onnx.load(FILES / "policy.onnx")
    model.graph.node[0].op_type = "NotInventedYet"
    onnx.helper.set_model_props(model, {"td3.format_version": "3", "td3.sizes": "{}"})
    onnx.save(model, tmp_path / "new.onnx")
    with pytest.raises(PolicyError, match=r"newer.*Upgrade"):
        Policy(tmp_path / "new.onnx")
    for command in ("import", "export"):
        result = td3(command, "new.onnx", "-o", "out.onnx", cwd=tmp_path)
        assert (result.returncode, "newer" in result.stderr) == (2, True)


def test_a_newer_recording_is_refused_as_such(tmp_path):
    (tmp_path / "new.td3rec").write_bytes(b"TD3REC\r\n" + struct.pack("<I", 2))
    with pytest.raises(UsageError, match=r"newer.*Upgrade"):
        read_recording(tmp_path / "new.td3rec")


def test_an_agent_in_mid_episode_goes_on_by_the_settings_that_it_had():
    """Its actor sees the privileged term too, and its constant element is scaled up."""
    agent, expected = Agent.load(FILES / "agent.safetensors"), np.load(FILES / "agent.npz")
    assert agent.config.observation_min_std == 0
    np.testing.assert_allclose(feed(agent, range(9, 14)), expected["actions"], atol=1e-5)
    np.testing.assert_allclose(buffer_of(agent).on_host(), expected["buffer"], atol=1e-5)


def test_more_seeds_of_the_sweep_get_the_settings_that_it_began_with(stored):
    (candidate,) = Record.read(stored / "sweep").candidates()
    assert (candidate.config.observation_min_std, candidate.config.actor_observations) == (
        0,
        ("*",),
    )


def test_a_log_that_an_earlier_run_has_read_is_told_from_another_of_its_length():
    logs = [
        {"obs": normal(9, 1), "action": np.tanh(normal(9, seed=n)), "reward": normal(9)}
        for n in (0, 1)
    ]
    logs = [log | {"next_obs": log["obs"], "terminated": np.zeros(9)} for log in logs]
    (agent := small_agent()).add_data(logs[0])
    state = state_of(agent)
    state.datasets = [{"rows": 9}]  # all that version 1 tells
    assert [state.rows_logged(read_transitions(log, state.interface)) > 0 for log in logs] == [
        True,
        False,
    ]
