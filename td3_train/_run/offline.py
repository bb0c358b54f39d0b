"""`offline`: a run that learns from logs alone. Each of its steps is one update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from td3_serve._shared.errors import UsageError
from td3_train._actor.actor import Actor, ActorController
from td3_train._config.schema import Config
from td3_train._config.settings import Settings
from td3_train._data.datasets import term_sizes
from td3_train._data.sources import Log
from td3_train._envs.actions import with_open_ends
from td3_train._envs.batch import EnvBatch
from td3_train._envs.facts import described
from td3_train._envs.interface import Interface
from td3_train._evaluate.episodes import Episodes, Evaluation, Plan
from td3_train._run.checkpoint import Arrays, Checkpoint


class NoCollection:
    """Stands in the loop where a `Collector` would. An env, if there is one, only evaluates."""

    count, time_limit = 1, 0

    def __init__(self, eval_envs: EnvBatch | None) -> None:
        self._eval_envs = eval_envs
        self.on_gap: Callable[[Any], None] = lambda _: None

    def evaluate(
        self, actor: Actor, seed: int, plan: Plan, on_step: Callable[[], None]
    ) -> Evaluation:
        assert self._eval_envs
        controller = ActorController(actor, self._eval_envs.count)
        return Episodes(*plan).run(self._eval_envs, controller, seed, on_step).result()

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        """What a `Collector` takes for no episode yet, so that the run can go on online."""
        return {"starts": 0, "traces": []}, {}

    def restore(self, checkpoint: Checkpoint) -> None:
        pass

    def resume(self) -> list[int]:
        return []

    def stop(self) -> None:
        pass


def _unbounded(sizes: Mapping[str, int]) -> spaces.Space[Any]:
    boxes = {term: spaces.Box(-np.inf, np.inf, (size,)) for term, size in sizes.items()}
    return boxes[""] if "" in boxes else spaces.Dict(list(boxes.items()))


def spaces_of(log: Log) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """For observations and for actions. They are open, unless the source states them."""
    if log.spaces:
        return log.spaces
    try:
        return _unbounded(term_sizes(log.arrays, "obs")), _unbounded(
            term_sizes(log.arrays, "action")
        )
    except UsageError as error:
        raise UsageError(f"{log.source}: {error}") from None


def interface_of_logs(logs: Sequence[Log], config: Config) -> Interface:
    return described(Interface.of(*spaces_of(logs[0]), config), logs[0].facts, config)


def bounds_in(logs: Sequence[Log], config: Config) -> Settings:
    """The settings for the ends of the actions that neither the user nor the source has given."""
    opened = with_open_ends(config, spaces_of(logs[0])[1]).model_copy(update={"safe_action": None})
    interface = interface_of_logs(logs, opened)
    seen = np.vstack([log.steps(interface, lambda *_: 0.0).action for log in logs])
    if not np.ptp(seen, axis=0).any():
        raise UsageError("the data has one action only, so there is nothing to learn from it")
    ends = {"action_low": seen.min(0), "action_high": seen.max(0)}
    ends = {n: each for n, each in ends.items() if getattr(config, n) != getattr(opened, n)}
    usual = np.quantile(seen, [0.02, 0.98], axis=0, method="nearest")
    spread = np.ptp(usual, axis=0)
    for name, each in ends.items():
        for i in np.flatnonzero((abs(each - usual).min(0) > 20 * spread) & (spread > 0)):
            raise UsageError(
                f"action {i} is nearly always from {usual[0, i]:g} to {usual[1, i]:g}, but also "
                f"{each[i]:g}, which would become its bound. Give {name}"
            )
    return {name: tuple(each.tolist()) for name, each in ends.items()}
