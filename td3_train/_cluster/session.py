"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import signal
import socket
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, services, utils

from td3_serve._shared.errors import UsageError

# A resource that marks a Ray which no other node can join.
_PRIVATE = "td3_private"
# Where these are unset, Ray holds each process to its share of the CPUs.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """None unsets a variable."""

    def apply(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """Nodes that start in this block listen on loopback, and call nobody.

    Ray has no option for either. It exchanges 127.0.0.1 for the machine's outer address, unless it
    believes that clusters are off. And even with the dashboard and usage statistics off, it starts
    a process for the statistics, which asks the clouds' metadata addresses where it is.
    """
    with (
        environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


class _Daemon(subprocess.Popen[bytes]):
    """One of a private Ray's processes. It ends with td3, however that ends, and not before.

    A terminal signals td3's whole process group, and systemd or SLURM every process of a job. Ray
    would then take its tasks down before they have saved.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["start_new_session"] = True
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # it is inherited
        try:
            super().__init__(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


def _start(address: str | None, shows_output: bool) -> None:
    before = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    try:
        with (
            _replaced(services, "ConsolePopen", _Daemon),
            _replaced(utils, "set_sigterm_handler", lambda _: None),  # it would exit at once
        ):
            ray.init(
                address or "local",
                resources=None if address else {_PRIVATE: 1.0},
                logging_level=logging.ERROR,
                log_to_driver=shows_output,
            )
    except Exception as error:  # a start that times out is a plain Exception
        failure = f"joined at {address}" if address else "started"
        raise UsageError(f"Ray could not be {failure}: {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)  # Ray's own in C++ prints a crash report


def _expect_listener(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except ValueError:
        raise UsageError(
            f"Ray's address is 'auto' or its head's HOST:PORT, not {address!r}. Run td3 on one of "
            "the cluster's nodes"
        ) from None
    except OSError as error:
        raise UsageError(
            f"no Ray answers at {address}: {error.strerror or error}. Start one with `ray start "
            "--head`, or leave --address out"
        ) from None


@contextmanager
def connected(address: str | None, shows_output: bool = True) -> Iterator[None]:
    """A Ray that the program has joined already is used, and stays."""
    if ray.is_initialized():
        if address:
            raise UsageError("this program has joined a Ray already. Leave the address out")
        yield
        return
    if address == "auto":  # Ray would take the variable itself, unchecked
        address = os.environ.get("RAY_ADDRESS") or address
    with ExitStack() as stack:
        stack.enter_context(environment(RAY_USAGE_STATS_ENABLED="0"))
        if address is None:
            stack.enter_context(keeping_to_this_machine())
            stack.enter_context(environment(**dict.fromkeys(_THREAD_LIMITS)))
            # Ray warns from four times this many processes on, and workers that wait may be many.
            at_once = str(max(16, os.cpu_count() or 1))
            stack.enter_context(environment(RAY_worker_maximum_startup_concurrency=at_once))
        elif address != "auto":
            _expect_listener(address)
        stack.callback(ray.shutdown)
        _start(address, shows_output)
        yield


def is_private() -> bool:
    return _PRIVATE in ray.cluster_resources()


def expect_room(bundles: list[dict[str, float]], owner: str, remedy: str) -> None:
    """Ray would wait without end. That may be right on a cluster that can grow."""
    nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    for kind in ("CPU", "GPU"):
        needs, offers = ([each.get(kind, 0) for each in group] for group in (bundles, nodes))
        if max(needs) > max(offers) or sum(needs) > sum(offers):
            message = (
                f"{owner} needs {sum(needs):g} {kind}s, and Ray has {sum(offers):g}, with at most "
                f"{max(offers):g} on one node"
            )
            if is_private():
                raise UsageError(f"{message}. Lower {remedy}")
            warnings.warn(f"{message}. What does not fit waits for more to join", stacklevel=1)


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def session_folder() -> str:
    """Where this node keeps Ray's own temporary files."""
    own: Any = ray._private.worker.global_worker.node
    return str(own.get_session_dir_path())
