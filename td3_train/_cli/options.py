"""What the commands that make a policy share."""

import sys
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from td3_serve._cli.app import (
    offering,
)

ENV_HELP = "A gymnasium id, module:Id or file.py:function."

Source = Annotated[
    Path, typer.Argument(metavar="RUN|POLICY", help="A run folder or a policy file.")
]
CheckpointOption = Annotated[
    str | None,
    typer.Option(
        metavar="best|latest",
        help="Which of a run's checkpoints to use. Default: best.",
        autocompletion=offering("best", "latest"),
    ),
]
ActorOption = Annotated[
    str,
    typer.Option(
        metavar="main|optimistic",
        help="Which actor to use, in a run of the oparl preset.",
        autocompletion=offering("main", "optimistic"),
    ),
]


def results_only() -> AbstractContextManager[object]:
    """What an env or Ray prints is no part of the result."""
    return redirect_stdout(sys.stderr)
