"""The guard, through every back end and through the client."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from graphs import onnx_model, saved
from onnx.helper import make_node

from td3_serve import Client, Fault, Policy, Runner, StepError, StepWarning
from td3_serve.server import Server
from td3_train import export

GOOD, BAD, SAFE = [0.5, -1.0], [0.5, np.nan], [0, 0, 10]


@pytest.fixture(scope="module", params=["native", "onnxruntime", "torchscript", "client"])
def make(request, memory_file):
    with ExitStack() as stack:
        if request.param == "client":
            server = stack.enter_context(Server(Policy(memory_file), "tcp://127.0.0.1:0"))
            yield lambda **options: stack.enter_context(Client(server.urls[0], 30, **options))
        else:
            script = request.param == "torchscript"
            path = export(memory_file, memory_file.with_suffix(".pt")) if script else memory_file
            policy = Policy(path, request.param)
            yield lambda **options: Runner(policy, **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("element", [0, 1])
def test_a_non_finite_element_is_a_fault_that_leaves_memory_alone(make, value, element):
    runner, undisturbed = make(fallback="hold"), make()
    observation = np.array(GOOD)
    observation[element] = value
    first = runner.step([1, 2])
    np.testing.assert_array_equal(runner.step(observation), first)
    status = runner.status
    assert (status.ok, status.fault, status.element) == (
        False,
        Fault.non_finite_observation,
        element,
    )
    undisturbed.step([1, 2])
    np.testing.assert_array_equal(runner.step(GOOD), undisturbed.step(GOOD))
    assert runner.status.ok


def test_hold_repeats_three_times_and_then_latches_until_reset(make):
    runner = make(fallback="hold")
    first = runner.step(GOOD).tolist()
    assert [runner.step(BAD).tolist() for _ in range(4)] == [first, first, first, SAFE]
    assert runner.step(GOOD).tolist() == SAFE
    assert (runner.status.ok, runner.status.latched) == (False, True)
    runner.reset()
    assert runner.step(GOOD).tolist() == first


def test_safe_latches_the_given_action_at_once(make):
    runner = make(fallback="safe", safe_action=[1, 1, 11])
    runner.step(GOOD)
    assert runner.step(BAD).tolist() == runner.step(GOOD).tolist() == [1, 1, 11]


def test_raise_neither_holds_nor_latches(make):
    runner, out = make(), np.full(3, -7, np.float32)
    for _ in range(6):
        with pytest.raises(StepError, match=r"observation 1 is NaN.*fallback='hold'") as raised:
            runner.step(BAD, out=out)
    assert raised.value.status.fault == Fault.non_finite_observation
    assert out.tolist() == [-7, -7, -7]
    np.testing.assert_array_equal(runner.step(GOOD), make().step(GOOD))


def test_age_and_magnitude_limits(make):
    runner = make(fallback="hold", max_age=0.01, observation_limit=5)
    runner.step(GOOD, age=0.02)
    assert runner.status.fault == Fault.stale_observation
    runner.step([0, -6], age=0)
    assert (runner.status.fault, runner.status.element) == (Fault.observation_beyond_limit, 1)


@pytest.mark.parametrize("where", ["native", "onnxruntime", "client"])
def test_an_action_that_is_not_finite_is_a_fault(tmp_path, where):
    model = onnx_model([make_node("Div", ["x", "x"], ["y"])], {"x": [1, 2]}, {"y": [1, 2]})
    policy = Policy(saved(model, tmp_path / "p.onnx"), "auto" if where == "client" else where)
    with (
        Server(policy, "tcp://127.0.0.1:0") as server,
        Client(server.urls[0], 30, "hold") as client,
    ):
        runner = client if where == "client" else Runner(policy, "hold")
        assert runner.step([3, 3]).tolist() == runner.step([3, 0]).tolist() == [1, 1]
        assert (runner.status.fault, runner.status.element) == (Fault.non_finite_action, 1)


def test_an_error_in_a_back_end_is_a_fault(tmp_path):
    nodes = [make_node("Cast", ["x"], ["i"], to=7), make_node("Gather", ["table", "i"], ["y"])]
    model = onnx_model(nodes, {"x": [1]}, {"y": [1]}, {"table": np.float32([4, 5])})
    policy = Policy(saved(model, tmp_path / "p.onnx"), "onnxruntime")
    runner = Runner(policy, "hold")
    assert runner.step([1]).tolist() == runner.step([9]).tolist() == [5]
    assert runner.status.fault == Fault.backend_failed
    with pytest.raises(StepError, match=r"back end failed.*Gather"):
        Runner(policy).step([9])


def test_an_observation_outside_the_trained_range_only_warns(policy_file):
    runner = Runner(policy_file)
    runner.step([0, 0, 50])
    status = runner.status
    assert (status.ok, status.warnings, status.element) == (
        True,
        StepWarning.observation_out_of_range | StepWarning.observation_outside_space,
        2,
    )


def test_any_real_values_of_the_right_size_are_an_observation(policy_file):
    runner, values = Runner(policy_file), [1, 0, 3]
    expected = runner.step(np.float32(values))
    unaligned = np.frombuffer(b"\0" + np.float32(values).tobytes(), np.float32, offset=1)
    for observation in (
        *(values, tuple(values), np.array(values), np.float64([values]), np.array(values, ">f4")),
        *(np.float32([1, 9, 0, 9, 3])[::2], unaligned, {"speed": 3, "cos": 1, "sin": 0.0}),
        torch.tensor(values, dtype=torch.float32, requires_grad=True),
    ):
        np.testing.assert_array_equal(runner.step(observation), expected)
    with pytest.raises(StepError, match=r"1 \('sin'\) is NaN"):
        runner.step(np.ma.array(np.float32(values), mask=[0, 1, 0]))


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        (np.zeros(4, np.float32), "4 elements instead of 3"),
        ([1j, 0, 0], "real numbers"),
        (["1", "2", "3"], "real numbers"),
        (None, "real numbers"),
        ({"cos": 1, "sin": 0}, "lacks 'speed'"),
        ({"cos": 1, "sin": 0, "sped": 0}, "Did you mean 'speed'"),
        ({"cos": 1, "sin": 0, "speed": [0, 1]}, "2 elements instead of 1"),
    ],
)
def test_a_wrong_size_or_name_is_a_value_error(policy_file, observation, words):
    with pytest.raises(ValueError, match=words):
        Runner(policy_file, "hold").step(observation)


def test_step_gives_a_new_array_unless_given_one(memory_file):
    runner, out = Runner(memory_file), np.zeros(3, np.float32)
    first = runner.step(GOOD)
    assert (first.dtype, first.shape) == (np.float32, (3,))
    assert not np.shares_memory(first, runner.step(GOOD))
    assert runner.step(obs=GOOD, out=out) is out
    assert out[2] >= 10
    frozen = np.broadcast_to(out, 3)
    for unfit in (
        np.zeros(3),
        np.zeros(4, np.float32),
        np.zeros(6, np.float32)[::2],
        frozen,
        [0, 0, 0],
    ):
        with pytest.raises(ValueError, match="out must be"):
            runner.step(GOOD, out=unfit)
    with pytest.raises(TypeError):
        runner.step(GOOD, output=out)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fallback": "retry"}, "fallback must be"),
        ({"hold_steps": 2}, "needs fallback='hold'"),
        ({"fallback": "hold", "hold_steps": -1}, "hold_steps must be"),
        ({"safe_action": [0, 0, 0]}, r"safe_action\[2\]"),
        ({"max_age": -1}, "max_age"),
    ],
)
def test_options_that_do_not_fit_are_refused(memory_file, options, words):
    with pytest.raises(ValueError, match=words):
        Runner(memory_file, **options)
