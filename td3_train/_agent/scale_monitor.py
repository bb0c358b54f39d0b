"""Reviews the scaling, adapts the learner to a change, and tells the user."""

import warnings
from collections.abc import Callable, Sequence

from td3_serve._shared.observation import Floats
from td3_train._data import findings
from td3_train._data.experience import Experience
from td3_train._learn.learner import Learner
from td3_train._reporter import say

# Steps that must follow a value before it is called an outlier: it may be the first of many.
_PATIENCE = 64
_MOST_NAMED = 3


class ScaleMonitor:
    def __init__(self, experience: Experience, learner: Learner, names: Sequence[str]) -> None:
        self._experience, self._learner, self._names = experience, learner, names
        self._scaling = experience.scaling
        self.say: Callable[[str], None] = say
        # What to say if no observation is scaled.
        self.otherwise: list[str] = []
        self._said: tuple[bytes, float] | None = None
        self._named: set[tuple[int, int, str]] = set()

    def review(self, step: int, is_learning: bool, rows: Floats | None = None) -> None:
        """On these rows like the buffer's, or else on some of its own."""
        scaling, learner = self._scaling, self._learner
        if rows is None and not len(self._experience.buffer):
            return
        scaled, divisor = self._choice
        self._experience.review(learner.updates > 0, rows)
        if learner.updates and self._choice != (scaled, divisor):
            # Values that were too small to learn are mostly noise, which must not be magnified.
            learner.rescale(min(divisor / scaling.reward_divisor, 1))
        if is_learning and scaling.has_chosen and self._said != self._choice:
            self._said = self._choice
            untouched = [] if scaling.scaled.any() else self.otherwise
            for line in untouched + findings.choice(scaling, self._names):
                self.say(line)
        self.name_outliers(step - _PATIENCE)

    @property
    def _choice(self) -> tuple[bytes, float]:
        return self._scaling.scaled.tobytes(), self._scaling.reward_divisor

    def name_outliers(self, until: int) -> None:
        """A simulator that blows up spoils all observations at once, which is one warning."""
        scaling = self._scaling
        new: dict[tuple[int, bool, str], list[str]] = {}
        for step, element, text in findings.outliers(scaling, self._names):
            treatment = findings.treatment(scaling, element)
            if step and step > until:
                scaling.review_soon(_PATIENCE)
            elif (step, element, treatment) not in self._named:
                self._named.add((step, element, treatment))
                new.setdefault((step, element < len(self._names), treatment), []).append(text)
        for (*_, treatment), texts in new.items():
            if len(texts) > _MOST_NAMED:
                texts = [f"{texts[0]}, and so were {len(texts) - 1} other observations"]
            for text in texts:
                warnings.warn(f"{text}. {treatment}. Look for its cause in the env", stacklevel=2)
