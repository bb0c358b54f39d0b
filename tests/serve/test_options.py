"""Python's side of the runner's options. cpp/tests has the guard's rules in full."""

import json
import threading

import numpy as np
import pytest
from graphs import amplifier
from programs import td3

from td3_serve import Client, Policy, PolicyError, Runner, StepError, StepWarning, realtime
from td3_serve.server import Server

ORDER = {
    "observation_names": ["foot", "leg.knee", "leg.hip"],
    "action_names": ["knee", "toe", "hip"],
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return amplifier(tmp_path_factory.mktemp("amplifier"), 10)


@pytest.fixture(params=["native", "onnxruntime", "client"])
def make(request, policy):
    if request.param != "client":
        yield lambda **options: Runner(Policy(policy.path, request.param), **options)
        return
    with Server(policy, "tcp://127.0.0.1:0") as server:
        yield lambda **options: Client(server.urls[0], 30, **options)


def test_arrays_and_terms_are_in_the_callers_order(make):
    runner = make(**ORDER)
    for observation in (
        [3, 2, 1],
        {"leg": [2, 1], "foot": 3},
        {"leg.hip": 1, "foot": 3, "leg.knee": 2},
    ):
        assert runner.step(observation).tolist() == [20, 30, 10]
    assert runner.extras["stiffness"].tolist() == [20, 30, 10]
    assert runner.observation_names == ["foot.toe", "leg.knee", "leg.hip"]
    with pytest.raises(StepError, match=r"0 \('foot\.toe'\)"):
        runner.step([np.nan, 0, 0])
    with pytest.raises(ValueError, match="no action 'heel'"):
        make(action_names=["knee", "heel", "hip"])


def test_limit_blend_and_period_work_behind_every_back_end(make):
    limits = {"hip": 100, "knee": 1, "toe": 100}
    runner = make(max_change=limits, action_high=8, blend_time=0.04, control_period=0.01, **ORDER)
    runner.reset({"hip": 4, "knee": 0, "toe": 0})
    actions = [runner.step([gain, 1, 1]).tolist() for gain in (0.4, 9, 0, 9)]
    assert actions == [[1, 1, 5], [2, 2, 6], [3, 0, 7], [4, 0, 8]]
    assert runner.status.warnings == StepWarning.action_clipped | StepWarning.change_limited
    assert runner.counters[:4] == (4, 2, 0, 0)


def test_terms_are_written_in_place(policy):
    runner = Runner(policy)
    whole, leg, foot = (runner.observation(name) for name in (None, "leg", "foot"))
    leg[:] = 1, 2
    with pytest.raises(StepError, match=r"foot\.toe"):
        runner.step(whole)
    foot[:] = 3
    assert runner.step(whole).tolist() == [10, 20, 30]
    del runner
    assert whole.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_change": {"hip": -1}}, "max_change"),
        ({"max_change": {"hipp": 1}}, "Did you mean 'hip'"),
        ({"max_change": []}, "empty"),
        ({"action_names": []}, "empty"),
        ({"action_names": "hip"}, "cannot be"),
        ({"action_names": {"hip", "knee", "toe"}}, "a set does not"),
        ({"fallback": "hold", "hold_steps": "3"}, "not '3'"),
        ({"record_steps": -1}, "cannot be -1"),
        ({"control_period": 0.003}, "whole multiple"),
    ],
)
def test_an_option_that_does_not_fit_is_a_value_error(policy, options, words):
    with pytest.raises(ValueError, match=words):
        Runner(policy, **options)


@pytest.mark.parametrize("pose", [[0, 0], [0, np.nan, 0], 0])
def test_a_bad_pose_resets_nothing(policy, pose):
    runner = Runner(policy, "safe")
    runner.step([np.nan] * 3)
    with pytest.raises(ValueError, match="3 finite numbers"):
        runner.reset(pose)
    assert runner.status.latched


def test_swaps_from_another_thread_across_back_ends(tmp_path, policy, policy_file):
    other = Policy(amplifier(tmp_path, 2).path, "onnxruntime")
    runner = Runner(policy)
    stiffness = runner.extras["stiffness"]

    def swap():
        for i in range(200):
            runner.swap([policy, other][i % 2])

    thread = threading.Thread(target=swap)
    thread.start()
    while thread.is_alive():
        assert runner.step([1, 2, 3]).tolist() in ([10, 20, 30], [2, 4, 6])
    with pytest.raises(PolicyError, match="1 actions"):
        runner.swap(policy_file)
    assert runner.step([1, 2, 3]).tolist() == stiffness.tolist() == [2, 4, 6]
    assert runner.policy is other


def test_an_observation_from_the_future_is_stale(policy):
    with pytest.raises(StepError, match="max_age"):
        Runner(policy, max_age=0.01).step([0, 0, 0], age=-5)


def test_real_time_helpers_say_why_they_failed():
    with pytest.raises(realtime.RealTimeError, match="processor 1000 does not exist"):
        realtime.set_affinity([1000])
    with pytest.raises(ValueError, match="period"):
        realtime.FixedRate(0)


def test_bench_at_a_rate_reports_jitter_and_what_it_was_granted(policy_file):
    report = json.loads(td3("bench", policy_file, "--rate", 1000, "--steps", 40, "--json").stdout)
    assert (report["steps"], report["rate_hz"]) == (40, 1000)
    assert 0 < report["jitter"]["median_us"] <= report["jitter"]["max_us"]
    assert report["real_time"]["affinity"] == "ok"
