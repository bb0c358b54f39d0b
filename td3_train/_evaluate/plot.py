"""`td3 plot`: learning curves, with a band across seeds."""

import io
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from td3_serve._shared.errors import UsageError, did_you_mean
from td3_serve._shared.observation import Doubles
from td3_serve._shared.outputs import Output
from td3_train._config.schema import INCIDENTAL
from td3_train._config.settings import PathLike, as_paths, read_settings, resolve
from td3_train._envs.make import short_name
from td3_train._run import folder as run_folder
from td3_train._run.metrics import COLUMNS, read_metrics

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = INCIDENTAL | {"seed", "steps"}


@dataclass(frozen=True)
class Curve:
    """Over the runs of one experiment, as far as all of them reach."""

    label: str
    runs: int
    steps: Doubles
    mean: Doubles
    low: Doubles
    high: Doubles


def _experiment(folder: Path) -> dict[str, Any]:
    settings = resolve(read_settings(folder / run_folder.CONFIG)).model_dump()
    settings["env"] = short_name(settings["env"] or "own env")
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL}


def _label(experiment: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The env and preset, and whatever else tells it from the other experiments of that preset."""
    peers = [
        e for e in everyone if (e["env"], e["preset"]) == (experiment["env"], experiment["preset"])
    ]
    telling = [n for n, value in experiment.items() if any(peer[n] != value for peer in peers)]
    return ", ".join(
        [experiment["env"], experiment["preset"], *(f"{n}={experiment[n]}" for n in telling)]
    )


def _series(folder: Path, metric: str) -> Doubles:
    points = {row["step"]: row[metric] for row in read_metrics(folder) if metric in row}
    return np.array(sorted(points.items())).T


def _combine(label: str, series: list[Doubles]) -> Curve:
    first, last = max(s[0, 0] for s in series), min(s[0, -1] for s in series)
    steps = np.unique(np.concatenate([s[0] for s in series]))
    steps = steps[(steps >= first) & (steps <= last)]
    if not steps.size:
        raise UsageError(f"the runs of {label} have no steps in common. Plot them apart")
    values = np.array([np.interp(steps, *s) for s in series])
    return Curve(label, len(series), steps, values.mean(0), values.min(0), values.max(0))


def _runs_in(folder: Path) -> list[Path]:
    """A sweep stands for its trials."""
    if not (folder / run_folder.SWEEP).exists():
        return [folder]
    return sorted(filter(run_folder.holds_run, folder.iterdir())) or [folder]


def curves(folders: list[Path], metric: str = "eval_return") -> list[Curve]:
    if not folders:
        raise UsageError("there is no run to plot")
    experiments: list[dict[str, Any]] = []
    series: list[list[Doubles]] = []
    empty: list[Path] = []
    for folder in {run.resolve(): run for f in folders for run in _runs_in(f)}.values():
        run_folder.expect_run(folder)
        if not (points := _series(folder, metric)).size:
            empty.append(folder)
            continue
        if (experiment := _experiment(folder)) not in experiments:
            experiments.append(experiment)
            series.append([])
        series[experiments.index(experiment)].append(points)
    if empty and not series:
        known = {*COLUMNS, *(name for row in read_metrics(empty[0]) for name in row)}
        if metric not in known:
            raise UsageError(f"there is no metric {metric!r}.{did_you_mean(metric, known)}")
        raise UsageError(f"{empty[0]} has no {metric} yet. Choose another with --metric")
    for folder in empty:
        warnings.warn(f"{folder} has no {metric} yet, and is left out", stacklevel=2)
    return [_combine(_label(e, experiments), s) for e, s in zip(experiments, series, strict=True)]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it, also before pyplot has been used."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def plot(
    runs: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    *,
    metric: str = "eval_return",
    force: bool = False,
) -> Figure:
    """Do what `td3 plot` does. The figure is written only if there is an `output`."""
    file = Output(Path(output), "plot", force=force) if output else None
    figure = draw(curves(as_paths(runs), metric), metric)
    if file:
        file.write_figure(figure, dpi=130)
    return figure


def draw(lines: list[Curve], metric: str) -> Figure:
    figure = _Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    handles = []
    for curve in lines:
        (line,) = axes.plot(
            curve.steps, curve.mean, marker="o" if curve.steps.size < 30 else "", ms=3
        )
        if curve.runs > 1:
            axes.fill_between(
                curve.steps, curve.low, curve.high, color=line.get_color(), alpha=0.2, lw=0
            )
        handles.append(line)
    labels = [c.label + (f" (mean and range of {c.runs})" if c.runs > 1 else "") for c in lines]
    for text in axes.legend(handles, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    axes.set_xlabel("env steps")
    axes.set_ylabel(metric, parse_math=False)
    axes.grid(alpha=0.3)
    return figure
