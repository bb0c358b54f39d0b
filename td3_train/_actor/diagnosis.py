"""Tells whether an actor has stopped answering its observations, and the likely cause."""

from typing import NamedTuple

import numpy as np

from td3_serve._shared.errors import listing
from td3_train._actor.trained import TrainedActor
from td3_train._data.findings import outliers
from td3_train._data.scales import are_well_scaled, poorly_scaled
from td3_train._data.scaling import Scaling

# In the learner's units, where an action spans -1 to 1.
_LEAST_CHANGE, _AT_A_BOUND = 1e-3, 0.95
_NEARLY_ALWAYS = 0.95
_HIGH_RATE = 5e-3


class Diagnosis(NamedTuple):
    # "constant" or "saturated".
    symptom: str
    text: str


def diagnose(trained: TrainedActor) -> Diagnosis | None:
    """On the steps that came just before it was taken, without exploration noise."""
    actions = trained.interface.actions
    can_move = actions.half_range > 0
    if not (trained.is_trained and trained.updates and can_move.any()):
        return None
    unit = trained.actor.unit_actions(trained.typical_inputs)
    share = np.mean(abs(unit[:, can_move]) >= _AT_A_BOUND)
    if np.ptp(unit[:, can_move], axis=0).max() < _LEAST_CHANGE:
        action = trained.interface.unwrapped_actions(actions.from_unit(unit[:1]))[0]
        values = ", ".join(f"{value:.4g}" for value in action[:8])
        values += ", ..." * (len(action) > 8) + " (saturated at its bounds)" * bool(share == 1)
        symptom, seen = "constant", f"whatever it observes, its action is {values}"
    elif share >= _NEARLY_ALWAYS:
        symptom, seen = "saturated", f"its actions are at their bounds on {share:.0%} of the steps"
    else:
        return None
    cause = _likely_cause(trained, is_at_bounds=bool(share >= _NEARLY_ALWAYS))
    return Diagnosis(symptom, f"the actor of step {trained.steps} is {symptom}: {seen}. {cause}")


def _unscaled(trained: TrainedActor, scaling: Scaling) -> list[str]:
    statistics = scaling.statistics
    is_poor = scaling.is_poor
    if not scaling.due_at[0]:  # it has had no review
        width = statistics.high.astype(float) - statistics.low
        is_poor = poorly_scaled(statistics.mean, statistics.deviation, width, np.sign(width))
    names = trained.interface.stored_observations.labels
    return [names[i] for i in np.flatnonzero(is_poor & ~scaling.scaled)]


def _likely_cause(trained: TrainedActor, is_at_bounds: bool) -> str:
    config, scaling, interface = trained.config, trained.scaling, trained.interface
    lowest, highest = scaling.statistics.rewards
    if found := outliers(scaling, interface.stored_observations.labels):
        return f"The likely cause is that {found[-1].text}. Fix the env, and train anew"
    if scaling.statistics.is_constant[: interface.actor_observations.size].all():
        return "The likely cause is that none of its observations has ever changed"
    if config.normalize_observations is False and (names := _unscaled(trained, scaling)):
        return (
            f"The likely cause is the scale of the observations {listing(names)}, which are far "
            "from a mean of 0 and a deviation of 1. Train anew with normalize_observations=auto"
        )
    if lowest == highest:
        return (
            f"The likely cause is that the reward has been {lowest:g} on every step. Explore more, "
            "or reward progress too"
        )
    factor, typical = config.reward_scale, scaling.rewards[1]
    if factor and not are_well_scaled(typical * factor, scaling.peak_reward * factor, slack=10):
        return (
            f"The likely cause is the scale of the rewards, about {typical * factor:.2g} for the "
            "critics. Train anew with reward_scale=auto"
        )
    if max(config.actor_lr, config.critic_lr) >= _HIGH_RATE:
        return "The likely cause is a learning rate that is too high. Try 3e-4"
    if is_at_bounds:
        return (
            "Either it needs more training, or the reward pays for that: look at the action "
            "bounds, "
            "and at what the reward charges for effort"
        )
    return "Either it needs more training, or the best action does not depend on what it observes"
