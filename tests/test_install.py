"""The package as users get it: built from a git URL into a wheel, and run outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ["cpp", "td3_serve", "td3_train", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_demo_runs_from_a_wheel_built_from_a_git_url(tmp_path):
    repository, prefix = tmp_path / "repository", tmp_path / "venv"
    repository.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repository / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call("git", *arguments, cwd=repository)
    pip = [sys.executable, "-m", "pip"]
    call(
        *pip,
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        f"git+{repository.as_uri()}",
    )
    shutil.rmtree(repository)

    venv.create(prefix)
    call(
        *pip, "--python", prefix / "bin/python", "install", "--no-deps", *tmp_path.glob("td3-*.whl")
    )
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own
    # .pth files, so the checkout's editable install stays out.
    (site,) = prefix.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = call(
        prefix / "bin/python", "-c", "import td3_serve; print(td3_serve.__file__)", cwd=tmp_path
    )
    assert where.startswith(str(site))
    output = call(prefix / "bin/td3", "demo", "--steps", 1010, cwd=tmp_path)
    for words in ("C++ runner: mean return", "the same returns", "times as fast as ONNX Runtime"):
        assert words in output
