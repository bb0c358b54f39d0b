"""Learn from what there is already: scripts/bench reuse [STUDY]... Each takes a few minutes."""

import argparse
import json
import shutil
import sys
from pathlib import Path

from benchmarks._shared import expect_known, real_policies
from benchmarks.reuse import goals, logs, starts

STUDIES = {
    "offline": logs.offline,
    "peer": logs.peer,
    "mass": starts.heavier_cheetah,
    "quadruped": starts.changed_quadruped,
    "fetch": goals.fetch_reach,
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench reuse", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/reuse"))
    options = parser.parse_args()
    expect_known(parser, "study", options.studies, STUDIES)
    yardstick = real_policies(parser) / "td3-halfcheetah.onnx"
    for name in options.studies or STUDIES:
        folder = options.out / f"{name}-seed{options.seed}"
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be wrong
        folder.mkdir(parents=True)
        print(f"Running {name}", file=sys.stderr)
        result = STUDIES[name](yardstick, options.seed, folder)
        (folder / "result.json").write_text(text := json.dumps({name: result}))
        print(text, flush=True)


if __name__ == "__main__":
    main()
