"""What a spec computes: clocks, constants, outputs, encoders, quaternions and the low-pass."""

import numpy as np
import onnx
import pytest
import tomli_w
import torch
from graphs import episode, imported, nodes_of, normal, onnx_model, plain_actions, saved
from headers import Compiled
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

from td3_serve import Fault, Policy, Runner
from td3_serve._bench.latency import _sample_observations
from td3_serve._shared.errors import PolicyError, UsageError
from td3_train import export

X = {"name": "x", "size": 1}
STACKED = {"length": 1, "layout": "by_frame", "order": "oldest_first", "fill": "first"}


def product(path, weights):
    weights = np.float32(weights)
    nodes, inputs = nodes_of("y = MatMul x w"), {"x": [1, len(weights)]}
    return saved(onnx_model(nodes, inputs, {"y": None}, {"w": weights}), path)


def echoing(folder, size, *terms, **tables):
    """Its actions are the network's input."""
    spec = tomli_w.dumps({"period": 0.02, "observation": list(terms), **tables})
    return imported(product(folder / "echo.onnx", np.eye(size)), spec=spec)


def assert_everywhere(policy, rows, expected, tolerance=1e-5):
    """In the runner, also after a reset, and in ONNX Runtime, TorchScript and the header."""
    folder, runner = policy.path.parent, Runner(policy)
    compiled = Compiled(policy, folder)
    results = [plain_actions(policy.path, rows), [compiled.step(row) for row in rows]]
    results.append(episode(Policy(export(policy.path, folder / "policy.pt")), rows))
    for _ in range(2):
        results.append([runner.step(row) for row in rows])
        runner.reset()
    for actions in results:
        np.testing.assert_allclose(actions, expected, atol=tolerance, rtol=1e-6)


def waves(seconds, period):
    angles = 2 * np.pi * np.asarray(seconds) / period
    return np.stack([np.sin(angles), np.cos(angles)], axis=1)


def test_a_clock_a_constant_and_the_step_need_nothing_of_the_caller(tmp_path):
    policy = echoing(
        tmp_path,
        6,
        {"name": "clock", "source": "gait_phase", "period": 0.7, "start": 0.1},
        X,
        {"name": "gait", "source": "constant", "value": [2, 0.5], "scale": 2},
        {"name": "time", "source": "step", "offset": -1, "scale": 0.02, "clip": [0, 50]},
    )
    steps, rows = np.arange(100), normal(100, 1)
    rest = np.tile([4, 1], (100, 1)), 0.02 * np.minimum(steps + 1, 50)
    assert_everywhere(policy, rows, np.c_[waves(0.1 + 0.02 * steps, 0.7), rows, *rest])
    assert policy.contract.observation_names == ["x"]


@pytest.mark.parametrize("period", [0.8, 0.6173, 1 / 1.37, 0.015])
def test_a_clock_has_not_drifted_after_an_hour(tmp_path, period):
    clock = {"name": "clock", "source": "gait_phase", "period": period}
    runner = Runner(echoing(tmp_path, 4, clock, {"name": "step", "source": "step"}, X))
    row = np.zeros(1, "f")
    for _ in range(180_000):
        runner.step(row)
    np.testing.assert_allclose(runner.step(row), [*waves([3600], period)[0], 180_000, 0], atol=1e-5)


def test_a_clock_reads_zero_while_the_command_is_small_and_goes_on_meanwhile(tmp_path):
    clock = {"name": "clock", "source": "gait_phase", "period": 0.8, "min_command": 0.1}
    command = {"name": "go", "kind": "velocity_command", "scale": 9, "clip": [-0.05, 1]}
    rows = np.float32([[1, 0, 0], [0.05, 0.05, 0.05], [-1, 0, 0], [0, 0.1, 0], [0.06, 0.06, 0.06]])
    expected = waves(0.02 * np.arange(5), 0.8) * [[1], [0], [0], [1], [1]]
    policy = echoing(tmp_path, 2, clock, command | {"history": 0})
    assert_everywhere(policy, rows, expected)


def test_a_history_may_skip_frames_and_begin_with_given_values(tmp_path):
    history = {"ages": [0, 3, 1], "layout": "by_frame", "fill": "first"}
    policy = echoing(
        tmp_path, 6, X, {"name": "y", "size": 1, "fill": 4, "scale": 2}, history=history
    )
    rows = [[1, 10], [2, 20], [3, 30], [4, 40], [5, 50]]
    expected = [[1, 20, 1, 8, 1, 8], [2, 40, 1, 8, 1, 20], [3, 60, 1, 8, 2, 40]]
    assert_everywhere(policy, rows, [*expected, [4, 80, 1, 20, 3, 60], [5, 100, 2, 40, 4, 80]])


