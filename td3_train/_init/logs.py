"""The logs that an offline run has learnt from, for a run that goes on from it."""

import warnings
from pathlib import Path

import numpy as np

from td3_train._actor.trained import read_interface
from td3_train._data.sources import Log
from td3_train._run.checkpoint import open_checkpoint, read_header
from td3_train._run.folder import LATEST


def logs_of_run(run: Path) -> list[Log]:
    """Empty unless it is an offline run's folder."""
    if not (run / LATEST).is_file() or not (config := read_header(run / LATEST)[1]).offline:
        return []
    with open_checkpoint(run / LATEST) as checkpoint:
        interface, pieces = read_interface(checkpoint), checkpoint.group("buffer")
    is_plain = (config.n_step, config.history) == (1, 1) and config.gamma > 0
    if (
        not is_plain
        or config.previous_action
        or config.her
        or interface.unwrapped
        or interface.actor_terms
    ):
        warnings.warn(
            f"{run} no longer has its logs as single steps. To go on learning from them too, give "
            "them in --data",
            stacklevel=2,
        )
        return []
    rows = np.vstack([pieces[start] for start in sorted(pieces, key=int)])
    size, places = interface.observations.size, interface.observations.places
    ends = np.cumsum([size, interface.actions.size, 1, size])
    obs, unit, reward, next_obs, discount = np.hsplit(rows, ends)
    arrays = {
        "action": interface.actions.from_unit(unit),
        "reward": reward,
        "terminated": discount == 0,
    }
    for name, each in (("obs", obs), ("next_obs", next_obs)):
        arrays |= {f"{name}.{term}": each[:, place] for term, place in places.items()} or {
            name: each
        }
    return [Log(run, arrays)]
