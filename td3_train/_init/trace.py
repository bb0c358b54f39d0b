"""What a policy's plan does around its dense layers, followed element by element over time.

Each element is `scale * clip(source, low, high) + offset`, where the source is one element of an
observation or of the tanh's output, at some step. So a normaliser, a history and an action's scale
are found in any graph, however it spells them.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles

Plan = dict[str, Any]
Step = dict[str, Any]
Elements = NDArray[np.void]

# Sources that are no element: a number, which is the offset, and anything else.
CONSTANT, UNKNOWN = -1, -2
_ELEMENT = np.dtype([("source", int), *((n, float) for n in ("scale", "offset", "low", "high"))])
_ACTIVATIONS = {"Relu": "relu", "Tanh": "tanh", "Elu": "elu", "Swish": "silu"}
_PARTS = {
    "normalize": "a layer norm",
    "product": "a product of two computed values",
    "reduce": "a reduction",
    "lookup": "a look-up",
    "copy": "a branch, a join or a recurrent layer",
}
_LONGEST_HISTORY = 256


class UnrepresentableError(UsageError):
    """Its text names the part."""


def elements(source: Any, scale: Any = 1.0, offset: Any = 0.0) -> Elements:
    made = np.zeros(len(source), _ELEMENT)
    made["source"], made["scale"], made["offset"] = source, scale, offset
    made["low"], made["high"] = -np.inf, np.inf
    return made


def _constants(values: Any) -> Elements:
    return elements(np.full(len(values), CONSTANT), 0, values)


def _with_a_number(x: Elements, y: Elements) -> tuple[Elements, Doubles]:
    """Of each pair: the one that may vary, and the other's value. Unknown if both vary."""
    is_second = y["source"] == CONSTANT
    varied, fixed = np.where(is_second, x, y), np.where(is_second, y, x)
    varied["source"][fixed["source"] != CONSTANT] = UNKNOWN
    return varied, np.where(fixed["source"] == CONSTANT, fixed["offset"], 1)


def _add(x: Elements, y: Elements) -> Elements:
    result, number = _with_a_number(x, y)
    result["offset"] += number
    return result


def _multiply(x: Elements, y: Elements) -> Elements:
    result, number = _with_a_number(x, y)
    result["scale"] *= number
    result["offset"] *= number
    result[number == 0] = _constants([0])
    return result


def _negate(x: Elements) -> Elements:
    result = x.copy()
    result["scale"], result["offset"] = -x["scale"], -x["offset"]
    return result


def _divide(x: Elements, y: Elements) -> Elements:
    inverse = _constants(1 / y["offset"])
    inverse["source"][y["source"] != CONSTANT] = UNKNOWN
    return _multiply(x, inverse)


def _maximum(x: Elements, y: Elements) -> Elements:
    result, least = _with_a_number(x, y)
    scale, threshold = result["scale"], (least - result["offset"]) / result["scale"]
    result["low"] = np.where(scale > 0, np.maximum(result["low"], threshold), result["low"])
    result["high"] = np.where(scale < 0, np.minimum(result["high"], threshold), result["high"])
    result["offset"] = np.where(scale == 0, np.maximum(result["offset"], least), result["offset"])
    return result


def _minimum(x: Elements, y: Elements) -> Elements:
    return _negate(_maximum(_negate(x), _negate(y)))


_FUNCTIONS: dict[str, Callable[..., Elements]] = {
    "Add": _add,
    "Sub": lambda x, y: _add(x, _negate(y)),
    "Mul": _multiply,
    "Div": _divide,
    "Neg": _negate,
    "Max": _maximum,
    "Min": _minimum,
    "MulAdd": lambda x, y, z: _add(_multiply(x, y), z),
    "SubDiv": lambda x, y, z: _divide(_add(x, _negate(y)), z),
    "MaxMin": lambda x, y, z: _minimum(_maximum(x, y), z),
    "MinMax": lambda x, y, z: _maximum(_minimum(x, y), z),
}


