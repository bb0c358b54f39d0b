"""The update in eager torch, on which the other ways to run it build."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from td3_serve._shared.observation import Floats
from td3_train._actor.actor import dense_layers
from td3_train._actor.layers import Layer, run
from td3_train._actor.normalizer import Normalizer
from td3_train._actor.trained import ACTORS
from td3_train._arrays import HOST, Rows, device_of, gpu
from td3_train._data.experience import Experience
from td3_train._learn.learner import Batch, Learner
from td3_train._learn.threads import torch_threads
from td3_train._reporter import say

# Of the noise that makes a nearby observation, in normalised units, as in CAPS.
_ASIDE_DEVIATION = 0.2


class Executor:
    """Eager torch, which is the reference for the others."""

    name: ClassVar[str] = "torch"

    def __init__(self, learner: Learner, experience: Experience) -> None:
        self.learner, self.experience = learner, experience
        self._device = gpu.torch_device(learner.device)
        self._sensor_noise: Rows = experience.sensor_noise
        if self._sensor_noise is not None:  # a CUDA graph cannot fetch it from the host
            self._sensor_noise = experience.buffer.device.put(self._sensor_noise)
        uses = 2 * (self._sensor_noise is not None) + (learner.config.action_smoothness > 0)
        actions = experience.buffer.columns["action"]
        self.noise_width = actions.stop - actions.start + uses * experience.inputs.size
        self.say: Callable[[str], None] = say
        # On the CPU, they share the learner's memory.
        self._arrays = (
            {}
            if gpu.is_gpu(learner.device)
            else {n: t.numpy() for n, t in learner.tensors().items()}
        )
        # By actor: the count of its steps at which its batch norms were folded, and its layers.
        self._folded: dict[str, tuple[int, list[Layer]]] = {}

    def update(self, random: np.random.Generator) -> None:
        """From the buffer. The host draws for every executor, so one checkpoint serves all."""
        buffer = self.experience.buffer
        buffer.flush()
        places = buffer.draw(random, self.learner.config.batch_size, self.learner.config.recency)
        self.learn(buffer.take(buffer.device.put(places)), random)

    def learn(self, rows: Rows, random: np.random.Generator) -> None:
        """On rows like the buffer's."""
        normalizer = self.experience.normalizers()[0]
        batch, noise = self.batch(
            rows,
            normalizer and normalizer.on(device_of(rows)),
            device_of(rows).put(self.draw_noise(random, len(rows))),
        )
        self.learner.advance(partial(self._descend, batch, noise))

    def draw_noise(self, random: np.random.Generator, rows: int) -> Floats:
        """Standard normal: for the actions, and then for each use in the actor's inputs."""
        return random.standard_normal((rows, self.noise_width), np.float32)

    def batch(self, raw: Rows, normalizer: Normalizer | None, noise: Rows) -> tuple[Batch, Rows]:
        """With the actions' part of the noise. The critics' inputs get none."""
        rows, at = normalizer(raw) if normalizer else raw, self.experience.buffer.columns
        size, start = self.experience.inputs.size, at["action"].stop - at["action"].start
        draws = [noise[:, i : i + size] for i in range(start, self.noise_width, size)]

        def for_actor(field: str, draw: int) -> Rows:
            if self._sensor_noise is None:
                return rows[:, at[field]]
            noisy = raw[:, at[field]] + device_of(raw).put(self._sensor_noise) * draws[draw]
            return normalizer.picked(at[field])(noisy) if normalizer else noisy

        inputs, next_inputs, neighbours = for_actor("obs", 0), for_actor("next_obs", 1), None
        if self.learner.config.action_smoothness:
            later = for_actor("successor", 1) if "successor" in at else next_inputs
            neighbours = device_of(rows).xp.concatenate(
                [later, inputs + _ASIDE_DEVIATION * draws[-1]]
            )
        batch = Batch(
            inputs,
            self._for_critics(rows[:, at["obs"]], rows, at.get("critic_obs")),
            rows[:, at["action"]],
            rows[:, at["return"].start],
            next_inputs,
            self._for_critics(rows[:, at["next_obs"]], rows, at.get("next_critic_obs")),
            rows[:, at["discount"].start],
            neighbours,
        )
        return batch, noise[:, :start]

    def _for_critics(self, inputs: Rows, rows: Rows, their_own: slice | None) -> Rows:
        if their_own is None and self.experience.critic_input_size == inputs.shape[1]:
            return inputs
        parts = [inputs[:, columns] for columns in self.experience.shared_columns]
        return device_of(rows).xp.concatenate(
            parts + ([rows[:, their_own]] if their_own else []), axis=1
        )

    @torch.inference_mode(False)
    def _descend(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        put = self._device.put
        with torch_threads(self.learner.config.threads or 1):
            self.learner.descend(Batch(*map(put, batch.given())), put(noise), actors_turn)

    def act(self, which: str, inputs: Rows) -> Rows:
        """What exploration takes, for normalised inputs, and on their device."""
        if self._arrays and len(inputs) == 1:  # here NumPy is quicker than torch
            sums = run(self._layers(ACTORS[which]), inputs, {})
        else:
            with torch.no_grad():
                sums = getattr(self.learner, ACTORS[which]).forward(self._device.put(inputs))
            sums = HOST.put(sums) if device_of(inputs) is HOST else sums
        return sums if self.learner.config.stochastic_actor else device_of(sums).xp.tanh(sums)

    def _layers(self, name: str) -> list[Layer]:
        config, updates = self.learner.config, self.learner.updates
        version = updates // config.policy_delay if name == "actor" else updates
        if self._folded.get(name, (None,))[0] != version:
            self._folded[name] = version, dense_layers(self._arrays, name, config)
        return self._folded[name][1]
