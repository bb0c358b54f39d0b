"""What the user tells `td3 import` beside the file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from td3_serve import _core
from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._spec.network import Bounds

# The observation's terms, as a spec or an env has them. A flat one has the name "".
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Options:
    """Each is the flag of its name, as the user typed it."""

    env: str | None = None
    activation: str | None = None
    output: str | None = None
    layers: str | None = None
    max_action: str | None = None
    bounds: str | None = None
    rescale: bool | None = None
    normalizer: str | None = None
    action_output: str | None = None
    state: Sequence[str] = ()
    input_shape: Sequence[str] = ()
    spec: Path | None = None
    robot: Path | None = None
    raw: bool = False
    reseal: bool = False
    force: bool = False

    @property
    def has_no_normalizer(self) -> bool:
        return str(self.normalizer).lower() == "none" and self.normalizer is not None

    @property
    def scaler_file(self) -> Path | None:
        return None if self.normalizer is None or self.has_no_normalizer else Path(self.normalizer)

    def tanh_factor(self) -> float | None:
        """Of --max-action. None is for an actor that is unbounded."""
        text = str(self.max_action)
        try:
            if text.lower() == "none" or 0 < float(text) < math.inf:
                return None if text.lower() == "none" else float(text)
        except ValueError:
            pass
        raise UsageError(f"--max-action is a number above 0, or none, and not {text!r}")

    def action_bounds(self, size: int) -> Bounds | None:
        if self.bounds is None:
            return None
        try:
            low, high = (
                np.array([float(word) for word in side.strip(" []").split(",")])
                for side in self.bounds.split(":")
            )
        except ValueError:
            raise UsageError(
                f"--bounds is LOW:HIGH, such as -1:1 or -2,0:2,1, and not {self.bounds!r}"
            ) from None
        for side in (low, high):
            if len(side) not in (1, size):
                raise UsageError(f"--bounds has {len(side)} numbers for {size} actions")
        low, high = np.broadcast_to(low, size), np.broadcast_to(high, size)
        if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise UsageError(f"in --bounds {self.bounds}, a low bound is not below its high one")
        return low, high


def given_shapes(texts: Sequence[str], names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Of --input-shape, for inputs with these names."""
    shapes = {}
    for text in texts:
        name, _, numbers = (word.strip() for word in text.rpartition("="))
        name = name or names[0] * (len(names) == 1)
        if name not in names:
            raise UsageError(
                f"--input-shape is NAME=SHAPE, and there is no input {name!r}."
                f"{did_you_mean(name, names)} The inputs are {listing(names, 16)}"
            )
        words = [word.strip() for word in numbers.strip("[]()").replace("x", ",").split(",")]
        if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
            raise UsageError(f"a shape is whole numbers above 0, such as 1,48, and not {numbers!r}")
        shapes[name] = tuple(map(int, words))
    if sum(map(math.prod, shapes.values())) > _core.max_elements:
        raise UsageError(f"--input-shape is past the limit of {_core.max_elements} elements")
    return shapes
