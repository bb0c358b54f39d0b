"""What td3 does not read, and the lines that turn it into something that it does."""

import re
from pathlib import Path

from td3_serve._shared import file_kinds as kinds

_THEN = "Then import policy.onnx"

TRACE = """\
With the actor's own code, save it as TorchScript, and import that:

    torch.jit.trace(actor.eval(), torch.zeros(1, observation_size)).save("actor.pt")"""

PICKLED_MODULE = """\
If you trust it, load it where its code is installed, and import the TorchScript that this saves:

    actor = torch.load(FILE, weights_only=False)  # or the part of it that is the actor
    torch.jit.trace(actor.eval(), torch.zeros(1, observation_size)).save("actor.pt")"""

PICKLED_EXTRAS = """\
If you trust it, save the actor's state dict alone, and import that. A normaliser goes into a spec:

    actor = torch.load(FILE, weights_only=False)["actor"]  # or whichever key holds it
    torch.save(actor, "actor.pth")"""

TRACE_RECURRENT_PPO = """\
Load the model with your own code, and import the TorchScript that this saves, with \
--state h=output_1 --state c=output_2:

    import torch; p = model.policy.cpu().eval().requires_grad_(False)
    low, high = torch.tensor(p.action_space.low).ravel(), torch.tensor(p.action_space.high).ravel()
    def act(obs, h, c):
        a, (h, c) = p._predict(obs, (h, c), torch.zeros(1), deterministic=True)
        return low + (a + 1) / 2 * (high - low) if p.squash_output else a.clamp(low, high), h, c
    p.forward, zeros = act, [torch.zeros(p.lstm_hidden_state_shape) for _ in "hc"]
    torch.jit.trace(p, (torch.zeros(1, *p.observation_space.shape), *zeros)).save("actor.pt")"""

TRACE_SB3 = """\
Load the model with your own code, and import the TorchScript that this saves:

    import torch; p = model.policy.cpu().eval().requires_grad_(False)
    low, high = torch.tensor(p.action_space.low).ravel(), torch.tensor(p.action_space.high).ravel()
    parts = getattr(p.observation_space, "spaces", None)
    def act(*obs):
        a = p._predict(dict(zip(parts, obs)) if parts else obs[0], deterministic=True)
        return low + (a + 1) / 2 * (high - low) if p.squash_output else a.clamp(low, high)
    spaces = parts.values() if parts else [p.observation_space]
    p.forward = act
    torch.jit.trace(p, [torch.zeros(1, *s.shape) for s in spaces]).save("actor.pt")"""

SAVE_VEC_NORMALIZE = """\
If you trust the pickle, save its statistics as arrays:

    import numpy, pickle; v = pickle.load(open("vecnormalize.pkl", "rb")); r = v.obs_rms if v.norm_obs else {}
    numpy.savez("normalizer.npz", epsilon=v.epsilon, clip=v.clip_obs, **{f"{k}/{n}": getattr(s, n) for k, s in (r if isinstance(r, dict) else {"": r}).items() for n in ("mean", "var")})

Then import the model with --spec, and a spec that has:

    [normalizer]
    formula = "sb3"
    file = "normalizer.npz\""""  # noqa: E501

_TFLITE = f"""\
it is a TensorFlow Lite (LiteRT) model. Convert it to ONNX:

    pip install tensorflow tf2onnx
    python -m tf2onnx.convert --tflite FILE --output policy.onnx

{_THEN}"""

_KERAS = f"""\
it is a Keras model. If you trust it, convert it to ONNX:

    pip install tensorflow tf2onnx{{package}}
    python -c 'import sys, {{module}}; {{module}}.models.load_model(sys.argv[1], compile=False).export("saved_model")' FILE
    python -m tf2onnx.convert --saved-model saved_model --output policy.onnx

{_THEN}"""  # noqa: E501
_KERAS_2 = _KERAS.format(package=" tf-keras", module="tf_keras")
_KERAS_3 = _KERAS.format(package="", module="keras")

_SAVED_MODEL = f"""\
it is a TensorFlow SavedModel. If you trust it, convert it to ONNX:

    pip install tensorflow tf2onnx
    python -m tf2onnx.convert --saved-model FILE --output policy.onnx

{_THEN}"""

_EXPORTED_PROGRAM = f"""\
it is a program of torch.export (.pt2), whose loading can run code. If you trust it, convert it:

    python -c 'import sys, torch; torch.onnx.export(torch.export.load(sys.argv[1]), f="policy.onnx")' FILE

{_THEN}"""  # noqa: E501

_BRAX = f"""\
it holds parameters of Brax or another JAX library, without the code that uses them. Install \
jax2onnx, and where you have training's make_inference_fn and params, run:

    import jax2onnx, onnx
    policy = make_inference_fn(params, deterministic=True)
    act = lambda obs: policy(obs, None)[0]  # for a dict, policy({{"state": obs}}, None)[0]
    onnx.save(jax2onnx.to_onnx(act, [(1, observation_size)]), "policy.onnx")

{_THEN}"""

_ADVICE = {
    kinds.TFLITE: _TFLITE,
    kinds.KERAS: _KERAS_3,
    kinds.EXPORTED_PROGRAM: _EXPORTED_PROGRAM,
    kinds.JAX: _BRAX,
}


def for_file(kind: kinds.FileKind | None, data: bytes) -> str | None:
    if kind != kinds.HDF5:
        return _ADVICE.get(kind) if kind else None
    if b"model_config" not in data:
        return "it is an HDF5 file without a model. In Keras, save one with model.save"
    # Each version of Keras reads its own files best.
    return _KERAS_3 if re.search(rb'"(DTypePolicy|batch_shape)"', data) else _KERAS_2


def for_folder(folder: Path) -> str | None:
    if (folder / "saved_model.pb").exists():
        return _SAVED_MODEL
    marks = [*folder.glob("_CHECKPOINT_METADATA"), *folder.glob("*/_CHECKPOINT_METADATA")]
    return _BRAX if marks else None
