"""Exploration, in the learner's units. Every dimension draws its own noise."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._actor.actor import Inputs, log_deviations
from td3_train._arrays import HOST, Indices, Rows, device_of, with_rows
from td3_train._collect.holding import ActionRepeat
from td3_train._config.schema import Config
from td3_train._data.noise import noise_deviations
from td3_train._envs.interface import Interface
from td3_train._envs.spaces import first_non_finite
from td3_train._errors import DivergenceError

# From raw inputs to actions from -1 to 1, or to a stochastic actor's last sums.
Network = Callable[[Rows], Rows]


class Explorer:
    """Chooses the actions of a batch of envs, for the agent and for a worker alike."""

    def __init__(self, config: Config, interface: Interface, random: np.random.Generator) -> None:
        self._config, self._actions, self._random = config, interface.actions, random
        self._frame_size = interface.actor_observations.size
        self._sensor_noise = noise_deviations(config, interface)
        self.history = Inputs.of(config, interface).history()
        # For each env: the last noise, and the number of the actor whose turn it is.
        self._noise, self._turns = np.zeros((0, interface.actions.size)), np.zeros(0, np.intp)
        sizes = self._frame_size, interface.actions.size
        self._holding = (
            ActionRepeat(config.warmup_hold, *sizes, random) if config.warmup_hold > 1 else None
        )

    def reserve(self, count: int) -> None:
        if self._holding:
            self._holding.reserve(count)
        self.history.reserve(count)
        self._noise, self._turns = with_rows(self._noise, count), with_rows(self._turns, count)

    def act(
        self, envs: Indices, rows: Rows, actors: Sequence[Network], explores: bool = True
    ) -> Rows:
        """In the env's units. The actors take turns, and during the warm-up there are none."""
        device = device_of(rows)
        inputs = exact = self.history.inputs(envs, rows[:, : self._frame_size])
        if actors and explores and self._sensor_noise is not None:
            draws = self._random.standard_normal(inputs.shape, np.float32)
            inputs = inputs + device.put(draws * self._sensor_noise)
        if not actors:
            unit = self._warm_up(len(envs))
            if self._holding:
                frames = HOST.put(rows[:, : self._frame_size]).astype(float)
                unit = self._holding.held(envs, frames, unit)
            unit = device.put(unit)
        elif self._config.stochastic_actor:
            unit = self._draw(envs, inputs, actors, explores)
        elif explores:
            unit = self._take_turns(envs, inputs, actors) + device.put(self._next_noise(envs))
            unit = self._actions.clip_unit(unit)
        else:
            unit = actors[0](inputs)
        if actors and first_non_finite(unit):
            raise DivergenceError("the actor's output is NaN")
        if self.history.is_needed:
            self.history.advance(envs, exact, device.cast(unit, "float32"))
        return self._actions.from_unit(unit)

    def end(self, envs: Indices) -> None:
        self.history.end(envs)
        self._noise[envs] = 0
        if self._holding:
            self._holding.end(envs)

    def _warm_up(self, count: int) -> Doubles:
        config, shape = self._config, (count, self._actions.size)
        if config.warmup_kind == "uniform":
            return self._random.uniform(-1, 1, shape)
        return np.clip(self._random.normal(0, config.warmup_noise, shape), -1, 1)

    def _draw(self, envs: Indices, inputs: Rows, actors: Sequence[Network], explores: bool) -> Rows:
        device, size = device_of(inputs), self._actions.size
        sums = self._take_turns(envs, inputs, actors if explores else actors[:1])
        if not explores:
            return device.xp.tanh(sums[:, :size])
        deviations = device.xp.exp(log_deviations(sums[:, size:]))
        return device.xp.tanh(sums[:, :size] + deviations * device.put(self._next_noise(envs)))

    def _take_turns(self, envs: Indices, inputs: Rows, actors: Sequence[Network]) -> Rows:
        if len(actors) == 1:
            return actors[0](inputs)
        turns = self._turns[envs]
        self._turns[envs] = 1 - turns
        if turns.min() == turns.max():
            return actors[turns[0]](inputs)
        device = device_of(inputs)
        return device.xp.where(device.put(turns[:, None] == 0), *(act(inputs) for act in actors))

    def _next_noise(self, envs: Indices) -> Doubles:
        """Gaussian noise, or an Ornstein-Uhlenbeck process's next step."""
        config = self._config
        deviation = 1 if config.stochastic_actor else config.exploration_noise
        noise = self._random.normal(0, deviation, (len(envs), self._actions.size))
        if config.noise_kind == "ou":
            kept = (1 - config.ou_theta * config.ou_dt) * self._noise[envs]
            self._noise[envs] = noise = kept + math.sqrt(config.ou_dt) * noise
        return noise

    def capture(self) -> dict[str, Rows]:
        held = self._holding.capture() if self._holding else {}
        return {"noise": self._noise, "turns": self._turns, **held, **self.history.capture()}

    def restore(self, arrays: Mapping[str, Rows]) -> None:
        self._noise, self._turns = arrays["noise"], arrays["turns"]
        self.history.restore(arrays)
        if self._holding:
            self._holding.restore(arrays)
