"""How training talks to a GPU without waiting for it. On the CPU, each is the plain thing."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from td3_serve._runtime.tensors import as_tensor
from td3_serve._shared.errors import UsageError
from td3_train._arrays import HOST, Device
from td3_train._reporter import say

Work = Callable[[], None]

# torch and cuBLAS set themselves up in the first calls, which a graph must not hold.
_REHEARSALS = 3


def _failure_on(device: torch.device) -> str | None:
    """torch counts a GPU for which its build has no kernels. Only running one shows that."""
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"torch {torch.__version__} cannot compute on {device}: {cause}"
    return None


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    # Read here, since torch.device wraps a large number around.
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"the device {name!r} is not there: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA GPUs. Use --device cpu"
        )
    device = torch.device("cuda", index)
    if not (failure := _failure_on(device)):
        return device
    if name != "auto":
        raise UsageError(f"{failure}. Install a torch for this GPU, or use --device cpu")
    say(f"Using the CPU, since {failure}")
    return torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy. torch reuses a pinned block only once the transfer from it has ended."""
    tensor = torch.tensor(array, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: NDArray[Any]) -> None:
    target.copy_(_staged(array, target.device), non_blocking=True)


class TorchDevice(Device):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray):
            return upload(np.ascontiguousarray(array), self.device)
        return array.to(self.device)  # type: ignore[no-any-return]

    def floats(self, values: Any, what: str) -> Tensor:
        is_foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        return self.put(as_tensor(values, what) if is_foreign else HOST.floats(values, what))

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def free_memory(self) -> int:
        """With what torch has reserved, but does not use."""
        if self.device.type != "cuda":
            return super().free_memory()
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + spare

    def cast(self, rows: Tensor, dtype: str) -> Tensor:
        return rows.to(getattr(torch, dtype))

    def clip(self, rows: Tensor, low: Any, high: Any) -> Tensor:
        return rows.clamp(low, high)


@functools.cache
def torch_device(device: torch.device) -> TorchDevice:
    return TorchDevice(device)


class Download:
    """A tensor's values as they are now, on their way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        is_cuda = tensor.is_cuda
        self._end = torch.cuda.current_stream(tensor.device).record_event() if is_cuda else None

    def has_arrived(self) -> bool:
        return self._end is None or bool(self._end.query())

    def wait(self) -> list[float]:
        if self._end is not None:
            self._end.synchronize()
        return self._copy.tolist()


class GraphCapture:
    """Captures work as CUDA graphs, on a stream of its own, as CUDA demands."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def rehearse(self, work: Work) -> None:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            work()
        main.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        """The work is not done until the result is called."""
        graph = torch.cuda.CUDAGraph()
        # A server or an env may be using the GPU from another thread.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        collects = gc.isenabled()
        gc.disable()  # freeing some old graph amid the capture would spoil it
        try:
            with torch.cuda.device(self._device), capturing:
                work()
        finally:
            if collects:
                gc.enable()
        return graph.replay


class Graphed:
    """Does `work` once for each call. It must be the same work on the same tensors every time."""

    def __init__(self, capture: GraphCapture) -> None:
        self._capture = capture
        self._rehearsals = 0
        self._replay: Work | None = None

    def __call__(self, work: Work) -> None:
        if self._rehearsals < _REHEARSALS:
            self._rehearsals += 1
            return self._capture.rehearse(work)
        if self._replay is None:
            self._replay = self._capture.capture(work)
        self._replay()
