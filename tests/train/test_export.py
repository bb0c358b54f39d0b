import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from agents import SMALL, TOY_ENVS, box, set_output, small_agent, uneven_agent
from graphs import plain_actions, plain_session
from gymnasium.spaces import Box, Dict
from programs import td3

from td3_serve import Policy, PolicyError, Runner
from td3_serve._shared.errors import UsageError
from td3_train import export, train
from td3_train._agent.agent import state_of
from td3_train._cli import app


def test_action_scaling_is_in_the_graph(tmp_path):
    agent = uneven_agent()
    set_output(state_of(agent).learner.actor, math.atanh(0.5))
    actions = plain_actions(export(agent, tmp_path / "p.onnx"), [[3, 4]])
    np.testing.assert_allclose(actions, [[1, 0.75, 25]], atol=1e-6)


@pytest.mark.parametrize("output", [-50, 50])
def test_a_saturated_action_never_oversteps_its_bounds(tmp_path, output):
    low = np.random.default_rng(0).uniform(-9, 0, 300)
    space = box(low, low + np.random.default_rng(1).uniform(1, 9, 300), np.float64)
    agent = small_agent(action_space=space)
    set_output(state_of(agent).learner.actor, output)
    (action,) = plain_actions(export(agent, tmp_path / "p.onnx"), [[0]])
    assert space.contains(action.astype(np.float64))
    np.testing.assert_allclose(action, space.high if output > 0 else space.low, atol=2e-6)


def test_normalisation_travels_with_the_policy(tmp_path):
    run = train(
        f"{TOY_ENVS}:Follow", steps=200, out=tmp_path / "run", normalize_observations=True, **SMALL
    )
    raw = [[95.0], [100.0], [104.5], [1e4]]
    expected = np.array([run.agent.act(row, explore=False) for row in raw])
    script = (
        "import json, sys, numpy as np, onnxruntime, torch\n"
        f"raw = np.float32({raw})\n"
        "a = onnxruntime.InferenceSession('p.onnx').run(None, {'obs': raw})[0]\n"
        "print(json.dumps([a.tolist(), torch.jit.load('p.pt')(torch.tensor(raw)).tolist()]))"
    )
    for name in ("p.onnx", "p.pt"):
        export(run, tmp_path / name, checkpoint="latest")
    results = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert np.ptp(expected) > 0.1
    for actions in [*results, Policy(tmp_path / "p.onnx", "native")(raw)]:
        np.testing.assert_allclose(actions, expected, atol=1e-5, rtol=0)


def test_training_and_every_runner_see_the_same_stack(tmp_path):
    # A linear actor that shows its inputs: three frames, then the previous first action.
    agent = small_agent(
        action_space=Box(-1, 1, (4,)), actor_hidden=[], history=3, previous_action=True
    )
    weight, bias = state_of(agent).learner.actor.layers[0]
    weight.data.copy_(torch.eye(4, 7) / 8)
    bias.data.zero_()
    stacks = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [5, 5, 5], [5, 5, 6]]
    before = [0, *(math.tanh(s[0] / 8) for s in stacks[:3]), 0, math.tanh(5 / 8)]
    inputs = np.column_stack([stacks, before])

    acted = []
    for t in range(1, 7):
        acted.append(agent.act([t], explore=False))
        agent.observe([t], acted[-1], 0.0, [t + 1], False, t == 4)
    np.testing.assert_allclose(state_of(agent).experience.buffer.table[:6, :4], inputs, atol=1e-6)

    onnx_file, script_file = (export(agent, tmp_path / name) for name in ("p.onnx", "p.pt"))
    results = [acted, [*plain_actions(onnx_file, [1, 2, 3, 4]), *plain_actions(onnx_file, [5, 6])]]
    for policy in (
        Policy(onnx_file, "native"),
        Policy(onnx_file, "onnxruntime"),
        Policy(script_file),
    ):
        runner = Runner(policy)
        results.append([runner.step([t]) for t in (1, 2, 3, 4)])
        runner.reset()
        results[-1] += [runner.step([t]) for t in (5, 6)]
    for actions in results:
        np.testing.assert_allclose(actions, np.tanh(inputs / 8), atol=1e-6)


