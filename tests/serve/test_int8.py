"""int8 weights, and what a tolerance means for them and for float16."""

import json
import pickle

import numpy as np
import pytest
from graphs import episode, imported, nodes_of, normal, onnx_model, saved
from headers import Compiled
from programs import td3
from real_policies import FOLDER, import_real

from td3_serve import Policy, PolicyError, Runner, instruction_sets
from td3_serve._bench.latency import _sample_observations
from td3_serve._shared.errors import UsageError
from td3_train import export

FORMATS = ["float16", "int8"]


def network(folder, *layers, activation="Elu", **options):
    lines = []
    for i in range(len(layers)):
        lines += [f"s{i} = MatMul h{i} w{i}", f"h{i + 1} = {activation} s{i}"]
    weights = {f"w{i}": np.float32(each) for i, each in enumerate(layers)}
    model = onnx_model(
        nodes_of(*lines[:-1]), {"h0": [1, len(layers[0])]}, {f"s{len(layers) - 1}": None}, weights
    )
    return imported(saved(model, folder / "bare.onnx"), **options).path


def rounded(path, name, tolerance=1e9, **options):
    return Policy(path, **{f"{name}_tolerance": tolerance}, **options)


def int8_layers(policy):
    return ["int8" in each for each in policy._loaded.core.layers if "Dense" in each]


@pytest.fixture
def three_layers(tmp_path):
    return network(tmp_path, normal(20, 70) / 4, normal(70, 40) / 8, normal(40, 3) / 6)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_each_output_has_a_scale_of_its_own(tmp_path, instruction_set):
    weights = normal(40, 50) * np.logspace(-6, 0, 50, dtype=np.float32)
    weights[:, 7] = 0
    scales = np.abs(weights).max(0) / 127
    expected = np.rint(weights / np.where(scales, scales, 1)) * scales
    policy = rounded(network(tmp_path, weights), "int8", instruction_set=instruction_set)
    one_hot = np.eye(40, dtype=np.float32)
    np.testing.assert_allclose(episode(policy, one_hot), expected, rtol=1e-6)
    np.testing.assert_array_equal(policy(one_hot), episode(policy, one_hot))


def test_a_sensitive_layer_stays_in_float32(tmp_path):
    # One large weight in each column, on an input that is tiny, leaves the others few steps.
    first, second = normal(20, 64) / 4, normal(64, 64) / 8
    first[:, 0] *= 1e-4
    second[0] = 20
    path = network(tmp_path, first, second, normal(64, 32, seed=1) / 8)
    whole, choosy = rounded(path, "int8"), rounded(path, "int8", 0.1)
    assert (int8_layers(whole), int8_layers(choosy)) == ([True] * 3, [True, False, True])
    rows = normal(2000, 20, seed=5)
    error = np.abs(choosy(rows) - Policy(path)(rows)).max()
    assert error / 2 < choosy.check_error <= 0.1 < whole.check_error / 5


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_is_the_worst_within_the_contracts_range(tmp_path, name):
    weights = normal(16, 20)
    spec = 'observation = [{name = "x", size = 16, range = [-50, 50]}]'
    policy = rounded(network(tmp_path, weights, spec=spec), name)
    bound = 50 * np.abs(policy(np.eye(16, dtype=np.float32)) - weights).sum(0).max()
    assert 0.7 * bound < policy.check_error < 1.05 * bound  # the inputs are rounded too


@pytest.mark.parametrize("name", FORMATS)
def test_an_error_that_adds_up_in_the_memory_counts(tmp_path, name):
    nodes = nodes_of("a = Abs x", "y = MatMul a w", "sum_out = Add y sum_in")
    inputs, weights = {"x": [1, 16], "sum_in": [1, 20]}, normal(16, 20)
    model = onnx_model(nodes, inputs, {"sum_out": None}, {"w": weights})
    exact = imported(saved(model, tmp_path / "bare.onnx"))
    policy, rows = rounded(exact.path, name), normal(64, 16, seed=3)
    errors = np.abs(episode(policy, rows) - episode(exact, rows)).max(1)
    assert 10 * errors[0] < errors.max() < 2 * policy.check_error


def episodes_error(exact, policy):
    """On fresh episodes of 64 steps, each of which ends early where the guard stops it."""
    rows, worst = _sample_observations(exact.contract, 4096), 0
    if not exact.contract.state_size:
        return np.abs(policy(rows) - exact(rows)).max()
    first, second = Runner(exact, "safe"), Runner(policy, "safe")
    for number, row in enumerate(rows):
        if number % 64 == 0 or not (first.status and second.status):
            first.reset(), second.reset()
        error = np.abs(first.step(row) - second.step(row)).max()
        worst = max(worst, error) if first.status and second.status else worst
    return worst


@pytest.mark.filterwarnings("ignore:.*mjlab")
@pytest.mark.parametrize("source", sorted(FOLDER.glob("*.onnx")), ids=lambda path: path.stem)
def test_a_real_policy_stays_within_twice_its_check_error(tmp_path, source):
    exact = Policy(import_real(source, tmp_path / "p.onnx"))
    for name in FORMATS[: 1 if "lander" in source.name else 2]:  # its layers are too small
        policy = rounded(exact.path, name)
        assert 0 < episodes_error(exact, policy) <= 2 * policy.check_error


