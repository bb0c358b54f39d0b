"""Each kind of action on each kind of actuator, against the equation of one rotor."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

INERTIA = 0.05
GAINS = {"extras": {"stiffness": 8, "damping": 0.3}}
WHEEL = {"extras": {"stiffness": 0, "damping": 0.3}}


def rotor(actuator="", joint="", option='<option timestep="0.0001"/>', inertia=INERTIA):
    return f"""<compiler angle="radian"/>{option}<worldbody><body><joint name="j" {joint}/>
        <inertial pos="0 0 0" mass="1" diaginertia="{inertia} {inertia} {inertia}"/>
        </body></worldbody><actuator>{actuator.replace("/>", ' joint="j"/>')}</actuator>"""


def motion(torque, steps):
    """Position and speed at each of the policy's steps."""
    times = 0.02 * np.arange(steps)

    def slope(_, state):
        return state[1], torque(*state) / INERTIA

    return solve_ivp(slope, (0, times[-1]), [0, 0], t_eval=times, rtol=1e-8, atol=1e-10).y.T


def pd(q, v):
    return 8 * (1 - q) - 0.3 * v


def limited(low, high):
    return lambda q, v: np.clip(pd(q, v), low, high)


# The action is 1. Its kind, its gains, the actuator, the joint's attributes, and the torque.
CASES = {
    "no actuator": ("joint_position", GAINS, "", "", pd),
    "passive damping counts once": (
        *("joint_position", GAINS, "<motor/>", 'damping="0.2"'),
        lambda q, v: pd(q, v) - 0.2 * v,
    ),
    "passive damping is no part of the limit": (
        *("joint_position", GAINS, '<motor ctrlrange="-1 1"/>', 'damping="0.2"'),
        lambda q, v: np.clip(pd(q, v), -1, 1) - 0.2 * v,
    ),
    "a motor's ctrlrange goes through its gear": (
        *("joint_position", GAINS, '<motor gear="-4" ctrlrange="-0.5 0.25"/>', ""),
        limited(-1, 2),
    ),
    "forcerange": (
        *("joint_position", GAINS, '<motor gear="2" ctrlrange="-9 9" forcerange="-1 1"/>', ""),
        limited(-2, 2),
    ),
    "actuatorfrcrange": ("joint_position", GAINS, "", 'actuatorfrcrange="-1 2"', limited(-1, 2)),
    "two motors add up": (
        *("joint_position", GAINS, '<motor ctrlrange="-1 1"/>' * 2, ""),
        limited(-2, 2),
    ),
    "the policy's gains outrank a servo's, and its ctrlrange": (
        "joint_position",
        GAINS,
        '<position kp="90" kv="5" ctrlrange="-0.2 0.2" forcerange="-3 3"/>',
        "",
        limited(-3, 3),
    ),
    "a servo has the damping that the policy lacks": (
        *("joint_position", {"extras": {"Kp": 8}}, '<position kp="90" kv="0.3"/>', ""),
        pd,
    ),
    "a geared servo": ("joint_position", {}, '<position kp="2" kv="0.075" gear="2"/>', "", pd),
    "a pid servo": ("joint_position", {}, '<pid kp="8" kv="0.3"/>', "", pd),
    "a servo keeps its own ranges": (
        *("joint_position", {}, '<position kp="8" ctrlrange="-0.5 0.5" forcerange="-2 2"/>', ""),
        lambda q, v: np.clip(8 * (0.5 - q), -2, 2),
    ),
    "a wheel": ("joint_velocity", WHEEL, "<motor/>", "", lambda q, v: 0.3 * (1 - v)),
    "a wheel has no stiffness": (
        *("joint_velocity", GAINS, '<velocity kv="9" forcerange="-0.1 0.1"/>', ""),
        lambda q, v: min(0.3 * (1 - v), 0.1),
    ),
    "a velocity servo": (
        *("joint_velocity", {}, '<velocity kv="0.1" gear="2"/>', ""),
        lambda q, v: 0.4 * (1 - v),
    ),
    "a torque is not multiplied by the gear": (
        *("joint_torque", {}, '<motor gear="50" ctrlrange="-1 1"/>', ""),
        lambda q, v: 1,
    ),
    "a torque on a servo": (
        *("joint_torque", {}, '<position kp="90" kv="5" forcerange="-0.5 0.5"/>', ""),
        lambda q, v: 0.5,
    ),
    "a gripper": ("gripper", {}, '<position kp="8" kv="0.3"/>', "", pd),
}


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
@pytest.mark.parametrize("case", CASES)
def test_a_joint_moves_by_its_equation(toy, sim, case, integrator):
    kind, gains, actuator, joint, torque = CASES[case]
    option = f'<option timestep="0.0001" integrator="{integrator}"/>'
    toy(rotor(actuator, joint, option), {"names": ["j"], "kind": kind} | gains, [1])
    result = sim("--seconds", 0.4)
    np.testing.assert_allclose(result.seen, motion(torque, 20), atol=0.012)
    assert (result.status, result.distance, result.velocity, result.fell_at) == (0, *[None] * 3)


