"""`observation_noise`: how much each element gets that the actor observes."""

from collections.abc import Mapping

import numpy as np

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_serve._shared.observation import Floats
from td3_train._config.schema import Config
from td3_train._envs.interface import Interface


def _terms(interface: Interface) -> dict[str, Floats]:
    """For each name that a table may have: its elements' factors, and 0 for the others."""
    observations, spec = interface.actor_observations, interface.spec
    owners = [name for name, size in observations.terms for _ in range(size)]
    terms = {}
    for names in (owners, observations.names or ()):
        parts = [name.split(".") for name in names]
        for start in {".".join(each[:end]) for each in parts for end in range(1, len(each) + 1)}:
            terms[start] = np.array([f"{n}.".startswith(f"{start}.") for n in names], np.float32)
    if spec and not interface.unwrapped:  # its terms are in a sensor's own units
        scales = np.abs(spec.scales, dtype=np.float32)
        terms |= {name: scales * (np.array(spec.terms) == name) for name in spec.terms}
    return terms


def _by_term(given: Mapping[str, float], interface: Interface) -> Floats:
    terms, frame = _terms(interface), np.zeros(interface.actor_observations.size, np.float32)
    for name in sorted(given.keys() - terms.keys()):
        known = sorted(terms, key=lambda each: (each.count("."), each))
        hint = did_you_mean(name, known) or f" It has {listing(known)}."
        raise UsageError(
            f"observation_noise: the actor observes no term {name!r}."
            + (hint if known else " Give one number, or name its elements in observation_names")
        )
    # A Dict comes before its terms, so that they can differ from it.
    for name in sorted(given, key=lambda name: -np.count_nonzero(terms[name])):
        frame = np.where(terms[name], terms[name] * np.float32(given[name]), frame)
    return frame


def noise_deviations(config: Config, interface: Interface) -> Floats | None:
    """For each input of the actor, before the normaliser. None if all are 0."""
    if not (given := config.observation_noise):
        return None
    size = interface.actor_observations.size
    frame = _by_term(given, interface) if isinstance(given, dict) else np.full(size, given, "f")
    remembered = interface.actions.size * config.previous_action
    return np.pad(np.tile(frame, config.history), (0, remembered)) if frame.any() else None
