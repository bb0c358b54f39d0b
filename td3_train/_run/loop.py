"""The training loop: collect, store, update, and at intervals evaluate, log and save."""

import warnings
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from td3_serve._shared.errors import Td3Error, UsageError
from td3_train._actor.actor import Actor, ActorController
from td3_train._actor.diagnosis import diagnose
from td3_train._actor.trained import TrainedActor
from td3_train._agent.agent import Agent, agent_of
from td3_train._agent.state import AgentState
from td3_train._arrays import Indices
from td3_train._collect.collector import Collector
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.vector import VectorEnvs
from td3_train._errors import DivergenceError
from td3_train._evaluate.episodes import Episodes, Evaluation, Plan, cap_notice
from td3_train._learn.losses import Losses
from td3_train._numbers import rounded
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder, stopping, watchdog as waits
from td3_train._run.best import Best
from td3_train._run.checkpoint import Checkpoint, write_checkpoint
from td3_train._run.live_folder import LiveFolder
from td3_train._run.metrics import Metrics
from td3_train._run.offline import NoCollection
from td3_train._run.time_limit import DetectedLimits, TimeLimits, Trial
from td3_train._run.totals import EpisodeTotals
from td3_train._run.watchdog import Watchdog

if TYPE_CHECKING:
    from td3_train._collect.worker_pool import WorkerPool

# Added to the run's seed. `td3 eval` starts at 0, so it does not repeat the episodes that chose the
# best checkpoint.
_EVALUATION_SEEDS = 1_000_000

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Progress:
    """What a callback is given for each transition. Returning False stops the run, saved."""

    agent: Agent
    step: int
    # Each is None unless this step updated, ended an episode, or evaluated.
    losses: Losses | None
    episode_return: float | None
    evaluation: Evaluation | None
    # The numbers in the env's `info` for this step.
    info: dict[str, float] = field(default_factory=dict)


Callback = Callable[[Progress], bool | None]


