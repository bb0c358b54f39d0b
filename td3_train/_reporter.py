"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich
from rich.console import Console

from td3_serve._shared.errors import printable_lines
from td3_serve._shared.streams import lossy


def say(message: str) -> None:
    print(printable_lines(message), file=lossy(sys.stderr), flush=True)


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        console = Console(file=lossy(sys.stderr))
        self._bar = rich.Progress(
            rich.BarColumn(),
            rich.MofNCompleteColumn(),
            rich.TimeElapsedColumn(),
            rich.TimeRemainingColumn(),
            console=console,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not (enabled and console.is_terminal),
        )
        self._task = self._bar.add_task("")

    def say(self, message: str) -> None:
        if self._enabled:
            say(message)

    @contextmanager
    def showing(self, done: int, total: int) -> Iterator[None]:
        self._bar.reset(self._task, completed=done, total=total)
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def advance_to(self, done: int) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=done)
