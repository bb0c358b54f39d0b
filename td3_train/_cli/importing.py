"""`td3 import`."""

from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import (
    ForceOption,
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
        str | None,
        typer.Option(metavar="tanh|linear", help="What follows its last layer; or a list."),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="All its layers, such as linear,dropout,relu,linear."),
    ] = None,
    max_action: Annotated[
        str | None,
        typer.Option(
            metavar="NUMBER|none", help="The max_action that a Tianshou actor was made with."
        ),
    ] = None,
    bounds: Annotated[
        str | None,
        typer.Option(
            metavar="LOW:HIGH", help="The action's bounds: each a number, or a list with commas."
        ),
    ] = None,
    rescale: Annotated[
        bool | None,
        typer.Option(
            "--rescale/--no-rescale",
            help="Whether -1 and 1 stand for the bounds, or the bounds only clip.",
            show_default=False,
        ),
    ] = None,
    normalizer: Annotated[
        str | None,
        typer.Option(metavar="FILE|none", help="skrl's scaler or d3rlpy's params.json, or none."),
    ] = None,
    action_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The graph's output that is the action.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IN=OUT",
            help="A recurrent input and the output that feeds it, or none; repeatable.",
        ),
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,48",
            help="An input's shape, where the graph leaves it open; repeatable.",
        ),
    ] = None,
    spec: Annotated[
        Path | None,
        typer.Option(
            metavar="F.toml|F.yaml",
            help="What the inputs and outputs mean: a td3 spec, or a vendor's deploy config.",
        ),
    ] = None,
    robot: Annotated[
        Path | None,
        typer.Option(metavar="MODEL.xml", help="A MuJoCo model, for joint names and ranges."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Keep mjlab's bare network, without its spec.")
    ] = False,
    reseal: Annotated[
        bool, typer.Option("--reseal", help="Accept a deliberate edit of a policy file.")
    ] = False,
    force: ForceOption = False,
) -> None:
    """Make a policy file of a policy that was trained elsewhere.

    \b
    Example: td3 import actor.pth --env HalfCheetah-v5 -o policy.onnx
    """
    from td3_train._importers import Options, import_policy

    options = Options(
        env=env,
        activation=activation,
        output=output,
        layers=layers,
        max_action=max_action,
        bounds=bounds,
        rescale=rescale,
        normalizer=normalizer,
        action_output=action_output,
        state=state or (),
        input_shape=input_shape or (),
        spec=spec,
        robot=robot,
        raw=raw,
        reseal=reseal,
        force=force,
    )
    with results_only():
        import_policy(file, out, options)
    print(out)