class Loop:
    """`eval_envs` are the envs to evaluate on. Without them, the source's own envs do."""

    def __init__(
        self,
        state: AgentState,
        source: "Collector | WorkerPool | NoCollection",
        eval_envs: EnvBatch | None,
        best: Best,
        limits: TimeLimits,
        folder: LiveFolder,
        reporter: Reporter,
        watchdog: Watchdog,
    ) -> None:
        self._state, self._config, self.agent = state, state.config, agent_of(state)
        self._source = source
        self._folder, self._reporter, self._watchdog = folder, reporter, watchdog
        state.slots(range(source.count))
        self._totals = EpisodeTotals(source.count)
        self._evaluate_on: Callable[[Actor, int, Plan, Callable[[], None]], Evaluation]
        if isinstance(source, Collector):
            self._host = None if eval_envs else source
            self._evaluate_on = partial(self._run_episodes_on, eval_envs or source.envs)
        else:
            self._host, self._evaluate_on = None, source.evaluate
            source.on_gap = self._end_episodes
        self.best = best
        # Whose code is running or has raised, unless it is td3's own.
        self._turn: stopping.Turn | None = None
        # Whether an env's next call may be a reset, where it may install signal handlers.
        self._may_reset = True
        # The steps at which the last evaluation ended, and at which its actor was taken.
        self._evaluated_at = self._newest_actor = 0
        self._saved_at = state.steps
        self._guests_actor: TrainedActor | None = None
        self._limits = limits
        self._use_time_limits()
        self._unreported: Evaluation | None = None
        self._warned_of_cap = False

    def _trial(self, steps: int) -> Evaluation:
        given = self._state.trained().actor, _EVALUATION_SEEDS, (1, steps, 0)
        return self._call(
            "evaluation", self._evaluate_on, *given, self._watchdog.raise_if_interrupted
        )

    def _use_time_limits(self) -> None:
        self._source.time_limit = self._limits.found.restart
        self._state.time_limit = self._limits.found.evaluation
        self.best.limit_to(self._state.time_limit)

    def _restart_if_endless(self) -> None:
        state, trial = self._state, None if self._host else self._trial
        self._limits.review_training(state.steps, self._totals.longest, trial)
        if steps := self._limits.found.restart:
            self._reporter.say(
                f"The env does not end its episodes, so it is restarted every {steps} steps. To "
                "choose another length, or 0 for none, set max_episode_steps"
            )
            self._source.stop()
            self._end_episodes(state.all_slots())
            self._source.time_limit = steps
            if self._host:  # its envs are free now, and an evaluation may soon run among them
                self._review_evaluation(None)

    def _review_evaluation(self, trial: Trial | None) -> None:
        self._limits.review_evaluation(self._totals.longest, trial)
        if self._limits.found.evaluation != self._state.time_limit:
            self._use_time_limits()
            self._call("evaluation", self.best.restore, self._run_episodes)

    def restore(self, checkpoint: Checkpoint) -> None:
        if "collector" in checkpoint.state:  # not in a file of Agent.save
            self._source.restore(checkpoint)
            self._totals.restore(checkpoint.state["episodes"])
            self._evaluated_at = self._newest_actor = checkpoint.state["evaluated_at"]
        if self._config.max_episode_steps == checkpoint.config.max_episode_steps == "auto":
            self._limits.found = DetectedLimits(*checkpoint.state.get("time_limits", ()))
            self._use_time_limits()

    def resume(self) -> None:
        """After `restore`. This steps the envs."""
        self.best.restore(self._run_episodes)
        try:
            continued = self._source.resume()
        except (Exception, SystemExit) as error:
            raise stopping.failure_to_replay(error) from error
        if set(self._totals.running) - set(continued):
            warnings.warn(
                "the env's state cannot be restored, so the episode starts again", stacklevel=2
            )
        self._end_episodes(np.setdiff1d(self._state.all_slots(), continued).astype(np.intp))

    def _end_episodes(self, envs: Indices) -> None:
        """As at a time limit: what was learnt from them stays."""
        self._state.end(envs)
        self._totals.forget(envs[envs < self._source.count])

    def save(self) -> None:
        collector, traces = self._source.capture()
        state, arrays = self._state.capture()
        state |= {
            "collector": collector,
            "episodes": self._totals.capture(),
            "evaluated_at": self._evaluated_at,
            "time_limits": astuple(self._limits.found),
        }
        self._folder.write(
            lambda folder: write_checkpoint(folder / run_folder.LATEST, state, arrays | traces)
        )
        self._saved_at = self._state.steps

    def run(self, callback: Callback | None) -> None:
        self._metrics = Metrics(self._folder, self._state.steps)
        with self._reporter.showing(self._state.steps, self._config.steps):
            self._watchdog.rescue = self._finish
            try:
                self._train(callback)
            except DivergenceError as error:
                raise stopping.divergence(error, self._folder.path, self._saved_at) from None
            finally:
                self._watchdog.rescue = lambda: None

    def _train(self, callback: Callback | None) -> None:
        state, config, watchdog = self._state, self._config, self._watchdog
        try:
            watchdog.reclaim()
            watchdog.raise_if_interrupted()
            if config.init and config.eval_episodes and not (state.steps or self.best.actor):
                self._evaluate()  # so that no worse actor is called the best
            self._evaluate_if_due()  # one that an interrupt cut short
            while state.steps < config.steps and self._advance(callback):
                watchdog.raise_if_interrupted()
                if self._is_due(self._saved_at, config.checkpoint_every):
                    self.save()
            if config.eval_episodes and self._newest_actor < state.steps:
                self._evaluate()
        except DivergenceError:
            raise
        except BaseException as error:
            self._stop_for(error)
        else:
            self._finish()

    def _stop_for(self, error: BaseException) -> None:
        """What was learnt until then is saved. After a signal, an env's failure is no news."""
        self._watchdog.catch_up()
        turn, is_ours = self._turn, self._turn is None and isinstance(error, Exception)
        if is_ours and not isinstance(error, Td3Error | OSError | Warning):
            raise error  # an update may be half done, so the last checkpoint is the better one
        if turn is None and not is_ours and not isinstance(error, waits.Interrupted):
            self._turn = "env"  # a signal handler has raised it, at any point
        if self._watchdog.received and not is_ours:
            return self._finish()
        self._save_as_stopped()
        raise stopping.failure(error, turn, self._state.steps)

    def _save_as_stopped(self) -> None:
        """A step that did not finish leaves training's envs in a state that is not known."""
        if self._turn == "env":
            self._source.stop()
            self._end_episodes(self._state.all_slots())
        self.save()

    def _finish(self) -> None:
        try:
            if self._metrics.written_at < (steps := self._state.steps):
                self._log()
        except (OSError, UsageError):
            self._save_as_stopped()
            raise
        self._save_as_stopped()
        if self._watchdog.received:
            self._reporter.say(
                f"Interrupted, and saved at step {steps}. Go on with "
                + stopping.resume_command(self._folder.path)
            )

    def _call(self, turn: stopping.Turn, function: Callable[..., _Result], *given: Any) -> _Result:
        self._turn = turn
        result = self._watchdog.call(waits.STEP_PATIENCE, function, *given)
        self._turn = None
        return result

    def _advance(self, callback: Callback | None) -> bool:
        """One step of every env, or a worker's several. False if the callback asked to stop."""
        state, go_on = self._state, True
        if isinstance(self._source, NoCollection):
            return self._advance_offline(callback)
        batches = self._call("env", self._source.collect, self._config.steps - state.steps)
        if self._may_reset:
            self._watchdog.reclaim()
        for steps in batches:
            try:
                state.store(steps)
            except Td3Error:
                self._turn = "env"
                raise
            episodes = self._totals.add(steps)
            self._may_reset = bool(episodes)
            if episodes:
                self._limits.note_ended(length for _, length in episodes.values())
            self._metrics.add_steps(steps, episodes.values())
            losses = state.update()
            self._metrics.add_losses(losses)
            if steps is batches[-1]:
                self._do_what_is_due()
            if callback:
                go_on &= self._report(callback, steps, episodes, losses)
        if not batches:  # the envs only reset, or only ran an evaluation's episodes
            self._do_what_is_due()
        self._reporter.advance_to(state.steps)
        return go_on

    def _advance_offline(self, callback: Callback | None) -> bool:
        self._metrics.add_losses(losses := self._state.update())
        self._do_what_is_due()
        self._reporter.advance_to(self._state.steps)
        evaluation, self._unreported = self._unreported, None
        return not callback or self._goes_on(callback, self._state.steps, losses, None, evaluation)

    def _goes_on(self, callback: Callback, *progress: Any) -> bool:
        wanted = self._call("callback", callback, Progress(self.agent, *progress))
        return wanted is None or bool(wanted)

    def _do_what_is_due(self) -> None:
        if self._limits.is_due(self._state.steps):
            self._restart_if_endless()
        self._unreported = self._evaluate_if_due() or self._unreported
        is_last = self._state.steps == self._config.steps  # whose row waits for its evaluation
        if self._is_due(self._metrics.written_at, self._config.log_every) and not is_last:
            self._log()
            self._watchdog.reclaim()

    def _report(
        self,
        callback: Callback,
        steps: Steps,
        episodes: dict[int, tuple[float, int]],
        losses: Losses | None,
    ) -> bool:
        """The losses and the evaluation come with the batch's last transition."""
        go_on, last = True, len(steps.envs) - 1
        evaluation, self._unreported = self._unreported, None
        for row in range(last + 1):
            earned = episodes[row][0] if row in episodes else None
            outcome = (losses, earned, evaluation) if row == last else (None, earned, None)
            info = steps.info.row(row) if steps.info else {}
            go_on &= self._goes_on(callback, self._state.steps - last + row, *outcome, info)
        return go_on

    def _is_due(self, last: int, every: int) -> bool:
        return self._state.steps // every > last // every

    def _evaluate_if_due(self) -> Evaluation | None:
        """On training's own envs, it waits for episodes to end."""
        host, config = self._host, self._config
        if not config.eval_episodes or not self._is_due(self._evaluated_at, config.eval_every):
            return None
        if host and isinstance(host.envs, VectorEnvs):
            return self._evaluate_as_guest(host)
        return None if host and host.envs.is_running.any() else self._evaluate()

    def _evaluate_as_guest(self, host: Collector) -> Evaluation | None:
        """A vector env is only reset as a whole. So some of its envs lend their next episodes."""
        if host.guest is None and host.envs.is_fresh.any():
            self._guests_actor = trained = self._state.trained()
            host.guest = Episodes(*self._plan), ActorController(trained.actor, host.count)
        if not (host.guest and self._guests_actor):
            return None
        episodes, controller = host.guest
        if len(cut := episodes.take_cut()):  # training has the rest of these, with their past
            self._state.take_over(cut, controller.history)
            self._totals.leave_out(cut)
        if episodes.left or len(episodes.envs):
            return None
        host.guest = None
        return self._note(self._guests_actor, episodes.result())

    def _evaluate(self) -> Evaluation:
        self._review_evaluation(self._trial)
        trained = self._state.trained()
        result = self._call("evaluation", self._run_episodes, trained)
        self._watchdog.reclaim()
        return self._note(trained, result)

    def _run_episodes(self, trained: TrainedActor) -> Evaluation:
        seed = (self._config.seed * 1000 + _EVALUATION_SEEDS) % 2**30
        return self._evaluate_on(
            trained.actor, seed, self._plan, self._watchdog.raise_if_interrupted
        )

    def _run_episodes_on(
        self, envs: EnvBatch, actor: Actor, seed: int, plan: Plan, on_step: Callable[[], None]
    ) -> Evaluation:
        return Episodes(*plan).run(envs, ActorController(actor, envs.count), seed, on_step).result()

    @property
    def _plan(self) -> Plan:
        return self._config.eval_episodes, self._config.eval_max_steps, self._state.time_limit

    def _note(self, trained: TrainedActor, result: Evaluation) -> Evaluation:
        config, steps = self._config, self._state.steps
        if result.capped and not self._warned_of_cap:
            self._warned_of_cap = True
            warnings.warn(
                f"{cap_notice(result, config.eval_max_steps)} (eval_max_steps)", stacklevel=2
            )
        is_best = self.best.offer(trained, result)
        self._evaluated_at, self._newest_actor = steps, trained.steps
        self._metrics.add_evaluation(result)
        self._log()
        remarks = ["untrained"] if not trained.is_trained else ["best"] * is_best
        remarks += [diagnosis.symptom] if (diagnosis := diagnose(trained)) else []
        remark = f" ({', but '.join(remarks)})" if remarks else ""
        self._reporter.say(
            f"step {steps:>{len(str(config.steps))}}/{config.steps}: return "
            f"{rounded(result.mean_return)} +- {rounded(result.std_return)}{remark}"
        )
        return result

    def _log(self) -> None:
        self._metrics.write(self._state.steps, self._totals.ended, self._state.learner.updates)
