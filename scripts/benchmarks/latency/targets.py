"""What td3 aims at, as ratios within one run."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from benchmarks.latency.race import Figures
from benchmarks.latency.runtimes import RUNTIMES

Target = dict[str, Any]


def _at_least(what: str, measured: float, target: float) -> Target:
    return {"what": what, "measured": measured, "target": f">= {target}", "met": measured >= target}


def _at_most(what: str, measured: float, target: float) -> Target:
    return {"what": what, "measured": measured, "target": f"<= {target}", "met": measured <= target}


def _ratio(figures: Figures, slow: str, fast: str = "td3") -> float:
    return figures[slow]["median"] / figures[fast]["median"]


def _lead(figures: Figures, ours: str = "python td3") -> float:
    """Over the fastest runtime."""
    peers = {f"python {name}" for name in RUNTIMES} & figures.keys()
    return min(_ratio(figures, peer, ours) for peer in peers)


def _steps(networks: dict[str, dict[str, Figures]]) -> Iterator[Target]:
    warm = {name: each["warm"] for name, each in networks.items()}
    yield _at_least("yardstick: times the fastest peer", _lead(warm["yardstick"]), 2)
    for name, figures in warm.items():
        over = _ratio(figures, "c++ td3", "c++ read once")
        if name in ("quadruped", "humanoid"):
            yield _at_least(f"{name}: times the fastest peer", _lead(figures), 1)
            yield _at_most(f"{name}: time over reading once", over, 1.15)
            gain = _ratio(figures, "c++ td3", "c++ td3 int8")
            yield _at_least(f"{name}, int8: times float32", gain, 2.5 if name == "humanoid" else 2)
            lead = _ratio(figures, "python litert int8", "python td3 int8")
            yield _at_least(f"{name}, int8: times LiteRT's int8", lead, 1)


def _paced(networks: dict[str, Figures]) -> Iterator[Target]:
    for name, figures in networks.items():
        if name == "humanoid":
            continue  # no cache near the core can hold it
        over = _ratio(figures, "c++ td3 prepared", "c++ td3 warm")
        yield _at_most(f"{name}, prepared: time over warm", over, 0.7 if "g1" in name else 1.5)
        gain = _ratio(figures, "python td3", "python td3 prepared")
        yield _at_least(f"{name}, prepared: times unprepared", gain, 4)
        lead = _lead(figures, "python td3 prepared")
        yield _at_least(f"{name}, prepared: times the fastest peer", lead, 5)


def _files(files: dict[str, Figures], l2_megabytes: float) -> Iterator[Target]:
    leads = [_lead(figures) for figures in files.values()]
    yield _at_least("real files: times the fastest peer, geometric mean", geometric_mean(leads), 1)
    yield _at_least("real files: times the fastest peer, least", min(leads), 1)
    for name, figures in files.items():
        if figures["weights"]["MB"] > l2_megabytes:
            over = _ratio(figures, "c++ td3", "c++ read once")
            yield _at_most(f"{name}: time over reading once", over, 1.15)


def assess(report: dict[str, Any], l2_megabytes: float) -> list[Target]:
    """For the parts that the report has."""
    targets = list(_steps(report["steps"])) if "steps" in report else []
    targets += _paced(report.get("paced", {}))
    targets += _files(report["files"], l2_megabytes) if "files" in report else []
    for network, cases in report.get("batches", {}).items():
        for case, figures in cases.items():
            lead = min(_ratio(figures, peer) for peer in ("onnxruntime", "torch"))
            targets.append(_at_least(f"{network}, {case}: times the faster peer", lead, 1))
    if "loading" in report:
        lead = _ratio(report["loading"], "onnxruntime")
        targets.append(_at_least("loading: times ONNX Runtime", lead, 1))
    return targets
