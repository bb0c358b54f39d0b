"""float16 weights, which only the user can ask for, and only with a tolerance."""

import json

import numpy as np
import pytest
from graphs import episode, imported, nodes_of, normal, onnx_model, saved
from programs import td3

from td3_serve import Policy, PolicyError, Runner, instruction_sets


def linear(folder, weights):
    model = onnx_model(
        nodes_of("y = MatMul x w"), {"x": [1, len(weights)]}, {"y": None}, {"w": weights}
    )
    return imported(saved(model, folder / "bare.onnx")).path


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("outputs", [3, 700])
def test_each_weight_is_rounded_as_numpy_rounds_it(tmp_path, instruction_set, outputs):
    random = np.random.default_rng(0)
    weights = np.float32(normal(40, outputs) * 2.0 ** random.integers(-28, 13, (40, outputs)))
    ties = [
        1 + 2**-11,
        1 + 3 * 2**-11,
        2**-25,
        3 * 2**-25,
        2**-14 - 2**-25,
        65519,
        -65504,
        0,
        2**-24,
    ]
    weights.flat[: len(ties)] = ties
    policy = Policy(
        linear(tmp_path, weights), instruction_set=instruction_set, float16_tolerance=1e3
    )
    one_hot = np.eye(40, dtype=np.float32)
    np.testing.assert_array_equal(episode(policy, one_hot), weights.astype(np.float16))
    np.testing.assert_array_equal(policy(one_hot), weights.astype(np.float16))


def test_loading_fails_just_where_the_error_that_was_seen_exceeds_the_tolerance(tmp_path):
    weights = normal(30, 50)
    path = linear(tmp_path, weights)
    contract, error = Policy(path).contract, Policy(path, float16_tolerance=1).check_error
    rounded = contract.check_observations @ weights.astype(np.float16).astype(float)
    assert error > np.abs(rounded - contract.check_actions).max() > 100 * Policy(path).check_error

    assert Policy(path, float16_tolerance=error).check_error == error
    with pytest.raises(PolicyError, match=f"off by up to {error:.3g}"):
        Policy(path, float16_tolerance=0.999 * error)


@pytest.mark.parametrize("tolerance", [0, -1, np.nan, np.inf])
def test_a_tolerance_that_checks_nothing_is_refused(policy_file, tolerance):
    with pytest.raises(PolicyError, match="finite number above zero"):
        Policy(policy_file, float16_tolerance=tolerance)


def test_what_cannot_take_float16_is_refused_and_never_run_in_float32(tmp_path, policy_file):
    with pytest.raises(ValueError, match="must be a number"):
        Policy(policy_file, float16_tolerance=True)
    with pytest.raises(PolicyError, match="only the native back end takes float16"):
        Policy(policy_file, "onnxruntime", float16_tolerance=0.1)
    with pytest.raises(PolicyError, match="65520 is too large for float16"):
        Policy(linear(tmp_path, np.float32([[65520]])), float16_tolerance=1e9)
    linear(tmp_path, np.float32([[1]]))
    with pytest.raises(PolicyError, match=r"need check vectors.*td3 import .*bare\.onnx"):
        Policy(tmp_path / "bare.onnx", float16_tolerance=0.1)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_nan_within_the_network_still_reaches_the_guard(tmp_path, instruction_set):
    nodes = nodes_of("q = Div x x", "h = Relu q", "s = MatMul h w", "r = Relu s", "y = MatMul r v")
    weights = {"w": normal(70, 256), "v": normal(256, 2)}
    model = onnx_model(nodes, {"x": [1, 70]}, {"y": None}, weights)
    path = imported(saved(model, tmp_path / "bare.onnx")).path
    runner = Runner(Policy(path, instruction_set=instruction_set, float16_tolerance=1), "safe")
    for row in 1 - np.eye(70):
        runner.reset()
        runner.step(row)
        assert runner.status.fault.name == "non_finite_action"


def test_the_commands_show_the_measured_error(policy_file):
    half = ("--float16-tolerance", 0.05)
    summary = json.loads(td3("inspect", policy_file, *half, "--json").stdout)
    assert summary["check_error"] == Policy(policy_file, float16_tolerance=0.05).check_error
    assert f"off by up to {summary['check_error']:.2g}" in td3("inspect", policy_file, *half).stdout
    assert "float16" in td3("bench", policy_file, *half, "--steps", 10).stdout
    refused = td3("eval", policy_file, "--float16-tolerance", 1e-9)
    assert (refused.returncode, "with float16 weights" in refused.stderr) == (2, True)
