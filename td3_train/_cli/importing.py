"""`td3 import`."""

from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import (
    app,
)
from td3_train._cli.options import ENV_HELP, results_only


@app.command(name="import")
def import_(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="ONNX, TorchScript or a checkpoint.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="POLICY.onnx", help="The file to write.")
    ],
    env: Annotated[
        str | None, typer.Option(help=f"{ENV_HELP} Gives bounds, names and ranges.")
    ] = None,
    activation: Annotated[
        str | None, typer.Option(help="Of a checkpoint's hidden layers: relu, tanh, elu, silu, ...")
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="tanh|linear", help="What follows its last layer.")
    ] = None,
    bounds: Annotated[
        str | None, typer.Option(metavar="LOW:HIGH", help="Each a number, or a list with commas.")
    ] = None,
    action_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The graph's output that is the action.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="IN=OUT", help="An input that an output feeds; repeatable."),
    ] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="F.toml", help="The processing around the network.")
    ] = None,
    reseal: Annotated[
        bool, typer.Option("--reseal", help="Accept a deliberate edit of a policy file.")
    ] = False,
) -> None:
    """Make a policy file of a policy that was trained elsewhere.

    \b
    Example: td3 import actor.pth --env HalfCheetah-v5 -o policy.onnx
    """
    from td3_train._importers import Options, import_policy

    options = Options(env, activation, output, bounds, action_output, state or (), spec, reseal)
    with results_only():
        import_policy(file, out, options)
    print(out)
