"""Puts a spec's observation terms before a network, with their sources and their history."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._spec.network import Network
from td3_train._spec.schema import Spec
from td3_train._spec.terms.graph import build
from td3_train._spec.terms.reference import Episode
from td3_train._spec.terms.resolved import Layout, lay_out

_USUAL_SPREAD = 0.3


def _typical(network: Network, layout: Layout) -> tuple[Doubles, Doubles]:
    """Raw values that give the network what is ordinary for it."""
    columns = []
    for term in layout.of_source(None):
        centre, spread = np.zeros(len(term.names)), np.full(len(term.names), _USUAL_SPREAD)
        if not term.stated.quaternion:
            if network.typical and (place := layout.columns.get((term.name, 0))):
                centre, spread = (each[place] for each in network.typical)
            scale = np.where(term.scale == 0, 1, term.scale)
            centre, spread = term.offset + centre / scale, spread / np.abs(scale)
        columns.append([centre, spread])
    centres, spreads = np.concatenate(columns, axis=1)
    return centres, spreads


def with_terms(network: Network, spec: Spec, networks: Mapping[str, Network]) -> Network:
    """`networks` has the one behind each term whose source is an output or a network."""
    layout = lay_out(
        spec,
        network.observation_size,
        network.action_size,
        network.draft.observation_terms,
        networks,
    )
    given = layout.of_source(None)
    low, high = np.concatenate([term.range for term in given], axis=1).astype(np.float32)
    draft = replace(
        network.draft,
        observation_names=[name for term in given for name in term.names],
        observation_terms=[(term.name, len(term.names)) for term in given],
        observation_range=(low, high) if np.isfinite([low, high]).any() else None,
        warning_range=None,
        observation_space=None,
    )
    return replace(
        network,
        model=build(network, layout),
        reference=lambda: Episode(network, layout),
        draft=draft,
        typical=_typical(network, layout),
    )
