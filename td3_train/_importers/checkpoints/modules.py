"""Reads a state dict's modules as layers, with a gap wherever the file hides something."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise, permutations

import torch

from td3_serve._shared.errors import PolicyError, listing
from td3_train._actor.layers import Layer, Linear
from td3_train._importers.checkpoints.functions import ACTIVATIONS
from td3_train._importers.checkpoints.layers import (
    BatchNorm,
    LayerNorm,
    Recurrent,
    UnknownLayer,
    of_kind,
)
from td3_train._importers.checkpoints.notation import kind_named
from td3_train._importers.checkpoints.weights import Weights

_MAX_DEPTH = 32
_MOST_GAPS = 16
_MOST_PERMUTED = 6
# The tensors that make a module a layer.
_MARK = re.compile(r"(|.*\.)(weight|running_mean|weight_ih(?:_l0)?)")
# Modules without weights whose names say that they are an activation, or do nothing to an action.
_HARMLESS = re.compile(
    r"(?i)(?!.*(norm|ln))(\w*_)?(act(iv(ation)?)?|non_?lin(earity)?|drop(out)?|flatten|identity)s?"
    r"(_?(fn|func|function|layer))?[_\d]*|.*(loss|criterion).*"
)

# The modules within a module, by their names.
_Tree = dict[str, "_Tree"]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _linear(weights: Weights, name: str, weight: str, bias: str) -> Linear:
    matrix = weights.take(weight)
    if matrix.ndim != 2 or not matrix.numel():
        raise PolicyError(f"{weight!r} has the shape {tuple(matrix.shape)}, and is no linear layer")
    has_bias = bias in weights
    return Linear(name, matrix, weights.vector(bias, len(matrix)) if has_bias else 0 * matrix[:, 0])


def linear(weights: Weights, name: str) -> Linear:
    return _linear(weights, name, _joined(name, "weight"), _joined(name, "bias"))


def layer_norm(weights: Weights, name: str) -> LayerNorm:
    gain, bias = weights.vector(_joined(name, "weight")), _joined(name, "bias")
    return LayerNorm(name, gain, weights.vector(bias, len(gain)) if bias in weights else None)


def batch_norm(weights: Weights, name: str) -> BatchNorm:
    weights.tensors.pop(_joined(name, "num_batches_tracked"), None)
    mean = weights.vector(_joined(name, "running_mean"))
    gain, shift = (
        weights.vector(key, len(mean)) if key in weights else torch.full_like(mean, neutral)
        for key, neutral in ((_joined(name, "weight"), 1), (_joined(name, "bias"), 0))
    )
    variance = weights.vector(_joined(name, "running_var"), len(mean))
    return BatchNorm(name, gain, shift, mean, variance)


def recurrent(weights: Weights, name: str) -> list[Layer]:
    """The layers of an LSTM or GRU, or its one cell. None if there is no such module."""
    cells: list[Layer] = []
    end = "" if _joined(name, "weight_ih") in weights else "_l0"
    while _joined(name, f"weight_ih{end}") in weights:
        from_input, from_state = (
            _linear(weights, name, *(_joined(name, f"{k}_{side}{end}") for k in ("weight", "bias")))
            for side in ("ih", "hh")
        )
        size = from_state.takes
        if {from_input.gives, from_state.gives} not in ({3 * size}, {4 * size}):
            raise PolicyError(f"{name!r} is neither an LSTM nor a GRU")
        cells.append(Recurrent(name, from_input, from_state))
        end = f"_l{len(cells)}"
    return cells


def _stem(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _by_number(names: Sequence[str]) -> list[str]:
    """In the file's order, except that neighbours which differ only in a number go by that."""
    return [
        name
        for _, alike in groupby(names, _stem)
        for name in sorted(alike, key=lambda n: [int(d) for d in re.findall(r"\d{1,9}", n)])
    ]


def _ends(layers: Sequence[Layer]) -> tuple[int, int]:
    dense = of_kind(layers, Linear | Recurrent)
    return dense[0].takes, dense[-1].gives


def _is_chain(parts: Sequence[Sequence[Layer]]) -> bool:
    return all(_ends(a)[1] == _ends(b)[0] for a, b in pairwise(parts))


def _has_gap(layers: Sequence[Layer]) -> bool:
    return any(isinstance(layer, UnknownLayer) for layer in layers)


