"""The training loop: collect, store, update, and at intervals evaluate, log and save."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from td3_serve._errors import Td3Error, UsageError
from td3_train._actor.actor import ActorController
from td3_train._actor.trained import TrainedActor
from td3_train._agent.agent import Agent, agent_of
from td3_train._agent.state import AgentState
from td3_train._arrays import Indices
from td3_train._collect.collector import Collector
from td3_train._envs.batch import EnvBatch, Steps
from td3_train._envs.make import describe_failure
from td3_train._envs.vector import VectorEnvs
from td3_train._errors import TrainingError
from td3_train._evaluate.episodes import Episodes, Evaluation, cap_notice
from td3_train._learn.losses import Losses
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder
from td3_train._run.best import Best
from td3_train._run.checkpoint import Checkpoint, write_checkpoint
from td3_train._run.interrupts import Interrupts
from td3_train._run.metrics import Metrics
from td3_train._run.totals import EpisodeTotals

if TYPE_CHECKING:
    from td3_train._collect.worker_pool import WorkerPool

# Added to the run's seed. `td3 eval` starts at 0, so it does not repeat the episodes that chose the
# best checkpoint.
_EVALUATION_SEEDS = 1_000_000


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


class _Interrupted(Exception):
    pass


class Loop:
    """`judges` are the envs to evaluate on. Without them, the source's own envs do."""

    def __init__(
        self,
        state: AgentState,
        source: "Collector | WorkerPool",
        judges: EnvBatch | None,
        best: Best,
        folder: Path,
        reporter: Reporter,
    ) -> None:
        self._state, self._config, self.agent = state, state.config, agent_of(state)
        self._source, self._judges = source, judges
        self._host = source if isinstance(source, Collector) and not judges else None
        self._folder, self._reporter = folder, reporter
        state.slots(range(source.count))
        self._totals = EpisodeTotals(source.count)
        if not isinstance(source, Collector):
            source.on_gap = self._end_episodes
        self.best = best
        self._interrupts = Interrupts()
        # The steps at which the last evaluation ended, and at which its actor was taken.
        self._evaluated_at = self._newest_actor = 0
        self._saved_at = state.steps
        self._guests_actor: TrainedActor | None = None
        self._unreported: Evaluation | None = None
        self._warned_of_cap = False

    def restore(self, checkpoint: Checkpoint) -> None:
        if "collector" in checkpoint.state:  # not in a file of Agent.save
            self._source.restore(checkpoint)
            self._totals.restore(checkpoint.state["episodes"])
            self._evaluated_at = self._newest_actor = checkpoint.state["evaluated_at"]

    def resume(self) -> None:
        """After `restore`. This steps the envs."""
        self.best.restore(self._run_episodes)
        continued = self._source.resume()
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
        }
        write_checkpoint(self._folder / run_folder.LATEST, state, arrays | traces)
        self._saved_at = self._state.steps

    def run(self, callback: Callback | None) -> None:
        state, config = self._state, self._config
        self._metrics = Metrics(self._folder, state.steps)
        with self._interrupts, self._reporter.showing(state.steps, config.steps):
            with suppress(_Interrupted):
                self._evaluate_if_due()  # one that an interrupt cut short
                while state.steps < config.steps and self._advance(callback):
                    self._raise_if_interrupted()
                    if self._is_due(self._saved_at, config.checkpoint_every):
                        self.save()
                if config.eval_episodes and self._newest_actor < state.steps:
                    self._evaluate()
            if self._metrics.written_at < state.steps:
                self._log()
            self.save()
            if self._interrupts.received:
                self._reporter.say(
                    f"Interrupted, and saved at step {state.steps}. Go on with --resume"
                )

    def _advance(self, callback: Callback | None) -> bool:
        """One step of every env, or a worker's several. False if the callback asked to stop."""
        state, go_on = self._state, True
        try:
            batches = self._source.collect(self._config.steps - state.steps)
        except Exception as error:
            raise self._failure(error) from _cause(error)
        for steps in batches:
            try:
                state.store(steps)
            except Td3Error as error:
                raise self._failure(error) from None
            episodes = self._totals.add(steps)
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

    def _do_what_is_due(self) -> None:
        self._unreported = self._evaluate_if_due() or self._unreported
        is_last = self._state.steps == self._config.steps  # whose row waits for its evaluation
        if self._is_due(self._metrics.written_at, self._config.log_every) and not is_last:
            self._log()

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
            wanted = callback(Progress(self.agent, self._state.steps - last + row, *outcome, info))
            go_on &= wanted is None or bool(wanted)
        return go_on

    def _is_due(self, last: int, every: int) -> bool:
        return self._state.steps // every > last // every

    def _raise_if_interrupted(self) -> None:
        if self._interrupts.received:
            raise _Interrupted

    def _failure(self, error: Exception) -> Exception:
        """A failing env stops the run, but what was learnt until then is saved."""
        if isinstance(error, _Interrupted):
            return error
        self._source.stop()
        self._end_episodes(self._state.all_slots())
        self.save()
        steps = self._state.steps
        if isinstance(error, Td3Error):
            stop = "" if str(error).endswith((".", "?")) else "."
            return type(error)(f"{error}{stop} The run is saved at step {steps}")
        cause = f"step {steps + 1}: the env raised {describe_failure(error)}"
        return TrainingError(f"{cause}. The run is saved at step {steps}")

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
            episodes = Episodes(self._config.eval_episodes, self._config.eval_max_steps)
            host.guest = episodes, ActorController(trained.actor, host.count)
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
        trained = self._state.trained()
        try:
            result = self._run_episodes(trained)
        except Exception as error:
            raise self._failure(error) from _cause(error)
        return self._note(trained, result)

    def _run_episodes(self, trained: TrainedActor) -> Evaluation:
        config, source = self._config, self._source
        seed = (config.seed * 1000 + _EVALUATION_SEEDS) % 2**30
        if not isinstance(source, Collector):
            return source.evaluate(trained.actor, seed, self._raise_if_interrupted)
        envs, episodes = (
            self._judges or source.envs,
            Episodes(config.eval_episodes, config.eval_max_steps),
        )
        controller = ActorController(trained.actor, envs.count)
        return episodes.run(envs, controller, seed, self._raise_if_interrupted).result()

    def _note(self, trained: TrainedActor, result: Evaluation) -> Evaluation:
        config, steps = self._config, self._state.steps
        if result.capped and not self._warned_of_cap:
            self._warned_of_cap = True
            warnings.warn(
                f"{cap_notice(result, config.eval_max_steps)} (eval_max_steps)", stacklevel=2
            )
        try:
            is_best = self.best.offer(trained, result)
        except UsageError as error:
            raise self._failure(error) from None
        self._evaluated_at, self._newest_actor = steps, trained.steps
        self._metrics.add_evaluation(result)
        self._log()
        remark = " (untrained)" if not trained.is_trained else " (best)" if is_best else ""
        self._reporter.say(
            f"step {steps:>{len(str(config.steps))}}/{config.steps}: return "
            f"{result.mean_return:.1f} +- {result.std_return:.1f}{remark}"
        )
        return result

    def _log(self) -> None:
        self._metrics.write(self._state.steps, self._totals.ended, self._state.learner.updates)


def _cause(error: Exception) -> Exception | None:
    """Only the user's own exception has a traceback worth showing."""
    return None if isinstance(error, Td3Error | _Interrupted) else error
