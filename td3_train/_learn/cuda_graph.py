"""Updates from a buffer on the GPU: one CUDA graph samples, normalises and learns."""

from functools import partial

import numpy as np
import torch

from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import gpu
from td3_train._data.experience import Experience
from td3_train._learn.executor import Executor
from td3_train._learn.learner import Learner

# Each holds memory of its own, and each choice of critics needs two.
_MOST_GRAPHS = 32


class CudaGraphExecutor(Executor):
    """A graph repeats work on the same tensors, so whatever changes is copied into those."""

    name = "CUDA graph"

    def __init__(self, learner: Learner, experience: Experience) -> None:
        super().__init__(learner, experience)
        rows = learner.config.batch_size
        self._places = torch.zeros(rows, dtype=torch.int64, device=learner.device)
        self._noise = self._device.zeros(rows, self.noise_width)
        self._sent: Normalizer | None = None
        self._normalizer: Normalizer | None = None
        self._capture = gpu.GraphCapture(learner.device)
        self.graphs: dict[tuple[bool, tuple[int, ...]], gpu.Graphed] = {}

    @torch.inference_mode(False)
    def update(self, random: np.random.Generator) -> None:
        buffer = self.experience.buffer
        buffer.flush()
        self._refresh(self.experience.normalizers()[0])
        gpu.upload_into(
            self._places, buffer.draw(random, len(self._places), self.learner.config.recency)
        )
        gpu.upload_into(self._noise, self.draw_noise(random, len(self._noise)))
        self.learner.advance(self._run)

    def _refresh(self, new: Normalizer | None) -> None:
        if new is self._sent:
            return
        if new and self._sent and self._normalizer:
            for there, here, sent in zip(self._normalizer, new, self._sent, strict=True):
                if not np.array_equal(here, sent):
                    gpu.upload_into(there, here)
        else:  # the graphs so far do other work
            self._normalizer = new and new.on(self._device)
            self.graphs.clear()
        self._sent = new

    def _run(self, actors_turn: bool) -> None:
        key, work = (actors_turn, self.learner.members), partial(self._work, actors_turn)
        if key not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
            self.graphs[key] = gpu.Graphed(self._capture)
        if key in self.graphs:
            self.graphs[key](work)
        else:
            work()

    def _work(self, actors_turn: bool) -> None:
        rows = self.experience.buffer.take(self._places)
        self.learner.descend(*self.batch(rows, self._normalizer, self._noise), actors_turn)
