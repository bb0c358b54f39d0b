"""Writes the fuzzers' first inputs: the `onnx` package's cases, a policy, and some requests."""

import sys
import warnings
from pathlib import Path

import numpy as np
from agents import uneven_agent
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from servers import FAULT, HELLO, STEP, frame

from td3_serve import _core
from td3_train import export


def as_policy(case, live):
    """One input is the observation, the others are constants, and the first output the action."""
    graph, nodes, constants = case.model.graph, [], []
    for i, (port, value) in enumerate(zip(graph.input, case.data_sets[0][0], strict=True)):
        if i == live:
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            nodes.append(helper.make_node("Cast", ["obs"], [port.name], to=kind))
        else:
            constants.append(numpy_helper.from_array(value, port.name))
    nodes += [*graph.node, helper.make_node("Cast", [graph.output[0].name], ["actions"], to=1)]
    shapes = {"obs": case.data_sets[0][0][live].shape if graph.input else [1], "actions": None}
    ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in shapes.items()]
    opsets = [helper.make_opsetid("", max(case.model.opset_import[0].version, 7))]
    return helper.make_model(helper.make_graph(nodes, "", *ports, constants), opset_imports=opsets)


def write_requests(folder):
    folder.mkdir(parents=True)
    step = frame(STEP, 2, 7, np.float32([1, 2]).tobytes())
    (folder / "frames").write_bytes(frame(HELLO, payload=b"{}") + step + step)
    (folder / "fault").write_bytes(frame(FAULT, payload=np.int32([2, 1]).tobytes()))
    (folder / "json").write_text('{"id": "a\\"", "inputs": [{"data": [[1, -2e3], [NaN, 0.5]]}]}')


def write_models(folder):
    folder.mkdir(parents=True)
    export(uneven_agent(history=2, previous_action=True), folder / "policy.onnx")
    warnings.simplefilter("ignore")
    for case in collect_testcases(None):
        inputs = case.data_sets[0][0]
        if not all(isinstance(value, np.ndarray | np.generic) for value in inputs):
            continue
        for live in range(max(min(len(inputs), 2), 1)):
            data = as_policy(case, live).SerializeToString()
            try:
                _core.PolicyFile(data).load_native("", None, None)
            except _core.Error:
                continue
            if len(data) < 4096:
                (folder / f"{case.name}-{live}.onnx").write_bytes(data)


if __name__ == "__main__":
    write_models(Path(sys.argv[1], "models"))
    write_requests(Path(sys.argv[1], "requests"))
