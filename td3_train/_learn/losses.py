"""What an update reports."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from td3_train._arrays import gpu
from td3_train._errors import DivergenceError


@dataclass(frozen=True)
class Losses:
    """Of one update. The actors' are None where the delay skipped them.

    From a GPU they arrive later: the first look at one waits for its update to end.
    """

    critic: float
    q_value: float
    actor: float | None = None
    optimistic_actor: float | None = None


_NAMES = ("critic", "q_value", "actor", "optimistic_actor")


def _diverged(cause: str) -> DivergenceError:
    return DivergenceError(
        f"{cause}: training has diverged. Try a lower learning rate, and leave reward_scale and "
        "normalize_observations at auto"
    )


def _expect_finite(values: Sequence[float]) -> None:
    for name, loss in zip(_NAMES, values, strict=False):
        if not math.isfinite(loss):
            raise _diverged(f"the {name.removeprefix('optimistic_')} loss is {loss}")


class _Awaited(Losses):
    """It turns into a plain `Losses` when it is first looked at."""

    @classmethod
    def of(cls, fetch: Callable[[], list[float]]) -> Losses:
        awaited = object.__new__(cls)
        object.__setattr__(awaited, "_fetch", fetch)
        return awaited

    def __getattribute__(self, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        fields.update(zip(_NAMES, fields["_fetch"](), strict=False))
        del fields["_fetch"]
        object.__setattr__(self, "__class__", Losses)
        return getattr(self, name)


class LossLog:
    """The latest losses, where they are computed. One that is not finite moves no weight."""

    def __init__(self, device: torch.device) -> None:
        # The last is 1 from such a loss on, until the host has learnt of it.
        self.values = torch.zeros(len(_NAMES) + 1, dtype=torch.float32, device=device)
        self._on_host = None if gpu.is_gpu(device) else self.values.numpy()
        # In their place, for an executor that has numbers anyway.
        self._numbers: list[float] = []
        self._halts = 0
        self._watched: gpu.Download | None = None

    @property
    def is_halted(self) -> Tensor:
        return self.values[-1] != 0

    def note(self, name: str, value: Tensor) -> None:
        self.values[_NAMES.index(name)].copy_(value.detach())

    def note_loss(self, name: str, loss: Tensor) -> None:
        self.note(name, loss)
        self.values[-1].masked_fill_(~loss.isfinite(), 1)

    def note_numbers(self, *values: float) -> None:
        """In the order of `Losses`, from the CPU."""
        if not math.isfinite(sum(values)):
            _expect_finite(values)
        self._numbers[: len(values)] = values

    def take_actors(self) -> list[float]:
        """On the CPU, for `note_numbers`, which then tells of a halt."""
        self.values[-1] = 0
        return self.values[2:-1].tolist()

    def read(self, units: list[float]) -> Losses:
        """The first few, each times its unit."""
        if self._numbers:
            return Losses(*map(operator.mul, self._numbers, units))
        if self._on_host is not None:
            *values, was_halted = self._on_host.tolist()
            if was_halted:
                self._on_host[:] = 0
                _expect_finite(values)
                raise _diverged("a loss was NaN or infinite")
            return Losses(*map(operator.mul, values, units))
        # A caller who never looks at the losses must hear of a halt too.
        if self._watched and self._watched.has_arrived():
            watched, self._watched = self._watched, None
            self._receive(watched, self._halts)
        download, halts = gpu.Download(self.values), self._halts
        self._watched = self._watched or download
        return _Awaited.of(lambda: list(map(operator.mul, self._receive(download, halts), units)))

    def _receive(self, download: gpu.Download, halts_before: int) -> list[float]:
        """The first to learn of a halt lifts it."""
        *values, was_halted = download.wait()
        if was_halted and halts_before == self._halts:
            self._halts, self._watched = self._halts + 1, None
            self.values[-1].zero_()
        if was_halted:
            raise _diverged("a loss is NaN or infinite")
        return values
