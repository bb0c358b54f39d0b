"""An actor with the run that made it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Floats
from td3_train._actor.actor import Actor, Inputs, dense_layers
from td3_train._actor.layers import Activation, Linear
from td3_train._config.schema import DESCRIPTIVE, Config
from td3_train._config.settings import amend, read_settings
from td3_train._data.scaling import Scaling
from td3_train._envs.interface import Interface
from td3_train._run import folder as run_folder
from td3_train._run.checkpoint import Arrays, Checkpoint, open_checkpoint

_INTERFACE = TypeAdapter(Interface)
# What users call each actor, and the name of its network.
ACTORS = {"main": "actor", "optimistic": "optimistic_actor"}
# The array of the actor's raw inputs on some of its newest steps.
RECENT_INPUTS = "statistics.recent_inputs"
_DRAWS = 256


def describe(
    config: Config, interface: Interface, steps: int, updates: int, time_limit: int
) -> dict[str, Any]:
    """The part of a checkpoint's state that every checkpoint has."""
    return {
        "config": config.model_dump(mode="json"),
        "interface": _INTERFACE.dump_python(interface, mode="json"),
        "steps": steps,
        "updates": updates,
        "time_limit": time_limit,
    }


def read_interface(checkpoint: Checkpoint) -> Interface:
    return _INTERFACE.validate_python(checkpoint.state["interface"])


def network_name(which: str, config: Config) -> str:
    if which not in ACTORS:
        raise UsageError(f"the actor is 'main' or 'optimistic', not {which!r}")
    if which == "optimistic" and not config.optimistic_actor:
        raise UsageError("this run has no optimistic actor: that needs the oparl preset's setting")
    return ACTORS[which]


@dataclass(frozen=True)
class TrainedActor:
    """A copy on the host. `arrays` are both actors' and the statistics, as in a checkpoint."""

    config: Config
    interface: Interface
    arrays: Arrays
    steps: int
    updates: int
    which: str = "main"
    # The steps after which an evaluation's episode ends, or 0.
    time_limit: int = 0

    def __post_init__(self) -> None:
        network_name(self.which, self.config)

    @classmethod
    def load(cls, path: Path, which: str = "main") -> "TrainedActor":
        with open_checkpoint(path) as checkpoint:
            arrays = checkpoint.groups(*ACTORS.values(), "statistics", "scaling")
            counts = checkpoint.state["steps"], checkpoint.state["updates"]
            interface, limit = read_interface(checkpoint), checkpoint.state.get("time_limit", 0)
            return cls(checkpoint.config, interface, arrays, *counts, which, limit)

    @property
    def is_trained(self) -> bool:
        config = self.config
        return bool(config.init) or self.updates >= (config.actor_starts or 0) + config.policy_delay

    @cached_property
    def scaling(self) -> Scaling:
        scaling = Scaling(self.interface.stored_observations.size, self.config)
        scaling.restore(self.arrays)
        scaling.statistics.flush()
        return scaling

    @property
    def usual_range(self) -> Floats:
        """Low and high of the stored observations, without their outliers."""
        scaling = self.scaling
        ends = np.where(scaling.has_outlier, scaling.usual, scaling.statistics.extremes)
        return ends[:, :-1].astype(np.float32)

    @property
    def typical_observations(self) -> Floats:
        """Spread like those seen in training. Corners of their range would saturate the tanh."""
        scaling, statistics = self.scaling, self.scaling.statistics
        moments = (scaling.mean, scaling.divisor), (statistics.mean, statistics.deviation)
        mean, deviation = np.where(scaling.has_outlier[:-1], *moments)
        rows = mean + deviation * np.random.default_rng(0).standard_normal((_DRAWS, len(mean)))
        inside = np.clip(rows, *self.usual_range) if statistics.count[0] > 1 else rows
        return np.array(inside[:, : self.interface.actor_observations.size], np.float32)

    @property
    def typical_inputs(self) -> Floats:
        """Those of its newest steps, where the checkpoint has them."""
        if len(recent := self.arrays.get(RECENT_INPUTS, ())) > 1:
            return np.asarray(recent)
        rows = np.pad(self.typical_observations, ((0, 0), (0, 1)))  # a previous action of zero
        return rows[:, Inputs.of(self.config, self.interface).columns]

    @property
    def actor(self) -> Actor:
        """As it is deployed: without the outputs for a stochastic actor's deviations."""
        actor, size = self._up_to_its_sums, self.interface.actions.size
        *hidden, last = actor.layers
        assert isinstance(last, Linear)
        means = Linear("", last.weight[:size], last.bias[:size])
        return replace(actor, layers=[*hidden, means, Activation("tanh")])

    @property
    def explorer(self) -> Actor:
        """What exploration takes. A stochastic one ends with its sums."""
        return self._up_to_its_sums if self.config.stochastic_actor else self.actor

    @property
    def _up_to_its_sums(self) -> Actor:
        inputs, normalizer = Inputs.of(self.config, self.interface), self.scaling.normalizer()
        layers = dense_layers(self.arrays, ACTORS[self.which], self.config)
        return Actor(
            inputs, normalizer and normalizer.picked(inputs.columns), layers, self.interface.actions
        )

    def description(self) -> dict[str, Any]:
        return describe(self.config, self.interface, self.steps, self.updates, self.time_limit)

    def described_by(self, folder: Path) -> "TrainedActor":
        """With the names, period and safe action that its run's config.toml has now."""
        if not (file := folder / run_folder.CONFIG).is_file():
            return self
        settings = {"safe_action": None} | read_settings(file)
        config = amend(self.config, {n: settings[n] for n in DESCRIPTIVE & settings.keys()})
        if config == self.config:
            return self
        return replace(self, config=config, interface=self.interface.described_by(config))


def chosen_actor(path: Path, checkpoint: str | None, which: str) -> tuple[str, TrainedActor]:
    """With its checkpoint's name. An untrained best one yields to the latest."""
    name, file = run_folder.locate(path, checkpoint)
    trained = TrainedActor.load(file, which)
    if name == "best" and not checkpoint and not trained.is_trained:
        return chosen_actor(path, "latest", which)
    return name, trained.described_by(path)
