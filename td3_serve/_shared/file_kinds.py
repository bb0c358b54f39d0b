"""Tells what a file is by its first bytes."""

import re
from typing import NamedTuple

RECORDING_MAGIC = b"TD3REC\r\n"


class FileKind(NamedTuple):
    name: str
    is_log: bool
    # For one who took it for a policy. None where the back ends know better.
    advice: str | None


_REPLAY = "To replay it, put the policy first: `td3 replay POLICY LOG`"
_IMPORT = "Make it one with `td3 import FILE -o policy.onnx`"
_CONVERT = "`td3 import FILE -o policy.onnx` shows how to convert it"
_REBUILD = "It cannot be turned back: `td3 import` the ONNX or torch model that it was made from"
TFLITE = FileKind("a TensorFlow Lite (LiteRT) model", False, _CONVERT)
HDF5 = FileKind("an HDF5 file, such as a Keras model", False, _CONVERT)
KERAS = FileKind("a Keras model", False, _CONVERT)
EXPORTED_PROGRAM = FileKind("a program of torch.export (.pt2)", False, _CONVERT)
JAX = FileKind("a pickle of parameters from Brax or another JAX library", False, _CONVERT)
# By how they begin. The first that fits counts.
_KINDS = {
    re.escape(RECORDING_MAGIC): FileKind("a recording", True, _REPLAY),
    rb"\x89MCAP0|#ROSBAG V|SQLite format 3": FileKind("a ROS bag", True, _REPLAY),
    rb"\x93NUMPY|PK\x03\x04.{26}[^/\0]{1,99}\.npy": FileKind("a NumPy file", True, _REPLAY),
    rb"/\* A policy, exported by td3": FileKind(
        "a C header of td3's", False, "It is for a compiler. Use the .onnx file of the same policy"
    ),
    rb'.{4}\0{4}\{"__metadata__":\{"td3"': FileKind(
        "a checkpoint of td3's", False, "Make it one with `td3 export RUN -o policy.onnx`"
    ),
    rb'.{4}\0{4}\{"': FileKind("a safetensors checkpoint", False, _IMPORT),
    rb".{4}TFL3": TFLITE,
    rb"\x89HDF\r\n": HDF5,
    rb"PK\x03\x04.{26}metadata\.json.{0,99}keras_version": KERAS,
    rb"PK\x03\x04.{26}[^/\0]{0,255}/?(data/weights/|serialized_exported_program)": EXPORTED_PROGRAM,
    rb"\x80[\x02-\x05].{0,200}(?<![a-z_.])(brax|jax|flax)\.": JAX,
    rb".{4}ET\d\d": FileKind("an ExecuTorch program", False, _REBUILD),
    rb".{4}ORTM": FileKind("a model in ONNX Runtime's own format", False, _REBUILD),
    rb"[fp]trt.{0,32}\0": FileKind("a TensorRT engine", False, _REBUILD),
    rb"7767517\r?\n\d+ \d+\s": FileKind("an ncnn model", False, _REBUILD),
    rb"<\?xml[^>]*>\s*<net ": FileKind("an OpenVINO model", False, _REBUILD),
    rb"\x80[\x02-\x05]": FileKind("a pickle, such as an old torch checkpoint", False, _IMPORT),
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": FileKind("an ONNX policy", False, None),
    # The core explains Git LFS pointers and web pages.
    rb"\xff\xfe|\xfe\xff|(?!version https://git-lfs|<|\n\n\n)[^\0-\x08\x0e-\x1f]+\Z": FileKind(
        "text", True, "If it is a log, put the policy first: `td3 replay POLICY LOG`"
    ),
}


def file_kind(data: bytes) -> FileKind | None:
    """So that a whole file of the wrong kind is not called a damaged one of the right kind."""
    start = data[:4096]
    return next((kind for mark, kind in _KINDS.items() if re.match(mark, start, re.DOTALL)), None)
