"""The picture of a replay: the observations that have findings, and the actions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from td3_serve._replay.findings import Finding
from td3_serve._replay.observations import ObservationChecks
from td3_serve._replay.statistics import Envelope
from td3_serve._shared.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 40


@dataclass(frozen=True)
class Panel:
    title: str
    # Columns of the envelope, by their labels.
    lines: dict[str, int]
    expected: tuple[float, float] | None = None
    has_finding: bool = False


def choose_panels(
    names: list[str],
    actions: list[str],
    checks: ObservationChecks,
    logged_actions: list[int],
    findings: list[Finding],
) -> list[Panel]:
    """The envelope's columns are the observations, the replayed actions and the logged ones."""
    numbers = {name: i for i, name in enumerate(names)}
    kinds: dict[str, list[str]] = {}  # in the findings' order, so that the cause is never cut off
    for each in findings:
        if each.element in numbers and each.kind not in ("differs", "order"):
            kinds.setdefault(each.element, []).append(each.kind)
    panels = []
    for name, found in kinds.items():
        i = numbers[name]
        expected = next(((each.low[i], each.high[i]) for each in checks.ranges), None)
        panels.append(Panel(f"{name}: {', '.join(found)}", {"logged": i}, expected, True))
    del panels[_MOST_PANELS // 2 :]
    logged = {number: len(names) + len(actions) + i for i, number in enumerate(logged_actions)}
    for i, name in enumerate(actions):
        lines = {"replayed": len(names) + i} | ({"logged": logged[i]} if i in logged else {})
        differs = any(each.element == name and each.kind == "differs" for each in findings)
        panels.append(Panel(name, lines, None, differs))
    return panels[:_MOST_PANELS]


def draw(envelope: Envelope, panels: Sequence[Panel]) -> "Figure":
    from matplotlib.figure import Figure

    across = 1 if len(panels) <= 4 else 2 if len(panels) <= 16 else 4
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(4 + 3.5 * across, 0.6 + 1.6 * down), layout="constrained")
    count = len(envelope)
    rows = np.repeat(1 + np.arange(count) * envelope.span, 2)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, number + 1)
        for label, column in panel.lines.items():
            values = np.stack([envelope.low[:count, column], envelope.high[:count, column]], 1)
            axes.plot(rows, values.ravel(), linewidth=0.8, alpha=0.8, label=label)
        if panel.expected and np.isfinite(panel.expected).all():
            axes.axhspan(*panel.expected, color="tab:green", alpha=0.2, label="expected")
        colour = "tab:red" if panel.has_finding else "black"
        axes.set_title(
            printable(panel.title), loc="left", fontsize=9, color=colour, parse_math=False
        )
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize=7, loc="upper right")
    figure.supxlabel("row")
    return figure
