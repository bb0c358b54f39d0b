"""Sets up a new or a resumed run. Everything that can be refused is, before anything is written."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium

from td3_serve._shared.errors import Td3Error, UsageError, listing
from td3_serve._shared.libraries import require
from td3_train._agent.state import AgentState
from td3_train._collect.collector import Collector
from td3_train._config.schema import Config
from td3_train._config.settings import Settings, amend, merge, read_settings, resolve, to_toml
from td3_train._data.hindsight import rows_for
from td3_train._data.sources import Log
from td3_train._envs.actions import with_open_ends
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.changes import expect_alike, expect_unchanged
from td3_train._envs.facts import interface_of, outline, registered_id
from td3_train._envs.forms import (
    AnyEnv,
    env_count,
    is_env,
    is_one_per_process,
    share_a_robot,
    single_spaces,
)
from td3_train._envs.goals import Goals
from td3_train._envs.interface import Interface
from td3_train._envs.make import EnvMaker, batch_for, batch_of, short_name
from td3_train._envs.wrappers import Unwrapping, unwrap
from td3_train._init.logs import carried_over, log_of_run
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder
from td3_train._run.best import Best
from td3_train._run.checkpoint import open_checkpoint, read_header
from td3_train._run.live_folder import LiveFolder
from td3_train._run.logs import Data, add_logs
from td3_train._run.loop import Loop
from td3_train._run.metrics import read_metrics
from td3_train._run.offline import NoCollection, bounds_in, interface_of_logs, spaces_of
from td3_train._run.time_limit import TimeLimits
from td3_train._run.watchdog import Watchdog

if TYPE_CHECKING:
    from td3_train._collect.worker_pool import WorkerPool

# A name, a function that returns an env, or the env itself.
EnvSource: TypeAlias = "str | Callable[..., Any] | AnyEnv"

_UNSCALED = "The task is well scaled, so its observations are used as they are"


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


def _fitted(config: Config, given: Settings, found: Unwrapping, envs: int) -> Config:
    """With what follows from the env."""
    implied: Settings = {"normalize_observations": True} if found.normalizes else {}
    implied |= {"observation_clip": found.clip} if found.clip else {}
    for name, value in implied.items():
        if given.get(name) not in (None, "auto", value):
            raise UsageError(f"the env has NormalizeObservation, so {name} is {str(value).lower()}")
    if given.get("checkpoint_every") is None:
        # A checkpoint holds the whole buffer, so it must not come every few of these cheap steps.
        cheapness = round(min(envs, max(1 / config.updates_per_step, 1)))
        implied["checkpoint_every"] = config.checkpoint_every * cheapness
    return config.model_copy(update=implied)


def _with_logs(config: Config, given: Settings, count: int, has_env: bool) -> Config:
    """With what follows from so many logged transitions, unless it is given."""
    implied: Settings = {"buffer_size": config.buffer_size + rows_for(config, count)}
    implied |= {"normalize_observations": True} if config.offline else {}
    implied |= {"critic_layer_norm": True} if count and not config.batch_norm else {}
    implied |= {} if has_env else {"eval_episodes": 0}
    return config.model_copy(
        update={n: v for n, v in implied.items() if given.get(n) in (None, "auto")}
    )


def _interface(members: Sequence[Unwrapping], logs: Sequence[Log], config: Config) -> Interface:
    interface = interface_of(members, config) if members else interface_of_logs(logs, config)
    if interface.spec:  # only then is ONNX needed
        from td3_train._spec.of_run import with_located_terms

        interface = with_located_terms(interface)
    return interface


def _shown(ends: Sequence[float]) -> str:
    return ", ".join(f"{end:.4g}" for end in ends)


def _point_out_wrappers(names: Sequence[str]) -> None:
    if "NormalizeObservation" in names:
        warnings.warn(
            f"this run cannot be exported, since td3 cannot take over NormalizeObservation among "
            f"{listing(names)}. Leave that wrapper out, and set normalize_observations",
            stacklevel=3,
        )
    elif names:
        warnings.warn(
            f"wrappers may change observations, actions or the period: {listing(names)}. "
            "The exported policy lacks them, so the robot's code must do the same as they do",
            stacklevel=3,
        )


@dataclass
class Setup:
    stack: ExitStack
    live_folder: LiveFolder
    # None if the settings name it.
    own_env: "EnvSource | None"
    eval_env: "EnvSource | None"
    address: str | None
    reporter: Reporter
    watchdog: Watchdog

    @property
    def folder(self) -> Path:
        """To read from and to name. It is asked for anew, since an env may call os.chdir."""
        return self.live_folder.path

    def start(self, given: Settings, data: Data) -> Loop:
        config = resolve(given)
        self._expect_free()
        own, actor = data.read(bool(config.env) or self.own_env is not None), None
        earlier = log_of_run(Path(config.init), bool(own)) if config.init else None
        logs = [*own, earlier] if earlier else own
        if config.offline and not logs:
            raise UsageError("--offline learns from logs alone. Give them in --data")
        members = [unwrap(env) for env in self._open(config.env, config, given)]
        if config.init:
            from td3_train._init.start import adopt

            space = single_spaces(members[0].env)[1] if members else spaces_of(logs[0])[1]
            with warnings.catch_warnings(action="ignore"):  # they come again below
                opened = _interface(members, logs, with_open_ends(config, space))
            config, actor = adopt(config, given, opened)
        elif not members:
            config = config.model_copy(update=bounds_in(logs, config))
        interface = _interface(members, logs, config)
        _point_out_wrappers(interface.exported.wrappers)
        envs = batch_of(members, interface.reader) if members else None
        if envs:
            config = _fitted(config, given, members[0], envs.count)
        if self.own_env is not None:
            config = config.model_copy(update={"env": registered_id(members[0])})
        logged = data.steps(own, interface, config)
        logged += carried_over(earlier, interface, logged) if earlier else []
        del logs, own, earlier
        config = _with_logs(config, given, sum(len(steps.envs) for _, steps in logged), bool(envs))
        to_toml(config)
        state = AgentState(config, interface)
        if actor:
            state.start_from(actor)
        loop = self._loop(state, envs, config.env, logged)

        self.watchdog.hold()
        self.live_folder.claim()
        self._expect_free()
        (self.folder / run_folder.CONFIG).unlink(missing_ok=True)
        loop.save()  # first, so that a run that exists at all can be resumed
        self._announce(
            f"Training {config.preset} for {config.steps} steps in {self.folder}", state, envs
        )
        return loop

    def resume(self, given: Settings, data: Data) -> Loop:
        run_folder.expect_run(self.folder)
        self.live_folder.claim()
        file, latest = self.folder / run_folder.CONFIG, self.folder / run_folder.LATEST
        steps, before = read_header(latest)
        changes = merge(read_settings(file) if file.exists() else {}, given)
        # A checkpoint never chooses code to run: the name comes from the user or the config.
        name = changes.get("env") or (before.env if before.env in gymnasium.registry else None)
        if name and before.env and short_name(name) != short_name(before.env):
            raise UsageError(f"{self.folder} was trained on {before.env}, not on {name}")
        config = amend(before, changes)
        if config.steps < steps:
            raise UsageError(
                f"{self.folder} is at step {steps} already, and --steps {config.steps} is the "
                "run's total. Give a larger one"
            )
        made = self._open(name, config, given)
        with open_checkpoint(self.folder / run_folder.LATEST) as checkpoint:
            state = AgentState.restored(checkpoint, changes)
        _point_out_wrappers(state.interface.exported.wrappers)
        interface, envs = state.interface, None
        if made:
            envs = batch_of(expect_unchanged(interface, state.config, made), interface.reader)
        logs = data.read_new(state, self.reporter.say)
        loop = self._loop(state, envs, name, data.steps(logs, interface, config))
        with open_checkpoint(self.folder / run_folder.LATEST, verified=False) as checkpoint:
            loop.restore(checkpoint)
        loop.resume()
        self._announce(f"Resuming {self.folder} at step {steps} of {config.steps}", state, envs)
        return loop

    def _announce(self, what: str, state: AgentState, envs: EnvBatch | None) -> None:
        say, interface, config = self.reporter.say, state.interface, state.config
        count = envs.count * (config.workers or 1) if envs else 0
        source = "offline" if config.offline else f"with {count} env{'s' * (count > 1)}"
        say(f"{what}, {source}, on {state.device} ({state.executor.name} executor)")
        ends = f"{_shown(interface.actions.low)} to {_shown(interface.actions.high)}"
        if not envs:
            say(f"With no env, nothing is evaluated, and the actions go from {ends}")
        elif config.init and (config.action_low or config.action_high):
            say(f"As in the policy, the actions go from {ends}")
        if config.init and not state.steps:
            say(
                f"The actor starts as {config.init}, and the critics learn alone for "
                f"{config.actor_starts} updates"
            )
        if interface.is_asymmetric:
            critics = interface.critic_terms or interface.observations.places
            say(
                f"The actor sees {listing(interface.actor_observations.places)}, and the critics "
                f"{listing(critics)}"
            )

    def _expect_free(self) -> None:
        if (self.folder / run_folder.SWEEP).exists():
            raise UsageError(f"{self.folder} is a sweep. Choose another --out")
        if run_folder.holds_run(self.folder) and not _holds_nothing_to_lose(self.folder):
            raise UsageError(
                f"{self.folder} already holds a run. Go on with --resume, or choose another --out"
            )
        run_folder.expect_no_foreign_files(self.folder, run_folder.RUN_FILES)

    def _open(self, name: str | None, config: Config, given: Settings) -> list[AnyEnv]:
        """A vector env is used as it is. An offline run may have none."""
        source: Any = name if self.own_env is None else self.own_env
        if source is None and config.offline and not config.her:
            if self.eval_env is not None:
                raise UsageError(
                    "an offline run's env only evaluates, so give it in place of eval_env"
                )
            return []
        if source is None:
            raise UsageError("name an env to train on, as in `td3 train Pendulum-v1`")
        self._maker = None if is_env(source) else EnvMaker(source, config.env_kwargs, self.stack)
        envs = self._maker.several(config.num_envs) if self._maker else [source]
        count = env_count(envs)
        if given.get("num_envs") is not None and config.num_envs not in (1, count):
            raise UsageError(
                f"num_envs is {config.num_envs}, but the env is made already, with {count}. To "
                "have td3 make them, give the name of a single env, or a function that returns one"
            )
        return envs

    def _eval_envs(self, state: AgentState, envs: EnvBatch) -> EnvBatch | None:
        """None where training's envs have to do."""
        config, maker = state.config, self._maker
        source: Any = self.eval_env
        if source is not None and not is_env(source):
            # Only the same env is sure to take the same arguments.
            maker = EnvMaker(source, config.env_kwargs if source == config.env else {}, self.stack)
        elif source is not None or is_one_per_process(envs.env):
            maker = None
        if not config.eval_episodes or (maker is None and source is None):
            return None
        made = maker.several(min(config.num_envs, config.eval_episodes)) if maker else [source]
        if source is not None:
            expect_alike(state.interface, config, made[0])
        # A function that returns the same robot each time must not have it reset mid-episode.
        return None if share_a_robot(made[0], envs.env) else batch_for(state.interface, made)

    def _loop(
        self,
        state: AgentState,
        envs: EnvBatch | None,
        name: str | None,
        logs: Sequence[tuple[Path, Steps]],
    ) -> Loop:
        config = state.config
        if config.her and envs:
            state.experience.goals = Goals(envs.env, state.interface)
        add_logs(state, logs, self.reporter.say)
        if config.eval_episodes and not envs:
            raise UsageError("name the env to evaluate on, or set eval_episodes to 0")
        eval_envs = None
        if envs and not config.workers and not (config.offline and self.eval_env is None):
            eval_envs = self._eval_envs(state, envs)
        eval_env = outline(eval_envs.env) if eval_envs and self.eval_env is not None else None
        best = Best(self.live_folder, config, bool(envs and envs.has_own_rewards), eval_env)
        around = (
            TimeLimits(config, envs.env if envs else None),
            self.live_folder,
            self.reporter,
            self.watchdog,
        )
        if config.offline or not envs:
            loop = Loop(state, NoCollection(eval_envs or envs), None, best, *around)
        elif config.workers:
            loop = Loop(state, self._workers(state, name, envs.count), None, best, *around)
        elif self.address:
            raise UsageError("--address is where the workers run. Give their number in --workers")
        else:
            collector = Collector(
                envs, state.act, config, state.interface, config.seed, config.replay_episode
            )
            loop = Loop(state, collector, eval_envs, best, *around)
        state.scale_monitor.say = state.executor.say = self.reporter.say
        state.scale_monitor.otherwise = [_UNSCALED] * (config.normalize_observations is None)
        return loop

    def _workers(self, state: AgentState, name: str | None, envs: int) -> "WorkerPool":
        if name is None or self.own_env is not None or self.eval_env is not None:
            raise UsageError(
                "workers make their own envs. Give the env's name, not an object, and no eval_env"
            )
        require("ray")
        from td3_train._cluster.session import connected
        from td3_train._collect.worker_pool import WorkerPool

        self.stack.enter_context(connected(self.address))
        return self.stack.enter_context(WorkerPool(state, name, envs))
