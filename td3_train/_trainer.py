"""`train`: sets up a new or resumed run, and hands it to the loop."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from td3_serve._errors import Td3Error, UsageError, listing
from td3_serve._files import write_atomically
from td3_train import _run_folder as run_folder
from td3_train._agent import Agent
from td3_train._checkpoint import open_checkpoint
from td3_train._cluster import require_ray
from td3_train._collector import Collector, LocalCollector
from td3_train._config import Config, first_update
from td3_train._envs import AnyEnv, share_a_robot, single_spaces
from td3_train._envs.facts import read_facts, registered_id
from td3_train._envs.make import make_env, short_name
from td3_train._envs.stream import Stream
from td3_train._envs.wrappers import Unwrapping, unwrap
from td3_train._loop import Callback, Judge, Loop
from td3_train._metrics import read_metrics
from td3_train._reporter import Reporter
from td3_train._settings import (
    PathLike,
    Settings,
    amend,
    gather,
    merge,
    read_settings,
    resolve,
    to_toml,
)
from td3_train._spaces import Interface

if TYPE_CHECKING:
    from td3_train._cluster.fleet import Fleet


@dataclass(frozen=True)
class Run:
    """A run folder, usable as a path, and the agent as training left it."""

    path: Path
    agent: Agent
    best_return: float | None

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    env: "str | AnyEnv | None" = None,
    preset: str | None = None,
    *,
    config: PathLike | None = None,
    data: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    address: str | None = None,
    callback: Callback | None = None,
    eval_env: "AnyEnv | None" = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Do what `td3 train` does. `settings` win over the TOML file `config`, and that over `preset`.

    `env` is a name or an env object. An object is also used to evaluate, between episodes, unless
    there is an `eval_env`; both stay the caller's to close. `address` is Ray's, for `workers`.
    """
    given = gather(config, settings, preset, env if isinstance(env, str) else None)
    own_env = None if env is None or isinstance(env, str) else _checked_object(env, given)
    folder = Path(out) if out else _default_folder(resolve(given), own_env)
    reporter = Reporter(progress)

    with ExitStack() as stack:
        setup = _Setup(stack, folder, own_env, eval_env, address, reporter)
        agent, loop = setup.resume(given) if resume else setup.start(given, data)
        run_folder.remove_leftovers(folder)
        write_atomically(folder / run_folder.CONFIG, to_toml(agent.config).encode())
        run_folder.record_versions(folder, agent.steps)
        with _torch_threads(agent.config.threads):
            loop.run(callback)
    if agent.updates == 0:
        warnings.warn(
            f"the actor is untrained: learning starts at step {first_update(agent.config)}, and "
            f"the run stopped at {agent.steps}",
            stacklevel=2,
        )
    return Run(folder, agent, loop.best_return)


def _checked_object(env: Any, given: Settings) -> AnyEnv:
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise UsageError(f"the env must be a name or a gymnasium env, not {type(env).__name__}")
    if given.get("env_kwargs"):
        raise UsageError("env_kwargs are for an env that td3 makes, and this one is made already")
    given.pop("env", None)
    return env


def _default_folder(config: Config, own_env: "AnyEnv | None") -> Path:
    if own_env is None and config.env is None:
        raise UsageError("name an env to train on, or with --resume the run's folder in --out")
    name = short_name(config.env or "") if own_env is None else type(own_env.unwrapped).__name__
    return run_folder.default_folder(f"{name}-{config.preset}-seed{config.seed}")


