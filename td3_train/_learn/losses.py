"""What an update reports."""

import math
from collections.abc import Callable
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


def _expect_finite(name: str, loss: float) -> None:
    if not math.isfinite(loss):
        raise _diverged(f"the {name.removeprefix('optimistic_')} loss is {loss}")


def _in_units(values: list[float], unit: float) -> list[float]:
    """The critics' loss is a square."""
    return values if unit == 1 else [values[0] * unit**2, *(each * unit for each in values[1:])]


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
        self._waits = not gpu.is_gpu(device)
        self._values = torch.zeros(len(_NAMES) + 1, dtype=torch.float32, device=device)
        *slots, halted = self._values.unbind()
        self._slots = dict(zip(_NAMES, slots, strict=True))
        # On a GPU this stops the optimisers, until the host has learnt of it.
        self.halted = None if self._waits else halted
        self._on_host = [math.nan] * len(_NAMES)
        self._halts = 0
        self._watched: gpu.Download | None = None

    def note(self, name: str, value: Tensor) -> None:
        if self._waits:
            self._on_host[_NAMES.index(name)] = value.item()
        else:
            self._slots[name].copy_(value.detach())

    def note_loss(self, name: str, loss: Tensor) -> None:
        self.note(name, loss)
        if self.halted is not None:
            self.halted.masked_fill_(~self._slots[name].isfinite(), 1)
        else:
            _expect_finite(name, loss.item())

    def note_numbers(self, *values: float) -> None:
        """In the order of `Losses`, from the CPU."""
        if not math.isfinite(sum(values)):
            for name, value in zip(_NAMES, values, strict=False):
                _expect_finite(name, value)
        self._on_host[: len(values)] = values

    def read(self, actors: int, unit: float) -> Losses:
        """With the losses of that many actors."""
        if self.halted is None:
            return Losses(*_in_units(self._on_host[: 2 + actors], unit))
        # A caller who never looks at the losses must hear of a halt too.
        if self._watched and self._watched.has_arrived():
            watched, self._watched = self._watched, None
            self._receive(watched, self._halts)
        download, halts = gpu.Download(self._values), self._halts
        self._watched = self._watched or download
        return _Awaited.of(lambda: _in_units(self._receive(download, halts)[: 2 + actors], unit))

    def _receive(self, download: gpu.Download, halts_before: int) -> list[float]:
        """The first to learn of a halt lifts it."""
        *values, was_halted = download.wait()
        if was_halted and halts_before == self._halts:
            self._halts, self._watched = self._halts + 1, None
            self._values[-1].zero_()
        if was_halted:
            raise _diverged("a loss is NaN or infinite")
        return values
