"""Importing ONNX and TorchScript graphs."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from graphs import (
    episode,
    imported,
    nodes_of,
    normal,
    onnx_model,
    plain_actions,
    plain_session,
    saved,
)
from onnx import TensorProto, helper, numpy_helper
from programs import td3
from torch import nn

from td3_serve import FallbackWarning, Policy, PolicyError, Runner
from td3_serve._shared.errors import Td3Error, UsageError

W = normal(3, 2)
OBS = normal(12, 3)


def linear(**options):
    return onnx_model(nodes_of("y = MatMul x w"), {"x": [1, 3]}, {"y": [1, 2]}, {"w": W}, **options)


def with_memory(tmp_path):
    nodes = nodes_of("sum = Add total b", "y = Mul sum a", "echo = Identity dummy", "value = Neg y")
    inputs = {"b": [2], "dummy": [1], "total": [2], "a": [1]}
    return saved(
        onnx_model(nodes, inputs, dict.fromkeys(["value", "y", "sum", "echo"])), tmp_path / "m.onnx"
    )


def test_inputs_join_in_graph_order_and_a_dummy_state_is_dropped(tmp_path, capsys):
    policy = imported(with_memory(tmp_path), action_output="y", state=["dummy=echo", "total=sum"])
    assert episode(policy, [[1, 2, 10], [1, 2, 100]]).tolist() == [[10, 20], [200, 400]]
    assert Runner(policy).step({"a": 3, "b": [1, 2]}).tolist() == [3, 6]
    assert policy.contract.state_size == 2
    assert "Dropped the outputs 'value', 'echo'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--action-output NAME: 'value' .2., 'y'"),
        ({"action_output": "why"}, "no output 'why'.*outputs are"),
        ({"state": ["totl=sum"]}, "Did you mean 'total'"),
        ({"state": ["total"]}, "IN=OUT"),
        ({"state": ["total=echo"]}, "cannot feed"),
        ({"action_output": "echo", "state": ["dummy=echo"]}, "does not depend"),
        ({"action_output": "y", "state": ["total=sum"], "activation": "relu"}, "records its own"),
        ({"action_output": "y", "state": ["total=sum"], "reseal": True}, "has no contract"),
        ({"action_output": "y", "state": ["total=sum"], "bounds": "0,0,0:1"}, "3 numbers for 2"),
        ({"action_output": "y", "state": ["total=sum"], "bounds": "1:0"}, "not below"),
    ],
)
def test_unclear_ports_are_asked_about(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        imported(with_memory(tmp_path), **options)


def test_an_output_that_looks_like_memory_is_asked_about(tmp_path):
    with pytest.raises(UsageError, match=r"may be memory.*--state IN=.*--state none"):
        imported(with_memory(tmp_path), action_output="y")
    policy = imported(with_memory(tmp_path), action_output="y", state=["none"])
    assert (policy.contract.observation_size, policy.contract.state_size) == (6, 0)


def test_shape_arithmetic_and_noise_leave_the_graph(tmp_path):
    nodes = nodes_of(
        "shape = Shape x", "count = Gather shape first",
        ("wanted = Concat count two", {"axis": 0}),
        "twice = Add w w", "mean = MatMul x twice", "flat = Reshape mean wanted",
        "spread = Exp flat",
        "noise = RandomNormalLike flat", "term = Mul noise spread", "y = Add flat term",
    )  # fmt: skip
    constants = {"w": W, "first": np.array([0]), "two": np.array([2])}
    source = saved(onnx_model(nodes, {"x": [1, 3]}, {"y": None}, constants), tmp_path / "m.onnx")
    policy = imported(source)
    np.testing.assert_allclose(policy(OBS), OBS @ (2 * W), atol=1e-5)
    assert {node.op_type for node in onnx.load(policy.path).graph.node} <= {"MatMul", "Reshape"}


def test_a_graph_that_mixes_the_rows_of_a_batch_stays_at_one(tmp_path):
    nodes = nodes_of("mean = ReduceMean x", "y = Sub x mean")
    mixing = imported(saved(onnx_model(nodes, {"x": ["n", 3]}, {"y": None}), tmp_path / "m.onnx"))
    assert onnx.load(mixing.path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    np.testing.assert_allclose(mixing(OBS), OBS - OBS.mean(1, keepdims=True), atol=1e-6)
    plain = imported(saved(linear(), tmp_path / "m.onnx"))
    assert onnx.load(plain.path).graph.input[0].type.tensor_type.shape.dim[0].dim_param


@pytest.mark.parametrize(("dtype", "opset", "kept"), [("float64", 9, 13), ("float16", 21, 13)])
def test_other_float_types_become_float32(tmp_path, dtype, opset, kept):
    weights = W.astype(dtype)
    model = onnx_model(
        nodes_of("y = MatMul x w"), {"x": [1, 3]}, {"y": None}, {"w": weights}, opset, dtype
    )
    policy = imported(saved(model, tmp_path / "m.onnx"))
    assert policy.backend == "native"
    assert onnx.load(policy.path).opset_import[0].version == kept
    np.testing.assert_allclose(policy(OBS), OBS @ weights.astype(float), atol=1e-6)


def test_an_operator_that_we_lack_is_imported_and_named(tmp_path):
    nodes = nodes_of(("y = Einsum x w", {"equation": "bi,io->bo"}))
    source = saved(onnx_model(nodes, {"x": [1, 3]}, {"y": None}, {"w": W}), tmp_path / "m.onnx")
    with pytest.warns((UserWarning, FallbackWarning), match="Einsum"):
        np.testing.assert_allclose(imported(source)(OBS), OBS @ W, atol=1e-5)


def test_the_same_source_gives_the_same_bytes_without_local_paths(tmp_path):
    model = linear()
    model.graph.node[0].doc_string = model.graph.node[0].name = f"{tmp_path}/train.py"
    model.graph.node[0].metadata_props.add(key="stack_trace", value=f"{tmp_path}/train.py")
    model.metadata_props.add(key="robot", value="duck")
    first, second = (
        imported(saved(model, tmp_path / f"{n}.onnx"), tmp_path / f"{n}2.onnx").path.read_bytes()
        for n in "ab"
    )
    assert first == second
    assert b"duck" in first
    assert tmp_path.name.encode() not in first


def external(tmp_path, **entries):
    (tmp_path / "model").mkdir()
    for folder in (tmp_path, tmp_path / "model"):
        (folder / "w.bin").write_bytes(b"junk" + W.tobytes())
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "w.bin")
    model = linear()
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "w.bin", "offset": 4} | entries).items():
        weights.external_data.add(key=key, value=str(value).replace("TMP", str(tmp_path)))
    (tmp_path / "model" / "m.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "model" / "m.onnx"


def test_external_weights_are_taken_in(tmp_path):
    policy = imported(external(tmp_path), tmp_path / "p.onnx")
    np.testing.assert_allclose(policy(OBS), OBS @ W, atol=1e-6)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "../w.bin"}, "outside the model's folder"),
        ({"location": "TMP/w.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "gone.bin"}, "not beside it"),
        ({"length": 100}, "too short"),
        ({"offset": -1}, "too short"),
        ({"offset": 8}, "its shape needs 24"),
        ({"offset": "four"}, "malformed"),
    ],
)
def test_external_weights_come_only_whole_and_from_the_models_folder(tmp_path, entries, words):
    with pytest.raises(PolicyError, match=words):
        imported(external(tmp_path, **entries))


def test_a_huge_tensor_is_refused_before_it_is_made(tmp_path):
    nodes = nodes_of("wide = Expand x shape", "y = ReduceSum wide")
    model = onnx_model(nodes, {"x": [1, 3]}, {"y": None}, {"shape": np.array([1 << 36, 3])})
    for load in (imported, Policy):
        with pytest.raises(PolicyError, match="larger than the limit"):
            load(saved(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    "end",
    [
        "y = Tanh h",
        "y = Clip h low high",
        "t = Tanh h;y = Mul high t",
        "t = Min h high;y = Max t low",
    ],
)
def test_a_graph_that_gives_unit_actions_asks_whether_other_bounds_rescale(tmp_path, end):
    constants = {"w": W, "low": np.float32(-1), "high": np.float32(1)}
    model = onnx_model(
        nodes_of("h = MatMul x w", *end.split(";")), {"x": [1, 3]}, {"y": None}, constants
    )
    source = saved(model, tmp_path / "m.onnx")
    unit = plain_actions(source, OBS)
    with pytest.raises(UsageError, match=r"--rescale.*--no-rescale"):
        imported(source, bounds="-2,0.1:2,4.1")
    policy = imported(source, bounds="-2,0.1:2,4.1", rescale=True)
    np.testing.assert_allclose(policy(OBS), [0, 2.1] + 2 * unit, atol=1e-5)
    policy = imported(source, bounds="-2,0.1:2,inf", rescale=False)
    np.testing.assert_allclose(
        plain_actions(policy.path, OBS), np.maximum(unit, [-2, 0.1]), atol=1e-6
    )
    assert policy.contract.safe_action.tolist() == [0, np.float32(0.1)]


def test_a_fixed_number_of_rows_is_a_batch_or_one_observation(tmp_path):
    model = onnx_model(nodes_of("y = MatMul x w"), {"x": [4, 3]}, {"y": [4, 2]}, {"w": W})
    source = saved(model, tmp_path / "m.onnx")
    with pytest.raises(UsageError, match=r"--input-shape x=1,3.*x=4,3"):
        imported(source)
    for answer in ({"input_shape": ["x=1,3"]}, {"spec": 'observation = [{name = "a", size = 3}]'}):
        np.testing.assert_allclose(imported(source, **answer)(OBS), OBS @ W, atol=1e-5)
    actions = imported(source, input_shape=["x=4,3"])(OBS.reshape(3, 12))
    np.testing.assert_allclose(actions.reshape(12, 2), OBS @ W, atol=1e-5)


def test_a_token_on_a_command_line_in_the_metadata_stays_out(tmp_path):
    model = linear()
    model.metadata_props.add(key="cmd", value="train.py --hf-token hunter2")
    assert b"hunter2" not in imported(saved(model, tmp_path / "m.onnx")).path.read_bytes()


def test_quantised_ports_take_and_give_real_numbers(tmp_path):
    nodes = nodes_of(
        "real = DequantizeLinear x step zero",
        ("weights = DequantizeLinear w steps", {"axis": 1}),
        "h = MatMul real weights",
        "y = QuantizeLinear h step zero",
    )
    constants = {"w": np.int8(W * 40), "steps": np.float32([0.06, 0.01])}
    constants |= {"step": np.float32(0.01), "zero": np.int8(-20)}
    model = onnx_model(nodes, {"x": [1, 3]}, {"y": None}, constants, dtype=np.int8)
    source = saved(model, tmp_path / "m.onnx")
    integers = np.int8(np.clip(OBS * 50, -128, 127))
    outputs = np.array([plain_session(source).run(None, {"x": x[None]})[0][0] for x in integers])
    assert outputs.max() == 127, "some saturate"
    actions = imported(source)((integers + 20.0) * 0.01)
    np.testing.assert_allclose(actions, (outputs + 20.0) * 0.01, atol=0.0051)


def test_reseal_accepts_a_deliberate_edit(tmp_path, memory_file):
    model, rows = onnx.load(memory_file), normal(9, 2)
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * 2, weights.name))
    next(e for e in model.metadata_props if e.key == "td3.action_high").value = "[2, 0.5, 30]"
    edited = saved(model, tmp_path / "edited.onnx")
    expected = np.minimum(plain_actions(edited, rows), [2, 0.5, 30])
    for load in (Policy, imported):
        with pytest.raises(PolicyError, match="--reseal"):
            load(edited)
    policy = imported(edited, edited, reseal=True)
    np.testing.assert_allclose(plain_actions(policy.path, rows), expected, atol=1e-5)
    assert policy.contract.source["preset"] == "td3"
    assert len(imported(edited, edited, reseal=True)._loaded.core.layers) == len(
        policy._loaded.core.layers
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (linear().SerializeToString()[:60], "truncated"),
        (b"PK\x03\x04 and no more", "truncated"),
        (b"\x80\x02 and no more", "pickle"),
        (
            onnx_model(nodes_of("y = Add x z"), {"x": [1, 3]}, {"y": None}).SerializeToString(),
            "'z'",
        ),
        (
            onnx_model(nodes_of("y = Relu x"), {"x": [1, "n"]}, {"y": None}).SerializeToString(),
            "no fixed size",
        ),
    ],
)
def test_a_file_that_is_no_policy_gets_one_message(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(Td3Error, match=words):
        imported(tmp_path / "file")


def test_the_command_prints_only_its_result_and_keeps_the_source(tmp_path):
    source = saved(linear(), tmp_path / "m.onnx")
    done = td3("import", source, "-o", tmp_path / "p.onnx", "--bounds", "-1:1")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'p.onnx'}\n")
    assert Policy(tmp_path / "p.onnx").contract.action_high.tolist() == [1, 1]
    foreign = saved(linear(), tmp_path / "other.onnx")
    for kept, words in ((source, "an input of this command"), (foreign, "as td3 wrote it")):
        with pytest.raises(UsageError, match=f"{words}.*--force"):
            imported(source, kept)
        assert onnx.load(kept) == linear()
    assert imported(source, foreign, force=True).contract.sealed


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(3))
        self.body = nn.Sequential(
            nn.Linear(3, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 8),
            nn.BatchNorm1d(8), nn.Mish(), nn.Linear(8, 4),
        )  # fmt: skip

    def forward(self, obs):
        mean, _ = self.body(((obs - self.mean) / 0.5).clamp(-3, 3)).chunk(2, -1)
        return 2 * torch.tanh(mean)


class Remembering(nn.Module):
    """Keeps its memory in buffers, as the exports of legged_gym and Isaac Lab do."""

    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(3, 8, 2), nn.Sequential(nn.ELU(), nn.Linear(8, 2))
        self.register_buffer("hidden_state", torch.zeros(2, 1, 8))
        self.register_buffer("cell_state", torch.zeros(2, 1, 8))

    def forward(self, obs):
        out, (h, c) = self.memory(obs.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state = c
        return self.head(out.squeeze(0))

    @torch.jit.export
    def reset_memory(self):
        self.hidden_state[:] = 0.0
        self.cell_state[:] = 0.0


class Reading(nn.Module):
    def forward(self, obs):
        return obs + torch.from_file("anything", shared=True, size=3)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, obs):
        return self.layer(obs) if bool(obs[0, 0] < 50) else -self.layer(obs)


class Counting(Branching):
    def forward(self, obs):
        return self.layer(obs) * int((obs[0, 0] < 50).long())


class Latching(Branching):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(1, 3))

    def forward(self, obs):
        self.peak[:] = torch.where(obs > 50, obs, self.peak)
        return self.layer(self.peak)


class Loading(Branching):
    @torch.jit.export
    def __getstate__(self):
        return (self.training,)

    @torch.jit.export
    def __setstate__(self, state: tuple[bool]):
        self.training = state[0]


def save_as(form, module, path):
    example = torch.zeros(1, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if form == "script":
            torch.jit.script(module).save(path)
        elif form == "trace":
            torch.jit.trace(module, example).save(path)
        elif form == "function":  # d3rlpy's save_policy
            torch.jit.trace(lambda x: module.requires_grad_(False)(x), example).save(str(path))
        else:
            torch.onnx.export(module, (example,), path, dynamo=form == "dynamo", verbose=False)
    return path


@pytest.mark.parametrize("form", ["script", "trace", "function", "onnx", "dynamo"])
def test_a_torch_module_in_every_form_that_torch_saves(tmp_path, form):
    torch.manual_seed(0)
    module = Mixed().eval()
    policy = imported(save_as(form, module, tmp_path / "saved"))
    assert policy.backend == "native"
    np.testing.assert_allclose(policy(OBS), module(torch.tensor(OBS)).detach(), atol=1e-5)


def test_memory_in_a_modules_buffers_becomes_the_state(tmp_path):
    torch.manual_seed(0)
    module = Remembering().eval()
    with torch.no_grad():
        expected = [module(torch.tensor(row[None]))[0].numpy() for row in OBS]
    policy = imported(save_as("script", module, tmp_path / "used.pt"))
    assert (policy.backend, policy.contract.state_size) == ("native", 32)
    np.testing.assert_allclose(episode(policy, OBS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (Reading, "from_file"),
        (Loading, "while it loads"),
        (Branching, "control flow"),
        (Counting, "control flow"),
        (Mixed, "training mode"),
    ],
)
def test_torchscript_that_is_more_than_arithmetic_is_refused(tmp_path, monkeypatch, module, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PolicyError, match=words):
        imported(save_as("script", module(), tmp_path / "m.pt"))
    assert not (tmp_path / "anything").exists()


def test_memory_that_only_rare_inputs_change_is_found(tmp_path):
    module, rows = Latching().requires_grad_(False), OBS * 60
    policy = imported(save_as("script", module, tmp_path / "m.pt"))
    expected = [module(torch.tensor(row[None]))[0] for row in rows]
    np.testing.assert_allclose(episode(policy, rows), expected, atol=1e-4)


def test_a_constant_branch_is_folded_so_that_it_runs_natively(tmp_path):
    def branch(op):
        return helper.make_graph(
            nodes_of(f"{op} = {op} x"), op, [], [helper.make_tensor_value_info(op, 1, None)]
        )

    nodes = nodes_of(
        "n = Size x",
        "fits = Equal n three",
        ("y = If fits", {"then_branch": branch("Neg"), "else_branch": branch("Abs")}),
    )
    model = onnx_model(nodes, {"x": ["n", 3]}, {"y": None}, {"three": np.array(3)})
    policy = imported(saved(model, tmp_path / "m.onnx"))
    assert policy.backend == "native"
    np.testing.assert_array_equal(policy(OBS), -OBS)
