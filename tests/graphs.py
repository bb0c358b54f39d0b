"""Small ONNX graphs, the policies made of them, and what they give for an episode."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def nodes_of(*lines):
    """Each line is "output = Op input input", or a pair of that and the attributes."""
    nodes = []
    for line in lines:
        text, attributes = (line, {}) if isinstance(line, str) else line
        outputs, _, call = text.partition(" = ")
        op, *inputs = (word.strip("-") for word in call.split())
        nodes.append(helper.make_node(op, inputs, outputs.split(), **attributes))
    return nodes


def onnx_model(nodes, inputs, outputs, constants=None, opset=13, dtype=np.float32):
    """`inputs` and `outputs` map names to shapes."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def saved(model, path):
    onnx.save(model, path)
    return path


def imported(file, out=None, **options):
    """`td3 import`, in this process. `spec` may be TOML text."""
    from td3_serve import Policy
    from td3_train._importers import Options, import_policy

    out = out or file.with_name("imported.onnx")
    if isinstance(options.get("spec"), str):
        out.with_name("spec.toml").write_text(options["spec"])
        options["spec"] = out.with_name("spec.toml")
    import_policy(file, out, Options(**options))
    return Policy(out)


def amplifier(folder, gain, remembers=False):
    """Its actions are gain * obs, or the sum of those so far; its stiffness is gain * (1, 2, 3)."""
    spec = f"""
    period = 0.02
    action.names = ["hip", "knee", "toe"]
    action.extras.stiffness = [{gain}, {2 * gain}, {3 * gain}]
    observation = [{{name = "leg", names = ["hip", "knee"]}}, {{name = "foot", names = ["toe"]}}]
    """
    nodes = nodes_of("y = Mul x gain", "sum_out = Add y sum_in")[: 1 + remembers]
    inputs = {"x": [1, 3]} | ({"sum_in": [1, 3]} if remembers else {})
    model = onnx_model(nodes, inputs, {nodes[-1].output[0]: None}, {"gain": np.float32(gain)})
    folder.mkdir(exist_ok=True)
    return imported(saved(model, folder / "source.onnx"), spec=spec)


def upright(contract, observations):
    """Makes any gravity term point down, in place."""
    for term, kind in contract.observation_kinds.items():
        if kind == "gravity":
            observations[..., contract.observation_terms[term]] = 0, 0, -1
    return observations


def episode(policy, observations):
    from td3_serve import Runner

    runner = Runner(policy)
    return np.array([runner.step(row) for row in observations])


def plain_session(path):
    """ONNX Runtime, with none of our code."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def plain_actions(path, observations):
    """Plain ONNX Runtime's actions for one episode, row by row."""
    session = plain_session(path)
    first, *memory = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in first.shape]
    state = {port.name: np.zeros((1, port.shape[1]), np.float32) for port in memory}
    actions = []
    for row in observations:
        action, *after = session.run(None, {first.name: np.float32(row).reshape(shape), **state})
        state = dict(zip(state, after, strict=True))
        actions.append(action.ravel())
    return np.array(actions)
