import shutil
from pathlib import Path

import pytest


@pytest.fixture
def lab(tmp_path):
    """A user's folder: an env file that needs a module and a data file beside it."""
    folder = tmp_path / "lab"
    (folder / "assets").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "lab_envs.py", folder / "beside.py")
    (folder / "assets" / "length.txt").write_text("10")
    (folder / "arm.py").write_text(
        "import pathlib, beside\n"
        "length = int(pathlib.Path('assets/length.txt').read_text())\n"
        "def make(**options): return beside.Repeatable(length=length, **options)\n"
        "slow, unruly = beside.Slow, beside.unruly\n"
    )
    return folder
