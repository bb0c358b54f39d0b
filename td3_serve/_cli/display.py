"""Reports as tables for a terminal. Text from files is shown as text, never as markup."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from td3_serve._runtime.tolerances import Tolerances
from td3_serve._shared.errors import listing, printable


def show_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD if header else None, show_header=bool(header), pad_edge=False)
    cells = [
        [Text(printable(f"{c:.6g}" if isinstance(c, float) else str(c))) for c in row]
        for row in rows
    ]
    for title in header or [""] * len(cells[0]):
        table.add_column(Text(printable(title)), overflow="fold")
    for row in cells:
        table.add_row(*row)
    # In a file or a pipe, nothing is folded.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _elements(contract: dict[str, Any], kind: str, open_end: str, *more: str) -> list[list[Any]]:
    size = contract[f"{kind}_size"]
    names = contract[f"{kind}_names"] or ["unknown"] * size
    columns = [contract[key] or [None] * size for key in (f"{kind}_low", f"{kind}_high", *more)]
    return [
        [i, names[i], *(open_end if column[i] is None else column[i] for column in columns)]
        for i in range(size)
    ]


def _span(sides: list[list[float | None] | None], i: int) -> str:
    ends = (end[i] if end else None for end in sides)
    return " to ".join("open" if end is None else f"{end:g}" for end in ends)


def _formats(report: dict[str, Any]) -> dict[str, float]:
    return Tolerances(*(report[name] for name in Tolerances._fields)).given()


def show_summary(summary: dict[str, Any]) -> None:
    contract = summary["contract"]
    detail = summary["instruction_set"] or summary["fallback_reason"]
    rounded = [f"{name}, with a tolerance of {most:g}" for name, most in _formats(summary).items()]
    checked = (
        f"checksum {contract['checksum']} and {contract['check_vectors']} check vectors"
        f"{', with trials of the rounded weights' * len(rounded)}"
        f", which are off by up to {summary['check_error'] or 0:.2g}"
        if contract["sealed"]
        else "nothing: this is a bare ONNX file, without a contract"
    )
    facts = [
        ("policy", summary["path"]),
        ("back end", summary["backend"] + (f" ({detail})" if detail else "")),
        ("verified", checked),
        ("weights", rounded[0] if rounded else "as in the file"),
        ("observations", contract["observation_size"]),
        ("actions", contract["action_size"]),
        ("memory", contract["state_size"] or "none"),
        ("period", f"{contract['period']:g} s" if contract["period"] else "unknown"),
        *summary["guard"].items(),
        *contract["source"].items(),
    ]
    show_table(None, facts)
    if contract["observation_names"] or contract["observation_low"]:
        header = ["Observation", "Name", "Expected from", "To"]
        rows = _elements(contract, "observation", "unknown")
        for title, key, usual in (
            (
                "Warns outside",
                "warning",
                [contract["observation_low"], contract["observation_high"]],
            ),
            ("Space", "space", [None, None]),
        ):
            if (ends := [contract[f"observation_{key}_{end}"] for end in ("low", "high")]) != usual:
                header.append(title)
                rows = [[*row, _span(ends, i)] for i, row in enumerate(rows)]
        show_table(header, rows)
    if contract["sealed"]:
        header = ["Action", "Name", "Low", "High", "Safe", "Tolerance"]
        rows = _elements(contract, "action", "none", "safe_action", "tolerance")
        extras = contract["extras"]
        rows = [row + [values[i] for values in extras.values()] for i, row in enumerate(rows)]
        show_table([*header, *extras], rows)
    if summary["layers"]:
        show_table(["Step", "Layer"], enumerate(summary["layers"]))


def _show_batches(batches: list[dict[str, Any]], wins_from: int | None) -> None:
    rows = ([each["rows"], f"{each['cpu_us']:.1f}", f"{each['gpu_us']:.1f}"] for each in batches)
    show_table(["Rows, host to host", "CPU, us", "GPU, us"], rows)
    if wins_from:
        print(f"The GPU beats the CPU from a batch of {wins_from:,}.")
    else:
        print(f"The CPU is still ahead at a batch of {batches[-1]['rows']:,}.")


def show_latency(report: dict[str, Any]) -> None:
    gpu = report["device"] != "cpu" and report["device"]
    ours = ", ".join(
        filter(None, [report["backend"], gpu, report["instruction_set"], *_formats(report)])
    )
    labels = {
        "td3": f"td3 ({ours})",
        "prepared": "td3, after prepare()",
        "onnxruntime": "ONNX Runtime" + " (cpu)" * bool(gpu),
    }
    rows = [
        [label, *(f"{value:.2f}" for value in report[name].values())]
        for name, label in labels.items()
        if report[name]
    ]
    show_table(["One step from Python", "median, us", "p99, us", "maximum, us"], rows)
    comparison = (
        f"{report['speedup']:.1f} times as fast as ONNX Runtime"
        if report["speedup"]
        else "No comparison: ONNX Runtime needs an .onnx file that it can load"
    )
    print(f"{comparison} ({report['steps']:,} steps on {report['processor']}).")
    if gpu:
        _show_batches(report["batches"], report["gpu_wins_from"])
    if jitter := report.get("jitter"):
        print(
            f"At {report['rate_hz']:g} Hz, cycles began {jitter['median_us']:.1f} us late "
            "(median), "
            f"{jitter['p99_us']:.1f} us (p99) and at most {jitter['max_us']:.1f} us. "
            f"Missed deadlines: {jitter['missed']}."
        )
        for helper, outcome in report["real_time"].items():
            print(f"{helper}: {outcome}")


def _folded(findings: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Three or more that say the same of one term, or of actions, go with the first of them."""
    keys = [
        (
            "" if each["kind"] == "differs" else each["element"].rpartition(".")[0],
            each["kind"],
            re.sub(r"-?(\d[\d.,e+-]*|inf\b)| rows?", "", each["detail"]),
        )
        for each in findings
    ]
    counts = Counter(key for key in keys if key[1] != "left_out")
    groups: dict[object, list[dict[str, Any]]] = {}
    for i, (key, each) in enumerate(zip(keys, findings, strict=True)):
        groups.setdefault(key if counts[key] >= 3 else i, []).append(each)
    return list(groups.values())


