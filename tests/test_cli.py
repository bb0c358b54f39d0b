import contextlib
import json
import os
import pty
import subprocess

import numpy as np
import onnx
import pytest
import torch
from agents import SMALL_FLAGS, TOY_ENVS
from graphs import nodes_of, onnx_model, saved
from programs import TD3, td3


def assert_one_message(result, words):
    status, out, error = result
    assert (status, out, len(error.splitlines())) == (2, "", 1), error
    assert words in error


def test_train_export_inspect_eval_bench_and_plot(command, tmp_path):
    folder = "runs/Pendulum-v1-td3-seed3"
    status, out, error = command("train", "Pendulum-v1", "--steps", 200, "--seed", 3, *SMALL_FLAGS)
    assert (status, out.startswith(f"{folder}: 200 steps"), "step 200/200: return" in error) == (
        0,
        True,
        True,
    )
    assert (
        "at step 200 of 210"
        in command("train", "Pendulum-v1", "--steps", 210, "--seed", 3, "--resume")[2]
    )
    assert "best checkpoint" in command("export", folder, "-o", "p.onnx")[2]

    summary = json.loads(command("inspect", "p.onnx", "--json")[1])
    assert (summary["backend"], summary["layers"][0]) == ("native", "Dense 3 -> 16, Relu")
    assert (summary["contract"]["action_high"], summary["contract"]["period"]) == ([2], 0.05)
    assert "0.05 s" in command("inspect", "p.onnx")[1]

    for source in (folder, "p.onnx"):
        report = json.loads(command("eval", source, "--episodes", 2, "--json")[1])
        assert report["mean_return"] == pytest.approx(np.mean(report["returns"]))

    report = json.loads(command("bench", "p.onnx", "--steps", 300, "--json")[1])
    for name in ("td3", "onnxruntime"):
        assert 0 < report[name]["median_us"] <= report[name]["p99_us"] <= report[name]["max_us"]

    assert command("plot", folder)[0] == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_what_an_env_prints_stays_out_of_the_json(command):
    command("train", f"{TOY_ENVS}:chatty", "--steps", 60, "--out", "run", *SMALL_FLAGS)
    assert json.loads(command("eval", "run", "--json")[1])["mean_return"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "Pendulm-v1"], "Did you mean 'Pendulum-v1'?"),
        (["train", "CartPole-v1"], "discrete"),
        (["train"], "name an env"),
        (["train", "Pendulum-v1", "--steps", "0"], "steps cannot be 0"),
        (["train", "Pendulum-v1", "--config", "no.toml"], "no.toml: No such file"),
        (["train", "Pendulum-v1", "--set", "resume=true"], "no setting 'resume'"),
        (["train", "Pendulum-v1", "--out", "gone", "--resume"], "gone does not exist"),
        (["train", "Pendulum-v1", "--device", f"cuda:{torch.cuda.device_count()}"], "is not there"),
        (["export", "gone", "-o", "p.onnx"], "gone does not exist"),
        (["export", ".", "-o", "p.onnx"], "holds no run"),
        (["export", ".", "-o", "p.txt"], "must end in"),
        (["eval", "gone"], "gone does not exist"),
        (["plot", "gone"], "gone does not exist"),
        (["inspect", "."], "td3 export"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(command, tmp_path, arguments, words):
    assert_one_message(command(*arguments), words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["inspect", "eval", "bench", "serve", "export"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (
            lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n",
            "git lfs pull",
        ),
    ],
)
def test_a_file_that_is_no_policy_gives_one_message(
    command, policy_file, tmp_path, name, content, words
):
    (tmp_path / "p.onnx").write_bytes(content(policy_file.read_bytes()))
    assert_one_message(
        command(name, "p.onnx", *(["-o", "q.pt"] if name == "export" else [])), words
    )


def test_import_says_what_it_was_given_and_what_stays_unbounded(command, tmp_path):
    (tmp_path / "run.td3rec").write_bytes(b"TD3REC\r\n" + bytes(60))
    assert_one_message(command("import", "run.td3rec", "-o", "p.onnx"), "it is a recording")
    saved(onnx_model(nodes_of("a = Neg x", "y = Abs a"), {"x": [1, 2]}, {"y": None}), "m.onnx")
    assert "unbounded" in command("import", "m.onnx", "-o", "p.onnx")[2]
    assert "unbounded" not in command("import", "m.onnx", "-o", "p.onnx", "--bounds", "0:1")[2]
    # ONNX Runtime 1.18 refuses some graphs whose nodes lack names.
    names = [node.name for node in onnx.load("p.onnx").graph.node]
    assert len(set(names) - {""}) == len(names) > 2


def test_the_installed_command_exits_with_status_2(tmp_path):
    result = td3("inspect", "gone.onnx", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "error: gone.onnx: there is no such file\n")


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [TD3, "train", "Pendulum-v1", "--steps", "60", "--out", tmp_path, *SMALL_FLAGS]
    shown = b""
    with subprocess.Popen(
        arguments, stderr=theirs, env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that a terminal has ended
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    assert "━" in shown.decode()
