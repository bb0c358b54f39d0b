"""Chooses the best checkpoint, among evaluations that can be compared."""

import math
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._actor.trained import TrainedActor
from td3_train._config.schema import Config
from td3_train._evaluate.episodes import Evaluation
from td3_train._numbers import rounded
from td3_train._run.checkpoint import read_state, write_checkpoint
from td3_train._run.folder import BEST
from td3_train._run.live_folder import LiveFolder

# What an evaluation's score depends on, beside the actor.
_TERMS = ("eval_episodes", "eval_max_steps", "best_by")
_LOWEST = -sys.float_info.max  # JSON has no infinity


class Best:
    """An untrained actor is the best only until a trained one has been evaluated."""

    def __init__(
        self, folder: LiveFolder, config: Config, has_own_rewards: bool, eval_env: str | None
    ) -> None:
        self._folder, self._config = folder, config
        self._terms: dict[str, Any] = {name: getattr(config, name) for name in _TERMS}
        self._terms |= {"beneath_normalize_reward": has_own_rewards, "eval_env": eval_env or False}
        self._terms["time_limit"] = 0
        self._has_warned = False
        # Whether it is trained, its score and its return.
        self._rank = False, -math.inf, -math.inf
        self._its_terms = self._terms
        self.mean_return: float | None = None
        self.actor: TrainedActor | None = None
        self.untrained_return: float | None = None

    def limit_to(self, steps: int) -> None:
        """Evaluations' episodes end there from now on. Call `restore` next."""
        self._terms = self._its_terms = self._terms | {"time_limit": steps}
        self.untrained_return = None

    def restore(self, evaluate: Callable[[TrainedActor], Evaluation]) -> None:
        """If the terms have changed, the best so far is evaluated on the new ones."""
        if not (path := self._folder.path / BEST).exists():
            return
        trained, state = TrainedActor.load(path), read_state(path)
        self.actor = trained
        self.mean_return = earned = state["eval_return"]
        self._rank = trained.is_trained, state.get("score", earned), earned
        own = state.get("terms") or {name: getattr(trained.config, name) for name in _TERMS}
        self._its_terms = dict.fromkeys(self._terms, False) | own
        if self._its_terms != self._terms and self._config.eval_episodes:
            if self._is_comparable(result := evaluate(trained)):
                self._keep(trained, result, self._score(result))
            else:
                cap = self._its_terms["eval_max_steps"]
                warnings.warn(
                    f"the best checkpoint was evaluated over up to {cap} steps, so returns that "
                    "are cut shorter do not compete with it. To choose anew, move "
                    f"{self._folder.path / BEST} away",
                    stacklevel=2,
                )

    def _score(self, result: Evaluation) -> float:
        """Higher is better. An evaluation that lacks the number is behind all that have it."""
        best_by, values = self._config.best_by, result.info | {"return": result.mean_return}
        name = best_by.removeprefix("-")
        name = name if name in values else re.sub("^eval_(?=return$)|^(eval_)?info/", "", name)
        if name in values:
            return -values[name] if best_by.startswith("-") else values[name]
        if self._rank[1] <= _LOWEST and not self._has_warned:
            lack = f"best_by: the evaluation's info has no number {name!r}"
            if hint := did_you_mean(name, values):
                raise UsageError(f"{lack}.{hint}")
            self._has_warned = True
            warnings.warn(
                f"{lack}, only {listing(values)}. Until it has, the return decides", stacklevel=2
            )
        return _LOWEST

    def _is_comparable(self, result: Evaluation) -> bool:
        is_shorter = self._config.eval_max_steps < self._its_terms["eval_max_steps"]
        return not (is_shorter and result.capped and self._rank[0])

    def offer(self, trained: TrainedActor, result: Evaluation) -> bool:
        """Whether it is the best now."""
        if not trained.is_trained:
            self.untrained_return = result.mean_return
        rank = trained.is_trained, (score := self._score(result)), result.mean_return
        is_best = self._its_terms == self._terms and rank >= self._rank
        if is_best:
            self._keep(trained, result, score)
        return is_best

    def _keep(self, trained: TrainedActor, result: Evaluation, score: float) -> None:
        self.actor, self.mean_return = trained, result.mean_return
        self._rank, self._its_terms = (trained.is_trained, score, result.mean_return), self._terms
        state = {"eval_return": result.mean_return, "score": score, "terms": self._terms}
        state |= trained.description()
        self._folder.write(lambda folder: write_checkpoint(folder / BEST, state, trained.arrays))

    def verdict(self) -> str | None:
        """What the user should know at the end."""
        is_trained, _, earned = self._rank
        if not is_trained or self.untrained_return is None or self.untrained_return <= earned:
            return None
        return (
            f"the untrained actor scored {rounded(self.untrained_return)}, more than the best "
            "trained "
            f"one's {rounded(earned)}. Train on, or see whether the reward pays for doing nothing"
        )
