"""Decides what a graph's inputs and outputs are: observation, action, state, or of no use."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError, did_you_mean, listing
from td3_train._exporters import walk
from td3_train._importers.options import Options, Sizes, given_shapes
from td3_train._reporter import say

_NO_STATE = "none"


@dataclass(frozen=True)
class Input:
    name: str
    # With 1 for each open dimension.
    shape: tuple[int, ...]
    kind: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def filled(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(helper.tensor_dtype_to_np_dtype(self.kind)).reshape(self.shape)


@dataclass(frozen=True)
class Ports:
    observations: list[Input]
    action: str
    action_size: int
    # Each state input, and the output that feeds it.
    states: dict[Input, str]


def read_inputs(graph: onnx.GraphProto) -> list[Input]:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = []
    for port in (port for port in graph.input if port.name not in stored):
        tensor = port.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor.shape.dim]
        if tensor.elem_type in (0, onnx.TensorProto.STRING):
            raise PolicyError(f"the input {port.name!r} is no tensor of numbers")
        if not tensor.HasField("shape") or (len(shape) > 1 and shape[-1] <= 0):
            raise PolicyError(
                f"the input {port.name!r} has no fixed size. Export it with only the batch open"
            )
        inputs.append(Input(port.name, tuple(max(size, 1) for size in shape), tensor.elem_type))
    if sum(each.size for each in inputs) > _core.max_elements:
        raise PolicyError(f"its inputs are past the limit of {_core.max_elements} elements")
    return inputs


def at_one_row(model: onnx.ModelProto, options: Options, sizes: Sizes) -> onnx.ModelProto:
    """A graph may have been exported with a whole batch, or its rows may be legs or frames."""
    inputs = {port.name: port for port in read_inputs(model.graph)}
    given = given_shapes(options.input_shape, list(inputs))
    for name, shape in given.items():
        if shape not in (inputs[name].shape, (1, *inputs[name].shape[1:])):
            raise UsageError(f"the graph's input {name!r} has the shape {inputs[name].shape}")
    starts = {port.shape[0] if len(port.shape) > 1 else 1 for port in inputs.values()}
    outputs = onnx.shape_inference.infer_shapes(model).graph.output
    shapes = [[d.dim_value for d in port.type.tensor_type.shape.dim] for port in outputs]
    rows, total = max(starts, default=1), sum(port.size for port in inputs.values())
    if (
        rows == 1
        or len(starts) > 1
        or all(shape[:1] != [rows] for shape in shapes if len(shape) > 1)
    ):
        return model
    if not given and sum(sizes.values()) not in (total, total // rows):
        name, shape = next((port.name, port.shape[1:]) for port in inputs.values())
        rest = ",".join(map(str, shape))
        raise UsageError(
            f"it takes {rows} rows and gives {rows}. If they are a batch, pass --input-shape "
            f"{name}=1,{rest}. If together they are one observation, pass {name}={rows},{rest}"
        )
    if any(shape[0] == 1 for shape in given.values()) or (
        not given and sum(sizes.values()) < total
    ):
        for port in (port for port in model.graph.input if port.name in inputs):
            port.type.tensor_type.shape.dim[0].dim_value = 1
    return model


def _expect(name: str, kind: str, names: Mapping[str, Any]) -> None:
    if name not in names:
        raise UsageError(
            f"the graph has no {kind} {name!r}.{did_you_mean(name, names)} "
            f"Its {kind}s are {listing(names, 16)}"
        )


def _state_pairs(
    inputs: dict[str, Input], sizes: dict[str, int], options: Options, known: Mapping[str, str]
) -> dict[Input, str]:
    pairs = {inputs[name]: output for name, output in known.items() if name in inputs}
    for text in (text for text in options.state if text != _NO_STATE):
        name, equals, output = (word.strip() for word in text.partition("="))
        if not equals:
            raise UsageError(
                f"--state is IN=OUT, an input and the output that feeds it, not {text!r}"
            )
        _expect(name, "input", inputs)
        _expect(output, "output", sizes)
        if inputs[name] in pairs:
            raise UsageError(f"--state names the input {name!r} twice")
        if inputs[name].size != sizes[output]:
            raise UsageError(
                f"{output!r} has {sizes[output]} elements, and cannot feed {name!r}, which has "
                f"{inputs[name].size}"
            )
        pairs[inputs[name]] = output
    for name, port in inputs.items():
        output = re.sub(r"(?<=_)in(s?)(?=$|_|\d)", r"out\1", name)
        taken = port in pairs or output in (name, options.action_output, *pairs.values())
        if not taken and sizes.get(output) == port.size:
            say(f"By their names, {output!r} feeds {name!r}")
            pairs[port] = output
    return {port: pairs[port] for port in inputs.values() if port in pairs}


def _action(
    graph: onnx.GraphProto, inputs: Mapping[str, Input], sizes: dict[str, int], fed_back: list[str]
) -> str:
    live = [name for name in sizes if walk.needed(graph, [name]) & inputs.keys()]
    candidates = [name for name in live if name not in fed_back] or live
    if not candidates:
        raise PolicyError("none of its outputs depends on its inputs")
    if len(candidates) > 1:
        choices = ", ".join(f"{name!r} ({sizes[name]})" for name in candidates[:16])
        raise UsageError(
            f"say which output is the action with --action-output NAME: {choices}. "
            "For an output that feeds an input on the next step, add --state IN=OUT"
        )
    return candidates[0]


def _expect_no_memory(
    graph: onnx.GraphProto, observations: list[Input], dropped: dict[str, int], action: str | None
) -> None:
    """Given the `action`, outputs that are computed from it alone are taken not to be memory."""
    before_action = onnx.GraphProto(node=[node for node in graph.node if action not in node.output])
    for name, size in dropped.items():
        sources = walk.needed(before_action, [name])
        alike = [port.name for port in observations if port.size == size and port.name in sources]
        if alike:
            raise UsageError(
                f"the output {name!r} has the size of the input {listing(alike)}, so it may be "
                f"memory. If it feeds one on the next step, say which with --state IN={name}. If "
                f"no more outputs feed an input, pass --state {_NO_STATE}"
            )


def choose_ports(
    graph: onnx.GraphProto, sizes: dict[str, int], options: Options, known_state: Mapping[str, str]
) -> Ports:
    """`sizes` are those of the outputs."""
    inputs = {port.name: port for port in read_inputs(graph)}
    pairs = _state_pairs(inputs, sizes, options, known_state)
    action = options.action_output or _action(graph, inputs, sizes, list(pairs.values()))
    _expect(action, "output", sizes)

    states: dict[Input, str] = {}
    while True:
        used = walk.needed(graph, [action, *states.values()])
        found = {port: output for port, output in pairs.items() if port.name in used}
        if found == states:
            break
        states = found
    observations = [port for port in inputs.values() if port not in pairs]
    if not any(port.name in used for port in observations) or not sizes[action]:
        raise UsageError(f"the output {action!r} does not depend on any observation")

    if len(observations) > 1:
        say("Joined into obs: " + ", ".join(f"{port.name} ({port.size})" for port in observations))
    if idle := [port.name for port in observations if port.name not in used]:
        say(f"Part of obs, but without effect on the action: {listing(idle, 99)}")
    if states:
        say("Joined into the state: " + ", ".join(f"{port.name} ({port.size})" for port in states))
    if dummies := [port.name for port in pairs if port not in states]:
        say(f"Dropped the dummy state {listing(dummies, 99)}")
    dropped = [name for name in sizes if name != action and name not in states.values()]
    if dropped:
        say(f"The action is {action!r}. Dropped the outputs {listing(dropped, 99)}")
    if len(observations) > 1 and _NO_STATE not in options.state:
        unused = {name: sizes[name] for name in dropped if name not in pairs.values()}
        live = [port for port in observations if port.name in used]
        _expect_no_memory(graph, live, unused, action if options.state else None)
    return Ports(observations, action, sizes[action], states)


def probe_feed(inputs: list[Input]) -> dict[str, NDArray[Any]]:
    """A feed that is harmless as a divisor, and as an index."""
    return {port.name: port.filled(np.full(port.size, 0.5)) for port in inputs}
