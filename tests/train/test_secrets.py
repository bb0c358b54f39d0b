"""A policy file is handed on, so it holds no password, local path or user name."""

import json

import onnx
import pytest
from agents import SMALL
from graphs import imported, nodes_of, onnx_model, saved
from real_policies import import_real

from td3_serve import Policy
from td3_serve._shared.errors import UsageError
from td3_train import export, train
from td3_train._cli import app
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._exporters.contract import read_entries, write_entries

ENV = """
import gymnasium, numpy as np
class Rig(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def __init__(self, pay=1, task="walk", **others): self.pay = pay * (3 if task == "trot" else 1)
    def reset(self, **_): return np.zeros(1, "f"), {}
    def step(self, action): return np.zeros(1, "f"), self.pay, True, False, {}
"""
HARMLESS = {"pay": 5, "noisy": True, "gains": [1.5, 2], "weights": {"speed": 2}, "num_keys": 3}
PRIVATE = {
    "password": "hunter2",
    "task": "trot",
    "model": "/home/alice/arm.xml",
    "plc": {"port": 502, "login": ["bob", {"realm": "lab-seven"}]},
    "loads": {"/srv/carol": 1},
    "apiKey": 8675309112,
    "door": {"PIN": 5550199123},
}
WORDS = [
    b"hunter2",
    b"trot",
    b"alice",
    b"bob",
    b"lab-seven",
    b"carol",
    b"8675309112",
    b"5550199123",
]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    file = tmp_path_factory.mktemp("rig") / "rig.py"
    file.write_text(ENV)
    return f"{file}:Rig"


@pytest.fixture(scope="module")
def private_run(env, tmp_path_factory):
    out = tmp_path_factory.mktemp("private") / "run"
    return train(env, steps=60, out=out, env_kwargs=HARMLESS | PRIVATE, **SMALL)


@pytest.fixture(scope="module")
def older_file(private_run):
    """With the strings in it, and with the notes that an editor may leave."""
    model = onnx.load(export(private_run, private_run.path.parent / "older.onnx"))
    entries = read_entries(model) | {"td3.source.env_kwargs": json.dumps(HARMLESS | PRIVATE)}
    del entries["td3.source.env_kwargs_left_out"]
    model.doc_string = model.graph.node[0].doc_string = "edited in /home/alice"
    model.metadata_props.add(key="trained_by", value="/home/alice/runs")
    write_entries(model, entries)
    return saved(model, private_run.path.parent / "older.onnx")


def leaks(file):
    return [word for word in WORDS if word in file.read_bytes()]


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".h"])
def test_no_export_holds_a_secret(private_run, older_file, tmp_path, suffix):
    assert leaks(older_file) == WORDS
    for source in (private_run, private_run.agent, older_file):
        file = export(source, tmp_path / f"p{suffix}")
        assert leaks(file) == []
        if suffix != ".h":
            facts = Policy(file).contract.source
            assert json.loads(facts["env_kwargs"]) == HARMLESS
            assert json.loads(facts["env_kwargs_left_out"]) == sorted(PRIVATE)


def test_importing_an_older_file_takes_them_out_too(older_file, tmp_path):
    assert leaks(imported(older_file, tmp_path / "p.onnx").path) == []


def test_a_string_stays_only_when_it_is_asked_for(private_run, tmp_path, capsys):
    out = tmp_path / "p.onnx"
    command = ["export", str(private_run.path), "-o", str(out), "--keep", "env_kwargs.task"]
    app(command, standalone_mode=False)
    assert leaks(out) == [b"trot"]
    assert "'env_kwargs.password'" in capsys.readouterr().err
    assert leaks(export(out, tmp_path / "q.pt")) == []
    with pytest.raises(UsageError, match=r"Did you mean 'env_kwargs\.task'"):
        export(private_run, out, keep=["env_kwargs.tusk"])


def test_eval_asks_for_what_was_left_out(private_run, env, tmp_path):
    file = export(private_run, tmp_path / "p.onnx")
    others = {name: 0 for name in PRIVATE if name != "task"}
    with pytest.raises(UsageError, match=r"Give --set env_kwargs\.task=\.\.\.$"):
        evaluate(file, env=env, env_kwargs=others)
    assert evaluate(file, env=env, env_kwargs=others | {"task": "trot"})["mean_return"] == 15


def test_eval_takes_a_kept_word_but_no_path_from_a_file(private_run, env, tmp_path):
    file = export(private_run, tmp_path / "p.onnx", keep=[f"env_kwargs.{n}" for n in PRIVATE])
    with pytest.raises(UsageError, match=r"Give --set env_kwargs\.model=\.\.\.$"):
        evaluate(file, env=env)
    assert evaluate(file, env=env, env_kwargs={"model": "arm.xml"})["mean_return"] == 15


def test_an_import_keeps_the_metadata_that_is_not_private(tmp_path):
    public = {
        "joint_names": "left/hip,left/knee",
        "run_path": "2026-05-11_14-55-10",
        "urdf": '<mesh filename="package://g1/meshes/hip.stl"/></visual>',
        "origin": "https://example.org/lab/robot, in rad/s",
    }
    private = {
        "urdf_path": '"/data/alice/g1.urdf"',
        "config": json.dumps({"log": "C:\\Users\\alice\\logs"}),
        "share": "\\\\nas\\alice",
        "checkpoint": "~/alice/model.pt",
        "wandb_run_path": "alice/walking/3k2j",
        "tracker": "https://alice:hunter2@example.org",
        "arguments": "--steps=5 --api_key=hunter2",
        "hf_token": "hunter2",
        "author": "alice",
    }
    model = onnx_model(nodes_of("y = Tanh x"), {"x": [1, 2]}, {"y": None})
    onnx.helper.set_model_props(model, public | private)
    file = imported(saved(model, tmp_path / "m.onnx")).path
    entries = onnx.load(file).metadata_props
    assert {e.key: e.value for e in entries if not e.key.startswith("td3.")} == public
    assert leaks(file) == []


def test_a_vendors_home_folder_is_not_passed_on(policies, tmp_path):
    source = policies / "holosoma-g1-dance.onnx"
    written = import_real(source, tmp_path / "p.onnx").read_bytes()
    assert b"/home/" in source.read_bytes()
    assert b"/home/" not in written
    assert b"<robot name=" in written
