"""Layers as text, such as `linear,layer_norm,relu,linear`, for flags and messages."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._actor.layers import Layer, Linear
from td3_train._importers.checkpoints.functions import ACTIVATIONS, FUNCTIONS
from td3_train._importers.checkpoints.layers import (
    BatchNorm,
    Branches,
    Function,
    LayerNorm,
    PRelu,
    Recurrent,
    UnknownLayer,
)

_RMS_EPSILON = torch.finfo(torch.float32).eps  # torch's default
NOTHING = ("dropout", "identity", "flatten")
_PLAIN_NORMS = ("plain_layer_norm", "plain_rms_norm")
# The words for modules with weights, and what a file's reader makes of such a module.
WEIGHTED: dict[str, type[Layer]] = {
    "linear": Linear,
    "batch_norm": BatchNorm,
    **dict.fromkeys(["layer_norm", "rms_norm", "group_norm", "prelu"], LayerNorm),
    **dict.fromkeys(["lstm", "gru"], Recurrent),
}
_WORDS = (*WEIGHTED, *_PLAIN_NORMS, *NOTHING, *FUNCTIONS)
_BY_LETTERS = {word.replace("_", ""): word for word in _WORDS} | {
    "swish": "silu",
    "lrelu": "leaky_relu",
    "crelu": "celu",
    "batchnorm1d": "batch_norm",
}


class LayerToken(NamedTuple):
    """[MODULE=]KIND[:NUMBER]"""

    kind: str
    number: float | None = None
    module: str | None = None


def kind_named(name: str) -> str | None:
    """Ours for one of torch's or of a config file, such as "LeakyReLU"."""
    return _BY_LETTERS.get(re.sub(r"[-_\s]", "", name).lower())


def _word(text: str, flag: str, allowed: Sequence[str]) -> LayerToken:
    module, _, rest = text.rpartition("=")
    name, colon, number = rest.partition(":")
    if name.strip() == "?":
        raise UsageError(f"in {flag}, put what the actor has for each '?', or take it out")
    kind = kind_named(name)
    if kind is None or kind not in allowed:
        raise UsageError(
            f"{flag} has no {name.strip()!r}.{did_you_mean(name, allowed)} Choose from "
            f"{listing(allowed, 99)}" + ". For the file to write, use -o" * (flag == "--output")
        )
    if not colon:
        return LayerToken(kind, None, module.strip() or None)
    if not ("norm" in kind or (kind in FUNCTIONS and FUNCTIONS[kind].default is not None)):
        raise UsageError(f"in {flag}, {kind} takes no number")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    counts = kind in ("group_norm", "softmax")
    if not 0 < value < math.inf or (counts and not value.is_integer()):
        raise UsageError(
            f"in {flag}, {kind} takes a {'whole ' * counts}number above 0, not {number!r}"
        )
    return LayerToken(kind, value, module.strip() or None)


def _words(text: str, flag: str, allowed: Sequence[str]) -> list[LayerToken]:
    return [_word(part, flag, allowed) for part in text.split(",")]


def activation_word(text: str) -> LayerToken:
    if "," in text:
        raise UsageError("--activation takes one function. For more between layers, use --layers")
    return _word(text, "--activation", list(ACTIVATIONS))


def output_words(text: str) -> list[LayerToken]:
    words = _words(text, "--output", ["linear", *FUNCTIONS, *_PLAIN_NORMS, *NOTHING])
    return [word for word in words if word.kind != "linear"]


def layer_words(text: str) -> list[LayerToken]:
    return _words(text, "--layers", _WORDS)


def _norm(word: LayerToken, stored: LayerNorm) -> Layer:
    if word.kind == "prelu":
        if stored.shift is not None:
            raise UsageError(f"{stored.name!r} has a bias, so it is no prelu")
        return PRelu(stored.name, stored.gain)
    if word.kind == "group_norm":
        if word.number is None:
            raise UsageError("in --layers, give group_norm its groups, as in group_norm:4")
        return replace(stored, groups=int(word.number))
    centred = word.kind.endswith("layer_norm")
    epsilon = word.number or (stored.epsilon if centred else _RMS_EPSILON)
    return replace(stored, centred=centred, epsilon=epsilon)


def without_weights(words: Sequence[LayerToken]) -> list[Layer]:
    return [
        Function(word.kind, word.number) if word.kind in FUNCTIONS else _norm(word, LayerNorm(""))
        for word in words
        if word.kind not in NOTHING
    ]


def _take(word: LayerToken, left: list[Layer], needs_names: bool) -> list[Layer]:
    """The module that a word stands for. A stacked LSTM or GRU is several layers."""
    fitting = [layer for layer in left if isinstance(layer, WEIGHTED[word.kind])]
    if word.module:
        fitting = [layer for layer in fitting if layer.name == word.module]
    if not fitting:
        plain = f"plain_{word.kind}"
        raise UsageError(
            f"--layers has {f'{word.module}=' if word.module else 'one more '}{word.kind}, for "
            f"which the file has no weights{f'. One without them is {plain}' * (plain in _WORDS)}"
        )
    names = list(dict.fromkeys(layer.name for layer in fitting))
    if needs_names and len(names) > 1:
        raise UsageError(
            f"the file does not tell the order of {listing(names)}. In --layers, name each, as in "
            f"{names[0]}={word.kind}"
        )
    taken = [layer for layer in fitting if layer.name == names[0]]
    left[:] = [layer for layer in left if layer not in taken]
    first = taken[0]
    if isinstance(first, LayerNorm):
        return [_norm(word, first)]
    if isinstance(first, BatchNorm):
        return [replace(first, epsilon=word.number or first.epsilon)]
    return taken


def arranged(
    words: Sequence[LayerToken], stored: Sequence[Layer], needs_names: bool
) -> list[Layer]:
    """The layers that `--layers` spells out, with the weights of the file's."""
    left = [layer for layer in stored if not isinstance(layer, UnknownLayer | Function)]
    layers: list[Layer] = []
    for word in words:
        is_weighted = word.kind in WEIGHTED
        layers += _take(word, left, needs_names) if is_weighted else without_weights([word])
    if left:
        raise UsageError(f"--layers leaves out {listing(dict.fromkeys(x.name for x in left))}")
    return layers


def _kind(layer: Layer) -> str:
    match layer:
        case UnknownLayer():
            return "?"
        case Function(name, parameter):
            return name if parameter is None else f"{name}:{parameter:g}"
        case Branches(name, paths):
            return f"{name}({' | '.join(spelt(path) or 'identity' for path in paths)})"
        case Recurrent():
            return "lstm" if layer.is_lstm else "gru"
        case LayerNorm(groups=groups) if groups > 1:
            return f"group_norm:{groups}"
        case LayerNorm():
            return "plain_" * (layer.gain is None) + ("layer" if layer.centred else "rms") + "_norm"
    return kind_named(type(layer).__name__) or "scale"


def spelt(layers: Sequence[Layer], with_names: bool = False) -> str:
    """As `--layers` takes it, with a '?' for each gap."""
    words, before = [], None
    for layer in layers:
        is_named = (
            with_names and layer.name and not isinstance(layer, UnknownLayer | Function | Branches)
        )
        if not (isinstance(layer, Recurrent) and layer.name == before):
            words.append(f"{layer.name}={_kind(layer)}" if is_named else _kind(layer))
        before = layer.name
    return ",".join(words)
