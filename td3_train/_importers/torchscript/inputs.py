"""The shapes of a TorchScript module's inputs, which its program does not state.

They come from a flag, a spec or an env, from the examples that a trace stored, or else by trying:
then they must be the only ones that work.
"""

import math
import pickletools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, permutations, product
from typing import Any

import torch
from torch import Tensor

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError, listing
from td3_train._importers.options import Sizes, given_shapes
from td3_train._importers.torchscript.interpreter import Interpreter
from td3_train._reporter import say

Shape = tuple[int, ...]

_LARGEST_SEARCHED = 1024
_MOST_TRIED = 6000
# Degrees of progress, beyond any number of nodes.
_RUNS = 1 << 30
_ONE_ROW = _RUNS + 2


@dataclass(frozen=True)
class _Slot:
    """The place of a tensor among the arguments."""

    name: str


def _slots(value: Any) -> Iterator[str]:
    if isinstance(value, _Slot):
        yield value.name
    elif isinstance(value, tuple):
        yield from (name for part in value for name in _slots(part))


def _filled(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, tuple):
        return tuple(_filled(part, tensors) for part in value)
    return tensors[value.name] if isinstance(value, _Slot) else value


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, tuple | list | dict):
        parts = result.values() if isinstance(result, dict) else result
        return [tensor for part in parts for tensor in _tensors(part)]
    if not isinstance(result, Tensor | None):
        raise PolicyError(f"its forward returns {type(result).__name__}, and not tensors")
    return [] if result is None else [result]


@dataclass(frozen=True)
class TracingInputs:
    arguments: tuple[Any, ...]
    shapes: dict[str, Shape]
    # False where only the sum of the inputs' sizes matters, as when they are joined at once.
    is_split_known: bool = True

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def split(self, row: Tensor) -> list[Tensor]:
        parts = row.split([math.prod(shape) for shape in self.shapes.values()])
        return [
            x.reshape(shape).clone() for x, shape in zip(parts, self.shapes.values(), strict=True)
        ]

    def examples(self) -> list[Tensor]:
        return self.split(torch.linspace(0.25, 0.75, self.size))

    def call(self, interpreter: Interpreter, tensors: Sequence[Tensor]) -> list[Tensor]:
        named = dict(zip(self.shapes, tensors, strict=True))
        return _tensors(interpreter.call("forward", *_filled(self.arguments, named)))

    def having(self, shapes: Mapping[str, Shape]) -> "TracingInputs":
        return replace(self, shapes=self.shapes | dict(shapes))


def _template(kind: Any, name: str) -> Any:
    match kind.kind():
        case "TensorType":
            return _Slot(name)
        case "OptionalType":
            return _template(kind.getElementType(), name)
        case "TupleType":
            return tuple(_template(x, f"{name}_{i}") for i, x in enumerate(kind.elements()))
    raise PolicyError(
        f"its forward takes {name}, which is {kind} and no tensor. Export it to ONNX, and import "
        "that"
    )


def _arguments(module: Any) -> Iterator[Any]:
    for argument in module.forward.schema.arguments[1:]:
        if argument.has_default_value() and "Tensor" not in str(argument.type):
            say(f"Took the default {argument.name}={argument.default_value!r} of its forward")
            yield argument.default_value
        else:
            yield _template(argument.type, argument.name)


def _traced_shapes(pickled: bytes) -> list[Shape]:
    """Of the examples of `forward`. Each tensor is pickled as its storage, offset and shape."""
    spelt = " ".join(
        str(value) if opcode.name.startswith("BININT") or value == "forward" else opcode.name
        for opcode, value, _ in pickletools.genops(pickled)
        if not opcode.name.endswith("PUT")
    )
    shapes = re.findall(r"BINPERSID \d+ MARK ([\d ]*)TUPLE", spelt.partition("forward")[2])
    return [tuple(map(int, shape.split())) for shape in shapes]


