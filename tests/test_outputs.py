"""A command replaces only td3's own earlier output, and leaves it whole on a failure."""

import os
import shutil
import signal
import stat
import subprocess
import threading
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from agents import SMALL_FLAGS
from graphs import nodes_of, normal, onnx_model, saved
from matplotlib.figure import Figure
from programs import TD3

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_train import export

STORED = Path(__file__).parent / "compatibility/version1"


@pytest.fixture
def replay(command, policy_file):
    np.savetxt("log.csv", normal(30, 3) / 3, "%.9g", ",", header="cos,sin,speed", comments="")
    return lambda *options: command("replay", policy_file, "log.csv", *options)


@pytest.fixture
def write(command, replay, run, policy_file):
    """Runs a command with an option that names an output."""
    short = "--episodes", 1, "--max-steps", 3
    ways = {
        "replay -o": lambda *more: replay("-o", *more),
        "replay --plot": lambda *more: replay("--plot", *more),
        "plot": lambda *more: command("plot", run.path, "-o", *more),
        "eval": lambda *more: command("eval", policy_file, *short, "--video", *more),
    }
    return lambda way, *more: ways[way](*more)


def assert_refused(result, words):
    status, _, error = result
    assert (status, words in error) == (2, True), error


def as_a_copy(name):
    """With its content alone, as after git or a download."""
    data = Path(name).read_bytes()
    Path(name).unlink()
    Path(name).write_bytes(data)


@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("replay -o", "a.csv"),
        ("replay --plot", "a.png"),
        *(("plot", f"a.{kind}") for kind in ("svg", "pdf")),
        *(("eval", f"a.{kind}") for kind in ("mp4", "webm", "gif")),
    ],
)
def test_a_users_file_needs_force_and_an_earlier_output_does_not(write, way, name):
    Path(name).write_text("mine")
    assert_refused(write(way, name), "--force")
    assert Path(name).read_text() == "mine"
    assert write(way, name, "--force")[0] == 0
    as_a_copy(name)
    assert write(way, name)[0] == 0
    assert not list(Path().glob(".*"))


FOREIGN = {
    "another log": lambda path: shutil.copy("log.csv", path),
    "logged actions": lambda path: path.write_text("torque\n0.1\n0.25\n"),
    "actions with a note": lambda path: path.write_text("torque\n0.5\n# the good run\n"),
    "a recording": lambda path: shutil.copy(STORED / "steps.td3rec", path),
    "a checkpoint": lambda path: shutil.copy(STORED / "run/best.safetensors", path),
    "a policy": lambda path: shutil.copy(STORED / "policy.onnx", path),
    "metrics": lambda path: shutil.copy(STORED / "run/metrics.csv", path),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_actions_replace_no_file_of_another_kind(replay, kind):
    FOREIGN[kind](path := Path("old.csv"))
    before = path.read_bytes()
    assert_refused(replay("-o", path), "overwrite old.csv")
    assert path.read_bytes() == before


@pytest.mark.parametrize("text", ["", "torque\n0.100000001\nnan\n", "action.0,action.1\n1,-2\n"])
def test_an_empty_file_and_actions_of_the_first_release_are_replaced(replay, text):
    Path("a.csv").write_text(text)
    assert replay("-o", "a.csv")[0] == 0
    assert len(Path("a.csv").read_text().split()) == 31


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_kept_under_any_name(replay, link):
    link("log.csv", "other.csv")
    before = Path("log.csv").read_bytes()
    for name in ("log.csv", "other.csv", "./sub/../log.csv"):
        Path("sub").mkdir(exist_ok=True)
        assert_refused(replay("-o", name), "an input")
    assert Path("log.csv").read_bytes() == before


def test_each_kind_knows_its_own_files_from_others(tmp_path, policy_file):
    for name in ("policy.onnx", "policy.pt"):
        Output(shutil.copy(STORED / name, tmp_path), "policy").write(b"new")
        assert (tmp_path / name).read_bytes() == b"new"
    Output(export(policy_file, tmp_path / "own.h"), "header")

    saved(onnx_model(nodes_of("y = Neg x"), {"x": [1, 2]}, {"y": None}), tmp_path / "foreign.onnx")
    (tmp_path / "hand.h").write_text("/* mine */\n")
    Figure().savefig(tmp_path / "mine.png")
    Output(tmp_path / "own.pdf", "plot").write_figure(Figure(), 10)
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.5\n" + (tmp_path / "own.pdf").read_bytes())
    foreign = {
        "foreign.onnx": "policy",
        "hand.h": "header",
        "mine.png": "plot",
        "paper.pdf": "plot",
    }
    for name, kind in foreign.items():
        with pytest.raises(UsageError, match="--force"):
            Output(tmp_path / name, kind)


def test_a_spec_is_the_users_once_it_is_edited(tmp_path):
    for text in (b"period = 1\n", b"period = 2\n"):
        Output(path := tmp_path / "a.toml", "spec").write(text)
    assert path.read_text().startswith("# Written by td3 import")
    path.write_text(path.read_text().replace("= 2", "= 3"))
    with pytest.raises(UsageError, match="--force"):
        Output(path, "spec")


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(replay, exists):
    Path("store").mkdir()
    if exists:
        Path("store/a.csv").write_text("torque\n1\n")
    os.symlink("store/a.csv", "link.csv")
    assert replay("-o", "link.csv")[0] == 0
    assert (Path("link.csv").is_symlink(), len(Path("store/a.csv").read_text().split())) == (1, 31)


@pytest.mark.parametrize(
    ("way", "name", "start"), [("replay -o", "pipe", b"torque\n"), ("eval", "pipe.mp4", b"\0\0\0")]
)
def test_a_pipe_is_written_through(write, way, name, start):
    os.mkfifo(name)
    received = []
    reader = threading.Thread(target=lambda: received.append(Path(name).read_bytes()), daemon=True)
    reader.start()
    assert write(way, name)[0] == 0
    reader.join()
    assert (Path(name).is_fifo(), received[0].startswith(start)) == (True, True)


def test_a_device_is_written_through(replay):
    terminal, device = os.openpty()
    try:
        assert replay("-o", os.ttyname(device))[0] == 0
        assert os.read(terminal, 6) == b"torque"
    finally:
        os.close(terminal)
        os.close(device)


def test_actions_on_standard_output_are_appended_and_alone(replay, policy_file):
    Path("all.csv").write_text("earlier\n")
    with open("all.csv", "a") as out:
        command = [TD3, "replay", policy_file, "log.csv", "-o", "/dev/stdout"]
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, check=True)
    lines = Path("all.csv").read_text().splitlines()
    assert (lines[:2], len(lines), "Replayed" in done.stderr) == (["earlier", "torque"], 32, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *((["-o", f"a.{kind}"], "must end in .csv") for kind in ("mcap", "npy", "tsv", "csv.gz")),
        (["-o", "a.png", "--plot", "a.png"], "must end in .csv"),
        (["-o", "a", "--plot", "to-a.png"], "the same file"),
        (["-o", "to-mcap.csv"], "another format"),
        (["--plot", "a.csv"], "must end in .png"),
        (["-o", "."], "is a folder"),
        (["-o", "log.csv/a.csv"], "log.csv is not a folder"),
        (["-o", "loop.csv"], "symbolic links"),
    ],
)
def test_a_name_that_cannot_be_written_is_refused_also_with_force(replay, options, words):
    for target, name in (("a", "to-a.png"), ("a.mcap", "to-mcap.csv"), ("loop.csv", "loop.csv")):
        os.symlink(target, name)
    before = os.listdir()
    assert_refused(replay(*options, "--force"), words)
    assert os.listdir() == before


