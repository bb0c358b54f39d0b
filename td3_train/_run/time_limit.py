"""`max_episode_steps = "auto"`: finds out that an env never ends, and chooses its time limit."""

import numbers
from collections.abc import Callable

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
_USUAL, _LONGEST = 1000, 10_000

# Runs one episode of up to so many steps, on another env than training's.
Trial = Callable[[int], Evaluation]


def _states_a_limit(env: AnyEnv) -> bool:
    spec = attribute(env, "spec")
    limits = [getattr(spec, "max_episode_steps", None), *(attribute(env, n) for n in _OWN_LIMITS)]
    return any(isinstance(limit, numbers.Integral) and int(limit) > 0 for limit in limits)


def may_be_endless(config: Config, env: AnyEnv) -> bool:
    return config.max_episode_steps == "auto" and not _states_a_limit(env)


def automatic_limit(config: Config) -> int:
    """The warm-up should see ten starts, and an episode last twice the discount's horizon."""
    horizons = 2 / max(1 - config.gamma, 2 / _LONGEST)
    return round(max(min(warmup(config) // 10, _USUAL), horizons, 200))


class EndlessWatch:
    """An env may count its steps without saying so. Only a long episode shows that it does not."""

    def __init__(self, config: Config, trial: Trial | None) -> None:
        self._trial = trial
        # An episode of training that is this long is taken for endless.
        self._patience = min(max(warmup(config), 2 * _USUAL), _LONGEST)
        self._has_tried = False
        # The run's step before which no episode can be long enough to matter.
        self.due_at = 0

    def is_endless(self, step: int, longest: int, is_urgent: bool) -> bool:
        """`longest` is the length of the oldest running episode."""
        if self._trial and not self._has_tried and (is_urgent or longest >= _USUAL):
            result, self._has_tried = self._trial(_LONGEST), True
            if result.capped:
                return True
            if result.lengths[0] > _USUAL:
                self._patience = _LONGEST + 1
        may_try = self._trial and not self._has_tried
        self.due_at = step + (_USUAL if may_try else self._patience) - longest
        return longest >= self._patience

    def capture(self) -> list[int]:
        return [self._patience, self._has_tried]

    def restore(self, state: list[int]) -> None:
        self._patience, self._has_tried = state[0], bool(state[1])
