"""What programs rely on. A line of interface.txt that was released must stay true.

After adding to the interface, write it again: PYTHONPATH=tests python THIS_FILE
"""

import ast
import enum
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

import numpy as np
import pytest
import typer
from programs import output_of

import td3_serve.realtime
import td3_serve.server
import td3_train
from td3_serve._recording.reader import Header
from td3_train._cli import app
from td3_train._config.presets import PRESETS

PINNED = Path(__file__).with_name("interface.txt")
MODULES = [td3_serve, td3_serve.realtime, td3_serve.server, td3_train]


def parameters(name, function):
    """A line for each, so that a new one changes no other."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(found):
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            yield from (f"{name}({option}) by keyword" for option in options.__annotations__)
        else:
            how = "by keyword" if each.kind >= each.KEYWORD_ONLY else f"at {place}"
            yield f"{name}({each.replace(annotation=each.empty)}) {how}"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    elif issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in kind)
    elif issubclass(kind, tuple):
        yield from (f"{name}.{field} at {place}" for place, field in enumerate(kind._fields))
    else:
        ours = [base for base in kind.__mro__ if base.__module__.startswith("td3_")]
        names = {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}
        for member in names - {"model_config", "model_fields", "model_computed_fields"}:
            if not member.startswith("_"):
                yield f"{name}.{member}"
                yield from parameters(f"{name}.{member}", getattr(kind, member, None))
            elif member in ("__call__", "__enter__", "__fspath__", "__getitem__", "__len__"):
                yield f"{name}.{member}"
                yield from parameters(f"{name}.{member}", getattr(kind, member))


def python():
    # The others are only ever returned.
    constructed = {
        "Agent",
        "Client",
        "FixedRate",
        "Limits",
        "Policy",
        "Recorder",
        "Runner",
        "Server",
    }
    for module in MODULES:
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            if inspect.isclass(thing := getattr(module, short)):
                yield from members(name, thing)
            yield from parameters(name, thing.__init__ if short in constructed else thing)
    yield from members("td3_serve.Recording.header", Header)
    yield from (f"setting {name} = {value!r}" for name, value in td3_train.Config())
    for name, settings in PRESETS.items():
        yield from (f"preset {name}", *(f"preset {name}: {n} = {v!r}" for n, v in settings.items()))


def flags():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        for each in command.params:
            if each.param_type_name == "argument":
                yield f"td3 {name} {each.metavar}"
            else:
                value = "" if each.is_flag else " VALUE..." if each.multiple else " VALUE"
                yield from (f"td3 {name} {flag}{value}".replace("  ", " ") for flag in each.opts)


def c():
    """Of the installed header: each function, constant, and field with its place."""
    text = (td3_serve.cmake_dir().parents[2] / "include/td3/td3.h").read_text()
    text = " ".join(re.sub(r"/\*.*?\*/|^#(\\\n|[^\n])*", "", text, flags=re.S | re.M).split())
    yield from (f"C {constant}" for constant in re.findall(r"TD3_\w+ = \d+", text))
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", text):
        fields = [
            (re.match(r"(.*?) \w+(,|$)", line.strip())[1], line) for line in body.split(";")[:-1]
        ]
        fields = [(kind, n) for kind, line in fields for n in re.findall(r"(\w+)(?:,|$)", line)]
        yield from (f"C {name}.{n} at {place}: {kind}" for place, (kind, n) in enumerate(fields))
    yield from (f"C {call.strip()}" for call in re.findall(r"[\w* ]+ td3_\w+\(.*?\)", text))


def interface():
    return {*python(), *flags(), *c()}


def test_nothing_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - interface()) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(interface() - set(PINNED.read_text().splitlines())) == []


@pytest.mark.parametrize("package", [td3_serve, td3_serve.server, td3_train])
def test_every_other_module_is_private(package):
    files = Path(package.__file__).parent.iterdir()
    names = {file.stem for file in files if file.suffix == ".py" or (file / "__init__.py").exists()}
    public = {f"{package.__name__}.{name}" for name in names if not name.startswith("_")}
    assert public <= {module.__name__ for module in MODULES}


def test_the_arguments_of_the_extensions_methods():
    """They have no signature to list. A Client has the same."""
    runner = td3_serve.Runner(PINNED.with_name("version1") / "policy.onnx", "safe", max_age=1)
    first, second = np.zeros((2, 1), np.float32)
    runner.step([1, 0, 0], first, 0.5)
    runner.reset(pose=[0])
    assert runner.step(obs=[1, 0, 0], out=second, age=0.5) == first != 0
    runner.step([1, 0, 0], age=2)
    assert runner.status.fault == td3_serve.Fault.stale_observation
    assert td3_serve.Client.step is td3_serve.Runner.step


@pytest.mark.parametrize("name", ["td3_serve._core", "td3_train._update"])
def test_the_stubs_describe_only_what_is_there(name):
    stub = ast.parse((PINNED.parents[2] / f"{name.replace('.', '/')}.pyi").read_text())

    def absent(owner, nodes):
        for node in nodes:
            found = node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "")
            if found and not hasattr(owner, found):
                yield found
            elif isinstance(node, ast.ClassDef):
                yield from absent(getattr(owner, found), node.body)

    assert list(absent(importlib.import_module(name), stub.body)) == []


def test_the_library_defines_each_c_function():
    symbols = output_of("nm", "--defined-only", td3_serve.cmake_dir().parents[1] / "libtd3.a")
    pinned = re.findall(r"^C .* (td3_\w+)\(", PINNED.read_text(), re.M)
    assert sorted(re.findall(r" T (td3_\w+)$", symbols, re.M)) == sorted(pinned)


def test_a_program_of_the_first_release_builds_and_passes(tmp_path):
    files, installed = PINNED.with_name("version1"), td3_serve.cmake_dir().parents[2]
    options = ["-std=c++17", f"-I{installed}/include", f"-L{installed}/lib"]
    libraries = ["-ltd3_cuda", "-ltd3", "-ldl", "-pthread"]
    output_of("c++", *options, PINNED.with_name("version1_program.cpp"), *libraries, cwd=tmp_path)
    ((action,), *_) = json.loads((files / "expected.json").read_text())["best"]
    output_of("./a.out", files / "policy.onnx", action, cwd=tmp_path)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(interface())))
