"""What each kind of action and term does, in a runner and through a client."""

import threading
import warnings
from contextlib import ExitStack

import numpy as np
import pytest
from graphs import imported, nodes_of, normal, onnx_model, saved, upright
from machines import GAINS, MACHINES, machine, seen
from real_policies import FOLDER, import_real

from td3_serve import Fault, Policy, PolicyError, Runner, StepError, StepWarning

FALLEN = {"gravity": [0, 1, 0]}


def test_a_delta_is_given_once_a_period(make, tmp_path):
    policy = machine("delta arm", tmp_path)
    runner = make(policy, control_period=0.02 / 50)
    actions = np.array([runner.step(seen(policy, goal=[0.5, -1, 2])) for _ in range(100)])
    assert np.flatnonzero(actions[:, 0]).tolist() == [0, 50]
    assert actions[:, :2].sum(axis=0).tolist() == [1, -2]
    assert (actions[:, 2] == 2).all()


@pytest.mark.parametrize("fallback", ["hold", "safe"])
def test_a_blind_arm_stays_where_it_is_and_keeps_its_grip(make, tmp_path, fallback):
    policy = machine("delta arm", tmp_path)
    runner = make(policy, fallback, max_change={"gripper": 0.5})
    for _ in range(4):
        last = runner.step(seen(policy, goal=[0.03, 9, 2]))
    assert last.tolist() == pytest.approx([0.03, 9, 2])
    assert all(runner.step(seen(policy, goal=np.nan)).tolist() == [0, 0, 2] for _ in range(50))
    assert runner.status.latched
    runner.reset()
    assert runner.step(seen(policy, goal=np.nan)).tolist() == [0, 0, 2]


@pytest.mark.parametrize("calls", [1, 10])
def test_max_change_limits_the_size_of_a_delta(make, tmp_path, calls):
    policy = machine("delta arm", tmp_path)
    runner = make(policy, max_change=0.25, control_period=0.02 / calls)
    goals = np.repeat([2, 2, 2, 0, -0.125, -2], calls)
    deltas = [runner.step(seen(policy, goal=goal))[0] for goal in goals]
    assert deltas[::calls] == [0.25, 0.25, 0.25, 0, -0.125, -0.25]


def test_a_latched_arm_keeps_its_gains_and_its_load(make, tmp_path):
    policy = machine("arm", tmp_path)
    runner = make(policy, "safe")
    runner.step(seen(policy, goal=[1, -2, 0.7]))
    actions = [runner.step(seen(policy, goal=np.inf)) for _ in range(25)]
    np.testing.assert_allclose(actions, np.linspace([1, -2, 0.7], [0, 0, 0.7], 26)[1:], atol=1e-6)
    assert {name: gains.tolist() for name, gains in runner.extras.items()} == GAINS


@pytest.mark.parametrize("fallback", ["raise", "hold", "safe"])
@pytest.mark.parametrize("fault", [Fault.tilted, Fault.tripped])
def test_a_tilt_and_a_trip_latch_at_once_under_every_fallback(make, tmp_path, fallback, fault):
    policy = machine("legged", tmp_path)
    runner = make(policy, fallback, control_period=0.002)
    runner.step(seen(policy))
    if fault == Fault.tripped:
        (thread := threading.Thread(target=runner.trip)).start()
        thread.join()
    for observation in (seen(policy, **FALLEN if fault == Fault.tilted else {}), seen(policy)):
        with pytest.raises(StepError) if fallback == "raise" else ExitStack():
            runner.step(observation)
        assert (runner.status.fault, runner.status.latched) == (fault, True)
        assert runner.extras["stiffness"].tolist() == [0, 0, 0]
    runner.reset()
    runner.step(seen(policy))
    assert runner.status.ok


@pytest.mark.parametrize("before", [{}, FALLEN])
def test_a_trip_that_no_step_has_reported_survives_a_reset(make, tmp_path, before):
    policy = machine("legged", tmp_path)
    runner = make(policy, "hold")
    runner.step(seen(policy, **before))
    runner.trip()
    for expected in (Fault.tripped, Fault.none):
        runner.reset()
        runner.step(seen(policy))
        assert runner.status.fault == expected


