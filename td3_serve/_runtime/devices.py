"""Which GPU a name or an array means."""

import re
from typing import Any

from td3_serve._shared.errors import PolicyError

_DLPACK_CUDA = (2, 13)  # the device's own memory, and managed memory


def gpu_named(device: object) -> int | None:
    """None for the CPU. A torch.device does too."""
    found = re.fullmatch(r"cpu|cuda(?::([0-9]{1,6}))?", str(device).strip().lower())
    if not found:
        raise PolicyError(f"there is no device {device!r}; choose 'cpu', 'cuda' or 'cuda:N'")
    return None if found[0] == "cpu" else int(found[1] or 0)


def gpu_holding(array: Any) -> int | None:
    """None for all that is not in a GPU's memory."""
    is_cuda = getattr(array, "is_cuda", None)  # torch's own answer is several times faster
    if is_cuda is not None and hasattr(array, "get_device"):
        return int(array.get_device()) if is_cuda else None
    if not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind in _DLPACK_CUDA else None
