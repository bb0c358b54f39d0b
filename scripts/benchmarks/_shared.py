"""What the benchmarks' commands have in common. The underscore hides it from scripts/bench."""

import multiprocessing
import os
from argparse import ArgumentParser
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def expect_known(
    parser: ArgumentParser, kind: str, given: list[str], known: Collection[str]
) -> None:
    if unknown := set(given) - set(known):
        parser.error(f"there is no {kind} {unknown.pop()!r}; choose from {', '.join(known)}")


def _take_a_core(cores: Any) -> None:
    os.sched_setaffinity(0, [cores.get()])


def one_to_a_core(jobs: int) -> ProcessPoolExecutor:
    """Each process keeps to a core of its own, and so do those that it starts."""
    context, allowed = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[:jobs]
    cores = context.SimpleQueue()
    for core in allowed:
        cores.put(core)
    return ProcessPoolExecutor(len(allowed), context, _take_a_core, (cores,))


def real_policies(parser: ArgumentParser) -> Path:
    folder = Path(os.environ.get("TD3_TEST_POLICIES", "../shared/policies"))
    if not (folder / "td3-halfcheetah.onnx").exists():
        parser.error(f"td3-halfcheetah.onnx is not in {folder}. Set TD3_TEST_POLICIES")
    return folder


def save_chart(figure: "Figure", path: Path) -> None:
    """The same chart gives the same SVG, with its text as text."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "td3"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
