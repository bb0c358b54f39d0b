"""An actor, whole: what training acts with, a worker is sent, `eval` runs and `export` writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from td3_train._actor.history import History
from td3_train._actor.layers import Activation, Layer, Linear, run
from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import Device, Indices, Rows, device_of
from td3_train._config.schema import Config
from td3_train._envs.actions import Actions
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import Observations

BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Inputs:
    """What the first layer takes: `frames` observations, and perhaps the previous action."""

    observations: Observations
    frames: int
    action_size: int

    @classmethod
    def of(cls, config: Config, interface: Interface) -> "Inputs":
        action_size = interface.actions.size if config.previous_action else 0
        return cls(interface.actor_observations, config.history, action_size)

    @property
    def columns(self) -> list[int]:
        """For each input, its element of the observation; -1 for the previous action's."""
        return [*range(self.observations.size)] * self.frames + [-1] * self.action_size

    @property
    def size(self) -> int:
        return self.frames * self.observations.size + self.action_size

    def history(self, count: int = 0) -> History:
        history = History(self.observations.size, self.frames, self.action_size)
        history.reserve(count)
        return history


def dense_layers(arrays: Mapping[str, Rows], name: str, config: Config) -> list[Layer]:
    """A trained network up to its last sums, with each batch norm folded into its layer."""
    layers: list[Layer] = []
    for i in range(len(config.actor_hidden) + 1):
        weight, bias = arrays[f"{name}.weight{i}"], arrays[f"{name}.bias{i}"]
        if (gain := arrays.get(f"{name}.gain{i}")) is not None:
            factor = gain / np.sqrt(arrays[f"{name}.variance{i}"] + BATCH_NORM_EPSILON)
            weight, bias = weight * factor[:, None], bias - arrays[f"{name}.mean{i}"] * factor
        layers += [Linear("", weight, bias), Activation(config.actor_activation)]
    return layers[:-1]


def log_deviations(sums: Rows) -> Rows:
    """From the second half of a stochastic actor's last sums. From -10 to 2, and at first -1.2."""
    inner = sums / 6 + 0.5
    return 6 * (np.tanh(inner) if isinstance(inner, np.ndarray) else inner.tanh()) - 4


def deviation_sum(deviation: float) -> float:
    """The inverse of `log_deviations`, from a deviation."""
    return 6 * (math.atanh((max(math.log(deviation), -9) + 4) / 6) - 0.5)


@dataclass(frozen=True)
class Actor:
    inputs: Inputs
    # Of all inputs.
    normalizer: Normalizer | None
    # They end from -1 to 1, which `actions` stretches to its bounds.
    layers: Sequence[Layer]
    actions: Actions

    def on(self, device: Device) -> "Actor":
        normalizer = self.normalizer and self.normalizer.on(device)
        return replace(
            self, normalizer=normalizer, layers=[each.on(device) for each in self.layers]
        )

    def unit_actions(self, inputs: Rows) -> Rows:
        return run(self.layers, self.normalizer(inputs) if self.normalizer else inputs, {})


class ActorController:
    """Runs an actor without noise in a batch of envs: on `device`, or where their rows are."""

    def __init__(
        self, actor: Actor, count: int, dtype: str = "float32", device: Device | None = None
    ) -> None:
        self._actor, self.history = actor, actor.inputs.history(count)
        self.history.past = self.history.past.astype(dtype)
        self._wanted = device
        self._device: Device | None = None

    def reset(self, envs: Indices) -> None:
        self.history.end(envs)

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        """The rows may go on with what only the critics see."""
        rows = self._wanted.put(rows) if self._wanted else rows
        if (device := device_of(rows)) is not self._device:
            self._device, self._actor = device, self._actor.on(device)
        actor = self._actor
        inputs = self.history.inputs(envs, rows[:, : actor.inputs.observations.size])
        unit = actor.unit_actions(inputs)
        self.history.advance(envs, inputs, unit)
        return actor.actions.from_unit(unit)

    def episode(self, observations: Rows) -> Rows:
        """The actions for one episode's observations."""
        first = np.arange(1)
        self.reset(first)
        return np.concatenate([self(first, row[None]) for row in observations])
