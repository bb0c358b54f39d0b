"""Gathers the manual's pages and the generated reference, and has Sphinx build them strictly."""

import runpy
import shutil
import sys
from pathlib import Path

from manual import pages, reference

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "build/site-source"
SITE = ROOT / "build/site"


def main() -> None:
    for folder in (SOURCE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    pages.gather(ROOT, SOURCE)
    with (SOURCE / "index.md").open("a") as home:
        home.write("\n" + (HERE / "navigation.md").read_text())
    reference.generate(ROOT, SOURCE / "reference")

    options = ["--quiet", "--fail-on-warning", "--conf-dir", str(HERE)]
    options += ["--doctree-dir", str(SOURCE / ".doctrees")]
    options += ["--define", f"breathe_projects.td3={SOURCE / 'reference/xml'}"]
    sys.argv[1:] = [*options, str(SOURCE), str(SITE)]
    runpy.run_module("sphinx", run_name="__main__")  # here, where torch is already imported


if __name__ == "__main__":
    main()
