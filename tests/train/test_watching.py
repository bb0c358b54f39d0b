"""What a run shows its user, and which checkpoint it calls best."""

import csv

import numpy as np
import pytest
import torch
from agents import TOY_ENVS
from gymnasium.vector import SyncVectorEnv
from simulator_forms import IsaacLab, ManiSkill
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Clock

from td3_serve import Policy
from td3_train import evaluate, export, plot, train


class Telling(Clock):
    def step(self, action):
        *outcome, _ = super().step(action)
        time = int(outcome[0][0])
        info = {"time": time, "is_success": float(time == 4), "parts": {"=cost, $": np.float32(2)}}
        return *outcome, info | {"note": "text", "pose": np.zeros(3)} | (
            {"late": 7} if time > 3 else {}
        )


EXPECTED = {"time": 2.5, "is_success": 1, "parts/=cost, $": 2, "late": 7}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Telling(4),
        *(
            lambda m=m: SyncVectorEnv([lambda: Telling(4)] * 2, autoreset_mode=m)
            for m in ("NextStep", "SameStep")
        ),
    ],
)
def test_the_numbers_in_info_reach_the_callback_the_metrics_and_evaluation(short_run, make):
    infos = []
    run = short_run(make, steps=80, log_every=40, callback=lambda p: infos.append(p.info))
    assert (infos[0], infos[-1]) == (
        {"time": 1, "is_success": 0, "parts/=cost, $": 2},
        EXPECTED | {"time": 4},
    )
    assert evaluate(run, make).info == EXPECTED
    with (run.path / "metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    for prefix in ("info/", "eval_info/"):
        shown = {name: float(cell) for name, cell in last.items() if name.startswith(prefix)}
        assert shown == {prefix + name.replace(",", "_"): mean for name, mean in EXPECTED.items()}
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [each.value for each in events.Scalars("info/time")] == [2.5, 2.5]


def test_a_simulators_tensors_in_info_count_too(short_run):
    assert short_run(ManiSkill(), eval_episodes=3).metrics["eval_info/success"][
        -1
    ] == pytest.approx(1 / 3)


def test_a_number_for_all_envs_together_is_not_taken_for_the_evaluations(short_run):
    metrics = short_run(IsaacLab()).metrics
    assert [name for name in metrics if "info/" in name] == ["info/log/Episode_Reward/alive"]
    assert metrics["info/log/Episode_Reward/alive"][-1] == 0.25


@pytest.mark.parametrize("kind", [Clock, ManiSkill])
def test_what_is_no_plain_number_in_info_does_not_stop_a_run(short_run, kind):
    odd = {"huge": 10**400, "wave": torch.ones(1, dtype=torch.cfloat), "episode": {"r": 1}}
    odd |= {"half": torch.ones(3 if kind is ManiSkill else 1, dtype=torch.bfloat16)}
    odd["episode"] |= {"self": odd["episode"], "success_once": 1.0}

    class Odd(kind):
        def step(self, action):
            return *super().step(action)[:4], odd

    names = set(short_run(Odd()).metrics)
    assert {"info/half", "info/episode/success_once"} <= names
    assert not {"info/huge", "info/wave", "info/episode/r"} & names


def test_a_notebook_has_the_metrics_a_plot_and_an_evaluation(short_run, tmp_path):
    run = short_run("Pendulum-v1", steps=200, log_every=50)
    assert run.metrics["step"].tolist() == [50, 100, 150, 200]
    assert np.isnan(run.metrics["eval_return"]).tolist() == [True, True, True, False]
    figure = plot(run, metric="critic_loss")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), run.metrics["critic_loss"])
    assert figure._repr_png_().startswith(b"\x89PNG")
    file = export(run, tmp_path / "p.onnx")
    returns = [evaluate(each, episodes=2).returns for each in (run, run.agent, file, Policy(file))]
    np.testing.assert_allclose(returns[1:], [returns[0]] * 3, rtol=1e-4)
    with pytest.raises(ValueError, match="Did you mean 'critic_loss'"):
        plot(run, metric="critic_los")


class Scripted(Clock):
    """An evaluation env whose k-th episode has the k-th reward and error."""

    def __init__(self, rewards, errors=None):
        super().__init__(1)
        self.script = zip(rewards, errors or rewards, strict=True)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        reward, error = next(self.script)
        return observation, reward, *ends, {} if error is None else {"error": error}


def best_step(run):
    return int(Policy(export(run, run.path / "p.onnx")).contract.source["steps"])


THREE = {"warmup_steps": 0, "eval_every": 20}


