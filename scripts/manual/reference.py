"""Writes the reference: autodoc reads Python, Doxygen the headers, and typer the commands."""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Each module, with the page of the manual that introduces it.
_MODULES = {
    "td3_serve": "running",
    "td3_serve.realtime": "running",
    "td3_serve.server": "serving",
    "td3_train": "training",
}
# For classes whose members or keywords a page of the manual explains.
_SEE_ALSO = {
    "Config": ":doc:`/docs/settings` lists its fields.",
    "Contract": ":doc:`/docs/policy-file` explains its fields.",
    **dict.fromkeys(["Client", "Runner"], ":doc:`/docs/guard` lists the ``options``."),
    **dict.fromkeys(["Fault", "Status", "StepWarning"], ":doc:`/docs/guard` explains each member."),
}
_PUBLIC_SECTIONS = (
    "briefdescription detaileddescription innernamespace innerclass define typedef enum func var "
    "public-type public-func public-static-func public-attrib"
)
_NO_DOXYGEN = "This copy of the site was built without Doxygen, which reads the headers.\n"


def generate(root: Path, folder: Path) -> None:
    folder.mkdir()
    pages = {f"{name}.rst": _python(name, guide) for name, guide in _MODULES.items()}
    pages["cli.md"] = _command_line()
    if shutil.which("doxygen"):
        doxyfile = Path(__file__).with_name("Doxyfile").read_text()
        settings = f'{doxyfile}\nOUTPUT_DIRECTORY = "{folder}"\n'
        subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=root, check=True)
        pages |= {"cpp.md": _cpp(root / "cpp/include/td3"), "c.md": _c()}
    else:
        print("Not building the reference for C and C++: that needs doxygen")
        pages |= {"cpp.md": f"# C++\n\n{_NO_DOXYGEN}", "c.md": f"# C\n\n{_NO_DOXYGEN}"}
    for name, text in pages.items():
        (folder / name).write_text(text)


def _python(name: str, guide: str) -> str:
    module, title = importlib.import_module(name), f"Python: {name}"
    parts = [f"{title}\n{'=' * len(title)}", f".. automodule:: {name}"]
    parts.append(f"See :doc:`/docs/{guide}` for examples.")
    for member in module.__all__:
        parts.append(_directive(member, getattr(module, member)))
        if member in _SEE_ALSO:
            parts.append(f"   {_SEE_ALSO[member]}")
    return "\n\n".join(parts) + "\n"


def _directive(name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    if issubclass(value, Exception):
        return f".. autoexception:: {name}\n   :show-inheritance:"
    if name == "Config":  # its fields' types are pydantic's validators, which tell a reader nothing
        return f".. autoclass:: {name}()"
    # Show what it inherits from private classes, but not from the standard library.
    foreign = [base.__name__ for base in value.__mro__ if not base.__module__.startswith("td3_")]
    options = ["members:", "undoc-members:", f"inherited-members: {', '.join(foreign)}"]
    if "__call__" in vars(value):
        options.append("special-members: __call__")
    return "\n   :".join([f".. autoclass:: {name}", *options])


def _doxygen_file(name: str) -> str:
    return f"```{{doxygenfile}} {name}\n:sections: {_PUBLIC_SECTIONS}\n```\n"


def _cpp(folder: Path) -> str:
    first = ["policy.hpp", "runner.hpp", "status.hpp", "contract.hpp"]
    rest = sorted(h.name for h in folder.glob("*.hpp") if not h.name.endswith("abi.hpp"))
    parts = [
        "# C++\n",
        "[Running a policy](../docs/running.md) has examples, and "
        "[Embedding](../docs/embedding.md) shows how to link the library.\n",
    ]
    for name in dict.fromkeys([*first, *rest]):
        parts += [f"## `<td3/{name}>`\n", _doxygen_file(name)]
    return "\n".join(parts)


def _c() -> str:
    guide = "`#include <td3/td3.h>`. [Embedding](../docs/embedding.md) has an example."
    return f"# C\n\n{guide}\n\n{_doxygen_file('td3.h')}"


def _command_line() -> str:
    command = [sys.executable, "-m", "typer", "td3_train._cli", "utils", "docs"]
    command += ["--name", "td3", "--title", "Command line"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    text = text.replace("\b\n", "")  # click's mark for a paragraph that must not be wrapped
    text = re.sub(r"\*\*Commands\*\*:\n\n(\* .*\n)+", "", text)  # typer cuts these lines short
    text = re.sub(r"\bdocs/([\w-]+)\.md\b", r"[](../docs/\1.md)", text)
    return re.sub(r"^Example: (.*)", r"```sh\n\1\n```", text, flags=re.M)
