"""Time the server on the yardstick: scripts/bench serve [PART]... The whole takes 11 minutes."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._shared import expect_known, real_policies
from benchmarks.latency.race import Figures
from benchmarks.serve import crowd, round_trips
from td3_serve._bench.latency import processor

NUISANCES = {
    "stall": crowd.stall,
    "json": crowd.flood_json,
    "binary": crowd.flood_binary,
    "busy": crowd.keep_busy,
}
PARTS = ("round_trips", "crowd", *NUISANCES)


def _show_round_trips(placement: str, figures: Figures) -> None:
    print(f"\n{placement + ', in µs':<40}", *(f"{key:>9}" for key in figures["td3 unix"]))
    for name, statistics in figures.items():
        print(f"  {name:<38}", *(f"{value:9.2f}" for value in statistics.values()))
    median = {name: statistics["median"] for name, statistics in figures.items()}
    if "echo unix" not in median:
        lead = median["onnxruntime in-process"] / median["td3 unix"]
        print(f"  unix is {lead:.2f} times as fast as ONNX Runtime")
        return
    for scheme in ("unix", "tcp"):
        ratio = median[f"td3 {scheme}"] / median[f"echo {scheme}"]
        print(f"  {scheme} takes {ratio:.2f} times the echo")


def _show_crowd(part: str, report: dict[str, Any]) -> None:
    print(f"\n{part}, {report['seconds']:g} s, {report['nuisance_requests']} nuisance requests")
    for scheme, counts in report["counts"].items():
        kinds = ("wrong", "missed", "returned late", "woke late")
        shares = (f"{kind} {counts[kind]} ({counts[kind] / counts['steps']:.4%})" for kind in kinds)
        print(f"  {scheme:<5} {counts['steps']} steps:", ", ".join(shares))
    print(f"  server: {report['server_cpu_percent']}% of a core; MB", *report["server_megabytes"])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench serve", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--effort", type=float, default=1, help="scales the time taken")
    parser.add_argument("--json", type=Path, default=Path("build/serve.json"), metavar="FILE")
    options = parser.parse_args()
    expect_known(parser, "part", options.parts, PARTS)
    path = real_policies(parser) / "td3-halfcheetah.onnx"

    rows = np.load(path.with_suffix(".obs.npy"))
    report: dict[str, Any] = {"processor": processor()}
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts or PARTS:
            if part == "round_trips":
                report[part] = round_trips.measure(path, rows, Path(scratch), options.effort)
                for placement, figures in report[part].items():
                    _show_round_trips(placement, figures)
            else:
                seconds = max(1, (300 if part == "crowd" else 60) * options.effort)
                report[part] = crowd.measure(
                    path, rows, Path(scratch), seconds, NUISANCES.get(part)
                )
                _show_crowd(part, report[part])
    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
