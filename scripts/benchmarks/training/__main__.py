"""Time training beside Stable-Baselines3, SBX and RLtools: scripts/bench training [TASK]..."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks._shared import expect_known
from benchmarks.training import arithmetic, collecting, contestant
from td3_serve._bench.latency import processor
from td3_train import train

TASKS = {"halfcheetah": ("HalfCheetah-v5", 256), "pendulum": ("Pendulum-v1", 64)}
# Each library with each number of threads that could be its best. JAX chooses its own.
# For td3, 0 is its default.
WAYS = {
    "td3": (0, 1, 2),
    "td3 compiled": (1, 2),
    "td3 strong": (1, 2),
    "td3 on torch": (1, 2),
    "Stable-Baselines3": (1, 2),
    "SBX": (2,),
    "RLtools": (0, 1, 2),
}
PEERS = ("Stable-Baselines3", "SBX", "RLtools")
RELEASE = "td3's release"
_LEARNING_BEFORE, _TURN_SECONDS = 500, 1.0


class Trainee:
    def __init__(self, stack: ExitStack, python: str, *arguments: object) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, contestant.__file__, *map(str, arguments)]
        pipe = subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, text=True)
        )

    def rate(self, steps: int) -> float:
        """Steps a second, over that many more."""
        assert self._process.stdin
        assert self._process.stdout
        print(steps, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self._process.args!r} failed:\n{self._log.read()}")
        return steps / float(answer)


def measure(
    env: str, width: int, peers: str, release: str | None, turns: int, left_out: list[str]
) -> dict[str, Any]:
    """Only one runs at a time. All take turns, so that they meet the same noise."""
    # Beyond that width, RLtools' own loops are fifteen times slower than its MKL.
    ways = WAYS | ({"RLtools": (1, 2)} if width > 64 else {})
    ways = {name: counts for name, counts in ways.items() if name not in left_out}
    pythons = dict.fromkeys(PEERS, peers) | ({RELEASE: release} if release else {})
    ways |= {RELEASE: (1, 2)} if release else {}
    with ExitStack() as stack:
        trainees, rates = {}, {}
        for library, counts in ways.items():
            for threads in counts:
                python = pythons.get(library, sys.executable)
                trainee = Trainee(stack, python, library, env, width, threads)
                trainee.rate(contestant.WARM_UP + _LEARNING_BEFORE)
                trainees[library, threads], rates[library, threads] = trainee, [trainee.rate(50)]
        for _ in range(turns):
            for way, trainee in trainees.items():
                rates[way].append(trainee.rate(2 * round(_TURN_SECONDS * rates[way][0] / 2 + 1)))
    medians = {way: statistics.median(each[1:]) for way, each in rates.items()}
    by_library = {name: {n: medians[name, n] for n in counts} for name, counts in ways.items()}
    best = {name: max(each.values()) for name, each in by_library.items()}
    return {
        "steps_per_second_by_threads": by_library,
        "lead_over": {name: medians["td3", 0] / best[name] for name in ways if name != "td3"},
    }


def share_of_peak(env: str, width: int) -> dict[str, float]:
    sizes = {"actor_hidden": (width, width), "critic_hidden": (width, width)}
    options: dict[str, Any] = {"steps": 6000, "warmup_steps": 1000, "eval_episodes": 0, **sizes}
    with tempfile.TemporaryDirectory() as folder:
        run = train(env, out=folder, device="cpu", threads=2, progress=False, **options)
    reached, peak = arithmetic.update_flops(run.agent, 2000), arithmetic.peak_flops(2)
    return {"dense_gflops": reached / 1e9, "peak_gflops": peak / 1e9, "share": reached / peak}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench training", description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS | collecting.TASKS)}"
    )
    parser.add_argument("--turns", type=int, default=9, help="for each contestant")
    parser.add_argument("--peers", default="build/peers/bin/python", metavar="PYTHON")
    parser.add_argument("--release", metavar="PYTHON", help="one that has an earlier td3")
    parser.add_argument("--without", action="append", default=[], choices=list(WAYS)[1:])
    parser.add_argument("--json", type=Path, default=Path("build/training.json"), metavar="FILE")
    options = parser.parse_args()
    expect_known(parser, "task", options.tasks, TASKS | collecting.TASKS)

    report: dict[str, Any] = {"processor": processor()}
    for task in options.tasks or TASKS | collecting.TASKS:
        if task in collecting.TASKS:
            report[task] = collecting.TASKS[task](options.turns)
        else:
            report[task] = measure(
                *TASKS[task], options.peers, options.release, options.turns, options.without
            )
            report[task]["update"] = share_of_peak(*TASKS[task])
        print(task, json.dumps(report[task], indent=1), flush=True)
    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
