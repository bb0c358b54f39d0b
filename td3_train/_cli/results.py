"""`td3 eval` and `td3 plot`."""

from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import (
    BackendOption,
    DeviceOption,
    Float16Option,
    ForceOption,
    JsonOption,
    app,
    print_json,
)
from td3_serve._errors import UsageError, printable
from td3_train._cli.options import ENV_HELP, ActorOption, CheckpointOption, Source, results_only


@app.command(name="eval")
def evaluate(
    source: Source,
    env: Annotated[
        str | None, typer.Option(help=f"{ENV_HELP} Default: the one trained on.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="env_kwargs.KEY=VALUE", help="For the env.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Episode i has this seed plus i.")] = 0,
    max_steps: Annotated[
        int | None, typer.Option(min=1, help="Cut an episode here. Default: 10000, or the run's.")
    ] = None,
    checkpoint: CheckpointOption = None,
    actor: ActorOption = "main",
    backend: BackendOption = "auto",
    device: DeviceOption = "cpu",
    float16: Float16Option = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help=".mp4, .webm or .gif")] = None,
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
            env_kwargs=settings.get("env_kwargs"),
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            checkpoint=checkpoint,
            actor=actor,
            backend=backend,
            device=device,
            float16_tolerance=float16,
            video=video,
            force=force,
        )
    if "checkpoint" in report:
        say(
            f"Took the {report['checkpoint']} checkpoint: the {actor} actor at step "
            f"{report['step']}"
        )
    if as_json:
        print_json(report)
    else:
        print(
            f"Mean return {report['mean_return']:.1f} +- {report['std_return']:.1f} "
            f"over {episodes} episodes of {report['env']}"
        )
        for name, mean in report["info"].items():
            print(f"  {printable(name)}: {mean:.4g}")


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
