"""Chooses a back end for a file. A back end imports its library only when it is chosen."""

from dataclasses import replace
from typing import TYPE_CHECKING

from td3_serve import _core
from td3_serve._runtime.backends import onnx_runtime, torchscript
from td3_serve._runtime.backends.loaded import Loaded
from td3_serve._runtime.tolerances import FLOAT32, Tolerances
from td3_serve._shared.errors import PolicyError, listing
from td3_serve._shared.file_kinds import file_kind

if TYPE_CHECKING:
    from td3_serve._runtime.tensors import Fill

NAMES = ("auto", "native", "onnxruntime", "torchscript")


def _native_fill(core: _core.Policy) -> "Fill":
    from td3_serve._runtime import tensors

    return tensors.native(core)


def load(
    data: bytes,
    backend: str = "auto",
    instruction_set: str | None = None,
    tolerances: Tolerances = FLOAT32,
    gpu: int | None = None,
) -> Loaded:
    """Verify a policy file's bytes, and run its check vectors on the back end."""
    if backend not in NAMES:
        raise PolicyError(f"there is no back end {backend!r}; choose from {listing(NAMES)}")
    if instruction_set and gpu is not None:
        raise PolicyError("an instruction set is for the CPU, and the device is a GPU")
    formats = tolerances.given()
    if "int8" in formats and gpu is not None:
        raise PolicyError("int8 weights are for the CPU. On a GPU, use float16_tolerance")
    if instruction_set or formats:
        if backend not in ("auto", "native"):
            wanted = "an instruction set" if instruction_set else f"{min(formats)} weights"
            raise PolicyError(f"only the native back end takes {wanted}")
        backend = "native"
    if (kind := file_kind(data)) and kind.advice:
        raise PolicyError(f"this is {kind.name}, not a policy file. {kind.advice}")
    if torchscript.recognises(data):
        if backend not in ("auto", "torchscript"):
            raise PolicyError(f"the {backend} back end runs ONNX files, and this is not one")
        return torchscript.load(data, gpu)

    file = _core.PolicyFile(data)
    if backend == "torchscript":
        raise PolicyError("this is an ONNX file. For TorchScript, `td3 export` it to a .pt file")
    if backend == "onnxruntime":
        return onnx_runtime.load(file, data, gpu)
    try:
        if gpu is not None:
            core = _core.load_on_gpu(file, gpu, tolerances.float16_tolerance)
            return Loaded("native", core, make_fill=lambda: _native_fill(core))
        return Loaded("native", file.load_native(instruction_set or "", *tolerances))
    except _core.Unsupported as unsupported:
        if backend == "native":
            raise
        reason = str(unsupported)
    try:
        return replace(onnx_runtime.load(file, data, gpu), fallback_reason=reason)
    except PolicyError as error:
        raise PolicyError(f"{reason}, and {error}") from None
