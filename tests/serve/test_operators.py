"""Operators and their fusions on the native back end, against ONNX Runtime."""

import numpy as np
import pytest
from gpus import IS_SIMULATED, NATIVE_GPUS
from graphs import episode, nodes_of, onnx_model, plain_actions, saved
from hypothesis import assume, given, settings, strategies as st
from onnx import TensorProto
from onnx.defs import get_schema
from onnx.helper import get_attribute_value, make_node

from td3_serve import FallbackWarning, Policy, PolicyError, Runner, instruction_sets


def assert_native_agrees(path, nodes, shape, constants, opset=13):
    constants = {
        n: v.astype(np.float32) if v.dtype.kind == "f" else v for n, v in constants.items()
    }
    saved(onnx_model(nodes, {"x": shape}, {"y": None}, constants, opset), path)
    observations = np.random.default_rng(0).normal(size=(4, np.prod(shape))).astype(np.float32)
    expected = plain_actions(path, observations)
    for name in instruction_sets():
        policy = Policy(path, instruction_set=name)
        np.testing.assert_allclose(policy(observations), expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(episode(policy, observations), policy(observations))
    for gpu in NATIVE_GPUS:
        policy = Policy(path, "native", f"cuda:{gpu}")
        for copies in (1, 2, 9) if IS_SIMULATED else (1, 50, 300):  # for each size of tile
            actions = policy(np.tile(observations, (copies, 1)))
            np.testing.assert_allclose(actions, np.tile(expected, (copies, 1)), 1e-5, 1e-5)
    return Policy(path)._loaded.core.layers


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape) / 2


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [None, (), (5,), (3, 1), (3, 5)])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -2.0), (1.0, 0.0)])
def test_gemm_honours_every_attribute(tmp_path, trans_a, trans_b, bias, alpha, beta):
    random = np.random.default_rng(1)
    constants = {"w": random.normal(size=(5, 4) if trans_b else (4, 5))}
    if bias is not None:
        constants["c"] = np.asarray(random.normal(size=bias))
    node = make_node(
        "Gemm", ["x", *constants], ["y"], transA=trans_a, transB=trans_b, alpha=alpha, beta=beta
    )
    assert_native_agrees(tmp_path / "m.onnx", [node], [4, 3] if trans_a else [3, 4], constants)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Min", "Max"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (4, 1, 3)])
@pytest.mark.parametrize("order", ["xc", "cx"])
def test_arithmetic_broadcasts(tmp_path, op, shape, order):
    constant = np.asarray(np.random.default_rng(2).normal(size=shape))
    assert_native_agrees(
        tmp_path / "m.onnx", [make_node(op, list(order), ["y"])], [2, 3], {"c": constant}
    )


def test_a_layer_that_is_read_twice_is_not_fused_away(tmp_path):
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Add", ["h", "b"], ["g"]),
        make_node("Relu", ["g"], ["r"]),
        make_node("Max", ["r", "g", "h"], ["y"]),
    ]
    random = np.random.default_rng(3)
    constants = {"w": random.normal(size=(3, 9)), "b": random.normal(size=9)}
    assert_native_agrees(tmp_path / "m.onnx", nodes, [1, 3], constants)


@settings(max_examples=60)
@given(
    st.integers(-9, 9),
    st.integers(-9, 9) | st.just(-(2**63)),
    st.integers(-3, 3).filter(bool),
    st.integers(-2, 1),
)
def test_slice_and_concat_follow_the_specification(tmp_path, start, end, step, axis):
    lists = {"s": start, "e": end, "a": axis, "t": step}
    nodes = [
        make_node("Slice", ["x", *lists], ["p"]),
        make_node("Concat", ["p", "x"], ["y"], axis=axis),
    ]
    assert_native_agrees(
        tmp_path / "m.onnx", nodes, [4, 5], {n: np.array([v]) for n, v in lists.items()}
    )


