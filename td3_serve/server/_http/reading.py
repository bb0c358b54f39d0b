"""An inference request's body, as tensors."""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from td3_serve import _core
from td3_serve._shared.observation import Floats, as_floats

BINARY_LENGTH = "inference-header-content-length"
# Bytes of JSON beside the tensors' data.
_LONGEST_REST = 1 << 14
# All are converted to float32.
_DATATYPES = {
    f"{name}{8 * size}": np.dtype(f"<{kind}{size}")
    for name, kind in (("FP", "f"), ("INT", "i"), ("UINT", "u"))
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


class RequestError(Exception):
    """`details` stand beside "error" in the answer."""

    def __init__(self, message: str, status: int = 400, **details: Any) -> None:
        super().__init__(message)
        self.status, self.details = status, details


@dataclass(frozen=True)
class Request:
    id: str | None
    # Of the policy that it is meant for, if it says so.
    checksum: str | None
    rows: int
    inputs: dict[str, Floats]
    # Of all inputs that came in binary as FP32.
    binary_bytes: int
    # Whether each is wanted in binary. None asks for all, in the manner of `binary`.
    outputs: dict[str, bool] | None
    binary: bool
    # Triton's sequence_id and sequence_start.
    in_sequence: bool = False
    starts_sequence: bool = False


def inflate(body: bytes, encoding: str, most: int) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise RequestError(f"the Content-Encoding must be gzip or deflate, not {encoding!r}", 415)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        inflated = inflater.decompress(body, most + 1)
    except zlib.error as error:
        raise RequestError(f"the body is not {encoding}: {error}") from None
    if len(inflated) > most:
        raise RequestError(f"the body is past the limit of {most} bytes", 413)
    if not inflater.eof:
        raise RequestError("the compressed body is cut short")
    return inflated


def _field(owner: Any, key: str, kind: type, default: Any = ...) -> Any:
    """Without a default, it is required. Some clients write null for what they leave out."""
    if not isinstance(owner, dict):
        raise RequestError(f"an object with {key!r} was expected")
    value = owner.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        words = {dict: "an object", list: "a list", str: "text", int: "a whole number"}
        wanted = words.get(kind, "true or false" if kind is bool else "a list of numbers")
        raise RequestError(f"{key!r} must be {wanted}")
    return value


def _document(text: bytes) -> Any:
    try:
        rest, tensors = _core.lift_tensors(text, _LONGEST_REST)
        if not tensors:
            return json.loads(rest)
        in_order = iter(tensors)
        return json.loads(rest.decode("utf-8-sig"), parse_constant=lambda _: next(in_order))
    except (_core.Error, ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise RequestError(f"the body is not an inference request in JSON: {cause}") from None


def _tensor(entry: Any, binary: memoryview, max_rows: int) -> tuple[Floats, memoryview]:
    """Also gives the binary data that is left."""
    if (dtype := _DATATYPES.get(datatype := _field(entry, "datatype", str))) is None:
        raise RequestError(f"the datatype must be FP32, FP64, FP16 or an integer, not {datatype!r}")
    shape = _field(entry, "shape", list)
    if len(shape) != 2 or not all(type(size) is int and 0 <= size < 1 << 30 for size in shape):
        raise RequestError("the shape must be [rows, elements], also for one row")
    if shape[0] > max_rows:
        raise RequestError(f"{shape[0]} rows are past the limit of {max_rows}", 413)
    size = _field(_field(entry, "parameters", dict, {}), "binary_data_size", int, None)
    due = dtype.itemsize * math.prod(shape)
    if size is None:
        values: Floats = _field(entry, "data", np.ndarray)
    elif size != due or size > len(binary) or entry.get("data") is not None:
        raise RequestError(f"its binary data is not the {due} bytes of {shape}")
    else:
        values, binary = as_floats(np.frombuffer(binary[:size], dtype).copy(), "it"), binary[size:]
    if list(values.shape) not in (shape, [math.prod(shape)]):
        raise RequestError(f"the data has the shape {list(values.shape)}, which is not {shape}")
    return values.reshape(shape), binary


def _read_raw(body: bytes) -> Request:
    """One row of `obs`, without any JSON."""
    if len(body) % 4:
        raise RequestError(f"a raw request must be FP32 numbers, which {len(body)} bytes are not")
    inputs = {"obs": np.frombuffer(body, "<f4").copy()[None]}
    return Request(
        id=None,
        checksum=None,
        rows=1,
        inputs=inputs,
        binary_bytes=len(body),
        outputs=None,
        binary=True,
    )


def read(body: bytes, json_length: str | None, max_rows: int) -> Request:
    """`json_length` is the header that comes with binary tensors."""
    split = len(body)
    if json_length is not None:
        split = int(json_length) if json_length.isdecimal() and len(json_length) < 20 else -1
        if not 0 <= split <= len(body):
            raise RequestError("Inference-Header-Content-Length is not a length within the body")
        if split == 0:
            return _read_raw(body)
    document, binary = _document(body[:split]), memoryview(body)[split:]
    inputs, binary_bytes = {}, 0
    for entry in _field(document, "inputs", list):
        name = _field(entry, "name", str)
        try:
            if name in inputs:
                raise RequestError("it is given twice")
            inputs[name], rest = _tensor(entry, binary, max_rows)
        except RequestError as error:
            raise RequestError(f"input {name!r}: {error}", error.status) from None
        binary_bytes += len(binary) - len(rest) if entry["datatype"] == "FP32" else 0
        binary = rest
    if binary:
        raise RequestError(f"{len(binary)} bytes of binary data belong to no input")

    parameters = _field(document, "parameters", dict, {})
    all_binary = _field(parameters, "binary_data_output", bool, False)
    outputs = {}
    for entry in _field(document, "outputs", list, []):
        options = _field(entry, "parameters", dict, {})
        for name in options.keys() & {"classification", "shared_memory_region"}:
            raise RequestError(f"this server does not have the extension behind {name!r}")
        outputs[_field(entry, "name", str)] = _field(options, "binary_data", bool, all_binary)
    return Request(
        _field(document, "id", str, None),
        _field(parameters, "checksum", str, None),
        max(map(len, inputs.values()), default=0),
        inputs,
        binary_bytes,
        outputs or None,
        all_binary,
        in_sequence=bool(parameters.get("sequence_id")),
        starts_sequence=_field(parameters, "sequence_start", bool, False),
    )
