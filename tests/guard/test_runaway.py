"""Which memory can run away, and good input that must not count as that."""

import numpy as np
import pytest
import tomli_w
from graphs import imported, nodes_of, onnx_model, saved
from headers import Compiled

from td3_serve import Fault, Policy

HISTORY = {"layout": "by_frame", "order": "oldest_first", "fill": "first"}


def with_history(folder, length=3):
    """It has no feedback, and its action is clipped for all but small inputs."""
    spec = {
        "period": 0.01,
        "history": HISTORY | {"length": length},
        "action": {"low": -1, "high": 1},
        "observation": [{"name": "error", "size": 1}, {"name": "force", "size": 1}],
    }
    weights = np.zeros((2 * length, 1), "f")
    weights[-2:, 0] = 5, -0.001
    model = onnx_model(
        nodes_of("y = MatMul x w"), {"x": [1, 2 * length]}, {"y": None}, {"w": weights}
    )
    return imported(saved(model, folder / "source.onnx"), spec=tomli_w.dumps(spec))


def controller(folder, keep=1, **term):
    """A PI controller, whose integral is multiplied by `keep` in each period."""
    lines = "kept = Mul s_in keep", "s_out = Add kept x", "i = Mul s_out k", "y = Add i x"
    constants = {"k": np.float32([0.05]), "keep": np.float32([keep])}
    ports = {"x": [1, 1], "s_in": [1, 1]}, {"y": None, "s_out": None}
    spec = {"period": 0.02, "observation": [{"name": "error", "size": 1} | term]}
    source = saved(onnx_model(nodes_of(*lines), *ports, constants), folder / "source.onnx")
    return imported(source, spec=tomli_w.dumps(spec), state=["s_in=s_out"])


@pytest.fixture
def faults(make, tmp_path):
    """Of each step of some episodes, in a runner or a client. The header must have the same."""

    def run(policy, *episodes):
        runner, compiled, met = make(policy, "hold"), Compiled(policy, tmp_path), []
        for rows in episodes:
            runner.reset()
            compiled.library.reset()
            for row in np.float32(rows):
                runner.step(row)
                compiled.step(row)
                assert compiled.fault == runner.status.fault
                met += [] if runner.status else [runner.status.fault]
        return met

    return run


def test_loading_finds_the_kind_of_memory_on_any_back_end(tmp_path, walkers):
    def kinds(policy):
        others = Policy(policy.path, backend="onnxruntime")
        return {policy.contract._memory_kind, others.contract._memory_kind}

    for length in (2, 5, 100):
        assert kinds(with_history(tmp_path, length)) == {"history"}
    for keep, kind in ((0.5, "feedback"), (1, "feedback"), (1.05, "unstable"), (-1.2, "unstable")):
        assert kinds(controller(tmp_path, keep)) == {kind}
    assert (kinds(walkers("lab")), kinds(walkers("mjlab"))) == ({"unstable"}, {"feedback"})


def test_a_history_has_no_runaway_in_a_long_move_or_at_a_tap(faults, tmp_path):
    time = np.clip((np.arange(300) - 50) / 200, 0, 1)
    move = 1000 * (10 * time**3 - 15 * time**4 + 6 * time**5)
    taps = [[0.5, 300 * (step % 25 == 20)] for step in range(100)]
    assert not faults(with_history(tmp_path), np.c_[move, 0 * move], taps)


def test_a_pi_controller_has_no_runaway_on_a_ramp(faults, tmp_path):
    ramps = [
        [[0.75 * (step < 2) + 0.2 * max(step - start, 0)] for step in range(200)]
        for start in range(80, 88)
    ]
    assert not faults(controller(tmp_path), *ramps)


@pytest.mark.parametrize(("tap", "expected"), [(300, []), (3e4, [Fault.runaway])])
def test_a_value_inside_its_stated_range_is_not_wild(faults, tmp_path, tap, expected):
    rows = [[tap * (step == 20)] for step in range(40)]
    assert faults(controller(tmp_path, range=[-1, 500]), rows) == expected


def test_a_signal_that_is_large_throughout_has_no_spike(faults, tmp_path):
    assert not faults(controller(tmp_path), [[400], [100], [500], [-90]] * 10)


def test_unstable_memory_is_taken_back_after_a_small_spike(faults, tmp_path):
    rows = [[12 * (step == 20)] for step in range(40)]
    assert faults(controller(tmp_path, 1.1), rows) == [Fault.runaway]


def test_unstable_memory_latches_before_it_is_far_out(faults, make, tmp_path):
    runner = make(policy := controller(tmp_path, 1.1), "hold")
    largest = max(runner.step([0.1])[0] for _ in range(100))
    assert (runner.status.fault, runner.status.latched) == (Fault.runaway, True)
    assert largest < 10
    assert faults(policy, [[0.1]] * 100)
