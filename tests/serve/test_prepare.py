"""`prepare()` makes the next step quicker, and changes nothing else."""

import numpy as np
import pytest
from graphs import episode, imported, nodes_of, normal, onnx_model, plain_actions, saved, upright
from real_policies import import_real

from td3_serve import Policy, Runner, instruction_sets, read_recording
from td3_serve.realtime import FixedRate

SPEC = """
period = 0.02
history = {{length = {length}, layout = "by_frame", order = "oldest_first", fill = "{fill}"}}
observation = [{{name = "x", size = 12}}, {{name = "last", source = "previous_action"}}]
"""
EARLY = ", from the memory alone"


def with_history(folder, fill="first", seed=0):
    """Four frames of 12 observations and 4 actions."""
    weights = {"w": normal(64, 128, seed=seed) / 8, "v": normal(128, 4) / 20}
    nodes = nodes_of("s = MatMul x w", "h = Relu s", "y = MatMul h v")
    folder.mkdir(exist_ok=True)
    source = saved(onnx_model(nodes, {"x": [1, 64]}, {"y": None}, weights), folder / "net.onnx")
    return imported(source, spec=SPEC.format(length=4, fill=fill))


def early_layers(policy):
    layers = policy._loaded.core.layers
    return [each.removesuffix(EARLY) for each in layers if "Dense" in each and EARLY in each]


@pytest.mark.parametrize("fill", ["first", "zeros"])
def test_the_older_frames_and_the_last_action_are_multiplied_early(tmp_path, fill):
    policy, rows = with_history(tmp_path, fill), normal(20, 12)
    assert early_layers(policy) == ["Dense 52 -> 128"]
    np.testing.assert_allclose(episode(policy, rows), plain_actions(policy.path, rows), atol=1e-5)


def test_a_convolution_over_a_history_does_its_older_windows_early(tmp_path):
    nodes = nodes_of(
        "frames = Reshape x shape",
        ("lines = Transpose frames", {"perm": [0, 2, 1]}),
        "c = Conv lines filters",
        "h = Elu c",
        "flat = Flatten h",
        "y = MatMul flat v",
    )
    weights = {"filters": normal(40, 16, 3) / 8, "v": normal(240, 4) / 30}
    model = onnx_model(
        nodes, {"x": [1, 128]}, {"y": None}, weights | {"shape": np.int64([1, 8, 16])}
    )
    policy = imported(saved(model, tmp_path / "net.onnx"), spec=SPEC.format(length=8, fill="first"))
    assert early_layers(policy) == ["Dense 5 x 48 -> 40, Elu"]
    runner, rows = Runner(policy), normal(20, 12)
    actions = [runner.prepare() or runner.step(row) for row in rows]
    np.testing.assert_allclose(actions, plain_actions(policy.path, rows), atol=1e-5)


def expect_no_difference(policies, folder, **options):
    """Between two runners that meet the same events, of which one is prepared at random moments."""
    contract, random = policies[0].contract, np.random.default_rng(0)
    plain, prepared = runners = [
        Runner(policies[0], "hold", record_steps=600, **options) for _ in "ab"
    ]
    for row in upright(contract, normal(600, contract.observation_size) / 20):
        for event in random.choice(6, 3, p=[0.5, 0.45, 0.02, 0.015, 0.01, 0.005]):
            policy = policies[random.integers(len(policies))]
            if event == 1:
                prepared.prepare()
            elif event == 2:
                plain.reset(), prepared.reset()
            elif event == 3:
                row[0] = np.nan
            elif event == 4:
                plain.swap(policy), prepared.swap(policy)
            elif event == 5:
                plain.trip(), prepared.trip()
        assert prepared.step(row).tobytes() == plain.step(row).tobytes()
        assert (repr(prepared.status), prepared.counters) == (repr(plain.status), plain.counters)
    assert min(plain.counters[:4]) > 0
    assert plain.counters.evaluations > 100
    for number, runner in enumerate(runners):
        runner.dump(folder / f"{number}.td3rec")
    first, second = (read_recording(folder / f"{number}.td3rec") for number in range(2))
    np.testing.assert_array_equal(first["state"], second["state"])


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("weights", [{}, {"float16_tolerance": 1}, {"int8_tolerance": 1}])
def test_no_action_changes_by_a_bit_whatever_comes_between(tmp_path, instruction_set, weights):
    files = [with_history(tmp_path / str(seed), seed=seed).path for seed in (0, 1)]
    policies = [Policy(file, instruction_set=instruction_set, **weights) for file in files]
    expect_no_difference(policies, tmp_path, blend_time=0.1, max_change=0.3)


@pytest.mark.parametrize(
    ("name", "early"),
    [
        ("unitree-lab-g1", "Dense 413 -> 512"),
        ("kscale-gpr-walking", "Dense 584 -> 512"),
        ("sru-b2w-lstm", "Dense 256 -> 1024"),
    ],
)
def test_real_policies_are_prepared_with_the_same_bits(policies, tmp_path, name, early):
    policy = Policy(import_real(policies / f"{name}.onnx", tmp_path / "p.onnx"))
    assert early_layers(policy) == [early]
    expect_no_difference([policy], tmp_path)


def test_idle_calls_prepare_the_action_that_a_plain_loop_gives(tmp_path):
    policy, rows = with_history(tmp_path), normal(60, 12)
    runner = Runner(policy, control_period=0.02 / 3)
    actions = np.array([runner.step(row) for row in rows])
    np.testing.assert_array_equal(actions, episode(policy, rows[::3]).repeat(3, axis=0))
    expect_no_difference([policy], tmp_path, control_period=0.01)


def test_it_counts_as_no_step_and_needs_no_age_on_any_back_end(tmp_path):
    path = with_history(tmp_path).path
    for backend in ("native", "onnxruntime"):
        runner = Runner(Policy(path, backend), max_age=0.1)
        runner.prepare()
        assert (runner.counters.steps, runner.status.ok) == (0, True)
        action = runner.step(np.ones(12), age=0)
        np.testing.assert_allclose(action, plain_actions(path, np.ones((1, 12)))[0], atol=1e-5)


def test_a_paced_loop_prepares_its_runner_and_passes_on_what_that_raises():
    class Failing:
        def prepare(self):
            raise KeyError("no")

    with pytest.raises(KeyError, match="no"):
        FixedRate(0.001).wait(Failing())
