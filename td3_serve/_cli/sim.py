"""`td3 sim`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import (
    Float16Option,
    ForceOption,
    Int8Option,
    JsonOption,
    PolicyArgument,
    app,
    print_json,
)
from td3_serve._runtime.tolerances import Tolerances
from td3_serve._shared.errors import UsageError
from td3_serve._shared.libraries import require


def _velocity(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        values = tuple(map(float, text.split(",")))
        if len(values) == 3 and all(abs(value) <= 1e6 for value in values):
            return values
    raise UsageError(f"--command takes three numbers, such as 0.5,0,0, and not {text!r}")


@app.command()
def sim(
    policy: PolicyArgument,
    model: Annotated[Path, typer.Argument(metavar="MODEL.xml", help="The robot, for MuJoCo.")],
    command: Annotated[
        str | None,
        typer.Option(metavar="X,Y,YAW", help="Forward and left in m/s, and a left turn in rad/s."),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(metavar="S", help="Default: 20, or with --view until the window is closed."),
    ] = None,
    push: Annotated[
        float,
        typer.Option(metavar="NEWTONS", help="Shove the base sideways for 0.2 s, halfway through."),
    ] = 0,
    delay: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="The latency from an observation to its action's effect."
        ),
    ] = 0,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="Draws small offsets of the starting pose, and the push's side."),
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Record each step in a .td3rec file, for td3 replay."),
    ] = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help=".mp4, .webm or .gif")] = None,
    view: Annotated[
        bool, typer.Option("--view", help="Open a window, and steer with the arrow keys.")
    ] = False,
    float16: Float16Option = None,
    int8: Int8Option = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Rehearse a policy on a robot in MuJoCo. A fall or a latch makes the exit status 1.

    \b
    Example: td3 sim g1.onnx g1.xml --command 0.5,0,0 --video walk.mp4
    """
    velocity = None if command is None else _velocity(command)
    require("mujoco")
    from td3_serve._sim.command import simulate

    report = simulate(
        policy,
        model,
        command=velocity,
        seconds=seconds,
        push=push,
        delay=delay,
        seed=seed,
        record=record,
        video=video,
        view=view,
        tolerances=Tolerances(float16, int8),
        force=force,
    )
    if as_json:
        print_json(report.document())
    else:
        print(report.text())
    raise typer.Exit(int(report.has_failed))
