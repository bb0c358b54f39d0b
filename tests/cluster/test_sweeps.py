"""`td3 sweep` on real Rays: its own, and one of two nodes."""

import ipaddress
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from agents import SMALL, SMALL_FLAGS
from clusters import PATIENCE, started, two_nodes
from lab_envs import events
from safetensors.numpy import load_file

from td3_serve import Policy
from td3_serve._shared.errors import UsageError
from td3_train import export, sweep, train
from td3_train._cluster import env_package
from td3_train._cluster.session import connected
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._evaluate.plot import curves
from td3_train._run.checkpoint import read_header
from td3_train._run.folder import LATEST
from td3_train._run.metrics import read_metrics
from td3_train._sweeps.trial import _train as train_trial


def flags(lab, **env_kwargs):
    env_kwargs["log"] = lab.parent / "log"
    sets = [word for k, v in env_kwargs.items() for word in ("--set", f"env_kwargs.{k}={v}")]
    return [*SMALL_FLAGS, *sets, "--set", "checkpoint_every=100", "--steps", 300, "--json"]


def finished(folder):
    file = folder / "sweep.json"
    outcomes = json.loads(file.read_text())["outcomes"] if file.exists() else {}
    return [name for name, outcome in outcomes.items() if outcome["returns"]]


def described(processes):
    """Those that are still there: Ray ends idle workers at any time."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield process.as_dict(["name", "cmdline", "environ"])


def assert_as_if_trained_alone(run, lab, seed, stopped_at=(), **env_kwargs):
    alone = lab.parent / f"alone-{run.name}"
    env_kwargs["log"] = str(lab.parent / "another log")
    train("arm.py:make", steps=300, seed=seed, out=alone, env_kwargs=env_kwargs, **SMALL)
    ours, theirs = (load_file(folder / "latest.safetensors") for folder in (run, alone))
    assert {name: a.tobytes() for name, a in ours.items()} == {
        n: a.tobytes() for n, a in theirs.items()
    }
    steps = [[row["step"] for row in read_metrics(folder)] for folder in (run, alone)]
    assert steps[0] == sorted([*stopped_at, *steps[1]])


def test_a_local_sweep_survives_an_interrupt_and_a_failure(lab, monkeypatch):
    monkeypatch.chdir(lab)
    out, log, errors = lab / "out", lab.parent / "log", lab.parent / "errors"
    grid = ["--grid", "env_kwargs.wait_at=none,250", "--grid", "env_kwargs.pay=nothing,2"]
    command = ["sweep", "arm.py:make", *flags(lab), *grid, "--seeds", 1, "--out", "out"]
    with started(*command, log=errors) as process:
        process.until(lambda: events(log, "wait") and "[3/4]" in errors.read_text())
        family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
        pids = {each.pid for each in family}
        sockets = [each for each in psutil.net_connections() if each.pid in pids]
        addresses = {a.ip.removeprefix("::ffff:") for s in sockets for a in (s.laddr, s.raddr) if a}
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
        seen = list(described(family))
        (raylet,) = [each for each in seen if each["name"] == "raylet"]
        assert raylet["environ"]["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not any("UsageStatsHead" in " ".join(each["cmdline"] or ()) for each in seen)
        for each in family:  # as systemd and SLURM do
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        assert process.wait(PATIENCE) == 143
    assert not psutil.wait_procs(family, PATIENCE)[1]
    assert "--resume" in errors.read_text()
    assert not any(noise in errors.read_text() for noise in ("Traceback", "SIGTERM", "\x1b"))
    (done,), (hung,) = finished(out), out.glob("3-*")
    assert read_header(hung / LATEST)[0] == 249
    untouched = (out / done / "latest.safetensors").stat().st_mtime_ns

    (lab.parent / "go").touch()
    with started("sweep", "--out", "out", "--resume", "--json", log=errors) as process:
        report = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert process.returncode == 0
    assert (out / done / "latest.safetensors").stat().st_mtime_ns == untouched
    assert [row["iqm"] for row in report["ranking"]] == [20, 20, None, None]
    assert "the motor is hot" in report["trials"][-1]["error"]
    assert {event["threads"] for event in events(log, "reset")} == {"1"}
    assert_as_if_trained_alone(out / done, lab, 0, pay=2)
    assert Policy(export(report["best_run"], lab / "policy.onnx")).contract.observation_size == 3


def test_a_killed_node_loses_no_finished_trial_and_the_rest_resume(lab, monkeypatch):
    monkeypatch.chdir(lab)
    out, log, errors = lab.parent / "out", lab.parent / "log", lab.parent / "errors"
    with two_nodes(lab.parent) as (address, environment, kill):
        grid = ["--grid", "env_kwargs.wait_at=none,250", "--seeds", 2, "--address", address]
        command = ["sweep", "arm.py:make", *flags(lab), *grid, "--out", out]
        with started(*command, log=errors, env=environment) as process:
            process.until(lambda: len(events(log, "wait")) == 2 and len(finished(out)) == 2)
            homes = {Path(event["file"]).parent for event in events(log, "wait")}
            assert len(homes - {lab}) == 1
            kept = {name: (out / name / "metrics.csv").read_bytes() for name in finished(out)}
            before = len(events(log, "reset"))
            kill()
            (lab.parent / "go").touch()
            report = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert [trial["return"] for trial in report["trials"]] == [10] * 4
    assert kept == {name: (out / name / "metrics.csv").read_bytes() for name in kept}
    # One goes on from step 250 and the other from 200, in episodes of ten, and each is evaluated.
    assert len(events(log, "reset")) - before == 5 + 10 + 2

    runs = [out / trial["run"] for trial in report["trials"]]
    assert sorted(path for path in out.iterdir() if path.is_dir()) == sorted(runs)
    assert [curve.runs for curve in curves(runs)] == [2, 2]
    for run, trial in zip(runs, report["trials"], strict=True):
        assert_as_if_trained_alone(run, lab, trial["seed"])
        assert evaluate(run, episodes=1)["mean_return"] == 10
        assert train(out=run, resume=True, steps=310).agent.steps == 310


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_early_stopping_and_lost_processes(lab, monkeypatch):
    monkeypatch.chdir(lab)
    log, out = lab.parent / "log", lab / "out"
    options = SMALL | {"env_kwargs": {"log": str(log), "dies_at": 60}, "steps": 250, "out": out}
    with connected(None):
        with pytest.raises(UsageError, match="needs 1000 CPUs"):
            sweep("arm.py:make", cpus=1000, **options)
        with pytest.raises(UsageError, match="no env file"):
            sweep("leg.py:make", **options)
        grid = {"env_kwargs.pay": [1, 3]}
        found = sweep("arm.py:make", seeds=2, grid=grid, stop_early=True, cpus=1, **options)
        assert len(events(log, "death")) == 2
        before = log.read_bytes()
        assert sweep(out=out, resume=True) == found
        assert log.read_bytes() == before
    ranking = [(row["iqm"], row["steps"], row["note"]) for row in found.ranking]
    assert ranking == [(30, 250, ""), (10, 100, "stopped early")]
    assert train(out=out / found.trials[-1]["run"], resume=True).agent.steps == 250
    with pytest.raises(UsageError, match="is a sweep"):
        export(out, lab / "policy.onnx")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_trial_has_a_process_of_its_own(lab, monkeypatch, recwarn):
    monkeypatch.chdir(lab)
    log = lab.parent / "log"
    runs = ["first", "exits in step", "exits in reset", "exits in make", "last"]
    options = SMALL | {"env_kwargs": {"log": str(log)}, "steps": 60, "out": lab / "out"}
    with connected(None):
        in_turn = {"cpus": ray.cluster_resources()["CPU"], "seeds": 1}
        found = sweep("arm.py:unruly", grid={"env_kwargs.run": runs}, **in_turn, **options)
    trials = {trial["settings"]["env_kwargs.run"]: trial for trial in found.trials}
    assert [trials[run]["return"] for run in runs] == [10, None, None, None, 10]
    # An exit is an error that names its line, and is not tried again.
    processes = {event["pid"]: event["run"] for event in events(log, "made")}
    assert sorted(processes.values()) == sorted(runs)
    assert all("beside.py, line" in trials[run]["error"] for run in runs[1:4])
    assert read_header(found.path / trials["exits in step"]["run"] / LATEST)[0] == 15
    told = {str(warning.message) for warning in recwarn if "valve" in str(warning.message)}
    assert told == {f"{trials[run]['run']}: the valve sticks" for run in (*runs[:2], "last")}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_signals_to_the_process_group_save_the_step_that_was_reached(lab, monkeypatch):
    monkeypatch.chdir(lab)
    log, errors, run = lab.parent / "log", lab.parent / "errors", lab / "out" / "0-seed0"
    command = ["sweep", "arm.py:slow", *flags(lab), "--seeds", 1, "--out", "out"]

    def stop(process, number, steps):
        process.until(lambda: len(events(log, "step")) > steps)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        assert process.wait(PATIENCE) == 128 + number
        assert not psutil.wait_procs(family, PATIENCE)[1]
        return read_header(run / LATEST)[0]

    # As when an ssh connection drops: the terminal goes, and writes to it fail.
    far_end, terminal = os.openpty()
    with started(*command, log=errors, start_new_session=True, stderr=terminal) as process:
        os.close(terminal)
        process.until(lambda: events(log, "step"))
        os.close(far_end)
        saved = stop(process, signal.SIGHUP, 3)
    assert saved == events(log, "step")[-1]["steps"]

    nohup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    with started(*command, "--resume", log=errors, start_new_session=True, **nohup) as process:
        process.until(lambda: len(events(log, "step")) > 2 * saved)
        os.killpg(process.pid, signal.SIGHUP)
        saved_again = stop(process, signal.SIGINT, len(events(log, "step")) + 10)
    assert saved_again > saved + 10
    assert "Traceback" not in errors.read_text()

    (lab.parent / "go").touch()
    assert sweep(out="out", resume=True).trials[0]["return"] == 10
    assert_as_if_trained_alone(run, lab, 0, stopped_at=[saved, saved_again])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_new_trial_of_a_sweep_of_format_1_has_the_settings_of_its_others(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/version1/sweep", tmp_path / "old")
    found = sweep(out=tmp_path / "old", resume=True, seeds=2)
    old, new = (read_header(found.path / trial["run"] / LATEST)[1] for trial in found.trials)
    assert new.model_dump() == old.model_dump() | {"seed": 1}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_trial_that_was_interrupted_at_a_milestone_is_evaluated_there(tmp_path):
    def interrupt(progress):
        if progress.step == 100:
            signal.raise_signal(signal.SIGINT)

    settings = SMALL | {"env": "Pendulum-v1", "steps": 250}
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "broken", callback=interrupt, **settings)
    whole, broken = (
        train_trial(settings, 100, tmp_path / name, [], lambda: None)
        for name in ("whole", "broken")
    )
    assert broken == whole
    assert train(out=tmp_path / "broken", resume=True).agent.steps == 250


def test_only_an_envs_sources_are_sent_and_only_so_much(lab):
    for name in (".secret", ".git/x", "venv/pyvenv.cfg", "runs/a/latest.safetensors", "log.npz"):
        (lab / name).parent.mkdir(parents=True, exist_ok=True)
        (lab / name).touch()
    assert set(env_package._pack(lab, [lab / "log.npz"])) == {
        "arm.py",
        "beside.py",
        "assets/length.txt",
    }
    with (lab / "video").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(UsageError, match="a folder of its own"):
        env_package._pack(lab, [])
