"""`td3 inspect` and `td3 bench`."""

from pathlib import Path
from typing import Annotated

import typer

import td3_serve
from td3_serve._cli.app import (
    BackendOption,
    DeviceOption,
    Float16Option,
    Int8Option,
    JsonOption,
    PolicyArgument,
    app,
    print_json,
)


@app.command()
def inspect(
    path: PolicyArgument,
    backend: BackendOption = "auto",
    float16: Float16Option = None,
    int8: Int8Option = None,
    as_json: JsonOption = False,
) -> None:
    """Check a policy, and show its contract, layers and back end.

    \b
    Example: td3 inspect policy.onnx
    """
    from td3_serve._cli.display import show_summary
    from td3_serve._runtime.summary import summarise

    policy = td3_serve.Policy(path, backend, float16_tolerance=float16, int8_tolerance=int8)
    (print_json if as_json else show_summary)(summarise(policy))


@app.command()
def bench(
    path: PolicyArgument,
    observations: Annotated[
        Path | None,
        typer.Option(
            metavar="F.npy", help="Observations to time the steps on. Default: random ones."
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10_000_000, help="Default: 20000, or 2 s at --rate.")
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="HZ",
            min=0.01,
            max=1e6,
            help="Sleep between steps to run at this rate, and show the jitter.",
        ),
    ] = None,
    backend: BackendOption = "auto",
    device: DeviceOption = "cpu",
    instruction_set: Annotated[
        str | None, typer.Option(help="Use these CPU kernels, such as sse2, and not the fastest.")
    ] = None,
    float16: Float16Option = None,
    int8: Int8Option = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a step's latency on this machine, beside ONNX Runtime.

    With --device cuda, also find the batch size from which the GPU beats the CPU.

    \b
    Example: td3 bench policy.onnx
    """
    from td3_serve._bench.latency import measure, read_observations
    from td3_serve._cli.display import show_latency

    policy = td3_serve.Policy(
        path,
        backend,
        device,
        instruction_set=instruction_set,
        float16_tolerance=float16,
        int8_tolerance=int8,
    )
    rows = read_observations(observations, policy.contract) if observations else None
    (print_json if as_json else show_latency)(measure(policy, rows, steps, rate))