@settings(max_examples=60)
@given(
    st.data(),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from(["Conv", "MaxPool", "AveragePool"]),
)
def test_windows_slide_as_specified(tmp_path, data, axes, groups, op):
    def each(low, high, count=axes):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel = each(1, 3)
    attributes = {"strides": each(1, 3), "kernel_shape": kernel}
    rule = data.draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if rule == "NOTSET":
        attributes["pads"] = [
            min(pad, k - 1) for pad, k in zip(each(0, 2, 2 * axes), kernel * 2, strict=True)
        ]
        if op != "AveragePool":
            attributes["dilations"] = each(1, 2)
        if op != "Conv":
            attributes["ceil_mode"] = data.draw(st.booleans())
    else:
        # With a stride beyond the kernel, ONNX Runtime pads by a negative amount.
        attributes |= {"auto_pad": rule, "strides": list(map(min, attributes["strides"], kernel))}
    if op == "AveragePool":
        attributes["count_include_pad"] = data.draw(st.booleans())
    constants = {}
    if op == "Conv":
        attributes["group"] = groups
        constants = {"w": normal(3 * groups, 2, *kernel), "b": normal(3 * groups)}
    node = make_node(op, ["x", *constants], ["y"], **attributes)
    assert_native_agrees(tmp_path / "m.onnx", [node], [2, 2 * groups, *each(5, 7)], constants, 19)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})],
)
def test_recurrent_layers(tmp_path, op, gates, attributes, direction):
    both, size = 1 + (direction == "bidirectional"), 19
    constants = {
        "w": normal(both, gates * size, 5),
        "r": normal(both, gates * size, size) / 2,
        "b": normal(both, 2 * gates * size),
        "h": normal(both, 2, size),
        "flat": np.array([-1]),
    }
    more, outputs = "", ["all", "last"]
    if op == "LSTM":
        constants |= {"c": -constants["h"], "p": normal(both, 3 * size)}
        more, outputs = "c p", [*outputs, "cell"]
    attributes = attributes | {"direction": direction, "hidden_size": size}
    nodes = nodes_of(
        (f"{' '.join(outputs)} = {op} x w r b - h {more}", attributes),
        *(f"{name}_flat = Reshape {name} flat" for name in outputs),
        ("y = Concat " + " ".join(f"{name}_flat" for name in outputs), {"axis": 0}),
    )
    assert_native_agrees(tmp_path / "m.onnx", nodes, [4, 2, 5], constants)


def test_an_rnn_may_spell_out_its_default_of_two_activations(tmp_path):
    default = get_attribute_value(get_schema("RNN").attributes["activations"].default_value)
    nodes = nodes_of(("y = RNN x w r", {"hidden_size": 3, "activations": default}))
    constants = {"w": normal(1, 3, 2), "r": normal(1, 3, 3)}
    assert assert_native_agrees(tmp_path / "m.onnx", nodes, [4, 1, 2], constants)


def test_a_scatter_at_an_empty_tuple_replaces_the_whole_tensor(tmp_path):
    constants = {"data": np.float32([7, 8]), "nowhere": np.zeros(0, np.int64)}
    nodes = nodes_of("y = ScatterND data nowhere x")
    model = onnx_model(nodes, {"x": [2]}, {"y": None}, constants, opset=29)
    assert Policy(saved(model, tmp_path / "m.onnx"), "native")([[1, 2]]).tolist() == [[1, 2]]


def test_an_initializer_that_is_also_an_input_is_a_constant(tmp_path):
    inputs, constants = {"c": [2], "x": [1, 2]}, {"c": np.float32([10, 20])}
    model = onnx_model(nodes_of("y = Add x c"), inputs, {"y": None}, constants)
    assert Policy(saved(model, tmp_path / "m.onnx"), "native")([[1, 2]]).tolist() == [[11, 22]]


def test_infinity_through_an_open_end_of_a_clip_is_a_fault(tmp_path):
    nodes = nodes_of("a = Reciprocal x", "y = Clip a low")
    model = onnx_model(nodes, {"x": [1]}, {"y": None}, {"low": np.float32(0)})
    actions = Policy(saved(model, tmp_path / "m.onnx"), "native")([[2], [0]])
    np.testing.assert_array_equal(actions, [[0.5], [np.nan]])


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_means_what_its_opset_says(tmp_path, op, opset):
    assert_native_agrees(
        tmp_path / "m.onnx", nodes_of((f"y = {op} x", {"axis": 1})), [2, 3, 21], {}, opset
    )