class _Trials:
    def __init__(self, module: Any) -> None:
        self._module, self._shared = module, Interpreter(module, torch.float32)
        self.failure = ""

    def outputs(self, inputs: TracingInputs, tensors: Sequence[Tensor] = ()) -> list[Tensor] | None:
        """None if it fails."""
        interpreter = self._shared
        if any(map(interpreter.was_written, interpreter.attributes)):
            interpreter = self._shared = Interpreter(self._module, torch.float32)
        try:
            return inputs.call(interpreter, tensors or inputs.examples())
        except (RuntimeError, IndexError, ValueError) as error:
            self.failure = str(error).partition("\n")[0]
            return None

    def progress(self, inputs: TracingInputs) -> int:
        """How many nodes run before one fails. Past that, the fewer rows it gives the better.

        A reshape to -1 rows takes any multiple of an observation, and gives as many actions.
        """
        outputs = self.outputs(inputs)
        if not outputs:
            return self._shared.nodes_run
        starts = [output.shape[:-1] for output in outputs]
        if any(math.prod(start) == 1 for start in starts):
            return _ONE_ROW
        return _RUNS + any(start[0] == 1 for start in starts)


def _asking(cause: str, inputs: TracingInputs) -> UsageError:
    flags = " ".join(f"--input-shape {name}=1,SIZE" for name in inputs.shapes)
    return UsageError(
        f"TorchScript does not record the shapes of its inputs, and {cause}. Give them for a batch "
        f"of one, as in {flags}; or give their sizes with --env, or by a spec's terms"
    )


def _from_trace(
    trials: _Trials, inputs: TracingInputs, shapes: list[Shape]
) -> TracingInputs | None:
    """A trace is often made with many rows, but its first axis may also be time."""
    whole = inputs.having(dict(zip(inputs.shapes, shapes, strict=True)))
    rows = shapes[0][0] if len(shapes[0]) > 1 else 1
    if not 0 < whole.size <= _core.max_elements or (outputs := trials.outputs(whole)) is None:
        return None
    if rows == 1 or all(math.prod(output.shape[:-1]) == 1 for output in outputs):
        return whole
    # A recurrent layer's state has its batch second.
    axes = [int(len(x) == 3 and x[1] == rows and i > 0) for i, x in enumerate(shapes)]
    last = [
        x.narrow(axis, -1, 1) if x.ndim > 1 else x
        for x, axis in zip(whole.examples(), axes, strict=True)
    ]
    one = whole.having({name: tuple(x.shape) for name, x in zip(whole.shapes, last, strict=True)})
    alone = trials.outputs(one, last)
    if alone and torch.allclose(
        alone[0].ravel(), outputs[0].ravel()[-alone[0].numel() :], atol=1e-4
    ):
        return one
    raise _asking(f"it was traced with {rows} rows, which are no batch to it", inputs)


def _likely_shapes(module: Any) -> list[Shape]:
    graph = module.inlined_graph  # its nodes live only as long as it does
    constants = [
        node.output().toIValue()
        for node in graph.findAllNodes("prim::Constant")
        if node.output().type().kind() == "TensorType"
    ]
    tensors = [*module.state_dict().values(), *constants]
    sizes = dict.fromkeys(size for tensor in tensors for size in tensor.shape[-2:][::-1])
    # A stacked LSTM's state has a row for each layer.
    layers = sum("weight_hh" in name for name in module.state_dict())
    starts = dict.fromkeys([(1,), (), (1, 1), *((n, 1) for n in range(2, layers + 1))])
    return [(*start, size) for start in starts for size in sizes if size > 1]


def _changes(names: Sequence[str], likely: list[Shape]) -> Iterator[dict[str, Shape]]:
    """For one input; then for two at once, and a third with the second's shape, as h and c."""
    yield from ({name: shape} for name in names for shape in likely)
    for one, *rest in (group for n in (2, 3) for group in permutations(names, n)):
        if rest == sorted(rest):
            yield from ({one: a} | dict.fromkeys(rest, b) for a, b in product(likely, likely))