def show_replay(report: dict[str, Any]) -> None:
    """Lines and no table, so that no name is broken."""
    from td3_serve._logs.left_out import describe

    what = "topics" if report["topics"] else "columns"
    print(f"Replayed {report['rows']:,} rows, with {what} matched by {report['matched_by']}.")
    for name, sources in report["topics"].items():
        print(printable(f"  {name}: {', '.join(sources)}"))
    for note in report["notes"]:
        print(printable(f"{note}."))
    for key, whose in (("left_out", ""), ("reference_left_out", "the reference's ")):
        for each in report[key]:
            if not each["could_be_data"]:  # those are findings
                print(f"Left out {whose}{describe(each)}.")
    if not report["ranges"]:
        print("The policy has no ranges. To check ranges and units, pass --reference GOOD_LOG.")
    if report["has_memory"] and not report["episode_columns"]:
        print("The log has no column of resets, so the policy's memory ran as in one episode.")
    if report["largest_difference"] is not None:
        print(f"The logged actions differ by at most {report['largest_difference']:.3g}.")
    groups = _folded(report["findings"])
    for finding, *alike in groups:
        where = f" (row {finding['row']:,})" if finding["row"] else ""
        kind = finding["kind"].replace("_", "-")
        print(printable(f"{finding['element']}: {kind}: {finding['detail']}{where}"))
        if alike:
            names = listing((each["element"] for each in alike), 3)
            print(printable(f"  and {len(alike)} like it: {names}"))
    count = len(report["findings"])
    summary = f"{count} finding{'s' * (count != 1)}." if count else "No findings."
    if len(groups) > 1:
        summary += " The likeliest cause is first: in a closed loop, the rest may follow from it."
    print(summary + " --json lists each." * (len(groups) < count))
