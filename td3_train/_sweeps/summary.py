"""What a sweep found: as a table, JSON, CSV and a plot."""

import csv
import io
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from td3_serve._shared.errors import printable, text_cell
from td3_serve._shared.files import replacing, write_atomically
from td3_serve._shared.own_files import MARK
from td3_train._sweeps.ranking import Score
from td3_train._sweeps.record import as_text, label_of

Row = dict[str, Any]
# How each file of the summary begins.
SWEEP_FILES = {
    "summary.csv": rb"rank,[^\n]*iqm,low,high,seeds,note\n",
    "trials.csv": rb"rank,[^\n]*seed,return,best_return,run,error\n",
    "summary.png": rb"\x89PNG.{,99}Software\0" + MARK.encode(),
}
_MOST_PLOTTED = 40


def _note(score: Score) -> str:
    notes = {
        "stopped early": score.was_stopped,
        f"{score.failures} failed": score.failures,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


@dataclass(frozen=True)
class Summary:
    """`ranking` has a row for each setting, best first, and `trials` one for each trial.

    `best_run` is the first setting's run with the highest evaluation, or None if all have failed.
    """

    path: Path
    ranking: list[Row]
    trials: list[Row]
    best_run: Path | None

    def __fspath__(self) -> str:
        return str(self.path)


def summarize(folder: Path, scores: list[Score]) -> Summary:
    ranking: list[Row] = []
    trials: list[Row] = []
    for rank, score in enumerate(scores, 1):
        shared = {"rank": rank, "settings": score.candidate.variant, "steps": score.steps}
        low, high = score.interval
        figures = {"iqm": score.mean, "low": low, "high": high, "seeds": len(score.returns)}
        ranking.append(shared | figures | {"note": _note(score)})
        for trial, outcome, value in zip(
            score.candidate.trials, score.outcomes, score.by_trial, strict=True
        ):
            own = {
                "seed": trial.settings["seed"],
                "return": value,
                "best_return": outcome.best_return,
            }
            error = outcome.error if value is None else None
            trials.append(shared | own | {"run": trial.name, "error": error})
    firsts = [row for row in trials if row["rank"] == 1 and row["return"] is not None]
    best = max(firsts, key=lambda row: row["best_return"], default=None)
    return Summary(folder, ranking, trials, folder / best["run"] if best else None)


def as_json(summary: Summary) -> Row:
    best_run = summary.best_run and str(summary.best_run)
    return vars(summary) | {"path": str(summary.path), "best_run": best_run}


def as_table(summary: Summary) -> str:
    top = max(abs(row["iqm"] or 0) for row in summary.ranking)
    style = ".1f" if top >= 10 else ".3g"
    table = [("Rank", "Settings", "Steps", "Seeds", "IQM", "95% interval", "")]
    for row in summary.ranking:
        mean = "" if row["iqm"] is None else f"{row['iqm']:{style}}"
        span = "" if row["low"] is None else f"{row['low']:{style}} to {row['high']:{style}}"
        label = printable(label_of(row["settings"]))
        table.append(
            (str(row["rank"]), label, str(row["steps"]), str(row["seeds"]), mean, span, row["note"])
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            f"{c:{side}{w}}" for c, side, w in zip(cells, "><>>>><", widths, strict=True)
        ).rstrip()
        for cells in table
    ]
    lines += [f"Failed: {t['run']}: {printable(t['error'])}" for t in summary.trials if t["error"]]
    if summary.best_run:
        run = printable(shlex.quote(str(summary.best_run)))
        lines.append(f"To export the best run: td3 export {run} -o policy.onnx")
    return "\n".join(lines)


def _write_csv(path: Path, rows: list[Row]) -> None:
    """Each varied setting has a column."""

    def cell(value: Any) -> Any:
        return value if type(value) in (int, float) else text_cell(as_text(value))

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    varied = [name for name in rows[0]["settings"] if name != "steps"]
    own = [name for name in rows[0] if name not in ("rank", "settings")]
    writer.writerow(["rank", *map(text_cell, varied), *own])
    for row in rows:
        settings = (cell(row["settings"][name]) for name in varied)
        writer.writerow(
            [row["rank"], *settings, *("" if row[n] is None else cell(row[n]) for n in own)]
        )
    write_atomically(path, text.getvalue().encode())


def _draw(path: Path, summary: Summary) -> None:
    from matplotlib.figure import Figure  # not in every trial's process

    rows = summary.ranking[:_MOST_PLOTTED]
    texts = (label_of(r["settings"]) + (f" ({r['note']})" if r["note"] else "") for r in rows)
    labels = [textwrap.fill(printable(text), 60, max_lines=4, placeholder=" ...") for text in texts]
    row_height = 0.35 + 0.15 * max(label.count("\n") for label in labels)
    figure = Figure(figsize=(9, 1.4 + row_height * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        color, rank = "grey" if row["note"] else "C0", row["rank"]
        returns = [t["return"] for t in summary.trials if t["rank"] == rank and not t["error"]]
        if row["low"] is not None:
            axes.hlines(rank, row["low"], row["high"], color, lw=9, alpha=0.35)
        if returns:
            axes.plot(row["iqm"], rank, "|", color=color, ms=16, mew=2.5)
            axes.plot(returns, [rank] * len(returns), "k.", ms=4)
    axes.set_yticks([row["rank"] for row in rows], labels, parse_math=False, fontsize="small")
    axes.set(ylim=(len(rows) + 0.6, 0.4), xlabel="Return: IQM, its 95% interval, and each seed")
    axes.grid(axis="x", alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=130, metadata={"Software": MARK})


def write_files(summary: Summary) -> None:
    _write_csv(summary.path / "summary.csv", summary.ranking)
    _write_csv(summary.path / "trials.csv", summary.trials)
    _draw(summary.path / "summary.png", summary)