def _part(step: Step) -> str:
    return _PARTS.get(step["kind"]) or f"the function {step['name']}"


class DenseChain(NamedTuple):
    """A plan's dense layers, which lead one into the next and end in a tanh."""

    layers: list[Step]
    activation: str

    @classmethod
    def of(cls, plan: Plan) -> "DenseChain":
        layers = [step for step in plan["steps"] if step["kind"] == "dense"]
        if not layers:
            raise UnrepresentableError("it has no dense layer")
        if any(layer["rows"] > 1 for layer in layers):
            raise UnrepresentableError("it has a convolution, or a layer that runs on several rows")
        for number, (layer, following) in enumerate(pairwise(layers), 1):
            if following["inputs"] != [layer["output"]]:
                after = next(each for each in plan["steps"] if layer["output"] in each["inputs"])
                is_merged = after["kind"] == "dense" or after.get("name") == "Add"
                part = _PARTS["copy"] if is_merged else _part(after)
                raise UnrepresentableError(f"after its layer {number} it has {part}")
        *hidden, last = (layer["activation"] or {"name": "none"} for layer in layers)
        for each in hidden:
            if each["name"] not in _ACTIVATIONS or each["a"] not in (0, 1):
                raise UnrepresentableError(
                    f"a hidden layer's activation is {each['name']}, and an actor has ReLU, tanh, "
                    "ELU with an alpha of 1, or SiLU"
                )
        if len(names := {each["name"] for each in hidden}) > 1:
            raise UnrepresentableError(f"its hidden layers mix {' and '.join(sorted(names))}")
        if last["name"] != "Tanh":
            raise UnrepresentableError("its output does not go through a tanh, as an actor's does")
        return cls(layers, _ACTIVATIONS[hidden[0]["name"]] if hidden else "relu")


class Traced(NamedTuple):
    """Sources count through the observation and then the tanh's output, from the present back."""

    # The first layer's, in mid-episode and on an episode's first step.
    inputs: Elements
    first_inputs: Elements
    actions: Elements
    # The last step before the first layer that could not be followed.
    obstacle: str


@np.errstate(all="ignore")
def trace(plan: Plan, observation: Elements, size: int, ports: tuple[int, int]) -> Traced:
    """`observation` stands for the buffer `ports[0]`, in an actor's `size` elements.

    The actions are read from the buffer `ports[1]`.
    """
    first, *_, last = 2 * [step for step in plan["steps"] if step["kind"] == "dense"]
    sizes, obstacle = plan["sizes"], "something other than a normaliser and a history"
    width, state = size + len(last["bias"]), _constants(np.zeros(sizes[plan["state_in"]]))
    inputs: list[Elements] = []
    for _ in range(min(len(state) // size + 2, _LONGEST_HISTORY + 2)):
        values = {
            buffer: _constants(known) if len(known) else elements(np.full(count, UNKNOWN))
            for buffer, (known, count) in enumerate(zip(plan["constants"], sizes, strict=True))
        }
        state["source"] += width * (state["source"] >= 0)
        values |= {plan["state_in"]: state, ports[0]: observation}
        for step in (step for step in plan["steps"] if step["output"] != ports[0]):
            given = [values[buffer] for buffer in step["inputs"]]
            inputs += given * (step is first)
            if step is last:
                values[step["output"]] = elements(np.arange(size, width))
            elif step["kind"] == "copy":
                runs = [given[i][at + by * np.arange(count)] for i, at, count, by in step["runs"]]
                values[step["output"]] = np.concatenate(runs)
            elif function := _FUNCTIONS.get(step.get("name", "")):
                values[step["output"]] = function(*given)
            elif not inputs:
                obstacle = _part(step)
        state = values[plan["state_out"]].copy()
    return Traced(inputs[-1], inputs[0], values[ports[1]], obstacle)
