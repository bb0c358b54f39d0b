"""What training raises, besides td3_serve's errors, and what it says of a newer file."""

from pathlib import Path

from td3_serve._shared.errors import Td3Error, UsageError


def newer_format(path: Path, kind: str, found: float, known: int) -> str:
    return (
        f"{path} has {kind} format {found}, which is newer than this td3 reads ({known}). "
        "Upgrade td3"
    )


def newer_content(path: Path, unknown: str) -> str:
    """For a whole file of our own format version: a new setting does not change that."""
    return f"{path} comes from a newer td3: this one does not know its {unknown}. Upgrade td3"


class CheckpointError(Td3Error):
    """A checkpoint that cannot be read or written."""


class TrainingError(Td3Error):
    """Training cannot go on, such as after the losses have diverged."""


class DivergenceError(TrainingError):
    """The networks give NaN or infinity, so they must not replace a checkpoint."""


class TransitionError(TrainingError, UsageError):
    """An observation, action or reward that cannot be learnt from. The agent is unchanged."""