@pytest.mark.parametrize(
    "names", [("Kp", "Kd"), ("joint_stiffness", "joint_damping"), ("p_gains", "d_gains")]
)
def test_gains_are_known_by_their_other_usual_names(tmp_path, names):
    policy = machine("legged", tmp_path, extras=dict(zip(names, (100, 2), strict=True)))
    runner = Runner(policy, "hold")
    runner.step(seen(policy, **FALLEN))
    assert [runner.extras[name].tolist() for name in names] == [[0] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("limit", "position", "is_ok"),
    [(100, 90, False), (5, 6, False), (np.inf, 90, True), ({"joint_pos": 100}, 90, True)],
)
def test_one_finite_limit_only_tightens_the_legged_ones(tmp_path, limit, position, is_ok):
    policy = machine("legged", tmp_path)
    runner = Runner(policy, "hold", observation_limit=limit)
    runner.step(seen(policy, joint_pos=position))
    assert runner.status.ok == is_ok


def test_a_fall_latches_though_another_sensor_fails_with_it(make, tmp_path):
    policy = machine("legged", tmp_path)
    runner = make(policy, "hold")
    runner.step(seen(policy, goal=np.nan, **FALLEN))
    assert (runner.status.fault, runner.status.latched) == (Fault.tilted, True)


def test_an_unbounded_leg_is_never_sent_two_turns_away(make, tmp_path):
    policy = machine("legged", tmp_path, offset=1)
    runner = make(policy, "hold")
    assert runner.step(seen(policy, goal=[12, -12, 0])).tolist() == [13, -11, 1]
    assert runner.step(seen(policy, goal=[0, -13, 0])).tolist() == [13, -11, 1]
    assert runner.status.fault == Fault.runaway
    assert make(policy, runaway_check=False).step(seen(policy, goal=99))[0] == 100
    assert make(machine("legged", tmp_path, high=50)).step(seen(policy, goal=20))[0] == 20


@pytest.mark.parametrize("gravity", [[0, 0, 0], [0, 0, -9.81]])
def test_gravity_that_is_no_direction_is_a_fault(tmp_path, gravity):
    policy = machine("legged", tmp_path)
    with pytest.raises(StepError, match="not of length 1"):
        Runner(policy).step(seen(policy, gravity=gravity))


@pytest.mark.parametrize("name", sorted(MACHINES.keys() - {"legged"}))
def test_other_machines_get_no_legged_default(make, tmp_path, name):
    policy = machine(name, tmp_path)
    runner = make(policy, "hold")
    assert not policy.contract.is_legged
    for step in range(200):  # it turns over at a steady rate, with wheels that turn on and on
        gravity = [np.sin(step / 10), 0, -np.cos(step / 10)]
        runner.step(seen(policy, gravity=gravity, gyro=min(step, 5), joint_pos=step, joint_vel=300))
    assert runner.counters.faults == 0
    runner.trip()
    runner.step(seen(policy))
    for extra, values in policy.contract.extras.items():
        np.testing.assert_array_equal(runner.extras[extra], values)


