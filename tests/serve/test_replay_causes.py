"""`td3 replay` puts the cause first, and tells a fault of the log from one of the controller."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from graphs import amplifier, episode, imported, nodes_of, normal, onnx_model, saved
from safetensors.numpy import save_file

from td3_serve import Policy, PolicyError, Runner
from td3_serve._cli.display import show_replay
from td3_serve._logs import text
from td3_serve._recording import reader as recording
from td3_serve._replay import replay
from td3_serve._shared.errors import UsageError

STORED = Path(__file__).parents[1] / "compatibility/version1"
JOINTS = ["hip", "knee", "ankle", "waist", "elbow", "wrist"]
NAMES = [f"gravity.{axis}" for axis in "xyz"] + [f"joint.{name}" for name in JOINTS]
KNEE, WAIST = 4, 6
SMALL = ["leg.hip", "leg.knee", "foot.toe"]
ACTIONS = ["action.hip", "action.knee", "action.toe"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE", 111)
    monkeypatch.setattr(recording, "_PIECE_BYTES", 1000)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    spec = f"""
    period = 0.02
    action.names = {JOINTS}
    observation = [
      {{name = "gravity", names = ["x", "y", "z"], range = [-1, 1]}},
      {{name = "joint", names = {JOINTS}, range = [-3.2, 3.2]}},
    ]
    """
    weights = {"w": np.eye(9, 6, -3, np.float32)}
    model = onnx_model(nodes_of("y = MatMul x w"), {"x": [1, 9]}, {"y": None}, weights)
    return imported(saved(model, tmp_path_factory.mktemp("robot") / "source.onnx"), spec=spec)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return amplifier(tmp_path_factory.mktemp("plain"), 1)


@pytest.fixture(scope="module")
def summing(tmp_path_factory):
    return amplifier(tmp_path_factory.mktemp("summing"), 1, remembers=True)


def written(path, rows, names=NAMES, digits="%.9g"):
    np.savetxt(path, rows, digits, ",", header=",".join(names), comments="")
    return path


def kinds(report):
    return [(each["element"], each["kind"]) for each in report["findings"]]


def standing():
    """Upright, with every joint swaying by 0.04 about zero."""
    rows = np.sin(np.arange(200)[:, None] * np.linspace(0.5, 0.9, 9)) * ([0.02] * 3 + [0.04] * 6)
    return rows - 0.97 * np.eye(9)[2]


def upset(cause, start):
    """One joint is in degrees. From `start` on, the others run to their end stops."""
    rows = standing()
    rows[:, cause] = np.degrees(rows[:, cause]) * (30 if cause == KNEE else 1)
    for delay, joint in enumerate(i for i in range(8, 2, -1) if i != cause):
        rows[start + delay :, joint] = 2.3 if delay else 0.1
    return rows


def test_the_joint_in_degrees_comes_before_its_consequences(tmp_path, robot, capsys):
    report = replay(robot, written(tmp_path / "log.csv", upset(KNEE, 10)))
    stuck = [(f"joint.{name}", "stuck") for name in ("wrist", "elbow", "waist", "ankle", "hip")]
    assert kinds(report) == [("joint.knee", "unit"), *stuck]
    assert list(report["findings"][0]) == ["element", "kind", "detail", "row"]
    show_replay(report)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert lines[0].startswith("joint.knee: unit")
    assert lines[1:3] == [
        "joint.wrist: stuck: stays at 0.1 for 190 rows (row 11)",
        "  and 4 like it: 'joint.elbow', 'joint.waist', 'joint.ankle' and 1 more",
    ]
    assert lines[3].startswith("6 findings. The likeliest cause is first")


@pytest.mark.parametrize("cause", [KNEE, WAIST])
def test_against_a_reference_only_the_first_offender_is_blamed_on_a_unit(tmp_path, robot, cause):
    log, good = written(tmp_path / "log", upset(cause, 10)), written(tmp_path / "good", standing())
    first, *rest = kinds(replay(robot, log, reference=good))
    assert first == (NAMES[cause], "unit")
    assert {kind for _, kind in rest} == {"outside", "stuck"}
    assert not [name for name, _ in rest if name.startswith("gravity")]


def test_an_offset_elsewhere_does_not_hide_a_unit(tmp_path, robot):
    good, rows = written(tmp_path / "good", standing()), upset(WAIST, 10)
    rows[:, 2] += 0.3
    found = kinds(replay(robot, written(tmp_path / "log", rows), reference=good))
    assert found[:2] == [("joint.waist", "unit"), ("gravity.z", "outside")]


def test_joints_that_changed_places_are_not_blamed_on_a_unit(tmp_path, robot):
    rows = standing() / 10 + [0, 0, -0.8, 0.01, 0.6, -0.3, 1, -1, 0.2]
    good = written(tmp_path / "good", rows)
    log = written(tmp_path / "log", np.c_[rows[:, :3], np.roll(rows[:, 3:], -1, 1)])
    found = kinds(replay(robot, log, reference=good))
    assert ("joint.hip", "outside") in found  # though it is about 57 times as large
    assert ("joint.hip", "unit") not in found


def test_two_units_that_upset_nothing_are_both_named_given_a_reference(tmp_path, robot):
    rows = standing()
    rows[:3, KNEE] = 0
    good = written(tmp_path / "good", rows)
    rows[:, [KNEE, WAIST]] *= 57.3
    log = written(tmp_path / "log", rows)
    assert kinds(replay(robot, log)) == []
    found = kinds(replay(robot, log, reference=good))
    assert found == [("joint.waist", "unit"), ("joint.knee", "unit")]


@pytest.mark.parametrize(
    ("small", "expected"), [([], []), ([KNEE], [("joint.knee", "unit")])], ids=["none", "knee"]
)
def test_a_small_joint_among_lively_ones_is_suspect_but_upright_gravity_is_not(
    tmp_path, robot, small, expected
):
    rows = standing() * ([1] * 3 + [50] * 6)
    rows[:, small] /= 57.3
    assert kinds(replay(robot, written(tmp_path / "log", rows))) == expected


def test_nothing_is_found_in_a_log_that_is_like_the_reference(tmp_path, robot):
    rows = standing() * ([1] * 3 + [50] * 6)
    rows[:, KNEE] /= 57.3
    rows[:, 0], rows[100:, 1], rows[50, 3] = 0.5, 0.01, 1e4
    log = written(tmp_path / "log", rows)
    assert {kind for _, kind in kinds(replay(robot, log))} == {
        "stuck",
        "outside",
        "unit",
        "runaway",
    }
    assert kinds(replay(robot, log, reference=log)) == []


def test_a_reference_inside_the_contract_does_not_widen_it(tmp_path, robot):
    rows = standing()
    rows[:, KNEE] *= 79
    good = written(tmp_path / "good", rows)
    rows[7, KNEE] = 5
    found = kinds(replay(robot, written(tmp_path / "log", rows), reference=good))
    assert found == [("joint.knee", "outside")]


def test_a_dead_sensor_comes_before_what_follows_and_a_constant_command_after(tmp_path, plain):
    rows = normal(200, 3)
    rows[:, 1:], rows[20, 0] = 0, np.nan
    assert kinds(replay(plain, written(tmp_path / "log", rows, SMALL))) == [
        ("leg.knee", "stuck"),
        ("leg.hip", "non_finite"),
        ("foot.toe", "stuck"),
    ]


def timed(path, policy, times, hold=1, column="time"):
    """The log of a controller that runs the policy on one row in `hold`."""
    rows = normal(len(times), 3)
    actions = np.repeat(episode(policy, rows[::hold]), hold, 0)
    return written(path, np.c_[times, rows, actions], [column, *SMALL, *ACTIONS], "%.17g")


CLOCKS = [("time", 1), ("Time (ms)", 1e3), ("t_us", 1e6), ("timestamp", 1e3), ("%time", 1e9)]


@pytest.mark.parametrize(("column", "per_second"), CLOCKS)
@pytest.mark.parametrize("which", ["plain", "summing"])
def test_a_log_that_is_faster_than_the_policy_is_told_so(
    tmp_path, request, which, column, per_second
):
    policy, ticks = request.getfixturevalue(which), np.arange(200) * per_second
    report = replay(policy, timed(tmp_path / "log", policy, ticks * 0.002, 10, column))
    assert kinds(report) == [(column.lstrip("%"), "period")]
    assert "0.002 s apart, but the policy's period is 0.02 s" in str(report)
    assert "(one in 10)" in str(report)
    assert kinds(replay(policy, timed(tmp_path / "log", policy, ticks * 0.02, 1, column))) == []


@pytest.mark.parametrize(
    "times",
    [
        np.arange(200),
        np.arange(200) % 30 * 0.02,
        np.arange(200) * 0.02 + 60 * (np.arange(200) > 99),
        np.round(np.arange(200) * 0.02 / 0.015) * 0.015,
        np.arange(200) * 2e-5,
        np.zeros(200),
    ],
    ids=["a counter", "episodes", "a pause", "a coarse clock", "unpaced", "no clock"],
)
def test_times_that_say_nothing_against_the_period(tmp_path, summing, times):
    assert kinds(replay(summing, timed(tmp_path / "log", summing, times))) == []


def test_times_that_are_no_numbers_are_ignored(tmp_path, summing):
    log = tmp_path / "log"
    log.write_text(
        f"time,{','.join(SMALL)}\n"
        + "".join(f"9:00:{i},{i % 3 - 1},{i % 3 - 1},{i % 3 - 1}\n" for i in range(50))
    )
    assert kinds(replay(summing, log)) == []


def test_missing_rows_matter_only_to_a_policy_with_memory(tmp_path, plain, summing):
    np.savez(log := tmp_path / "log.npz", obs=normal(50, 3), time=np.arange(50) * 0.1)
    assert kinds(replay(plain, log)) == []
    assert kinds(replay(summing, log)) == [("time", "period")]


def test_a_fast_log_whose_actions_agree_shows_a_fast_controller(tmp_path, summing):
    report = replay(summing, timed(tmp_path / "log", summing, np.arange(200) * 0.002))
    assert kinds(report) == [("time", "period")]
    assert "the controller ran it at that pace" in str(report)


def test_rounding_that_grows_through_the_memory_is_told_from_a_wrong_action(tmp_path):
    nodes = nodes_of("more = Mul sum_in gain", "mixed = Add more x", "sum_out = Tanh mixed")
    inputs = {"x": [1, 3], "sum_in": [1, 3]}
    model = onnx_model(nodes, inputs, {"sum_out": None}, {"gain": np.float32(1.3)})
    policy = imported(saved(model, tmp_path / "source.onnx"))
    # A controller that balances the memory on its unstable point, where any error grows.
    runner, rows, actions = Runner(policy), [], [np.zeros(3, np.float32)]
    for wanted in normal(100, 3) * np.float32(0.1):
        rows.append(wanted - np.float32(1.3) * actions[-1])
        actions.append(runner.step(rows[-1]).copy())
    table = np.c_[rows, actions[1:]]
    names = [f"{stem}_{i}" for stem in ("obs", "action") for i in range(3)]

    assert kinds(replay(policy, written(tmp_path / "log", table, names))) == []
    report = replay(policy, written(tmp_path / "log", table, names, "%.6f"))
    assert kinds(report) == [("policy", "drift")]
    assert 20 < report["findings"][0]["row"] < 60  # 1.3 ** 38 takes 5e-7 to 0.01
    assert "%.9g" in str(report)
    table[60:, 4] += 0.5
    assert kinds(replay(policy, written(tmp_path / "log", table, names))) == [
        ("action.1", "differs")
    ]


def recorded(path, policy, steps=1, **options):
    runner = Runner(policy, record_steps=steps, **options)
    for row in normal(steps, policy.contract.observation_size) * 0.3:
        runner.step(row)
    runner.dump(path)
    return path


def with_clock(monkeypatch, seconds_per_step):
    """Recordings then read as if their loop had that pace, with missed deadlines and a pause."""
    read_pieces = recording.read_pieces

    def retimed(file, header):
        for records in read_pieces(file, header):
            steps = records["step"].astype(float)
            records["time_ns"] = 1e9 * (seconds_per_step * (steps + steps // 4) + 5 * (steps > 100))
            yield records

    monkeypatch.setattr(recording, "read_pieces", retimed)


@pytest.mark.parametrize(
    ("control_period", "pace", "words"),
    [
        (None, 0.002, "every 0.002 s, but its period is 0.02 s"),
        (0.002, 0.005, "stepped every 0.005 s, and the runner expected 0.002 s"),
        (None, 0.02, None),
        (0.002, 0.002, None),
        (None, 5e-5, None),
        (0.002, 1e-4, None),
    ],
)
def test_a_recording_shows_a_loop_at_another_pace_than_the_runner_was_told(
    tmp_path, plain, monkeypatch, control_period, pace, words
):
    log = recorded(tmp_path / "log", plain, 500, control_period=control_period)
    with_clock(monkeypatch, pace)
    report = replay(plain, log)
    assert kinds(report) == [("runner", "period")] * bool(words)
    assert not words or (words in str(report) and "simulation" in str(report))
    assert kinds(replay(plain, log, reference=log)) == []


def test_a_reference_from_the_same_loop_does_not_excuse_a_forgotten_control_period(
    tmp_path, plain, monkeypatch
):
    good = recorded(tmp_path / "good", plain, 500, control_period=0.002)
    log = recorded(tmp_path / "log", plain, 500)
    with_clock(monkeypatch, 0.002)
    assert ("runner", "period") in kinds(replay(plain, log, reference=good))


MINE = JOINTS[::-1]
OWN_TERMS = ["gravity", *(f"joint.{name}" for name in MINE)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"action_names": MINE}, "'hip' where they have 'wrist'"),
        ({"action_names": MINE, "observation_names": ["joint", "gravity"]}, "'hip' where"),
        ({"observation_names": OWN_TERMS}, "'wrist' where they have 'hip'"),
        ({"action_names": MINE, "observation_names": OWN_TERMS}, None),
        ({}, None),
    ],
)
def test_a_term_in_another_order_than_the_actions(tmp_path, robot, options, words):
    log = recorded(tmp_path / "log", robot, 10, **options)
    report = replay(robot, log)
    assert [each for each in kinds(report) if each[1] != "unit"] == [("joint", "order")] * bool(
        words
    )
    assert not words or words in str(report)
    assert kinds(replay(robot, log, reference=log)) == []


@pytest.fixture(scope="module")
def files(tmp_path_factory, plain):
    from agents import uneven_agent

    from td3_train import export

    folder, agent = tmp_path_factory.mktemp("kinds"), uneven_agent()
    for name in ("policy.onnx", "policy.h", "policy.pt"):
        export(agent, folder / name)
    recorded(folder / "steps.td3rec", plain)
    written(folder / "log.csv", normal(3, 3), SMALL)
    np.save(folder / "log.npy", normal(3, 3))
    np.savez(folder / "log.npz", obs=normal(3, 3))
    (folder / "old.pth").write_bytes(pickle.dumps({}, 2))
    shutil.copy(STORED / "run/best.safetensors", folder)
    save_file({"weight": normal(3, 3)}, folder / "other.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("steps.td3rec", "a recording, not a policy file.*td3 replay POLICY LOG"),
        ("log.csv", "text, not a policy file.*td3 replay POLICY LOG"),
        ("log.npy", "a NumPy file, not a policy file"),
        ("log.npz", "a NumPy file, not a policy file"),
        ("policy.h", "a C header of td3's.*the .onnx file"),
        ("best.safetensors", "a checkpoint of td3's.*td3 export"),
        ("other.safetensors", "a safetensors checkpoint.*td3 import .*other.safetensors"),
        ("old.pth", "a pickle.*td3 import"),
    ],
)
def test_another_kind_of_file_in_place_of_a_policy_is_named(files, name, words):
    with pytest.raises(PolicyError, match=words):
        Policy(files / name)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("policy.onnx", "an ONNX policy"),
        ("policy.pt", "a TorchScript policy or a checkpoint"),
        ("policy.h", "a C header of td3's"),
        ("best.safetensors", "a checkpoint of td3's"),
    ],
)
def test_a_policy_in_place_of_a_log_is_named(files, plain, name, words):
    with pytest.raises(UsageError, match=f"{name}: this is {words}, not a log"):
        replay(plain, files / name)
    with pytest.raises(UsageError, match=f"{name}: this is {words}, not a log"):
        replay(plain, files / "log.csv", reference=files / name)
