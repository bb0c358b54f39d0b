"""A checkpoint's tensors by dotted name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, listing
from td3_train._importers import conversions
from td3_train._importers.checkpoints.pickles import Array, Ignored

_MAX_ENTRIES = 100_000
_MAX_DEPTH = 16
# What DataParallel and torch.compile put into names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)(\.(?!(weight|bias)$)|$)")
_STATISTIC = re.compile(r"(?i)obs|state|norm|rms|scal|(^|[._])(mean|std|var|mu|sd)$")
# A plain number under such a name, beside the weights, acts on the observation or the action.
_FACTOR = re.compile(
    r"(obs|observation|state|input|action)_(scale|offset|bias|mean|std)|max_action"
)


def _name(*parts: str) -> str:
    return _WRAPPERS.sub("", ".".join(filter(None, parts))).rstrip(".")


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    yield _name(*path), value
    if isinstance(value, Mapping | tuple | list) and len(path) < _MAX_DEPTH:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(part, Tensor) or not re.search(r"(?i)optim|replay|^buffer$", str(key)):
                yield from _leaves(part, (*path, str(key)))
            elif isinstance(part, Mapping):  # a replay buffer may keep a normaliser's statistics
                kept = {k: v for k, v in part.items() if re.search(r"(?i)mean|std|norm", str(k))}
                yield from _leaves(kept, (*path, str(key)))


def _is_statistic(name: str, value: Any) -> bool:
    """A list of numbers, under a name that a normaliser might have."""
    is_numbers = isinstance(value, list | tuple) and any(
        isinstance(x, float | Ignored) for x in value
    )
    return is_numbers and bool(_STATISTIC.search(name.replace("state_dict", "")))


def _parents(names: Iterable[str]) -> set[str]:
    return {
        parent
        for name in names
        for parent in accumulate(name.split(".", 4 * _MAX_DEPTH)[:-1], "{}.{}".format)
    }


@dataclass
class Weights:
    """Each is taken once, so that what is left over can be refused and not ignored."""

    tensors: dict[str, Tensor]
    # The numbers and texts that were saved with them.
    values: dict[str, Any] = field(default_factory=dict)
    # A state dict lists all its modules, also those without weights. For each: whether it has any.
    modules: dict[str, bool] = field(default_factory=dict)
    # Whether the tensors are in the order in which their modules were made.
    is_ordered: bool = True
    # The modules that were dropped, here or in a part.
    left_out: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Any) -> "Weights":
        tensors, values, modules = {}, {}, []
        for count, (name, value) in enumerate(_leaves(checkpoint, ())):
            if isinstance(listed := getattr(value, "_metadata", None), dict):
                modules += [_name(name, str(module)) for module in listed]
            if count + len(modules) > _MAX_ENTRIES:
                raise PolicyError(f"it has more than the limit of {_MAX_ENTRIES} entries")
            if isinstance(tensor := value.tensor if isinstance(value, Array) else value, Tensor):
                tensors[name] = tensor
            elif _is_statistic(name, value):
                tensors[name] = torch.zeros(len(value))  # only there to be refused
            elif isinstance(value, int | float) and _FACTOR.fullmatch(name):
                tensors[name] = torch.tensor(float(value), dtype=torch.float64)
            elif isinstance(value, str | int | float | None):
                values[name] = value
        if sum(tensor.numel() for tensor in tensors.values()) > _core.max_file_bytes:
            raise PolicyError(f"it has more than the limit of {_core.max_file_bytes} weights")
        weighted = _parents(tensors) | {""}
        return cls(tensors, values, {name: name in weighted for name in modules})

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def names(self, pattern: str = "") -> list[str]:
        """Those with the pattern, as they are or with camelCase taken apart."""
        spellings = ((n, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", n)) for n in self.tensors)
        return [
            name
            for name, apart in spellings
            if re.search(pattern, name) or re.search(pattern, apart)
        ]

    def part(self, prefix: str) -> "Weights":
        """Take all whose names start so, without that start."""
        names = [name for name in self.tensors if name.startswith(prefix)]
        tensors = {name[len(prefix) :]: self.tensors.pop(name) for name in names}

        def inside(table: Mapping[str, Any]) -> dict[str, Any]:
            return {n[len(prefix) :]: v for n, v in table.items() if f"{n}.".startswith(prefix)}

        return replace(
            self, tensors=tensors, values=inside(self.values), modules=inside(self.modules)
        )

    def drop(self, pattern: str) -> bool:
        """Those that play no part in the action. Whether there were any."""
        names = self.names(pattern)
        for name in names:
            del self.tensors[name]
        self.left_out.update(
            dict.fromkeys(re.sub(r"(\.\d+)?\.(weight|bias)$", "", n) for n in names)
        )
        return bool(names)

    def take(self, name: str) -> Tensor:
        """In float64."""
        if name not in self.tensors:
            raise PolicyError(f"it lacks the tensor {name!r}")
        tensor = self.tensors.pop(name)
        if (
            tensor.is_quantized
            or tensor.is_complex()
            or tensor.is_meta
            or tensor.layout != torch.strided
        ):
            raise PolicyError(f"{name!r} is no plain tensor of real numbers")
        values = tensor.detach().double()
        if not values.isfinite().all():
            raise PolicyError(f"{name!r} holds NaN or infinity: training had diverged")
        return values

    def vector(self, name: str, size: int | None = None) -> Tensor:
        values = self.take(name).ravel()
        if size not in (None, len(values)) or not len(values):
            raise PolicyError(f"{name!r} has {len(values)} numbers instead of {size or 'some'}")
        return values

    def expect_all_taken(self) -> None:
        if self.tensors:
            raise PolicyError(
                f"td3 cannot tell what part {listing(self.tensors)} play in the action. "
                f"{conversions.TRACE}"
            )
