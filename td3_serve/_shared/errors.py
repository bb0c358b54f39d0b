"""What td3 raises and warns of. Each message names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from td3_serve._core import Error, Status


class Td3Error(Exception):
    """A mistake that the user can fix. Commands print it and exit with status 2."""


class UsageError(Td3Error, ValueError):
    """An argument, setting or env that cannot be used."""


class PolicyError(Td3Error):
    """A policy that cannot be loaded, or a device or server that is not there."""


class RecordingError(Td3Error):
    """A recording that cannot be written."""


class RealTimeError(Td3Error):
    """The operating system refused to lock memory, or to set a priority or an affinity."""


class StepError(Td3Error):
    """A fault in a step, under `fallback="raise"`."""

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type["StepError"], tuple[str]]:
        # Worker processes hand exceptions to their parent, and a Status cannot make that trip.
        return StepError, (str(self),)


class FallbackWarning(UserWarning):
    """`backend="auto"` took ONNX Runtime, which is slower and not real-time."""


@contextmanager
def reraised_as(kind: type[Td3Error]) -> Iterator[None]:
    """Turns the C++ core's one kind of error into the one that fits."""
    try:
        yield
    except Error as error:
        raise kind(str(error)) from None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence to append that offers the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quoted names for a message, cut short if there are many."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def text_cell(text: str) -> str:
    """For CSV: printable, and with a mark where a spreadsheet would take it for a formula."""
    return "'" * text.startswith(tuple("=+-@")) + printable(text)


def printable_lines(text: str) -> str:
    """Like `printable`, but line breaks stay."""
    return "\n".join(map(printable, text.splitlines()))
