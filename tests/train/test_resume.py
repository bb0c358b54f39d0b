"""A run survives being stopped, killed, damaged or starved of disk."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import warnings

import numpy as np
import pytest
import tomli_w
from agents import SMALL, SMALL_FLAGS, TOY_ENVS, stored
from programs import TD3, td3
from safetensors import safe_open
from safetensors.numpy import load_file
from toy_envs import Unrepeatable

from td3_serve import Policy
from td3_train import Agent, CheckpointError, TrainingError, export, train
from td3_train._agent.agent import state_of
from td3_train._config.settings import read_settings
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._evaluate.plot import curves
from td3_train._run import checkpoint as _checkpoint
from td3_train._run.metrics import read_metrics

EVERYTHING = {
    **{"preset": "oparl", "optimistic_reset": 70, "n_step": 3, "noise_kind": "ou", "history": 2},
    **{
        "previous_action": True,
        "normalize_observations": True,
        "updates_per_step": 0.4,
        "buffer_size": 300,
    },
}


def latest(folder):
    return (folder / "latest.safetensors").read_bytes()


@pytest.fixture
def copy_of_run(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


@pytest.mark.parametrize(
    ("env", "stop", "total", "settings"),
    [
        ("Pendulum-v1", 400, 800, {}),
        ("Pendulum-v1", 333, 500, EVERYTHING),
        (
            "Pendulum-v1",
            433,
            700,
            {"preset": "strong", "buffer_size": 300, "lr_decay_updates": 500},
        ),
        ("Pendulum-v1", 20, 100, {"preset": "tiny"}),
        ("Pendulum-v1", 666, 900, EVERYTHING | {"num_envs": 3}),
        ("HalfCheetah-v5", 77, 150, {"eval_episodes": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:the actor is untrained", "error:the env's state")
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, env, stop, total, settings):
    train(env, steps=total, out=tmp_path / "whole", **SMALL | settings)
    train(env, steps=stop, out=tmp_path / "parts", **SMALL | settings)
    train(steps=total, out=tmp_path / "parts", resume=True)
    assert latest(tmp_path / "parts") == latest(tmp_path / "whole")


def test_another_seed_gives_another_run(run, tmp_path):
    other = train("Pendulum-v1", steps=60, seed=1, out=tmp_path, **SMALL)
    assert stored(other.agent)[0][0] != stored(run.agent)[0][0]


def test_the_warm_up_is_settled_when_the_run_first_starts(tmp_path):
    settings = {key: value for key, value in SMALL.items() if key != "warmup_steps"}
    train("Pendulum-v1", steps=30, out=tmp_path, **settings)
    assert train(steps=80, out=tmp_path, resume=True).agent.config.warmup_steps == 3


@pytest.mark.parametrize("name", ["Unrepeatable", "vector"])
def test_resume_says_when_the_episode_starts_again(tmp_path, name):
    train(
        f"{TOY_ENVS}:{name}", steps=64, out=tmp_path, env_kwargs={"length": 50}, n_step=3, **SMALL
    )
    with pytest.warns(UserWarning, match="episode starts again"):
        agent = train(steps=80, out=tmp_path, resume=True).agent
    features, _, _, next_features, _ = stored(agent)
    assert set(np.floor(next_features).ravel() - np.floor(features).ravel()) == {1, 2, 3}


def test_no_action_is_replayed_on_an_env_that_starts_differently(tmp_path):
    train(Unrepeatable(50), steps=64, out=tmp_path, **SMALL | {"eval_episodes": 0})
    robot = Unrepeatable(50)
    with pytest.warns(UserWarning, match="episode starts again"):
        train(robot, steps=66, out=tmp_path, resume=True)
    assert robot.total == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan_reward_at", "step 7: the reward is NaN"),
        ("raises_at", "step 7: .*motor is hot.*toy_envs.py, line"),
    ],
)
def test_a_failing_env_stops_the_run_with_its_checkpoint_intact(tmp_path, fault, words):
    with pytest.raises(TrainingError, match=words):
        train(
            f"{TOY_ENVS}:Clock",
            steps=60,
            out=tmp_path,
            env_kwargs={fault: 7},
            **SMALL | {"warmup_steps": 2},
        )
    assert Agent.load(tmp_path).steps == 6
    assert all(
        np.isfinite(array).all() for array in load_file(tmp_path / "latest.safetensors").values()
    )


def test_a_folder_that_holds_a_run_is_not_started_anew(copy_of_run):
    before = latest(copy_of_run)
    with pytest.raises(ValueError, match=r"already holds a run.*--resume"):
        train("Pendulum-v1", out=copy_of_run, **SMALL)
    assert latest(copy_of_run) == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gamma": 0.5}, "gamma was 0.99"),
        ({"preset": "tiny"}, "preset was 'td3'"),
        ({"env": "MountainCarContinuous-v0"}, "trained on Pendulum-v1"),
        ({"steps": 100}, "at step 400 already"),
    ],
)
def test_resume_refuses_what_would_not_be_the_same_run(copy_of_run, changes, words):
    with pytest.raises(ValueError, match=words):
        train(out=copy_of_run, resume=True, **changes)


def test_resume_takes_other_changes_and_records_them(copy_of_run):
    agent = train(out=copy_of_run, resume=True, steps=410, actor_lr=0.01).agent
    assert state_of(agent).learner.optimizers["actor"].rate.item() == pytest.approx(0.01)
    assert "actor_lr = 0.01\n" in (copy_of_run / "config.toml").read_text()


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: flip(data, len(data) - 1),
        lambda data: flip(data, len(data) // 2),
        lambda data: data.replace(b"0.99", b"0.98", 1),
        lambda data: data.replace(b'"F32"', b'"I32"', 1),
    ],
)
@pytest.mark.parametrize("name", ["latest", "best"])
def test_a_damaged_checkpoint_is_refused_by_name_and_left_alone(copy_of_run, name, damage):
    path = copy_of_run / f"{name}.safetensors"
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(CheckpointError, match=f"{name}.safetensors is damaged"):
        train(out=copy_of_run, resume=True, steps=500)
    with pytest.raises(CheckpointError, match=f"{name}.safetensors is damaged"):
        export(copy_of_run, copy_of_run / "p.onnx", checkpoint=name)
    assert path.read_bytes() == damaged


def test_a_missing_checkpoint_is_no_fresh_start(copy_of_run):
    (copy_of_run / "latest.safetensors").unlink()
    with pytest.raises(CheckpointError, match="no checkpoint"):
        train(out=copy_of_run, resume=True, steps=500)


def as_if_newer(folder, version, **settings):
    """With checksums that are right, and a config.toml that agrees."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            state = json.loads(file.metadata()["td3"])["state"]
        state["config"] |= settings
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_checkpoint, "FORMAT_VERSION", version)
            _checkpoint.write_checkpoint(path, state | {"novelty": 1}, load_file(path))
    config = folder / "config.toml"
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | settings))


