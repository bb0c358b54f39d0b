"""`sweep`: many seeds and settings on Ray, ranked."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import filterfalse
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from td3_serve._shared.errors import UsageError
from td3_serve._shared.libraries import require
from td3_train._config.schema import Config, warmup
from td3_train._config.settings import PathLike, Settings, as_paths, gather, merge
from td3_train._data.sources import is_minari
from td3_train._envs.make import short_name
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder
from td3_train._run.time_limit import USUAL_LIMIT
from td3_train._run.watchdog import Watchdog
from td3_train._sweeps.record import Record, as_text, begun, first_difference
from td3_train._sweeps.summary import SWEEP_FILES, Summary, summarize, write_files
from td3_train._sweeps.variants import combine

_SEEDS = 3
# The seconds that trials get to save, and to send their checkpoints, once a signal has come.
_PATIENCE = 120
_ELSE = "or start a new sweep in another --out"


def sweep(
    env: str | None = None,
    preset: str | None = None,
    *,
    seeds: int | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: PathLike | None = None,
    stop_early: bool = False,
    config: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    address: str | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
    progress: bool = True,
    **settings: Any,
) -> Summary:
    """Do what `td3 sweep` does. `grid` maps settings to their values. The rest is as in `train`."""
    require("ray")
    if not isinstance(env, str | None):
        raise UsageError("trials make their own envs. Give the env's name, not an object")
    given = gather(config, settings, preset, env)
    wanted = Record(
        settings=_plain(given),
        variants=_plain(combine(grid or {}, Path(search) if search else None)),
        seeds=_SEEDS if seeds is None else seeds,
        stop_early=stop_early,
        data=[str(file if is_minari(file) else file.resolve()) for file in as_paths(data)],
    )
    folder = Path(out) if out else _default_folder(given)
    with ExitStack() as stack:
        if resume:
            Record.read(folder)  # before the lock makes the folder
            stack.enter_context(run_folder.sole_writer(folder))
            wanted = _amended(folder, wanted, seeds)
        summary = _run(stack, folder, wanted, resume, address, (cpus, gpus), Reporter(progress))
        write_files(summary)
    return summary


def _plain(value: Any) -> Any:
    def as_list(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise UsageError(f"a setting cannot hold a {type(other).__name__}")
        return other.tolist()

    return to_jsonable_python(value, fallback=as_list)


def _default_folder(given: Settings) -> Path:
    if not isinstance(given.get("env"), str):
        raise UsageError("name an env to train on, or with --resume the sweep's folder in --out")
    return run_folder.default_folder(f"{short_name(given['env'])}-sweep")


def _amended(folder: Path, wanted: Record, seeds: int | None) -> Record:
    """What is left out stays as it was. Seeds and steps may grow, and the env's file may move."""
    record = Record.read(folder)
    amended = record.model_copy(
        update={
            "settings": merge(record.settings, wanted.settings),
            "seeds": record.seeds if seeds is None else seeds,
            "data": wanted.data or record.data,
        }
    )
    started = record.candidates()
    if not any(begun(folder, started)):  # as after a mistyped env
        amended.stop_early |= wanted.stop_early
        amended.variants = record.variants if wanted.variants == [{}] else wanted.variants
        amended.warmups, amended.lr_decays = [], []
        return amended
    amended.warmups = [warmup(candidate.config) for candidate in started]
    amended.lr_decays = [candidate.config.lr_decay_updates for candidate in started]
    changed = {
        "--grid or --search": wanted.variants not in ([{}], record.variants),
        "--stop-early": wanted.stop_early and not record.stop_early,
        "--data": [Path(f).name for f in amended.data] != [Path(f).name for f in record.data],
    }
    if option := next(filter(changed.get, changed), None):
        raise UsageError(f"the sweep started with another {option}. Leave it as it was, {_ELSE}")
    for old, new in zip(started, amended.candidates(), strict=True):
        # More steps would move the points at which settings have been compared.
        most = old.config.steps if record.stop_early else new.config.steps
        steps = None if old.config.steps <= new.config.steps <= most else "steps"
        if name := steps or first_difference(old.config, new.config):
            before = as_text(getattr(old.config, name))
            raise UsageError(f"the sweep started with --set {name}={before}. Give that, {_ELSE}")
    return amended


def _expect_one_length(configs: Sequence[Config]) -> None:
    if len({config.max_episode_steps for config in configs}) == 1:
        return
    limits = [each.max_episode_steps or each.eval_max_steps for each in configs]
    shortest = min(USUAL_LIMIT if limit == "auto" else limit for limit in limits)
    if any(config.eval_max_steps > shortest for config in configs):
        raise UsageError(
            "returns over episodes of different lengths cannot be ranked. To vary "
            f"max_episode_steps, also give --set eval_max_steps={shortest}"
        )


def _run(
    stack: ExitStack,
    folder: Path,
    record: Record,
    resume: bool,
    address: str | None,
    amounts: tuple[float | None, float | None],
    reporter: Reporter,
) -> Summary:
    """Everything that can be refused is, before anything is written."""

    def expect_free() -> None:
        if run_folder.holds_run(folder):
            raise UsageError(f"{folder} holds a run. Choose another --out")
        if not (folder / run_folder.SWEEP).exists():
            run_folder.expect_no_foreign_files(folder, SWEEP_FILES)
        is_taken = not resume and (folder / run_folder.SWEEP).exists()
        if is_taken and any(begun(folder, Record.read(folder).candidates())):
            raise UsageError(
                f"{folder} already holds a sweep. Go on with --resume, or choose another --out"
            )

    candidates = record.candidates()
    _expect_one_length([candidate.config for candidate in candidates])
    expect_free()
    data = [] if all(begun(folder, candidates)) else as_paths(record.data)
    for file in filterfalse(Path.is_file, filterfalse(is_minari, data)):
        raise UsageError(f"there is no data file {file}")

    from td3_train._cluster.env_package import EnvPackage
    from td3_train._cluster.session import connected, expect_room
    from td3_train._sweeps.scheduler import Scheduler, bundles_for

    needs = {repr(each): each for each in (bundles_for(c.config, *amounts) for c in candidates)}
    watchdog = stack.enter_context(Watchdog())
    watchdog.call(_PATIENCE, stack.enter_context, connected(address, shows_output=False))
    for bundles in needs.values():
        expect_room(bundles, "a trial", "--cpus, --gpus or worker_cpus")
    package = EnvPackage.of(str(record.settings["env"]), but=as_paths(record.data))
    if not resume:
        stack.enter_context(run_folder.sole_writer(folder))
        expect_free()
    record.write(folder)
    scheduler = Scheduler(folder, record, *amounts, reporter, watchdog)
    try:
        return summarize(folder, watchdog.call(_PATIENCE, scheduler.run, candidates, package))
    except KeyboardInterrupt:
        reporter.say(f"Interrupted. Go on with td3 sweep --out {shlex.quote(str(folder))} --resume")
        raise
