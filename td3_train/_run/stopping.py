"""How a run ends when it does not finish: what the user is told, and how its envs are closed."""

import shlex
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from td3_serve._shared.errors import Td3Error
from td3_train._envs.make import describe_failure
from td3_train._errors import DivergenceError, TrainingError
from td3_train._run import watchdog as waits
from td3_train._run.watchdog import Interrupted, Watchdog

# The user's code that a run calls.
Turn: TypeAlias = Literal["env", "evaluation", "callback"]

_Result = TypeVar("_Result")


def resume_command(folder: Path) -> str:
    return shlex.join(["td3", "train", "--out", str(folder), "--resume"])


def _followed_by(error: Td3Error, sentence: str) -> Td3Error:
    return type(error)(f"{error}{'' if str(error).endswith(('.', '?')) else '.'} {sentence}")


def divergence(error: DivergenceError, folder: Path, saved_at: int) -> Td3Error:
    return _followed_by(
        error,
        f"The last good checkpoint, of step {saved_at}, is kept. To go on from there with lower "
        f"learning rates: {resume_command(folder)} --set actor_lr=RATE --set critic_lr=RATE",
    )


def failure(error: BaseException, turn: Turn | None, steps: int) -> BaseException:
    """What to raise once the run is saved. A program can still catch what its callback raises."""
    saved = f"The run is saved at step {steps}"
    if turn != "callback" and isinstance(error, Td3Error):
        told = _followed_by(error, saved)
        told.__cause__ = None
        return told
    if turn in ("callback", None) and not isinstance(error, SystemExit):
        error.add_note(saved)
        return error
    who = {"env": f"step {steps + 1}: the env", "evaluation": "in an evaluation, the env"}.get(
        turn or "", "the callback" if turn else "a signal handler"
    )
    told = TrainingError(f"{who} raised {describe_failure(error)}. {saved}")
    told.__cause__ = error
    return told


def failure_to_replay(error: BaseException) -> Td3Error:
    return TrainingError(
        f"the env raised {describe_failure(error)}. The run is as it was. To resume without "
        "replaying its last episode: --set replay_episode=false"
    )


def setting_up(watchdog: Watchdog, set_up: Callable[..., _Result], *arguments: Any) -> _Result:
    """There is nothing to save yet, so a signal waits for nothing."""
    try:
        return watchdog.call(0, set_up, *arguments)
    except BaseException as error:
        if watchdog.received:
            raise Interrupted from None
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise TrainingError(f"the env raised {describe_failure(error)}") from error
        raise


@contextmanager
def closing_envs(watchdog: Watchdog) -> Iterator[ExitStack]:
    """A stack for the envs, whose closing a signal can break out of."""
    stack, show = ExitStack(), warnings.showwarning

    def show_until_stopped(message: Warning | str, *details: Any, **options: Any) -> None:
        # A signal for the process group reaches subprocesses too, which gymnasium reports so.
        if not (watchdog.received and "ERROR: " in str(message)):
            show(message, *details, **options)

    def close(error: BaseException | None) -> None:
        watchdog.call_displaced_handler()
        stack.__exit__(type(error) if error else None, error, None)

    def close_in_time(error: BaseException | None) -> None:
        patience = waits.UNWIND_PATIENCE if watchdog.has_hung else waits.CLOSE_PATIENCE
        try:
            watchdog.call(patience, close, error or (Interrupted() if watchdog.received else None))
        except KeyboardInterrupt as interrupt:
            if not (watchdog.received or error):
                raise TrainingError(
                    f"the env's close raised {describe_failure(interrupt)}"
                ) from interrupt
        finally:
            warnings.showwarning = show

    warnings.showwarning = show_until_stopped
    try:
        yield stack
    except BaseException as error:
        close_in_time(error)
        raise
    close_in_time(None)
