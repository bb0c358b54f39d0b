"""The user's tolerance for rounded weights, from the options that give it to the loader."""

from numbers import Real
from typing import NamedTuple

from td3_serve._shared.errors import UsageError


class Tolerances(NamedTuple):
    """`Policy`'s options of the same names, one for each weight format."""

    float16_tolerance: float | None = None
    int8_tolerance: float | None = None

    def given(self) -> dict[str, float]:
        """By the format's name. It is empty for float32."""
        for name, value in self._asdict().items():
            if isinstance(value, bool) or not isinstance(value, Real | None):
                raise UsageError(f"{name} must be a number, not {value!r}")
        named = {name.removesuffix("_tolerance"): value for name, value in self._asdict().items()}
        return {name: value for name, value in named.items() if value is not None}


FLOAT32 = Tolerances()
