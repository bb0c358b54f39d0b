"""How sweeps and workers scale on this machine: scripts/bench cluster [PART]...

Except in `startup`, timing begins once all processes have started.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium

from td3_serve._bench.latency import processor

_WAIT_SECONDS = 0.02
_SMALL = {"actor_hidden": (64, 64), "critic_hidden": (64, 64)}


class _Waiting(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        time.sleep(_WAIT_SECONDS)
        return *self.env.step(action)[:4], {"process": os.getpid()}


def slow_pendulum() -> gymnasium.Env[Any, Any]:
    """Workers load this file for it, so torch and Ray are imported only where they are used."""
    return _Waiting(gymnasium.make("Pendulum-v1"))


def _times(run: Path) -> dict[float, float]:
    from td3_train._run.metrics import read_metrics

    return {row["step"]: row["time"] for row in reversed(read_metrics(run))}


def trials(folder: Path) -> dict[str, Any]:
    """Two trials side by side, against the same two on both CPUs each, which makes them queue."""
    from td3_train import sweep

    steps, settled = 20_000, 4000
    options: dict[str, Any] = {"steps": steps, "warmup_steps": 1000, "eval_every": steps, **_SMALL}
    rounds = []
    for number in range(3):
        seconds = {}
        for cpus in (1, 2):
            out = folder / f"{number}-{cpus}"
            found = sweep("Pendulum-v1", seeds=2, cpus=cpus, out=out, progress=False, **options)
            times = [_times(out / trial["run"]) for trial in found.trials]
            spans = [each[steps] - each[settled] for each in times]
            together = max(each[steps] for each in times) - min(each[settled] for each in times)
            seconds[cpus] = together if cpus == 1 else sum(spans)
        rounds.append({"side_by_side": seconds[1], "in_turn": seconds[2]})
    ratios = [each["in_turn"] / each["side_by_side"] for each in rounds]
    return {"seconds": rounds, "ratios": ratios, "median": statistics.median(ratios)}


def startup(folder: Path) -> dict[str, Any]:
    """Seconds for each of ten trials that end at once. The CPU time is that of Ray's processes."""
    import psutil

    from td3_train import sweep

    used: dict[int, float] = {}

    def cpu_seconds() -> float:
        """Sampled, since nobody waits for Ray's workers, which leaves them out of getrusage."""
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                used[process.pid] = sum(process.cpu_times()[:2])
        return sum(used.values())

    options: dict[str, Any] = {"steps": 20, "eval_episodes": 1, "progress": False, **_SMALL}
    cpu, start = cpu_seconds(), time.monotonic()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sweep, "Pendulum-v1", seeds=10, out=folder, **options)
        while wait([running], timeout=0.1).not_done:
            cpu_seconds()
        count = len(running.result().trials)
    return {"cpu": (cpu_seconds() - cpu) / count, "elapsed": (time.monotonic() - start) / count}


def _rate(folder: Path, workers: int, **settings: Any) -> float:
    """Steps a second over ten seconds, from five after every worker has delivered."""
    from td3_train import train
    from td3_train._run.loop import Progress

    marks: list[tuple[float, int]] = []
    delivered: set[float] = set()

    def watch(progress: Progress) -> bool:
        delivered.add(progress.info["process"])
        if marks or len(delivered) == workers:
            marks.append((time.monotonic(), progress.step))
        return not marks or marks[-1][0] - marks[0][0] < 15

    with tempfile.TemporaryDirectory(dir=folder) as out:
        options: dict[str, Any] = {"warmup_steps": 100, "eval_episodes": 0, "device": "cpu"}
        env = f"{__file__}:slow_pendulum"
        train(env, workers=workers, out=out, callback=watch, progress=False, **options | settings)
    # Steps come in chunks, so the count runs from the start of one to the start of another.
    starts = [mark for mark in marks if mark[1] % 16 == 1 and mark[0] - marks[0][0] > 5]
    return (starts[-1][1] - starts[0][1]) / (starts[-1][0] - starts[0][0])


def workers(folder: Path) -> dict[str, Any]:
    """Steps a second by the number of workers, for learners of three costs."""
    learners: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
        "64-64": (_SMALL, (1, 8, 16, 32)),
        "256-256": ({}, (1, 2, 4, 8)),
        "no updates": ({"learning_starts": 10**9, **_SMALL}, (1, 8, 32)),
    }
    return {
        name: {count: round(_rate(folder, count, **settings), 1) for count in counts}
        for name, (settings, counts) in learners.items()
    }


def pendulum(folder: Path) -> dict[str, Any]:
    """The mean of 100 fresh episodes after 20,000 steps on 8 workers, by seed."""
    from td3_train import train
    from td3_train._evaluate.command import evaluate

    options: dict[str, Any] = {"steps": 20_000, "workers": 8, "device": "cpu", "progress": False}
    runs = (train("Pendulum-v1", seed=s, out=folder / str(s), **options) for s in range(3))
    return {"returns": [evaluate(run.path, episodes=100).mean_return for run in runs]}


PARTS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "trials": trials,
    "startup": startup,
    "workers": workers,
    "pendulum": pendulum,
}


def main() -> None:
    from benchmarks._shared import expect_known
    from td3_train._cluster.session import connected

    parser = argparse.ArgumentParser("scripts/bench cluster", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, default=Path("build/cluster.json"), metavar="FILE")
    options = parser.parse_args()
    expect_known(parser, "part", options.parts, PARTS)

    report: dict[str, Any] = {"processor": processor()}
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, connected(None):
            report[part] = PARTS[part](Path(folder))
        print(part, json.dumps(report[part], indent=1), flush=True)
    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
