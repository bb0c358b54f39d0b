"""`policy(batch)` beside ONNX Runtime and torch, with as many threads for each."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.latency import peers
from benchmarks.latency.networks import Network
from benchmarks.latency.race import (
    Before,
    Call,
    Condition,
    Contestant,
    Figures,
    expect_agreement,
    fastest,
    race,
)
from td3_serve import Policy
from td3_serve._shared.observation import Floats


@dataclass
class _AfterQuiet:
    """Waits out the threads of the contestant before it, which spin for a while after a call."""

    inner: Contestant

    @property
    def action(self) -> object:
        return self.inner.action

    def time(self, rows: Floats, before: Before, /) -> list[int]:
        for _ in range(200):
            used = time.process_time()
            time.sleep(0.005)
            if time.process_time() - used < 0.001:
                break
        return self.inner.time(rows, before)


def _measure(network: Network, rows: int, threads: int, effort: float) -> Figures:
    batches = network.observations.reshape(-1, rows, network.sizes[0])
    buffer = np.zeros_like(batches[0])
    calls = max(10, 4096 // rows)
    condition = Condition(max(1, round(20 * effort)), calls, warm_up=calls // 4)
    ways: list[Contestant] = [
        peers.torchscript(network, buffer),
        peers.torch_eager(network, buffer),
    ]
    contestants = {
        "td3": Call(buffer, Policy(network.path, "native", threads=threads), (buffer,)),
        "onnxruntime": peers.onnx_runtime(network, buffer, threads),
        "torch": fastest(ways, batches, Condition(3, calls, calls // 4)),
    }
    for name, contestant in contestants.items():
        expect_agreement(name, contestant, batches[:1], network.reference(batches[:1]), 1e-4)
    return race({name: _AfterQuiet(each) for name, each in contestants.items()}, batches, condition)


def measure(network: Network, effort: float) -> dict[str, Figures]:
    figures = {}
    for threads in (2, 1):
        torch.set_num_threads(threads)
        for rows in (16, 256, 4096):
            figures[f"{rows} rows, threads={threads}"] = _measure(network, rows, threads, effort)
    return figures