@pytest.mark.parametrize(
    "option",
    [
        "<option/>",
        '<option integrator="RK4"/>',
        '<option integrator="implicitfast"/>',
        '<option><flag eulerdamp="disable"/></option>',
        '<option><flag damper="disable"/></option>',
    ],
)
def test_a_light_wrist_settles_without_ringing_at_its_limit(toy, sim, option):
    """As a torque, this damping would be ten times too much for the timestep."""
    action = {"names": ["j"], "extras": {"stiffness": 40, "damping": 10}}
    toy(rotor('<motor ctrlrange="-5 5"/>', option=option, inertia=0.001), action, [1])
    result = sim("--seconds", 1)
    assert result.seen[-1, 0] == pytest.approx(1 - np.exp(-4 * 0.98), abs=0.002)
    assert result.seen[:, 1].min() >= 0
    assert result.saturated < 0.02  # though the stiffness alone asks for 40 N m


@pytest.mark.parametrize("gains", [WHEEL, {}], ids=["the policy's gains", "the model's"])
def test_saturated_is_the_share_of_the_time_at_the_limit(toy, sim, gains):
    action = {"names": ["j"], "kind": "joint_velocity"} | gains
    toy(rotor('<velocity kv="0.3" forcerange="-0.1 0.1"/>'), action, [1])
    # At 2 rad/s², until 0.3 * (1 - v) is 0.1.
    assert sim("--seconds", 1).saturated == pytest.approx(1 / 3, abs=0.002)


def test_a_target_past_a_joints_limit_presses_against_it(toy, sim):
    servo, joint = '<position kp="90" inheritrange="1" forcerange="-3 3"/>', 'range="-0.2 0.2"'
    toy(rotor(servo, joint), {"names": ["j"]} | GAINS, [1])
    result = sim("--seconds", 0.4)
    assert (result.saturated, result.seen[-1, 0]) == (1, pytest.approx(0.2, abs=0.01))


def test_an_integrating_servo_takes_a_speed(toy, sim):
    servo = '<intvelocity kp="50" kv="2" gear="2" actrange="-9 9"/>'
    toy(rotor(servo), {"names": ["j"], "kind": "joint_velocity"}, [1.5])
    assert sim("--seconds", 0.4).seen[-1, 1] == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize(("change", "end"), [(0.01, 0.25), (0.1, 0.5)])
def test_a_delta_moves_the_target_once_a_period_and_within_the_range(toy, sim, change, end):
    action = {"names": ["j"], "kind": "delta", "extras": {"stiffness": 9000, "damping": 30}}
    toy(rotor("<motor/>", 'range="-0.5 0.5"'), action, [change])
    assert sim("--seconds", 0.52).seen[-1, 0] == pytest.approx(end, abs=0.001)


FINGERS = """<worldbody>
    <body><joint name="a" type="slide" damping="9"/><geom size=".01" mass=".1" contype="0"/></body>
    <body><joint name="b" type="slide" damping="9"/><geom size=".01" mass=".1" contype="0"/></body>
    </worldbody><option gravity="0 0 0"/>
    <tendon><fixed name="t"><joint joint="a" coef=".5"/><joint joint="b" coef=".5"/></fixed>
    </tendon>
    <actuator><general name="hand" tendon="t" ctrlrange="0 250" gainprm="0.048" biastype="affine"
      biasprm="0 -300"/></actuator>"""


