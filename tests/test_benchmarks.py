"""The benchmarks' own logic. Nothing here depends on how long anything takes."""

from pathlib import Path

import numpy as np
import pytest
from benchmarks.latency import networks, peers
from benchmarks.latency.race import Call, Condition, DisagreementError, expect_agreement, race
from benchmarks.scores import report
from benchmarks.scores.curves import Curve, Run, add, read


@pytest.fixture(params=["relu", "elu"])
def network(request, tmp_path):
    return networks.untrained([5, 32, 32, 3], request.param, "tanh", tmp_path / "n.onnx")


@pytest.mark.parametrize(
    "peer",
    [
        peers.onnx_runtime,
        peers.torchscript,
        peers.torch_eager,
        peers.numpy,
        peers.stable_baselines3,
    ],
)
def test_each_peer_computes_the_network(network, peer):
    rows, contestant = network.observations[:20], peer(network, np.zeros((1, 5), np.float32))
    expect_agreement("it", contestant, rows, network.reference(rows), 1e-5)
    with pytest.raises(DisagreementError, match="it is off by"):
        expect_agreement("it", contestant, rows, network.reference(rows) + 1e-3, 1e-4)


def test_a_contestant_that_gives_nan_does_not_agree():
    contestant = Call(np.zeros(1, np.float32), lambda: np.float32([np.nan]))
    with pytest.raises(DisagreementError):
        expect_agreement("it", contestant, np.zeros((1, 1)), np.zeros((1, 1)), 1)


def test_the_worst_case_leaves_no_weight_to_skip(tmp_path):
    network = networks.untrained([5, 32, 32, 3], "relu", "tanh", tmp_path / "n.onnx")
    assert network.weight_count() == 6 * 32 + 33 * 32 + 33 * 3
    assert network.weight_count(only_active=True) < 0.7 * network.weight_count()
    worst = network.all_active(tmp_path / "worst.onnx")
    assert worst.weight_count(only_active=True) == network.weight_count()


def test_all_get_the_same_rows_in_turns_and_the_warm_up_is_not_counted():
    log = []

    class Scripted:
        def __init__(self, name):
            self.name = name

        def time(self, rows, before):
            log.append((self.name, rows.tolist()))
            return [10**9] + [1000 * row for row in rows[1:]]

    figures = race({name: Scripted(name) for name in "ab"}, np.arange(6), Condition(2, 2, 1))
    assert sorted(log[:2]) == [("a", [0, 1, 2]), ("b", [0, 1, 2])]
    assert sorted(log[2:]) == [("a", [3, 4, 5]), ("b", [3, 4, 5])]
    assert (figures["a"]["median"], figures["b"]["max"]) == (3, 5)


def test_returns_are_compared_at_equal_steps():
    curves = {
        Run("td3", "Hopper-v5", s): Curve([0] * 9 + [100 * s] + [999] * 20, []) for s in (1, 3)
    }
    row = report.returns_table(curves, 100_000).splitlines()[-1]
    assert row.startswith("| Hopper-v5 | `td3` | 100, 300 | 200 ± 100 | 660 |")


def test_a_peer_is_timed_to_the_return_with_which_strong_ends(tmp_path):
    curves = {
        Run("strong", "Hopper-v5", 0): Curve([10, 900, 200], [5, 10, 15]),
        Run("strong", "Hopper-v5", 1): Curve([0, 300], [10, 20]),
        Run("SBX's A", "Hopper-v5", 0): Curve([199, 200, 500], [30, 60, 90]),
        Run("SBX's B", "Hopper-v5", 0): Curve([150, 50], [300, 600]),
    }
    for run, curve in curves.items():
        add(tmp_path / "record.csv", run, curve, tmp_path / "lock")
    assert report.race_table(read(tmp_path / "record.csv")).splitlines()[2:] == [
        "| Hopper-v5 | `strong` | 20,000 | 10 | 900 |",
        "| Hopper-v5 | SBX's B | 20,000 | 600 | 150 |",
        "| Hopper-v5 | SBX's A | 20,000 | 60 | 200 |",
    ]


def test_the_scores_page_says_what_the_record_holds():
    record = Path(__file__).parents[1] / "docs" / "scores.csv"
    page = record.with_suffix(".md").read_text()
    assert [table for table in report.tables(read(record)) if table not in page] == []
