"""The ONNX Runtime back end: one thread, with bound buffers."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from typing import TYPE_CHECKING, Any

import numpy as np

from td3_serve import _core
from td3_serve._runtime.backends.loaded import Loaded, row_by_row
from td3_serve._shared.errors import PolicyError, listing
from td3_serve._shared.libraries import require
from td3_serve._shared.observation import Floats

if TYPE_CHECKING:
    from torch import Tensor

    from td3_serve._runtime.tensors import Fill

_CUDA = "CUDAExecutionProvider"


def _library() -> Any:
    require("onnxruntime")
    import onnxruntime

    # The variable has no effect where the program imported ONNX Runtime before td3 had set it.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def _preload_cuda(onnxruntime: Any) -> list[str]:
    """Loads the libraries that pip installed, which a plug-in provider needs first.

    Returns those that are nowhere to be found, of which ONNX Runtime only prints the names.
    """
    if not hasattr(onnxruntime, "preload_dlls"):
        return []
    with redirect_stdout(StringIO()) as printed:
        onnxruntime.preload_dlls()
    print(printed.getvalue(), end="", file=sys.stderr)
    return re.findall(r"Failed to load ([^\s:]+)", printed.getvalue())


def _no_cuda(onnxruntime: Any, gpu: int, missing: list[str]) -> PolicyError:
    version = getattr(onnxruntime, "cuda_version", None)
    needs = f"CUDA {version.partition('.')[0]}" if version else "CUDA"
    cause = f"It cannot load {listing(missing)}. " if missing else ""
    return PolicyError(
        f"ONNX Runtime could not use GPU {gpu}, and would run on the CPU. {cause}It needs NVIDIA's "
        f'driver, and the libraries of {needs} and cuDNN: pip install "onnxruntime-gpu[cuda,cudnn]"'
    )


def _new_session(onnxruntime: Any, model: bytes, provider: Any, only_there: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # its errors arrive as exceptions anyway
    if only_there:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)


def _open_on_gpu(onnxruntime: Any, model: bytes, gpu: int) -> Any:
    missing = _preload_cuda(onnxruntime)
    if _CUDA not in onnxruntime.get_available_providers():
        raise PolicyError(
            "this ONNX Runtime has no CUDA provider, so it cannot use a GPU. "
            "Install onnxruntime-gpu in place of onnxruntime"
        )
    # By default it would round to TF32, and leave to the CPU whatever it cannot do on the GPU.
    provider = _CUDA, {"device_id": str(gpu), "use_tf32": "0"}
    try:
        session = _new_session(onnxruntime, model, provider, only_there=True)
    except Exception as error:  # its errors share no base class
        # A provider that cannot start is dropped, and then the graph's nodes get the blame.
        try:
            lenient = _new_session(onnxruntime, model, provider, only_there=False)
            is_dropped = lenient.get_providers()[0] != _CUDA
        except Exception:
            is_dropped = bool(missing)
        if is_dropped:
            raise _no_cuda(onnxruntime, gpu, missing) from None
        raise PolicyError(f"ONNX Runtime cannot load it wholly on GPU {gpu}: {error}") from None
    if session.get_providers()[0] != _CUDA:
        raise _no_cuda(onnxruntime, gpu, missing)
    return session


def open_session(model: bytes, gpu: int | None = None) -> Any:
    """A session on one thread, which is ONNX Runtime's fastest for a policy's step."""
    onnxruntime = _library()
    if gpu is not None:
        # It prints its troubles with CUDA to standard output, which is for results.
        with redirect_stdout(sys.stderr):
            session = _open_on_gpu(onnxruntime, model, gpu)
    else:
        try:
            session = _new_session(onnxruntime, model, "CPUExecutionProvider", only_there=False)
        except Exception as error:
            raise PolicyError(f"ONNX Runtime cannot load it: {error}") from None
    # Older versions ignore the keyword, and would turn to the CPU once a run has failed.
    session.disable_fallback()
    return session


class Session:
    """A policy's graph in ONNX Runtime."""

    def __init__(self, signature: _core.Signature, model: bytes, gpu: int | None = None) -> None:
        self._inputs = [port for port in (signature.observation, signature.state_in) if port]
        self._outputs = [port for port in (signature.action, signature.state_out) if port]
        for port in self._inputs + self._outputs:
            if port.type not in ("float16", "float32", "float64"):
                raise PolicyError(f"{port.name!r} holds {port.type}, where a policy has floats")
        self._session = open_session(model, gpu)
        # ONNX Runtime never writes to the buffer of an output that is itself an input.
        self._passes_through = not {port.name for port in self._inputs}.isdisjoint(
            port.name for port in self._outputs
        )
        probe = self._run([np.zeros(port.shape, np.float32) for port in self._inputs], rows=1)
        self._output_shapes = [output.shape for output in probe]
        self.action_size = int(probe[0].size)

    def _run(self, inputs: list[Floats], rows: int) -> list[Any]:
        feed = {}
        for port, values in zip(self._inputs, inputs, strict=False):
            shape = port.shape if rows == 1 else [rows, *port.shape[1:]]
            with np.errstate(over="ignore"):
                feed[port.name] = values.astype(port.type, copy=False).reshape(shape)
        try:
            return list(self._session.run([port.name for port in self._outputs], feed))
        except Exception as error:
            raise PolicyError(f"ONNX Runtime cannot run it: {error}") from None

    def run_batch(self, obs: Floats, state: Floats, action: Floats, next_state: Floats) -> None:
        results = self._run([obs, state], len(obs))
        for result, output in zip(results, (action, next_state), strict=False):
            with np.errstate(over="ignore"):
                output[...] = result.reshape(output.shape)

    def fill(self, obs: "Tensor", state: "Tensor", action: "Tensor", next_state: "Tensor") -> None:
        """Binds the tensors where they are. A session has a stream of its own, so this waits."""
        import torch

        binding, device = self._session.io_binding(), obs.device
        # By name, in the port's own type. An output that is itself an input finds that one here.
        bound: dict[str, Tensor] = {}

        def bind(how: Any, port: _core.Port, shape: Sequence[int], tensor: "Tensor") -> None:
            typed = bound.setdefault(port.name, tensor.to(getattr(torch, port.type)))
            whole = list(shape if len(obs) == 1 else (len(obs), *shape[1:]))
            kind = np.dtype(port.type).type
            how(port.name, device.type, device.index or 0, kind, whole, typed.data_ptr())

        for port, tensor in zip(self._inputs, (obs, state), strict=False):
            bind(binding.bind_input, port, port.shape, tensor)
        outputs = list(zip(self._outputs, self._output_shapes, (action, next_state), strict=False))
        for output in outputs:
            bind(binding.bind_output, *output)
        torch.cuda.current_stream(device).synchronize()
        try:
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        except Exception as error:
            raise PolicyError(f"ONNX Runtime cannot run it: {error}") from None
        for port, _, tensor in outputs:
            if bound[port.name] is not tensor:
                tensor.copy_(bound[port.name])

    def takes_batches(self, contract: _core.Contract) -> bool:
        """Whether the graph gives each row of a batch what it gives that row alone.

        Exporters often declare an open batch dimension on a graph that only works at one.
        """
        sizes = contract.observation_size, contract.state_size
        obs, state = (np.sin(np.arange(3 * n, dtype=np.float32)).reshape(3, n) for n in sizes)
        try:
            together = self._run([obs, state], rows=3)[0].reshape(3, self.action_size)
        except (PolicyError, ValueError):
            return False
        alone = [self._run([obs[i], state[i]], rows=1)[0].ravel() for i in range(3)]
        return bool(np.allclose(together, alone, rtol=1e-4, atol=1e-4))

    def bind(
        self, obs: Floats, state: Floats, action: Floats, next_state: Floats
    ) -> Callable[[], None]:
        """A call that reads and writes these arrays in place. They must outlive it."""
        ports = self._inputs + self._outputs
        if self._passes_through or any(port.type != "float32" for port in ports):
            return partial(self.run_batch, obs[None], state[None], action[None], next_state[None])
        binding = self._session.io_binding()
        for port, array in zip(self._inputs, (obs, state), strict=False):
            shape = array.reshape(port.shape).shape
            binding.bind_input(port.name, "cpu", 0, np.float32, shape, array.ctypes.data)
        for port, shape, array in zip(
            self._outputs, self._output_shapes, (action, next_state), strict=False
        ):
            if np.prod(shape) != array.size:
                raise PolicyError(f"{port.name!r} has the shape {shape}, not {array.size} elements")
            binding.bind_output(port.name, "cpu", 0, np.float32, shape, array.ctypes.data)
        return partial(self._session.run_with_iobinding, binding)


def load(file: _core.PolicyFile, model: bytes, gpu: int | None = None) -> Loaded:
    session = Session(file.signature, model, gpu)
    contract = file.contract(session.action_size, probe=False)
    batched = file.signature.batched and session.takes_batches(contract)
    if gpu is None:
        core = _core.Policy(contract, session.bind)
        return Loaded("onnxruntime", core, session.run_batch if batched else None)

    def make_fill() -> "Fill":
        from td3_serve._runtime import tensors

        return tensors.checked(session.fill if batched else row_by_row(session.fill), contract, gpu)

    run_batch = session.run_batch if batched else row_by_row(session.run_batch)
    return Loaded("onnxruntime", _core.joining_policy(contract, run_batch), run_batch, make_fill)
