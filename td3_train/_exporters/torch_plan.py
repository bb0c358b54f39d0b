"""The runner's plan as TorchScript statements.

The plan is at a batch of one. Here each computed buffer has the observation's leading dimensions,
`batch`, in front of its own elements, so no row of a batch can affect another.
"""

import ast
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Step = dict[str, Any]

# Those functions of cpp/src/kernels/elementwise.def that torch knows by another name.
_FUNCTIONS = {"max": "maximum", "min": "minimum", "modulo": "remainder", "rint": "round"}
_REDUCTIONS = {"max": "amax", "min": "amin", "product": "prod"}
# Only for speed: each is one call, where the expression takes several.
_ACTIVATIONS = {
    "Elu": "torch.elu({x}, {a})",
    "Gelu": "torch.gelu({x})",
    "LeakyRelu": "torch.leaky_relu({x}, {a})",
    "Selu": "torch.elu({x}, {a}, {b})",
}
_MOST_SLICES = 6


def _in_torch(expression: str, names: dict[str, str]) -> str:
    """A C expression of elementwise.def. With `if` for `?` and `else` for `:`, Python parses it."""
    expression = re.sub(r"(0x\w+p\d+)f", lambda match: str(float.fromhex(match[1])), expression)
    expression = re.sub(r"(?<=[\d.])f\b", "", expression).replace("?", "if").replace(":", "else")

    class Translator(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Name(names.get(node.id) or f"torch.{_FUNCTIONS.get(node.id, node.id)}")

        def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
            parts = [self.visit(part) for part in (node.body, node.test, node.orelse)]
            return ast.Call(ast.Name("torch.where"), parts, [])

    return ast.unparse(Translator().visit(ast.parse(expression, mode="eval")))


def _positions(runs: list[tuple[int, ...]], starts: dict[int, int]) -> NDArray[np.int64]:
    parts = [starts[buffer] + offset + np.arange(n) * stride for buffer, offset, n, stride in runs]
    return np.concatenate(parts).astype(np.int64)


class TorchProgram:
    """`source` is the method `forward` of a module that has `constants` as its buffers."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self.constants: dict[str, NDArray[Any]] = {}
        self._stored: dict[tuple[Any, ...], str] = {}
        has_state = bool(plan["sizes"][plan["state_in"]])
        inputs = {plan["observation"]: "obs"} | (
            {plan["state_in"]: "state_in"} if has_state else {}
        )
        self._names = inputs | {step["output"]: f"x{step['output']}" for step in plan["steps"]}

        # Without these, torch would broadcast an input of one element to any size.
        lines = [
            f'assert {name}.size(-1) == {size}, "the last dimension of {name} must be {size}"'
            for buffer, name in inputs.items()
            for size in [plan["sizes"][buffer]]
        ]
        lines.append("batch = obs.size()[:-1]")
        if has_state:
            lines.append(
                'assert state_in.size()[:-1] == batch, "state_in must have the batch of obs"'
            )
        for step in plan["steps"]:
            lines.append(f"x{step['output']} = {getattr(self, '_' + step['kind'])(step)}")
        outputs = [plan["action"], *[plan["state_out"]] * has_state]
        computed = {step["output"] for step in plan["steps"]}
        results = (self._batched(each) + ".clone()" * (each not in computed) for each in outputs)
        lines.append(f"return {', '.join(results)}")
        self.source = "\n  ".join([f"def forward(self, {', '.join(inputs.values())}):", *lines, ""])

    def _store(self, values: Any, dtype: Any = np.float32) -> str:
        """Each once: the steps of a recurrent layer share their weights."""
        array = np.array(values, dtype, order="C")
        key = (array.dtype, array.shape, array.tobytes())
        name = self._stored.setdefault(key, f"constant{len(self._stored)}")
        self.constants.setdefault(name, array)
        return f"self.{name}"

    def _size(self, buffer: int) -> int:
        return int(self._plan["sizes"][buffer])

    def _value(self, buffer: int, *shape: int) -> str:
        """With `shape` in place of its elements. A constant has no batch."""
        if buffer not in self._names:
            return self._store(self._plan["constants"][buffer].reshape(shape or -1))
        name = self._names[buffer]
        return f"{name}.reshape(batch + {list(shape)})" if shape else name

    def _batched(self, buffer: int, *shape: int) -> str:
        value = self._value(buffer, *shape)
        if buffer in self._names:
            return value
        return f"{value}.expand(batch + {list(shape or [self._size(buffer)])})"

    def _rows(self, step: Step, size: int) -> str:
        """The first input, as rows of this size."""
        return self._value(step["inputs"][0], self._size(step["inputs"][0]) // size, size)

    def _function(self, step: Step, *inputs: str) -> str:
        if step["name"] in _ACTIVATIONS and np.isfinite([step["a"], step["b"]]).all():
            return _ACTIVATIONS[step["name"]].format(x=inputs[0], a=step["a"], b=step["b"])
        if step["name"] == "Swish" and step["a"] == 1:
            return f"torch.silu({inputs[0]})"
        numbers = {"a": step["a"], "b": step["b"], "zero": 0, "one": 1, "nan": np.nan}
        used = set(re.findall(r"\w+", step["expression"]))
        names = {name: self._store(value) for name, value in numbers.items() if name in used}
        return _in_torch(step["expression"], names | dict(zip("xyz", inputs, strict=False)))

    def _map(self, step: Step) -> str:
        return self._function(step, *map(self._value, step["inputs"]))

    def _dense(self, step: Step) -> str:
        weights = step["weights"].reshape(-1, len(step["bias"])).T
        is_one_row = step["rows"] == 1
        x = self._value(step["inputs"][0]) if is_one_row else self._rows(step, weights.shape[1])
        layer = f"torch.linear({x}, {self._store(weights)}, {self._store(step['bias'])})"
        layer += "" if is_one_row else ".flatten(-2)"
        if not step["activation"]:
            return layer
        name = self._names[step["output"]]
        return f"{layer}\n  {name} = {self._function(step['activation'], name)}"

    def _copy(self, step: Step) -> str:
        def joined(parts: list[str]) -> str:
            return f"torch.cat([{', '.join(parts)}], -1)" if len(parts) > 1 else parts[0]

        def piece(buffer: int, offset: int, size: int, _: int) -> str:
            whole = self._batched(buffer)
            return whole if size == self._size(buffer) else f"{whole}.narrow(-1, {offset}, {size})"

        runs = [(step["inputs"][number], *rest) for number, *rest in step["runs"]]
        is_output = step["output"] in (self._plan["action"], self._plan["state_out"])
        if len(runs) <= _MOST_SLICES and all(n == 1 or stride == 1 for _, _, n, stride in runs):
            # An output must not be a view of the caller's tensor, or of a constant.
            return joined([piece(*run) for run in runs]) + ".clone()" * (
                is_output and len(runs) < 2
            )
        buffers = list(dict.fromkeys(run[0] for run in runs))
        starts = dict(zip(buffers, np.cumsum([0, *map(self._size, buffers)]), strict=False))
        index = self._store(_positions(runs, starts), np.int64)
        whole = joined(list(map(self._batched, buffers)))
        return f"{whole}.gather(-1, {index}.expand(batch + [{self._size(step['output'])}]))"

    def _product(self, step: Step) -> str:
        left = self._value(step["inputs"][0], step["batches"], step["rows"], step["inner"])
        right = self._value(step["inputs"][1], step["batches"], step["inner"], step["columns"])
        return f"torch.matmul({left}, {right}).flatten(-3)"

    def _reduce(self, step: Step) -> str:
        function = _REDUCTIONS.get(step["reduction"], step["reduction"])
        return f"torch.{function}({self._rows(step, step['size'])}, -1)"

    def _normalize(self, step: Step) -> str:
        size, is_one_row = step["size"], step["size"] == self._size(step["output"])
        x = self._value(step["inputs"][0]) if is_one_row else self._rows(step, size)
        result = f"torch.layer_norm({x}, [{size}], None, None, {step['epsilon']})"
        return result if is_one_row else f"{result}.flatten(-2)"

    def _lookup(self, step: Step) -> str:
        (table, rows), size = step["inputs"], step["size"]
        count = self._size(step["output"]) // size
        row = self._batched(rows, count, 1)
        found = f"torch.logical_and({row} >= 0, {row} < {step['rows']})"
        index = f"torch.where({found}, {row}, {self._store(0)}).long()"
        table = self._batched(table, step["rows"], size)
        taken = f"{table}.gather(-2, {index}.expand(batch + [{count}, {size}]))"
        return f"torch.where({found}, {taken}, {self._store(np.nan)}).flatten(-2)"
