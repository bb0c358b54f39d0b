"""The fastest matrix product that this processor has, to put in place of torch's in a trace."""

import functools
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]


@functools.cache
def processor() -> str:
    """Its maker and its instruction sets."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    lines = re.findall(r"^(?:vendor_id|flags|Features)\b.*", text, re.MULTILINE)
    return " ".join([platform.machine(), platform.processor(), *dict.fromkeys(lines)])


def _in_bfloat16(left: Tensor, right: Tensor) -> Tensor:
    """The sums are in float32, and rounded once."""
    return (left.bfloat16() @ right.bfloat16()).float()


# Inductor takes oneDNN's operator only with constant weights, so it gets a name of our own.
torch.library.define("td3::linear", "(Tensor inputs, Tensor weight) -> Tensor")


@torch.library.impl("td3::linear", "cpu")
def _linear(inputs: Tensor, weight: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


def _linears_shape(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty(len(inputs), len(weight))


torch.library.register_fake("td3::linear", _linears_shape)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 3:
        return torch.stack([_by_onednn(*pair) for pair in zip(left, right, strict=True)])
    return torch.ops.td3.linear.default(left.contiguous(), right.T.contiguous())  # type: ignore[no-any-return]


def fastest_product(may_round: bool) -> Product | None:
    """None is torch's own, MKL's, which on AMD's processors is half as fast as oneDNN's."""
    if not torch.backends.mkldnn.is_available():
        return None
    if may_round and re.search(r"\b(avx512_|amx_)bf16\b", processor()):
        return _in_bfloat16
    return _by_onednn if "AuthenticAMD" in processor() else None


def replacements(product: Product | None) -> dict[Any, Callable[..., Any]]:
    """For `make_fx`. A product with a side of 1 is left to the compiler, as a plain loop."""

    def multiply(left: Tensor, right: Tensor) -> Any:
        if product is None or left.dtype != torch.float32:
            return NotImplemented
        if 1 in (*left.shape[-2:], right.shape[-1]):
            return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
        return product(left, right)

    def add_product(bias: Tensor, left: Tensor, right: Tensor) -> Any:
        return result if (result := multiply(left, right)) is NotImplemented else bias + result

    aten = torch.ops.aten
    return {
        **dict.fromkeys((aten.mm.default, aten.bmm.default), multiply),
        **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), add_product),
    }
