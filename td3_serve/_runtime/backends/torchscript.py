"""The TorchScript back end."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from td3_serve import _core
from td3_serve._runtime.backends.loaded import Loaded
from td3_serve._shared.errors import PolicyError
from td3_serve._shared.libraries import require
from td3_serve._shared.observation import Floats


def recognises(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def open_module(
    entries: dict[str, bytes],
    vet_source: Callable[[bytes], None] | None = None,
    device: Any = "cpu",
) -> Any:
    """The module in an archive's entries, once its code is known to be tensor arithmetic alone."""
    from td3_serve._runtime.backends import torchscript_archive as archive

    archive.vet(entries, vet_source)
    require("torch")
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        try:
            # Packed anew, so that torch reads exactly what was vetted.
            return torch.jit.load(io.BytesIO(archive.pack(entries)), map_location=device)
        except Exception as error:
            raise PolicyError(f"torch cannot load it: {error}") from None


def load(data: bytes, gpu: int | None = None) -> Loaded:
    from td3_serve._runtime.backends import torchscript_archive as archive

    entries = archive.unpack(data)
    metadata = archive.metadata(entries)
    if not metadata:
        raise PolicyError(
            "this is a checkpoint or a TorchScript file without a contract. "
            "Make it a policy file with `td3 import FILE -o policy.onnx`"
        )
    contract = _core.read_sealed_contract(metadata, archive.canonical_form(entries))
    is_static = metadata.get("td3.static") is not None
    if gpu is not None:
        require("torch")
        from td3_serve._runtime.backends import torchscript_gpu

        return torchscript_gpu.load(partial(open_module, entries, None), contract, is_static, gpu)
    module = open_module(entries)
    import torch

    def run_batch(obs: Floats, state: Floats, action: Floats, next_state: Floats) -> None:
        # torch warns of read-only arrays, though nothing writes to these.
        inputs = [torch.from_numpy(np.require(array, requirements="W")) for array in (obs, state)]
        with torch.inference_mode():
            results = module(*inputs) if contract.state_size else (module(inputs[0]),)
        for result, output in zip(results, (action, next_state), strict=False):
            output[...] = result.numpy().reshape(output.shape)

    def bind(*buffers: Floats) -> Callable[[], None]:
        return partial(run_batch, *(buffer[None] for buffer in buffers))

    return Loaded("torchscript", _core.Policy(contract, bind), None if is_static else run_batch)
