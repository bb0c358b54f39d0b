"""What a source may leave open, and what is known beside it to answer that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from td3_train._importers.options import Options
from td3_train._spec.network import Bounds, Network, open_ended
from td3_train._spec.schema import Spec


class Question(NamedTuple):
    text: str
    # Flags that would answer it, for episodes to try. With none, only the user can tell.
    answers: Sequence[dict[str, Any]] = ()


class AmbiguityError(Exception):
    def __init__(self, *questions: Question) -> None:
        self.questions = questions


@dataclass(frozen=True)
class ImportContext:
    """All that is known beside the file."""

    options: Options
    spec: Spec
    env_bounds: Bounds | None
    # The networks behind the spec's terms.
    others: Mapping[str, Network] = field(default_factory=dict)

    def bounds(self, size: int) -> Bounds | None:
        """What -1 and 1 would become. With a spec's scale, that is not yet the action."""
        action = self.spec.action
        bounds = action.raw_limits(size) if action.raw_clip else None
        if not action.rescales:
            fitting = (
                self.env_bounds if self.env_bounds and len(self.env_bounds[0]) == size else None
            )
            bounds = self.options.action_bounds(size) or fitting or bounds
        return bounds if bounds and np.isfinite(open_ended(*bounds)).all() else None
