"""Reads an ONNX file within the loader's limits, with its external weights."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from td3_serve import _core
from td3_serve._shared.errors import PolicyError
from td3_train._exporters import walk


def _sha1(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def _external_bytes(
    tensor: onnx.TensorProto, folder: Path, room: int, sha1: Callable[[Path], str]
) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        path = (folder / location).resolve()
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
    except (ValueError, RuntimeError):
        raise PolicyError(f"the place of the tensor {tensor.name!r} is malformed") from None
    if Path(location).is_absolute() or not path.is_relative_to(folder):
        raise PolicyError(
            f"its weights are said to be in {location!r}, which is outside the model's folder or "
            "links to outside it. Copy them into that folder"
        )
    if not path.is_file():
        raise PolicyError(
            f"its weights are in {location!r}, which is not beside it. Copy both files"
        )
    rest = path.stat().st_size - offset
    length = rest if length < 0 else length
    if offset < 0 or not 0 <= length <= rest:
        raise PolicyError(
            f"{location!r} is too short for the weights: it is truncated, or a Git LFS pointer"
        )
    if length > room:
        raise PolicyError(f"with its weights it is past the limit of {_core.max_file_bytes} bytes")
    if (checksum := entries.get("checksum")) and checksum.lower() != sha1(path):
        raise PolicyError(
            f"{location!r} does not have the checksum that the model states: it is damaged, or "
            "holds another model's weights. Copy both files again"
        )
    with path.open("rb") as file:
        file.seek(offset)
        return bytes(file.read(length))


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A function imports operator sets of its own, which may be others than the model's."""
    from onnx.inliner import inline_local_functions

    for opset in (each for function in model.functions for each in function.opset_import):
        if all(opset.domain != each.domain for each in model.opset_import):
            model.opset_import.append(opset)
    try:
        # Converting a call needs the types of its inputs and outputs.
        typed = onnx.shape_inference.infer_shapes(model)
        return inline_local_functions(typed, convert_version=True)
    except Exception as error:  # its errors share no base class
        raise PolicyError(f"its functions cannot be inlined: {error}") from None


def _expect_dense(graph: onnx.GraphProto) -> None:
    """onnx_ir drops a sparse initializer, and cannot read a sparse attribute."""
    attributes = (attribute for node in walk.nodes(graph) for attribute in node.attribute)
    if any(each.sparse_initializer for each in walk.graphs(graph)) or any(
        each.HasField("sparse_tensor") or each.sparse_tensors for each in attributes
    ):
        raise PolicyError("it stores weights as sparse tensors. Export it with dense ones")


def read_model(data: bytes, folder: Path) -> onnx.ModelProto:
    _core.canonical_form(data)  # refuses what is malformed or past a limit
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise PolicyError(f"this is no valid ONNX file: {error}") from None
    if model.functions:
        model = _inlined(model)
    _expect_dense(model.graph)
    room, sha1 = _core.max_file_bytes - len(data), cache(_sha1)
    for tensor in walk.tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _external_bytes(tensor, folder.resolve(), room, sha1)
            room -= len(tensor.raw_data)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    for entry in [*model.opset_import, *walk.nodes(model.graph)]:
        if entry.domain == "ai.onnx":
            entry.domain = ""
    _core.canonical_form(model.SerializeToString())
    return model
