"""`train`: sets up a new or resumed run, and hands it to the loop."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._actor.diagnosis import diagnose
from td3_train._agent.agent import Agent, state_of
from td3_train._config.editing import write_config
from td3_train._config.schema import Config, first_update
from td3_train._config.settings import PathLike, Settings, as_paths, gather, resolve
from td3_train._data.recordings import Reward
from td3_train._data.sources import absolute
from td3_train._envs.forms import is_env
from td3_train._envs.make import (
    absolute_name,
    describe_failure,
    load_function,
    short_name,
    split_file,
)
from td3_train._learn.threads import torch_threads
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder
from td3_train._run.live_folder import LiveFolder
from td3_train._run.logs import Data
from td3_train._run.loop import Callback
from td3_train._run.metrics import COLUMNS, read_metrics
from td3_train._run.setup import EnvSource, Setup
from td3_train._run.stopping import closing_envs, setting_up
from td3_train._run.watchdog import Watchdog


@dataclass(frozen=True)
class Run:
    """A run folder, usable as a path, and the agent as training left it."""

    path: Path
    agent: Agent
    best_return: float | None

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> dict[str, Doubles]:
        """Each column of metrics.csv, with NaN for an empty cell. `pandas.DataFrame` takes it."""
        rows = read_metrics(self.path)
        names = dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])
        return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}


def train(
    env: "EnvSource | None" = None,
    preset: str | None = None,
    *,
    config: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    reward: Reward | str | None = None,
    topics: Sequence[str] = (),
    out: PathLike | None = None,
    resume: bool = False,
    address: str | None = None,
    callback: Callback | None = None,
    eval_env: "EnvSource | None" = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Do what `td3 train` does. `settings` win over the TOML file `config`, and that over `preset`.

    `env` is a name, a function that returns an env, or an env object. An object is also used to
    evaluate, unless there is an `eval_env`, and stays the caller's to close. `address` is Ray's,
    for `workers`. `reward` is the function for recordings and bags among `data`, or its
    `file.py:name`. `topics` are for bags, as `TERM=TOPIC`.
    """
    given = gather(config, settings, preset, env if isinstance(env, str) else None)
    for name, source in (("env", env), ("eval_env", eval_env)):
        if not (source is None or isinstance(source, str) or callable(source) or is_env(source)):
            raise UsageError(
                f"{name} must be a name, a function or a gymnasium env, not {type(source).__name__}"
            )
    own_env = None if isinstance(env, str) else env
    if own_env is not None:
        _fit_settings(given, own_env)
    folder = LiveFolder(Path(out) if out else _default_folder(resolve(given), own_env))
    # An env may call os.chdir.
    files = Data(
        [absolute(file) for file in as_paths(data)],
        _reward_function(reward),
        [topics] if isinstance(topics, str) else topics,
    )
    eval_env = absolute_name(eval_env) if isinstance(eval_env, str) else eval_env

    with Watchdog() as watchdog, closing(folder), closing_envs(watchdog) as stack:
        setup = Setup(stack, folder, own_env, eval_env, address, Reporter(progress), watchdog)
        loop = setting_up(watchdog, setup.resume if resume else setup.start, given, files)
        agent = loop.agent
        folder.write(run_folder.remove_leftovers)
        folder.write(lambda place: write_config(place / run_folder.CONFIG, agent.config))
        folder.write(lambda place: run_folder.record_versions(place, agent.steps))
        with torch_threads(agent.config.threads or 1):
            loop.run(callback)
    if agent.updates == 0 and not agent.config.init:
        warnings.warn(
            f"the actor is untrained: learning starts at step {first_update(agent.config)}, and "
            f"the run stopped at {agent.steps}",
            stacklevel=2,
        )
    state, best = state_of(agent), loop.best.actor
    state.scale_monitor.name_outliers(agent.steps)
    if diagnosis := diagnose(best if best and best.is_trained else state.trained()):
        warnings.warn(diagnosis.text, stacklevel=2)
    if verdict := loop.best.verdict():
        warnings.warn(verdict, stacklevel=2)
    return Run(folder.path, agent, loop.best.mean_return)


def _reward_function(given: Reward | str | None) -> Reward | None:
    if given is None or callable(given):
        return given
    if not (isinstance(given, str) and (file := split_file(given))):
        raise UsageError(f"the reward is a function, or its name as FILE.py:NAME, not {given!r}")
    if not file[0].is_file():
        raise UsageError(f"there is no reward file {file[0]}")
    try:
        return load_function(*file)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{file[0]} raised {describe_failure(error)}") from error


def _fit_settings(given: Settings, own_env: EnvSource) -> None:
    if given.get("env_kwargs") and is_env(own_env):
        raise UsageError("env_kwargs are for an env that td3 makes, and this one is made already")
    given.pop("env", None)


def _default_folder(config: Config, own_env: "EnvSource | None") -> Path:
    if own_env is None and config.env is None:
        if config.offline:
            return run_folder.default_folder(f"offline-{config.preset}-seed{config.seed}")
        raise UsageError("name an env to train on, or with --resume the run's folder in --out")
    inner = getattr(own_env, "unwrapped", own_env)
    name = (
        short_name(config.env or "")
        if own_env is None
        else getattr(own_env, "__name__", type(inner).__name__)
    )
    return run_folder.default_folder(f"{name}-{config.preset}-seed{config.seed}")
