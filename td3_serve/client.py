"""A policy on a server, behind the same guard as a local one."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Self, Unpack

import numpy as np

from td3_serve import _core, frame
from td3_serve._core import Fault, Status
from td3_serve.address import DEFAULT_URL, Address
from td3_serve.connection import Connection, DeadlineError
from td3_serve.errors import PolicyError, UsageError
from td3_serve.frame import Frame, FrameError, Kind
from td3_serve.observation import Floats
from td3_serve.runner import Fallback, Guarded, GuardOptions


def _read_contract(reply: Frame) -> _core.Contract:
    try:
        if reply.kind != Kind.CONTRACT:
            raise ValueError(f"a frame of kind {reply.kind} came instead")
        return _core.read_contract(json.loads(reply.payload))
    except (ValueError, TypeError, RecursionError, _core.Error) as error:
        raise FrameError(f"the server's contract cannot be read: {error}") from None


class _Remote:
    """The back end that asks a server."""

    def __init__(self, address: Address, timeout: float, connect_timeout: float) -> None:
        self._timeout = timeout
        self._connection: Connection | None = None
        self._closed = False
        self.last_error = ""
        try:
            self._target = address.resolve()  # once: a name lookup has no deadline
            deadline = time.monotonic() + connect_timeout
            self.contract = _read_contract(self._exchange(Kind.HELLO, 0, b"{}", deadline))
        except (OSError, FrameError, DeadlineError) as error:
            self.close()
            cause = str(error) or f"no answer in {connect_timeout} s"
            raise PolicyError(f"no policy at {address}: {cause}. Is `td3 serve` running?") from None
        self._checksum = frame.checksum_number(self.contract.checksum)

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _exchange(self, kind: Kind, checksum: int, payload: bytes, deadline: float) -> Frame:
        if self._closed:
            raise ConnectionError("the client is closed")
        if not self._connection:
            self._connection = Connection(*self._target)
        self._connection.send(kind, checksum, payload, deadline)
        return self._connection.receive(deadline)

    def bind(self, *buffers: Floats) -> Callable[[], Status | None]:
        return partial(self._step, *buffers)

    def _step(
        self, obs: Floats, state: Floats, action: Floats, next_state: Floats
    ) -> Status | None:
        deadline = time.monotonic() + self._timeout
        self.last_error = ""
        try:
            payload = obs.tobytes() + state.tobytes()
            reply = self._exchange(Kind.STEP, self._checksum, payload, deadline)
            if time.monotonic() > deadline:
                raise DeadlineError
            return self._read_reply(reply, action, next_state)
        except DeadlineError:
            return Status(Fault.missed_deadline)
        except OSError as error:
            self._disconnect()
            self.last_error = str(error)
            return Status(Fault.missed_deadline)
        except BaseException:  # Ctrl-C too: the stream may have been left within a frame
            self._disconnect()
            raise

    def _read_reply(self, reply: Frame, action: Floats, next_state: Floats) -> Status | None:
        if reply.checksum != self._checksum:
            raise FrameError("the server has another policy now. Make a new Client to use it")
        if reply.kind == Kind.FAULT and len(reply.payload) == frame.FAULT.size:
            fault, element = frame.FAULT.unpack(reply.payload)
            return Status(Fault(fault) or Fault.backend_failed, element)
        if reply.kind != Kind.ACTION or len(reply.payload) != action.nbytes + next_state.nbytes:
            raise FrameError("the server's reply is not an action of this policy")
        values = np.frombuffer(reply.payload, np.float32)
        action[:], next_state[:] = values[: action.size], values[action.size :]
        return None


class Client(Guarded):
    """A `Runner` whose policy runs in `td3 serve`.

    Each step returns within `timeout` seconds; no reply by then is a fault. The client holds the
    policy's memory, so a lost reply or a restarted server cannot put the two out of step.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        timeout: float = 0.1,
        fallback: Fallback = "raise",
        *,
        connect_timeout: float = 5.0,
        **options: Unpack[GuardOptions],
    ) -> None:
        for name, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
            if not 0 < seconds < math.inf:
                raise UsageError(f"{name} must be a positive number of seconds, not {seconds}")
        self._remote = remote = _Remote(Address.parse(url), timeout, connect_timeout)
        try:
            super().__init__(
                _core.Policy(remote.contract, remote.bind, remote=True), fallback, options
            )
        except BaseException:
            remote.close()
            raise

    def close(self) -> None:
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cause(self, exception: BaseException | None) -> str:
        cause = super()._cause(exception)
        lost = self.status.fault == Fault.missed_deadline and self._remote.last_error
        return f"{cause} ({lost})" if lost else cause
