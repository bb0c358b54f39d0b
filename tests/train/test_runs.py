"""What a run records, and what reads it: metrics, the best actor, eval, plot, callbacks."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from agents import SMALL, TOY_ENVS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Clock

from td3_serve import Policy
from td3_train import Agent, export, train
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._evaluate.plot import curves, plot
from td3_train._run.metrics import COLUMNS, read_metrics


def test_the_folder_records_the_resolved_config_and_versions(run):
    config = tomllib.loads((run.path / "config.toml").read_text())
    assert (config["env"], config["gamma"], config["actor_hidden"]) == ("Pendulum-v1", 0.99, [16])
    (entry,) = json.loads((run.path / "versions.json").read_text())
    assert torch.__version__.startswith(entry["versions"]["torch"])


def test_csv_and_tensorboard_hold_the_same_metrics_and_the_docs_explain_them(run):
    with (run.path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(r["step"], r["updates"], r["episodes"]) for r in rows] == [
        ("100", "51", "0"),
        ("200", "151", "1"),
        ("300", "251", "1"),
        ("400", "351", "2"),
    ]
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for name in ("eval_return", "critic_loss", "episode_return"):
        expected = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(
            expected
        )
    page = (Path(__file__).parents[2] / "docs" / "run-folder.md").read_text()
    assert all(f"`{name}`" in page for name in COLUMNS)


def test_the_best_actor_is_kept_beside_the_latest_also_across_a_resume(tmp_path):
    judge, actions = Clock(5), {}

    def note(progress):
        actions[progress.step] = progress.agent.act([1], explore=False)
        judge.length = {10: 9, 20: 2}.get(progress.step, judge.length)  # the next return

    settings = SMALL | {"eval_every": 10, "warmup_steps": 2, "actor_lr": 0.01}
    train(Clock(), eval_env=judge, callback=note, steps=30, out=tmp_path, **settings)
    run = train(Clock(), eval_env=judge, callback=note, steps=40, out=tmp_path, resume=True)
    assert run.best_return == 9
    for checkpoint, step in (None, 20), ("latest", 40):
        policy = Policy(export(run, tmp_path / "p.onnx", checkpoint=checkpoint))
        assert policy.contract.source["steps"] == str(step)
        np.testing.assert_allclose(policy([[1]])[0], actions[step], atol=1e-6)
    assert actions[20] != actions[40]


def test_a_callback_can_stop_the_run(tmp_path):
    train(Clock(), callback=lambda progress: np.bool_(progress.step < 70), out=tmp_path, **SMALL)
    assert Agent.load(tmp_path).steps == 70


def test_evaluation_ends_at_its_cap_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="cap of 30 steps"):
        run = train(
            f"{TOY_ENVS}:Clock",
            env_kwargs={"length": -1},
            eval_max_steps=30,
            steps=60,
            out=tmp_path,
            **SMALL,
        )
    with pytest.warns(UserWarning, match="2 of 2 .* cap of 30 steps"):
        report = evaluate(run.path, episodes=2)
    assert (report["returns"], report["capped"], read_metrics(tmp_path)[-1]["eval_capped"]) == (
        [30, 30],
        2,
        1,
    )


def test_eval_is_seeded_and_a_run_and_its_policy_file_agree(run, policy_file):
    returns = evaluate(run.path, episodes=3, seed=5)["returns"]
    assert len(set(returns)) == 3
    assert evaluate(run.path, episodes=2, seed=6)["returns"] == returns[1:]
    assert evaluate(policy_file, episodes=3, seed=5)["returns"] == pytest.approx(returns, rel=1e-3)
    with pytest.raises(ValueError, match="2 observations and 1 actions"):
        evaluate(policy_file, env="MountainCarContinuous-v0")


@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".webm"])
@pytest.mark.filterwarnings("ignore:1 of 1")
def test_a_video_has_a_frame_per_step(policy_file, tmp_path, suffix):
    evaluate(policy_file, episodes=1, max_steps=12, video=tmp_path / f"v{suffix}")
    _, *frames = imageio_ffmpeg.read_frames(
        str(tmp_path / f"v{suffix}"), output_params=["-fps_mode", "passthrough"]
    )
    assert len(frames) == 12
    assert frames[0] != frames[-1]


def fake_run(folder, config, returns):
    folder.mkdir()
    (folder / "config.toml").write_text(f'env = "Pendulum-v1"\n{config}\n')
    rows = "".join(f"{100 * i},{value}\n" for i, value in enumerate(returns, start=1))
    (folder / "metrics.csv").write_text(f"step,eval_return\n{rows}")
    return folder


def test_plot_joins_seeds_and_keeps_other_settings_apart(tmp_path):
    runs = [
        fake_run(tmp_path / "a", "seed = 0", [1, 2, 9]),
        fake_run(tmp_path / "b", "seed = 1", [3, 6]),
        fake_run(tmp_path / "c", 'gamma = 0.5\nenv_kwargs = {name = "$x^$"}', [0, 0]),
    ]
    both, other = curves(runs)
    assert [c.tolist() for c in (both.steps, both.mean, both.low, both.high)] == [
        [100, 200],
        [2, 4],
        [1, 2],
        [3, 6],
    ]
    assert (both.runs, other.runs, "gamma=0.5" in other.label) == (2, 1, True)
    plot(runs, tmp_path / "c.svg")
    assert (tmp_path / "c.svg").read_text().count("PolyCollection") == 1


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "\t").upper().encode("utf-16"),
        lambda text: (text + ",,,\n500,17").encode(),
    ],
)
def test_metrics_read_the_same_after_a_spreadsheet_or_a_crash(run, tmp_path, resave):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "metrics.csv").write_bytes(resave((run.path / "metrics.csv").read_text()))
    assert read_metrics(folder) == read_metrics(run.path)
