"""`td3 serve`."""

from pathlib import Path
from typing import Annotated

import typer

import td3_serve
from td3_serve._cli.app import (
    BackendOption,
    DeviceOption,
    Float16Option,
    Int8Option,
    app,
)
from td3_serve._protocol.address import DEFAULT_URL
from td3_serve._protocol.limits import Limits


@app.command()
def serve(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="POLICY...",
            help="Policy files. Clients name each by its file name, without the extension.",
        ),
    ],
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help=f"unix://PATH, or tcp, http or https://HOST:PORT. Default: {DEFAULT_URL}",
        ),
    ] = None,
    spin: Annotated[
        bool, typer.Option("--spin", help="On unix://, busy-wait on one core for lower latency.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Reload a file when it changes, if it has a checksum.")
    ] = False,
    backend: BackendOption = "auto",
    device: DeviceOption = "cpu",
    float16: Float16Option = None,
    int8: Int8Option = None,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Require the token in this file of each client. Default: $TD3_TOKEN",
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without a token.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Without a token, also accept this Host or Origin header, such as a proxy's.",
        ),
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The TLS certificate for https://, in PEM.")
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Its private key, unless that is in the same file."),
    ] = None,
    max_connections: Annotated[
        int, typer.Option(help="The most connections on each address.")
    ] = Limits.connections,
    max_batch: Annotated[
        int, typer.Option(help="The most rows in an HTTP request.")
    ] = Limits.batch,
    max_body: Annotated[int, typer.Option(help="The most bytes in an HTTP request.")] = Limits.body,
    idle_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Close a connection that is silent this long.")
    ] = Limits.idle,
) -> None:
    """Serve policies to td3_serve.Client and to HTTP clients.

    \b
    Example: td3 serve policy.onnx --listen unix:///tmp/td3.sock --listen http://127.0.0.1:8000
    """
    from td3_serve._protocol.tokens import read_token
    from td3_serve.server import Server
    from td3_serve.server._command import run

    run(
        lambda: Server(
            # One thread for a batch leaves the other processors to the steps.
            [
                td3_serve.Policy(
                    path, backend, device, float16_tolerance=float16, int8_tolerance=int8, threads=1
                )
                for path in paths
            ],
            *(listen or ()),
            spin=spin,
            watch=watch,
            token=read_token(token_file) if token_file else None,
            insecure=insecure,
            allow_host=allow_host or (),
            certificate=certificate,
            key=key,
            limits=Limits(max_connections, max_batch, max_body, idle_timeout),
        )
    )
