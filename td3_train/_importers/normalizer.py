"""Observation normalisers, each with the formula of the library that made it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_train._actor.normalizer import Normalizer
from td3_train._exporters.graph import GraphBuilder
from td3_train._spec.network import Controller, Network


class _Formula(NamedTuple):
    # Whether epsilon is added to the variance. Otherwise it is added to the deviation.
    under_root: bool
    epsilon: float
    clip: float = np.inf


FORMULAS = {
    "sb3": _Formula(True, 1e-8, 10),
    "rl_games": _Formula(True, 1e-5, 5),
    "rsl_rl": _Formula(False, 0.01),
    "skrl": _Formula(False, 1e-8, 5),
    "standard": _Formula(False, 0),
}


@dataclass(frozen=True)
class StoredNormalizer:
    """`epsilon` and `clip` are one number or one for each element. None is the formula's."""

    formula: str
    mean: Doubles
    deviation: Doubles
    epsilon: Any = None
    clip: Any = None

    @classmethod
    def of_variance(
        cls, formula: str, mean: Any, variance: Any, **constants: Any
    ) -> "StoredNormalizer":
        with np.errstate(invalid="ignore"):
            deviation = np.sqrt(np.asarray(variance))
        return cls(formula, np.asarray(mean), deviation, **constants)

    @property
    def divisor(self) -> Doubles:
        formula = FORMULAS[self.formula]
        epsilon = formula.epsilon if self.epsilon is None else self.epsilon
        deviation = self.deviation
        return np.asarray(
            np.sqrt(deviation**2 + epsilon) if formula.under_root else deviation + epsilon
        )

    @property
    def limit(self) -> Any:
        return FORMULAS[self.formula].clip if self.clip is None else self.clip


def normalized(network: Network, normalizer: StoredNormalizer | None) -> Network:
    if normalizer is None:
        return network
    mean, divisor, limit = normalizer.mean, normalizer.divisor, normalizer.limit
    if "normalizer" in network.draft.source:
        raise UsageError("the file has a normaliser of its own, so it cannot be given another")
    if not len(mean) == len(divisor) == network.observation_size:
        raise UsageError(
            f"the normaliser has {len(mean)} means and {len(divisor)} deviations, but the network "
            f"takes {network.observation_size} numbers"
        )
    for i in np.flatnonzero(~(np.isfinite(mean) & np.isfinite(divisor) & (divisor > 0))):
        raise UsageError(
            f"the normaliser has the mean {mean[i]:g} and the divisor {divisor[i]:g} for element "
            f"{i}"
        )
    graph, shared = GraphBuilder(), Normalizer(mean, divisor, np.broadcast_to(limit, mean.shape))
    action, state = network.run_in(graph, shared.build(graph, "obs"))

    def reference() -> Controller:
        inner = network.reference()
        return lambda obs: inner(shared(obs))

    model = network.wrapped(graph, action, state)
    return replace(network, model=model, reference=reference, typical=(mean, divisor)).noting(
        normalizer="in the graph"
    )