def test_attributes_that_later_became_inputs(tmp_path):
    nodes = nodes_of(
        ("a = Clip x", {"min": -0.5, "max": 0.7}),
        ("b = Pad a", {"pads": [0, 1, 0, 2], "value": 3.0}),
        ("c d = Split b", {"axis": 1, "split": [2, 5]}),
        ("e = Slice d", {"starts": [1], "ends": [3], "axes": [1]}),
        "f = Mul c e",
        ("g = Unsqueeze f", {"axes": [0, 3]}),
        ("h = ReduceSum g", {"axes": [1]}),
        ("y = Squeeze h", {"axes": [0]}),
    )
    assert_native_agrees(tmp_path / "m.onnx", nodes, [3, 4], {}, opset=9)


@pytest.mark.parametrize("first", ["INT32", "INT64", "BOOL", "FLOAT"])
@pytest.mark.parametrize("second", ["INT32", "INT64", "BOOL"])
def test_casts(tmp_path, first, second):
    nodes = nodes_of(
        "a = Mul x c",
        ("b = Cast a", {"to": getattr(TensorProto, first)}),
        ("d = Cast b", {"to": getattr(TensorProto, second)}),
        "y = CastLike d x",
    )
    assert_native_agrees(
        tmp_path / "m.onnx", nodes, [1, 6], {"c": np.array([0, 0.5, 3, -7, 90, 1e5])}, 15
    )


STEPS = {
    "Relu": [], "Tanh": [], "Sigmoid": [], "Neg": [], "Transpose": [],
    "Add": ["value"], "Mul": ["value"], "Sub": ["value"], "Min": ["value"], "Max": ["value"],
    "MatMul": ["value"], "Gather": ["order"],
}  # fmt: skip


@settings(max_examples=250)
@given(st.data(), st.sampled_from([1, 3]))
def test_fusion_never_changes_what_a_random_graph_computes(tmp_path, data, rows):
    constants = {
        "w": normal(3, 3),
        "c": normal(3),
        "one": np.array(1.0),
        "order": np.array([2, 0, 0]),
    }
    values, nodes = ["x"], []
    for i in range(data.draw(st.integers(1, 9))):
        op = data.draw(st.sampled_from([*STEPS, "MatMul", "MatMul"]))
        assume(rows == 3 or op != "Transpose")
        inputs = [data.draw(st.sampled_from(values[::-1]))]
        if op == "MatMul":
            inputs.append(data.draw(st.sampled_from(["w", *values] if rows == 3 else ["w"])))
        elif STEPS[op] == ["value"]:
            other = data.draw(st.sampled_from(["c", "one", *values]))
            inputs.insert(data.draw(st.integers(0, 1)), other)
        else:
            inputs += STEPS[op]
        nodes.append(make_node(op, inputs, [f"v{i}"], **({"axis": 1} if op == "Gather" else {})))
        values.append(f"v{i}")
    last = [values[-1], *data.draw(st.lists(st.sampled_from(values), max_size=2))]
    nodes += nodes_of(("all = Concat " + " ".join(last), {"axis": 1}), "y = Softsign all")
    assert_native_agrees(tmp_path / "m.onnx", nodes, [rows, 3], constants)


LAST = {"axes": [-1]}
SPELT_OUT = {
    "Swish": ["s = Sigmoid h", "y = Mul s h"],
    "Mish": ["s = Softplus h", "t = Tanh s", "y = Mul h t"],
    "Gelu": ["d = Div h root2", "e = Erf d", "a = Add e one", "m = Mul h a", "y = Mul m half"],
    "Softsign": ["a = Abs h", "d = Add a one", "y = Div h d"],
}
NUMBERS = {"root2": 2**0.5, "one": 1.0, "half": 0.5, "two": 2.0, "epsilon": 1e-5}
CONSTANTS = {"w": normal(5, 40), "b": normal(40)} | {k: np.array(v) for k, v in NUMBERS.items()}


@pytest.mark.parametrize("name", SPELT_OUT)
def test_an_activation_that_is_spelt_out_fuses_into_its_layer(tmp_path, name):
    nodes = nodes_of("p = MatMul x w", "h = Add p b", *SPELT_OUT[name])
    assert assert_native_agrees(tmp_path / "m.onnx", nodes, [1, 5], CONSTANTS) == [
        f"Dense 5 -> 40, {name}"
    ]


