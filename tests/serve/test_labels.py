"""Whatever has labels binds by name, in a step and in a batch."""

import sqlite3
import sys
from collections import namedtuple
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from graphs import amplifier, imported, nodes_of, normal, onnx_model, saved
from programs import output_of
from servers import PATIENCE, TCP

from td3_serve import Client, Fault, Policy, Runner, UsageError
from td3_serve.server import Server

# The policy's order is leg.hip, leg.knee, foot.toe. The right action is always 2, 4, 6.
SHUFFLED = {"foot.toe": 3.0, "leg.hip": 1.0, "leg.knee": 2.0}
Terms = namedtuple("Terms", "foot leg")
Leg = namedtuple("Leg", "knee hip")
Flat = namedtuple("Flat", "foot_toe leg_hip leg_knee")
LEVELS = pd.MultiIndex.from_tuples([name.split(".") for name in SHUFFLED])


def negation(folder, size, spec=None):
    model = onnx_model(nodes_of("y = Neg x"), {"x": [1, size]}, {"y": None})
    path = saved(model, folder / "bare.onnx")
    return imported(path, spec=spec) if spec else Policy(path)


def database_row():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute('select 3 as foot, 1 as "leg.hip", 2 as "leg.knee"').fetchone()


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return amplifier(tmp_path_factory.mktemp("labels"), 2)


@pytest.fixture(scope="module", params=["runner", "client", "another order"])
def runner(request, policy):
    if request.param == "client":
        with Server(policy, TCP) as server, Client(server.urls[0], PATIENCE) as client:
            yield client
    else:
        order = ["leg.knee", "foot", "leg.hip"] if request.param == "another order" else None
        yield Runner(policy, observation_names=order)


STEPS = {
    "namedtuple of elements": Flat(3.0, 1.0, 2.0),
    "nested namedtuples": Terms([3], Leg(2, 1)),
    "namedtuple in a dict": {"leg": Leg(2, 1), "foot": 3},
    "namedtuple in a list": [Flat(3, 1, 2)],
    "Series in two lists": [[pd.Series(SHUFFLED)]],
    "Series": pd.Series(SHUFFLED),
    "Series of objects": pd.Series(SHUFFLED, dtype=object),
    "nullable Series": pd.Series(SHUFFLED, dtype="Float64"),
    "Series in a dict": {"leg": pd.Series({"knee": 2, "hip": 1}), "foot": 3},
    "whole names in a term": {"leg": pd.Series({"leg.knee": 2, "leg.hip": 1}), "foot": 3},
    "MultiIndex": pd.Series([3, 1, 2], LEVELS),
    "DataFrame": pd.DataFrame([SHUFFLED], index=[7]),
    "DataFrame of one column": pd.Series(SHUFFLED).to_frame(),
    "structured array": pd.DataFrame([SHUFFLED]).to_records(index=False),
    "record": pd.DataFrame([SHUFFLED]).to_records(index=False)[0],
    "Arrow": pa.Table.from_pylist([SHUFFLED]),
    "database row": database_row(),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_step_binds_labels_by_name(runner, kind):
    for _ in range(2):  # the second time, the labels are known
        assert runner.step(STEPS[kind]).tolist() == [2, 4, 6]


def test_labels_may_change_their_order_from_step_to_step(runner):
    for seed in range(12):
        assert runner.step(pd.Series(SHUFFLED).sample(3, random_state=seed)).tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        (pd.Series([1, 2, 3], ["Leg.Hip", "leg.knee", "foot.toe"]), "Did you mean 'leg.hip'"),
        (namedtuple("Other", "a b c")(1, 2, 3), "no observation 'a'.*array by position"),
        (pd.Series([1, 2, 3], ["leg.hip", "leg.hip", "foot.toe"]), "'leg.hip' is given twice"),
        (pd.Series(SHUFFLED)[:2], "lacks 'leg.knee'"),
        (pd.DataFrame([SHUFFLED | {"time": 0}]), "no observation 'time'"),
        (pd.DataFrame([SHUFFLED] * 2), "has 2 elements instead of 1"),
        (pd.Series([3, 1, 2], [2, 0, 1]), "numbers out of order"),
        (pd.Series(SHUFFLED | {"leg.hip": "high"}), "'leg.hip' must hold real numbers"),
        ({"leg": namedtuple("Arm", "elbow wrist")(1, 2), "foot": 3}, "no observation 'leg.elbow'"),
    ],
    ids=range(9),
)
def test_labels_that_do_not_fit_are_refused(policy, observation, words):
    with pytest.raises(UsageError, match=words):
        Runner(policy).step(observation)


def test_a_missing_value_is_a_fault_of_its_own_element(policy):
    runner = Runner(policy, "hold")
    runner.step(pd.Series(SHUFFLED | {"foot.toe": None}, dtype="Float64"))
    assert (runner.status.fault, runner.status.element) == (Fault.non_finite_observation, 2)


