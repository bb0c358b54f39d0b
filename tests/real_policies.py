"""The real policies as policy files. As a script, it imports them all into a folder."""

import json
import os
import sys
import warnings
from pathlib import Path

FOLDER = Path(
    os.environ.get("TD3_TEST_POLICIES", Path(__file__).parents[2] / "shared" / "policies")
)


def manifest_entry(name):
    entries = json.loads((FOLDER / "manifest.json").read_text())
    return next((entry for entry in entries if entry["file"] == name), {})


def import_real(source, out):
    from td3_train._importers import Options, import_policy

    entry = manifest_entry(source.name)
    options = Options(
        action_output=entry.get("action_output"),
        state=[f"{a}={b}" for a, b in entry.get("state", {}).items()],
        raw=True,
        spec=next(FOLDER.glob(f"{source.stem}.spec.toml"), None),
    )
    if "activation" in entry:
        options = Options(activation=entry["activation"], output="tanh", bounds="-1:1")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*mjlab")
        import_policy(source, out, options)
    return out


if __name__ == "__main__":
    if not FOLDER.is_dir():
        print(f"Not testing on real policies: there are none in {FOLDER}. Set TD3_TEST_POLICIES")
    for file in [*FOLDER.glob("*.onnx"), *FOLDER.glob("*.pth")]:
        import_real(file, Path(sys.argv[1]) / f"{file.stem}.onnx")
