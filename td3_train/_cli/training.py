"""`td3 demo`, `td3 train` and `td3 sweep`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from td3_serve._cli.app import (
    ForceOption,
    JsonOption,
    TopicOption,
    app,
    offering,
    print_json,
)
from td3_serve._shared.errors import UsageError
from td3_serve._shared.streams import lossy
from td3_train._cli.options import ENV_HELP, results_only
from td3_train._config.presets import PRESETS
from td3_train._numbers import rounded

# Those that `train` and `sweep` share.
EnvArgument = Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_HELP)]
PresetOption = Annotated[
    str | None,
    typer.Option(help=f"{', '.join(PRESETS)}. Default: td3.", autocompletion=offering(*PRESETS)),
]
ConfigOption = Annotated[
    Path | None, typer.Option(metavar="F.toml", help="A TOML file of settings.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting; repeatable.")
]
StepsOption = Annotated[
    int | None, typer.Option(help="Env steps in total, also with --resume. Default: 1000000.")
]
TrainingDeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="auto|cpu|cuda",
        help="Default: auto.",
        autocompletion=offering("auto", "cpu", "cuda"),
    ),
]
DataOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE|minari:ID",
        help="Logged transitions: .npz, HDF5, a recording, a bag or a Minari dataset; repeatable.",
    ),
]
InitOption = Annotated[
    Path | None, typer.Option(metavar="RUN|POLICY", help="Start from this actor, not a random one.")
]
OfflineOption = Annotated[
    bool,
    typer.Option(
        "--offline", help="Learn from --data alone. ENV only evaluates, and a step is an update."
    ),
]
NumEnvsOption = Annotated[
    int | None, typer.Option(help="Copies of a single env to step together. Default: 1.")
]
WorkersOption = Annotated[
    int | None, typer.Option(help="Ray actors that step the env. Default: 0.")
]
AddressOption = Annotated[
    str | None, typer.Option(metavar="auto|HOST:PORT", help="A Ray cluster. Default: this machine.")
]


def _settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    from td3_train._config.settings import parse_assignments

    given = {name: value for name, value in flags.items() if value is not None}
    return parse_assignments(assignments or ()) | given


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="Default: runs/demo.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Env steps to train for.")] = 12_000,
    seed: Annotated[int, typer.Option(min=0, help="Of the training run.")] = 0,
    force: ForceOption = False,
) -> None:
    """Train on Pendulum, export, drive it, and show the latency.

    \b
    Example: td3 demo
    """
    from td3_train._cli.demo import demo

    demo(out, steps, seed, force)


@app.command()
def train(
    env: EnvArgument = None,
    preset: PresetOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    steps: StepsOption = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    device: TrainingDeviceOption = None,
    init: InitOption = None,
    offline: OfflineOption = False,
    data: DataOption = None,
    reward: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="For recordings and bags: reward(obs, action, next_obs)."
        ),
    ] = None,
    topics: TopicOption = None,
    num_envs: NumEnvsOption = None,
    workers: WorkersOption = None,
    address: AddressOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Default: runs/ENV-PRESET-seedS.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Train an actor into a run folder.

    \b
    Example: td3 train Pendulum-v1 --preset huber --steps 10000 --out runs/pendulum
    """
    settings = _settings(
        assignments,
        env=env,
        preset=preset,
        steps=steps,
        seed=seed,
        device=device,
        num_envs=num_envs,
        workers=workers,
        init=init,
        offline=offline or None,
    )

    from td3_train._run.train import train

    with results_only():
        run = train(
            config=config,
            data=data,
            reward=reward,
            topics=topics or (),
            out=out,
            resume=resume,
            address=address,
            **settings,
        )
    best = "" if run.best_return is None else f", best evaluation {rounded(run.best_return)}"
    print(f"{run.path}: {run.agent.steps} steps{best}", file=lossy(sys.stdout), flush=True)


@app.command()
def sweep(
    env: EnvArgument = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="How many seeds to run for each setting. Default: 3.")
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Values to compare; repeatable.")
    ] = None,
    search: Annotated[
        Path | None, typer.Option(metavar="F.toml", help="The ranges of a random search.")
    ] = None,
    stop_early: Annotated[
        bool, typer.Option("--stop-early", help="Stop the worse half of the settings, twice.")
    ] = False,
    preset: PresetOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    steps: StepsOption = None,
    seed: Annotated[int | None, typer.Option(help="The first seed. Default: 0.")] = None,
    device: TrainingDeviceOption = None,
    init: InitOption = None,
    offline: OfflineOption = False,
    data: DataOption = None,
    num_envs: NumEnvsOption = None,
    workers: WorkersOption = None,
    address: AddressOption = None,
    cpus: Annotated[
        float | None,
        typer.Option(help="CPUs to reserve for each trial. Default: its threads, or 1."),
    ] = None,
    gpus: Annotated[
        float | None,
        typer.Option(
            help="GPUs to reserve for each trial, such as 0.25. Default: 1 for cuda, or 0."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Default: runs/ENV-sweep.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the sweep in --out.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train several settings on several seeds, and rank them. It needs Ray.

    \b
    Example: td3 sweep Pendulum-v1 --steps 20000 --seeds 5 --grid preset=td3,huber
    """
    from td3_train._sweeps import summary, sweep
    from td3_train._sweeps.variants import parse_grid

    settings = _settings(
        assignments,
        env=env,
        preset=preset,
        steps=steps,
        seed=seed,
        device=device,
        num_envs=num_envs,
        workers=workers,
        init=init,
        offline=offline or None,
    )
    with results_only():
        found = sweep(
            seeds=seeds,
            grid=parse_grid(grid or ()),
            search=search,
            stop_early=stop_early,
            config=config,
            data=data,
            out=out,
            resume=resume,
            address=address,
            cpus=cpus,
            gpus=gpus,
            **settings,
        )
    if as_json:
        print_json(summary.as_json(found))
    else:
        print(summary.as_table(found))
    if found.best_run is None:
        raise UsageError(
            "every trial failed. Fix the cause, and give the command again with --resume"
        )
