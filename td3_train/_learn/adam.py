"""Adam, in plain tensor operations, so that a compiler can fuse it with the rest of the update."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# torch's defaults.
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Adam:
    def __init__(self, parameters: dict[str, Tensor], rate: float) -> None:
        self.names, self.parameters = list(parameters), list(parameters.values())
        self.first_rate = rate
        self.rate = self.parameters[0].new_full((), rate)
        self.steps = self.parameters[0].new_zeros(())
        self.means = [torch.zeros_like(each) for each in self.parameters]
        self.squares = [torch.zeros_like(each) for each in self.parameters]

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a checkpoint."""
        kinds = {"exp_avg": self.means, "exp_avg_sq": self.squares}
        return {f"{self.names[0]}.step": self.steps} | {
            f"{name}.{kind}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in zip(self.names, tensors, strict=True)
        }

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], is_halted: Tensor) -> None:
        """While it is halted nothing moves, whatever the gradients are."""
        self.steps += (goes := ~is_halted)
        first, second = (1 - (self.steps.clamp_min(1) * math.log(beta)).exp() for beta in _BETAS)
        gradients = [each.masked_fill(is_halted, 0) for each in gradients]
        for moments, beta in zip((self.means, self.squares), _BETAS, strict=True):
            torch._foreach_mul_(moments, 1 - goes * (1 - beta))
        torch._foreach_add_(self.means, gradients, alpha=1 - _BETAS[0])
        torch._foreach_addcmul_(self.squares, gradients, gradients, value=1 - _BETAS[1])
        roots = torch._foreach_mul(torch._foreach_sqrt(self.squares), second.rsqrt())
        moves = torch._foreach_mul(self.means, -self.rate * goes / first)
        torch._foreach_addcdiv_(self.parameters, moves, torch._foreach_add(roots, _EPSILON))
