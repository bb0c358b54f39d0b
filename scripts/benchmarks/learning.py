"""Trains each preset on three seeds, and scores the exported policies on 100 fresh episodes.

Runs are kept under --out, and an interrupted benchmark goes on from their checkpoints.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.units import PendulumInUnits
from td3_train import export, train
from td3_train._config.presets import PRESETS
from td3_train._evaluate.command import evaluate
from td3_train._run.folder import holds_run
from td3_train._run.loop import Progress


@dataclass(frozen=True)
class Task:
    env: str
    preset: str
    steps: int
    target: float
    settings: dict[str, Any] = field(default_factory=dict)
    # Training stops at the first evaluation above this.
    enough: float = float("inf")
    # Whether each seed draws other units for Pendulum. Returns are given in the plain task's.
    has_units: bool = False


TASKS = {
    "mountain-car": Task(
        "MountainCarContinuous-v0",
        "compact",
        300_000,
        90,
        {"noise_kind": "ou", "exploration_noise": 0.5, "normalize_observations": True},
        enough=92,
    ),
    "mountain-car-strong": Task("MountainCarContinuous-v0", "strong", 50_000, 90, enough=92),
    "huber": Task("Pendulum-v1", "huber", 10_000, -200),
    "tiny": Task("Pendulum-v1", "tiny", 50_000, -200),
    "compact": Task("Pendulum-v1", "compact", 20_000, -200),
    "td3": Task("Pendulum-v1", "td3", 20_000, -200),
    "ddpg": Task("Pendulum-v1", "ddpg", 20_000, -200),
    "oparl": Task("Pendulum-v1", "oparl", 20_000, -200),
    "strong": Task("Pendulum-v1", "strong", 20_000, -200),
}
TASKS |= {
    f"{preset}-units": replace(TASKS[preset], has_units=True)
    for preset in PRESETS
    if preset in TASKS
}


def score(name: str, seed: int, out: Path) -> dict[str, Any]:
    task, folder = TASKS[name], out / f"{name}-seed{seed}"
    saved = folder / "score.json"
    if saved.exists():
        return dict(json.loads(saved.read_text()))

    def go_on(progress: Progress) -> bool:
        return progress.evaluation is None or progress.evaluation.mean_return <= task.enough

    env: Any = task.env
    unit = 1.0
    if task.has_units:
        env = partial(PendulumInUnits, draw := 100 * list(PRESETS).index(task.preset) + seed)
        unit = PendulumInUnits(draw).reward_unit
    run = train(
        env,
        task.preset,
        steps=task.steps,
        seed=seed,
        device="cpu",
        out=folder,
        resume=holds_run(folder),
        callback=go_on,
        progress=False,
        **task.settings,
    )
    result = {"task": name, "seed": seed, "steps": run.agent.steps}
    for checkpoint in ("best", "latest"):
        policy = export(run, folder / f"{checkpoint}.onnx", checkpoint=checkpoint)
        result[checkpoint] = evaluate(policy, env, episodes=100).mean_return / unit
    saved.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", action="append", choices=TASKS, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()

    names = options.task or list(TASKS)
    jobs = [(name, seed, options.out) for name in names for seed in range(options.seeds)]
    with multiprocessing.Pool(options.jobs) as pool:
        results = pool.starmap(score, jobs, chunksize=1)
    (options.out / "learning.json").write_text(json.dumps(results, indent=2))

    print("| Task | Steps | Best checkpoint, per seed | Mean | Latest, per seed | Target |")
    print("|---|---|---|---|---|---|")
    for name in names:
        runs = [result for result in results if result["task"] == name]
        steps = ", ".join(dict.fromkeys(f"{run['steps']:,}" for run in runs))
        best, latest = (", ".join(f"{r[key]:.1f}" for r in runs) for key in ("best", "latest"))
        mean = statistics.fmean(run["best"] for run in runs)
        print(f"| {name} | {steps} | {best} | {mean:.1f} | {latest} | {TASKS[name].target} |")


if __name__ == "__main__":
    main()