def test_permissions_are_kept_and_a_read_only_file_needs_force(replay):
    replay("-o", "a.csv")
    for mode, options in ((0o600, []), (0o664, []), (0o444, ["--force"])):
        os.chmod("a.csv", mode)
        assert replay("-o", "a.csv", *options)[0] == 0
        assert stat.S_IMODE(os.stat("a.csv").st_mode) == mode
    assert_refused(replay("-o", "a.csv"), "read-only")


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    output = Output(tmp_path / "a.onnx", "policy")
    output.path.write_text("mine")
    with pytest.raises(UsageError, match="overwrite"):
        output.write(b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_plot_that_fails_leaves_the_old_actions_too(replay, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    Path("a.csv").write_text("torque\n1\n")
    monkeypatch.setattr(Figure, "savefig", fail)
    assert_refused(replay("-o", "a.csv", "--plot", "p.png"), "p.png: No space left")
    assert (Path("a.csv").read_text(), sorted(os.listdir())) == (
        "torque\n1\n",
        ["a.csv", "log.csv"],
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.webm", "v.gif"])
@pytest.mark.parametrize("prelude", ["trap '' XFSZ", ":"], ids=["an error", "a signal"])
def test_a_video_on_a_full_disk_fails_and_the_old_one_stays(write, monkeypatch, name, prelude):
    """A limit on the size of ffmpeg's files stands for the disk."""
    real = imageio_ffmpeg.get_ffmpeg_exe()
    Path("ffmpeg").write_text(f'#!/bin/sh\n{prelude}; ulimit -c 0; ulimit -f 1; exec "{real}" "$@"')
    os.chmod("ffmpeg", 0o755)
    Path(name).write_text("the old one")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", os.path.abspath("ffmpeg"))
    assert_refused(write("eval", name, "--force"), "File ")
    assert (Path(name).read_text(), list(Path().glob(".*"))) == ("the old one", [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_output_and_no_partial_file(replay, policy_file, number):
    Path("a.csv").write_text("torque\n1\n")
    command = [TD3, "replay", policy_file, "/dev/stdin", "-o", "a.csv"]

    def as_in_a_terminal():
        signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=as_in_a_terminal) as process:
        process.stdin.write(b"0.5,0.5,0.5\n" * 100_000)  # more than a pipe holds
        assert list(Path().glob(".a.csv.*"))
        process.send_signal(number)
        assert process.wait(60) == -number
    assert (Path("a.csv").read_text(), list(Path().glob(".*"))) == ("torque\n1\n", [])


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["train", "Pendulum-v1"], "versions.json"),
        (["train", "Pendulum-v1"], "metrics.csv"),
        (["train", "Pendulum-v1"], "config.toml"),
        (["demo"], "policy.onnx"),
        *(
            (["sweep", "Pendulum-v1"], name)
            for name in ("summary.csv", "trials.csv", "summary.png")
        ),
    ],
)
def test_a_new_run_or_sweep_overwrites_nothing_in_its_folder(command, arguments, name):
    Path(name).write_text("mine")
    assert_refused(command(*arguments, "--steps", 10, "--out", "."), "")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_a_run_clears_away_only_its_own_leftovers(command):
    for name in (".tmp_notes", ".thesis.partial", ".metrics.csv.123.partial"):
        Path(name).write_text("text")
    assert command("train", "Pendulum-v1", "--steps", 60, "--out", ".", *SMALL_FLAGS)[0] == 0
    assert {path.name for path in Path().glob(".[tm]*")} == {".tmp_notes", ".thesis.partial"}
