"""Time td3 beside its peers: scripts/bench latency [PART]... The whole takes 20 minutes."""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import _contestants as native
import torch

from benchmarks._shared import expect_known, real_policies
from benchmarks.latency import batches, chart, files, networks, paced, steps, targets
from td3_serve import instruction_sets
from td3_serve._bench.latency import processor

PARTS = ("steps", "paced", "conditions", "instruction_sets", "batches", "files", "loading")
_PACKAGES = (
    "ai-edge-litert",
    "ncnn",
    "openvino",
    "onnxruntime",
    "numpy",
    "stable-baselines3",
    "torch",
)


def _networks(policies: Path, scratch: Path) -> dict[str, networks.Network]:
    bare = {"yardstick": networks.yardstick(policies)} | {
        name: networks.untrained(sizes, hidden, last, scratch / f"bare-{name}.onnx")
        for name, sizes, hidden, last in (
            ("small", [17, 64, 64, 6], "relu", "tanh"),
            ("quadruped", [48, 512, 256, 128, 12], "elu", "none"),
            ("humanoid", [480, 1024, 512, 256, 29], "elu", "none"),
        )
    }
    return {name: network.sealed(scratch / f"{name}.onnx") for name, network in bare.items()}


def _measure(
    parts: list[str], policies: Path, scratch: Path, effort: float, report: dict[str, Any]
) -> None:
    timed, conditions = _networks(policies, scratch), steps.conditions(effort)
    yardstick, warm = timed["yardstick"], {"warm": conditions["warm"]}

    if "steps" in parts:
        report["steps"] = {
            name: steps.measure(each, warm, reduced=True) for name, each in timed.items()
        }
    if "paced" in parts:
        cases = {n: (each.path, each.observations) for n, each in timed.items() if n != "small"}
        g1 = files.imported(policies / "unitree-lab-g1.onnx", scratch)
        cases[g1.stem] = g1, files.observations(g1)
        report["paced"] = {name: paced.measure(*case, effort) for name, case in cases.items()}
    if "conditions" in parts:
        active = yardstick.all_active(scratch / "bare-active.onnx").sealed(scratch / "active.onnx")
        report["conditions"] = steps.measure(yardstick, {"evicted": conditions["evicted"]})
        report["conditions"]["all active"] = steps.measure(active, warm)["warm"]
    if "instruction_sets" in parts:
        report["instruction_sets"] = {
            name: steps.by_instruction_set(each, warm["warm"]) for name, each in timed.items()
        }
    if "batches" in parts:
        # The yardstick's own file fixes its batch at one, which ONNX Runtime holds it to.
        report["batches"] = {
            "yardstick": batches.measure(yardstick.written(scratch / "batched.onnx"), effort),
            "quadruped": batches.measure(timed["quadruped"], effort),
        }
    if "files" in parts:
        (scratch / "files").mkdir()
        report["files"] = files.measure(policies, scratch / "files", effort)
    if "loading" in parts:
        report["loading"] = files.loading(yardstick.path, effort)


def _print_figures(title: str, figures: dict[str, Any]) -> None:
    first = next(iter(figures.values()))
    if "median" not in first:
        for name, inner in figures.items():
            _print_figures(f"{title}, {name}", inner)
        return
    print(f"\n{title + ', in µs':<52}", *(f"{key:>9}" for key in first))
    for name, statistics in figures.items():
        print(f"  {name:<50}", *(f"{value:9.3f}" for value in statistics.values()))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench latency", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--effort", type=float, default=1, help="scales the number of turns")
    parser.add_argument("--json", type=Path, default=Path("build/latency.json"), metavar="FILE")
    parser.add_argument("--chart", type=Path, default=Path("build/latency.svg"), metavar="FILE")
    options = parser.parse_args()
    expect_known(parser, "part", options.parts, PARTS)
    policies = real_policies(parser)

    torch.set_num_threads(1)
    print("Measuring. Leave the machine idle.", file=sys.stderr)
    report: dict[str, Any] = {}
    try:
        with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
            _measure(options.parts or list(PARTS), policies, Path(scratch), options.effort, report)
    finally:  # a part that fails does not lose those before it
        for part, figures in report.items():
            _print_figures(part, figures)
    report |= {
        "targets": targets.assess(report, native.l2_bytes() / 1e6),
        "processor": processor(),
        "instruction_set": instruction_sets()[0],
        "versions": {name: version(name) for name in _PACKAGES},
    }
    print()
    for target in report["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        print(f"{target['what']:<60} {target['measured']:6.2f}  {target['target']:<8} {verdict}")
    options.json.write_text(json.dumps(report, indent=1) + "\n")
    if "steps" in report and "paced" in report:
        chart.draw(report, options.chart)


if __name__ == "__main__":
    main()
