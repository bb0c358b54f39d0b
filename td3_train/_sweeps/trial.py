"""One trial, in a process of its own, on whichever node Ray has given it."""

import signal
import tempfile
from collections.abc import Callable
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve._shared.errors import Td3Error, UsageError
from td3_serve._shared.files import fingerprint
from td3_train._cluster import tasks
from td3_train._cluster.env_package import EnvPackage
from td3_train._cluster.session import session_folder
from td3_train._config.editing import write_config
from td3_train._config.presets import PRESETS
from td3_train._config.settings import Settings, resolve, to_toml
from td3_train._data.sources import is_minari
from td3_train._envs.make import describe_failure
from td3_train._run.checkpoint import read_header, read_state
from td3_train._run.folder import BEST, CONFIG, LATEST, holds_run
from td3_train._run.metrics import read_metrics
from td3_train._sweeps.folder_sync import read_run, write_run
from td3_train._sweeps.record import Outcome, Trial, first_difference


def _expect_same(settings: Settings, folder: Path) -> int:
    """Gives the run's steps."""
    steps, found = read_header(folder / LATEST)
    # The env's own wrapper may have turned normalisation on.
    implied = found.model_dump(include={"normalize_observations", "observation_clip"})
    if name := first_difference(found, resolve(implied | settings)):
        raise UsageError(f"its folder holds another run, whose {name} is {getattr(found, name)!r}")
    return steps


def _train(
    settings: Settings, until: int, folder: Path, data: list[Path], on_save: Callable[[], None]
) -> Outcome:
    from td3_train._run.train import train

    seen, resume, total = fingerprint(folder / LATEST), holds_run(folder), resolve(settings).steps
    saved = _expect_same(settings, folder) if resume else 0

    def returns() -> list[float]:
        rows = (row for row in read_metrics(folder) if until <= row["step"] <= saved)
        return [row["eval_return"] for row in rows if "eval_return" in row]

    def notice_save() -> None:
        nonlocal seen
        if seen != (seen := fingerprint(folder / LATEST)):
            on_save()

    def watch(progress: Any) -> bool:
        notice_save()
        return bool(progress.step < until)

    if saved < until or not returns():
        # Stopped during its evaluation, it must repeat that without taking another step.
        options: Settings = settings | {"steps": total if saved < until else saved}
        options |= {"resume": True} if resume else {"data": data}
        try:
            train(out=folder, callback=watch, progress=False, **options)
        finally:
            if until <= saved < total:
                config = read_header(folder / LATEST)[1]
                write_config(folder / CONFIG, config.model_copy(update={"steps": total}))
            notice_save()
        saved = read_header(folder / LATEST)[0]
    if not returns():
        raise UsageError(f"its metrics.csv has no evaluation from step {until} on")
    best = read_state(folder / BEST)["eval_return"]
    return Outcome(returns={until: returns()[0]}, best_return=best)


def _train_away(
    settings: Settings, until: int, home: Path, data: list[Path], package: EnvPackage, relay: Any
) -> Outcome:
    def send() -> None:
        named = {"env": package.env, "steps": resolve(settings).steps}
        config = to_toml(read_header(folder / LATEST)[1].model_copy(update=named))
        files = read_run(folder) | {CONFIG: np.frombuffer(config.encode(), np.uint8)}
        tasks.result_of(relay.store.remote(home, attempt, files))

    with tempfile.TemporaryDirectory(dir=session_folder()) as scratch:
        # A Minari dataset is read from the node's own store.
        named, data = list(filter(is_minari, data)), list(filterfalse(is_minari, data))
        attempt, files, logs = tasks.result_of(relay.load.remote(home, data))
        write_run(folder := Path(scratch, "run"), files)
        data = [Path(scratch, f"{i}-{data[i].name}") for i in range(len(logs))]
        for file in data:
            logs.pop(0).tofile(file)
        del files
        return _train(settings, until, folder, data + named, send)


def run_trial(
    trial: Trial, until: int, folder: Path, data: list[Path], package: EnvPackage, relay: Any
) -> Outcome:
    """A failure is a result, so that it is not tried again."""
    tasks.take_signals()
    tasks.import_for_good("td3_train._run.train")
    tasks.take_warnings(lambda message: relay.warn.remote(f"{trial.name}: {message}"))
    # In this process, which is the trial's alone, the preset is what it was when the sweep began.
    PRESETS[trial.preset["preset"]] = trial.preset
    try:
        settings = trial.settings | {"env": package.open()}
        if package.is_at_home:
            return _train(settings, until, folder / trial.name, data, lambda: None)
        return _train_away(settings, until, folder / trial.name, data, package, relay)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            tasks.end_or_restart()
        return Outcome(error=str(error) if isinstance(error, Td3Error) else describe_failure(error))