def test_the_file_is_plain_onnx_for_old_runtimes(memory_file):
    model = onnx.load(memory_file)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (7, [13])
    assert [port.name for port in model.graph.input] == ["obs", "state_in"]
    assert [port.name for port in model.graph.output] == ["actions", "state_out"]
    assert [node.op_type for node in model.graph.node[-3:-1]] == ["Min", "Max"]
    entries = {entry.key: entry.value for entry in model.metadata_props}
    for unknown in ("observation_names", "observation_low", "action_names", "period", "source.env"):
        assert entries[f"td3.{unknown}"] == "unknown"
    assert entries["td3.safe_action"] == "[0.0, 0.0, 10.0]"
    assert entries["td3.check.tolerance"] == "[2e-05, 5e-06, 0.0001]"


@pytest.mark.parametrize("static", [False, True])
def test_onnx_runtime_refuses_an_observation_of_another_size(tmp_path, static):
    agent = small_agent(Box(-9, 9, (4,)), normalize_observations=True)
    session = plain_session(export(agent, tmp_path / "p.onnx", static=static))
    for shape in [(1, 1), (4, 1), (1,), (1, 5)]:
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, {"obs": np.ones(shape, np.float32)})


def test_static_fixes_the_batch(run, tmp_path):
    graph = onnx.load(export(run, tmp_path / "p.onnx", static=True)).graph
    assert [p.type.tensor_type.shape.dim[0].dim_value for p in (*graph.input, *graph.output)] == [
        1,
        1,
    ]


def test_torchscript_has_the_same_contract(run, policy_file, tmp_path):
    script, plain = (
        Policy(p).contract.metadata for p in (export(run, tmp_path / "p.pt"), policy_file)
    )
    assert script.pop("td3.checksum") != plain.pop("td3.checksum")
    assert script == plain


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
def test_the_same_source_gives_the_same_bytes_without_a_local_path(tmp_path, suffix):
    run = train(f"{TOY_ENVS}:Follow", steps=60, out=tmp_path / "run", **SMALL)
    files = [export(run, tmp_path / f"{name}{suffix}").read_bytes() for name in "ab"]
    assert td3("export", run.path, "-o", tmp_path / f"c{suffix}").returncode == 0
    assert files[0] == files[1] == (tmp_path / f"c{suffix}").read_bytes()
    for folder in (tmp_path, TOY_ENVS.parent.parent, sys.prefix):
        assert str(folder).encode() not in files[0]


def test_an_actor_that_float32_cannot_compute_is_refused(tmp_path):
    agent = small_agent(Box(-np.inf, np.inf, (2,)), actor_hidden=[])
    weight, bias = state_of(agent).learner.actor.layers[0]
    weight.data.copy_(torch.tensor([[0.37, -0.37]]))
    bias.data.zero_()
    for row in np.random.default_rng(0).normal(1e6, 1, (20, 2)):
        agent.observe(row, [0], 0.0, row, False, False)
    (tmp_path / "p.onnx").write_bytes(b"the old policy")
    with pytest.raises(PolicyError, match="normalize_observations"):
        export(agent, tmp_path / "p.onnx", force=True)
    assert (tmp_path / "p.onnx").read_bytes() == b"the old policy"


def test_names_stay_text(tmp_path):
    names = ['a", "b', "é\n\\中😀"]
    for file in ("p.onnx", "p.pt"):
        path = export(uneven_agent(observation_names=names), tmp_path / file)
        assert Policy(path).contract.observation_names == names