@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
def test_a_quaternion_becomes_gravity_in_the_bases_frame(tmp_path, order):
    policy = echoing(tmp_path, 3, {"name": "imu", "quaternion": order, "scale": [1, 2, 3]})
    turns = Rotation.from_quat(normal(50, 4))
    rows = turns.as_quat()[:, ["xyzw".index(part) for part in order]] * 1.01
    assert_everywhere(policy, rows, turns.inv().apply([0, 0, -1]) * [1, 2, 3])
    assert policy.contract.observation_names == [f"imu.{part}" for part in order]
    again = imported(policy.path, tmp_path / "again.onnx").contract
    assert (again.quaternions, again.observation_kinds) == ({"imu": order}, {"imu": "gravity"})


@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
def test_the_guard_judges_a_tilt_by_the_quaternion(tmp_path, order):
    terms = X, {"name": "imu", "quaternion": order}
    policy = echoing(tmp_path, 4, *terms, action={"kind": "joint_position"})
    names = sorted(policy.contract.observation_names)
    compiled, runner = Compiled(policy, tmp_path), Runner(policy, "hold", observation_names=names)
    leanings = np.random.default_rng(0).uniform([-4, 0, -4], [4, 2, 4], (200, 3))
    cases = [(Rotation.from_euler("zxz", each).as_quat(), each[1] > 1) for each in leanings]
    for (x, y, z, w), has_fallen in [*cases, ([0, 0, 0, 0], None)]:
        runner.reset()
        compiled.library.reset()
        runner.step([w, x, y, z, 0])
        compiled.step([0, w, x, y, z] if order == "wxyz" else [0, x, y, z, w])
        faults = {True: Fault.tilted, False: Fault.none, None: Fault.observation_beyond_limit}
        assert runner.status.fault == compiled.fault == faults[has_fallen]
    upright = Runner(policy)
    for row in [*policy.contract.check_observations, *_sample_observations(policy.contract, 9)]:
        upright.step(row)


def test_a_low_pass_starts_at_the_safe_action_and_the_network_remembers_its_own(tmp_path):
    action = {"low_pass": [0.8, 0], "scale": 2, "offset": 5, "high": 7}
    last = {"name": "last", "source": "previous_action"}
    spec = tomli_w.dumps({"action": action, "observation": [X, last]})
    policy = imported(product(tmp_path / "a.onnx", [[1, 0], [0, 1], [0, 0]]), spec=spec)
    rows = normal(40, 1)
    moves = np.minimum(2 * rows[:, 0], 2)
    expected = 5 + np.c_[lfilter([0.2], [1, -0.8], moves), [0, *moves[:-1]]]
    assert_everywhere(policy, rows, expected)


def test_held_joints_are_actions_that_the_guard_also_damps(tmp_path):
    action = {"names": ["a", "b", "c"], "extras": {"kp": 30, "kd": 1}, "raw_clip": [-1, 1]}
    hold = {"names": ["arm", "neck"], "target": [0.1, -2], "extras": {"kp": [9, 8], "kd": 2}}
    policy = echoing(tmp_path, 3, {"name": "gravity", "size": 3}, action=action, hold=hold)
    assert_everywhere(policy, [[0.6, 0, -0.8]] * 2, [[0.6, 0, -0.8, 0.1, -2]] * 2)
    runner = Runner(policy, "hold", action_names=["neck", "a", "b", "c", "arm"])
    assert runner.extras["kp"].tolist() == [8, 30, 30, 30, 9]
    runner.step([1, 0, 0])
    assert (runner.extras["kp"].any(), runner.extras["kd"].tolist()) == (False, [2, 1, 1, 1, 2])
    assert policy.contract.action_high.tolist() == [1, 1, 1, np.inf, np.inf]


def test_a_vast_raw_clip_does_not_lift_the_guards_limit_on_a_leg(tmp_path):
    action = {"kind": "joint_position", "raw_clip": [-100, 100], "scale": 0.25}
    runner = Runner(echoing(tmp_path, 4, X, {"name": "gravity", "size": 3}, action=action), "hold")
    runner.step([90, 0, 0, -1])
    assert runner.status.fault == Fault.runaway


@pytest.mark.parametrize("saved_as", ["onnx", "pt"])
def test_an_encoder_takes_a_history_of_terms_that_the_policy_need_not_see(tmp_path, saved_as):
    weights, layer = normal(6, 2), torch.nn.Linear(6, 2, bias=False)
    layer.weight.data = torch.tensor(weights.T)
    torch.jit.script(layer).save(tmp_path / "encoder.pt")
    product(tmp_path / "encoder.onnx", weights)
    latent = {"name": "latent", "source": f"network:encoder.{saved_as}", "history": 2}
    latent |= {"inputs": ["y", "x"], "input_history": 3}
    hidden = {"name": "y", "size": 1, "scale": 3, "history": 0}
    policy = echoing(tmp_path, 5, latent, X, hidden, history=STACKED)
    rows = normal(20, 2)
    frames = np.pad(rows[:, ::-1] * [3, 1], [(2, 0), (0, 0)], "edge")
    codes = np.array([frames[i : i + 3].ravel() @ weights for i in range(20)])
    assert_everywhere(policy, rows, np.c_[[codes[0], *codes[:-1]], codes, rows[:, 0]])


