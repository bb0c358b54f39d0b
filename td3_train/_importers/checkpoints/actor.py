"""An actor as far as its checkpoint records it, and the Network that it is once that is settled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from td3_serve._shared.errors import PolicyError, listing
from td3_serve._shared.observation import Doubles
from td3_train._actor.layers import Layer, Linear, Memory, run
from td3_train._envs.spaces import element_names
from td3_train._exporters.contract import ContractDraft
from td3_train._exporters.graph import Build
from td3_train._importers.checkpoints.layers import build_all, input_size, of_kind, width_after
from td3_train._importers.normalizer import StoredNormalizer, normalized
from td3_train._spec.network import Bounds, Controller, Network, finish


@dataclass(frozen=True)
class StoredActor:
    """`activation`, `output` and `bounds` are None where the file does not record them."""

    format: str
    layers: Sequence[Layer]
    activation: str | None = None
    # What follows the last layer, as --output has it.
    output: str | None = None
    bounds: Bounds | None = None
    normalizer: StoredNormalizer | None = None
    terms: Sequence[tuple[str, int]] = ()

    # What its library does between the network and the env: whether -1 and 1 become the bounds.
    # With "tanh" that goes for a tanh alone, and with "ask" the library leaves it to its user.
    rescales: Literal["always", "tanh", "ask"] = "tanh"
    # The file's scale multiplies an output that is not a tanh too, and then does not clip it.
    scales_linear: bool = False
    # Where Tianshou's factor stands: on the output's tanh, or on a tanh of its own before that.
    max_action: Literal["output", "mean"] | None = None
    # The activation that its library's script has.
    usual_activation: str | None = None

    # Why --layers is needed, beyond the gaps in `layers`; and whether it must name each module.
    doubts: Sequence[str] = ()
    is_order_open: bool = False
    # Activations that the file names, without their places.
    named_activations: Collection[str] = ()
    # Why the last layer may give a distribution's parameters instead of the action.
    doubts_head: str | None = None
    # What the file lacks and an env cannot give, each with the way to give it.
    lacks_bounds: str | None = None
    lacks_normalizer: str | None = None
    # Settings of its library that the file does not record, and that are taken at their defaults.
    defaults: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not of_kind(self.layers, Linear):
            raise PolicyError("it holds no linear layers of an actor")

    def names(self) -> str:
        return listing((layer.name for layer in of_kind(self.layers, Linear) if layer.name), 99)

    def network(self, layers: Sequence[Layer], source: dict[str, str]) -> Network:
        """Of its normaliser and these layers, which have no gaps."""
        size, build = input_size(layers), Build()
        actions = width_after(layers, size)
        action = build_all(layers, build, "obs", size)
        model = finish(build.graph, action, build.state, (size, actions, build.state_size), True)

        def reference() -> Controller:
            memory: Memory = {}

            def step(obs: Doubles) -> Doubles:
                return np.asarray(run(layers, torch.tensor(np.array([obs], np.float64)), memory)[0])

            return step

        names = element_names(self.terms) or None
        draft = ContractDraft(names, self.terms, source={"format": self.format, **source})
        return normalized(Network(model, reference, draft), self.normalizer)
