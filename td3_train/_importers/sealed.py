"""One of our own policy files as a source: to add to it, or to seal an edit."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from td3_serve import _core
from td3_serve._shared.errors import UsageError
from td3_train._exporters import walk
from td3_train._exporters.contract import ContractDraft, read_entries
from td3_train._exporters.graph import is_batched
from td3_train._importers.onnx_source import read_graph
from td3_train._importers.options import Options
from td3_train._reporter import say
from td3_train._spec.network import Network, bounded


def _ends_in(model: onnx.ModelProto, contract: _core.Contract) -> bool:
    """Whether the graph's last two nodes clip to the contract's bounds."""
    writers = walk.writers(model.graph)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    name = "actions"
    for op, bound in (("Max", contract.action_low), ("Min", contract.action_high)):
        node = writers.get(name)
        if node is None or node.op_type != op or node.input[-1] not in stored:
            return False
        if not np.array_equal(numpy_helper.to_array(stored[node.input[-1]]), bound):
            return False
        name = node.input[0]
    return True


def read_sealed(model: onnx.ModelProto, options: Options) -> Network:
    entries = read_entries(model)
    if options.reseal:
        contract = _core.read_contract(entries | {"td3.checksum": _core.checksum(b"", {})})
    else:
        contract = _core.read_sealed_contract(
            entries, _core.canonical_form(model.SerializeToString())
        )
    has_state = any(port.name == "state_in" for port in model.graph.input)
    state = {"state_in": "state_out"} if has_state else {}
    network, _ = read_graph(model, Options(), is_batched(model), state)
    sizes = network.observation_size, network.action_size
    if sizes != (contract.observation_size, contract.action_size):
        raise UsageError(
            f"the graph has {sizes[0]} observations and {sizes[1]} actions, but the contract has "
            f"{contract.observation_size} and {contract.action_size}"
        )
    checks = contract.check_observations.astype(np.float64)
    typical = (checks.mean(0), checks.std(0)) if len(checks) > 1 else None
    network = replace(network, draft=ContractDraft.of(contract), typical=typical)
    if not _ends_in(model, contract):
        bounds = contract.action_low.astype(np.float64), contract.action_high.astype(np.float64)
        network = bounded(network, bounds, enforce=True)
    if not options.reseal:
        return network
    if len(checks):
        change = np.abs(np.array(list(map(network.reference(), checks))) - contract.check_actions)
        say(f"On the old check vectors, the edit changes an action by up to {change.max():.3g}")
    return network.noting(resealed="yes")
