"""The README's chart: a step from Python beside each runtime's, warm and at 50 Hz."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks._shared import save_chart

_PEERS = {"litert": "LiteRT", "ncnn": "ncnn", "openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}
_NETWORKS = {"yardstick": "17-256-256-6", "quadruped": "48-512-256-128-12"}
_OURS, _THEIRS, _COLD = "#1f9d74", "#7d8b99", "#d9dfe5"


def _bars(axes: Any, medians: list[float], colours: list[str] | str, label: str = "") -> None:
    bars = axes.barh(["td3", *_PEERS.values()], medians, color=colours, label=label)
    axes.bar_label(bars, fmt="{:.3g}", padding=2, fontsize=8)


def draw(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    names, colours = ["td3", *_PEERS], [_OURS, *[_THEIRS] * len(_PEERS)]
    rows = figure.subplots(len(_NETWORKS), 2, sharey=True, width_ratios=[2, 3])
    for (left, right), (network, title) in zip(rows, _NETWORKS.items(), strict=True):
        warm, paced = report["steps"][network]["warm"], report["paced"][network]
        _bars(left, [warm[f"python {name}"]["median"] for name in names], colours)
        _bars(right, [paced[f"python {name}"]["median"] for name in names], _COLD, "After a sleep")
        ready = ["td3 prepared", *(f"{name} warmed" for name in _PEERS)]
        medians = [paced[f"python {name}"]["median"] for name in ready]
        _bars(right, medians, colours, "After prepare(), or a peer's dummy inference")
        for axes, condition in ((left, "in a tight loop"), (right, "at 50 Hz")):
            axes.set_title(f"{title}, {condition}", loc="left", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
            axes.margins(x=0.1)
    rows[0][0].invert_yaxis()
    figure.legend(*rows[0][1].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.supxlabel(f"Median time of a step from Python, in µs ({report['processor']})", size=10)
    save_chart(figure, path)