def test_position_counts_where_one_side_has_no_names(policy, tmp_path):
    for series in (pd.Series([1, 2, 3]), pd.Series([9, 1, 2, 3])[1:]):
        assert Runner(policy).step(series).tolist() == [2, 4, 6]
    assert policy(pd.DataFrame([[1, 2, 3]])).tolist() == [[2, 4, 6]]
    bare = negation(tmp_path, 3)
    assert Runner(bare).step(pd.Series(SHUFFLED)).tolist() == [-3, -1, -2]
    assert bare([Flat(3, 1, 2)]).tolist() == bare(pd.DataFrame([SHUFFLED])).tolist()
    with pytest.raises(UsageError, match="have no names"):
        bare({"x": [[1, 2, 3]]})

    spec = 'observation = [{name = "gyro", size = 2}, {name = "height", size = 1}]'
    runner = Runner(negation(tmp_path, 3, spec))
    for gyro in (namedtuple("Vector", "x y")(1, 2), pd.Series({"gyro.1": 2, "gyro.0": 1})):
        assert runner.step({"height": 3, "gyro": gyro}).tolist() == [-1, -2, -3]


def test_a_namedtuple_may_stand_for_a_tuple_envs_observation(tmp_path):
    policy = negation(tmp_path, 3, 'observation = [{name = "0", size = 2}, {name = "1", size = 1}]')
    assert Runner(policy).step(Terms([1, 2], 3)).tolist() == [-1, -2, -3]
    assert policy({1: [3], 0: [[1, 2]]}).tolist() == [[-1, -2, -3]]


def test_options_and_the_pose_bind_by_name_too(policy):
    limits = pd.Series({"toe": 3, "hip": 1, "knee": 2})
    runner = Runner(policy, max_change=limits)
    runner.reset(namedtuple("Pose", "knee toe hip")(20, 30, 10))
    assert runner.step([0, 0, 0]).tolist() == [9, 18, 27]
    with pytest.raises(UsageError, match="names an action twice"):
        Runner(policy, max_change=pd.concat([limits, limits[:1]]))


def table(rows):
    return pd.DataFrame(rows[:, [2, 0, 1]], columns=list(SHUFFLED))


BATCHES = {
    "dict of terms": lambda rows: {"foot": rows[:, 2:], "leg": rows[:, :2]},
    "dict of lists": lambda rows: {"foot": rows[:, 2].tolist(), "leg": rows[:, :2].tolist()},
    "dict of tensors": lambda rows: {"foot": rows[:, 2], "leg": torch.tensor(rows[:, :2, None])},
    "nested dict": lambda rows: {"foot": rows[:, 2], "leg": Leg(rows[:, 1], rows[:, 0])},
    "dict of Series": lambda rows: dict(table(rows).items()),
    "namedtuple of terms": lambda rows: Terms(rows[:, 2], rows[:, :2].astype(float)),
    "DataFrame": table,
    "DataFrame of several types": lambda rows: table(rows).astype({"leg.hip": "Float64"}),
    "lists in cells": lambda rows: pd.DataFrame({"foot": rows[:, 2], "leg": list(rows[:, :2])}),
    "structured array": lambda rows: table(rows).to_records(index=False),
    "Arrow": lambda rows: pa.Table.from_pandas(table(rows)),
    "list of namedtuples": lambda rows: [Flat(c, a, b) for a, b, c in rows],
    "list of dicts": lambda rows: [{"foot": c, "leg": Leg(b, a)} for a, b, c in rows],
    "list of Series": lambda rows: [
        row.sample(3, random_state=i) for i, row in table(rows).iterrows()
    ],
}


@pytest.mark.parametrize("count", [1, 3, 5])
@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_binds_labels_by_name(policy, kind, count):
    rows = normal(count, 3)
    np.testing.assert_array_equal(policy(BATCHES[kind](rows)), 2 * rows)


def test_a_batch_of_terms_has_memory_and_may_be_empty(tmp_path):
    policy, rows = amplifier(tmp_path, 1, remembers=True), normal(4, 3)
    _, state = policy(table(rows))
    np.testing.assert_array_equal(policy(BATCHES["dict of terms"](rows), state)[0], 2 * rows)
    assert policy(table(rows[:0]))[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"leg": [1, 2], "foot": [3]}, r"'leg' has the shape \(2,\) instead of \(rows, 2\)"),
        ({"leg": np.ones((4, 2)), "foot": [3]}, r"'foot' has the shape \(1,\) instead of \(4, 1\)"),
        ({"leg": np.ones((2, 4)), "foot": np.ones(4)}, r"'leg' has the shape \(2, 4\)"),
        (SHUFFLED, "For one observation, use Runner.step"),
        (pd.Series(SHUFFLED), "For one observation, use Runner.step"),
        ({"leg": np.ones((4, 2))}, "lacks 'foot'"),
        ({}, "lacks 'leg', 'foot'"),
        ([Flat(3, 1, 2), [1, 2, 3]], "row 1 does not have the labels"),
        (table(normal(3, 3)).T, "transpose it"),
        (dict(table(normal(2, 3)).items()) | {"leg.hip": pd.Series([5, 6], [1, 0])}, "orders"),
    ],
    ids=range(10),
)
def test_a_batch_whose_terms_do_not_fit_is_refused(policy, batch, words):
    with pytest.raises(UsageError, match=words):
        policy(batch)


def test_labels_need_no_pandas(policy):
    program = (
        "import collections, sys, td3_serve; policy = td3_serve.Policy(sys.argv[1]);"
        "row = collections.namedtuple('Terms', 'foot leg')(3, [1, 2]);"
        "print(td3_serve.Runner(policy).step(row), policy([row]), 'pandas' in sys.modules)"
    )
    assert (
        output_of(sys.executable, "-c", program, policy.path) == "[2. 4. 6.] [[2. 4. 6.]] False\n"
    )
