"""The answer to each frame, whatever carried it."""

import json
import logging

import numpy as np

from td3_serve import _core, frame
from td3_serve.frame import Frame, FrameError, Kind
from td3_serve.policy import Policy

_log = logging.getLogger(__name__)
_MAX_HELLO = 4096


class Responder:
    """One connection's means of answering. It belongs to one thread."""

    def __init__(self, policy: Policy) -> None:
        self._contract = contract = policy.contract
        self._checksum = frame.checksum_number(contract.checksum)
        self._evaluator = _core.Evaluator(policy._loaded.core)
        self._request = np.zeros(contract.observation_size + contract.state_size, np.float32)
        self._request_bytes = self._request.data.cast("B")
        self._reply = np.zeros(contract.action_size + contract.state_size, np.float32)
        self.max_payload = max(self._request.nbytes, _MAX_HELLO)

    def answer(self, request: Frame) -> bytes:
        """Raises `FrameError` for a request that no client of this policy would send."""
        if request.kind not in (Kind.HELLO, Kind.STEP):
            raise FrameError(f"a request cannot have the kind {request.kind}")
        # A step meant for another policy is told which one is here, and gets no action.
        if request.kind == Kind.HELLO or request.checksum != self._checksum:
            kind, payload = Kind.CONTRACT, json.dumps(self._contract.metadata).encode()
        else:
            kind, payload = self._step(request.payload)
        return frame.encode(kind, request.sequence, self._checksum, payload)

    def _step(self, payload: bytes) -> tuple[Kind, bytes]:
        if len(payload) != self._request.nbytes:
            raise FrameError(f"a step has {self._request.nbytes} bytes, not {len(payload)}")
        self._request_bytes[:] = payload
        status = self._evaluator.answer(self._request, self._reply)
        if status.ok:
            return Kind.ACTION, self._reply.tobytes()
        if exception := _core.take_backend_exception():
            _log.error("the back end failed: %r", exception)
        element = -1 if status.element is None else status.element
        return Kind.FAULT, frame.FAULT.pack(status.fault, element)