def test_a_dict_means_the_same_in_any_order_and_under_any_hash_seed(tmp_path):
    a, b = np.float32([0.1, 0.2]), np.float32([0.9])
    spaces = {"b": Box(-1, 1, (1,)), "a": Box(-1, 1, (2,))}
    agent = small_agent(Dict(spaces))
    expected = agent.act({"a": a, "b": b}, explore=False)
    assert agent.act({"b": b, "a": a}, explore=False) == expected
    with pytest.raises(ValueError, match="lacks 'b'"):
        agent.act({"a": a})

    runner = Runner(export(agent, tmp_path / "p.onnx"))
    assert runner.contract.observation_names == ["a.0", "a.1", "b"]
    for observation in ({"b": b, "a": a}, {"a.1": 0.2, "b": 0.9, "a.0": 0.1}, [0.1, 0.2, 0.9]):
        np.testing.assert_allclose(runner.step(observation), expected, atol=1e-6)
    with pytest.raises(ValueError, match="lacks 'a'"):
        runner.step({"b": b})

    agent.save(tmp_path / "agent.safetensors")
    for seed in "12":
        environment = {"PYTHONHASHSEED": seed}
        assert (
            td3(
                "export", "agent.safetensors", "-o", "q.onnx", cwd=tmp_path, env=environment
            ).returncode
            == 0
        )
        assert Runner(tmp_path / "q.onnx").step({"b": b, "a": a}) == runner.step({"a": a, "b": b})


def test_either_oparl_actor_and_either_checkpoint_can_be_exported(tmp_path, run):
    oparl = train("Pendulum-v1", "oparl", steps=150, out=tmp_path / "run", **SMALL)
    observation, actions = torch.tensor([[1.0, 0, 2]]), []
    for which, network in (
        ("main", state_of(oparl.agent).learner.actor),
        ("optimistic", state_of(oparl.agent).learner.optimistic_actor),
    ):
        for checkpoint in ("best", "latest"):
            policy = Policy(export(oparl, tmp_path / "p.onnx", actor=which, checkpoint=checkpoint))
            actions.append(policy(observation).item())
            assert actions[-1] == pytest.approx(2 * network(observation).tanh().item(), abs=1e-6)
            assert (policy.contract.source["actor"], policy.contract.source["checkpoint"]) == (
                which,
                checkpoint,
            )
    assert actions[0] != actions[2]
    with pytest.raises(ValueError, match="no optimistic actor"):
        export(run, tmp_path / "p.onnx", actor="optimistic")


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".h"])
def test_only_its_own_earlier_output_is_replaced_without_force(
    policy_file, memory_file, tmp_path, suffix
):
    out = tmp_path / f"p{suffix}"
    out.write_text("somebody's work")
    with pytest.raises(UsageError, match="--force"):
        export(policy_file, out)
    assert out.read_text() == "somebody's work"
    ours = export(policy_file, out, force=True).read_bytes()
    assert export(memory_file, out).read_bytes() not in (ours, b"somebody's work")


def test_the_source_is_not_replaced_without_force(policy_file, tmp_path):
    source = export(policy_file, tmp_path / "p.onnx")
    command = ["export", str(source), "--static", "-o", str(source)]
    with pytest.raises(UsageError, match="an input"):
        app(command, standalone_mode=False)
    assert source.read_bytes() == policy_file.read_bytes()
    app([*command, "--force"], standalone_mode=False)
    assert onnx.load(source).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


def test_a_static_export_takes_the_same_steps_to_the_same_actions(memory_file, tmp_path):
    static = Policy(export(memory_file, tmp_path / "p.onnx", static=True))
    again = export(static.path, tmp_path / "q.onnx", static=True)
    assert again.read_bytes() == static.path.read_bytes()
    assert static._loaded.core.layers == Policy(memory_file)._loaded.core.layers
    rows = static.contract.check_observations * 1000  # to the bounds
    np.testing.assert_array_equal(plain_actions(again, rows), plain_actions(memory_file, rows))
