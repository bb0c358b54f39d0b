"""The actor, and the critics as one batched product."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from td3_train._actor.actor import BATCH_NORM_EPSILON
from td3_train._config.schema import Config

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "silu": functional.silu,
}
_MOMENTUM = 0.01


def _uniform(shape: Sequence[int], inputs: int, random: torch.Generator) -> nn.Parameter:
    """As torch's own Linear starts, but without touching the global random state."""
    bound = 1 / math.sqrt(inputs)
    empty = torch.empty(*shape, dtype=torch.float32, device="cpu")
    return nn.Parameter(empty.uniform_(-bound, bound, generator=random))


class _Layers(nn.Module):
    """With batch norm, a hidden layer's bias is added after it."""

    def __init__(self, activation: str, config: Config) -> None:
        super().__init__()
        self.activation, self._config = activation, config
        # Plain lists beside the registered tensors: indexing a ParameterList is slow.
        self.layers: list[tuple[nn.Parameter, nn.Parameter]] = []
        # The gain, the running mean and the running variance of each layer that has batch norm.
        self.norms: list[tuple[Tensor, Tensor, Tensor]] = []
        self._unit_length: list[Tensor] = []

    def _add(self, weight: nn.Parameter, bias: nn.Parameter, is_hidden: bool) -> None:
        number = len(self.layers)
        self.register_parameter(f"weight{number}", weight)
        self.register_parameter(f"bias{number}", bias)
        self.layers.append((weight, bias))
        if is_hidden and self._config.batch_norm:
            self.register_parameter(f"gain{number}", nn.Parameter(torch.ones_like(bias)))
            self.register_buffer(f"mean{number}", torch.zeros_like(bias))
            self.register_buffer(f"variance{number}", torch.ones_like(bias))

    def place(self, device: torch.device) -> None:
        """Moving a module replaces its buffers, so they are listed afterwards."""
        self.to(device)
        for number in range(len(self.layers) - 1 if self._config.batch_norm else 0):
            gain, mean, variance = (
                getattr(self, f"{name}{number}") for name in ("gain", "mean", "variance")
            )
            self.norms.append((gain, mean, variance))
        self.keep_length()

    @torch.no_grad()
    def _make_orthogonal(self, layer: int, random: torch.Generator) -> None:
        weight, bias = self.layers[layer]
        for matrix in weight.view(-1, *weight.shape[-2:]):
            nn.init.orthogonal_(matrix, generator=random)
        bias.zero_()

    @torch.no_grad()
    def keep_length(self) -> None:
        for weight in self._unit_length:
            weight.mul_(weight.square().sum(1, keepdim=True).clamp_min(1e-16).rsqrt())


def _batch_statistics(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows. Unit weights on standardised inputs leave no large mean to cancel."""
    mean = sums.mean(-2, keepdim=True)
    return mean, (sums.square().mean(-2, keepdim=True) - mean.square()).clamp_min(0)


def _normalized(sums: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    factor = gain * torch.rsqrt(variance + BATCH_NORM_EPSILON)
    return torch.addcmul(bias - mean * factor, sums, factor)


class ActorNetwork(_Layers):
    """Inputs (B, F) to the sums before the tanh (B, M). Weights are (outputs, inputs).

    A stochastic actor gives M more, for its deviations.
    """

    def __init__(self, widths: Sequence[int], config: Config, random: torch.Generator) -> None:
        super().__init__(config.actor_activation, config)
        for number, (inputs, outputs) in enumerate(pairwise(widths)):
            weight = _uniform((outputs, inputs), inputs, random)
            self._add(weight, _uniform((outputs,), inputs, random), number + 2 < len(widths))
            if config.weight_norm:
                self._make_orthogonal(number, random)
                self._unit_length.append(weight)

    def forward(self, inputs: Tensor, learns: bool = False) -> Tensor:
        """While it learns, batch norm uses the batch's statistics, and remembers them."""
        x, activate = inputs, ACTIVATIONS[self.activation]
        for depth, (weight, bias) in enumerate(self.layers[:-1]):
            x = functional.linear(x, weight, None if self.norms else bias)
            if self.norms:
                gain, *running = self.norms[depth]
                statistics = _batch_statistics(x) if learns else running
                for old, new in zip(running, statistics, strict=True) if learns else ():
                    old.lerp_(new.detach()[0], _MOMENTUM)
                x = _normalized(x, gain, bias, *statistics)
            x = activate(x)
        return functional.linear(x, *self.layers[-1])


class Critics(_Layers):
    """Inputs and actions (B, C) to (members, B, atoms). Weights are (members, inputs, outputs)."""

    def __init__(self, widths: Sequence[int], config: Config, random: torch.Generator) -> None:
        super().__init__(config.critic_activation, config)
        for number, (inputs, outputs) in enumerate(pairwise(widths)):
            weight = _uniform((config.critics, inputs, outputs), inputs, random)
            bias = _uniform((config.critics, 1, outputs), inputs, random)
            self._add(weight, bias, is_hidden := number + 2 < len(widths))
            # A single value needs room to grow, which a distribution over fixed atoms does not.
            has_unit_length = config.weight_norm and (is_hidden or config.critic_atoms > 1)
            self._unit_length += [weight] * has_unit_length
            if config.critic_init == "normal":
                nn.init.normal_(weight, std=1 / (2 * math.sqrt(inputs)), generator=random)
                nn.init.zeros_(bias)
            elif has_unit_length:
                self._make_orthogonal(number, random)

    def forward(
        self,
        pairs: Tensor,
        members: Sequence[int],
        beside: Tensor | None = None,
        learns: bool = False,
    ) -> Tensor:
        """Batch norm uses the statistics of `pairs` and `beside` together, or its running ones.

        Apart, the current and the next pairs would be normalised differently, and values diverge.
        """
        is_joint = beside is not None and bool(self.norms)
        x = torch.cat([pairs, beside]) if beside is not None and is_joint else pairs
        x = x.expand(len(members), -1, -1)
        *hidden, last = ([_chosen(each, members) for each in layer] for layer in self.layers)
        for depth, (weight, bias) in enumerate(hidden):
            x = torch.bmm(x, weight) if self.norms else torch.baddbmm(bias, x, weight)
            if self.norms:
                gain, *running = self.norms[depth]
                statistics = (
                    _batch_statistics(x) if is_joint else [_chosen(r, members) for r in running]
                )
                for old, new in zip(running, statistics, strict=True) if learns else ():
                    _follow(old, new.detach(), members)
                # Of the last hidden layer, only the statistics need the other rows.
                x = x[:, : len(pairs)] if depth + 1 == len(hidden) else x
                x = _normalized(x, _chosen(gain, members), bias, *statistics)
            if self._config.critic_layer_norm:
                x = functional.layer_norm(x, x.shape[2:])
            x = ACTIVATIONS[self.activation](x)
        return torch.baddbmm(last[1], x, last[0])


def _follow(running: Tensor, batch: Tensor, members: Sequence[int]) -> None:
    if len(members) == len(running):
        running.lerp_(batch, _MOMENTUM)
        return
    for place, member in enumerate(members):
        running[member].lerp_(batch[place], _MOMENTUM)


def _chosen(stacked: Tensor, members: Sequence[int]) -> Tensor:
    """`members` are distinct and in order."""
    if len(members) == len(stacked):
        return stacked
    first, last = members[0], members[-1]
    if last - first + 1 == len(members):
        return stacked[first : last + 1]
    return torch.stack([stacked[member] for member in members])  # a list would be sent to the GPU
