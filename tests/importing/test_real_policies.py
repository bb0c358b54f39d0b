"""Policies from public projects, against ONNX Runtime on the files as their authors saved them."""

import io
import json
import tomllib
import warnings
import zipfile

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from graphs import episode, imported, normal, plain_actions, plain_session
from onnx import helper
from real_policies import manifest_entry
from sb3_contrib.ars.policies import ARSPolicy

from td3_serve import Policy, PolicyError, instruction_sets
from td3_serve._bench.latency import measure
from td3_serve._shared.errors import UsageError
from td3_train._evaluate.command import evaluate_and_report as evaluate
from td3_train._importers.checkpoints.pickles import load_checkpoint

GRAPHS = """berkeley-lite-biped berkeley-lite-video bitbots-mjlab-walk godot-rllib-platform
godot-sb3-sac-goal gym2real-twip gymgodot-sb3-lander holosoma-g1-dance holosoma-g1-fastsac
kscale-gpr-walking limx-tron1-policy mlagents-motorcycle-conv mlagents-ragdoll-walker
playground-go1 ros2-control-open-duck snn-ctrl-navigation sru-b2w-lstm td3-halfcheetah
unitree-lab-g1 unitree-mjlab-g1-external""".split()  # noqa: SIM905


def source_actions(path, observations, action, state, folder):
    model = onnx.load(path)
    for node in (node for node in model.graph.node if node.op_type == "RandomNormalLike"):
        node.CopyFrom(helper.make_node("Sub", [node.input[0]] * 2, node.output))
    onnx.save(model, folder / "source.onnx")
    session = plain_session(folder / "source.onnx")
    shapes = {
        p.name: [n if isinstance(n, int) else 1 for n in p.shape] for p in session.get_inputs()
    }
    names = [port.name for port in session.get_outputs()]
    feed, actions = {name: np.zeros(shapes[name], np.float32) for name in state}, []
    for row in observations:
        for name in (name for name in shapes if name not in state):
            part, row = np.split(row, [np.prod(shapes[name])])
            feed[name] = part.reshape(shapes[name])
        assert not row.size
        results = dict(zip(names, session.run(None, feed), strict=True))
        feed |= {name: results[output] for name, output in state.items()}
        actions.append(results[action or names[0]].ravel())
    return np.array(actions)


def test_no_graph_is_left_out(policies):
    assert sorted(path.stem for path in policies.glob("*.onnx")) == sorted(GRAPHS)


@pytest.mark.filterwarnings("ignore:.*mjlab")
@pytest.mark.parametrize("name", GRAPHS)
def test_each_runs_natively_and_agrees_for_100_steps(policies, tmp_path, name):
    source = policies / f"{name}.onnx"
    entry = manifest_entry(source.name)
    action, state = entry.get("action_output"), entry.get("state", {})
    pairs = [f"{a}={b}" for a, b in state.items()]
    policy = imported(source, tmp_path / "p.onnx", action_output=action, state=pairs, raw=True)
    observations = normal(100, policy.contract.observation_size) / 2
    expected = source_actions(source, observations, action, state, tmp_path)

    files = [policy.path] + [source] * (not action and "external" not in name)
    results = [
        episode(Policy(file, instruction_set=s), observations)
        for file in files
        for s in instruction_sets()
    ]
    for actions in [*results, plain_actions(policy.path, observations)]:
        assert (np.abs(actions - expected) <= policy.contract.tolerance).all()
    onnx.checker.check_model(onnx.load(policy.path), full_check=True)

    episodes = observations[:93].reshape(3, 31, -1)  # 31 robots, for three steps
    for each in (Policy(policy.path, instruction_set=s) for s in instruction_sets()):
        alone = np.stack([episode(each, episodes[:, i]) for i in range(31)], 1)
        memory = np.zeros((31, policy.contract.state_size))
        for rows, wanted in zip(episodes, alone, strict=True):
            together, memory = each(rows, memory)
            np.testing.assert_array_equal(together, wanted)


def test_the_duck_gives_its_authors_examples(policies):
    examples = json.loads((policies / "ros2-control-open-duck.examples.json").read_text())
    actions = Policy(policies / "ros2-control-open-duck.onnx", "native")(examples["observations"])
    np.testing.assert_allclose(actions, examples["actions"], atol=1e-5)


def deploy_loop(path, spec, frames, mistake=None):
    """What the spec file says, written out plainly."""
    session, action = plain_session(path), spec["action"]
    offset, previous, history, targets = np.array(action["offset"]), np.zeros(29), None, []
    for frame in frames:
        spin, gravity, command, position, speed = np.split(frame, [3, 6, 9, 38])
        command = np.clip(command, [-0.5, -0.3, -0.2], [1, 0.3, 0.2])
        terms = [0.2 * spin, gravity, command, position - offset, 0.05 * speed, previous]
        history = history or [[term * (mistake != "zeros") for term in terms]] * 5
        history = [*history[1:], terms]
        groups = history if mistake == "by frame" else zip(*history, strict=True)
        stacked = np.concatenate([part for group in groups for part in group], dtype=np.float32)
        output = session.run(None, {"obs": stacked[None]})[0][0]
        targets.append(offset + 0.25 * output)
        previous = targets[-1] if mistake == "scaled" else output
    return np.array(targets)


