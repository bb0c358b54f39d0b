"""The record of runs as Markdown tables and a chart."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks._shared import save_chart
from benchmarks.scores.curves import EVAL_EVERY, Curve, Curves, Run
from benchmarks.scores.published import PUBLISHED, task_of
from benchmarks.scores.runs import EARLY, PEER

_MARKERS = dict(zip(PUBLISHED[EARLY], "o^sD", strict=True))


def _grouped(curves: Curves) -> dict[tuple[str, str], list[Curve]]:
    """By env and learner: one for each seed."""
    grouped = defaultdict(list)
    for run, curve in sorted(curves.items()):
        grouped[run.env, run.learner].append(curve)
    return dict(sorted(grouped.items()))


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def returns_table(curves: Curves, steps: int) -> str:
    rows, last_env, published = [], "", PUBLISHED[steps]
    for (env, learner), seeds in _grouped(curves).items():
        ours = [each for curve in seeds for each in curve.returns[steps // EVAL_EVERY - 1 :][:1]]
        if learner.startswith(PEER) or not ours:
            continue
        spread = f"{np.mean(ours):.0f}" + f" ± {np.std(ours):.0f}" * (len(ours) > 1)
        theirs = [
            str(each.get(task_of(env), "")) * (env != last_env) for each in published.values()
        ]
        by_seed = ", ".join(f"{value:.0f}" for value in ours)
        rows.append([env * (env != last_env), f"`{learner}`", by_seed, spread, *theirs])
        last_env = env
    return _table([f"At {steps:,} steps", "Preset", "By seed", "Mean", *published], rows)


def race_table(curves: Curves) -> str:
    """Where a peer has run: each learner's first evaluation as good as `strong`'s last."""
    rows = []
    for env, seed in sorted({(run.env, run.seed) for run in curves if PEER in run.learner}):
        if not (ours := curves.get(Run("strong", env, seed))) or not ours.seconds:
            continue
        for run, curve in sorted(curves.items(), reverse=True):
            if curve is ours or (PEER in run.learner and (run.env, run.seed) == (env, seed)):
                reached = (i for i, each in enumerate(curve.returns, 1) if each >= ours.returns[-1])
                end = next(reached, len(curve.returns))
                figures = end * EVAL_EVERY, curve.seconds[end - 1], max(curve.returns[:end])
                name = "`strong`" if curve is ours else run.learner
                rows.append([env, name, *(f"{each:,.0f}" for each in figures)])
    return _table(["Env", "Learner", "Steps", "Seconds", "Best return"], rows) if rows else ""


def tables(curves: Curves) -> list[str]:
    return [*(returns_table(curves, steps) for steps in PUBLISHED), race_table(curves)]


def draw(curves: Curves, path: Path) -> None:
    """A column for each env: by steps above, and by wall time below."""
    grouped = _grouped(curves)
    envs = list(dict.fromkeys(env for env, _ in grouped))
    learners = sorted(
        {learner for _, learner in grouped}, key=lambda name: (name.startswith(PEER), name)
    )
    figure = Figure(figsize=(2.6 * len(envs) + 1, 5.4), layout="constrained")
    columns = dict(
        zip(envs, figure.subplots(2, len(envs), squeeze=False, sharey="col").T, strict=True)
    )
    for (env, learner), seeds in grouped.items():
        color, timed = f"C{learners.index(learner)}", [curve for curve in seeds if curve.seconds]
        steps = EVAL_EVERY / 1000 * np.arange(1, len(seeds[0].returns) + 1)
        minutes = np.mean([curve.seconds for curve in timed], 0) / 60 if timed else []
        for axes, x, shown in zip(columns[env], (steps, minutes), (seeds, timed), strict=True):
            if shown:
                rows = np.array([curve.returns for curve in shown])
                axes.plot(x, rows.mean(0), color=color, label=learner)
                axes.fill_between(x, rows.min(0), rows.max(0), fc=color, alpha=0.2)
    for env, (by_steps, by_time) in columns.items():
        for who, returns in PUBLISHED[EARLY].items():
            if value := returns.get(task_of(env)):
                by_steps.plot(EARLY / 1000, value, f"k{_MARKERS[who]}", mfc="none", label=who)
        by_steps.set(title=env, xlabel="Thousand steps")
        by_time.set(xlabel="Minutes", visible=bool(by_time.lines))
    for axes in columns[envs[0]]:
        axes.set_ylabel("Return")
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        entries |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(
        entries.values(),
        list(entries),
        loc="outside lower center",
        ncols=len(entries),
        frameon=False,
    )
    save_chart(figure, path)