def tracker(folder):
    """As BeyondMimic's: it looks up a reference by the step. Its estimate shares a layer."""
    nodes = nodes_of(
        "hidden = MatMul obs w",
        "actions = Identity hidden",
        "estimate = MatMul hidden sum",
        ("index = Cast time", {"to": onnx.TensorProto.INT64}),
        "row = Min index last",
        "found = Gather motion row",
        "pose = Reshape found shape",
    )
    constants = {"w": np.eye(3, dtype="f"), "sum": np.float32([[1], [0], [0]]), "last": np.int64(3)}
    constants |= {"motion": np.float32([[7], [8], [9], [10]]), "shape": np.array([1, 1])}
    outputs = dict.fromkeys(["actions", "estimate", "pose"])
    model = onnx_model(nodes, {"obs": [1, 3], "time": [1, 1]}, outputs, constants)
    return saved(model, folder / "tracker.onnx")


def test_other_outputs_come_back_on_the_next_step_and_a_motions_first_frame_is_known(tmp_path):
    terms = [{"name": "time", "source": "step", "input": "time"}]
    fed_back = [{"name": name, "source": f"output:{name}"} for name in ("pose", "estimate")]
    terms += [term | {"input": "obs"} for term in (X, *fed_back)]
    spec = tomli_w.dumps({"observation": terms})
    policy = imported(tracker(tmp_path), spec=spec, action_output="actions")
    expected = [[1, 7, 0], [2, 7, 1], [3, 8, 2], [4, 9, 3], [5, 10, 4], [6, 10, 5]]
    assert_everywhere(policy, [[x] for x, *_ in expected], expected)
    assert [node.op_type for node in onnx.load(policy.path).graph.node].count("MatMul") == 2


def test_a_term_may_take_another_ones_reading_at_its_own_scale(tmp_path):
    again = {"name": "again", "source": "term:x", "scale": 10}
    assert_everywhere(echoing(tmp_path, 2, again, X | {"scale": 2}), [[3]], [[30, 6]])


def test_what_a_spec_computes_works_on_a_batch(tmp_path):
    clock = {"name": "clock", "source": "gait_phase", "period": 0.08}
    terms = clock, {"name": "one", "source": "constant", "value": 1, "size": 1}
    policy = echoing(tmp_path, 6, *terms, {"name": "imu", "quaternion": "wxyz"})
    rows = np.float32([[1, 0, 0, 0], [0, 1, 0, 0]])
    _, state = policy(rows, np.zeros((2, policy.contract.state_size), "f"))
    expected = [[1, 0, 1, 0, 0, -1], [1, 0, 1, 0, 0, 1]]
    np.testing.assert_allclose(policy(rows, state)[0], expected, atol=1e-6)


ENCODER = {"source": "network:echo.onnx", "inputs": ["x"]}


@pytest.mark.parametrize(
    ("term", "tables", "words"),
    [
        ({"source": "clock"}, {}, "a source is previous_action, gait_phase"),
        ({"source": "gait_phase"}, {}, "needs `period`"),
        ({"source": "gait_phase", "period": 1, "size": 3}, {}, "sizes 2 and 3 at once"),
        ({"source": "gait_phase", "period": 1, "min_command": 1}, {}, "one term of kind"),
        ({"size": 2, "period": 1}, {}, "period is for a term whose source is gait_phase"),
        ({"source": "constant"}, {}, "needs `value`"),
        ({"source": "step", "history": 0}, {}, "add up to 1, but the network takes 3"),
        ({"quaternion": "wxyz", "size": 3}, {}, "a quaternion has 4 elements"),
        ({"quaternion": "wxyz", "kind": "angular_velocity"}, {}, 'needs kind = "gravity"'),
        ({"source": "term:z"}, {}, "takes the term 'z', which is not there"),
        ({"source": "term:q"}, {}, "cannot take 'q'"),
        ({"source": "output:latent"}, {}, "has no output 'latent'"),
        ({"source": "network:gone.onnx", "inputs": ["x"]}, {}, "the encoder .*gone.onnx"),
        (ENCODER | {"input_history": 3}, {}, "must give length, layout, order and fill"),
        ({"size": 2, "input": "obs"}, {}, "has only one input"),
        ({"size": 2}, {"action": {"low_pass": 1}}, "low_pass must be a number from 0 to below 1"),
        ({"size": 2}, {"hold": {"names": ["a"], "target": 0}}, "needs .action. to have names"),
        ({"size": 2}, {"history": STACKED | {"ages": [0]}}, "length and order, or else ages"),
    ],
)
def test_a_mistake_in_a_source_is_named(tmp_path, term, tables, words):
    with pytest.raises((UsageError, PolicyError), match=words):
        echoing(tmp_path, 3, X, {"name": "q", **term}, **tables)


def test_an_encoder_whose_terms_do_not_add_up_is_named(tmp_path):
    product(tmp_path / "encoder.onnx", normal(5, 2))
    latent = {"name": "latent", "source": "network:encoder.onnx", "inputs": ["x"]}
    with pytest.raises(UsageError, match=r"add up to 1, but encoder\.onnx takes 5"):
        echoing(tmp_path, 3, X, latent)
