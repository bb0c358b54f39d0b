"""`max_episode_steps`: when training restarts an env, and where an evaluation's episodes end."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from td3_train._config.schema import Config, warmup
from td3_train._envs.forms import AnyEnv, attribute
from td3_train._evaluate.episodes import Evaluation

# Of gymnasium's TimeLimit, Isaac Lab and mjlab, robosuite, and people's own envs.
_OWN_LIMITS = (
    "_max_episode_steps",
    "max_episode_length",
    "horizon",
    "max_episode_steps",
    "max_steps",
)
# Most envs' own limits are within the first, and nearly all within the second.
USUAL_LIMIT, _LONGEST = 1000, 10_000

# Runs one evaluation episode of up to so many steps.
Trial = Callable[[int], Evaluation]


def _stated_limit(env: AnyEnv) -> int:
    """It may mean something else, so it is believed only until an episode outlasts it."""
    spec = attribute(env, "spec")
    limits = [getattr(spec, "max_episode_steps", None), *(attribute(env, n) for n in _OWN_LIMITS)]
    return max((int(each) for each in limits if isinstance(each, numbers.Integral)), default=0)


@dataclass
class DetectedLimits:
    """What a run has found out, and keeps in its checkpoint. A limit of 0 is none."""

    restart: int = 0
    evaluation: int = 0
    # The longest episode that the env has ended itself, in training and in the trial.
    longest_ended: int = 0
    trial_length: int | None = None


class TimeLimits:
    """An env may count its steps without saying so. Only a long episode shows that it does not.

    An evaluation's length follows from no setting, so that the returns of a sweep can be compared.
    """

    def __init__(self, config: Config, env: "AnyEnv | None") -> None:
        self._config, given = config, config.max_episode_steps
        self._is_automatic, self._stated = given == "auto", 0 if env is None else _stated_limit(env)
        self.found = DetectedLimits() if given == "auto" else DetectedLimits(given, given)
        # The run's step before which no episode can be long enough to matter.
        self._due_at = 0

    def is_due(self, step: int) -> bool:
        return step >= self._due_at and self._is_automatic and not self.found.restart

    def note_ended(self, lengths: Iterable[int]) -> None:
        if not self.found.restart:
            self.found.longest_ended = max(self.found.longest_ended, *lengths)

    @property
    def _patience(self) -> int:
        """An episode of training that is this long is taken for endless."""
        found, usual = self.found, min(max(warmup(self._config), 2 * USUAL_LIMIT), _LONGEST)
        ended = max(found.longest_ended, found.trial_length or 0)
        return max(usual, 3 * ended, self._stated + 1)

    def _try(self, trial: Trial | None) -> None:
        found = self.found
        if trial and found.trial_length is None:
            result = trial(_LONGEST)
            found.trial_length = 0 if result.capped else result.lengths[0]

    def review_training(self, step: int, longest: int, trial: Trial | None) -> None:
        """`longest` is the length of the oldest running episode."""
        if longest >= self._patience:
            self._try(trial)
        self._due_at = step + self._patience - longest
        if longest >= self._patience:
            # The warm-up should see ten starts, and an episode last twice the discount's horizon.
            config, starts = self._config, min(warmup(self._config) // 10, USUAL_LIMIT)
            horizons = 2 / max(1 - config.gamma, 2 / _LONGEST)
            self.found.restart = round(max(starts, horizons, 200, 3 * self.found.longest_ended))

    def review_evaluation(self, longest: int, trial: Trial | None) -> None:
        found = self.found
        if not self._is_automatic:
            return
        is_past_its_word = found.restart or longest > self._stated
        if (
            not found.longest_ended
            and is_past_its_word
            and self._config.eval_max_steps > USUAL_LIMIT
        ):
            self._try(trial)
        is_endless = found.trial_length == 0 or (found.trial_length is None and found.restart)
        found.evaluation = USUAL_LIMIT if is_endless and found.longest_ended <= USUAL_LIMIT else 0
