"""A hand-written controller as it was before its first step, wherever it keeps its state."""

import copy
import gc
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from td3_serve._shared.errors import UsageError
from td3_train._envs.forms import AnyEnv
from td3_train._envs.make import load_function

_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def _is_factory(function: Callable[..., Any]) -> bool:
    """A class, or what needs no argument, and so cannot be waiting for an observation."""
    if isinstance(function, type):
        return True
    try:
        signature = inspect.signature(function)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return all(each.kind != each.VAR_POSITIONAL for each in signature.parameters.values())


def _started(found: Callable[..., Any]) -> Callable[[Any], Any]:
    controller = found() if _is_factory(found) else found
    if not callable(controller):
        raise UsageError(
            f"called with no argument, it gave a {type(controller).__name__}, which cannot be "
            "called with an observation. An object needs a __call__ method"
        )
    if callable(reset := getattr(getattr(controller, "__self__", controller), "reset", None)):
        reset()
    return controller


def from_file(path: Path, name: str) -> Callable[[Any], Any]:
    """Runs the file anew, and the modules beside it that nothing else has imported."""
    before, folder = dict(sys.modules), path.resolve().parent
    try:
        return _started(load_function(path, name))
    finally:
        for key, module in list(sys.modules.items()):
            if before.get(key) is module:
                continue
            top, file = key.partition(".")[0], Path(getattr(module, "__file__", None) or "")
            is_beside = file == folder / f"{top}.py" or folder / top in file.parents
            if key in before:  # the env's module, which may be of this very file
                sys.modules[key] = before[key]
            elif is_beside and file.suffix == ".py" and top not in before:
                del sys.modules[key]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


class _Copier:
    """`copy.deepcopy`, which also copies a function with its closure, defaults and globals."""

    def __init__(self, controller: Callable[..., Any], env: Any) -> None:
        self._home = getattr(inspect.unwrap(controller), "__globals__", None)
        # A controller that looks into the env must see the one that is running.
        self._memo: dict[int, Any] = {}
        while env is not None and id(env) not in self._memo:
            self._memo |= {id(each): each for each in (env, *getattr(env, "__dict__", {}).values())}
            env = getattr(env, "env", None)
        self._globals: dict[int, dict[str, Any]] = {}

    def __call__(self, value: Any) -> Any:
        # deepcopy takes from its memo what it would otherwise share.
        waiting, seen = [value], set()
        while waiting:
            if id(each := waiting.pop()) in seen or id(each) in self._memo:
                continue
            seen.add(id(each))
            if isinstance(each, FunctionType):
                self._function(each)
            elif isinstance(each, ModuleType):
                self._memo[id(each)] = each
            elif not isinstance(each, type):
                waiting += gc.get_referents(each)
        try:
            result = copy.deepcopy(value, memo := dict(self._memo))
        except Exception:  # a lock or a connection: all episodes share it
            return value
        self._memo |= memo
        return result

    def _function(self, function: FunctionType) -> None:
        names, cells = function.__globals__, function.__closure__ or ()
        # A library's globals are not the controller's state, and would lead through all of it.
        is_own = names is self._home or not function.__code__.co_filename.startswith(_LIBRARIES)
        own = self._globals.setdefault(id(names), dict(names)) if is_own else names
        closure = tuple(self._memo.setdefault(id(cell), CellType()) for cell in cells)
        copied = FunctionType(function.__code__, own, function.__name__, None, closure)
        self._memo[id(function)] = copied
        for old, new in zip(cells, closure, strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                new.cell_contents = self(old.cell_contents)
        if is_own:
            own |= {n: self(names[n]) for n in _names_in(function.__code__) if n in names}
        copied.__defaults__ = self(function.__defaults__)
        copied.__kwdefaults__ = self(function.__kwdefaults__)
        vars(copied).update({name: self(value) for name, value in vars(function).items()})


def from_callable(given: Callable[..., Any], env: AnyEnv) -> Callable[[Any], Any]:
    """What a factory makes, or a copy. The caller's own controller is never stepped."""
    return _started(given if _is_factory(given) else _Copier(given, env)(given))