@pytest.mark.parametrize(
    ("best_by", "step"), [("return", 40), ("error", 60), ("-error", 20), ("-eval_info/error", 20)]
)
def test_best_by_picks_the_number_that_counts(short_run, best_by, step):
    run = short_run(
        Clock(), eval_env=Scripted([1, 9, 2], [0.1, 0.2, 0.3]), best_by=best_by, **THREE
    )
    assert (best_step(run), run.best_return) == (step, {20: 1, 40: 9, 60: 2}[step])
    assert plot(run, metric="eval_info/error").axes[0].lines[0].get_ydata().tolist() == [
        0.1,
        0.2,
        0.3,
    ]


def test_best_by_a_number_that_the_env_lacks_stops_the_run_saved(short_run):
    with pytest.raises(
        ValueError, match=r"no number 'eror'.*Did you mean 'error'.*saved at step 20"
    ):
        short_run(Clock(), eval_env=Scripted([1]), best_by="eror", **THREE)


def test_an_evaluation_that_lacks_the_number_is_behind_those_that_have_it(short_run):
    with pytest.warns(UserWarning, match="Until it has, the return decides"):
        run = short_run(
            Clock(), eval_env=Scripted([9, 1, 9], [None, 5, None]), best_by="-error", **THREE
        )
    assert best_step(run) == 40


def test_on_another_eval_env_the_best_is_evaluated_again(short_run):
    short_run(Clock(), eval_env=Clock(50))
    run = short_run(Clock(), eval_env=Scripted([-3, -4]), resume=True, steps=80)
    assert (best_step(run), run.best_return) == (60, -3)


def test_an_untrained_actor_that_scores_best_is_named_and_not_exported(short_run):
    with pytest.warns(UserWarning, match=r"untrained actor scored 990.0, more than .* 30.0"):
        run = short_run(Clock(), eval_env=Scripted([990, 30, 20]), eval_every=20, warmup_steps=25)
    assert (best_step(run), run.best_return) == (40, 30)


@pytest.mark.filterwarnings("ignore:.* actor is untrained")
def test_a_run_with_no_trained_actor_is_exported_only_on_request(short_run):
    run = short_run(Clock(), steps=40)
    with pytest.raises(ValueError, match=r"untrained.*--checkpoint latest"):
        export(run, run.path / "p.onnx")
    assert export(run, run.path / "p.onnx", checkpoint="latest").exists()
    assert best_step(short_run(Clock(), resume=True, eval_episodes=0)) == 60


@pytest.mark.filterwarnings("ignore:.*cut at the cap")
def test_a_return_over_fewer_steps_does_not_replace_the_best(short_run):
    run = short_run("Pendulum-v1")
    before = (run.path / "best.safetensors").read_bytes()
    with pytest.warns(UserWarning, match="do not compete"):
        resumed = short_run(resume=True, steps=80, eval_max_steps=5)
    assert resumed.metrics["eval_return"][-1] > run.best_return == resumed.best_return
    assert (run.path / "best.safetensors").read_bytes() == before


def test_on_other_terms_the_best_is_evaluated_again_before_it_competes(short_run):
    short_run(Clock(), eval_env=Scripted([100]))
    run = short_run(
        Clock(), eval_env=Scripted([1, 3, 2, 4]), resume=True, steps=80, eval_episodes=2
    )
    assert (best_step(run), run.best_return) == (80, 3)


def test_the_users_column_and_comments_survive_a_resume(short_run):
    run = short_run(f"{TOY_ENVS}:Clock", log_every=20, env_kwargs={"length": 4})
    metrics, config = run.path / "metrics.csv", run.path / "config.toml"
    notes = ["My Note", '"=A1, too"', "", "last"]
    metrics.write_text(
        "".join(
            f"{n},{line}\n" for n, line in zip(notes, metrics.read_text().splitlines(), strict=True)
        )
    )
    text = config.read_text().replace("steps = 60\n", "steps = 60  # short, # for now\n", 1)
    text = "# Rig 2\n" + text.replace("[env_kwargs]", "# The arm\n[env_kwargs]").replace(
        "tau =", "# kept\nTau ="
    )
    config.write_text(text)
    train(out=run.path, resume=True, steps=80, period=0.5)
    with metrics.open() as file:
        assert [row["My Note"] for row in csv.DictReader(file)] == ["=A1, too", "", "last", ""]
    assert config.read_text().replace("period = 0.5\n", "") == text.replace(
        "steps = 60 ", "steps = 80 "
    )
    assert train(out=run.path, resume=True).agent.config.period == 0.5


def test_notes_in_a_windows_code_page_survive_a_resume(short_run):
    run, note = short_run(Clock()), "Größe".encode("cp1252")
    metrics, config = run.path / "metrics.csv", run.path / "config.toml"
    header, row = metrics.read_bytes().splitlines()
    metrics.write_bytes(before := header + b",Time\n" + row + b',"' + note + b'\n\nnoon"\n')
    config.write_bytes(b"# " + note + b"\n" + config.read_bytes())
    short_run(Clock(), resume=True, steps=70)
    assert (metrics.read_bytes().startswith(before), note in config.read_bytes()) == (True, True)
