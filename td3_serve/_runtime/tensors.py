"""Batches that stay on a GPU. torch holds them, and takes those of other libraries by DLPack."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError

# Fills the actions and next states from the observations and states, on the current stream.
Fill = Callable[[Tensor, Tensor, Tensor, Tensor], None]


def torch_device(gpu: int) -> torch.device:
    if gpu >= (count := torch.cuda.device_count()):
        raise PolicyError(
            f"there is no GPU {gpu} for torch {torch.__version__}, which sees {count}"
            + ("" if torch.version.cuda else ". Install a build of torch with CUDA")
        )
    return torch.device("cuda", gpu)


def as_tensor(array: Any, what: str) -> Tensor:
    """Contiguous float32, in the same memory if it is that already."""
    try:
        tensor = array if isinstance(array, Tensor) else from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{what} cannot be taken by DLPack: {error}") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise UsageError(f"{what} must be a dense array of real numbers")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype != torch.float32:
        tensor = tensor.float()
    # A negated view holds other numbers than it shows.
    return tensor.resolve_neg().contiguous()


def side_by_side(columns: list[Tensor]) -> Tensor:
    return torch.cat(columns, 1)


def like(tensor: Tensor, example: Any) -> Any:
    """As an array of the example's library, if that takes DLPack."""
    if isinstance(example, Tensor):
        return tensor
    if hasattr(example, "__array_namespace__"):
        library = example.__array_namespace__()
    else:
        library = sys.modules.get(type(example).__module__.partition(".")[0])
    if not hasattr(library, "from_dlpack"):
        return tensor
    with torch.cuda.device(tensor.get_device()):  # torch only hands over from its current GPU
        return library.from_dlpack(tensor)


def _stream_of(array: Any, device: torch.device) -> torch.cuda.Stream | None:
    """The stream that another library is working on, if it tells."""
    handle = getattr(array, "__cuda_array_interface__", {}).get("stream")
    if handle in (None, 2):  # 2 is each thread's own default, which torch cannot use
        return None
    if handle in (0, 1):
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


def on_callers_stream(gpu: int, example: Any, work: Callable[[], list[Tensor]]) -> list[Any]:
    """`work`'s results, as arrays like `example`."""
    if isinstance(example, Tensor):
        return work()
    device = torch_device(gpu)
    theirs = _stream_of(example, device)
    stream = theirs or torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        results = work()
        if theirs is None:  # or its library might reuse the input's memory before it is read
            stream.synchronize()
        return [like(result, example) for result in results]


def _stream_handle(tensor: Tensor) -> int:
    # Triton's way, which makes no Stream object.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None) if tensor.is_cuda else None
    if quick:
        return int(quick(tensor.get_device()))
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def native(core: _core.Policy) -> Fill:
    def fill(obs: Tensor, state: Tensor, action: Tensor, next_state: Tensor) -> None:
        addresses = obs.data_ptr(), state.data_ptr(), action.data_ptr(), next_state.data_ptr()
        _core.run_on_gpu(core, obs.shape[0], *addresses, _stream_handle(obs))

    return fill


def shortcut(core: _core.Policy) -> Callable[[Any], Tensor | None]:
    """For a native policy without memory, whose kernel takes no longer than the general call.

    It gives None for a batch that needs converting, or an error.
    """
    row, action_size = (core.contract.observation_size,), core.contract.action_size

    def call(batch: Any) -> Tensor | None:
        if type(batch) is not Tensor or batch.dtype is not torch.float32 or batch.is_neg():
            return None
        shape = batch.shape
        if batch.layout is not torch.strided or shape[1:] != row or not batch.is_contiguous():
            return None
        actions = batch.new_empty((shape[0], action_size))
        addresses = batch.data_ptr(), 0, actions.data_ptr(), 0
        _core.run_on_gpu(core, shape[0], *addresses, _stream_handle(batch))
        return actions

    return call


def checked(unchecked: Fill, contract: _core.Contract, gpu: int) -> Fill:
    """Adds what the native kernels do themselves: the bounds, and the marking of faults."""
    low, high = (
        torch.tensor(bound, device=torch_device(gpu))
        for bound in (contract.action_low, contract.action_high)
    )

    def fill(obs: Tensor, state: Tensor, action: Tensor, next_state: Tensor) -> None:
        unchecked(obs, state, action, next_state)
        good = torch.cat([obs, state, action, next_state], 1).isfinite().all(1, keepdim=True)
        action.clamp_(low, high).masked_fill_(~good, torch.nan)
        torch.where(good, next_state, state, out=next_state)

    return fill
