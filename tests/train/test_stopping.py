"""However a run stops, it is saved, and its status tells that from a finished one."""

import inspect
import multiprocessing
import os
import pty
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU

import pytest
import stopping_envs
from agents import SMALL, SMALL_FLAGS
from stopping_envs import Plant
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from td3_train import Agent, TrainingError, train
from td3_train._run import loop, watchdog
from td3_train._run.metrics import read_metrics

ENVS = stopping_envs.__file__
PLANT, SUBPROCESSES = f"{ENVS}:Plant", f"{ENVS}:in_subprocesses"
START = ("--out", "run", *SMALL_FLAGS, "--set", "eval_every=100")
SETTINGS = SMALL | {"eval_every": 100, "progress": False}
FOREVER = 600

pytestmark = pytest.mark.filterwarnings(
    "ignore:the (actor is untrained|untrained actor|env's state)"
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def program(folder, arguments, plan, patience, ignored, output, prepare):
    """`td3` as the leader of a process group, like a shell's job."""
    from td3_serve._cli.main import main

    os.setsid()
    os.chdir(folder)
    for number in (SIGHUP, SIGINT, SIGQUIT, SIGTERM):
        usual = signal.default_int_handler if number == SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in ignored else usual)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    os.environ |= {"PLANT": plan, "TERM": "xterm"}
    # Only what is meant to hang gets little time, since a busy machine is slow at anything.
    hangs_for_good = re.search(r"swallow\b|hang_\w+|close 1 hang", plan) and arguments[1] == PLANT
    watchdog.STEP_PATIENCE, watchdog.UNWIND_PATIENCE = patience, 0.3 if hangs_for_good else 30
    watchdog.GIL_PATIENCE = 0.3 if "gil" in plan else FOREVER
    prepare()
    sys.argv = ["td3", *map(str, arguments)]
    main()


class Job:
    """Forked from a process that has imported torch, which takes longer than any of these runs."""

    def __init__(self, *arguments, plan, patience, ignored, output, prepare):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            [
                "td3_train._run.train",
                "td3_train._cli",
                "torch._dynamo",
                "pytest",
                "tensorboard.backend.event_processing.event_accumulator",
            ]
        )
        self.log = Path("log").absolute()
        with Connection(output or os.open(self.log, os.O_WRONLY | os.O_CREAT)) as stream:
            given = Path.cwd(), arguments, plan, patience, ignored, stream, prepare
            self.process = context.Process(target=program, args=given)
            self.process.start()

    def at(self, deed):
        until(lambda: Path(deed).exists() or not self.process.is_alive())
        assert Path(deed).exists(), self.log.read_text()
        return self

    def send(self, number):
        os.killpg(self.process.pid, number)
        return self

    def status(self):
        self.process.join(60)
        assert not self.log.exists() or "Traceback" not in self.log.read_text()
        return self.process.exitcode