def test_the_g1_with_its_spec_gives_the_targets_of_a_plain_loop(policies, tmp_path):
    source, file = policies / "unitree-lab-g1.onnx", policies / "unitree-lab-g1.spec.toml"
    spec, policy = tomllib.loads(file.read_text()), imported(source, tmp_path / "p.onnx", spec=file)
    frames = (
        normal(20, 67) * 0.1
        + np.r_[0, 0, 0, 0, 0, -1, 0.9, 0, 0.2, spec["action"]["offset"], np.zeros(29)]
    )
    actions = episode(Policy(policy.path, "native"), frames)
    np.testing.assert_allclose(actions, deploy_loop(source, spec, frames), atol=2e-5)
    np.testing.assert_allclose(actions, plain_actions(policy.path, frames), atol=2e-5)
    for mistake in ("scaled", "by frame", "zeros"):
        assert np.abs(actions - deploy_loop(source, spec, frames, mistake)).max() > 0.05

    assert measure(policy, steps=1000)["speedup"], "its feedback must not end a benchmark"
    contract = policy.contract
    assert contract.period == 0.02
    assert contract.observation_names[3:10:6] == ["projected_gravity.0", "joint_pos.left_hip_pitch"]
    assert contract.observation_terms["joint_vel"] == slice(38, 67)
    assert contract.extras["stiffness"].tolist() == spec["action"]["extras"]["stiffness"]
    np.testing.assert_array_equal(contract.safe_action, np.float32(spec["action"]["offset"]))
    assert contract.observation_high[[0, 3]].tolist() == [np.inf, 1]


def test_mjlab_metadata_becomes_a_spec_without_which_the_import_stops(policies, tmp_path):
    source = policies / "bitbots-mjlab-walk.onnx"
    for flags in ({}, {"spec": "period = 0.02"}):
        with pytest.raises(UsageError, match=r"(?s)--spec \S+raw.spec.toml.*--raw"):
            imported(source, tmp_path / "raw.onnx", **flags)
    assert not (tmp_path / "raw.onnx").exists()
    assert "raw_clip" in (tmp_path / "raw.spec.toml").read_text()
    with pytest.warns(UserWarning, match="raw network output"):
        raw = imported(source, tmp_path / "raw.onnx", raw=True)
    metadata = {entry.key: entry.value for entry in onnx.load(source).metadata_props}
    assert metadata.items() <= {e.key: e.value for e in onnx.load(raw.path).metadata_props}.items()

    spec, pose = tmp_path / "raw.spec.toml", np.float32(metadata["default_joint_pos"].split(","))
    frame = normal(49) * 0.1
    frame[3:6] = 0, 0, -1
    processed = np.r_[frame[:6], frame[6:26] - pose, frame[26:46], np.zeros(20), frame[46:]]
    for file in (source, raw.path):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            policy = imported(file, tmp_path / "p.onnx", spec=spec)
        assert policy.contract.action_names == metadata["joint_names"].split(",")
        expected = pose + 0.5 * plain_actions(source, [processed])
        np.testing.assert_allclose(episode(policy, [frame]), expected, atol=1e-5)
    with pytest.raises(UsageError, match="apply it twice"):
        imported(policy.path, tmp_path / "twice.onnx", spec=spec)

    spec.write_text("period = 0.02")
    with pytest.raises(UsageError, match=r"Left \S+ as it is"):
        imported(source, tmp_path / "raw.onnx")
    assert spec.read_text() == "period = 0.02"


def test_episodes_settle_the_halfcheetah_checkpoint(policies, tmp_path):
    file = policies / "ckpt-td3-halfcheetah-tanh.pth"
    policy = imported(file, tmp_path / "p.onnx", env="HalfCheetah-v5")
    assert policy.contract.source["activation"] == policy.contract.source["output"] == "tanh"
    assert policy.contract.action_names[0] == "bthigh"
    assert np.isfinite(policy.contract.observation_low).all()
    assert evaluate(policy.path, episodes=2, seed=100)["mean_return"] > 13_000


