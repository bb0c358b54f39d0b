"""What a critic's outputs mean: one value, or a distribution over fixed values."""

import torch
from torch import Tensor
from torch.nn import functional

from td3_train._config.schema import VALUE_LIMIT, Config


class ScalarValues:
    """Outputs are (members, B, 1)."""

    def __init__(self, config: Config) -> None:
        self._distance = functional.huber_loss if config.loss == "huber" else functional.mse_loss

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(2)

    def target(self, future: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        return rewards + discounts * self.mean(future).amin(0)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Each member's mean, summed."""
        values = self.mean(outputs)
        return self._distance(values, target.expand_as(values)) * len(values)


class CategoricalValues:
    """Outputs are logits (members, B, atoms), as in C51."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.atoms = torch.linspace(-VALUE_LIMIT, VALUE_LIMIT, config.critic_atoms, device=device)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(2) * self.atoms).sum(2)

    def target(self, future: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        """The distribution with the lowest mean, moved by one step and projected onto the atoms."""
        means, last = self.mean(future), len(self.atoms) - 1
        is_lowest = means == means.amin(0)
        shares = (future.softmax(2) * (is_lowest / is_lowest.sum(0))[..., None]).sum(0)
        moved = rewards[:, None] + discounts[:, None] * self.atoms
        places = ((moved + VALUE_LIMIT) * (last / (2 * VALUE_LIMIT))).clamp(0, last)
        lower = places.nan_to_num().floor().clamp_max(last - 1)
        above = shares * (places - lower)
        below, zeros = shares - above, torch.zeros_like(shares)
        target = zeros.scatter_add(1, lower.long(), below)
        return target + zeros.scatter_add(1, lower.long() + 1, above)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Each member's mean cross-entropy, summed."""
        return -(target * outputs.log_softmax(2)).sum() / len(target)
