"""The batch size from which a GPU beats the CPU."""

import time
from functools import partial
from typing import Any

import numpy as np

from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import PolicyError
from td3_serve._shared.observation import Floats

_SIZES = [1 << power for power in range(17)]
_MOST_ELEMENTS = 1 << 24
# For each size, and for one call before the larger sizes are left out.
_SECONDS, _LONGEST_CALL = 0.2, 0.25


def first_lasting_lead(batches: list[dict[str, float]]) -> int | None:
    """The smallest size at which the GPU is ahead, and at all larger ones too."""
    found = None
    for batch in reversed(batches):
        if batch["gpu_us"] >= batch["cpu_us"]:
            break
        found = int(batch["rows"])
    return found


def compare(on_gpu: Policy, on_cpu: Policy, observations: Floats) -> dict[str, Any]:
    """Median microseconds of `policy(batch)`, from the host's memory to the host's memory."""
    contract, batches = on_cpu.contract, []
    width = contract.observation_size + contract.state_size + contract.action_size
    for rows in _SIZES:
        batch = np.resize(observations, (rows, contract.observation_size))
        state = np.zeros((rows, contract.state_size), np.float32)
        calls = {"cpu_us": partial(on_cpu, batch, state), "gpu_us": partial(on_gpu, batch, state)}
        expected, actual = (call()[0] for call in calls.values())
        allowed = 1e-3 * max(1, np.nanmax(abs(expected), initial=0))
        allowed += on_gpu.float16_tolerance or 0
        if not np.allclose(actual, expected, rtol=1e-3, atol=allowed, equal_nan=True):
            raise PolicyError(f"{on_gpu.path}: the GPU and the CPU disagree on {rows} rows")

        times: dict[str, list[float]] = {name: [] for name in calls}
        end = time.perf_counter() + _SECONDS
        while not times["gpu_us"] or time.perf_counter() < end:
            for name, call in calls.items():
                for _ in range(3):
                    start = time.perf_counter()
                    call()
                    times[name].append(time.perf_counter() - start)
        medians = {name: float(np.median(taken)) for name, taken in times.items()}
        batches.append({"rows": rows} | {name: 1e6 * each for name, each in medians.items()})
        if max(medians.values()) > _LONGEST_CALL or 2 * rows * width > _MOST_ELEMENTS:
            break
    return {"batches": batches, "gpu_wins_from": first_lasting_lead(batches)}
