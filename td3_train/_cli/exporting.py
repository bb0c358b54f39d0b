"""`td3 export`."""

from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import ForceOption, Int8Option, app
from td3_train._cli.options import ActorOption, CheckpointOption, Source


@app.command()
def export(
    source: Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help=".onnx, .pt or .h")
    ],
    spec: Annotated[
        Path | None,
        typer.Option(
            metavar="F.toml",
            help="How the env makes its observation of a robot's sensors, and joint targets of "
            "its action. Default: the env's policy_spec.",
        ),
    ] = None,
    checkpoint: CheckpointOption = None,
    actor: ActorOption = "main",
    static: Annotated[
        bool,
        typer.Option(
            "--static", help="Fix the batch size at 1, for runtimes that need static shapes."
        ),
    ] = False,
    prefix: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The prefix of a C header's symbols. Default: its file name."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="env_kwargs.KEY",
            help="Put this string in the file, though it may be a secret. Repeatable.",
        ),
    ] = None,
    int8: Int8Option = None,
    force: ForceOption = False,
) -> None:
    """Write a policy file: ONNX, TorchScript, or a C header.

    \b
    Example: td3 export runs/pendulum -o policy.onnx
    """
    from td3_train._exporters.command import export

    print(
        export(
            source,
            output,
            spec=spec,
            checkpoint=checkpoint,
            actor=actor,
            static=static,
            prefix=prefix,
            keep=keep or (),
            int8_tolerance=int8,
            force=force,
        )
    )
