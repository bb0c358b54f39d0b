"""The `td3` application, and the options that its commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import td3_serve

app = typer.Typer(
    name="td3",
    help="Train a TD3 actor, export it as one self-checking file, and run it in a control loop.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def offering(*choices: str) -> Callable[[str], list[str]]:
    """For the shell's completion."""
    return lambda incomplete: [choice for choice in choices if choice.startswith(incomplete)]


PolicyArgument = Annotated[Path, typer.Argument(metavar="POLICY", help="An .onnx or .pt policy.")]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Replace a file that td3 did not write.")
]
TopicOption = Annotated[
    list[str] | None,
    typer.Option(
        "--topic",
        metavar="TERM=TOPIC",
        help="Read a term from this topic of a bag, or from TOPIC.FIELD; repeatable.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
BackendOption = Annotated[
    str,
    typer.Option(
        help="What runs the network: auto, native, onnxruntime or torchscript.",
        autocompletion=offering("auto", "native", "onnxruntime", "torchscript"),
    ),
]
DeviceOption = Annotated[
    str, typer.Option(help="cpu, cuda or cuda:N.", autocompletion=offering("cpu", "cuda"))
]


def _tolerance_option(name: str) -> Any:
    return typer.Option(
        f"--{name}-tolerance",
        metavar="ERROR",
        help=f"Store weights as {name} where that changes no action by more than ERROR.",
    )


Float16Option = Annotated[float | None, _tolerance_option("float16")]
Int8Option = Annotated[float | None, _tolerance_option("int8")]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"td3 {version('td3')}")
        raise typer.Exit


def _print_cmake_dir(wanted: bool) -> None:
    if wanted:
        print(td3_serve.cmake_dir())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    cmake: Annotated[
        bool,
        typer.Option(
            "--cmake-dir", callback=_print_cmake_dir, help="Print td3_DIR for the C++ library."
        ),
    ] = False,
) -> None: ...
