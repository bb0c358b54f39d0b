"""Which runs there are, and how one is trained."""

from collections.abc import Iterator, Sequence
from itertools import compress, product, starmap
from pathlib import Path
from typing import Any

from benchmarks.scores.curves import EVAL_EVERY, Run
from td3_train import train
from td3_train._run.folder import holds_run
from td3_train._run.metrics import read_metrics

TUNING_ENVS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
HELD_OUT_ENV = "Ant-v5"
SEEDS = (0, 1, 2)
# Where presets are compared with each other.
EARLY = 100_000

# A variant is a preset, and perhaps some of these parts: "td3+norm+3step".
PARTS: dict[str, dict[str, Any]] = {
    "norm": {"critic_layer_norm": True},
    "3step": {"n_step": 3},
    "scale": {"reward_scale": 0.1},
    "elu": {"critic_activation": "elu"},
    "rate": {"critic_lr": 1e-3},
    "tau": {"tau": 0.02},
    "noise": {"exploration_noise": 0.3},
    "inputs": {"normalize_observations": True},
}
# The rounds in which `strong` was chosen, by their seeds, with the parts that each varied. Three of
# the first's have no setting, so its runs are only in the record.
FIRST_ROUND, SECOND_ROUND = range(100, 108), range(200, 208)
VARIED = {
    FIRST_ROUND: ("norm", "3step", "priority", "clip", "scale", "quantiles"),
    SECOND_ROUND: ("scale", "elu", "rate", "tau", "noise"),
}
# Variants that were then run whole, with their seeds. A good result was tried again on other seeds.
TRIALS = (
    ("td3+norm+3step+elu+noise", SEEDS),
    ("td3+norm+3step+inputs", SEEDS),
    ("td3+norm+3step+inputs", (3, 4, 5)),
)


def _second_round() -> Iterator[Run]:
    """Eight runs an env, in which each part is on in four, and any two are on together in two.

    In so few, a part cannot be told from the joint effect of certain others. Each env has its own
    quarter of the 32 combinations, so that over all three it mostly can.
    """
    for env, (s, t) in zip(TUNING_ENVS, [(0, 0), (1, 0), (0, 1)], strict=True):
        for seed, (a, b, c) in zip(SECOND_ROUND, product((0, 1), repeat=3), strict=True):
            parts = compress(VARIED[SECOND_ROUND], (a, b, c, a ^ b ^ s, a ^ c ^ t))
            yield Run("+".join(["td3+norm+3step", *parts]), env, seed)


def _trials() -> Iterator[Run]:
    for variant, seeds in TRIALS:
        yield from starmap(Run, product([variant], TUNING_ENVS, seeds))


def _runs(presets: Sequence[str], envs: Sequence[str], steps: int) -> dict[Run, int]:
    return dict.fromkeys(starmap(Run, product(presets, envs, SEEDS)), steps)


# Each study's runs, with their steps.
STUDIES = {
    "td3": _runs(["td3"], TUNING_ENVS, 300_000),
    "oparl": _runs(["oparl"], ["HalfCheetah-v5"], EARLY),
    "strong": _runs(["strong"], TUNING_ENVS, EARLY),
    "ant": _runs(["td3", "strong", "td3+norm+3step+inputs"], [HELD_OUT_ENV], EARLY),
    "selection": dict.fromkeys([*_second_round(), *_trials()], EARLY),
}


def finish(run: Run, steps: int, out: Path) -> list[float]:
    """Trains it, or goes on from its checkpoint. Gives its curve."""
    folder = out / "-".join(map(str, run))
    preset, *parts = run.variant.split("+")
    train(
        run.env,
        preset,
        steps=steps,
        seed=run.seed,
        warmup_steps=25_000,
        eval_every=EVAL_EVERY,
        device="cpu",
        out=folder,
        resume=holds_run(folder),
        progress=False,
        **{name: value for part in parts for name, value in PARTS[part].items()},
    )
    return [row["eval_return"] for row in read_metrics(folder) if "eval_return" in row]
