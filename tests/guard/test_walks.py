"""The guard's defaults, with real policies on robots in MuJoCo."""

import numpy as np
import pytest
from robots import WALKS, Robot, walker, without_kinds

from td3_serve import Fault, Runner, StepError, StepWarning

CALLS = 10  # in a period of the G1's policies


def walking(name, policy, fallback="hold", speed=0.5, **options):
    robot = Robot(name, policy.contract)
    runner = Runner(policy, fallback, control_period=robot.period, **options)
    robot.command[0] = speed
    assert all(step.status.ok for step in robot.run(runner, 2))
    return robot, runner


def setting(term, value, element=0):
    def corrupt(observation):
        observation[term][element] = value

    return corrupt


def faults(steps):
    return {step.status.fault for step in steps} - {Fault.none}


@pytest.fixture(scope="module", params=["with kinds", "version 1", "version 1 with bounds"])
def lab(request, walkers, tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("lab"), walkers("lab")
    if request.param.endswith("bounds"):
        policy = walker("lab", folder, low=-3, high=3)
    return policy if request.param == "with kinds" else without_kinds(policy, folder / "1.onnx")


@pytest.mark.parametrize(
    ("term", "value"), [("joint_vel", 3000), ("base_ang_vel", 300), ("joint_pos", 100)]
)
@pytest.mark.parametrize("element", [0, 1, 2])
def test_one_wild_sample_is_over_within_five_periods(lab, term, value, element):
    robot, runner = walking("lab", lab)
    robot.run(runner, robot.period, setting(term, value, element))
    robot.run(runner, 0.1 - robot.period)
    after = robot.run(runner, 0.5)
    assert not faults(after)
    assert max(np.abs(step.action - lab.contract.safe_action).max() for step in after) < 2.5


@pytest.mark.parametrize(
    ("term", "element", "value", "periods"),
    [
        ("base_ang_vel", 0, 45, 1),
        ("joint_pos", 0, 9, 1),
        ("joint_pos", 4, 6, 2),
        ("joint_vel", 4, 199, 2),
        ("joint_vel", 4, 1e5, 6),
    ],
)
def test_a_glitch_of_middling_size_or_length_does_not_run_away(lab, term, element, value, periods):
    robot, runner = walking("lab", lab)
    robot.run(runner, 0.02 * periods, setting(term, value, element))
    robot.run(runner, 0.1)
    assert runner.counters.faults > 0
    targets = [step.action for step in robot.run(runner, 0.5)]
    assert np.abs(targets - lab.contract.safe_action).max() < 2.5 or runner.status.latched


def test_without_the_check_that_sample_runs_away(walkers, tmp_path):
    policy = without_kinds(walkers("lab"), tmp_path / "1.onnx")
    robot, runner = walking("lab", policy, runaway_check=False)
    robot.run(runner, robot.period, setting("joint_vel", 3000))
    last = robot.run(runner, 0.5)[-1]
    assert last.status.ok
    assert np.abs(last.action).max() > 10 * np.pi


def test_a_fall_latches_at_once_and_leaves_the_motors_quiet(walkers):
    robot, runner = walking("lab", walkers("lab"))
    steps = robot.run(runner, 0.3, push=(0, 700, 0)) + robot.run(runner, 10)
    fell = next(i for i, step in enumerate(steps) if step.tilt > 1)
    assert not steps[fell - 1].status.latched
    assert all(s.status.latched and s.status.fault == Fault.tilted for s in steps[fell:])
    # Damping saturates a motor only while the robot tumbles.
    assert np.mean([step.is_saturated for step in steps[fell:]]) < 0.05
    assert not any(step.is_saturated for step in steps[fell + 50 * CALLS :])
    assert np.abs([step.action for step in steps]).max() < 10


def test_with_no_option_a_fall_latches_and_then_raises(walkers):
    robot, runner = walking("lab", walkers("lab"), "raise")
    with pytest.raises(StepError, match=r"tilted.*latched until reset"):
        robot.run(runner, 3, push=(0, 700, 0))
    assert robot.tilt == pytest.approx(1, abs=0.03)
    assert not runner.extras["stiffness"].any()
    with pytest.raises(StepError, match="tilted"):
        Robot("lab", runner.policy.contract).run(runner, 0.1)


def test_a_latch_at_speed_leaves_only_damping_and_no_target_jumps(walkers):
    contract = walkers("lab").contract
    robot, runner = walking("lab", walkers("lab"), speed=1)
    last = robot.run(runner, 0.1)[-1].action
    runner.trip()
    first = robot.run(runner, robot.period)
    assert (first[0].status.fault, first[0].status.latched) == (Fault.tripped, True)
    assert not runner.extras["stiffness"].any()
    np.testing.assert_array_equal(runner.extras["damping"], contract.extras["damping"])
    targets = [last, *(step.action for step in first + robot.run(runner, 0.5 - robot.period))]
    assert np.abs(last - contract.safe_action).max() > 0.3
    np.testing.assert_allclose(targets, np.linspace(last, contract.safe_action, 251), atol=1e-6)


def test_a_robot_on_the_floor_does_not_kick_after_a_reset(walkers):
    robot, runner = walking("lab", walkers("lab"))
    robot.run(runner, 0.3, push=(0, 700, 0))
    robot.run(runner, 3)
    runner.reset()
    assert not runner.extras["stiffness"].any()
    steps = robot.run(runner, 0.5)
    assert all(step.status.latched and not step.is_saturated for step in steps)

    runner.reset()
    robot, full = Robot("lab", runner.policy.contract), runner.policy.contract.extras["stiffness"]
    for share in (0.2, 0.4, 0.6, 0.8, 1, 1):
        assert not faults(robot.run(runner, 0.1))
        np.testing.assert_allclose(runner.extras["stiffness"], share * full, rtol=1e-5)


@pytest.mark.parametrize(("options", "held"), [({}, 3 * CALLS), ({"hold_steps": 3}, 3)])
def test_the_default_hold_is_three_periods_and_a_given_one_counts_calls(walkers, options, held):
    robot, runner = walking("lab", walkers("lab"), **options)
    steps = robot.run(runner, 0.1, setting("joint_vel", np.nan))
    assert [step.status.latched for step in steps] == [False] * held + [True] * (50 - held)


@pytest.mark.parametrize(("bad", "good", "latches"), [(3, 1, True), (1, 3, False)])
def test_a_sensor_that_fails_most_of_the_time_latches(walkers, bad, good, latches):
    robot, runner = walking("lab", walkers("lab"), speed=0, max_tilt=np.inf)
    for _ in range(12):
        robot.run(runner, 0.02 * bad, setting("joint_vel", np.nan))
        robot.run(runner, 0.02 * good)
    assert runner.status.latched == latches


@pytest.mark.parametrize("name", WALKS)
def test_an_imu_that_repeats_itself_is_a_fault_within_a_fifth_of_a_second(walkers, name):
    robot, runner = walking(name, walkers(name))
    imu = {term: value for term, value in robot.observe().items() if "joint" not in term}
    steps = robot.run(runner, 0.2, lambda observation: observation.update(imu))
    assert faults(steps) == {Fault.frozen_observation}
    assert steps[-1].status.latched


@pytest.mark.parametrize("name", WALKS)
def test_a_coarse_gyro_on_a_standing_robot_is_not_frozen(walkers, name):
    (robot, runner), random = walking(name, walkers(name), speed=0), np.random.default_rng(0)

    def coarse(observation):
        gyro = observation["gyro" if name == "go1" else "base_ang_vel"]
        gyro[:] = np.round(gyro + random.normal(0, 0.001, 3), 2) + 0.0
        observation["joint_vel"] += random.normal(0, 0.02, len(observation["joint_vel"]))

    assert not faults(robot.run(runner, 4, coarse))


def lying_go1(policy):
    robot = Robot("go1", policy.contract)
    robot.data.qpos[2], robot.data.qpos[7:] = 0.12, np.tile([0, 1.4, -2.7], 4)
    return robot


@pytest.mark.parametrize("options", [{"max_change": 0.001}, {"blend_time": 4}])
def test_a_limited_start_is_from_the_observed_pose(walkers, options):
    robot = lying_go1(walkers("go1"))
    pose, runner = robot.pose, Runner(walkers("go1"), control_period=robot.period, **options)
    assert np.abs(pose - runner.safe_action).max() > 0.8
    np.testing.assert_allclose(robot.run(runner, robot.period)[0].action, pose, atol=0.002)


def test_a_pose_outside_the_bounds_comes_in_at_the_change_limit(walkers):
    robot = lying_go1(walkers("go1"))
    pose = robot.pose
    runner = Runner(walkers("go1"), control_period=robot.period, max_change=0.001, action_low=-2.2)
    steps = robot.run(runner, 600 * robot.period)
    targets = np.array([pose, *(step.action for step in steps)])
    assert np.abs(np.diff(targets, axis=0)).max() < 0.001001
    assert (targets[1].min() < -2.69, targets[-1].min() >= -2.2) == (True, True)
    assert all(s.status.ok and StepWarning.change_limited in s.status.warnings for s in steps[:499])


# The strongest push, in newtons for 0.1 s, and the fastest command.
VIGOUR = {"go1": (80, 1.0), "lab": (150, 0.5), "mjlab": (150, 0.8), "gym": (100, 0.5)}


@pytest.mark.parametrize("name", WALKS)
def test_a_minute_of_commands_noise_and_pushes_has_no_fault(walkers, name):
    robot, runner = walking(name, walkers(name), "raise")
    (force, speed), random, robot.noise = VIGOUR[name], np.random.default_rng(1), 1
    travelled = 0
    for _ in range(20):
        robot.command = random.uniform(-1, 1, 3) * [speed, 0.3, 0.4]
        angle, start = random.uniform(0, 2 * np.pi), robot.data.qpos[:2].copy()
        robot.run(runner, 0.1, push=force * np.array([np.cos(angle), np.sin(angle), 0]))
        robot.run(runner, 2.9)
        travelled += np.linalg.norm(robot.data.qpos[:2] - start)
    assert (runner.counters.faults, travelled > 10, robot.tilt < 0.3) == (0, True, True)


@pytest.mark.parametrize("name", WALKS)
def test_standing_without_noise_is_no_frozen_sensor(walkers, name):
    robot, runner = walking(name, walkers(name), speed=0)
    assert not faults(robot.run(runner, 15))
    at_rest = robot.observe()
    at_rest["joint_vel"][:] = 0
    assert not faults(robot.run(runner, 0.5, lambda observation: observation.update(at_rest)))
