"""`td3 export -o policy.pt`, in plain torch."""

import numpy as np
import pytest
import torch
from agents import small_agent
from every_step import every_function
from graphs import imported, nodes_of, normal, onnx_model, plain_session, saved
from gymnasium.spaces import Box
from real_policies import FOLDER, import_real

from td3_serve import Fault, Policy, PolicyError, Runner, _core
from td3_serve._runtime.backends import torchscript_archive as archive
from td3_serve._shared.errors import UsageError
from td3_train import export

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*mjlab")


def policy_of(folder, *lines, shape=(1, 6), opset=13, **constants):
    model = onnx_model(nodes_of(*lines), {"x": shape}, {"y": None}, constants, opset)
    return imported(saved(model, folder / "m.onnx"))


def script_of(policy):
    return torch.jit.load(export(policy.path, policy.path.with_suffix(".pt")))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_a_batch_agrees_with_onnx_runtime(policy, rows, tolerance):
    script, session = script_of(policy), plain_session(policy.path)
    inputs = {"obs": rows}
    if policy.contract.state_size:
        inputs["state_in"] = normal(len(rows), policy.contract.state_size) / 10
    alone = [
        session.run(None, {name: each[[i]] for name, each in inputs.items()})
        for i in range(len(rows))
    ]
    action, *state = as_tuple(script(*map(torch.tensor, inputs.values())))
    expected, *expected_state = map(np.concatenate, zip(*alone, strict=True))
    assert action.shape == expected.shape
    assert (np.abs(action.numpy() - expected) <= tolerance).all()
    np.testing.assert_allclose([each.numpy() for each in state], expected_state, atol=1e-4)

    # All of it moves with the module, as to a GPU: a tensor left on the CPU would be an error.
    moved = script.to("meta")(*(torch.tensor(each, device="meta") for each in inputs.values()))
    assert as_tuple(moved)[0].is_meta


@pytest.mark.parametrize(
    "name", sorted(file.name for kind in ("onnx", "pth") for file in FOLDER.glob(f"*.{kind}"))
)
def test_every_real_policy_exports_and_takes_batches(policies, tmp_path, name):
    policy = Policy(import_real(policies / name, tmp_path / "p.onnx"))
    contract = policy.contract
    assert_a_batch_agrees_with_onnx_runtime(policy, contract.check_observations, contract.tolerance)


def test_every_function_and_every_kind_of_step_is_the_runners(tmp_path):
    policy, rows = imported(saved(every_function(), tmp_path / "m.onnx")), normal(20, 9)
    np.testing.assert_allclose(
        script_of(policy)(torch.tensor(rows)), policy(rows), rtol=2e-5, atol=2e-6
    )


CONSTANTS = {
    "w": normal(3, 4),
    "left": normal(5, 2),
    "row": normal(1, 6),
    "table": normal(6, 2),
    "two_by_three": np.array([2, 3]),
    **{name: np.array([n]) for name, n in {"last": -1, "front": -9, "one": 1}.items()},
}


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param(["y = Identity x"], id="no step"),
        pytest.param([("y = Concat row x row", {"axis": 1})], id="constants among the copied"),
        pytest.param(["y = Slice x last front one last"], id="backwards"),
        pytest.param(["m = Reshape x two_by_three", "y = MatMul m w"], id="dense on rows"),
        pytest.param(
            ["m = Reshape x two_by_three", "y = MatMul left m"], id="constant on the left"
        ),
        pytest.param([("i = ArgMax x", {"axis": 1}), "y = Gather table i"], id="look-up"),
        pytest.param(["total = ReduceSum x", "y = Mul x total"], id="sum of the whole input"),
    ],
)
def test_the_rows_of_a_batch_stay_apart(tmp_path, lines):
    policy = policy_of(tmp_path, *lines, **CONSTANTS)
    assert_a_batch_agrees_with_onnx_runtime(policy, normal(7, 6), 1e-5)
    script, rows = script_of(policy), torch.tensor(normal(2, 3, 6))
    torch.testing.assert_close(script(rows)[1, 2], script(rows[1, 2]))
    assert script(rows[0, :0]).shape == (0, policy.contract.action_size)
    script(rows).zero_()
    assert rows.all()  # the action is no view of the observation


def test_an_index_outside_its_table_is_a_fault(tmp_path):
    lines = ("i = Cast x", {"to": 7}), "y = Gather table i"
    policy = policy_of(tmp_path, *lines, shape=(1, 1), table=normal(9, 2))
    runner = Runner(Policy(export(policy.path, tmp_path / "p.pt")), "hold")
    np.testing.assert_array_equal(runner.step([-1]), normal(9, 2)[-1])
    for outside in (9, -10, 1e30):
        runner.step([outside])
        assert runner.status.fault == Fault.non_finite_action


@pytest.mark.parametrize("shape", [(1,), (1, 1), (4, 1), (1, 5), (1, 8), (1, 4, 1), (1, 0)])
def test_an_observation_of_another_size_is_an_error(tmp_path, shape):
    agent = small_agent(Box(-9, 9, (4,)), normalize_observations=True)
    script = torch.jit.load(export(agent, tmp_path / "p.pt"))
    with pytest.raises(torch.jit.Error, match="last dimension of obs must be 4"):
        script(torch.ones(shape))


@pytest.mark.parametrize("shape", [(2, 1), (2, 9), (1, 8), (8,)])
def test_a_state_of_another_size_is_an_error(memory_file, tmp_path, shape):
    script = torch.jit.load(export(memory_file, tmp_path / "p.pt"))
    assert script(torch.ones(2, 2), torch.ones(2, 8))[1].shape == (2, 8)
    with pytest.raises(torch.jit.Error, match="state_in must"):
        script(torch.ones(2, 2), torch.ones(shape))


@pytest.mark.filterwarnings("ignore:.*Hardmax")
def test_an_operator_that_is_not_native_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"Hardmax.*Export to \.onnx"):
        script_of(policy_of(tmp_path, "y = Hardmax x"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"ops.prim.RaiseException", b"ops.aten.save"),
        (b"    if ", b"    while "),
        (b"      pass", b"      ops = self"),
    ],
)
def test_the_size_check_admits_no_other_code(policy_file, tmp_path, old, new):
    entries = archive.unpack(export(policy_file, tmp_path / "p.pt").read_bytes())
    assert old in entries["code/__torch__.py"]
    entries["code/__torch__.py"] = entries["code/__torch__.py"].replace(old, new)
    contract = {key: value.decode() for key, value in archive.metadata(entries).items()}
    checksum = _core.checksum(archive.canonical_form(entries), contract)
    (tmp_path / "p.pt").write_bytes(
        archive.pack(entries | {"extra/td3.checksum": checksum.encode()})
    )
    with pytest.raises(PolicyError, match="runs no code"):
        Policy(tmp_path / "p.pt")
