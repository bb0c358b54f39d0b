"""Runs trials on Ray Tune."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from td3_train._cluster.env_package import EnvPackage
from td3_train._cluster.session import environment, is_private, this_node
from td3_train._sweeps.depot import INCOMING, Depot
from td3_train._sweeps.trial import Leg, Site, run_leg

# How often a trial goes on after losing its process or its node.
_RETRIES = 3
_TUNE_OPTIONS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}

Report = Callable[[Leg, dict[str, Any]], None]


@contextmanager
def opened_site(folder: Path, env: str, data: list[Path]) -> Iterator[Site]:
    package, contents = EnvPackage.of(env, but=data), list[Any]()
    depot: Any = None
    if not is_private():
        here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
        depot = ray.remote(Depot).options(num_cpus=0, scheduling_strategy=here).remote(folder)
        contents = [ray.put(file.read_bytes()) for file in data]
    try:
        yield Site(folder, package, depot, data, contents)
    finally:
        if depot:
            ray.kill(depot)
            shutil.rmtree(folder / INCOMING, ignore_errors=True)


class _Listener(tune.Callback):
    def __init__(self, legs: list[Leg], report: Report, may_put_off: bool) -> None:
        self._legs, self._report, self._may_put_off = legs, report, may_put_off
        # Tune does not try again if a trial is lost while it starts.
        self.put_off: list[Leg] = []

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune stores its callbacks, for a kind of resuming that is not used

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._report(self._legs[trial.config["leg"]], trial.last_result)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if self._may_put_off and trial.num_failures <= _RETRIES:
            return self.put_off.append(self._legs[trial.config["leg"]])
        error = trial.get_pickled_error()
        cause = str(getattr(error, "cause", None) or error or "no cause").strip()
        failure = f"its process was lost again and again. Ray says: {' '.join(cause.split())}"
        self._report(self._legs[trial.config["leg"]], {"failure": failure})


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(before)


def run_legs(legs: list[Leg], site: Site, report: Report) -> None:
    for passes_left in reversed(range(_RETRIES + 1)):
        if legs:
            listener = _Listener(legs, report, may_put_off=passes_left > 0)
            _fit(legs, site, listener)
            legs = listener.put_off


def _fit(legs: list[Leg], site: Site, listener: _Listener) -> None:
    """Tune's own files are pickles. They go to a scratch folder, which no later sweep reads."""
    are_alike = all(leg.bundles == legs[0].bundles for leg in legs)  # Tune reuses only for those
    trainable = tune.with_resources(
        tune.with_parameters(run_leg, legs=legs, site=site),
        lambda choice: tune.PlacementGroupFactory(legs[choice["leg"]].bundles),
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        environment(**_TUNE_OPTIONS),
        _silenced("ray.tune"),
    ):
        tune.Tuner(
            trainable,
            param_space={"leg": tune.grid_search(range(len(legs)))},
            tune_config=tune.TuneConfig(reuse_actors=are_alike),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=_RETRIES),
                callbacks=[listener],
            ),
        ).fit()
