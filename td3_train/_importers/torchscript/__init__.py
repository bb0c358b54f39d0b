"""TorchScript from elsewhere, such as d3rlpy's and Isaac Lab's exports, as an ONNX graph."""

import ast
import io
import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch

from td3_serve._runtime.backends.torchscript import open_module
from td3_serve._shared.errors import PolicyError, UsageError
from td3_serve._shared.observation import Doubles
from td3_train._exporters.graph import OPSET
from td3_train._importers.onnx_source import read_graph
from td3_train._importers.options import Options, Sizes
from td3_train._importers.ports import Ports
from td3_train._importers.torchscript.inputs import TracingInputs, find_inputs
from td3_train._importers.torchscript.interpreter import Interpreter
from td3_train._reporter import say
from td3_train._spec.network import Controller, Network


def _vet_loading(source: bytes) -> None:
    """Loading runs `__setstate__`, and evaluates default arguments and the constants of classes."""
    if not re.fullmatch(rb"[ -\"$-~\n]*", source):
        raise ValueError("it has characters that torch does not write")
    if b"__setstate__" in source:
        raise ValueError("it has code to run while it loads")
    for node in ast.walk(ast.parse(source)):
        evaluated: list[Any] = [node] if isinstance(node, ast.arguments) else []
        if isinstance(node, ast.ClassDef | ast.Module):
            evaluated = [
                line for line in node.body if not isinstance(line, ast.FunctionDef | ast.ClassDef)
            ]
        for part in (part for each in evaluated for part in ast.walk(each)):
            if isinstance(part, ast.Call) and ast.unparse(part.func) not in ("float", "annotate"):
                raise ValueError(f"it calls {ast.unparse(part.func)} while it loads")


def _memory(module: Any, inputs: TracingInputs) -> dict[str, torch.Tensor]:
    """The attributes that steps change, as zeros."""
    running, fresh = Interpreter(module, torch.float32), Interpreter(module, torch.float32)
    for row in torch.rand((3, inputs.size), generator=torch.Generator().manual_seed(0)):
        inputs.call(running, inputs.split(row))
    resets = [name for name in ("reset", "reset_memory") if module._c._has_method(name)]
    memory = {}
    for path, after in running.attributes.items():
        before = module._c
        for name in path.split("."):
            before = before.getattr(name)
        if not running.was_written(path):
            continue
        if resets and len(getattr(module, resets[0]).schema.arguments) == 1:
            fresh.call(resets[0])
        if fresh.attributes.get(path, before).any() or before.shape != after.shape:
            raise PolicyError(f"its memory {path!r} does not start as zeros of a fixed shape")
        memory[path] = torch.zeros_like(after)
    return memory


class _Step(torch.nn.Module):
    """One step, with the memory as inputs and outputs, for the exporter to trace."""

    def __init__(self, warm: Interpreter, inputs: TracingInputs, memory: list[str]) -> None:
        super().__init__()
        self._warm, self._inputs, self._memory = warm, inputs, memory

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        count, attributes = len(self._inputs.shapes), self._warm.attributes
        state = (each.clone() for each in tensors[count:])
        attributes.update(zip(self._memory, state, strict=True))
        outputs = self._inputs.call(self._warm, tensors[:count])
        return *outputs, *(attributes[path] for path in self._memory)


def _as_onnx(
    module: Any, inputs: TracingInputs, memory: dict[str, torch.Tensor]
) -> onnx.ModelProto:
    warm, examples = Interpreter(module, torch.float32), inputs.examples()
    count = len(inputs.call(warm, inputs.examples()))
    file = io.BytesIO()
    try:
        torch.onnx.export(
            _Step(warm, inputs, list(memory)),
            (*examples, *memory.values()),
            file,  # type: ignore[arg-type]
            input_names=[*inputs.shapes, *(f"{path}_in" for path in memory)],
            output_names=[
                *(f"output_{i}" for i in range(count)),
                *(f"{path}_out" for path in memory),
            ],
            opset_version=14 if "dot_product_attention" in str(module.inlined_graph) else OPSET,
            dynamo=False,
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise PolicyError(f"torch cannot turn it into ONNX: {cause}") from None
    model = onnx.load_model_from_string(file.getvalue())
    # The exporter leaves out an input without effect, which is still part of the observation.
    ports = {port.name: port for port in model.graph.input}
    given = [
        ports.pop(name, None)
        or onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in inputs.shapes.items()
    ]
    model.graph.CopyFrom(
        onnx.GraphProto(
            name="step",
            node=model.graph.node,
            initializer=model.graph.initializer,
            input=[*given, *ports.values()],
            output=model.graph.output,
        )
    )
    return model


def _episode(
    module: Any, inputs: TracingInputs, memory: dict[str, torch.Tensor], ports: Ports
) -> Controller:
    """Steps the file's own program, in float64."""
    exact = Interpreter(module, torch.float64)
    exact.attributes |= {
        path: zeros.double() if zeros.is_floating_point() else zeros.clone()
        for path, zeros in memory.items()
    }
    feed = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in inputs.shapes.items()}
    ends = np.cumsum([port.size for port in ports.observations])[:-1]

    def step(obs: Doubles) -> Doubles:
        for port, values in zip(ports.observations, np.split(obs, ends), strict=True):
            feed[port.name] = torch.tensor(values, dtype=torch.float64).reshape(port.shape)
        results = inputs.call(exact, [each.clone() for each in feed.values()])
        outputs = {f"output_{i}": each.double() for i, each in enumerate(results)}
        for port, name in ports.states.items():
            if port.name in feed:
                feed[port.name] = outputs[name].reshape(port.shape)
        return np.array(outputs[ports.action].numpy()).ravel()

    return step


def read_torchscript(entries: dict[str, bytes], options: Options, sizes: Sizes) -> Network:
    module = open_module(entries, _vet_loading)
    if not module._c._has_method("forward"):
        raise PolicyError("it has no forward")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tracing, and of TorchScript's age
        inputs = find_inputs(
            module, entries.get("traced_inputs.pkl", b"."), options.input_shape, sizes
        )
        memory = _memory(module, inputs)
        model = _as_onnx(module, inputs, memory)
    if re.search(r"aten::(randn_like|normal)\(", str(module.inlined_graph)):
        say("Set its noise to zero")
    pairs = {f"{path}_in": f"{path}_out" for path in memory}
    network, ports = read_graph(model, options, known_state=pairs)
    if not ports.action.startswith("output_"):
        raise UsageError(f"{ports.action!r} is its memory, and no output of its forward")
    if not inputs.is_split_known:
        say("Other sizes with that sum give the same action, so the policy takes them as one")
        network = replace(
            network, draft=replace(network.draft, observation_names=None, observation_terms=())
        )
    network = replace(network, reference=partial(_episode, module, inputs, memory, ports))
    return network.noting(format="TorchScript", check_precision="float64")
