"""A copy of a wrapper that can be called without any effect on the wrapper, its env or a module.

`copy.deepcopy` would share functions, and with them their closures and globals. This copy has only
code, numbers and spaces. In place of the env, a random generator or a file it has something that
cannot be used, so a wrapper that depends on those fails when it is called.
"""

import builtins
import copy
import functools
from collections.abc import Collection, Iterator
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

_CONSTANTS = (type(None), type(...), int, float, str, slice, range, np.generic, np.dtype, Enum)
# Their functions give the same result for the same arguments, but for those in `_EFFECTS`.
_LIBRARIES = {
    "builtins",
    "collections",
    "copy",
    "math",
    "operator",
    "_operator",
    "numpy",
    "gymnasium",
}
_EFFECTS = {
    *("random", "sample", "np_random", "open", "print", "input", "eval", "exec"),
    *("save", "savez", "savetxt", "tofile", "load", "loadtxt", "fromfile"),
}
# The functions of these read a wrapper's attributes, or call the user's.
_WRAPPERS = ("gymnasium.wrappers", "gymnasium.core", "gymnasium.vector.vector_env")
_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")


class _Unusable:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the wrapper depends on more than its input")

    def __bool__(self) -> bool:
        return bool(self.truth)

    def __eq__(self, other: object) -> bool:
        return bool(self.truth)

    __hash__ = None  # type: ignore[assignment]


def _is_pure(module: str | None) -> bool:
    parts = (module or "").split(".")
    return parts[0] in _LIBRARIES and "random" not in parts


def _import(name: str, *arguments: Any) -> Any:
    return __import__(name, *arguments) if _is_pure(name) else _Unusable()


def _is_shareable(value: Any) -> bool:
    """A library's module, class or function."""
    if isinstance(value, ModuleType):
        return _is_pure(value.__name__)
    if not isinstance(value, (type, FunctionType, BuiltinFunctionType, type(np.clip))):
        return isinstance(value, np.ufunc)
    module, is_bound = (
        value.__module__ or "",
        not isinstance(getattr(value, "__self__", None), ModuleType | None),
    )
    return _is_pure(module) and not module.startswith(_WRAPPERS) and not is_bound


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes(each) if isinstance(each, CodeType) else ()


class Isolated:
    """`wrapper` is the copy, with all that its `method` may read.

    `shared` has the ids of what the env holds too, and so may change.
    """

    def __init__(self, wrapper: Any, method: str, shared: Collection[int] = ()) -> None:
        self._shared, self._names = shared, {method, "__call__", "__getitem__"}
        # By id. The original is kept, so that its id is not used again.
        self._copies: dict[int, tuple[Any, Any]] = {}
        # Their attributes are copied once some code names them.
        self._objects: list[tuple[Any, Any, set[str]]] = []
        self._state: list[Any] = []
        self.wrapper = self._object(wrapper)
        while sum(self._fill(*each) for each in self._objects):
            pass

    @property
    def fingerprint(self) -> str:
        """Of all the data in it, when it was copied."""
        return repr(self._state)

    @property
    def numbers(self) -> list[float]:
        """Its code may treat an input that equals one of these specially."""
        plain = (float(x) for x in self._state if isinstance(x, int | float | np.floating))
        return sorted({each for each in plain if abs(each) < 1e30})

    def _fill(self, original: Any, copied: Any, done: set[str]) -> int:
        names = sorted(self._names - done)
        done.update(names)
        for name in names:
            if name in vars(original):
                vars(copied)[name] = self._copy(vars(original)[name])
            owner = next((kind for kind in type(original).__mro__ if name in vars(kind)), None)
            is_own = name in ("__call__", "__getitem__") or not name.startswith("__")
            if owner and is_own and type(copied) is not SimpleNamespace:
                setattr(type(copied), name, self._copy(vars(owner)[name]))
        return len(names)

    def _object(self, value: Any) -> Any:
        """Of a subclass, which takes the copies of the methods and of the class's attributes."""
        if isinstance(value, ModuleType | type | SimpleNamespace):
            copied: Any = SimpleNamespace()
        else:
            kind = type(type(value).__name__, (type(value),), {"__del__": lambda _: None})
            copied = object.__new__(kind)
        self._copies[id(value)] = value, copied
        self._objects.append((value, copied, set()))
        return copied

    def _function(self, function: FunctionType) -> Any:
        codes = list(_codes(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if names & _EFFECTS or "super" in names:  # that would lead to an original method
            return _Unusable()
        constants = [each for code in codes for each in code.co_consts]
        self._names |= names | {each for each in constants if isinstance(each, str)}
        self._state += [each for each in constants if isinstance(each, int | float)]
        cells = tuple(CellType() for _ in function.__closure__ or ())
        scope: dict[str, Any] = {"__builtins__": vars(builtins) | {"__import__": _import}}
        copied = FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._copies[id(function)] = function, copied
        known = function.__globals__
        scope |= {name: self._copy(known[name]) for name in sorted(names) if name in known}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._copy(original.cell_contents)
        copied.__defaults__ = self._copy(function.__defaults__)
        copied.__kwdefaults__ = self._copy(function.__kwdefaults__)
        return copied

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            self._state.append(value)
            return value
        if isinstance(value, _Unusable) or _is_shareable(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, _Unusable()  # for what contains itself
            self._copies[id(value)] = value, self._new(value)
        return self._copies[id(value)][1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if isinstance(value, property):
            return property(self._copy(value.fget), self._copy(value.fset))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self._copy(value.__func__))
        if isinstance(value, functools.partial):
            function, arguments, keywords = self._copy((value.func, value.args, value.keywords))
            return functools.partial(function, *arguments, **keywords)
        if isinstance(value, gymnasium.Space):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            parts = list(map(self._copy, value))
            return value._make(parts) if hasattr(value, "_make") else tuple(parts)
        if isinstance(value, gymnasium.Env | VectorEnv):
            env, names = (
                _Unusable(),
                [name for name in (*_SPACES, "num_envs") if hasattr(value, name)],
            )
            vars(env).update({name: self._copy(getattr(value, name)) for name in names})
            return env
        return _Unusable() if id(value) in self._shared else self._mutable(value)

    def _mutable(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            self._state += [value.tobytes(), *value.ravel()[:8].tolist()]
            is_shared = value.base is not None and id(value.base) in self._shared
            return _Unusable() if is_shared else value.copy()
        if type(value) is list:
            return list(map(self._copy, value))
        if isinstance(value, dict):
            return {key: self._copy(each) for key, each in value.items()}
        if isinstance(value, set | frozenset):
            self._state += sorted(map(repr, value))
            return copy.copy(value)
        # Not what is written in C, as generators, tensors and files are.
        is_plain = hasattr(value, "__dict__") and value.__class__.__new__ is object.__new__
        is_namespace = isinstance(value, ModuleType | type | SimpleNamespace)
        return self._object(value) if is_plain or is_namespace else _Unusable()
