"""The `td3` program: a user's mistake ends in one message and exit status 2.

It starts without any dependency, so that it can name those that a serving-only install lacks.
"""

import importlib.util
import os
import re
import sys
import threading
import traceback
import warnings
from contextlib import redirect_stderr

from td3_serve._shared.errors import Td3Error, printable_lines
from td3_serve._shared.libraries import install_advice
from td3_serve._shared.streams import lossy

# Of the packages whose module has another name.
_MODULES = {"pygame-ce": "pygame", "protobuf": "google"}
_EXIT_SECONDS = 3


def _tell(kind: str, message: str) -> None:
    print(f"{kind}:", printable_lines(message), file=sys.stderr)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _tell("warning", re.sub(r"\x1b\[[0-9;]*m(WARN: )?", "", str(message)))  # gymnasium's colours


def _missing_requirements() -> dict[str, str]:
    """By the name of their module."""
    from importlib.metadata import requires

    lines = {re.split("[<=>]", line)[0]: line for line in requires("td3") or () if ";" not in line}
    by_module = {_MODULES.get(name, name.replace("-", "_")): line for name, line in lines.items()}
    return {name: line for name, line in by_module.items() if not importlib.util.find_spec(name)}


def _what_to_install(error: ModuleNotFoundError) -> str | None:
    """The commands that make a policy get the rest of a whole install."""
    missing, module = _missing_requirements(), (error.name or "").partition(".")[0]
    if module not in missing:
        return None
    callers = {frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_training = any(caller.startswith("td3_train.") for caller in callers)
    needed = set(missing) if is_training else {module}
    return install_advice(module, [missing[name] for name in sorted(needed)])


def _run() -> None:
    import typer

    from td3_serve._cli.commands import app

    # A robot's commands start without looking for others.
    own = {each.callback.__name__ for each in app.registered_commands if each.callback}
    if own.isdisjoint(sys.argv[1:2]):
        from importlib.metadata import entry_points

        for plug_in in entry_points(group="td3.commands"):
            plug_in.load()
    # To parse the program's own options, typer loads pydantic, which doubles the time of --help.
    if sys.argv[2:] == ["--help"]:
        commands = getattr(typer.main.get_command(app), "commands", {})
        if command := commands.get(sys.argv[1]):
            command.main(["--help"], f"td3 {sys.argv[1]}", complete_var="_TD3_COMPLETE")
    app()


def _exit_if_stuck(status: int) -> None:
    """Python waits for an env's threads, and a signal is not sent twice."""
    if not threading.main_thread().is_alive():
        os._exit(status)


def main() -> None:
    try:
        with redirect_stderr(lossy(sys.stderr)):
            _run_and_explain()
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > 128:
            timer = threading.Timer(_EXIT_SECONDS, _exit_if_stuck, [end.code])
            timer.daemon = True
            timer.start()
        raise


def _run_and_explain() -> None:
    warnings.showwarning = _show_warning
    try:
        _run()
        return
    except ModuleNotFoundError as error:
        if not (message := _what_to_install(error) or ""):
            raise
    except Td3Error as error:
        message = str(error)
    except OSError as error:
        named = error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named else str(error)
    _tell("error", message)
    sys.exit(2)