def test_a_gripper_may_be_the_control_of_a_tendons_actuator(toy, sim, command):
    action, terms = {"names": ["hand"], "kind": "gripper"}, [{"name": "q", "names": ["a", "b"]}]
    toy(FINGERS, action | {"low": 0, "high": 250}, [125], terms)
    np.testing.assert_allclose(sim("--seconds", 1).seen[-1], 0.02, atol=1e-4)
    toy(FINGERS, action | {"low": -1, "high": 1}, [0.5], terms)
    status, _, err = command("sim", "toy.onnx", "toy.xml")
    assert (status, "from -1 to 1, and the model's from 0 to 250" in err) == (2, True)


def test_a_tendons_servo_does_not_fight_the_policy(toy, sim):
    toy(FINGERS, {"names": ["a", "b"], "extras": {"stiffness": 200, "damping": 1}}, [0.03, 0.01])
    np.testing.assert_allclose(sim("--seconds", 1).seen[-1, :2], [0.03, 0.01], atol=1e-4)


def test_the_motors_get_the_gains_of_a_latch_and_the_simulation_goes_on(toy, sim):
    action = {"names": ["j"], "safe_extras": {"stiffness": 0, "damping": 0.1}} | GAINS
    terms = [{"name": "q", "names": "action", "limit": [-9, 0.2]}, {"name": "v", "names": "action"}]
    toy(rotor(), action, [1], terms)
    result = sim("--seconds", 1)
    beyond = int(np.argmax(result.seen[:, 0] > 0.2))
    assert (result.status, result.faults, result.seconds) == (1, 50 - beyond, 1)
    assert result.latched_at == pytest.approx(0.02 * (beyond + 3))
    coasting = result.seen[beyond + 3 :, 1]
    decay = np.exp(-0.1 / INERTIA * 0.02 * np.arange(len(coasting)))
    np.testing.assert_allclose(coasting, coasting[0] * decay, rtol=0.002)


@pytest.mark.parametrize("timestep", [0.002, 0.003, 0.05])
@pytest.mark.parametrize("delay", [0, 0.06])
def test_a_period_and_a_delay_last_as_long_on_any_timestep(toy, sim, timestep, delay):
    model = rotor(option=f'<option timestep="{timestep}"/>')
    toy(model, {"names": ["j"], "kind": "joint_torque"}, [1])
    result = sim("--seconds", 0.4, "--delay", delay)
    pushed = (0.02 * np.arange(20) - delay).clip(0)
    np.testing.assert_allclose(result.seen[:, 1], pushed / INERTIA, atol=1e-5)
    assert any("does not divide" in note for note in result.notes) == (timestep != 0.002)


def test_a_delay_is_kept_to_a_timestep_and_says_so(toy, sim):
    toy(rotor(option=""), {"names": ["j"], "kind": "joint_torque"}, [1])
    result = sim("--seconds", 0.04, "--delay", 0.0065)
    assert result.seen[1, 1] == pytest.approx(0.014 / INERTIA)
    assert "The delay is 0.006 s" in result.notes[-1]


@pytest.mark.parametrize("servo", ['<position kp="8" timeconst="0.05"/>', ""])
def test_until_the_first_action_arrives_the_default_pose_is_held(toy, sim, servo):
    toy(
        rotor(servo),
        {"names": ["j"], "kind": "joint_position", "offset": 0.7} | ({} if servo else GAINS),
        [1],
    )
    positions = sim("--seconds", 0.2, "--delay", 0.1).seen[:, 0]
    np.testing.assert_allclose(positions[:6], 0.7, atol=1e-6)
    assert positions[-1] > 0.75


def test_the_action_rate_is_the_root_mean_square_of_the_change_per_second(toy, sim):
    # The torque is 1 - 0.5 * v, so each period takes a fifth off it.
    toy(rotor(), {"names": ["j"], "kind": "joint_torque"}, [1], weights=[[0], [-0.5]])
    changes = np.diff(0.8 ** np.arange(10)) / 0.02
    assert sim("--seconds", 0.2).action_rate == pytest.approx(np.sqrt(np.mean(changes**2)), 1e-4)


def test_a_divergence_is_reported_and_leaves_no_log(toy, sim, command, tmp_path):
    toy(rotor(option=""), {"names": ["j"], "extras": {"stiffness": 1e6, "damping": 1e-3}}, [1])
    result = sim()
    assert (result.status, result.diverged_at, result.seconds < 0.1) == (1, result.seconds, True)
    assert command("sim", "toy.onnx", "toy.xml")[1].startswith("The simulation DIVERGED")
    assert not list(tmp_path.glob("*.TXT"))