@pytest.mark.parametrize("rows", [1, 3])
def test_layer_norm_that_is_spelt_out_is_one_step(tmp_path, rows):
    nodes = nodes_of(
        ("m = ReduceMean x", LAST), "d = Sub x m", "s = Pow d two", ("v = ReduceMean s", LAST),
        "e = Add v epsilon", "r = Sqrt e", "n = Div d r", "g = Mul n b", "y = Add g b",
    )  # fmt: skip
    layers = assert_native_agrees(tmp_path / "m.onnx", nodes, [rows, 40], CONSTANTS)
    assert layers == [f"Normalize {40 * rows}", f"MulAdd {40 * rows}"]


def test_unused_outputs_and_dead_branches_are_not_computed(tmp_path):
    nodes = nodes_of(
        "h = Gemm x w b",
        ("mean spread = Split h", {"axis": 1}),
        "dead = Hardmax spread",
        "y = Tanh mean",
    )
    assert assert_native_agrees(tmp_path / "m.onnx", nodes, [1, 5], CONSTANTS) == [
        "Dense 5 -> 20, Tanh"
    ]


def test_two_convolutions_need_no_reordering_between_them(tmp_path):
    nodes = nodes_of("a = Conv x w b", "r = Relu a", "c = Conv r v", "y = Elu c")
    constants = {"w": normal(4, 2, 3, 3), "b": normal(4), "v": normal(5, 4, 2, 2)}
    layers = assert_native_agrees(tmp_path / "m.onnx", nodes, [1, 2, 6, 6], constants)
    assert [layer.split()[0] for layer in layers] == ["Dense", "Dense", "Copy"]


@pytest.mark.parametrize(
    ("index", "row"), [(1.9, 1), (-1, 2), (-3, 0), (3, None), (-4, None), (1e30, None)]
)
def test_a_table_read_at_a_bad_index_is_a_fault(tmp_path, index, row):
    nodes = nodes_of(("i = Cast x", {"to": TensorProto.INT64}), "y = Gather table i")
    table = np.float32([[1, 2], [3, 4], [5, 6]])
    path = saved(onnx_model(nodes, {"x": [1]}, {"y": None}, {"table": table}), tmp_path / "m.onnx")
    runner = Runner(Policy(path, "native"), fallback="safe")
    action = runner.step([index])
    assert runner.status.ok == (row is not None)
    assert action.tolist() == ([0, 0] if row is None else table[row].tolist())


def test_an_integer_that_a_float_cannot_hold_is_a_fault_even_behind_a_test(tmp_path):
    nodes = nodes_of(
        ("i = Cast x", {"to": TensorProto.INT64}), "square = Mul i i", "odd = Mod square two",
        "is_odd = Equal odd one", ("y = Cast is_odd", {"to": TensorProto.FLOAT}),
    )  # fmt: skip
    model = onnx_model(nodes, {"x": [1]}, {"y": None}, {"one": np.array(1), "two": np.array(2)})
    actions = Policy(saved(model, tmp_path / "m.onnx"), "native")([[4095], [4097]])
    np.testing.assert_array_equal(actions, [[1], [np.nan]])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["y = Hardmax x"], "operator Hardmax"),
        (
            [("d = Cast x", {"to": TensorProto.DOUBLE}), ("y = Cast d", {"to": 1})],
            "Cast with the type float64",
        ),
        ([("a y = RNN x w w", {"hidden_size": 2, "clip": 0.1})], "RNN with the attribute 'clip'"),
        (
            [
                (
                    "a y = RNN x w w",
                    {
                        "hidden_size": 2,
                        "activations": ["Affine"],
                        "activation_alpha": [2.0],
                        "activation_beta": [1.0],
                    },
                )
            ],
            "activation 'Affine'",
        ),
    ],
)
def test_what_is_not_implemented_is_never_ignored(tmp_path, lines, cause):
    model = onnx_model(
        nodes_of(*lines), {"x": [1, 1, 2]}, {"y": None}, {"w": np.float32(normal(1, 2, 2))}
    )
    path = saved(model, tmp_path / "m.onnx")
    with pytest.raises(PolicyError, match=cause):
        Policy(path, "native")
    with pytest.warns(FallbackWarning, match=cause):
        actions = Policy(path)([[1, 2]])
    np.testing.assert_allclose(actions, plain_actions(path, [[1, 2]]), rtol=1e-6)
