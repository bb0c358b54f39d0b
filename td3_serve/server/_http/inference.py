"""A policy's inputs and outputs in the Open Inference Protocol, and the answer to a request."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from td3_serve import _core
from td3_serve._core import Fault, Status, StepWarning
from td3_serve._runtime.runner import describe_fault
from td3_serve._shared.errors import PolicyError, listing
from td3_serve._shared.observation import Floats
from td3_serve.server._http.reading import Request, RequestError
from td3_serve.server._log import log
from td3_serve.server._repository import Model, Version

VERSION = "1"
# What follows the parameters in a reply.
_OUTSIDE_SPACE = b', "observation_outside_space": true'
OUTPUTS = b'}, "outputs": ['


class Reply(NamedTuple):
    body: bytes
    # Where binary tensors follow the JSON.
    json_length: int | None
    # The part of the JSON that warns of an observation that is out of range.
    warning: bytes = b""


def ports(contract: _core.Contract) -> tuple[dict[str, int], dict[str, int]]:
    inputs, outputs = {"obs": contract.observation_size}, {"actions": contract.action_size}
    if contract.state_size:
        inputs["state_in"] = outputs["state_out"] = contract.state_size
    return inputs, outputs


def describe(model: Model) -> dict[str, Any]:
    policy = model.current.policy
    inputs, outputs = (
        [{"name": name, "datatype": "FP32", "shape": [-1, size]} for name, size in side.items()]
        for side in ports(policy.contract)
    )
    platform = "pytorch_torchscript" if policy.backend == "torchscript" else "onnx_onnxv1"
    fixed = {"name": model.name, "versions": [VERSION], "platform": platform}
    return fixed | {"inputs": inputs, "outputs": outputs}


def _expect_fit(
    request: Request, version: Version, inputs: dict[str, int], outputs: dict[str, int]
) -> None:
    contract = version.contract
    if request.checksum not in (None, contract.checksum):
        message = f"the policy's checksum is {contract.checksum} now"
        raise RequestError(message, 409, metadata=version.metadata)
    # A state that was left out is not taken as zeros: each request would start a new episode.
    if request.inputs.keys() != inputs.keys():
        given = listing(request.inputs) or "none"
        hint = ". This server keeps no sequence's state: send each state_out back as state_in"
        is_due = request.in_sequence and "state_in" in inputs.keys() - request.inputs.keys()
        raise RequestError(f"the inputs must be {listing(inputs)}, not {given}{hint * is_due}")
    for name, size in inputs.items():
        if (shape := list(request.inputs[name].shape)) != [request.rows, size]:
            raise RequestError(f"input {name!r} has the shape {shape}, not {[request.rows, size]}")
    for name in (request.outputs or {}).keys() - outputs.keys():
        raise RequestError(f"there is no output {name!r}; choose from {listing(outputs)}")


def _with_new_state(request: Request, state_size: int) -> Request:
    """For Triton's `sequence_start`, whatever state came with it."""
    zeros = np.zeros((request.rows, state_size), np.float32)
    return replace(request, inputs=request.inputs | {"state_in": zeros})


def _first_outside(rows: Floats, low: Floats, high: Floats) -> tuple[int, int] | None:
    observations = rows[..., : len(low)]
    outside = (observations < low) | (observations > high)
    return divmod(int(outside.argmax()), len(low)) if outside.any() else None


def range_warning(version: Version, rows: Floats, status: Status | None = None) -> bytes:
    """Parameters for the reply, or nothing. Each row begins with an observation.

    A single row's `status` saves the search: without any warning, it has no element.
    """
    if status is not None and status.element is None:
        return b""
    if not (place := _first_outside(rows, *version.warning_range)):
        return b""
    impossible = _first_outside(rows, *version.space)
    text = b', "warning": "observation_out_of_range", "row": %d, "element": %d'
    return text % impossible + _OUTSIDE_SPACE if impossible else text % place


def warning_bits(warning: bytes) -> int:
    """Of what `range_warning` gave."""
    if not warning:
        return 0
    bits = StepWarning.observation_out_of_range
    return bits | StepWarning.observation_outside_space if _OUTSIDE_SPACE in warning else bits


def _step(version: Version, row: int, inputs: list[Floats]) -> tuple[Status, Floats]:
    status, reply = version.step(np.concatenate([values[row] for values in inputs]))
    if status.ok:
        return status, reply
    contract = version.contract
    cause = describe_fault(status, contract.observation_names, contract.action_names)
    place = {"row": row} | ({} if status.element is None else {"element": status.element})
    raise RequestError(f"in row {row}, {cause}", 422, fault=status.fault.name, **place)


def _compute(version: Version, inputs: list[Floats]) -> tuple[Floats, Floats, bytes]:
    observations, split = inputs[0], version.contract.action_size
    if len(observations) == 1:
        status, reply = _step(version, 0, inputs)
        return (
            reply[None, :split],
            reply[None, split:],
            range_warning(version, observations, status),
        )
    states = inputs[1] if len(inputs) > 1 else observations[:, :0]
    actions, next_states = version.policy(observations, states)
    if (faulty := np.isnan(actions[:, 0])).any():
        _step(version, int(faulty.argmax()), inputs)  # the row alone tells which fault it has
        raise PolicyError("a row has a fault only within a batch")
    return actions, next_states, range_warning(version, observations)


def answer(model: Model, version: Version, request: Request) -> Reply:
    inputs, outputs = ports(version.contract)
    if request.starts_sequence and "state_in" in inputs:
        request = _with_new_state(request, inputs["state_in"])
    _expect_fit(request, version, inputs, outputs)
    try:
        *computed, warning = _compute(version, [request.inputs[name] for name in inputs])
    except RequestError:
        raise
    except Exception as error:  # those of the back ends share no base class
        log.error("the back end of %r failed: %r", model.name, error)
        raise RequestError("the back end failed", 500, fault=Fault.backend_failed.name) from None
    results = dict(zip(outputs, computed, strict=False))
    wanted = request.outputs or dict.fromkeys(outputs, request.binary)

    head: dict[str, Any] = {"model_name": model.name, "model_version": VERSION}
    if request.id is not None:
        head["id"] = request.id
    head["parameters"] = {"checksum": version.contract.checksum}
    # Each object is left open, for what follows to be added as bytes.
    text, tail = [json.dumps(head)[:-2].encode(), warning, OUTPUTS], []
    for place, (name, is_binary) in enumerate(wanted.items()):
        values = results[name]
        entry = json.dumps({"name": name, "datatype": "FP32", "shape": values.shape})
        text += [b", " * bool(place), entry[:-1].encode()]
        if is_binary:
            text.append(b', "parameters": {"binary_data_size": %d}}' % values.nbytes)
            tail.append(values.tobytes())
        else:
            text += [b', "data": ', _core.write_numbers(values), b"}"]
    text.append(b"]}")
    return Reply(b"".join(text + tail), sum(map(len, text)) if tail else None, warning)
