"""The `onnx` package's own test cases for single operators, run on the native back end.

A case becomes a policy with one input and one output. Its inputs are cut from the observation, or
are constants. The guard passes no NaN or infinity, so those travel as quotients and as flags.
"""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from gpus import NATIVE_GPUS
from onnx import TensorProto, helper, numpy_helper

from td3_serve import _core, instruction_sets

TYPES = {np.dtype(name) for name in ("float32", "int32", "int64", "bool")}
OPERATORS = _core.native_operators()

# Inputs that decide a shape, and so must be known when the plan is made.
STATIC_FROM = {
    **dict.fromkeys(["ConstantOfShape", "Range"], 0),
    **dict.fromkeys([op for op in OPERATORS if op.startswith("Reduce")], 1),
    **dict.fromkeys(["Dropout", "Expand", "GatherND", "Pad", "Reshape", "Slice", "Split"], 1),
    **dict.fromkeys(["Squeeze", "Tile", "Unsqueeze"], 1),
}
STATIC_AT = {"ScatterElements": 1, "ScatterND": 1, "GRU": 4, "LSTM": 4, "RNN": 4}

# What the plan does not implement. Each such case has to be refused with these words.
REFUSED = {
    r"training_dropout.*": "training_mode",
    r"batchnorm_.*_training_mode": "training_mode",
    r"maxpool_with_argmax.*": "output 1",
    r"scatter.*_(add|mul|max|min|mean|duplicate_indices|reduction).*": "reduction",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "dilated",
}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        nodes = case.model.graph.node if case.model else []
        if len(nodes) != 1 or nodes[0].domain or "_expanded" in case.name:
            continue
        inputs, outputs = ([as_array(each) for each in side] for side in case.data_sets[0])
        if all(getattr(array, "dtype", None) in TYPES for array in inputs + outputs):
            found.setdefault(nodes[0].op_type, []).append((case, inputs, outputs))
    return found


class Wrapper:
    """Builds the policy around a case's node."""

    def __init__(self):
        self.nodes, self.constants, self.observation = [], [], [0.0]

    def add(self, op, *inputs, output=None, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = output or f"wrapper_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def constant(self, values, name=None):
        name = name or f"wrapper_constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def observed(self, values):
        first = len(self.observation)
        self.observation += values.ravel().tolist()
        return self.add("Gather", "obs", first + np.arange(values.size).reshape(values.shape))

    def live_input(self, name, array):
        values = array.astype(np.float32)
        finite = np.isfinite(values)
        above = self.observed(np.where(finite, values, np.nan_to_num(np.sign(values))))
        quotient = self.add("Div", above, self.observed(finite.astype(np.float32)))
        self.add("Cast", quotient, output=name, to=helper.np_dtype_to_tensor_dtype(array.dtype))

    def flat(self, name):
        return self.add("Cast", self.add("Reshape", name, [-1]), to=TensorProto.FLOAT)

    def encoded_output(self, name):
        values, largest = self.flat(name), np.finfo(np.float32).max
        nan = self.add("IsNaN", values)
        numbers = self.add("Where", nan, np.float32(0), values)
        bounded = self.add("Max", self.add("Min", numbers, largest), -largest)
        infinite = self.add("Greater", self.add("Abs", values), largest)
        return [self.flat(self.add("Shape", name)), bounded, self.flat(nan), self.flat(infinite)]


def encoded(array):
    values = array.astype(np.float32).ravel()
    return np.concatenate([array.shape, np.nan_to_num(values), np.isnan(values), np.isinf(values)])


def run_case(case, inputs, live, kernels):
    """`kernels` names an instruction set, or numbers a GPU."""
    graph = case.model.graph
    wrapper = Wrapper()
    for port, array in zip(graph.input, inputs, strict=True):
        if port.name in live:
            wrapper.live_input(port.name, array)
        else:
            wrapper.constant(array, port.name)
    wrapper.nodes.append(graph.node[0])
    parts = [part for port in graph.output for part in wrapper.encoded_output(port.name)]
    wrapper.add("Concat", *parts, "obs", axis=0, output="actions")

    size = len(wrapper.observation)
    ports = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [size])] for n in ("obs", "actions")
    ]
    # An operator that has not changed since before opset 7 has its cases at an older one.
    opsets = [helper.make_opsetid("", max(case.model.opset_import[0].version, 7))]
    model = helper.make_model(
        helper.make_graph(wrapper.nodes, "case", *ports, wrapper.constants), opset_imports=opsets
    )
    file = _core.PolicyFile(model.SerializeToString())
    if isinstance(kernels, str):
        policy = file.load_native(kernels, None, None)
    else:
        policy = _core.load_on_gpu(file, kernels, None)
    reply = np.zeros(policy.contract.action_size, np.float32)
    assert _core.Evaluator(policy).answer(np.float32(wrapper.observation), reply).ok
    return reply[:-size]


def ways_to_feed(node):
    """All constant, which the planner folds; only the first input live; all live that can be."""
    names = list(node.input)[: STATIC_FROM.get(node.op_type)]
    live = [name for i, name in enumerate(names) if i != STATIC_AT.get(node.op_type)]
    return {(), tuple(live[:1]), tuple(live)}


def check(case, inputs, outputs):
    """Whether the case runs; if not, it is refused as expected."""
    cause = [words for name, words in REFUSED.items() if re.fullmatch(f"test_{name}", case.name)]
    if cause:
        with pytest.raises(_core.Unsupported, match=cause[0]):
            run_case(case, inputs, (), "")
        return False
    expected = np.concatenate([encoded(array) for array in outputs])
    for live in ways_to_feed(case.model.graph.node[0]):
        for kernels in [*instruction_sets(), *NATIVE_GPUS]:
            actual = run_case(case, inputs, live, kernels)
            where = f"{case.name}, live inputs {live}, {kernels}"
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=where)
    return True


def test_the_manual_lists_the_native_operators():
    manual = (Path(__file__).parents[2] / "docs" / "policy-file.md").read_text()
    table = manual.partition("| Family | Operators |\n|---|---|\n")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines() for name in row.split("|")[2].strip().split(", ")]
    assert sorted(listed) == OPERATORS


def test_every_native_operator_passes_its_cases():
    """One test, since collecting the cases takes seconds. `pytest -s` shows the count."""
    failures, results = [], []
    for operator in OPERATORS:
        for case, inputs, outputs in all_cases().get(operator, []):
            try:
                results.append(check(case, inputs, outputs))
            except (AssertionError, _core.Error) as error:
                failures.append(f"{case.name}: {error}")
    print(
        f"onnx {onnx.__version__}: {len(OPERATORS)} operators, {sum(results)} cases pass, "
        f"{results.count(False)} are refused by name"
    )
    assert not failures, "\n".join(failures)
    # Their cases are all of other types; test_operators.py covers them.
    assert set(OPERATORS) - set(all_cases()) <= {"Cast", "CastLike"}
