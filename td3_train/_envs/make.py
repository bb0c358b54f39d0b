"""An env from its name: a gymnasium id, `module:Id` or `file.py:function`."""

import importlib
import importlib.util
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from td3_serve._shared.errors import UsageError, did_you_mean
from td3_train._envs.batch import EnvBatch
from td3_train._envs.forms import AnyEnv, is_env, is_vector, share_a_robot, single_spaces
from td3_train._envs.interface import Interface
from td3_train._envs.singles import SingleEnvs
from td3_train._envs.spaces import Reader
from td3_train._envs.subprocesses import ExitReporter, describe_loss, end_if_broken, vector_env_of
from td3_train._envs.vector import VectorEnvs
from td3_train._envs.wrappers import Unwrapping, unwrap
from td3_train._errors import TrainingError


def split_file(name: str) -> tuple[Path, str] | None:
    place, _, function = name.rpartition(":")
    return (Path(place).expanduser(), function) if place.endswith(".py") else None


def absolute_name(name: str) -> str:
    """The name as it works from any folder."""
    file = split_file(name)
    return f"{file[0].resolve()}:{file[1]}" if file else name


def short_name(name: str) -> str:
    """The name without a local path."""
    file = split_file(name)
    return f"{file[0].name}:{file[1]}" if file else name


def is_plain(value: Any) -> bool:
    """Whether env arguments hold nothing that could name a file or a module."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list):
        return all(map(is_plain, value))
    if isinstance(value, str) and re.fullmatch(r"cuda:[0-9]+", value):
        return True
    return not isinstance(value, str) or not set(value) & set("/\\:.")


def _close(env: Any, _: object, earlier: BaseException | None, __: object) -> None:
    """A failure to close does not hide the one that has stopped the work."""
    try:
        end_if_broken(env, has_failed=earlier is not None)
        getattr(env, "close", lambda: None)()
    except (Exception, SystemExit) as error:
        failure = f"the env's close raised {describe_failure(error)}"
        if earlier is None:
            raise TrainingError(failure) from error
        warnings.warn(failure, stacklevel=1)


def describe_failure(error: BaseException) -> str:
    """An exception from the user's code, with the line that raised it in place of a traceback."""
    if loss := describe_loss(error, _LAST_WORDS):
        return f"{type(error).__name__}: {loss}"
    ours = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [f for f in frames if f.filename[0] != "<" and ours not in Path(f.filename).parents]
    own = [f for f in frames if "site-packages" not in f.filename]
    own = [f for f in own if not Path(f.filename).is_relative_to(sysconfig.get_path("stdlib"))]
    text = str(error).partition(" was raised from the")[0]
    if isinstance(error, SystemExit):
        own, code = own or frames, "" if error.code is None else repr(error.code)
        text = f"it called exit({code})"
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}{': ' * bool(text)}{text}{where}"


_LAST_WORDS = ExitReporter(describe_failure)


def load_function(path: Path, function: str) -> Callable[..., Any]:
    if not path.is_file():
        raise UsageError(f"there is no env file {path}")
    name = f"td3_env_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    found = getattr(module, function, None)
    if not callable(found):
        choices = (n for n, value in vars(module).items() if callable(value))
        raise UsageError(f"{path} has no function {function!r}.{did_you_mean(function, choices)}")
    return found  # type: ignore[no-any-return]


def _make_registered(name: str, kwargs: Mapping[str, Any]) -> AnyEnv:
    module, _, identifier = name.rpartition(":")
    if module:
        if "" not in sys.path:
            sys.path.append("")  # a module in the working folder, as `python` would find it
        importlib.import_module(module)
    try:
        return gymnasium.make(identifier, **kwargs)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        hint = did_you_mean(identifier, gymnasium.registry)
        if module and callable(getattr(sys.modules[module], identifier, None)):
            hint = f" Did you mean '{module.replace('.', '/')}.py:{identifier}'?"
        raise UsageError(
            f"there is no env {identifier!r}.{hint} ENV is a gymnasium id, module:Id or "
            f"file.py:function"
        ) from None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"the env {identifier!r} lacks a package: {error}") from None


class EnvMaker:
    """Makes envs by a name or a function, and closes them with `stack`."""

    def __init__(
        self, source: str | Callable[..., Any], kwargs: Mapping[str, Any], stack: ExitStack
    ) -> None:
        self._source, self._kwargs, self._stack = source, kwargs, stack
        self._name = (
            source if isinstance(source, str) else getattr(source, "__name__", "the function")
        )

    def _call(self) -> Any:
        if isinstance(self._source, str) and (file := split_file(self._source)):
            self._source = load_function(*file)  # once, since its module may keep one robot
        if isinstance(self._source, str):
            return _make_registered(self._source, self._kwargs)
        return self._source(**self._kwargs)

    def one(self) -> AnyEnv:
        if self._name.endswith(".py"):
            raise UsageError(f"name the function that returns the env, as in {self._name}:make_env")
        try:
            env = self._call()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            cause = describe_failure(error)
            end_if_broken(vector_env_of(error), has_failed=True)
            raise UsageError(f"the env {self._name!r} could not be made: {cause}") from error
        if not is_env(env):
            raise UsageError(f"{self._name} returned {type(env).__name__}, not a gymnasium env")
        self._stack.push(partial(_close, env))
        return env  # type: ignore[no-any-return]

    def several(self, count: int) -> list[AnyEnv]:
        """That many single envs, or one vector env as it comes."""
        envs = [self.one()]
        while len(envs) < count and not is_vector(envs[0]):
            envs.append(self.one())
            if share_a_robot(envs[0], envs[-1]):
                raise UsageError(
                    f"{self._name} gives the same env each time, so num_envs must be 1"
                )
        return envs


def batch_of(members: Sequence[Unwrapping], reader: Reader) -> EnvBatch:
    return (
        VectorEnvs(members[0], reader) if is_vector(members[0].env) else SingleEnvs(members, reader)
    )


def batch_for(interface: Interface, envs: Sequence[AnyEnv]) -> EnvBatch:
    """For an actor that exists: with the wrappers that its run had, and refused unless they fit."""
    members = [unwrap(env, interface.wrappers) for env in envs]
    interface.expect_fit(*single_spaces(members[0].env))
    return batch_of(members, interface.reader)
