"""One client's steps, beside ONNX Runtime in-process and beside an echo that computes nothing."""

import multiprocessing
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.latency.race import Call, Condition, Figures, expect_agreement, race
from benchmarks.serve.process import serving
from td3_serve import Client, Policy, Runner
from td3_serve._core import PolicyFile
from td3_serve._runtime.backends.onnx_runtime import Session
from td3_serve._shared.observation import Floats

_HEADER = 24


def _echo(connection: socket.socket, reply: bytes, processors: set[int]) -> None:
    os.sched_setaffinity(0, processors)
    while connection.recv(4096):
        connection.send(reply)


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        pair = socket.create_connection(listening.getsockname()), listening.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


@contextmanager
def _echoed(scheme: str, buffer: Floats, actions: int, processors: set[int]) -> Iterator[Call]:
    """Blocking sockets, no deadline, and as many bytes as the frames have."""
    ours, theirs = _tcp_pair() if scheme == "tcp" else socket.socketpair()
    arguments = theirs, bytes(_HEADER + 4 * actions), processors
    process = multiprocessing.get_context("fork").Process(target=_echo, args=arguments)
    process.start()
    request, send, receive = bytes(_HEADER + buffer.nbytes), ours.send, ours.recv
    with ours, theirs:
        try:
            yield Call(buffer, lambda: send(request) and receive(4096))
        finally:
            process.terminate()


@contextmanager
def _on(processors: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, processors)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _race(
    path: Path,
    rows: Floats,
    scratch: Path,
    turns: int,
    ours: set[int],
    theirs: set[int],
    spin: bool,
) -> Figures:
    policy = Policy(path)
    buffer, out = np.zeros_like(rows[0]), np.zeros(policy.contract.action_size, np.float32)
    nothing, model = np.zeros(0, np.float32), path.read_bytes()
    peer = Session(PolicyFile(model).signature, model)
    contestants = {
        "onnxruntime in-process": Call(buffer, peer.bind(buffer, nothing, out, nothing), (), out),
        "td3 in-process": Call(buffer, Runner(policy).step, (buffer, out)),
    }
    with ExitStack() as stack:
        with _on(theirs):
            server = stack.enter_context(serving(path, scratch / "s", *["--spin"] * spin))
        for scheme in ["unix"] if spin else server.urls:
            client = stack.enter_context(Client(server.urls[scheme], 0.1))
            contestants[f"td3 {scheme}"] = Call(buffer, client.step, (buffer, out))
        for name, contestant in contestants.items():
            expect_agreement(name, contestant, rows[:64], policy(rows[:64]), 1e-4)
        for scheme in [] if spin else ["unix", "tcp"]:
            echo = _echoed(scheme, buffer, len(out), theirs)
            contestants[f"echo {scheme}"] = stack.enter_context(echo)
        with _on(ours):
            return race(contestants, rows, Condition(turns, 250, 50))


def measure(path: Path, rows: Floats, scratch: Path, effort: float) -> dict[str, Figures]:
    """Waking another processor costs several times what a switch on one does, so both are timed."""
    allowed = os.sched_getaffinity(0)
    first, last = {min(allowed)}, {max(allowed)}
    placements = {
        "spinning": (allowed, allowed, True),
        "sleeping": (allowed, allowed, False),
        "sleeping, on one processor": (first, first, False),
        "sleeping, on two processors": (first, last, False),
    }
    turns = max(1, round(100 * effort))
    return {name: _race(path, rows, scratch, turns, *each) for name, each in placements.items()}
