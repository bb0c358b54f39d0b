"""One trial, on whichever node Ray has given it."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from td3_serve._errors import Td3Error, UsageError
from td3_serve._files import fingerprint
from td3_train._cluster.env_package import EnvPackage
from td3_train._cluster.session import session_folder
from td3_train._config.schema import Config
from td3_train._config.settings import Settings, resolve, to_toml
from td3_train._envs.make import describe_failure
from td3_train._run import folder as run_folder
from td3_train._run.checkpoint import read_header, read_state
from td3_train._run.metrics import read_metrics
from td3_train._sweeps.depot import Copy
from td3_train._sweeps.record import first_difference


@dataclass(frozen=True)
class Leg:
    """A trial's way to its next stop."""

    run: str
    settings: Settings
    until: int
    # Of Ray's resources: the trial's own, and then its workers'.
    bundles: list[dict[str, float]]


@dataclass(frozen=True)
class Site:
    """What all trials share. `data` has the logs' paths at home, and `contents` their bytes."""

    folder: Path
    package: EnvPackage
    depot: Any
    data: list[Path]
    contents: list[Any]


def _expect_same(leg: Leg, found: Config) -> None:
    # The env's own wrapper may have turned normalisation on.
    implied = {
        name: getattr(found, name) for name in ("normalize_observations", "observation_clip")
    }
    wanted = resolve(implied | leg.settings)
    if name := first_difference(found, wanted):
        raise UsageError(f"its folder holds another run, whose {name} is {getattr(found, name)!r}")


def _train(
    leg: Leg, env: str, folder: Path, data: list[Path], on_save: Callable[[Config], None]
) -> dict[str, Any]:
    from td3_train._run.loop import Progress
    from td3_train._run.train import train

    latest = folder / run_folder.LATEST
    seen, config = fingerprint(latest), None

    def notice_save() -> None:
        nonlocal seen
        if config and seen != (seen := fingerprint(latest)):
            on_save(config)

    def watch(progress: Progress) -> bool:
        nonlocal config
        config = progress.agent.config
        notice_save()
        return progress.step < leg.until

    saved = read_header(latest) if run_folder.holds_run(folder) else None
    if saved:
        _expect_same(leg, config := saved[1])
    # A checkpoint at the very end may have come before the last evaluation.
    if not saved or saved[0] < leg.until or saved[0] == leg.until == saved[1].steps:
        options: Settings = {**leg.settings, "env": env, "progress": False, "resume": bool(saved)}
        try:
            train(out=folder, data=data, callback=watch, **options)
        finally:
            notice_save()
    rows = [row for row in read_metrics(folder) if "eval_return" in row]
    if not (reached := [row for row in rows if row["step"] >= leg.until]):
        raise UsageError(f"its metrics.csv has no evaluation from step {leg.until} on")
    best = read_state(folder / run_folder.BEST)["eval_return"]
    return {"return": reached[0]["eval_return"], "best": best}


def _train_away(leg: Leg, site: Site, env: str, scratch: Path) -> dict[str, Any]:
    folder, data = scratch / "run", []
    copy = Copy(site.depot, leg.run, folder)
    for number, contents in enumerate([] if run_folder.holds_run(folder) else site.contents):
        (file := scratch / f"{number}-{site.data[number].name}").write_bytes(ray.get(contents))
        data.append(file)

    def send(config: Config) -> None:
        copy.send(to_toml(config.model_copy(update={"env": site.package.env})).encode())

    return _train(leg, env, folder, data, send)


def run_leg(choice: dict[str, int], legs: list[Leg], site: Site) -> dict[str, Any]:
    """A failure is a result. Only the loss of the process makes Tune try again."""
    leg = legs[choice["leg"]]
    with warnings.catch_warnings(record=True) as caught:
        try:
            env = site.package.open()
            if site.package.is_at_home:
                result = _train(leg, env, site.folder / leg.run, site.data, lambda _: None)
            else:
                with tempfile.TemporaryDirectory(dir=session_folder()) as scratch:
                    result = _train_away(leg, site, env, Path(scratch))
        except Exception as error:
            is_ours = isinstance(error, Td3Error)
            result = {"failure": str(error) if is_ours else describe_failure(error)}
    return result | {"warnings": [str(warning.message) for warning in caught]}
