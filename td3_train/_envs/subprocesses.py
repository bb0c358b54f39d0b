"""The subprocesses of an AsyncVectorEnv: why one has ended, and closing the others without it."""

import mmap
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gymnasium.vector import AsyncVectorEnv

_CLOSING_SECONDS = 1.5


class ExitReporter:
    """gymnasium passes on what an env raises in a subprocess, but not that it called sys.exit."""

    def __init__(self, describe: Callable[[BaseException], str]) -> None:
        self._describe = describe
        self._shared = mmap.mmap(-1, 4096)
        multiprocessing.util.register_after_fork(self, ExitReporter.listen_in_child)

    def listen_in_child(self) -> None:
        process: Any = multiprocessing.current_process()
        run = process.run

        def run_and_tell() -> None:
            try:
                run()
            except SystemExit as error:
                words = f"{process.pid} {self._describe(error)}\0".encode(errors="replace")[:4096]
                self._shared[: len(words)] = words
                raise

        process.run = run_and_tell

    def of(self, pid: int | None) -> str | None:
        """Only a forked process leaves any."""
        own, _, words = self._shared[:].partition(b"\0")[0].decode(errors="replace").partition(" ")
        return words if own == str(pid) else None


def vector_env_of(error: BaseException) -> AsyncVectorEnv | None:
    """The one whose method has raised this, which may be its constructor."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((owner for owner in owners if isinstance(owner, AsyncVectorEnv)), None)


def describe_loss(error: BaseException, last_words: ExitReporter) -> str | None:
    """If this error is the broken pipe to a subprocess."""
    if not isinstance(error, EOFError | ConnectionError):
        return None
    processes = [each for each in getattr(vector_env_of(error), "processes", ()) if each.pid]
    if not processes:
        return None
    # Its pipe closes a moment before its status is there.
    ended = multiprocessing.connection.wait([each.sentinel for each in processes], timeout=2)
    lost = {number: each for number, each in enumerate(processes) if each.sentinel in ended}
    for number, process in lost.items():
        if words := last_words.of(process.pid):
            return f"in subprocess {number}, {words}"
    for number, process in lost.items():
        process.join(1)
        if (code := process.exitcode or 0) < 0:
            return f"subprocess {number} was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"subprocess {number} exited with status {code}"
    return None


def end_if_broken(env: Any, has_failed: bool) -> None:
    """Before `close`, which would wait without end for the answers of a step that was cut short."""
    inner = getattr(env, "unwrapped", env)
    if not isinstance(inner, AsyncVectorEnv) or inner.closed or not hasattr(inner, "processes"):
        return
    if not has_failed and all(process.is_alive() for process in inner.processes):
        return
    inner.closed = True
    pipes = list(filter(None, inner.parent_pipes))
    processes = [process for process in inner.processes if process.pid]
    for pipe in pipes:
        with suppress(OSError):
            pipe.send(("close", None))
    deadline = time.monotonic() + _CLOSING_SECONDS
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()
