"""A client's steps. The C++ side begins and ends each, and calls `_ask` unless all goes well."""

import json
import math
import os
import ssl
import time
import weakref
from numbers import Real
from typing import Any, Self, Unpack

from td3_serve import _core
from td3_serve._client.frames import FrameLink
from td3_serve._client.http import HttpLink
from td3_serve._client.link import Endpoint, Link, RefusedError
from td3_serve._core import Fault, ProtocolError
from td3_serve._protocol.address import DEFAULT_URL, Address
from td3_serve._protocol.frame import Frame, Kind, checksum_of
from td3_serve._protocol.tokens import choose_token
from td3_serve._runtime.compatibility import REPLACES, unrelated, wider_bounds
from td3_serve._runtime.options import Fallback, GuardOptions
from td3_serve._runtime.runner import Guarded
from td3_serve._shared.errors import PolicyError, UsageError, printable
from td3_serve._shared.observation import Floats

# Waiting ends this long before the deadline, or a tenth of the timeout, for the thread to wake up.
_MARGIN = 0.0005
# Seconds between attempts to connect within one step. The last one repeats.
_PAUSES = (0, 0.001, 0.002, 0.005, 0.01, 0.02)

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


def _forget_connections() -> None:
    """Two processes on one connection would take each other's replies."""
    for client in _clients:
        client._disconnect()


os.register_at_fork(after_in_child=_forget_connections)


def _read_contract(reply: Frame) -> tuple[_core.Contract, list[str]]:
    """Also gives the checksums of the policies that it has replaced on its server."""
    try:
        entries = json.loads(reply.payload)
        replaced = entries.pop(REPLACES, "").split()
        return _core.read_contract(entries), replaced
    except (ValueError, TypeError, AttributeError, RecursionError, _core.Error) as error:
        raise ProtocolError(f"the server's contract cannot be read: {error}"[:300]) from None