@dataclass
class ModuleReader:
    """Takes the tensors that it reads out of `weights`, and notes what it cannot tell."""

    weights: Weights
    doubts: list[str] = field(default_factory=list)
    is_order_open: bool = False
    # Activations that are named by a module whose place is unknown.
    activations: set[str] = field(default_factory=set)

    def read(self, *names: str) -> list[Layer]:
        """The modules with these names, one after the other. Absent ones are passed over."""
        layers: list[Layer] = []
        for name in names:
            layers = self._followed(layers, self._module(name, self._tree(name)))
        for i in range(len(layers) - 1, 0, -1):
            if isinstance(layers[i - 1], Linear) and isinstance(layers[i], Linear):
                layers.insert(i, UnknownLayer("", may_be_empty=True))
        return layers

    def _tree(self, root: str) -> _Tree:
        tree: _Tree = {}
        marks = [
            match[1].rstrip(".")
            for name, tensor in self.weights.tensors.items()
            if (match := _MARK.fullmatch(name)) and tensor.ndim in (1, 2)
        ]
        plain = [name for name, weighted in self.weights.modules.items() if not weighted]
        for name in [*marks, *plain]:
            if f"{name}.".startswith(f"{root}." if root else ""):
                branch = tree
                for part in filter(None, name[len(root) :].split(".", _MAX_DEPTH)):
                    branch = branch.setdefault(part, {})
        return tree

    def _module(self, name: str, tree: _Tree) -> list[Layer]:
        weights, weight = self.weights, _joined(name, "weight")
        if _joined(name, "running_mean") in weights:
            return [batch_norm(weights, name)]
        if weight in weights and (rank := weights.tensors[weight].ndim) in (1, 2):
            if rank == 2:
                return [linear(weights, name)]
            norm = layer_norm(weights, name)
            if norm.shift is None:
                self.doubts.append(f"{name!r} may be a layer_norm, an rms_norm or a prelu")
            return [norm]
        if cells := recurrent(weights, name):
            return cells
        if not tree:
            return [UnknownLayer(name)] if self.weights.modules.get(name) is False else []
        parts = {key: self._module(_joined(name, key), inner) for key, inner in tree.items()}
        is_numbered = all(re.fullmatch(r"[0-9]{1,9}", key) for key in parts)
        return self._numbered(name, parts) if is_numbered else self._named(name, parts)

    def _followed(self, before: list[Layer], after: list[Layer]) -> list[Layer]:
        """Between two modules the actor's own code may do anything.

        But one that lists its weightless modules is taken to have them all.
        """
        if (
            not (before and after)
            or isinstance(before[-1], UnknownLayer)
            or isinstance(after[0], UnknownLayer)
        ):
            return before + after
        parent = before[-1].name.rpartition(".")[0]
        is_whole = any(isinstance(x, UnknownLayer) and x.name for x in before)
        return before + ([] if is_whole and parent else [UnknownLayer("")]) + after

    def _numbered(self, name: str, parts: dict[str, list[Layer]]) -> list[Layer]:
        """In a Sequential, each number without tensors is a module without weights."""
        numbers = sorted(parts, key=int)
        is_list = not any(map(_has_gap, parts.values())) and (
            int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
        )
        layers: list[Layer] = []
        expected = int(numbers[0]) if is_list and len(numbers) > 2 else 0
        for number in numbers:
            layers += [UnknownLayer("")] * min(int(number) - expected, _MOST_GAPS)
            expected = int(number) + 1
            # The end of an inner Sequential does not show, unless the file lists its modules.
            is_open = layers and layers[-1].name.rpartition(".")[0] not in (
                name,
                *self.weights.modules,
            )
            layers = (
                self._followed(layers, parts[number])
                if is_list or is_open
                else layers + parts[number]
            )
        return layers

    def _named(self, name: str, parts: dict[str, list[Layer]]) -> list[Layer]:
        placed = {
            k: part
            for k, part in parts.items()
            if not all(isinstance(x, UnknownLayer) for x in part)
        }
        for key in parts.keys() - placed.keys():
            if not self.weights.modules.get(_joined(name, key)):  # or else it was left out
                self._note_unplaced([gap.name for gap in parts[key]])
        layers: list[Layer] = []
        for key in self._in_order(placed):
            layers = self._followed(layers, placed[key])
        return layers

    def _note_unplaced(self, names: Sequence[str]) -> None:
        for name in names:
            last = name.rpartition(".")[2]
            if (kind := kind_named(last.rstrip("0123456789_"))) in ACTIVATIONS:
                self.activations.add(kind)
            elif not _HARMLESS.fullmatch(last):
                self.doubts.append(f"{name!r} is a module without weights")

    def _in_order(self, parts: dict[str, list[Layer]]) -> list[str]:
        """Modules need not be made in the order in which they are called, so shapes must agree."""
        keys = _by_number(list(parts))
        dense = [key for key in keys if of_kind(parts[key], Linear | Recurrent)]
        groups = [list(alike) for _, alike in groupby(dense, _stem)]
        layers = [[layer for key in group for layer in parts[key]] for group in groups]
        squares = [_ends(each)[0] for each in layers if len(set(_ends(each))) == 1]
        is_plain = self.weights.is_ordered and len(set(squares)) == len(squares)
        if len({_stem(key) for key in keys if key not in dense}) > 1:
            self.is_order_open = True
        if is_plain and _is_chain(layers):
            return keys
        orders = permutations(range(len(groups))) if len(groups) <= _MOST_PERMUTED else None
        fits = [order for order in orders or () if _is_chain([layers[i] for i in order])]
        if len(fits) > 1 or orders is None:
            self.is_order_open = True
            cause = "" if self.weights.is_ordered else "safetensors keeps no order, and "
            self.doubts.append(f"{cause}shapes do not tell the order of {listing(dense)}")
        if not fits:
            return keys
        sorted_keys = iter(key for i in fits[0] for key in groups[i])
        return [next(sorted_keys) if key in dense else key for key in keys]


def without_last_gaps(layers: Sequence[Layer]) -> tuple[list[Layer], int]:
    """Also returns their number."""
    kept = list(layers)
    while kept and isinstance(kept[-1], UnknownLayer):
        kept.pop()
    return kept, len(layers) - len(kept)
