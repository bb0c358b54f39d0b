"""Rows of envs are NumPy arrays on the host, or torch tensors on a GPU.

Code that handles them is written once, in the functions that both libraries have alike. A `Device`
has the few that differ. Indices, flags and rewards are always on the host.
"""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray

from td3_serve._runtime import devices
from td3_serve._shared.observation import as_floats

# A NumPy array or a tensor, with a row for each env or transition.
Rows: TypeAlias = Any
Indices: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]


class Device:
    """The host, with NumPy. `TorchDevice` is the other one."""

    xp: ModuleType = np

    def put(self, array: Any) -> Rows:
        """Here, with its type. What is here already is not copied."""
        return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()

    def floats(self, values: Any, what: str) -> Rows:
        """Here and in float32, from whatever an env or a caller gives."""
        if devices.gpu_holding(values) is None:
            return as_floats(values, what)
        from td3_serve._runtime.tensors import as_tensor

        return self.put(as_tensor(values, what))

    def index(self, envs: Indices) -> Any:
        """For these envs' rows of an array that is here. One env's is a view, which is quicker."""
        return slice(env := envs.item(), env + 1) if len(envs) == 1 else self.put(envs)

    def zeros(self, *shape: int) -> Rows:
        return np.zeros(shape, np.float32)

    def free_memory(self) -> int:
        """In bytes, within a container's limit where there is one."""
        available = int(psutil.virtual_memory().available)
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            try:
                available = min(available, int(Path("/sys/fs/cgroup", name).read_text()))
            except (OSError, ValueError):
                continue
        return available

    def cast(self, rows: Rows, dtype: str) -> Rows:
        return rows.astype(dtype, copy=False)

    def clip(self, rows: Rows, low: Any, high: Any) -> Rows:
        return np.minimum(np.maximum(rows, low), high)  # on a few numbers, np.clip is slow


HOST = Device()


def device_of(array: Any) -> Device:
    """Of rows that `Device.put` or `Device.floats` gave, or of a network's weights."""
    if isinstance(array, np.ndarray):
        return HOST
    from td3_train._arrays.gpu import torch_device

    return torch_device(array.device)


def device_for(array: Any) -> Device:
    """Where to work on an array of any library: on its GPU, or else on the host."""
    if devices.gpu_holding(array) is None:
        return HOST
    from td3_serve._runtime.tensors import as_tensor

    return device_of(as_tensor(array, "the observation"))


def is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def with_rows(array: Rows, count: int) -> Rows:
    """Filled up with zeros, if it has fewer."""
    if len(array) >= count:
        return array
    device = device_of(array)
    zeros = np.zeros((count - len(array), *array.shape[1:]), str(array.dtype).split(".")[-1])
    return device.xp.concatenate([array, device.put(zeros)])
