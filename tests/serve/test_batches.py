"""`policy(batch)` over several threads."""

import sys
import threading

import numpy as np
import pytest
from graphs import episode, imported, nodes_of, normal, onnx_model, plain_actions, saved
from programs import output_of

from td3_serve import Policy, instruction_sets


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    nodes = nodes_of("s = MatMul x u", "h = Relu s", "t = MatMul h v", "y = Tanh t")
    weights = {"u": normal(9, 300), "v": normal(300, 300) / 50}
    model = onnx_model(nodes, {"x": [1, 9]}, {"y": None}, weights)
    return saved(model, tmp_path_factory.mktemp("wide") / "wide.onnx")


@pytest.mark.parametrize("threads", [None, 1, 2, 7])
def test_the_actions_do_not_depend_on_the_threads(wide, threads):
    policy, rows = Policy(wide, threads=threads), normal(500, 9)
    expected = episode(policy, rows)
    for count in (0, 1, 17, 17, 17, 500, 499):  # a repeated call brings helpers in
        np.testing.assert_array_equal(policy(rows[:count]), expected[:count])


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_threads_must_be_a_count(wide, threads):
    with pytest.raises(ValueError, match="threads must be from 1"):
        Policy(wide, threads=threads)


def test_other_threads_run_meanwhile(wide):
    policy, rows, wanted, ran = Policy(wide, threads=1), normal(2000, 9), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(wanted.wait()))
    other.start()
    actions, none = np.empty((2000, 300), np.float32), np.empty((2000, 0), np.float32)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the lock changes hands only where a call gives it up
    try:
        wanted.set()
        for _ in range(1000):
            policy._batcher.run(rows, none, actions, none, False)  # NumPy may give it up too
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_fork_right_after_a_batch_works_and_no_thread_stays(wide):
    script = """
import os, sys, time, numpy as np
from td3_serve import Policy, instruction_sets
policy, rows = Policy(sys.argv[1], threads=2), np.ones((500, 9), np.float32)
threads = lambda: len(os.listdir("/proc/self/task"))
before = threads()
for _ in range(20):
    expected = policy(rows)
    if os.fork() == 0:
        os._exit(int(not np.array_equal(policy(rows), expected)))
    assert os.wait()[1] == 0
while threads() > before:
    time.sleep(0.01)
print("ok")
"""
    assert output_of(sys.executable, "-W", "ignore", "-c", script, wide) == "ok\n"


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("filters", "side"), [(1, 4), (5, 7), (16, 11), (33, 9), (70, 13)])
def test_windows_that_are_read_in_place_give_the_convolution(
    tmp_path, instruction_set, filters, side
):
    nodes = nodes_of(("c = Conv x w b", {"strides": [2, 1], "dilations": [1, 2]}), "y = Relu c")
    weights = {"w": np.float32(np.float16(normal(filters, 3, 2, 2))), "b": normal(filters)}
    model = onnx_model(nodes, {"x": [1, 3, side, side]}, {"y": None}, weights)
    path, rows = imported(saved(model, tmp_path / "m.onnx")).path, normal(7, 3 * side * side)
    for tolerance in (None, 1):
        policy = Policy(path, instruction_set=instruction_set, float16_tolerance=tolerance)
        assert policy._loaded.core.layers[0].startswith("Dense")
        np.testing.assert_allclose(policy(rows), plain_actions(path, rows), atol=1e-5)
        np.testing.assert_array_equal(policy(rows), episode(policy, rows))
