"""The TorchScript back end on a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from td3_serve import _core
from td3_serve._runtime import tensors
from td3_serve._runtime.backends.loaded import Loaded, row_by_row
from td3_serve._shared.errors import PolicyError
from td3_serve._shared.observation import Floats

_precision_lock = threading.Lock()


@contextmanager
def _in_float32(device: torch.device) -> Iterator[None]:
    """Whatever the program has chosen for its own training. The setting is the whole process's."""
    with _precision_lock, torch.autocast(device.type, enabled=False), ExitStack() as restore:
        # The older setting writes to these too, where torch has them.
        for owner in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)):
            if owner is not None and hasattr(owner, "fp32_precision"):
                restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # the program uses the newer settings, and torch refuses a mix
            torch.backends.cuda.matmul.fp32_precision = "ieee"
        else:
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        yield


def load(
    open_module: Callable[[torch.device], Any], contract: _core.Contract, is_static: bool, gpu: int
) -> Loaded:
    device = tensors.torch_device(gpu)
    module = open_module(device)

    def fill_together(obs: Tensor, state: Tensor, action: Tensor, next_state: Tensor) -> None:
        # Optimising would swap in fused kernels after some calls, which no check vector has tried.
        as_traced = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with _in_float32(device), torch.no_grad(), as_traced:
            try:
                results = module(obs, state) if contract.state_size else (module(obs),)
            except RuntimeError as error:
                raise PolicyError(f"torch cannot run it: {error}") from None
        for result, output in zip(results, (action, next_state), strict=False):
            output.copy_(result.reshape(output.shape))

    fill = row_by_row(fill_together) if is_static else fill_together

    def run_batch(obs: Floats, state: Floats, action: Floats, next_state: Floats) -> None:
        inputs = [torch.tensor(array, device=device) for array in (obs, state)]
        outputs = [inputs[0].new_empty(array.shape) for array in (action, next_state)]
        fill(inputs[0], inputs[1], outputs[0], outputs[1])
        action[...], next_state[...] = (output.cpu().numpy() for output in outputs)

    core = _core.joining_policy(contract, run_batch)
    return Loaded("torchscript", core, run_batch, partial(tensors.checked, fill, contract, gpu))
