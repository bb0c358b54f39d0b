"""Sphinx's settings."""

import re
from typing import Any

project = "td3"
extensions = ["breathe", "myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]

# Pages read as they do on a git forge: the same anchors, and `--flag` keeps its two hyphens.
myst_heading_anchors = 4
smartquotes = False
highlight_language = "text"

default_role = "py:obj"  # `Name` in a docstring is code, and a link if the reference has it
add_module_names = False
autodoc_member_order = "bysource"
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

breathe_default_project = "td3"
breathe_domain_by_extension = {"h": "c", "hpp": "cpp"}
breathe_show_include = False
breathe_show_enumvalue_initializer = True
suppress_warnings = ["duplicate_declaration.cpp"]  # each header opens the namespace again

html_theme = "furo"
html_title = "td3"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_show_sourcelink = False


def _tidy_signature(*event: Any) -> tuple[str | None, ...]:
    """Drops the `self` that pybind11 spells out."""
    arguments, result = event[-2:]
    return arguments and re.sub(r"^\(self: [\w.]+(, )?", "(", arguments), result


def _tidy_docstring(*event: Any) -> None:
    """Drops a named tuple's filler, and links the pages that a docstring names."""
    lines = event[-1]
    kept = [line for line in lines if not line.startswith("Alias for field number")]
    lines[:] = [re.sub(r"\bdocs/([\w-]+)\.md\b", r":doc:`/docs/\1`", line) for line in kept]


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _tidy_signature)
    app.connect("autodoc-process-docstring", _tidy_docstring)