def test_what_cannot_take_int8_is_refused_and_never_run_in_float32(tmp_path, three_layers):
    with pytest.raises(PolicyError, match=r"off by up to .* no layer alone .* tolerance of 1e-06"):
        rounded(three_layers, "int8", 1e-6)
    with pytest.raises(PolicyError, match="not for both"):
        Policy(three_layers, float16_tolerance=1, int8_tolerance=1)
    with pytest.raises(PolicyError, match="int8 tolerance must be a finite number above zero"):
        rounded(three_layers, "int8", np.nan)
    with pytest.raises(PolicyError, match="only the native back end takes int8"):
        Policy(three_layers, "onnxruntime", int8_tolerance=1)
    with pytest.raises(PolicyError, match="int8 weights are for the CPU"):
        Policy(three_layers, device="cuda", int8_tolerance=1)
    with pytest.raises(UsageError, match=r"--int8-tolerance is for a \.h file"):
        export(three_layers, tmp_path / "out.onnx", int8_tolerance=1)
    with pytest.raises(PolicyError, match="no layer alone"):
        export(three_layers, tmp_path / "out.h", int8_tolerance=1e-6)
    with pytest.raises(PolicyError, match="no dense layer that is large enough"):
        rounded(network(tmp_path, normal(3, 8)), "int8")


def test_a_copy_of_the_policy_has_the_same_weights(three_layers):
    policy, rows = rounded(three_layers, "int8", 1), normal(5, 20)
    for copy in (pickle.loads(pickle.dumps(policy)), policy._reloaded()):
        assert (copy.int8_tolerance, copy.check_error) == (1, policy.check_error)
        np.testing.assert_array_equal(copy(rows), policy(rows))


def test_the_commands_take_it_and_show_the_measured_error(three_layers):
    option = "--int8-tolerance", 1
    summary = json.loads(td3("inspect", three_layers, *option, "--json").stdout)
    assert summary["check_error"] == rounded(three_layers, "int8", 1).check_error
    assert summary["layers"][1:] == ["Dense 70 -> 40, Elu, int8", "Dense 40 -> 3"]
    assert "int8, with a tolerance of 1" in td3("inspect", three_layers, *option).stdout
    assert "int8" in td3("bench", three_layers, *option, "--steps", 10).stdout


@pytest.mark.parametrize("flags", [(), ("-O2", "-ffast-math")])
def test_a_header_has_the_runners_int8_weights(tmp_path, flags, capsys):
    path = network(tmp_path, normal(1100, 33) / 30, normal(33, 20) / 6, normal(20, 2) / 4)
    policy, rows = rounded(path, "int8", 1), normal(50, 1100)
    compiled = Compiled(policy, tmp_path, *flags)
    said = capsys.readouterr().err
    assert f"off by up to {policy.check_error:.2g}" in said
    assert f"RAM: {compiled.library.runner_size():,} bytes" in said
    assert compiled.library.self_test() == 0
    actions = [compiled.step(row) for row in rows]
    assert np.abs(actions - policy(rows)).max() < np.abs(actions - Policy(path)(rows)).max() / 20


def test_an_int8_header_fails_its_self_test_with_a_wrong_product(tmp_path, three_layers):
    def edit(text):
        return text.replace("return largest / 8191;", "return largest / 8100;")

    assert Compiled(rounded(three_layers, "int8", 1), tmp_path, edit=edit).library.self_test() != 0


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("terms", "low", "high"),
    [
        ('{name = "x", size = 16, range = [100, inf]}', 100, 101),
        ('{name = "x", size = 16, limit = [200, 300]}', 200, 300),
        ('{name = "x", size = 16, limit = [-60, 60]}', -60, 60),
        ('{name = "x", size = 15, range = [-1, 1]}, {name = "t", source = "step"}', -1, 1),
        (
            '{name = "x", size = 15, range = [-50, 50]}, '
            '{name = "any", size = 1, range = [-1e10, 1e10]}',
            -50,
            50,
        ),
    ],
    ids=["half-open", "limit aside", "limit", "clock", "one huge range"],
)
def test_no_kind_of_range_hides_an_error(tmp_path, name, terms, low, high):
    nodes = nodes_of("s = MatMul x w", "h = Relu s", "p = MatMul h v", "y = Tanh p")
    weights = {"w": normal(16, 32) / 4, "v": normal(32, 4) / 6}
    model = onnx_model(
        nodes[: 3 + ("any" in terms)], {"x": [1, 16]}, {"py"["any" in terms]: None}, weights
    )
    exact = imported(saved(model, tmp_path / "bare.onnx"), spec=f"observation = [{terms}]")
    policy, size = rounded(exact.path, name), exact.contract.observation_size
    rows = np.random.default_rng(1).uniform(low, high, (2000, size))
    assert np.abs(episode(policy, rows) - episode(exact, rows)).max() <= 2 * policy.check_error
