"""The record of runs as Markdown tables and a chart."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from benchmarks._shared import save_chart
from benchmarks.scores.curves import EVAL_EVERY, Curves, Run
from benchmarks.scores.published import AUTHORS, OTHERS
from benchmarks.scores.runs import EARLY, HELD_OUT_ENV, SEEDS, TRIALS, TUNING_ENVS, VARIED

# A run of the selection is judged by its last three evaluations, and none counts below this.
_JUDGED, _FLOOR = 3, 100
_GAINS = f"At {EARLY:,} steps | Over the last {_JUDGED} evaluations"


def _by_preset(curves: Curves) -> dict[tuple[str, str], NDArray[np.float64]]:
    """By env and preset: a row for each seed."""
    grouped = defaultdict(list)
    for run, curve in sorted(curves.items()):
        if run.seed in SEEDS and "+" not in run.variant:
            grouped[run.env, run.variant].append(curve)
    return {key: np.array(grouped[key]) for key in sorted(grouped)}


def returns_table(curves: Curves) -> str:
    lines = [
        "| Env | Preset | Steps | By seed | Mean ± deviation | TD3's authors | Others |",
        "|---" * 7 + "|",
    ]
    for (env, preset), rows in _by_preset(curves).items():
        for steps, (mean, deviation) in AUTHORS[env].items():
            if steps > EVAL_EVERY * rows.shape[1]:
                continue
            ours = rows[:, steps // EVAL_EVERY - 1]
            each = ", ".join(f"{value:.0f}" for value in ours)
            spread = f"{ours.mean():.0f} ± {ours.std():.0f}"
            others = ", ".join(
                f"{name} {returns[env]}" for (name, at), returns in OTHERS.items() if at == steps
            )
            published = f"{mean} ± {deviation} | {others}" if preset == "td3" else "|"
            lines.append(f"| {env} | `{preset}` | {steps:,} | {each} | {spread} | {published} |")
    return "\n".join(lines)


def _gains(rows: NDArray[np.float64], plain: NDArray[np.float64]) -> NDArray[np.float64]:
    """One mean return over the other: at the early mark, and over the evaluations up to it."""
    last = EARLY // EVAL_EVERY
    spans = (slice(last - n, last) for n in (1, _JUDGED))
    return np.array([rows[:, span].mean() / plain[:, span].mean() for span in spans])


def gain_table(curves: Curves) -> str:
    """`strong`'s mean return over `td3`'s."""
    grouped = _by_preset(curves)
    gains = {
        env: _gains(rows, grouped[env, "td3"])
        for (env, preset), rows in grouped.items()
        if preset == "strong" and (env, "td3") in grouped
    }
    rows = {env: gains[env] for env in TUNING_ENVS if env in gains}
    if len(rows) == len(TUNING_ENVS):
        rows["Their geometric mean"] = np.exp(np.log(list(rows.values())).mean(0))
    if HELD_OUT_ENV in gains:
        rows[f"{HELD_OUT_ENV}, held out"] = gains[HELD_OUT_ENV]
    head = f"| Env | {_GAINS} |\n|---|---|---|"
    return "\n".join([head, *(f"| {name} | {a:.2f} | {b:.2f} |" for name, (a, b) in rows.items())])


def trials_table(curves: Curves) -> str:
    """Each complete trial's returns by seed, and the geometric mean of its gains over `td3`."""
    grouped = _by_preset(curves)
    lines = [f"| Variant | Seeds | {' | '.join(TUNING_ENVS)} | {_GAINS} |", "|---" * 7 + "|"]
    for variant, seeds in TRIALS:
        try:
            by_env = [np.array([curves[Run(variant, e, s)] for s in seeds]) for e in TUNING_ENVS]
            plain = [grouped[env, "td3"] for env in TUNING_ENVS]
        except KeyError:
            continue
        returns = (", ".join(f"{value:.0f}" for value in rows[:, -1]) for rows in by_env)
        gains = np.exp(np.log(list(map(_gains, by_env, plain))).mean(0))
        cells = f"`{variant}`", f"{seeds[0]} to {seeds[-1]}", *returns, *map("{:.2f}".format, gains)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def effects_table(curves: Curves, seeds: range) -> str:
    """Of one round, by least squares on the log of the return, with a level for each env."""
    parts = VARIED[seeds]
    runs = [run for run in curves if run.seed in seeds]
    if missing := len(seeds) * len(TUNING_ENVS) - len(runs):
        return f"The round on the seeds {seeds[0]} to {seeds[-1]} lacks {missing} runs."
    has = np.array([[part in run.variant.split("+") for part in parts] for run in runs])
    is_in = np.array([[run.env == env for env in TUNING_ENVS] for run in runs])
    design = np.hstack([has, is_in]).astype(float)
    scores = np.log(np.maximum([np.mean(curves[run][-_JUDGED:]) for run in runs], _FLOOR))
    effects, (residue,), *_ = np.linalg.lstsq(design, scores)
    freedom = len(runs) - design.shape[1]
    errors = np.sqrt(residue / freedom * np.diag(np.linalg.inv(design.T @ design)))
    lines = [
        f"| Part | Factor | ± a standard error | {' | '.join(TUNING_ENVS)} |",
        "|---" * 6 + "|",
    ]
    for part, on, effect, error in zip(parts, has.T, effects, errors, strict=False):
        low, middle, high = np.exp([effect - error, effect, effect + error])
        by_env = (scores[env & on].mean() - scores[env & ~on].mean() for env in is_in.T)
        cells = " | ".join(f"{np.exp(each):.2f}" for each in by_env)
        lines.append(f"| {part} | {middle:.2f} | {low:.2f} to {high:.2f} | {cells} |")
    return "\n".join(lines)


def tables(curves: Curves) -> list[str]:
    rounds = (effects_table(curves, seeds) for seeds in VARIED)
    return [returns_table(curves), gain_table(curves), *rounds, trials_table(curves)]


def draw(curves: Curves, path: Path) -> None:
    grouped = _by_preset(curves)
    envs = [env for env in AUTHORS if any(env == each for each, _ in grouped)]
    presets = sorted({preset for _, preset in grouped}, reverse=True)
    figure = Figure(figsize=(max(3.2 * len(envs), 5), 3.2), layout="constrained")
    panels = dict(zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True))
    for (env, preset), rows in grouped.items():
        steps, color = EVAL_EVERY * np.arange(1, rows.shape[1] + 1), f"C{presets.index(preset)}"
        panels[env].plot(steps / 1000, rows.mean(0), color=color, label=preset)
        panels[env].fill_between(steps / 1000, rows.min(0), rows.max(0), fc=color, alpha=0.2)
    for env, axes in panels.items():
        means, deviations = np.transpose(list(AUTHORS[env].values()))
        places = np.array(list(AUTHORS[env])) / 1000
        axes.errorbar(places, means, deviations, fmt="ko", capsize=3, label="TD3's authors")
        axes.set(title=env, xlabel="Thousand steps")
        axes.spines[["top", "right"]].set_visible(False)
    panels[envs[0]].set_ylabel("Return")
    panels[envs[0]].legend()
    save_chart(figure, path)
