"""What needs no Ray running: grids, searches, refusals, the ranking and its files."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from agents import SMALL
from hypothesis import given, strategies as st
from scipy import stats

from td3_serve._shared.errors import UsageError
from td3_train import sweep, train
from td3_train._config.presets import PRESETS
from td3_train._evaluate.plot import curves
from td3_train._reporter import Reporter
from td3_train._run.interrupts import Interrupts
from td3_train._sweeps import _amended, summary
from td3_train._sweeps.folder_sync import FolderSync
from td3_train._sweeps.ranking import Score, bootstrap_interval, in_order, interquartile_mean
from td3_train._sweeps.record import Outcome, Record
from td3_train._sweeps.scheduler import Scheduler
from td3_train._sweeps.variants import combine, parse_grid, read_search

SEARCH = """samples = 2000
[space]
actor_lr = { log_uniform = [1e-5, 1e-1] }
gamma = { uniform = [0.999, 0.9999] }
n_step = { integer = [1, 3] }
actor_hidden = [[8], [16, 16]]
env_kwargs.g = { choice = [9, 10] }
"""


def record(variants, seeds=3, stop_early=False, **settings):
    settings = {"env": "Pendulum-v1", "steps": 1000} | settings
    return Record(settings=settings, variants=variants, seeds=seeds, stop_early=stop_early, data=[])


def begin(record, folder):
    record.write(folder)
    (run := folder / record.candidates()[0].trials[0].name).mkdir()
    (run / "config.toml").touch()


def test_more_steps_keep_each_warm_up_and_move_no_stop(tmp_path):
    variants, more = [{"preset": "td3"}, {"preset": "huber"}], record([{}], steps=5000)
    begin(record(variants), tmp_path)
    configs = [each.config for each in _amended(tmp_path, more, None).candidates()]
    assert [(each.steps, each.warmup_steps) for each in configs] == [(5000, 100), (5000, 1000)]
    record(variants, stop_early=True).write(tmp_path)
    with pytest.raises(UsageError, match="steps=1000"):
        _amended(tmp_path, more, None)


def test_more_steps_keep_each_fall_of_the_learning_rates(tmp_path):
    begin(record([{"preset": "td3"}, {"preset": "strong"}]), tmp_path)
    for steps in (2000, 5000):
        _amended(tmp_path, record([{}], steps=steps), None).write(tmp_path)
        configs = [each.config for each in Record.read(tmp_path).candidates()]
        assert [(c.steps, c.lr_decay_updates) for c in configs] == [(steps, None), (steps, 900)]


def test_a_strong_sweep_of_format_1_keeps_its_warm_up_and_its_stops(tmp_path):
    plan = record([{"gamma": 0.9}, {"gamma": 0.95}], 1, True, preset="strong", steps=100_000)
    stored = plan.model_dump(include={"settings", "variants", "seeds", "stop_early", "warmups"})
    (tmp_path / "sweep.json").write_text(json.dumps(stored | {"format_version": 1, "data": None}))
    Record.read(tmp_path).write(tmp_path)
    first = Record.read(tmp_path).candidates()[0]
    assert (first.config.warmup_steps, first.milestones) == (10_000, [32_500, 100_000])
    assert first.trials[0].settings["warmup_steps"] == 10_000
    longer = _amended(tmp_path, record([{}], steps=10**6), None)  # no trial has begun
    assert longer.candidates()[0].config.warmup_steps == 25_000


def test_a_sweep_keeps_the_presets_that_it_began_with(tmp_path, monkeypatch):
    plan = record([{"preset": "strong"}, {"preset": "Huber"}])
    before = [each.config for each in plan.candidates()]
    plan.write(tmp_path)
    monkeypatch.setitem(PRESETS, "strong", {"critics": 4, "n_step": 5})
    monkeypatch.setitem(PRESETS, "huber", {})
    assert [each.config for each in Record.read(tmp_path).candidates()] == before


@pytest.mark.parametrize("given", [{}, {"normalize_observations": True, "reward_scale": 0.5}])
def test_a_sweep_of_format_1_gets_no_later_default_or_preset(tmp_path, monkeypatch, given):
    monkeypatch.setitem(PRESETS, "strong", {"critics": 4, "n_step": 5, "best_by": "success"})
    plan = record([{"preset": name} for name in ("strong", "tiny", "compact")], **given)
    stored = plan.model_dump(exclude={"presets"}) | {"format_version": 1, "data": None}
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    Record.read(tmp_path).write(tmp_path)
    strong, tiny, compact = (each.config for each in Record.read(tmp_path).candidates())
    assert (strong.critics, strong.n_step, strong.best_by) == (2, 3, "return")
    assert (strong.normalize_observations, tiny.normalize_observations) == (bool(given), True)
    assert (tiny.reward_scale, tiny.observation_min_std) == (0.5 if given else 1, 0)
    assert (compact.max_episode_steps, compact.actor_observations) == (0, ("*",))
    assert compact.learning_starts == 1000


def test_a_sweep_without_a_run_may_be_corrected(tmp_path):
    record([{}], env="Pendulm-v1").write(tmp_path)
    assert _amended(tmp_path, record([{}]), None).settings["env"] == "Pendulum-v1"


def test_a_run_cannot_start_in_a_sweeps_folder(tmp_path):
    record([{}]).write(tmp_path)
    with pytest.raises(UsageError, match="is a sweep"):
        train("Pendulum-v1", out=tmp_path)


def test_a_finalist_that_fails_ranks_behind_a_stopped_setting(tmp_path, monkeypatch):
    def pretend(self, due, stage, package):
        for _, trial in due:
            reached = Outcome(returns={325: trial.settings["tau"]}, best_return=1)
            self._note(trial.name, Outcome(error="diverged") if stage else reached, "")

    monkeypatch.setattr(Scheduler, "_train", pretend)
    plan = record([{"tau": 0.1}, {"tau": 0.2}], stop_early=True)
    scheduler = Scheduler(tmp_path, plan, None, None, Reporter(False), Interrupts())
    found = summary.summarize(tmp_path, scheduler.run(plan.candidates(), None))
    assert [row["note"] for row in found.ranking] == ["stopped early", "3 failed"]
    assert found.best_run.name == "0-tau=0.1-seed0"


def test_a_plot_leaves_out_a_trial_that_was_never_evaluated(run, tmp_path):
    train("Pendulum-v1", steps=60, out=tmp_path, **SMALL | {"eval_episodes": 0})
    with pytest.warns(UserWarning, match="is left out"):
        assert len(curves([tmp_path, run.path])) == 1


def test_a_grid_splits_only_between_its_values():
    grid = parse_grid(
        ["Actor-Hidden=[8,8], [4]", "env_kwargs.name='a,b',c,", "period=none,0.5", "loss=huber"]
    )
    assert grid == {
        "actor_hidden": [[8, 8], [4]],
        "env_kwargs.name": ["a,b", "c"],
        "period": [None, 0.5],
        "loss": ["huber"],
    }
    configs = [c.config for c in record(combine(grid, None), env_kwargs={"g": 9}).candidates()]
    assert len(configs) == 8
    assert (configs[-1].actor_hidden, configs[-1].env_kwargs) == ((4,), {"g": 9, "name": "c"})


def test_a_search_draws_as_its_file_says(tmp_path):
    (tmp_path / "s.toml").write_text(SEARCH)
    draws = read_search(tmp_path / "s.toml")
    column = {name: [draw[name] for draw in draws] for name in draws[0]}
    assert stats.kstest(column["actor_lr"], stats.loguniform(1e-5, 1e-1).cdf).pvalue > 0.01
    assert stats.kstest(column["gamma"], stats.uniform(0.999, 0.0009).cdf).pvalue > 0.01
    assert (set(column["n_step"]), set(column["env_kwargs.g"])) == ({1, 2, 3}, {9, 10})
    assert set(map(tuple, column["actor_hidden"])) == {(8,), (16, 16)}
    assert len(combine({"tau": [0.1, 0.2]}, tmp_path / "s.toml")) == 2 * len(draws)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_search_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "clean.toml").write_text(SEARCH)
    text = SEARCH.replace("samples", "Samples").replace("space", "SPACE").replace("\n", "\r\n")
    (tmp_path / "s.toml").write_bytes(text.replace("log_uniform", "LogUniform").encode(encoding))
    assert read_search(tmp_path / "s.toml") == read_search(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[space]\ntau = [0.1]", "samples = N"),
        ("samples = 1000000000\n[space]\ntau = [0.1]", "to 10,000"),
        ("samples = 2\ntau = [0.1]", r"go in \[space\]"),
        ("samples = 2\n[space]\ntua = [0.1]", "Did you mean 'tau'"),
        ("samples = 2\n[space]\ntau = 0.1", "needs a list"),
        ("samples = 2\n[space]\ntau = {unifrom = [0, 1]}", "Did you mean 'uniform'"),
        ("samples = 2\n[space]\ntau = {uniform = [0, inf]}", "two numbers"),
        ("samples = 2\n[space]\ntau = {log_uniform = [0, 1]}", "above 0"),
        ("samples = 2\n[space]\nn_step = {integer = [1, 2.5]}", "two whole numbers"),
    ],
)
def test_a_bad_search_is_explained(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=f"s.toml: .*{message}"):
        read_search(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"gamma": [0.9, 2]}}, "gamma cannot be 2"),
        ({"grid": {"gamma": [0.9, "0.90"]}}, "are the same"),
        ({"grid": {"gamma": 0.9}}, "list of values"),
        ({"grid": {"seed": [1, 2]}}, "Use --seeds"),
        ({"grid": {"n_step": range(1, 999), "history": range(1, 99)}}, "at most 10,000"),
        ({"seeds": 10**9}, "to 10,000 trials"),
        ({"eval_episodes": 0}, "ranks by evaluation"),
        ({"grid": {"preset": ["td3", "strong"]}, "exploration_noise": 0.1}, "stochastic_actor"),
        ({"threads": 2, "cpus": 1}, "Raise --cpus"),
        ({"gpus": 1.5}, "whole number or a share"),
        ({"device": "cuda", "gpus": 0}, "--gpus above 0"),
        ({"data": "nothing.npz"}, "no data file"),
        ({"address": "ray://127.0.0.1:1"}, "HOST:PORT"),
        ({"resume": True}, "holds no sweep"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        sweep("Pendulum-v1", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Pendulum-v1", "resume": False}, "Go on with --resume"),
        ({"env": "Hopper-v5"}, "env=Pendulum-v1"),
        ({"grid": {"tau": [0.1]}}, "another --grid"),
        ({"stop_early": True}, "another --stop-early"),
        ({"gamma": 0.5}, "gamma=0.99"),
        ({"steps": 500}, "steps=1000"),
        ({"warmup_steps": 7}, "warmup_steps=100"),
    ],
)
def test_a_sweep_stays_what_it_started_as(tmp_path, options, message):
    begin(record([{"tau": 0.1}, {"tau": 0.2}]), tmp_path)
    before = (tmp_path / "sweep.json").read_bytes()
    with pytest.raises(UsageError, match=message):
        sweep(out=tmp_path, **{"resume": True} | options)
    assert (tmp_path / "sweep.json").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 3}', "newer"), ('{"format_version": 1}', "damaged"), ("[", "damaged")],
)
def test_a_record_that_cannot_be_read_is_explained(tmp_path, text, message):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        sweep(out=tmp_path, resume=True)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3, "scheduler": "x", "settings": 0}, "format 3, which is newer"),
        ({"scheduler": "x"}, "newer td3.*'scheduler'"),
        ({"settings": {"env": "Pendulum-v1", "dropout": 0.1}}, "newer td3.*'dropout'"),
        ({"variants": [{"dropout": 0.1}]}, "newer td3.*'dropout'"),
        ({"presets": {"td3": {"dropout": 0.1}}}, "newer td3.*'dropout'"),
        ({"outcomes": {"0-seed0": {"seconds": 3}}}, "newer td3.*'seconds'"),
    ],
)
def test_a_newer_record_is_refused_as_such_and_kept(tmp_path, changes, message, resume):
    (tmp_path / "sweep.json").write_text(text := json.dumps(record([{}]).model_dump() | changes))
    with pytest.raises(UsageError, match=message):
        sweep("Pendulum-v1", out=tmp_path, resume=resume)
    assert (tmp_path / "sweep.json").read_text() == text


def test_rays_own_variable_is_checked_like_an_address(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(UsageError, match="HOST:PORT, not 'ray://"):
        sweep("Pendulum-v1", out=tmp_path, address="auto")


def test_workers_refuse_what_they_cannot_use(tmp_path):
    from toy_envs import Clock

    with pytest.raises(UsageError, match="not an object"):
        train(Clock(), workers=2, out=tmp_path)
    with pytest.raises(UsageError, match="--workers"):
        train("Pendulum-v1", address="auto", out=tmp_path)


@pytest.mark.parametrize("command", [["sweep"], ["train", "--workers", "2"]])
def test_without_ray_the_message_says_how_to_install_it(tmp_path, command):
    program = "import sys; sys.modules['ray'] = None; from td3_serve._cli.main import main; main()"
    words = [sys.executable, "-c", program, *command, "Pendulum-v1"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "pip install ray" in done.stderr


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys(values):
    assert interquartile_mean(values) == pytest.approx(stats.trim_mean(values, 0.25), abs=1e-9)


def test_the_interval_is_scipys():
    values = np.random.default_rng(1).normal(size=20)
    expected = stats.bootstrap(
        [values], lambda v, axis: stats.trim_mean(v, 0.25, axis), method="percentile", rng=0
    )
    assert bootstrap_interval(list(values)) == pytest.approx(expected.confidence_interval, abs=0.03)


def test_stops_are_shares_of_the_learning_that_all_settings_do():
    variants = [{"warmup_steps": n} for n in (0, 10, 20, 200)]
    assert [c.milestones for c in record(variants, stop_early=True).candidates()] == [
        [400, 600, 1000]
    ] * 4
    assert record(variants[:1], stop_early=True).candidates()[0].milestones == [1000]


def test_the_summary_is_misled_by_no_outlier_survivor_or_text(tmp_path):
    names = ["lucky", "=SUM(A1)$\\x$\x1b/../b", "diverges"]
    returns = [[1, 2, 3, 900], [-50, 4, 6, 7], [99, 99, 99, None]]
    candidates = record([{"env_kwargs.name": name} for name in names], seeds=4).candidates()

    def outcome(value):
        failed = Outcome(error="@boom\n")
        return failed if value is None else Outcome(returns={1000: value}, best_return=abs(value))

    scores = [
        Score(candidate, 1000, list(map(outcome, values)))
        for candidate, values in zip(candidates, returns, strict=True)
    ]
    found = summary.summarize(tmp_path, in_order(scores))
    assert [(row["iqm"], row["note"]) for row in found.ranking] == [
        (5, ""),
        (2.5, ""),
        (99, "1 failed"),
    ]
    assert (found.best_run.parent, found.best_run.name[-5:]) == (tmp_path, "seed0")
    assert "\x1b" not in summary.as_table(found)
    assert json.loads(json.dumps(summary.as_json(found)))["trials"][-1]["error"] == "@boom\n"

    summary.write_files(found)
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert (rows[0]["env_kwargs.name"][:5], rows[0]["return"]) == ("'=SUM", "-50.0")
    assert rows[-1]["error"] == "'@boom\\n"
    assert (tmp_path / "summary.png").read_bytes().startswith(b"\x89PNG")


def test_an_attempt_that_was_given_up_cannot_overwrite_a_later_one(tmp_path):
    relay = FolderSync()
    old, new = (relay.load(tmp_path / "run", [])[0] for _ in range(2))
    for attempt, text in (new, b"abc"), (old, b"old"):
        relay.store(tmp_path / "run", attempt, {"latest.safetensors": np.frombuffer(text, "u1")})
    assert (tmp_path / "run/latest.safetensors").read_bytes() == b"abc"
