"""Train the runs that the record lacks, and report on it: scripts/bench scores [STUDY]..."""

import argparse
from concurrent.futures import as_completed
from pathlib import Path

from benchmarks._shared import expect_known, one_to_a_core
from benchmarks.scores import curves, report
from benchmarks.scores.runs import STUDIES, finish


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench scores", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on a core each")
    parser.add_argument("--out", type=Path, default=Path("build/scores"), help="for run folders")
    parser.add_argument("--record", type=Path, default=Path("docs/scores.csv"), metavar="FILE")
    parser.add_argument("--peers", default="build/peers/bin/python", metavar="PYTHON")
    options = parser.parse_args()
    expect_known(parser, "study", options.studies, STUDIES)

    options.out.mkdir(parents=True, exist_ok=True)
    done = curves.read(options.record)
    with one_to_a_core(options.jobs) as pool:
        started = {
            pool.submit(finish, run, steps, options.out, options.peers): run
            for study in options.studies
            for run, steps in STUDIES[study].items()
            if run not in done
        }
        for future in as_completed(started):
            curves.add(options.record, started[future], future.result(), options.out / "lock")
            print(*started[future], round(future.result().returns[-1]), flush=True)

    done = curves.read(options.record)
    print(*report.tables(done), sep="\n\n")
    report.draw(done, options.record.with_suffix(".svg"))


if __name__ == "__main__":
    main()
