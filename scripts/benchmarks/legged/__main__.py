"""Train the quadruped example, and judge its exported policies: scripts/bench legged [STUDY]...

Runs are kept under --out, and one that has its result is not trained again.
"""

import argparse
import json
from concurrent.futures import as_completed
from pathlib import Path

from benchmarks._shared import expect_known, one_to_a_core, real_policies
from benchmarks.legged.runs import STUDIES, finish


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench legged", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on a core each")
    parser.add_argument("--out", type=Path, default=Path("build/legged"), help="for run folders")
    parser.add_argument("--peers", default="build/peers/bin/python", metavar="PYTHON")
    options = parser.parse_args()
    expect_known(parser, "study", options.studies, STUDIES)
    go1 = real_policies(parser).resolve().with_name("robots") / "go1.xml"

    runs = dict.fromkeys(run for study in options.studies or STUDIES for run in STUDIES[study])
    with one_to_a_core(options.jobs) as pool:
        started = {pool.submit(finish, run, go1, options.out, options.peers): run for run in runs}
        for future in as_completed(started):
            print(*started[future], json.dumps(future.result()), flush=True)


if __name__ == "__main__":
    main()
