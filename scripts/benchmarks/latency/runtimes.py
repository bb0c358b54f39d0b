"""The general runtimes on a policy file, from Python: one thread, and their most direct call.

Their input is already in place when the clock starts, and their memory stays at zero, so that they
spend nothing on feeding it back. The converters come from the folder in TD3_CONVERTERS.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.latency import peers
from benchmarks.latency.race import Call
from td3_serve._shared.observation import Floats
from td3_train._exporters.contract import port_sizes
from td3_train._exporters.portable import make_static

_INPUTS = ("obs", "state_in")


class ConversionError(Exception):
    pass


@cache
def _static(policy: Path) -> Path:
    """In a folder of its own, which the converters fill."""
    model, path = onnx.load(policy), policy.with_suffix("") / "static.onnx"
    make_static(model)
    path.parent.mkdir()
    onnx.save(model, path)
    return path


@cache
def _convert(policy: Path, program: str, *options: str) -> Path:
    folder = _static(policy).parent
    search = f"{Path(os.environ['TD3_CONVERTERS']).absolute()}/bin:{os.environ['PATH']}"
    done = subprocess.run(
        [program, *options], cwd=folder, env=os.environ | {"PATH": search}, capture_output=True
    )
    if done.returncode:
        raise ConversionError(f"{Path(program).name} failed: {done.stderr[-200:]!r}")
    return folder


def _buffers(policy: Path) -> dict[str, Floats]:
    sizes = port_sizes(onnx.load(policy))
    return {name: np.zeros((1, size), np.float32) for name, size in sizes.items()}


def onnx_runtime(policy: Path) -> Call:
    opened, buffers = peers.session(_static(policy)), _buffers(policy)
    call = peers.bound(opened, buffers)
    return Call(
        buffers["obs"], opened.run_with_iobinding, (call, None), buffers["actions"], buffers
    )


def litert(policy: Path, weights: str = "float32") -> Call:
    """On XNNPACK. With "dynamic_range_quant" it has int8 weights, and quantises its inputs."""
    from ai_edge_litert.interpreter import Interpreter

    options = "-i static.onnx -o . --tflite_backend flatbuffer_direct -odrqt --non_verbose"
    folder = _convert(policy, "onnx2tf", *options.split())
    interpreter = Interpreter(str(folder / f"static_{weights}.tflite"), num_threads=1)
    interpreter.allocate_tensors()
    ports = [*interpreter.get_input_details(), *interpreter.get_output_details()]
    buffers = {port["name"]: interpreter.tensor(port["index"])() for port in ports}
    for buffer in buffers.values():
        buffer[...] = 0
    # The public `invoke` takes longer, and refuses to run while those arrays exist.
    return Call(
        buffers["obs"], interpreter._interpreter.Invoke, (), buffers["actions"], interpreter
    )


def ncnn(policy: Path) -> Call:
    """It may crash on what pnnx has converted wrongly, so a process of its own tries that first."""
    shapes = (f"[1,{each.size}]" for name, each in _buffers(policy).items() if name in _INPUTS)
    options = "static.onnx", "fp16=0", f"inputshape={','.join(shapes)}"
    folder = _convert(policy, str(files("pnnx") / "pnnx"), *options)
    trial = multiprocessing.get_context("fork").Process(
        target=lambda: _in_ncnn(policy, folder).time(np.zeros((1, 1), np.float32), None)
    )
    trial.start()
    trial.join()
    if trial.exitcode:
        raise ConversionError("ncnn fails on what pnnx wrote")
    return _in_ncnn(policy, folder)


def _in_ncnn(policy: Path, folder: Path) -> Call:
    """It runs a graph only through an extractor, which is made anew for each call."""
    import ncnn

    net, buffers = ncnn.Net(), _buffers(policy)
    net.opt.num_threads = 1
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    stem = folder / "static.ncnn"
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        sys.exit(1)
    given = [ncnn.Mat(buffers[name][0]) for name in _INPUTS if name in buffers]
    inputs, outputs = list(zip(net.input_indexes(), given, strict=True)), net.output_indexes()
    action = net.output_names().index("out0")

    def step() -> Any:
        extractor = net.create_extractor()
        for index, values in inputs:
            extractor.input(index, values)
        return [extractor.extract(index) for index in outputs][action][1]

    return Call(buffers["obs"], step, kept=buffers)


def openvino(policy: Path) -> Call:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(_static(policy), "CPU", settings).create_infer_request()
    buffers = _buffers(policy)
    for name, buffer in buffers.items():
        request.set_tensor(name, openvino.Tensor(buffer, shared_memory=True))
    # Its base class's `infer` leaves out the conversion of inputs and outputs.
    infer = super(openvino.InferRequest, request).infer
    return Call(buffers["obs"], infer, ({}, True, False), buffers["actions"], buffers)


RUNTIMES: dict[str, Callable[[Path], Call]] = {
    "litert": litert,
    "ncnn": ncnn,
    "openvino": openvino,
    "onnxruntime": onnx_runtime,
}
litert_int8 = partial(litert, weights="dynamic_range_quant")