@pytest.mark.parametrize(
    "source",
    [file for file in sorted(FOLDER.glob("*.onnx")) if file.stem != "unitree-lab-g1"],
    ids=lambda file: file.stem,
)
def test_policies_without_a_spec_have_no_fault_on_inputs_that_wander(source, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        policy = Policy(import_real(source, tmp_path / "p.onnx"))
    phases = normal(2, policy.contract.observation_size)
    rows = 0.5 * np.sin(np.arange(300)[:, None] * phases[0] / 5 + phases[1])
    runner = Runner(policy, "hold")
    for row in upright(policy.contract, rows):
        runner.step(row)
    assert (policy.contract.is_legged, runner.counters.faults) == (False, 0)


def test_a_steady_command_and_resting_joints_are_not_frozen(make, tmp_path):
    policy = machine("legged", tmp_path)
    runner = make(policy)
    for step in range(100):
        runner.step(seen(policy, goal=0.5, gyro=0.01 * min(step, 10)))
    assert runner.counters.faults == 0


@pytest.mark.parametrize("where", ["spec", "option"])
def test_limits_tilt_and_frozen_terms_can_be_set_for_any_machine(make, tmp_path, where):
    terms = {
        "goal": {"limit": [[-9, 9], [-2, 2], [-9, 9]]},
        "gravity": {"max_tilt": 0.5},
        "gyro": {"frozen_after": 0.06},
    }
    options = {"observation_limit": {"goal": [9, 2, 9]}, "max_tilt": 0.5}
    options["frozen_after"] = {"gyro": 0.06}
    policy = machine("drone", tmp_path, terms=terms if where == "spec" else None)
    runner = make(policy, "hold", **options if where == "option" else {})

    def fault(**given):
        runner.step(seen(policy, **given))
        return runner.status.fault

    assert fault(goal=[3, 2, 3], gravity=[0.47, 0, -0.88]) == Fault.none
    assert (fault(goal=[0, -3, 0]), runner.status.element) == (Fault.observation_beyond_limit, 1)
    assert [fault(gyro=1) for _ in range(4)] == [Fault.none] * 3 + [Fault.frozen_observation]
    assert fault(gravity=[0.49, 0, -0.87]) == Fault.tilted


@pytest.mark.parametrize("where", ["spec", "option"])
def test_each_legged_default_can_be_switched_off(tmp_path, where):
    inf = np.inf
    terms = {"gravity": {"max_tilt": inf}, "gyro": {"frozen_after": inf}}
    spec = {"terms": terms | {"joint_pos": {"limit": [-inf, inf]}}, "safe_extras": GAINS}
    options = {"max_tilt": inf, "frozen_after": inf, "observation_limit": inf}
    given = {"safe_time": 0} | (spec if where == "spec" else options | {"safe_extras": GAINS})
    policy = machine("legged", tmp_path, **given if where == "spec" else {})
    runner = Runner(policy, "safe", **given if where == "option" else {})
    for step in range(50):
        runner.step(seen(policy, goal=1, gyro=min(step, 3), joint_pos=step, **FALLEN))
    assert runner.counters.faults == 0
    runner.trip()
    assert runner.step(seen(policy)).tolist() == [0, 0, 0]
    assert runner.extras["stiffness"].tolist() == GAINS["stiffness"]


def test_a_swap_blends_the_gains_with_the_action(tmp_path):
    soft = machine("legged", tmp_path / "soft", 3, extras=GAINS | {"stiffness": 28})
    runner = Runner(machine("legged", tmp_path), blend_time=0.2)
    for _ in range(20):
        runner.step(seen(soft, goal=1))
    runner.swap(soft)
    for share in np.linspace(0.1, 1, 10):
        assert runner.step(seen(soft, goal=1))[0] == pytest.approx(1 + 2 * share)
        assert runner.extras["stiffness"][0] == pytest.approx(200 - 172 * share)


def test_a_latch_during_a_swap_leaves_kept_gains_where_they_are(tmp_path):
    stiff = machine("arm", tmp_path / "stiff", extras={"stiffness": 2000, "damping": 1})
    runner = Runner(machine("arm", tmp_path), "hold", blend_time=1)
    runner.swap(stiff)
    runner.step(seen(stiff))
    runner.trip()
    runner.step(seen(stiff))
    assert (runner.status.latched, runner.extras["stiffness"][0]) == (True, pytest.approx(236))


def test_a_swap_does_not_hide_a_frozen_gyro(tmp_path):
    policy = machine("legged", tmp_path)
    runner = Runner(policy, "safe")
    for step in range(12):
        if step == 3:
            runner.swap(policy)
        runner.step(seen(policy, gyro=min(step, 2), joint_pos=step / 10))
    assert runner.status.fault == Fault.frozen_observation


def test_a_swap_cannot_drop_a_stated_max_tilt_without_saying_so(tmp_path):
    def drone(name, **gravity):
        return machine("drone", tmp_path / name, terms={"gravity": gravity})

    runner = Runner(drone("first", max_tilt=0.5))
    with pytest.raises(PolicyError, match="max_tilt"):
        runner.swap(drone("silent"))
    runner.swap(drone("acrobat", max_tilt=np.inf))


def test_nothing_moves_at_a_swap_while_latched(tmp_path):
    other = machine("legged", tmp_path / "other", safe=1, extras=GAINS | {"damping": 9})
    runner = Runner(machine("legged", tmp_path), "safe")
    runner.trip()
    before = runner.step(seen(other)).tolist(), runner.extras["damping"].tolist()
    runner.swap(other)
    for _ in range(40):
        assert (runner.step(seen(other)).tolist(), runner.extras["damping"].tolist()) == before
    assert runner.counters.swaps == 1
    with pytest.raises(PolicyError, match="kind"):
        runner.swap(machine("wheeled", tmp_path / "wheeled"))


def test_the_safe_action_is_in_the_callers_order(make, tmp_path):
    policy = machine("legged", tmp_path, offset=[1, 2, 3])
    runner = make(policy, action_names=["gripper", "shoulder", "elbow"])
    assert runner.safe_action.tolist() == [3, 1, 2]
    assert policy.contract.safe_action.tolist() == [1, 2, 3]


def test_max_age_without_an_age_is_an_error(make, tmp_path):
    policy = machine("arm", tmp_path)
    runner = make(policy, "hold", max_age=0.1)
    with pytest.raises(ValueError, match="age"):
        runner.step(seen(policy))
    runner.step(seen(policy), age=0)
    assert runner.status.ok


def test_a_clip_inside_the_graph_sets_the_warning_and_a_tanh_does_not(make, tmp_path, policy_file):
    policy = machine("arm", tmp_path, low=-1, high=1)
    runner = make(policy)
    runner.step(seen(policy, goal=0.99))
    assert not runner.status.warnings
    runner.step(seen(policy, goal=[0, -5, 0]))
    assert (runner.status.warnings, runner.status.element) == (StepWarning.action_clipped, 1)
    runner = make(Policy(policy_file))
    assert abs(runner.step([1, 0, 1e9])[0]) == 2
    assert runner.counters.action_clipped == 0


def remembering(folder, keep, twice=False):
    """Its action is its input plus `keep` times its last action; or the sum of those."""
    lines = ["kept = Mul a_in keep", "a_out = Add x kept", "b_out = Add b_in a_out"]
    lines.append(f"y = Identity {'b' if twice else 'a'}_out")
    inputs = {name: [1, 1] for name in ("x", "a_in", "b_in")}
    outputs = {name: [1, 1] for name in ("y", "a_out", "b_out")}
    if not twice:
        del lines[2], inputs["b_in"], outputs["b_out"]
    model = onnx_model(nodes_of(*lines), inputs, outputs, {"keep": np.float32(keep)})
    return imported(saved(model, folder / "source.onnx"))


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("size", [0.01, 1, 500])
def test_an_integrator_does_not_count_as_running_away(make, tmp_path, twice, size):
    runner = make(remembering(tmp_path, 1, twice))
    for step in range(400):
        action = runner.step([size * (step >= 100)])
    assert action[0] == pytest.approx(size * (300 * 301 / 2 if twice else 300), rel=1e-4)


def test_memory_that_keeps_growing_latches(make, tmp_path):
    runner = make(remembering(tmp_path, 1.1), "hold")
    actions = [runner.step([0.1])[0] for _ in range(200)]
    assert (runner.status.fault, runner.status.latched, actions[-1]) == (Fault.runaway, True, 0)
    assert max(actions) < 1000


def test_a_wild_sample_is_named_and_forgotten(make, tmp_path):
    runner, twin = make(policy := remembering(tmp_path, 0.99)), Runner(policy)
    for _ in range(20):
        runner.step([0.01])
        twin.step([0.01])
    runner.step([1e4])
    with pytest.raises(StepError, match="run away, after an outlier in observation 0"):
        runner.step([0.01])
    assert runner.step([0.01]) == twin.step([0.01])


def test_a_history_of_observations_far_larger_than_the_checked_ones_is_no_runaway(tmp_path):
    spec = """
    history = {length = 3, layout = "by_frame", order = "oldest_first", fill = "zeros"}
    observation = [{name = "plant", size = 12}]
    """
    model = onnx_model(nodes_of("y = Identity x"), {"x": [1, 36]}, {"y": None})
    runner = Runner(imported(saved(model, tmp_path / "source.onnx"), spec=spec))
    for episode in 300 * normal(20, 30, 12):
        runner.reset()
        for row in episode:
            runner.step(row)
    assert runner.counters.evaluations == 600
