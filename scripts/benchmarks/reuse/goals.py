"""`her` on gymnasium-robotics' FetchReach, which needs an older MuJoCo, and so its own process."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from td3_train._run.metrics import read_metrics

_SUCCESS = "eval_info/is_success"


def fetch_reach(_: Path, seed: int, folder: Path) -> dict[str, Any]:
    result = {}
    for her in ("true", "false"):
        options = (
            f"--steps 20000 --seed {seed} --set her={her} --set eval_episodes=50 --set threads=1"
        )
        command = [
            str(Path(sys.executable).with_name("td3")),
            "train",
            "gymnasium_robotics:FetchReach-v4",
        ]
        subprocess.run(
            [*command, *options.split(), "--set", "eval_every=2500", "--out", str(folder / her)],
            env=os.environ | {"PYTHONPATH": "build/fetch"},
            check=True,
            stdout=sys.stderr,
        )
        rows = [row for row in read_metrics(folder / her) if _SUCCESS in row]
        result[f"her={her}"] = [(row["step"], row[_SUCCESS]) for row in rows]
    return result
