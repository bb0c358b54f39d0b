"""Any ONNX graph as a Network."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from td3_serve import _core
from td3_serve._runtime.backends.onnx_runtime import open_session
from td3_serve._shared.errors import PolicyError
from td3_serve._shared.observation import Doubles
from td3_train._envs.spaces import element_names
from td3_train._exporters import walk
from td3_train._exporters.contract import ContractDraft
from td3_train._exporters.graph import GraphBuilder
from td3_train._importers import cleanup, noise, quantized
from td3_train._importers.options import Options
from td3_train._importers.ports import Input, Ports, choose_ports, probe_feed, read_inputs
from td3_train._importers.rows import keeps_rows_apart
from td3_train._reporter import say
from td3_train._spec.network import Controller, Network, finish


def _episode(runtime: Any, inputs: list[Input], ports: Ports) -> Controller:
    """Steps the source itself. `runtime` is ONNX Runtime's session, or onnx's own evaluator."""
    by_name = {port.name: port for port in inputs}
    feed = probe_feed(inputs) | {
        p.name: by_name[p.name].filled(np.zeros(p.size)) for p in ports.states
    }
    outputs = list(dict.fromkeys([ports.action, *ports.states.values()]))
    ends = np.cumsum([port.size for port in ports.observations])[:-1]

    def step(obs: Doubles) -> Doubles:
        for port, values in zip(ports.observations, np.split(obs, ends), strict=True):
            feed[port.name] = by_name[port.name].filled(values)
        try:
            with np.errstate(all="ignore"):
                results = dict(zip(outputs, runtime.run(outputs, feed), strict=True))
        except Exception as error:  # neither's errors share a base class
            raise PolicyError(f"the source fails on ordinary observations: {error}") from None
        feed.update(
            {p.name: by_name[p.name].filled(results[out]) for p, out in ports.states.items()}
        )
        return np.asarray(results[ports.action], np.float64).ravel()

    return step


def _reference(source: onnx.ModelProto, ports: Ports) -> tuple[Callable[[], Controller], str]:
    """The source in float64, where onnx's evaluator can do that and ONNX Runtime confirms it."""
    plain = partial(
        _episode, open_session(source.SerializeToString()), read_inputs(source.graph), ports
    )
    size = sum(port.size for port in ports.observations)
    observations = np.random.default_rng(1).uniform(0, 1, (4, size)).astype(np.float32)
    expected = np.array(list(map(plain(), observations)))
    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in walk.tensors(source.graph))
    try:
        wide = cleanup.with_floats(source, TensorProto.DOUBLE)
        exact = partial(_episode, ReferenceEvaluator(wide), read_inputs(wide.graph), ports)
        error = np.abs(np.array(list(map(exact(), observations))) - expected).max()
    except Exception:  # it lacks some operators, and some of their attributes
        error = np.inf
    if error <= (5e-2 if is_half else 1e-4) * max(np.abs(expected).max(), 1):
        return exact, "float64"
    return plain, "float32"


def _with_our_ports(folded: cleanup.Folded, ports: Ports, batched: bool) -> onnx.ModelProto:
    graph, feed = GraphBuilder(), {}
    for whole, parts in (("obs", ports.observations), ("state_in", list(ports.states))):
        start = 0
        for port in parts:
            value = whole if len(parts) == 1 else graph.columns(whole, start, start + port.size)
            start += port.size
            if port.shape != (1, port.size) and not (batched and len(port.shape) == 1):
                value = graph.reshape(value, *((-1, *port.shape[1:]) if batched else port.shape))
            if port.kind not in cleanup.FLOAT_TYPES:
                value = graph.node("Cast", value, to=port.kind)
            feed[port.name] = value
    outputs = graph.embed(folded.model, feed)

    def flat(name: str, size: int) -> str:
        port = folded.outputs[name]
        value, tensor = outputs[port.name], port.type.tensor_type
        if tensor.elem_type != TensorProto.FLOAT:
            value = graph.node("Cast", value, to=TensorProto.FLOAT)
        is_flat = [dimension.dim_value for dimension in tensor.shape.dim][1:] == [size]
        return value if is_flat else graph.reshape(value, -1 if batched else 1, size)

    action = flat(ports.action, ports.action_size)
    state = [flat(name, port.size) for port, name in ports.states.items()]
    sizes = [sum(port.size for port in parts) for parts in (ports.observations, ports.states)]
    return finish(graph, action, state, (sizes[0], ports.action_size, sizes[1]), batched)


def _is_native(model: onnx.ModelProto) -> bool:
    try:
        _core.try_plan(model.SerializeToString())
    except _core.Error:
        return False
    return True


def _converted(source: onnx.ModelProto, ports: Ports, open_batch: bool) -> onnx.ModelProto:
    """With an open batch, unless that changes an action or keeps it off the native back end."""
    source = cleanup.upgraded(
        cleanup.with_floats(noise.without_zero_terms(source), TensorProto.FLOAT)
    )
    fixed = cleanup.folded(cleanup.at_batch_one(source))
    single = _with_our_ports(fixed, ports, batched=False)
    if not open_batch:
        return single

    def opened(folded: cleanup.Folded) -> onnx.ModelProto | None:
        batch = _with_our_ports(folded, ports, batched=True)
        is_sound = keeps_rows_apart(batch)
        return batch if is_sound and (_is_native(batch) or not _is_native(single)) else None

    # At a batch of one, all shape arithmetic folds. Often the result works for any batch.
    return opened(fixed) or opened(cleanup.folded(source)) or single


def read_graph(
    model: onnx.ModelProto,
    options: Options,
    open_batch: bool = True,
    known_state: Mapping[str, str] | None = None,
) -> tuple[Network, Ports]:
    """`known_state` has the inputs that outputs are known to feed, beside those of the options."""
    metadata = {e.key: e.value for e in model.metadata_props if not e.key.startswith("td3.")}
    read_inputs(model.graph)  # refuses unfit inputs, before anything runs
    try:
        source = quantized.in_real_units(cleanup.runnable(model))
        cleanup.expect_within_limits(source)
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise PolicyError(f"its graph is invalid: {error}") from None
    found = cleanup.shapes(source, [port.name for port in source.graph.output])
    sizes = {name: int(np.prod(shape)) for name, shape in found.items()}
    ports = choose_ports(source.graph, sizes, options, known_state or {})
    source, draws = noise.without_noise(
        cleanup.keeping(source, [ports.action, *ports.states.values()])
    )
    if draws:
        say(f"Set the noise of {draws} random node{'s' * (draws > 1)} to zero")

    terms = [(port.name, port.size) for port in ports.observations]
    draft = ContractDraft(element_names(terms), terms) if len(terms) > 1 else ContractDraft()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the libraries' own affairs
        reference, precision = _reference(source, ports)
        converted = _converted(source, ports, open_batch)
    source_facts = {"format": "onnx", "action_output": ports.action, "check_precision": precision}
    return Network(converted, reference, replace(draft, source=source_facts), metadata), ports