def _holds_nothing_to_lose(folder: Path) -> bool:
    """As after an env's first step has failed: no step is stored, and no setting was edited."""
    with suppress(Td3Error, OSError), open_checkpoint(folder / run_folder.LATEST) as checkpoint:
        state = checkpoint.state
        return (
            "collector" in state
            and state["steps"] == state["agent"]["logged"] == 0
            and not (folder / run_folder.BEST).exists()
            and not read_metrics(folder)
            and (folder / run_folder.CONFIG).read_bytes() == to_toml(checkpoint.config).encode()
        )
    return False


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass
class _Setup:
    """Everything that can be refused is, before anything is written."""

    stack: ExitStack
    folder: Path
    own_env: "AnyEnv | None"
    eval_env: "AnyEnv | None"
    address: str | None
    reporter: Reporter

    def start(self, given: Settings, data: PathLike | None) -> tuple[Agent, Loop]:
        config = resolve(given)
        self._expect_free()
        found = self._open_env(config.env, config)
        if found.normalizes and not config.normalize_observations:
            if given.get("normalize_observations") is not None:
                raise UsageError(
                    "the env has NormalizeObservation, so normalize_observations is on"
                )
            config = config.model_copy(update={"normalize_observations": True})
        if self.own_env is not None:
            config = config.model_copy(update={"env": registered_id(found)})
        to_toml(config)
        agent = Agent._new(
            config, Interface.of(*single_spaces(found.env), config, read_facts(found))
        )
        if data:
            self.reporter.say(f"Read {agent.add_data(data):,} transitions from {data}")
        loop = self._loop(agent, found, config.env)

        self.stack.enter_context(run_folder.sole_writer(self.folder))
        self._expect_free()
        loop.save()  # first, so that a run that exists at all can be resumed
        self.reporter.say(f"Training {config.preset} for {config.steps} steps in {self.folder}")
        return agent, loop

    def resume(self, given: Settings) -> tuple[Agent, Loop]:
        run_folder.expect_run(self.folder)
        self.stack.enter_context(run_folder.sole_writer(self.folder))
        file = self.folder / run_folder.CONFIG
        with open_checkpoint(self.folder / run_folder.LATEST) as checkpoint:
            before = checkpoint.config
            changes = merge(read_settings(file) if file.exists() else {}, given)
            # A checkpoint never chooses code to run: the name comes from the user or the config.
            name = changes.get("env") or (before.env if before.env in gymnasium.registry else None)
            if name and before.env and short_name(name) != short_name(before.env):
                raise UsageError(f"{self.folder} was trained on {before.env}, not on {name}")
            config = amend(before, changes)
            if config.steps < checkpoint.state["steps"]:
                raise UsageError(
                    f"{self.folder} is at step {checkpoint.state['steps']} already, and --steps "
                    f"{config.steps} is the run's total. Give a larger one"
                )
            found = self._open_env(name, config)
            agent = Agent._restored(checkpoint, changes)
            agent._interface.expect_fit(*single_spaces(found.env))
            loop = self._loop(agent, found, name)
            loop.restore(checkpoint)
        loop.resume_episode()
        self.reporter.say(f"Resuming {self.folder} at step {agent.steps} of {config.steps}")
        return agent, loop

    def _expect_free(self) -> None:
        if (self.folder / run_folder.SWEEP).exists():
            raise UsageError(f"{self.folder} is a sweep. Choose another --out")
        if run_folder.holds_run(self.folder) and not _holds_nothing_to_lose(self.folder):
            raise UsageError(
                f"{self.folder} already holds a run. Go on with --resume, or choose another --out"
            )
        run_folder.expect_no_foreign_files(self.folder, run_folder.RUN_FILES)

    def _make(self, name: str | None, config: Config) -> AnyEnv:
        if name is None:
            raise UsageError("name an env to train on, as in `td3 train Pendulum-v1`")
        return self.stack.enter_context(closing(make_env(name, config.env_kwargs)))

    def _open_env(self, name: str | None, config: Config) -> Unwrapping:
        found = unwrap(self._make(name, config) if self.own_env is None else self.own_env)
        if found.remaining:
            warnings.warn(
                f"wrappers may change observations, actions or the period: "
                f"{listing(found.remaining)}. "
                "The exported policy lacks them, so the robot's code must do the same as they do",
                stacklevel=2,
            )
        return found

    def _loop(self, agent: Agent, found: Unwrapping, name: str | None) -> Loop:
        config, flatten = agent.config, agent._interface.observations.flatten
        judge: Stream | Judge
        stream = judge = Stream(found.env, flatten)
        collector: Collector = LocalCollector(agent, stream)
        second = self.eval_env
        if config.workers:
            collector = fleet = self._fleet(agent, name, len(stream.observations))
            judge = fleet.evaluate
        elif self.address:
            raise UsageError("--address is where the workers run. Give their number in --workers")
        elif second is None and self.own_env is None and config.eval_episodes:
            second = self._make(config.env, config)
        # A function that returns the same robot each time must not have it reset mid-episode.
        if second is not None and not share_a_robot(second, found.env):
            judge = Stream(unwrap(second).env, flatten)
            agent._interface.expect_fit(*single_spaces(judge.env))
        return Loop(agent, collector, judge, self.folder, self.reporter)

    def _fleet(self, agent: Agent, name: str | None, envs: int) -> "Fleet":
        if name is None or self.own_env is not None:
            raise UsageError("workers make their own envs. Give the env's name, not an object")
        require_ray("--workers")
        from td3_train._cluster.fleet import Fleet
        from td3_train._cluster.session import connected

        self.stack.enter_context(connected(self.address))
        return self.stack.enter_context(closing(Fleet(agent, name, envs)))