def _searched(
    trials: _Trials, inputs: TracingInputs, names: list[str], likely: list[Shape]
) -> TracingInputs:
    """Takes each change of the open inputs with which the program gets further."""
    plain = [(*start, size) for size in range(2, _LARGEST_SEARCHED + 1) for start in ((1,), ())]
    best, usable = trials.progress(inputs), list[TracingInputs]()
    while best < _ONE_ROW:
        others = ({name: shape} for name in names for shape in plain)
        for change in chain(islice(_changes(names, likely), _MOST_TRIED), others):
            reached = trials.progress(inputs.having(change))
            if _RUNS <= reached < _ONE_ROW:  # a last resort, since it gives several rows
                usable.append(inputs.having(change))
            elif reached > best:
                inputs, best = inputs.having(change), reached
                break
        else:
            if not usable:
                raise _asking(f"none that td3 tried fits ({trials.failure})", inputs)
            return max(usable, key=trials.progress)
    return inputs


def _with_size(shape: Shape, size: int) -> Shape:
    return *shape[:-1], size


def _unambiguous(
    trials: _Trials, inputs: TracingInputs, names: list[str], likely: list[Shape]
) -> TracingInputs:
    least = trials.progress(inputs)
    for name in names:
        *start, size = shape = inputs.shapes[name]
        near = [n for n in range(2, size) if size % n == 0] + [size + 1, 2 * size, 3 * size]
        others = [(*start, n) for n in near]
        # One element broadcasts against a normaliser of any size, so a larger input comes first.
        others = [*likely, *others] if size == 1 else [shape, *others]
        fits = {
            math.prod(other): other
            for other in reversed(others)
            if trials.progress(inputs.having({name: other})) >= least
        }
        if len(fits) > 1:
            sizes = " or ".join(map(str, sorted(fits)[:3]))
            raise _asking(f"{name!r} may have {sizes} elements", inputs)
        inputs = inputs.having({name: next(iter(fits.values()), shape)})
    outputs = trials.outputs(inputs) or []
    for pair in combinations(names, 2):
        for by in (1, -1):
            steps = zip(pair, (by, -by), strict=True)
            moved = {n: _with_size(inputs.shapes[n], inputs.shapes[n][-1] + d) for n, d in steps}
            other = min(map(math.prod, moved.values())) and trials.outputs(inputs.having(moved))
            if other and not all(map(torch.equal, outputs, other)):
                raise _asking(f"only the sum of the sizes of {listing(pair)} is known", inputs)
            if other:
                inputs = replace(inputs, is_split_known=False)
    return inputs


def _from_sizes(trials: _Trials, inputs: TracingInputs, sizes: Sizes) -> TracingInputs | None:
    """A term for each input, by name or in order; or all terms for the only input."""
    names = list(inputs.shapes)
    if len(names) == 1:
        sizes = {names[0]: sum(sizes.values())}
    elif len(sizes) == len(names) and not sizes.keys() & set(names):
        sizes = dict(zip(names, sizes.values(), strict=True))
    for start in ((1,), (), (1, 1)) if sizes.keys() == set(names) and all(sizes.values()) else ():
        found = inputs.having({name: (*start, sizes[name]) for name in names})
        if trials.progress(found) >= _RUNS:
            return found
    return None


def find_inputs(module: Any, traced: bytes, flags: Sequence[str], sizes: Sizes) -> TracingInputs:
    """`traced` is the pickle in which a module's trace stores its examples."""
    arguments = tuple(_arguments(module))
    inputs, trials = (
        TracingInputs(arguments, dict.fromkeys(_slots(arguments), (1, 1))),
        _Trials(module),
    )
    if not inputs.shapes:
        raise PolicyError("its forward takes no tensor")
    given = given_shapes(flags, list(inputs.shapes))
    inputs, names = inputs.having(given), [name for name in inputs.shapes if name not in given]
    if not names:
        if trials.outputs(inputs) is None:
            raise UsageError(f"it fails on inputs of that --input-shape: {trials.failure}")
        return inputs
    examples = _traced_shapes(traced)
    if (
        not given
        and len(examples) == len(names)
        and (found := _from_trace(trials, inputs, examples))
    ):
        return found
    if not given and (found := _from_sizes(trials, inputs, sizes)):
        return found
    likely = _likely_shapes(module)
    return _unambiguous(trials, _searched(trials, inputs, names, likely), names, likely)
