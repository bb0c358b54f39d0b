"""td3's peers in Python, each set up for speed. A buffer has a row for each observation."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium.spaces import Box

from benchmarks.latency.networks import Network
from benchmarks.latency.race import Call
from td3_serve._shared.observation import Floats

_MODULES = {"relu": torch.nn.ReLU, "elu": torch.nn.ELU, "tanh": torch.nn.Tanh}


def session(path: Path, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def bound(opened: Any, buffers: dict[str, Floats]) -> Any:
    """A binding of all its ports to these arrays."""
    binding, inputs = opened.io_binding(), {port.name for port in opened.get_inputs()}
    for name, array in buffers.items():
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return binding


def onnx_runtime(network: Network, buffer: Floats, threads: int = 1) -> Call:
    opened = session(network.path, threads)
    out = np.zeros((len(buffer), network.sizes[-1]), np.float32)
    binding = bound(opened, {"obs": buffer, "actions": out})
    return Call(buffer, opened.run_with_iobinding, (binding,), out)


def sequential(network: Network) -> torch.nn.Module:
    model = torch.nn.Sequential()
    for weights, bias, activation in network.layers:
        linear = torch.nn.Linear(*reversed(weights.shape))
        linear.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
        model.append(linear)
        if activation != "none":
            model.append(_MODULES[activation]())
    return model.eval().requires_grad_(False)


def torch_eager(network: Network, buffer: Floats) -> Call:
    return Call(buffer, sequential(network), (torch.from_numpy(buffer),))


def torchscript(network: Network, buffer: Floats) -> Call:
    tensor = torch.from_numpy(buffer)
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        frozen = torch.jit.optimize_for_inference(torch.jit.trace(sequential(network), tensor))
    return Call(buffer, frozen.forward, (tensor,))


def numpy(network: Network, buffer: Floats) -> Call:
    """With no array allocated in a call."""
    zero, one = np.zeros((), np.float32), np.ones((), np.float32)
    layers = [(w, b, kind, np.empty_like(b), np.empty_like(b)) for w, b, kind in network.layers]

    def step(x: Floats) -> Floats:
        for weights, bias, activation, y, below in layers:
            x = np.add(np.dot(weights, x, y), bias, y)
            if activation == "relu":
                np.maximum(y, zero, out=y)
            elif activation == "elu":  # e^x - 1 is never below x
                np.subtract(np.exp(np.minimum(y, zero, out=below), below), one, below)
                np.maximum(y, below, out=y)
            elif activation == "tanh":
                np.tanh(y, y)
        return x

    return Call(buffer, step, (buffer[0],))


def stable_baselines3(network: Network, buffer: Floats) -> Call:
    """Its actors always end in a tanh."""
    from stable_baselines3.td3.policies import TD3Policy

    inputs, *hidden, outputs = network.sizes
    policy = TD3Policy(
        Box(-np.inf, np.inf, (inputs,)),
        Box(-1, 1, (outputs,)),
        lambda _: 0.0,
        net_arch=hidden,
        activation_fn=_MODULES[network.layers[0].activation],
    )
    policy.actor.mu.load_state_dict(sequential(network).state_dict())
    return Call(buffer, lambda: policy.predict(buffer[0], deterministic=True)[0])
