"""Imports point one way: td3_train, then td3_serve, then cpp."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from programs import output_of

ROOT = Path(__file__).parents[1]


def imported_by(package):
    """Also within functions, and for type checkers alone."""
    found = set()
    for file in (ROOT / package).rglob("*.py*"):
        if file.suffix in (".py", ".pyi"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    found |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    found.add(node.module)
    return {name.partition(".")[0] for name in found}


def included_by(*folders, but=()):
    files = [file for folder in folders for file in (ROOT / "cpp" / folder).rglob("*.*")]
    texts = [file.read_text() for file in files if not set(but) & set(file.relative_to(ROOT).parts)]
    return {name for text in texts for name in re.findall(r'#include [<"](.*)[>"]', text)}


def test_what_runs_a_policy_knows_nothing_of_training():
    assert "td3_serve" in imported_by("td3_train")
    assert not imported_by("td3_serve") & {"td3_train", "gymnasium", "ray", "safetensors"}


# Each may import only those before it.
PARTS = [
    *("_core", "_shared", "realtime", "_runtime", "_recording", "_protocol", "_client", "server"),
    *("_logs", "_ros", "_replay", "_sim", "_bench", "_cli"),
]


def test_the_parts_of_td3_serve_import_one_way():
    package, wrong = ROOT / "td3_serve", set()
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        part = file.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("td3_serve"):
                used = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                # The public names stand for whatever is beneath the part that uses them.
                later = used & set(PARTS[PARTS.index(part) + 1 :])
                wrong |= {(file.relative_to(package).as_posix(), each) for each in later}
    assert wrong == set()


def test_a_robots_command_loads_nothing_of_training(policy_file):
    program = (
        "import atexit, sys; from td3_serve._cli.main import main; "
        "atexit.register(lambda: print('td3_train' in sys.modules)); main()"
    )
    assert output_of(sys.executable, "-c", program, "inspect", policy_file).endswith("False\n")


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    ours = {"td3_serve", "td3_train"}
    of_ros = {"rclpy", "rcl_interfaces", "diagnostic_msgs", "sensor_msgs", "std_msgs", "std_srvs"}
    modules = set().union(*map(imported_by, ours)) - ours - of_ros - sys.stdlib_module_names
    packages = packages_distributions()
    assert "onnx_ir" in modules
    assert not {m for m in modules if declared.isdisjoint(map(canonicalize_name, packages[m]))}


def test_the_core_needs_only_the_standard_library_and_linux():
    linux = r"(sys|linux|netinet)/.*|(dlfcn|fcntl|poll|pthread|sched|signal|unistd|time)\.h"
    standard = r"[a-z_]+|(stddef|stdint|math)\.h|(immintrin|xmmintrin|arm_neon|cpuid)\.h"
    names = included_by("include", "src", but=("cuda", "onnxruntime"))
    own = [
        file.as_posix() for part in ("include", "src") for file in (ROOT / "cpp" / part).rglob("*")
    ]
    outside = {name for name in names if not any(file.endswith(f"/{name}") for file in own)}
    assert "vector" in outside
    assert {name for name in outside if not re.fullmatch(f"{linux}|{standard}", name)} == set()


def test_the_public_headers_include_no_private_one():
    ours = {name for name in included_by("include") if name.endswith("pp")}
    assert {name.partition("/")[0] for name in ours} == {"td3"}


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("from td3_serve import *; import td3_serve.server, td3_serve.realtime", {"numpy"}),
        ("import td3_train", {"td3_train"}),
    ],
)
def test_importing_loads_no_more_than_is_needed(statement, allowed):
    program = (
        f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)"
    )
    loaded = {name.partition(".")[0] for name in output_of(sys.executable, "-c", program).split()}
    others = {name for name in loaded - sys.stdlib_module_names if not name.startswith("_")}
    assert others == {"td3_serve", *allowed}


@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_loads_no_numeric_library(command):
    """That is what keeps it quick."""
    program = (
        "import atexit, sys; from td3_serve._cli.main import main; "
        "atexit.register(lambda: print(*sys.modules, sep=',')); main()"
    )
    *text, modules = output_of(sys.executable, "-c", program, *command, "--help").split()
    assert "Usage:" in text
    assert not {"numpy", "torch", "pydantic", "gymnasium", "onnx"} & set(modules.split(","))


def test_no_module_of_training_reaches_into_anothers_private_members():
    libraries = {
        "_asdict",
        "_replace",
        "_make",
        "_fields",
        "_linear_pointwise",
        "_private",
        "_exit",
    }
    for file in (ROOT / "td3_train").rglob("*.py"):
        if "_importers" in file.parts:  # these read other libraries' objects
            continue
        nodes = list(ast.walk(ast.parse(file.read_text())))
        uses = [n for n in nodes if isinstance(n, ast.Attribute) and re.match(r"_[a-z]", n.attr)]
        own = {n.attr for n in uses if ast.unparse(n.value) in ("self", "cls", "super()")}
        names = {
            n.attr for n in uses if not n.attr.startswith("_foreach_")
        }  # torch documents those
        assert names - own - libraries == set(), file