@pytest.fixture
def start():
    jobs = []

    def start(plan, *more, env=PLANT, patience=0.3, ignored=(), output=None, prepare=tuple):
        options = {"patience": patience, "ignored": ignored, "output": output, "prepare": prepare}
        jobs.append(Job("train", env, *START, *more, plan=plan, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        if job.process.is_alive():
            with suppress(ProcessLookupError):
                job.send(signal.SIGKILL)


def saved_steps(folder="run"):
    """It also has to go on from there."""
    steps = Agent.load(folder).steps
    os.environ.pop("PLANT", None)
    shutil.copytree(folder, copy := f"{folder} resumed")
    assert train(out=copy, resume=True, steps=steps + 10).agent.steps == steps + 10
    return steps


def assert_as_if_unbroken(folder="run"):
    steps = Agent.load(folder).steps + 30
    train(out=folder, resume=True, steps=steps)
    train(PLANT, out="whole", steps=steps, **SETTINGS)
    ours, whole = (Path(each, "latest.safetensors").read_bytes() for each in (folder, "whole"))
    assert ours == whole


def line_of(deed):
    return f"({ENVS}, line {inspect.getsourcelines(getattr(stopping_envs, deed))[1] + 1})"


def the_error(errors):
    (error,) = (line for line in errors.splitlines() if line.startswith("error"))
    assert "Traceback" not in errors
    return error


@pytest.mark.parametrize("deed", ["leave", "leave_with_a_status", "leave_with_words", "interrupt"])
@pytest.mark.parametrize(
    ("when", "steps"), [("step 70", 69), ("reset 3", 50), ("judge 5", 100), ("close 1", 110)]
)
def test_an_env_that_exits_is_an_error_with_its_line(command, monkeypatch, when, deed, steps):
    monkeypatch.setenv("PLANT", f"{when} {deed}")
    status, _, errors = command("train", PLANT, *START, "--steps", 110)
    assert (status, line_of(deed) in the_error(errors)) == (2, True)
    assert Path("closed").exists()
    assert saved_steps() == steps


@pytest.mark.parametrize("deed", ["leave", "interrupt"])
def test_an_env_that_exits_as_it_is_made_starts_no_run(command, monkeypatch, deed):
    monkeypatch.setenv("PLANT", f"make 1 {deed}")
    status, _, errors = command("train", PLANT, *START)
    assert (status, line_of(deed) in the_error(errors)) == (2, True)
    assert not Path("run").exists()


def test_a_failure_to_close_does_not_hide_the_first_one(command, monkeypatch):
    monkeypatch.setenv("PLANT", "step 70 leave_with_words, close 1 leave")
    with (
        pytest.warns(UserWarning, match="close raised"),
        pytest.raises(TrainingError, match="valve"),
    ):
        train(PLANT, out="run", **SETTINGS)


def test_an_env_that_exits_while_its_episode_is_replayed_can_do_without(command, monkeypatch):
    train(PLANT, out="run", steps=60, **SETTINGS)
    monkeypatch.setenv("PLANT", "step 8 leave")
    resume = ("train", "--out", "run", "--resume", "--steps", 65)
    status, _, errors = command(*resume)
    assert (status, line_of("leave") in the_error(errors)) == (2, True)
    assert command(*resume, *the_error(errors).split()[-2:])[0] == 0


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        ("leave", line_of("leave")),
        ("leave_with_a_status", line_of("leave_with_a_status")),
        ("die", "ended by signal 9"),
        ("vanish", "exited with status 0"),
    ],
    ids=["exit", "raise", "killed", "vanished"],
)
def test_a_subprocess_that_ends_is_named(start, deed, words):
    job = start(f"step 40 {deed}", env=SUBPROCESSES)
    assert job.status() == 2
    assert words in the_error(job.log.read_text())
    assert saved_steps() == 78


def test_a_subprocess_that_exits_as_it_is_made_is_named(start):
    job = start("", env=f"{ENVS}:leaving_in_subprocesses")
    assert job.status() == 2
    assert line_of("leave") in the_error(job.log.read_text())


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt, SystemExit])
def test_a_callback_that_raises_leaves_the_run_saved(kind):
    def callback(progress):
        if progress.step == 70:
            raise kind

    with pytest.raises(TrainingError if kind is SystemExit else kind, match="saved at step 70"):
        train(PLANT, out="run", callback=callback, **SETTINGS)
    assert_as_if_unbroken()


@pytest.mark.parametrize("number", [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU])
def test_a_signal_lets_a_slow_step_finish(start, number):
    job = start("step 70 wait_for_go", patience=FOREVER).at("wait_for_go").send(number)
    time.sleep(0.1)
    Path("go").touch()
    assert job.status() == 128 + number
    assert "saved at step 70. Go on with td3 train --out run --resume" in job.log.read_text()
    assert Path("closed").exists()
    assert_as_if_unbroken()


@pytest.mark.parametrize(
    ("deed", "closes"),
    [
        ("hang", True),
        ("spin", True),
        ("swallow_once", True),
        ("swallow", False),
        ("hang_in_c", False),
        ("hang_with_the_gil", False),
    ],
)
@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
def test_one_signal_is_enough_for_an_env_that_hangs(start, deed, closes, number):
    assert start(f"step 70 {deed}").at(deed).send(number).status() == 128 + number
    assert Path("closed").exists() == closes
    assert saved_steps() == 69


