"""The logs that an offline run has learnt from, for a run that goes on from it."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError
from td3_train._actor.trained import read_interface
from td3_train._data.recordings import as_the_env_gives, columns_for, expect_the_envs_period
from td3_train._data.sources import Log
from td3_train._envs.batch import Steps
from td3_train._envs.interface import EnvFacts, Interface
from td3_train._run.checkpoint import open_checkpoint, read_header
from td3_train._run.folder import BEST, LATEST


def _arranged(flat: dict[str, Any], facts: EnvFacts, interface: Interface, _: object) -> Any:
    expect_the_envs_period(facts, interface)
    seen, sent = columns_for(flat, facts, interface)
    observations = interface.exported.stored_observations
    rows = {n: as_the_env_gives(flat[n][:, seen], observations) for n in ("obs", "next_obs")}
    return flat | rows | {"action": flat["action"][:, sent]}


def log_of_run(source: Path, has_data: bool) -> Log | None:
    """None unless it is an offline run's folder or checkpoint."""
    file = source.with_name(LATEST) if source.name in (LATEST, BEST) else source / LATEST
    if not file.is_file() or not (config := read_header(file)[1]).offline:
        return None
    with open_checkpoint(file) as checkpoint:
        interface, pieces = read_interface(checkpoint), checkpoint.group("buffer")
    is_plain = (config.n_step, config.history) == (1, 1) and config.gamma > 0
    is_plain &= not (config.previous_action or config.her)
    if not is_plain or interface.unwrapped or interface.actor_terms:
        if not has_data:
            warnings.warn(
                f"{source} no longer has its logs as single steps. To go on learning from them "
                "too, give them in --data",
                stacklevel=2,
            )
        return None
    rows = np.vstack([pieces[start] for start in sorted(pieces, key=int)])
    observations, actions = interface.observations, interface.actions
    ends = np.cumsum([observations.size, actions.size, 1, observations.size])
    obs, unit, reward, next_obs, discount = np.hsplit(rows, ends)
    flat = {"obs": obs, "action": actions.from_unit(unit), "reward": reward, "next_obs": next_obs}
    flat["terminated"] = discount == 0
    # For a run without an env, these give the spaces.
    shapes = {f"obs.{term}": obs[:, place] for term, place in observations.places.items()}
    shapes = (shapes or {"obs": obs}) | {"action": unit}
    facts = EnvFacts(observations.names, actions.names, interface.period)
    return Log(source, shapes, None, facts, partial(_arranged, flat, facts))


def _keys(steps: Steps) -> NDArray[np.void]:
    rows = np.hstack([steps.obs, steps.next_obs])
    return np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()


def carried_over(
    log: Log, interface: Interface, given: Sequence[tuple[Path, Steps]]
) -> list[tuple[Path, Steps]]:
    """Its steps, but for those that `--data` gives anew."""
    try:
        steps = log.steps(interface)
    except UsageError as error:
        warnings.warn(f"the logs of --init do not fit, and are left out: {error}", stacklevel=2)
        return []
    for _, other in given:
        if len(steps.envs):
            steps = steps.only(np.flatnonzero(~np.isin(_keys(steps), _keys(other))))
    return [(log.source, steps)] if len(steps.envs) else []
