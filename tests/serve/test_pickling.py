"""A policy can be sent to another process."""

import copy
import multiprocessing
import pickle
import shutil
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from graphs import amplifier, nodes_of, normal, onnx_model, saved

from td3_serve import FallbackWarning, Policy, PolicyError, Runner, instruction_sets
from td3_train import export


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy, copy.copy])
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "onnxruntime"},
        {"backend": "torchscript"},
        {"float16_tolerance": 0.1, "threads": 1},
        {"instruction_set": instruction_sets()[-1]},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_a_copy_is_the_same_policy_though_its_file_is_gone(
    memory_file, tmp_path, options, duplicate
):
    is_script = options.get("backend") == "torchscript"
    path = (
        export(memory_file, tmp_path / "p.pt")
        if is_script
        else shutil.copy(memory_file, tmp_path / "p.onnx")
    )
    policy, rows = Policy(path, **options), normal(5, 2)
    expected = policy(rows)
    policy.path.unlink()
    twin = duplicate(policy)
    for name in ("path", "backend", "instruction_set", "float16_tolerance", "check_error"):
        assert getattr(twin, name) == getattr(policy, name)
    np.testing.assert_array_equal(twin(rows)[0], expected[0])
    np.testing.assert_array_equal(Runner(twin).step(rows[0]), Runner(policy).step(rows[0]))


def test_a_worker_process_runs_the_policy_that_was_sent_not_the_file_as_it_is_now(tmp_path):
    policy = amplifier(tmp_path, 2)
    assert policy({"leg": [[1, 2]], "foot": [3]}).tolist() == [[2, 4, 6]]
    amplifier(tmp_path, 5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(policy, [[1, 2, 3]]).result().tolist() == [[2, 4, 6]]


def test_a_copy_does_not_warn_again(tmp_path):
    nodes = nodes_of(("y = Einsum x", {"equation": "ij->ij"}))
    with pytest.warns(FallbackWarning):
        policy = Policy(saved(onnx_model(nodes, {"x": [1, 2]}, {"y": None}), tmp_path / "p.onnx"))
    with warnings.catch_warnings(action="error"):
        assert pickled(policy).fallback_reason == policy.fallback_reason


def test_a_policy_that_was_damaged_on_the_way_is_refused(tmp_path):
    data = pickle.dumps(amplifier(tmp_path, 2))
    with pytest.raises(PolicyError, match="checksum"):
        pickle.loads(data.replace(b"knee", b"heel"))


def test_a_contract_pickles_and_a_runner_says_what_to_send(tmp_path):
    policy = amplifier(tmp_path, 2)
    twin = pickled(policy.contract)
    assert (twin.checksum, twin.action_names) == (policy.contract.checksum, ["hip", "knee", "toe"])
    with pytest.raises(TypeError, match="a Policy can be sent"):
        pickle.dumps(Runner(policy))