@pytest.mark.parametrize("deed", ["hang", "hang_in_c"])
def test_a_hang_in_an_evaluation_costs_training_nothing(start, deed):
    assert start(f"judge 5 {deed}").at(deed).send(SIGTERM).status() == 143
    assert_as_if_unbroken()


@pytest.mark.parametrize("deed", ["hang", "swallow", "hang_with_the_gil"])
def test_one_signal_is_enough_for_an_env_that_also_hangs_in_close(start, deed):
    assert start(f"step 70 spin, close 1 {deed}").at("spin").send(SIGTERM).status() == 143
    assert saved_steps() == 69


@pytest.mark.parametrize("deed", ["hang", "hang_in_c"])
def test_a_signal_ends_an_env_that_hangs_as_it_is_made(start, deed):
    assert start(f"make 1 {deed}", patience=FOREVER).at(deed).send(SIGTERM).status() == 143
    assert not Path("run").exists()


def test_an_envs_thread_does_not_keep_a_stopped_run_alive(start):
    assert start("step 70 leave_a_thread").at("leave_a_thread").send(SIGTERM).status() == 143


def test_a_second_signal_does_not_wait(start):
    job = start("step 70 hang", patience=FOREVER).at("hang").send(SIGINT)
    time.sleep(1)
    assert job.send(SIGINT).status() == 130
    assert saved_steps() == 69


def signal_within_each_save():
    write = loop.write_checkpoint

    def write_slowly(path, state, arrays):
        for number in (SIGTERM, SIGINT, SIGINT) if state["steps"] else ():
            signal.raise_signal(number)
            time.sleep(0.35)
        write(path, state, arrays)

    loop.write_checkpoint = write_slowly


def test_no_signal_breaks_into_a_save(start):
    assert start("", "--steps", 70, patience=0, prepare=signal_within_each_save).status() == 143
    assert saved_steps() == 70


@pytest.mark.parametrize(
    ("number", "deed"),
    [(SIGINT, "carry_on"), (SIGINT, "hang"), (SIGTERM, "hang"), (SIGHUP, "carry_on")],
)
def test_a_signal_that_reaches_the_subprocesses_too(start, number, deed):
    job = start(f"step 40 {deed}", env=SUBPROCESSES)
    assert job.at(deed).send(number).status() == 128 + number
    assert "error" not in job.log.read_text().lower()
    assert saved_steps() >= 78


def test_subprocesses_that_hang_end_with_the_run(start):
    job = start("step 40 hang_in_c", env=SUBPROCESSES).at("hang_in_c")
    os.kill(job.process.pid, SIGTERM)
    assert job.status() == 143
    with pytest.raises(ProcessLookupError):
        job.send(0)
    assert saved_steps() == 78


@pytest.mark.parametrize("number", [SIGINT, SIGHUP, SIGQUIT])
def test_a_signal_that_was_inherited_as_ignored_stays_so(start, number):
    job = start("step 70 wait_for_go", "--steps", 90, ignored=[number], patience=0)
    job.at("wait_for_go").send(number)
    Path("go").touch()
    assert job.status() == 0
    assert saved_steps() == 90


@pytest.mark.parametrize(
    ("when", "deed"),
    [
        ("make 1", "handle_signals"),
        ("reset 3", "handle_signals"),
        ("step 65", "handle_signals"),
        ("make 1", "ignore_signals"),
        ("reset 3", "reset_handlers"),
    ],
)
def test_an_envs_own_handler_changes_neither_the_save_nor_the_status(start, when, deed):
    job = start(f"{when} {deed}, step 70 hang")
    assert job.at("hang").send(SIGINT).status() == 130
    assert Path("handled").exists() == (deed == "handle_signals")
    assert saved_steps() == 69


def test_a_programs_own_handlers_keep_their_meaning():
    heard = []

    def send(progress):
        if number := {60: SIGUSR1, 70: SIGTERM}.get(progress.step):
            signal.raise_signal(number)

    before = {n: signal.signal(n, lambda n, _: heard.append(n)) for n in (SIGUSR1, SIGTERM)}
    try:
        assert train(PLANT, out="run", callback=send, **SETTINGS).agent.steps == 70
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert heard == [SIGUSR1, SIGTERM]


