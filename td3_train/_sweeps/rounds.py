"""Takes the settings from stop to stop. Without early stopping, there is only the last.

A setting stops with all its seeds. Tune's own schedulers stop single trials, which would leave each
setting its luckiest seeds.
"""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from td3_serve._errors import UsageError, printable
from td3_train._config.schema import Config
from td3_train._reporter import Reporter
from td3_train._run import folder as run_folder
from td3_train._sweeps import tuning
from td3_train._sweeps.ranking import Standing, in_order
from td3_train._sweeps.record import Contender, Outcome, Record
from td3_train._sweeps.trial import Leg, Site


@dataclass(frozen=True)
class Share:
    """What each trial gets. None stands for what its settings need."""

    cpus: float | None
    gpus: float | None

    def bundles(self, config: Config) -> list[dict[str, float]]:
        cpus = config.threads if self.cpus is None else self.cpus
        gpus = float(config.device == "cuda") if self.gpus is None else self.gpus
        for name, amount in ("--cpus", cpus), ("--gpus", gpus):
            if not 0 <= amount < 1e6 or 0 < amount < 0.01 or (amount > 1 and amount % 1):
                raise UsageError(f"{name} is a whole number or a share of one, not {amount:g}")
        if config.threads > math.ceil(cpus):
            raise UsageError(f"threads is {config.threads}, and --cpus only {cpus:g}. Raise --cpus")
        if config.device.startswith("cuda:") or (config.device == "cuda" and not gpus):
            raise UsageError("Ray chooses each trial's GPU. Use --device cuda, with --gpus above 0")
        workers = (
            [{"CPU": float(config.worker_cpus)}] * config.workers if config.worker_cpus else []
        )
        return [{"CPU": cpus, "GPU": gpus}, *workers]

    def device(self, config: Config) -> str:
        return config.device if config.device != "auto" else "cuda" if self.gpus else "cpu"


class Rounds:
    def __init__(self, folder: Path, record: Record, share: Share, reporter: Reporter) -> None:
        self._folder, self._record, self._share, self._reporter = folder, record, share, reporter
        self._failed: set[str] = set()
        self._done = self._due = 0

    def run(self, contenders: list[Contender], site: Site) -> list[Standing]:
        """All the contenders, best first."""
        stopped: list[Standing] = []
        stages = len(contenders[0].stops)
        for stage in range(stages):
            if legs := [leg for each in contenders for leg in self._legs(each, stage)]:
                self._done, self._due = 0, len(legs)
                own, until = legs[0].bundles[0], max(leg.until for leg in legs)
                self._reporter.say(
                    f"Training {len(legs)} of {len(contenders) * self._record.seeds} trials to "
                    f"step {until}, each on {own['CPU']:g} CPU and {own['GPU']:g} GPU"
                )
                tuning.run_legs(legs, site, self._note)
            standings = in_order([self._standing(each, stage) for each in contenders])
            going_on = min(math.ceil(len(standings) / 2), sum(bool(s.returns) for s in standings))
            if stage == stages - 1 or not going_on:
                break
            stopped[:0] = standings[going_on:]
            contenders = [standing.contender for standing in standings[:going_on]]
        return sorted(standings + stopped, key=lambda standing: standing.failures)

    def _outcome(self, run: str) -> Outcome:
        return self._record.outcomes.setdefault(run, Outcome())

    def _standing(self, contender: Contender, stage: int) -> Standing:
        outcomes = [self._outcome(trial.name) for trial in contender.trials]
        return Standing(contender, contender.stops[stage], outcomes)

    def _legs(self, contender: Contender, stage: int) -> list[Leg]:
        config, until, legs = contender.config, contender.stops[stage], []
        for trial in contender.trials:
            if not run_folder.holds_run(self._folder / trial.name):
                self._outcome(trial.name).returns.clear()
            if until not in self._outcome(trial.name).returns and trial.name not in self._failed:
                settings = trial.settings | {"device": self._share.device(config)}
                legs.append(Leg(trial.name, settings, until, self._share.bundles(config)))
        return legs

    def _note(self, leg: Leg, result: dict[str, Any]) -> None:
        outcome = self._outcome(leg.run)
        outcome.error = result.get("failure")
        if outcome.error is None:
            outcome.returns[leg.until], outcome.best_return = result["return"], result["best"]
        else:
            self._failed.add(leg.run)
        self._record.write(self._folder)
        self._done += 1
        for message in result.get("warnings", ()):
            warnings.warn(message, stacklevel=1)
        news = f"failed: {outcome.error}" if outcome.error else f"return {result['return']:.1f}"
        self._reporter.say(printable(f"[{self._done}/{self._due}] {leg.run}: {news}"))
