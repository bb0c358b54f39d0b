"""Which runs there are, and how one is trained."""

import subprocess
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.scores.curves import EVAL_EVERY, Curve, Run
from td3_train import train
from td3_train._run.folder import holds_run

RUNNERS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
SEEDS = (0, 1, 2)
# Where presets are compared with each other.
EARLY = 100_000
# A peer gets twice the time in which `strong` gets there, in place of a number of steps.
PEER, PEER_SECONDS = "SBX's ", 600


def _runs(learners: Sequence[str], envs: Sequence[str], seeds: Sequence[int] = SEEDS) -> list[Run]:
    return [Run(learner, env, seed) for seed, learner, env in product(seeds, learners, envs)]


# Each study's runs, with their steps.
STUDIES = {
    "td3": dict.fromkeys(_runs(["td3"], RUNNERS), 300_000)
    | dict.fromkeys(_runs(["td3"], ["Ant-v5"]), EARLY),
    "oparl": dict.fromkeys(_runs(["oparl"], ["HalfCheetah-v5"]), EARLY),
    "strong": dict.fromkeys(_runs(["strong"], [*RUNNERS, "Ant-v4", "Ant-v5"]), EARLY),
    "humanoid": dict.fromkeys(_runs(["strong"], ["Humanoid-v5"], [0]), EARLY),
    "peers": dict.fromkeys(_runs([f"{PEER}SAC", f"{PEER}CrossQ"], ["Walker2d-v5"], [0]), 0),
}


def finish(run: Run, steps: int, out: Path, peers: str) -> Curve:
    """Trains it, or goes on from its checkpoint. Only an unbroken run is timed."""
    if run.learner.startswith(PEER):
        return _by_peer(run, peers)
    folder, start = out / "-".join(map(str, run)), time.time()
    is_resumed = holds_run(folder)
    metrics = train(
        run.env,
        run.learner,
        steps=steps,
        seed=run.seed,
        eval_every=EVAL_EVERY,
        device="cpu",
        out=folder,
        resume=is_resumed,
        progress=False,
        warmup_steps=None if run.learner == "strong" else 25_000,
    ).metrics
    rows = ~np.isnan(metrics["eval_return"])
    seconds = [] if is_resumed else (metrics["time"][rows] - start).tolist()
    return Curve(metrics["eval_return"][rows].tolist(), seconds)


def _by_peer(run: Run, python: str) -> Curve:
    given = run.learner.removeprefix(PEER), run.env, run.seed, EVAL_EVERY, PEER_SECONDS
    command = [python, str(Path(__file__).with_name("peer.py")), *map(str, given)]
    lines = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    rows = [line.split()[1:] for line in lines if line.startswith("evaluated")]
    return Curve(*np.array(rows, float).T.tolist())