READERS = {
    "load": Agent.load,
    "resume": lambda folder: train(out=folder, resume=True),
    "export": lambda folder: export(folder, folder / "p.onnx"),
    "eval": evaluate,
    "plot": lambda folder: curves([folder]),
    "config": lambda folder: train(config=folder / "config.toml", out=folder / "other"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("version", "words"), [(3, "format 3, which is newer"), (2, "newer td3.*setting dropout = 0.1")]
)
def test_a_newer_run_is_refused_as_such(copy_of_run, reader, version, words):
    as_if_newer(copy_of_run, version, dropout=0.1)
    with pytest.raises(CheckpointError, match=words):
        READERS[reader](copy_of_run)


def test_a_newer_value_is_no_damage(copy_of_run):
    as_if_newer(copy_of_run, 2, loss="cosh")
    with pytest.raises(CheckpointError, match=r"newer td3.*loss = 'cosh'"):
        train(out=copy_of_run, resume=True)


def test_a_misspelling_in_a_runs_config_is_not_taken_for_a_newer_setting(copy_of_run):
    (copy_of_run / "config.toml").write_text("gama = 0.99")
    with pytest.raises(ValueError, match="Did you mean 'gamma'"):
        train(out=copy_of_run, resume=True)


def test_a_config_may_state_its_format(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text("format_version = 1\ntau = 0.1")
    assert read_settings(file) == {"tau": 0.1}
    for version, words in ("2", "format 2, which is newer"), ("'2'", "whole number"):
        file.write_text(f"format_version = {version}\ndropout = 0.1")
        with pytest.raises(ValueError, match=words):
            read_settings(file)


def test_a_full_disk_keeps_the_last_good_checkpoint(copy_of_run):
    before = latest(copy_of_run)

    def leave_too_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), len(before)))

    result = td3(
        "train", "--out", copy_of_run, "--resume", "--steps", 500, preexec_fn=leave_too_little_room
    )
    assert (result.returncode, "last good checkpoint is kept" in result.stderr) == (2, True)
    assert latest(copy_of_run) == before
    assert {path.name for path in copy_of_run.glob(".*")} <= {".lock"}
    train(out=copy_of_run, resume=True, steps=450)
    assert [row["step"] for row in read_metrics(copy_of_run)] == [100, 200, 300, 400, 450]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_a_second_writer_is_refused(tmp_path, number, status):
    command = [TD3, "train", "Pendulum-v1", "--out", tmp_path / "run", *SMALL_FLAGS]
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs ignore it)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=reset) as process:
        try:
            next(line for line in process.stderr if "return" in line)
            with pytest.raises(ValueError, match="another process"):
                train(out=tmp_path / "run", resume=True)
            time.sleep(0.1)
            process.send_signal(number)
            assert process.wait(120) == status
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    steps = Agent.load(tmp_path / "run").steps
    assert steps >= 200
    train(out=tmp_path / "run", resume=True, steps=steps + 30)
    train("Pendulum-v1", out=tmp_path / "whole", steps=steps + 30, **SMALL)
    assert latest(tmp_path / "run") == latest(tmp_path / "whole")


