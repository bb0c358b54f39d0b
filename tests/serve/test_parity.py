"""Every way of running a policy gives the training actor's action."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from support import box, onnx_model, plain_actions, saved, small_agent

from td3_serve import Client, Policy, Runner, instruction_sets
from td3_serve.server import Server
from td3_train import export

WIDTH = st.integers(1, 600)


def episode(stepper, observations):
    return np.array([stepper.step(row) for row in observations])


@settings(max_examples=25)
@given(
    inputs=WIDTH,
    hidden=st.lists(WIDTH, max_size=3),
    outputs=WIDTH,
    activation=st.sampled_from(["relu", "tanh", "elu", "silu"]),
    history=st.integers(1, 3),
    previous_action=st.booleans(),
    normalize=st.booleans(),
)
@example(1, [1], 1, "relu", 1, False, False)
@example(600, [600, 600], 600, "relu", 1, False, False)
def test_every_runtime_agrees_with_the_torch_actor(
    tmp_path, inputs, hidden, outputs, activation, history, previous_action, normalize
):
    random = np.random.default_rng(inputs)
    low = random.uniform(-5, 5, outputs)
    agent = small_agent(
        Box(-np.inf, np.inf, (inputs,)),
        box(low, low + random.uniform(0.5, 5, outputs)),
        actor_hidden=hidden,
        actor_activation=activation,
        history=history,
        previous_action=previous_action,
        normalize_observations=normalize,
    )
    observations = random.normal(0.5, 2, (6, inputs)).astype(np.float32)
    for row in observations:
        agent.observe(row, agent.act(row), 0.0, row, False, False)
    agent.reset()
    expected = np.array([agent.act(row, explore=False) for row in observations])

    onnx_file, script_file = (export(agent, tmp_path / name) for name in ("p.onnx", "p.pt"))
    loaded = [Policy(onnx_file, instruction_set=name) for name in instruction_sets()]
    loaded += [Policy(onnx_file, "onnxruntime"), Policy(script_file)]
    results = [episode(Runner(policy), observations) for policy in loaded]
    results.append(plain_actions(onnx_file, observations))
    with Server(loaded[0], "tcp://127.0.0.1:0") as server, Client(server.urls[0], 30) as client:
        results.append(episode(client, observations))

    assert [policy.backend for policy in loaded[-3:]] == ["native", "onnxruntime", "torchscript"]
    for actions in results:
        assert (np.abs(actions - expected) <= loaded[0].contract.tolerance).all()


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("name", ["td3-halfcheetah", "gym2real-twip"])
def test_real_policies_run_natively(policies, name, instruction_set):
    policy = Policy(policies / f"{name}.onnx", instruction_set=instruction_set)
    observations = np.load(policies / "td3-halfcheetah.obs.npy")[
        ::8, : policy.contract.observation_size
    ]
    assert policy.backend == "native"
    expected = plain_actions(policy.path, observations)
    np.testing.assert_allclose(
        episode(Runner(policy), observations), expected, atol=1e-5, rtol=1e-5
    )
    np.testing.assert_array_equal(policy(observations), episode(Runner(policy), observations))


def assert_native_agrees(path, nodes, shape, constants, opset=13):
    constants = {
        n: v.astype(np.float32) if v.dtype.kind == "f" else v for n, v in constants.items()
    }
    saved(onnx_model(nodes, {"x": shape}, {"y": None}, constants, opset), path)
    observations = np.random.default_rng(0).normal(size=(4, np.prod(shape))).astype(np.float32)
    expected = plain_actions(path, observations)
    for name in instruction_sets():
        actions = Policy(path, instruction_set=name)(observations)
        np.testing.assert_allclose(actions, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("trans_a", "trans_b"), itertools.product((0, 1), (0, 1)))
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
