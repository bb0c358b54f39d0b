"""A simulated walk of the G1 as a bag, replayed with no mapping."""

from dataclasses import replace

import numpy as np
import pytest
from bags import header, joint_state, quaternion, vector, walk, write_bag
from graphs import episode
from robots import walker


@pytest.fixture(scope="module")
def g1(policies, tmp_path_factory):
    policy = walker("gym", tmp_path_factory.mktemp("g1"))  # an LSTM, with a gait's clock
    return policy, *walk("gym", policy, 4)


def with_imus(events, change):
    return [(t, topic, change(m) if "imu" in topic else m) for t, topic, m in events]


@pytest.mark.parametrize(
    "form",
    [
        *("mcap", "mcap file", "mcap message", "sqlite3", "sqlite3 file", "sqlite3 message"),
        *("bare zstd", "bare lz4", "bare unchunked", "ros1", "ros1 bz2", "ros1 lz4"),
    ],
)
def test_a_walk_replays_with_the_controllers_own_actions(g1, replay, tmp_path, form):
    policy, events, observations = g1
    report = replay(policy.path, write_bag(tmp_path / "walk", events, form))
    assert (report["found"], report["rows"], report["compared_actions"]) == ([], 200, 12)
    assert report["topics"]["projected_gravity"] == ["/imu/data"]
    assert report["largest_difference"] < 1e-4
    np.testing.assert_allclose(report["actions"], episode(policy, observations), atol=1e-4)


def test_a_gyro_in_degrees_is_the_first_finding(g1, replay, tmp_path):
    def in_degrees(imu):
        rates = imu.angular_velocity
        return replace(imu, angular_velocity=vector(np.degrees([rates.x, rates.y, rates.z])))

    report = replay(g1[0].path, write_bag(tmp_path / "walk", with_imus(g1[1], in_degrees)))
    assert report["found"][0] == ("base_ang_vel", "unit")
    assert "degrees for radians" in report["findings"][0]["detail"]


@pytest.mark.parametrize(
    ("as_wxyz", "words"),
    [
        (lambda q: (q.z, q.w, q.x, q.y), "w first where it should be last"),
        (lambda q: (q.x, q.y, q.z, q.w), "w last where it should be first"),
        (lambda q: (q.w, -q.x, -q.y, -q.z), "is inverted"),
    ],
)
def test_a_quaternion_in_the_wrong_order_is_the_first_finding(g1, replay, tmp_path, as_wxyz, words):
    events = with_imus(g1[1], lambda m: replace(m, orientation=quaternion(*as_wxyz(m.orientation))))
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events))
    assert report["found"][0] == ("projected_gravity", "order")
    assert words in report["findings"][0]["detail"]
    assert ("base_ang_vel", "unit") not in report["found"]


def test_a_gap_in_one_sensor_is_stale_and_has_no_action(g1, replay, tmp_path):
    events = [each for each in g1[1] if not ("imu" in each[1] and 2.001 < each[0] < 3.301)]
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events), "--max-age", 0.05)
    assert report["found"][:2] == [("base_ang_vel", "stale"), ("projected_gravity", "stale")]
    assert {kind for _, kind in report["found"]} == {"stale", "differs"}
    assert np.flatnonzero(np.isnan(report["actions"][:, 0])).tolist() == list(range(103, 166))


def test_a_command_to_another_joint_differs(g1, replay, tmp_path):
    def swapped(sent):
        return replace(sent, name=[sent.name[1], sent.name[0], *sent.name[2:]])

    events = [(t, n, swapped(m) if "commands" in n else m) for t, n, m in g1[1]]
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events))
    assert sorted(report["found"]) == sorted(
        (n, "differs") for n in g1[0].contract.action_names[-2:]
    )


def test_commands_that_a_fast_loop_repeats_are_compared_once_a_period(g1, replay, tmp_path):
    sent = [each for each in g1[1] if "commands" in each[1]]
    repeats = [
        (time + later, topic, joint_state(time + later, each.name, each.position))
        for time, topic, each in sent
        for later in np.arange(1, 10) * 0.002
    ]
    events = sorted(g1[1] + repeats, key=lambda each: each[0])
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events))
    assert (report["found"], report["rows"], report["largest_difference"] < 1e-4) == ([], 200, True)


def test_a_command_may_come_in_parts_or_be_lost_or_late(g1, replay, tmp_path):
    def parts(time, topic, each):
        if "commands" not in topic:
            return [(time + 3e-4, topic, each)]
        halves = [slice(6), slice(6, 12)] if round(time * 50) != 120 else []
        return [
            (
                time + 5e-3 + i * 1e-4,
                f"/leg{i}/commands",
                joint_state(time, each.name[at], each.position[at]),
            )
            for i, at in enumerate(halves)
        ]

    events = [part for each in g1[1] for part in parts(*each)]
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events), "--tolerance", 0.05)
    assert (report["found"], len(report["topics"]["action"])) == ([], 2)
    assert report["rows"] == 1 + 200  # the first is from before the first command


def test_it_says_so_if_no_command_was_compared(g1, replay, tmp_path):
    events = [each for each in g1[1] if "commands" not in each[1] or each[0] < 0.9]
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events))
    assert (report["found"], report["largest_difference"]) == (
        [("/joint_commands", "left_out")],
        None,
    )


def test_commands_at_another_pace_are_not_called_wrong(g1, replay, tmp_path):
    events = [(time * 1.5, topic, each) for time, topic, each in g1[1] if topic != "/cmd_vel"]
    events = [(time, topic, replace(each, header=header(time))) for time, topic, each in events]
    report = replay(g1[0].path, write_bag(tmp_path / "walk", events))
    assert report["found"] == [("/joint_commands", "period")]


@pytest.mark.parametrize(
    "form", ["mcap", "sqlite3", "bare zstd", "bare lz4", "bare unchunked", "ros1", "ros1 lz4"]
)
def test_a_bag_that_is_cut_off_is_read_up_to_the_cut(g1, replay, tmp_path, form):
    policy, events, observations = g1
    bag = write_bag(tmp_path / "walk", events, form)
    file = next(bag.glob("walk*")) if bag.is_dir() else bag
    (bag / "metadata.yaml").unlink() if bag.is_dir() else None
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    report = replay(policy.path, bag)
    assert (report["found"], 110 < report["rows"] < 160) == ([("bag", "left_out")], True)
    expected = episode(policy, observations[: report["rows"]])
    np.testing.assert_allclose(report["actions"], expected, atol=1e-4)
