"""GPUs for the tests: a real one, or else stand-ins for what does not depend on the hardware.

scripts/test puts cpp/tests/simulator in the place of NVIDIA's driver where there is none. torch
cannot be simulated, so `emulate` lets its CPU tensors play those on a GPU.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from td3_serve import _core
from td3_serve._runtime import devices, tensors
from td3_serve._runtime.backends import onnx_runtime
from td3_train._arrays import gpu

DRIVER = ctypes.CDLL("libcuda.so.1") if _core.gpu_count() else None
IS_SIMULATED = hasattr(DRIVER, "simulator_count")
# The simulator's second GPU has so little shared memory that it runs every plan as a graph.
NATIVE_GPUS = list(range(min(_core.gpu_count(), 2)))

needs_driver = pytest.mark.skipif(
    not DRIVER,
    reason="no GPU, and no simulator of one: scripts/test builds that"
    if _core.has_cuda
    else "td3 was built without nvcc",
)
needs_simulator = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulator can tell")
needs_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def skip_unless_there(backend, device):
    if backend == "native" and not (DRIVER and (device.type == "cpu") == IS_SIMULATED):
        pytest.skip("the native kernels need a GPU, or the simulator where torch is emulated")
    providers = onnxruntime.get_available_providers()
    if (backend, device.type) == (
        "onnxruntime",
        "cuda",
    ) and "CUDAExecutionProvider" not in providers:
        pytest.skip("onnxruntime-gpu is not installed")


def call(name, *arguments):
    wide = [ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments]
    assert getattr(DRIVER, name)(*wide) == 0, name


def handle_from(name, *arguments):
    handle = ctypes.c_size_t()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


def counts():
    names = "allocations", "frees", "kernels", "graphs", "copies", "waits"
    return {name: DRIVER.simulator_count(name.encode()) for name in names}


def counted(work):
    """What the simulated driver is asked for during it."""
    before = counts()
    work()
    return {name: now - before[name] for name, now in counts().items() if now > before[name]}


class Stream:
    """A caller's stream with arrays of its own, through the driver alone."""

    def __init__(self, index=0):
        self._context = handle_from("cuDevicePrimaryCtxRetain", index)
        self._arrays = {}

    def __enter__(self):
        call("cuCtxPushCurrent_v2", self._context)
        self.handle = handle_from("cuStreamCreateWithPriority", 1, 0)
        return self

    def __exit__(self, *_):
        call("cuStreamDestroy_v2", self.handle)
        call("cuCtxSynchronize")
        for address in self._arrays:
            call("cuMemFree_v2", address)
        handle_from("cuCtxPopCurrent_v2")

    def send(self, array):
        """It does not wait, so only work on this stream is sure to see the values."""
        array = np.array(array, np.float32)
        address = handle_from("cuMemAlloc_v2", array.nbytes)
        call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, self.handle)
        self._arrays[address] = array
        return address

    def fetch(self, address):
        array = np.empty_like(self._arrays[address])
        call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self.handle)
        call("cuStreamSynchronize", self.handle)
        return array


class Foreign:
    """Another library's array, of which only DLPack is known."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: Foreign(torch.from_dlpack(array)))


class HostReadError(Exception):
    pass


class _Tape(TorchDispatchMode):
    """As in a CUDA graph, operations are kept with their tensors, and the host sees no values."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, schema = keywords or {}, operation._schema
        if schema.name in ("aten::_local_scalar_dense", "aten::lift_fresh", "aten::nonzero"):
            raise HostReadError(f"{schema.name} needs the host")
        given = dict(zip((a.name for a in schema.arguments), arguments, strict=False)) | keywords
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        reshapes = operation.is_view or torch.Tag.inplace_view in operation.tags
        for tensor in [] if reshapes else tree_leaves([given.get(name, []) for name in written]):
            self.overwritten.append((tensor.detach(), tensor.detach().clone()))
        result = operation(*arguments, **keywords)
        if not reshapes and schema.name.startswith("aten::"):
            self.operations.append((operation, arguments, keywords, result))
        return result


class TapeRecorder:
    """Stands in for `gpu.GraphCapture`."""

    def __init__(self, device):
        pass

    def rehearse(self, work):
        work()

    def capture(self, work):
        with _Tape() as tape:
            work()
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)

        @torch.no_grad()
        def replay():
            for operation, arguments, keywords, result in tape.operations:
                again = operation(*arguments, **keywords)
                for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if kept is not new:
                        kept.detach().copy_(new)

        return replay


def emulate(monkeypatch):
    """From here on, "cuda" is the CPU, and every torch tensor counts as being there."""
    cpu, open_session = torch.device("cpu"), onnx_runtime.open_session
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    for owner, name, replacement in [
        (gpu, "choose_device", lambda name: cpu if name == "cpu" else torch.device("cpu", 0)),
        (gpu, "is_gpu", lambda device: device.index is not None),
        (gpu, "GraphCapture", TapeRecorder),
        (devices, "gpu_holding", lambda a: 0 if isinstance(a, torch.Tensor | Foreign) else None),
        (tensors, "torch_device", lambda _: cpu),
        (onnx_runtime, "open_session", lambda model, _=None: open_session(model)),
        (torch.cuda, "current_stream", lambda *_: stream),
        (torch.cuda, "stream", nullcontext),
    ]:
        monkeypatch.setattr(owner, name, replacement)
    return cpu
