"""`td3 replay` and `td3 convert`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import td3_serve
from td3_serve._cli.app import (
    BackendOption,
    Float16Option,
    ForceOption,
    Int8Option,
    JsonOption,
    PolicyArgument,
    TopicOption,
    app,
    print_json,
)


@app.command()
def replay(
    path: PolicyArgument,
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="CSV, NPY, NPZ, a recording or a ROS bag.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="ACTIONS.csv", help="Write the policy's action for each row."
        ),
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="LOG", help="A known-good log to take ranges from.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="How far a logged action may differ from the policy's. Default: 1% of its scale.",
        ),
    ] = None,
    topics: TopicOption = None,
    max_age: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="A bag's message that is older counts as stale. Default: three periods.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot the findings and the actions: .png, .svg or .pdf"),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on any finding.")] = False,
    backend: BackendOption = "auto",
    float16: Float16Option = None,
    int8: Int8Option = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run logged observations, and name the elements that look wrong.

    \b
    Example: td3 replay policy.onnx robot.csv -o actions.csv
    """
    from td3_serve._cli.display import show_replay
    from td3_serve._replay import replay
    from td3_serve._shared.outputs import descriptor_of

    policy = td3_serve.Policy(path, backend, float16_tolerance=float16, int8_tolerance=int8)
    report = replay(
        policy,
        log,
        output=output,
        reference=reference,
        tolerance=tolerance,
        plot=plot,
        force=force,
        topics=topics or (),
        max_age=max_age,
    )
    with redirect_stdout(sys.stderr if output and descriptor_of(output) == 1 else sys.stdout):
        (print_json if as_json else show_replay)(report)
    if strict and report["findings"]:
        raise typer.Exit(1)


@app.command()
def convert(
    recording: Annotated[Path, typer.Argument(metavar="RECORDING", help="A .td3rec file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="F.mcap", help="The file to write.")
    ],
    force: ForceOption = False,
) -> None:
    """Write a recording as MCAP, for Foxglove and PlotJuggler.

    \b
    Example: td3 convert run.td3rec -o run.mcap
    """
    from td3_serve._shared.libraries import require

    require("rosbags", "mcap")
    from td3_serve._ros.convert import convert

    print(f"Wrote {convert(recording, output, force):,} steps to {output}", file=sys.stderr)