# Forks a run for each number, and kills it at that file operation. The file being written is first
# cut in half, as a kill within the write would leave it.
KILLER = """
import itertools, json, os, pathlib, signal, sys, torch._dynamo
from td3_train import train

def run(folder, fatal):
    count = itertools.count()
    def watch(event, arguments):
        is_file = event in ("open", "os.rename")
        ours = is_file and os.path.realpath(str(arguments[0])).startswith(folder)
        if ours and next(count) == fatal:
            for partial in pathlib.Path(folder).glob("**/.*.partial"):
                os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(watch)
    train("Pendulum-v1", out=folder, progress=False, **json.loads(sys.argv[2]))

for fatal in itertools.count():
    if (child := os.fork()) == 0:
        run(f"{sys.argv[1]}/{fatal}", fatal)
        os._exit(0)
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        break
print(fatal)
"""


@pytest.mark.filterwarnings("ignore:this actor is untrained")
def test_kill_9_at_any_file_operation_leaves_a_run_that_resumes_and_exports(tmp_path):
    settings = SMALL | {
        "steps": 24,
        "warmup_steps": 4,
        "eval_every": 12,
        "checkpoint_every": 16,
        "eval_max_steps": 5,
    }
    count = int(
        subprocess.check_output(
            [sys.executable, "-W", "ignore", "-c", KILLER, tmp_path, json.dumps(settings)]
        )
    )
    whole, resumed = tmp_path / str(count), 0
    for folder in (tmp_path / str(fatal) for fatal in range(count)):
        exists = (folder / "latest.safetensors").exists()
        resumed += exists
        assert (
            exists or not resumed
        )  # before its first checkpoint there is no run, and it starts anew
        if exists:
            assert (
                Policy(export(folder, folder / "p.onnx", checkpoint="latest")).backend == "native"
            )
        with warnings.catch_warnings(action="ignore"):
            train("Pendulum-v1", out=folder, resume=exists, **settings)
        assert latest(folder) == latest(whole)
        assert [row["step"] for row in read_metrics(folder)] == [12, 24]
        assert not list(folder.glob("**/.*.partial"))
    assert resumed > 20


def test_every_data_file_is_read_and_none_twice(short_run, tmp_path, command):
    for name, start in {"a": 100, "b": 200, "c": 300, "copy of a": 100}.items():
        obs, zeros = start + np.arange(5), np.zeros(5)
        np.savez(
            tmp_path / name, obs=obs, next_obs=obs + 1, action=zeros, reward=zeros, terminated=zeros
        )
    start = (
        "train",
        f"{TOY_ENVS}:Clock",
        "--out",
        "run",
        *SMALL_FLAGS,
        "--data",
        "a.npz",
        "--data",
        "b.npz",
    )
    assert command(*start, "--steps", 60)[0] == 0
    (tmp_path / "b.npz").unlink()
    assert (
        command(*start, "--resume", "--steps", 70, "--data", "c.npz", "--data", "copy of a.npz")[0]
        == 0
    )
    logged = [obs for (obs,) in stored(Agent.load("run"), "obs")[0] if obs >= 100]
    assert logged == [start + i for start in (100, 200, 300) for i in range(5)]


def test_a_wrong_argument_is_not_blamed_on_the_checkpoint(copy_of_run, policy_file):
    assert train(out=copy_of_run, resume=True, steps=410, eval_env="Pendulum-v1").agent.steps == 410
    with pytest.raises(ValueError, match="eval_env must be a name, a function or a gymnasium env"):
        train(out=copy_of_run, resume=True, eval_env=3)
    with pytest.raises(ValueError, match="the env's observations are 2"):
        train(out=copy_of_run, resume=True, eval_env="MountainCarContinuous-v0")
    with pytest.raises(CheckpointError, match=r"is no checkpoint.*td3_serve\.Policy"):
        Agent.load(policy_file)