@pytest.mark.parametrize("open_output", [pty.openpty, os.pipe])
@pytest.mark.parametrize("number", [SIGHUP, None])
def test_a_run_needs_nobody_to_read_its_output(start, open_output, number):
    ours, theirs = open_output()
    talks = ("--set", "env_kwargs.talks=true", "--steps", 120)
    job = start("step 10 wait_for_go", *talks, output=theirs, patience=FOREVER).at("wait_for_go")
    os.close(ours)
    if number:
        job.send(number)
        time.sleep(0.1)
    Path("go").touch()
    assert job.status() == (129 if number else 0)
    assert saved_steps() == (10 if number else 120)


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def train_and_meanwhile(change, at=150):
    def callback(progress):
        if progress.step == at:
            change()

    return train(PLANT, out="runs/run", steps=230, callback=callback, **SETTINGS)


def assert_whole(folder):
    whole = train(PLANT, out="whole", steps=230, **SETTINGS).path
    ours, theirs = contents(folder), contents(whole)
    assert ours.keys() == theirs.keys()
    for name in ("latest.safetensors", "best.safetensors", "config.toml", "versions.json"):
        assert ours[name] == theirs[name]
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("eval_return")
    assert (
        [row["step"] for row in read_metrics(folder)] == [e.step for e in events] == [100, 200, 230]
    )


@pytest.mark.filterwarnings("ignore:the run's folder was deleted")
@pytest.mark.parametrize(
    ("take_away", "place"),
    [
        (lambda: os.rename("runs/run", "moved"), "moved"),
        (lambda: os.rename("runs", "old"), "old/run"),
        (lambda: shutil.rmtree("runs/run"), "runs/run-2"),
    ],
)
def test_a_run_whose_name_is_taken_leaves_the_other_alone(take_away, place):
    other = {}

    def replace():
        take_away()
        train(PLANT, out="runs/run", steps=60, seed=1, **SETTINGS)
        other.update(contents("runs/run"))

    run = train_and_meanwhile(replace)
    assert contents("runs/run") == other
    assert run.path == Path(place).absolute()
    assert_whole(run.path)


def test_a_moved_run_is_still_locked():
    def move():
        os.rename("runs/run", "moved")
        with pytest.raises(ValueError, match="another process is training in moved"):
            train(out="moved", resume=True)

    train_and_meanwhile(move)
    assert not Path("runs/run").exists()


@pytest.mark.filterwarnings("ignore:the run's folder was deleted")
@pytest.mark.parametrize("at", [150, 230])
@pytest.mark.parametrize("deleted", ["runs", "runs/run", "runs/run/[!.]*", "runs/run/.lock"])
def test_what_is_deleted_of_a_live_run_is_written_again(deleted, at):
    def delete():
        for path in list(Path().glob(deleted)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    run = train_and_meanwhile(delete, at)
    assert run.path == Path("runs/run")
    assert_whole(run.path)


@pytest.mark.parametrize("when", ["make 1", "step 70"])
def test_an_env_may_change_the_working_folder(monkeypatch, tmp_path, when):
    monkeypatch.setenv("PLANT", f"{when} change_folder")
    train(PLANT, out="run", steps=100, **SETTINGS)
    os.chdir(tmp_path)
    run = train(out="run", resume=True, steps=230)
    assert run.path == tmp_path / "run"
    assert not list(tmp_path.glob("elsewhere/**/run"))
    assert_whole(run.path)


@pytest.mark.parametrize("executor", ["auto", "torch"])
@pytest.mark.parametrize("rate", ["actor_lr", "critic_lr"])
def test_after_divergence_the_message_leads_on_from_the_last_good_checkpoint(
    command, rate, executor
):
    train(Plant, out="run", steps=80, executor=executor, **SETTINGS | {"actor_hidden": [8, 8]})
    good = Path("run/latest.safetensors").read_bytes()
    status, _, errors = command(
        "train", PLANT, "--out", "run", "--resume", "--steps", 150, "--set", f"{rate}=1e30"
    )
    assert (status, "checkpoint, of step 80, is kept" in the_error(errors)) == (2, True)
    assert Path("run/latest.safetensors").read_bytes() == good
    advice = re.search("td3 (train .*)", the_error(errors))[1].replace("RATE", "1e-4")
    assert command(*advice.split())[0] == 0