@pytest.mark.parametrize(
    ("name", "sizes"), [("bipedalwalker-relu", (24, 4)), ("robosuite-lift", (42, 8))]
)
def test_what_a_checkpoint_does_not_record_is_asked_for(policies, tmp_path, name, sizes):
    file, out = policies / f"ckpt-td3-{name}.pth", tmp_path / "p.onnx"
    with pytest.raises(UsageError, match=r"(?s)--activation.*--output.*--bounds.*--env"):
        imported(file, out)
    assert not out.exists()
    contract = imported(file, out, activation="relu", output="tanh", bounds="-1:1").contract
    assert (contract.observation_size, contract.action_size) == sizes


@pytest.fixture
def deploy(policies):
    return policies.parent / "deploy"


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "name", ["rlsar-l4w4.pt", "rlsar/go2/himloco/himloco.pt", "unitree-gym-g1.pt"]
)
def test_a_vendors_torchscript_gives_torchs_actions(deploy, tmp_path, name):
    policy, module = (
        imported(deploy / name, tmp_path / "p.onnx"),
        torch.jit.load(deploy / name, "cpu"),
    )
    rows = normal(5, policy.contract.observation_size) * np.float32([[0], [1], [1], [1], [1]]) / 2
    expected = [module(torch.tensor(row[None])).detach().ravel() for row in rows]
    np.testing.assert_allclose(actions := episode(policy, rows), expected, atol=2e-5)
    if "l4w4" in name:
        assert rows.shape[1] == 570
        np.testing.assert_allclose(actions[0, :3], [1.1254, -0.1308, 0.0684], atol=1e-4)


@pytest.mark.parametrize("name", ["limx-tron1-encoder.onnx", "twist2-g1.onnx"])
def test_a_vendors_graph_gives_onnx_runtimes_actions(deploy, tmp_path, name):
    policy = imported(deploy / name, tmp_path / "p.onnx")
    rows = normal(5, policy.contract.observation_size) / 2
    np.testing.assert_allclose(policy(rows), plain_actions(deploy / name, rows), atol=2e-5)


def dense(state, rows, activation, *names):
    x = torch.tensor(rows)
    for name in names:
        x = x @ state[f"{name}.weight"].T + state[f"{name}.bias"]
        x = x if name == names[-1] else activation(x)
    return x.numpy()


def test_rl_games_output_is_clipped_to_one_and_then_rescaled(deploy, tmp_path):
    file, rows = deploy / "rlgames-attitude.pth", normal(20, 13)
    names = [f"a2c_network.{n}" for n in ("actor_mlp.0", "actor_mlp.2", "actor_mlp.4", "mu")]
    raw = dense(load_checkpoint(file.read_bytes())["model"], rows, torch.nn.functional.elu, *names)
    assert np.abs(raw).min() < 0.5 < 1 < np.abs(raw).max()
    policy = imported(file, tmp_path / "p.onnx", activation="elu", output="linear", bounds="-2:2")
    np.testing.assert_allclose(policy(rows), 2 * np.clip(raw, -1, 1), atol=2e-5)


def test_tianshous_max_action_is_asked_for(deploy, tmp_path):
    file, out, rows = deploy / "tianshou-td3-pendulum.pth", tmp_path / "p.onnx", normal(20, 3)
    flags = {"env": "Pendulum-v1", "activation": "relu", "output": "tanh"}
    with pytest.raises(UsageError, match=r"(?s)cannot tell.*--max-action [12]\n.*--max-action"):
        imported(file, out, **flags)
    names = [
        f"actor.{n}"
        for n in ("preprocess.model.model.0", "preprocess.model.model.2", "last.model.0")
    ]
    raw = dense(torch.load(file, "cpu"), rows, torch.relu, *names)
    actions = imported(file, out, **flags, max_action="2")(rows)
    np.testing.assert_allclose(actions, 2 * np.clip(2 * np.tanh(raw), -1, 1), atol=2e-5)


def test_rl_zoos_ars_asks_for_its_vec_normalize(deploy, tmp_path):
    file, rows = deploy / "sb3-ars-pendulum.zip", normal(20, 3)
    with pytest.raises(UsageError, match="trained in VecNormalize"):
        imported(file, tmp_path / "p.onnx")
    spaces = gymnasium.make("Pendulum-v1").observation_space, gymnasium.spaces.Box(-2, 2, (1,))
    library = ARSPolicy(*spaces, net_arch=[16])
    library.load_state_dict(torch.load(io.BytesIO(zipfile.ZipFile(file).read("policy.pth")), "cpu"))
    actions = imported(file, tmp_path / "p.onnx", normalizer="none")(rows)
    np.testing.assert_allclose(actions, library.predict(rows)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("balance-robot.tflite", r"(?s)TensorFlow Lite.*tf2onnx.convert --tflite \S+robot.tflite"),
        ("balancio-keras.h5", r"(?s)a Keras model.*tf_keras.*keras.h5\n.*tf2onnx"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_its_conversion(deploy, tmp_path, name, words):
    with pytest.raises(PolicyError, match=words):
        imported(deploy / name, tmp_path / "p.onnx")
