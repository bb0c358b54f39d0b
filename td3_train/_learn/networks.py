"""The actor, and the critics as one batched product."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from td3_train._config.schema import Config

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "silu": functional.silu,
}


def _uniform(shape: Sequence[int], inputs: int, random: torch.Generator) -> nn.Parameter:
    """As torch's own Linear starts, but without touching the global random state."""
    bound = 1 / math.sqrt(inputs)
    empty = torch.empty(*shape, dtype=torch.float32, device="cpu")
    return nn.Parameter(empty.uniform_(-bound, bound, generator=random))


class _Layers(nn.Module):
    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = activation
        # A plain list beside the registered parameters: indexing a ParameterList is slow.
        self.layers: list[tuple[nn.Parameter, nn.Parameter]] = []

    def _add(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        self.register_parameter(f"weight{len(self.layers)}", weight)
        self.register_parameter(f"bias{len(self.layers)}", bias)
        self.layers.append((weight, bias))


class ActorNetwork(_Layers):
    """Inputs (B, F) to actions (B, M) in [-1, 1]. Weights are (outputs, inputs)."""

    def __init__(self, widths: Sequence[int], activation: str, random: torch.Generator) -> None:
        super().__init__(activation)
        for inputs, outputs in pairwise(widths):
            self._add(
                _uniform((outputs, inputs), inputs, random), _uniform((outputs,), inputs, random)
            )

    def forward(self, inputs: Tensor) -> Tensor:
        x, activate = inputs, ACTIVATIONS[self.activation]
        for weight, bias in self.layers[:-1]:
            x = activate(functional.linear(x, weight, bias))
        return torch.tanh(functional.linear(x, *self.layers[-1]))


class Critics(_Layers):
    """Inputs and actions to values (members, B). Weights are (members, inputs, outputs)."""

    def __init__(self, widths: Sequence[int], config: Config, random: torch.Generator) -> None:
        super().__init__(config.critic_activation)
        self._standardizes, count = config.critic_layer_norm, config.critics
        for inputs, outputs in pairwise(widths):
            weight = _uniform((count, inputs, outputs), inputs, random)
            bias = _uniform((count, 1, outputs), inputs, random)
            if config.critic_init == "normal":
                nn.init.normal_(weight, std=1 / (2 * math.sqrt(inputs)), generator=random)
                nn.init.zeros_(bias)
            self._add(weight, bias)

    def forward(self, inputs: Tensor, actions: Tensor, members: Sequence[int]) -> Tensor:
        x = torch.cat([inputs, actions], dim=1).expand(len(members), -1, -1)
        for depth, (weight, bias) in enumerate(self.layers):
            if depth and self._standardizes:
                x = functional.layer_norm(x, x.shape[2:])
            if depth:
                x = ACTIVATIONS[self.activation](x)
            x = torch.baddbmm(_chosen(bias, members), x, _chosen(weight, members))
        return x.squeeze(2)


def _chosen(stacked: Tensor, members: Sequence[int]) -> Tensor:
    """`members` are distinct and in order."""
    if len(members) == len(stacked):
        return stacked
    first, last = members[0], members[-1]
    if last - first + 1 == len(members):
        return stacked[first : last + 1]
    return torch.stack([stacked[member] for member in members])  # a list would be sent to the GPU
