"""Successive halving: the settings train up to a milestone, and the better half goes on.

Ray queues the trials and retries them. Ray Tune's schedulers would stop single trials, which leaves
each setting its luckiest seeds.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from td3_serve._shared.errors import UsageError, printable
from td3_train._cluster.env_package import EnvPackage
from td3_train._cluster.tasks import Bundles, Tasks, actor_on_this_node
from td3_train._config.schema import Config
from td3_train._reporter import Reporter
from td3_train._run.folder import holds_run
from td3_train._run.interrupts import Interrupts
from td3_train._sweeps.folder_sync import FolderSync
from td3_train._sweeps.ranking import Score, in_order
from td3_train._sweeps.record import Candidate, Outcome, Record, Trial
from td3_train._sweeps.trial import run_trial

# Ray ends the process after one call, and calls again if the process or its node is lost. As a
# decorator, this would send the function with copies of its module's globals.
_TASK = ray.remote(max_calls=1, max_retries=3)(run_trial)


def bundles_for(config: Config, cpus: float | None, gpus: float | None) -> Bundles:
    """A trial's resources, and then its workers'. None stands for what its settings need."""
    cpus = (config.threads or 1) if cpus is None else cpus
    gpus = float(config.device == "cuda") if gpus is None else gpus
    for name, amount in ("--cpus", cpus), ("--gpus", gpus):
        if not 0 <= amount < 1e6 or 0 < amount < 0.01 or (amount > 1 and amount % 1):
            raise UsageError(f"{name} is a whole number or a share of one, not {amount:g}")
    if (config.threads or 1) > math.ceil(cpus):
        raise UsageError(f"threads is {config.threads}, and --cpus only {cpus:g}. Raise --cpus")
    if config.device.startswith("cuda:") or (config.device == "cuda" and not gpus):
        raise UsageError("Ray chooses each trial's GPU. Use --device cuda, with --gpus above 0")
    workers = [{"CPU": float(config.worker_cpus)}] * config.workers if config.worker_cpus else []
    return [{"CPU": cpus, "GPU": gpus}, *workers]


@dataclass
class Scheduler:
    folder: Path
    record: Record
    cpus: float | None
    gpus: float | None
    reporter: Reporter
    interrupts: Interrupts
    _failed: set[str] = field(default_factory=set)

    def run(self, candidates: list[Candidate], package: EnvPackage) -> list[Score]:
        """All the candidates, best first."""
        stopped: list[Score] = []
        stages = len(candidates[0].milestones)
        for stage in range(stages):
            if due := [(each, trial) for each in candidates for trial in self._due(each, stage)]:
                self._train(due, stage, package)
            scores = in_order([self._score(each, stage) for each in candidates])
            going_on = min(math.ceil(len(scores) / 2), sum(bool(s.returns) for s in scores))
            if stage == stages - 1 or not going_on:
                break
            stopped[:0] = scores[going_on:]
            candidates = [score.candidate for score in scores[:going_on]]
        return sorted(scores + stopped, key=lambda score: score.failures)

    def _score(self, candidate: Candidate, stage: int) -> Score:
        outcomes = [self.record.outcomes[trial.name] for trial in candidate.trials]
        return Score(candidate, candidate.milestones[stage], outcomes)

    def _due(self, candidate: Candidate, stage: int) -> Iterator[Trial]:
        device = candidate.config.device.replace("auto", "cuda" if self.gpus else "cpu")
        for trial in candidate.trials:
            returns = self.record.outcomes.setdefault(trial.name, Outcome()).returns
            if not holds_run(self.folder / trial.name):
                returns.clear()
            if candidate.milestones[stage] not in returns and trial.name not in self._failed:
                yield replace(trial, settings=trial.settings | {"device": device})

    def _train(self, due: list[tuple[Candidate, Trial]], stage: int, package: EnvPackage) -> None:
        own = bundles_for(due[0][0].config, self.cpus, self.gpus)[0]
        self.reporter.say(
            f"Training {len(due)} of {len(self.record.variants) * self.record.seeds} trials to "
            f"step {max(each.milestones[stage] for each, _ in due)}, each on {own['CPU']:g} CPU "
            f"and {own['GPU']:g} GPU"
        )
        with actor_on_this_node(FolderSync) as relay:
            shared = self.folder.resolve(), list(map(Path, self.record.data)), package, relay
            with closing(Tasks()) as tasks:
                for candidate, trial in due:
                    bundles = bundles_for(candidate.config, self.cpus, self.gpus)
                    call = _TASK, (trial, candidate.milestones[stage], *shared)
                    tasks.submit(trial.name, *call, bundles, candidate.config.workers > 0)
                while tasks and not self.interrupts.received:
                    finished = tasks.wait()
                    _repeat_warnings(relay)
                    if finished:
                        self._note(*finished, f"[{len(due) - len(tasks)}/{len(due)}]")
                if tasks:
                    self.reporter.say("Saving the trials that are running")
            _repeat_warnings(relay)
        if self.interrupts.received:
            raise KeyboardInterrupt

    def _note(self, name: str, result: Outcome | RayError, count: str) -> None:
        if isinstance(result, RayError):
            cause = " ".join(str(result).split())
            result = Outcome(error=f"its process was lost again and again. Ray says: {cause}")
        outcome = self.record.outcomes[name]
        outcome.error = result.error
        if result.error is None:
            outcome.returns |= result.returns
            outcome.best_return = result.best_return
            news = f"return {max(result.returns.values()):.1f}"
        else:
            self._failed.add(name)
            news = f"failed: {result.error}"
        self.record.write(self.folder)
        self.reporter.say(printable(f"{count} {name}: {news}"))


def _repeat_warnings(relay: Any) -> None:
    with suppress(RayError):  # as when a signal has come to all of Ray's processes
        for message in ray.get(relay.take_warnings.remote()):
            warnings.warn(message, stacklevel=1)