def _tls(address: Address, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | None:
    if address.scheme != "https":
        if ca_file is not None:
            raise UsageError(f"ca_file needs an https:// address: {address} is not encrypted")
        return None
    try:
        return ssl.create_default_context(cafile=None if ca_file is None else os.fspath(ca_file))
    except OSError as error:
        raise UsageError(f"the ca_file {ca_file} cannot be read: {error}") from None


class Client(Guarded):
    """A `Runner` whose policy runs in `td3 serve`.

    Each step returns within `timeout` seconds, reconnecting included; no reply by then is a fault.
    The client holds the policy's memory, so a lost reply or a restarted server cannot put the two
    out of step. `policy` names one of several, and `token` stands in for TD3_TOKEN.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        timeout: float = 0.1,
        fallback: Fallback = "raise",
        *,
        policy: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        connect_timeout: float = 5.0,
        **options: Unpack[GuardOptions],
    ) -> None:
        for name, seconds in (("timeout", timeout), ("connect_timeout", connect_timeout)):
            if not (isinstance(seconds, Real) and 0 < seconds < math.inf):
                raise UsageError(f"{name} must be a positive number of seconds, not {seconds!r}")
        address = Address.parse(url)
        self._link: Link | None = None
        self._remote = _core.Remote(timeout - min(_MARGIN, timeout / 10))
        self._closed = False
        self._trouble = ""
        # The contract of a served policy that does not fit, and why.
        self._unfit: tuple[bytes | None, str] = None, ""
        # A connection is given up after this long without an answer: its server may be unplugged.
        self._patience, self._connect_timeout = max(1.0, 3 * timeout), connect_timeout
        self._silent_since, self._evaluations = 0.0, -1
        try:
            secrets = choose_token(token), _tls(address, ca_file)
            self._endpoint = Endpoint(address, *address.resolve(), policy, *secrets)
            self._first = contract = self._first_contract()
            self._followed = {contract.checksum}
            super().__init__(self._remote.policy(contract), fallback, options)
        except BaseException as error:
            self._disconnect()
            if not isinstance(error, OSError | ProtocolError | RefusedError):
                raise
            advice = ". Is `td3 serve` running?" if isinstance(error, OSError) else ""
            raise PolicyError(f"no policy at {address}: {printable(str(error))}{advice}") from None
        self._remote_half = self._remote
        _clients.add(self)

    def send(self, obs: Any, age: float | None = None) -> None:
        """The first half of `step`, which does not wait. The deadline counts from here."""
        self._begin(obs, age)

    def collect(self, out: Floats | None = None) -> Floats:
        """The second half: the action for what was sent. Past the deadline it is a fault."""
        return self._finish(out)

    def close(self) -> None:
        """Later steps are faults."""
        self._closed = True
        self._remote.caller = None
        if not self._stepping:  # a step in another thread must not lose its socket
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _first_contract(self) -> _core.Contract:
        link = self._connection()
        if not (reply := link.open(time.monotonic() + self._connect_timeout)):
            raise TimeoutError(f"no answer in {self._connect_timeout} s")
        self._remote.caller = link.caller
        return _read_contract(reply)[0]

    def _connection(self) -> Link:
        if not self._link:
            self._link = (HttpLink if self._endpoint.address.is_http else FrameLink)(self._endpoint)
        return self._link

    def _disconnect(self) -> None:
        self._remote.caller, self._remote.posted = None, False
        link, self._link = self._link, None
        if link:
            link.close()

    def _ask(self, deadline: float | None) -> None:
        """Gets the step's answer by the deadline. Without one, it only sends what it can."""
        pauses = iter(_PAUSES)
        self._trouble = ""
        while True:
            try:
                if not self._advance(deadline) and deadline:
                    self._after_miss()
                return
            except BaseException as error:  # Ctrl-C too: it may have come within a frame
                self._disconnect()
                if not isinstance(error, OSError | ProtocolError | RefusedError):
                    raise
                self._trouble = str(error)
                if not isinstance(error, OSError):
                    return self._remote.fail(Fault.backend_failed)
            pause = next(pauses, _PAUSES[-1])
            if not deadline or time.monotonic() + pause >= deadline:
                return
            time.sleep(pause)

    def _advance(self, deadline: float | None) -> bool:
        """Returns whether the step has its outcome."""
        if self._closed:
            raise RefusedError("the client is closed")
        remote, link = self._remote, self._connection()
        while True:
            if link.is_open:
                if not remote.posted:
                    link.post(self._contract, remote.request())
                    remote.posted = True
                reply = link.reply(deadline) if deadline else None
            else:
                reply = link.open(deadline or 0)
                remote.caller = None if self._closed else link.caller
            if not reply:
                return False
            if reply.kind != Kind.CONTRACT:
                remote.answer(reply.kind, reply.checksum, reply.payload)
                return True
            if not self._follow(reply):
                self._trouble = self._unfit[1]
                remote.fail(Fault.backend_failed)
                return True
            if deadline and time.monotonic() >= deadline:
                return False

    def _follow(self, reply: Frame) -> bool:
        """Takes up the policy that the server has now, if it is safe to and `swap` allows it."""
        self._remote.posted = False
        if reply.checksum == checksum_of(self._contract):
            return True
        if reply.payload == self._unfit[0]:
            return False
        contract, replaced = _read_contract(reply)
        # Whoever reloads a server vouches for the new policy. A restart may bring any.
        is_vouched_for = not self._followed.isdisjoint([contract.checksum, *replaced])
        why = wider_bounds(self._first, contract)
        why = why or (None if is_vouched_for else unrelated(self._contract, contract))
        if not why:
            try:
                self._swap(self._remote.policy(contract))
            except _core.Error as error:
                why = str(error)
        if why:
            remedy = "Make a new Client to use it"
            self._unfit = reply.payload, f"the server has another policy now, and {why}. {remedy}"
            return False
        self._followed.add(contract.checksum)
        self._contract = contract
        self._make_request()
        return True

    def _after_miss(self) -> None:
        now, evaluations = time.monotonic(), self.counters.evaluations
        if evaluations != self._evaluations:
            self._silent_since, self._evaluations = now, evaluations
        if link := self._link:
            patience = self._patience if link.is_open else self._connect_timeout
            if now - max(link.born, self._silent_since) > patience:
                self._disconnect()

    def _cause(self, exception: BaseException | None) -> str:
        cause = super()._cause(exception)
        is_remote = self.status.fault in (Fault.missed_deadline, Fault.backend_failed)
        return f"{cause} ({printable(self._trouble)})" if is_remote and self._trouble else cause
