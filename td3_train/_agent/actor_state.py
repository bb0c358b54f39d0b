"""What an agent consists of that has only an actor, as the best checkpoint does."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from td3_train._actor.trained import ACTORS, TrainedActor
from td3_train._arrays import Indices, Rows, device_of
from td3_train._collect.exploration import Explorer
from td3_train._config.settings import amend
from td3_train._envs.spaces import first_non_finite
from td3_train._errors import TransitionError


class ActorState:
    """It acts like an `AgentState`, where the rows are."""

    def __init__(self, checkpoint: str, trained: TrainedActor, changes: Mapping[str, Any]) -> None:
        self.checkpoint, self.steps, self.updates = checkpoint, trained.steps, trained.updates
        self.config = amend(trained.config, changes)
        self.interface = trained.interface.described_by(self.config)
        self._trained = replace(trained, config=self.config, interface=self.interface)
        names = list(ACTORS)[: 1 + self.config.optimistic_actor]
        self._actors = [self.trained(name).explorer for name in names]
        random = np.random.default_rng(self.config.seed)
        self._explorer = Explorer(self.config, self.interface, random)
        self._slots: dict[Hashable, int] = {}

    def trained(self, which: str = "main") -> TrainedActor:
        return replace(self._trained, which=which)

    def slots(self, env_indices: Iterable[Hashable]) -> Indices:
        slots = [self._slots.setdefault(index, len(self._slots)) for index in env_indices]
        self._explorer.reserve(len(self._slots))
        return np.array(slots, np.intp)

    def all_slots(self) -> Indices:
        return np.arange(len(self._slots))

    def act(self, slots: Indices, rows: Rows, explores: bool) -> Rows:
        if place := first_non_finite(rows):
            names = self.interface.actor_observations.names
            element = names[place[1]] if names else place[1]
            raise TransitionError(f"the observation is NaN or infinite in element {element!r}")
        self._actors = [actor.on(device_of(rows)) for actor in self._actors]
        networks = [actor.unit_actions for actor in self._actors]
        return self._explorer.act(slots, rows, networks, explores)

    def end(self, slots: Indices) -> None:
        self._explorer.end(slots)
