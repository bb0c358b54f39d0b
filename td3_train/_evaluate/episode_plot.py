"""`td3 eval --plot`: the observations and actions of one episode, a panel for each element."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from td3_serve._shared.errors import printable
from td3_train._evaluate.trace import TracingController

_MOST_OBSERVATIONS, _MOST_ACTIONS = 120, 40
_STYLES: tuple[dict[str, Any], ...] = ({"color": "tab:blue", "zorder": 3}, {"color": "tab:orange"})


def _shortened(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def draw_episode(
    traces: Sequence[tuple[str, TracingController]],
    observations: Sequence[str],
    actions: Sequence[str],
    period: float | None,
    title: str,
) -> Figure:
    """`traces` come with their labels."""
    panels = []
    for kind, names, most in (
        ("observation", observations, _MOST_OBSERVATIONS),
        ("action", actions, _MOST_ACTIONS),
    ):
        series = [np.array(t.actions if kind == "action" else t.observations) for _, t in traces]
        panels += [(kind, name, [s[:, i] for s in series]) for i, name in enumerate(names[:most])]
        title += f", the first {most} of {len(names)} {kind}s" * (len(names) > most)

    across = 1 if len(panels) <= 4 else 2 if len(panels) <= 16 else 4 if len(panels) <= 48 else 6
    down = math.ceil(len(panels) / across)
    width, height = 4 + 3.5 * across, 1.2 + 1.7 * down
    figure = Figure(figsize=(width, height))
    # Margins in inches: with a hundred panels, a computed layout takes many seconds.
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width, "top": 1 - 1.1 / height}
    grid = figure.add_gridspec(down, across, **margins, bottom=0.6 / height, hspace=0.55)
    end = max(len(trace.actions) for _, trace in traces) * (period or 1)
    for number, (kind, name, series) in enumerate(panels):
        axes = figure.add_subplot(grid[number], xlim=(-0.02 * end, 1.02 * end))
        for values, style in zip(series, _STYLES, strict=False):
            if kind == "action":  # it is held until the next step
                values = np.append(values, values[-1])
            axes.plot(
                np.arange(len(values)) * (period or 1),
                values,
                drawstyle="steps-post" if kind == "action" else "default",
                marker="." if len(values) == 1 else "",
                linewidth=1,
                **style,
            )
        label = _shortened(name, 30) + " (action)" * (kind == "action")
        axes.set_title(label, loc="right", y=1, fontsize=9, parse_math=False)
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 6))
        axes.tick_params(labelsize=8)
        axes.yaxis.get_offset_text().set_fontsize(8)
        axes.grid(alpha=0.3)
    figure.suptitle(printable(title), y=1 - 0.1 / height, fontsize=11, parse_math=False)
    figure.supxlabel("time (s)" if period else "step", y=0.1 / height, fontsize=10)
    # The labels are set afterwards, since matplotlib drops one that begins with an underscore.
    legend = figure.legend(
        [Line2D([], [], **style) for style in _STYLES[: len(traces)]],
        ["-"] * len(traces),
        loc="upper center",
        bbox_to_anchor=(0.5, 1 - 0.3 / height),
        ncols=2,
        fontsize=9,
        frameon=False,
    )
    for text, (label, _) in zip(legend.get_texts(), traces, strict=True):
        text.set(text=_shortened(label, 50), parse_math=False)
    return figure
