"""`td3 eval` and `td3 plot`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from td3_serve._cli.app import (
    BackendOption,
    DeviceOption,
    Float16Option,
    ForceOption,
    Int8Option,
    JsonOption,
    app,
    print_json,
)
from td3_serve._shared.errors import UsageError, printable
from td3_train._cli.options import ENV_HELP, ActorOption, CheckpointOption, Source, results_only
from td3_train._numbers import rounded


def _print_returns(result: dict[str, Any], env: str) -> None:
    name = f"{printable(result['name'])}: mean" if "name" in result else "Mean"
    print(
        f"{name} return {rounded(result['mean_return'])} +- {rounded(result['std_return'])} "
        f"over {len(result['returns'])} episodes of {env}"
    )
    for key, mean in result["info"].items():
        print(f"  {printable(key)}: {mean:.4g}")


def _print_difference(difference: dict[str, Any]) -> None:
    ends = " to ".join(map(rounded, difference["interval"] or ()))
    interval = f"95% interval {ends}" if ends else "with no interval"
    print(f"Difference in return {rounded(difference['mean'])}, {interval}")
    print(f"{printable(difference['verdict'])}.")


@app.command(name="eval")
def evaluate(
    source: Source,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="RUN|POLICY|file.py:function",
            help="Also run this, on the same seeds, and say which is better.",
        ),
    ] = None,
    env: Annotated[
        str | None, typer.Option(help=f"{ENV_HELP} Default: the one trained on.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="env_kwargs.KEY=VALUE",
            help="An argument for the env's constructor; repeatable.",
        ),
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Episode i has this seed plus i.")] = 0,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help="Cut an episode here. Default: as in training, or 10000."),
    ] = None,
    checkpoint: CheckpointOption = None,
    actor: ActorOption = "main",
    backend: BackendOption = "auto",
    device: DeviceOption = "cpu",
    float16: Float16Option = None,
    int8: Int8Option = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help=".mp4, .webm or .gif")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the first episode: .png, .svg or .pdf")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run episodes without exploration noise, and report their returns.

    \b
    Example: td3 eval policy.onnx --episodes 100
    """
    from td3_train._config.settings import parse_assignments
    from td3_train._evaluate.command import evaluate_and_report
    from td3_train._reporter import say

    settings = parse_assignments(assignments or ())
    if settings.keys() - {"env_kwargs"} or not isinstance(settings.get("env_kwargs", {}), dict):
        raise UsageError("here --set takes only env_kwargs.KEY=VALUE")
    with results_only():
        report = evaluate_and_report(
            source,
            env=env,
            against=against,
            env_kwargs=settings.get("env_kwargs"),
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            checkpoint=checkpoint,
            actor=actor,
            backend=backend,
            device=device,
            float16_tolerance=float16,
            int8_tolerance=int8,
            video=video,
            plot=plot,
            force=force,
        )
    results = [report, report["against"]] if "against" in report else [report]
    for each in results:
        if "checkpoint" in each:
            owner = f" of {each['name']}" if "name" in each else ""
            say(
                f"Took the {each['checkpoint']} checkpoint{owner}: the {each['actor']} actor at "
                f"step {each['step']}"
            )
    if as_json:
        print_json(report)
        return
    for each in results:
        _print_returns(each, report["env"])
    if "difference" in report:
        _print_difference(report["difference"])


@app.command()
def plot(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a sweep's.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help=".png, .svg or .pdf")
    ] = Path("curves.png"),
    metric: Annotated[str, typer.Option(help="A column of metrics.csv.")] = "eval_return",
    force: ForceOption = False,
) -> None:
    """Draw learning curves. Runs that differ only in their seed share a curve, with a band.

    \b
    Example: td3 plot runs/* -o curves.png
    """
    from td3_train._evaluate.plot import plot

    plot(runs, output, metric=metric, force=force)
    print(output)
