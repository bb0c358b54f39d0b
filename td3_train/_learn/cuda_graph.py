"""Updates from a buffer on the GPU: one CUDA graph samples, normalises and learns."""

from functools import partial

import numpy as np
import torch

from td3_train._actor.normalizer import Normalizer
from td3_train._arrays import gpu
from td3_train._data.experience import Experience
from td3_train._learn.executor import CLASSIC, Executor
from td3_train._learn.learner import Learner

# Each holds memory of its own, and each choice of critics needs two.
_MOST_GRAPHS = 32


class CudaGraphExecutor(Executor):
    """A graph repeats work on the same tensors, so whatever changes is copied into those."""

    name = "CUDA graph"
    supports = CLASSIC

    def __init__(self, learner: Learner, experience: Experience) -> None:
        super().__init__(learner, experience)
        rows, actions = learner.config.batch_size, experience.buffer.columns["action"]
        self._places = torch.zeros(rows, dtype=torch.int64, device=learner.device)
        self._noise = self._device.zeros(rows, actions.stop - actions.start)
        self._sent = experience.normalizers()
        self._normalizers = {name: each.on(self._device) for name, each in self._sent.items()}
        self._capture = gpu.GraphCapture(learner.device)
        self.graphs: dict[tuple[bool, tuple[int, ...]], gpu.Graphed] = {}

    @torch.inference_mode(False)
    def update(self, random: np.random.Generator) -> None:
        buffer = self.experience.buffer
        buffer.flush()
        self._refresh(self.experience.normalizers())
        gpu.upload_into(self._places, random.integers(len(buffer), size=len(self._places)))
        gpu.upload_into(self._noise, random.standard_normal(self._noise.shape, np.float32))
        self.learner.advance(self._run)

    def _refresh(self, normalizers: dict[str, Normalizer]) -> None:
        for name, new in normalizers.items() if normalizers is not self._sent else ():
            gpu.upload_into(self._normalizers[name].mean, new.mean)
            gpu.upload_into(self._normalizers[name].divisor, new.divisor)
        self._sent = normalizers

    def _run(self, actors_turn: bool) -> None:
        key, work = (actors_turn, self.learner.members), partial(self._work, actors_turn)
        if key not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
            self.graphs[key] = gpu.Graphed(self._capture)
        if key in self.graphs:
            self.graphs[key](work)
        else:
            work()

    def _work(self, actors_turn: bool) -> None:
        batch = self.batch(self.experience.buffer.take(self._places), self._normalizers)
        self.learner.descend(batch, self._noise, actors_turn)
