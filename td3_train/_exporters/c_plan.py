"""The runner's plan as C99 statements on one array of floats, `work`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Step = dict[str, Any]

# What the expressions of cpp/src/kernels/elementwise.def call, beyond libm. `@` is the prefix.
_HELPERS = {
    "relu": "(float x) { return x < 0 ? 0 : x; }",
    "min": "(float x, float y) { return x < y || x != x ? x : y; }",
    "max": "(float x, float y) { return x > y || x != x ? x : y; }",
    "clamp": "(float x, float low, float high) { return x < low ? low : x > high ? high : x; }",
    "sigmoid": "(float x) { return 1 / (1 + expf(-x)); }",
    "softplus": "(float x) { return (x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))); }",
    "modulo": "(float x, float y) { x = fmodf(x, y); "
    "return x != 0 && (x < 0) != (y < 0) ? x + y : x; }",
}
# As cpp/src/kernels/int8.hpp does it, but a processor that multiplies 32 bits needs no digits.
_INT8_BLOCK = 1024
_QUANTIZE = """static inline float @_quantize(const float *in, long count, int16_t *whole) {
  float largest = 1e-30f, factor;
  if (!@_all_finite(in, count)) return NAN;
  for (long k = 0; k < count; ++k) largest = fabsf(in[k]) > largest ? fabsf(in[k]) : largest;
  factor = 8191 / largest;
  for (long k = 0; k < count; ++k) {
    whole[k] = (int16_t)(in[k] * factor + (in[k] < 0 ? -0.5f : 0.5f));
  }
  return largest / 8191;
}"""
_REDUCTIONS = {
    "sum": ("0", "all + x"),
    "mean": ("0", "all + x"),
    "product": ("1", "all * x"),
    "max": ("-INFINITY", "max(all, x)"),
    "min": ("INFINITY", "min(all, x)"),
}
_MOST_LOOPS = 6


def literal(number: Any) -> str:
    value = np.float32(number)
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{value!s}f"


class Tables:
    """Constant arrays, each written once."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.bytes = 0
        self._names: dict[bytes, str] = {}

    def declare(self, name: str, kind: str, items: Sequence[str], width: int = 4) -> str:
        """`width` is an item's bytes. A pointer has four on a microcontroller."""
        rows = (", ".join(items[i : i + 6]) for i in range(0, len(items), 6))
        body = "".join(f"  {row},\n" for row in rows)
        self.declarations.append(
            f"static {kind} @_{name}[{len(items)}] TD3_MAYBE_UNUSED = {{\n{body}}};"
        )
        self.bytes += len(items) * width
        return f"@_{name}"

    def floats(self, values: Any, name: str | None = None) -> str:
        key = np.asarray(values, np.float32).tobytes()
        if name or key not in self._names:
            items = [literal(value) for value in np.ravel(values)]
            self._names[key] = self.declare(
                name or f"table{len(self.declarations)}", "const float", items
            )
        return self._names[key]

    def int8(self, values: Any) -> str:
        key = b"int8" + np.asarray(values, np.float32).tobytes()
        if key not in self._names:
            items, name = [str(int(v)) for v in np.ravel(values)], f"table{len(self.declarations)}"
            self._names[key] = self.declare(name, "const int8_t", items, width=1)
        return self._names[key]


def _places(plan: dict[str, Any]) -> tuple[dict[int, int], int]:
    """Where each computed buffer lies in `work`, and its length. Free places are used again."""
    last_use = {
        buffer: turn for turn, step in enumerate(plan["steps"]) for buffer in step["inputs"]
    }
    last_use |= dict.fromkeys([plan["action"], plan["state_out"]], len(plan["steps"]))
    places: dict[int, int] = {}
    live: list[int] = []
    for turn, step in enumerate(plan["steps"]):
        live = sorted(
            (buffer for buffer in live if last_use[buffer] >= turn), key=places.__getitem__
        )
        start = 0
        for buffer in live:
            if start + plan["sizes"][step["output"]] <= places[buffer]:
                break
            start = places[buffer] + plan["sizes"][buffer]
        places[step["output"]] = start
        live.append(step["output"])
    return places, max(
        (start + plan["sizes"][buffer] for buffer, start in places.items()), default=1
    )


class CProgram:
    """It reads the arrays `observation` and `state`. `lines` are to be run in order."""

    def __init__(self, plan: dict[str, Any], tables: Tables) -> None:
        self._plan, self._tables = plan, tables
        self._places, self.work_size = _places(plan)
        self.helpers: dict[str, str] = {}
        # Of the array `whole`, for an int8 layer's inputs.
        self.whole_size = 0
        self.lines = [
            line for step in plan["steps"] for line in getattr(self, f"_{step['kind']}")(step)
        ]
        self.action = self._array(plan["action"])
        self.next_state = self._array(plan["state_out"])

    def _array(self, buffer: int) -> str:
        if buffer in self._places:
            return f"(work + {self._places[buffer]})"
        if len(values := self._plan["constants"][buffer]):
            return self._tables.floats(values)
        return "observation" if buffer == self._plan["observation"] else "state"

    def _element(self, buffer: int, index: str) -> str:
        values = self._plan["constants"][buffer]
        if len(values) and (values == values[0]).all():
            return literal(values[0])
        return f"{self._array(buffer)}[{index}]"

    def _in_c(self, expression: str, **values: str) -> str:
        def function(match: re.Match[str]) -> str:
            name = match[1]
            if name not in _HELPERS:
                return f"{'fabs' if name == 'abs' else name}f("
            self.helpers[name] = f"static inline float @_{name}{_HELPERS[name]}"
            return f"@_{name}("

        values |= {"zero": "0.0f", "one": "1.0f", "nan": "NAN"}
        expression = re.sub(r"\b([a-z]\w*)\(", function, expression)
        return re.sub(r"\b(a|b|zero|one|nan)\b", lambda match: f"({values[match[1]]})", expression)

    def _function(self, step: Step) -> str:
        return self._in_c(step["expression"], a=literal(step["a"]), b=literal(step["b"]))

    def _size(self, step: Step) -> int:
        return int(self._plan["sizes"][step["output"]])

    def _map(self, step: Step) -> Iterator[str]:
        inputs = (
            f"{name} = {self._element(each, 'i')}"
            for name, each in zip("xyz", step["inputs"], strict=False)
        )
        yield f"for (long i = 0; i < {self._size(step)}; ++i) {{"
        yield f"  const float {', '.join(inputs)};"
        yield f"  {self._array(step['output'])}[i] = {self._function(step)};"
        yield "}"

    def _dense(self, step: Step) -> Iterator[str]:
        outputs = len(step["bias"])
        by_output = step["weights"].reshape(-1, outputs).T
        if step["format"] == "int8":
            yield from self._int8_dense(step, by_output)
            return
        inputs, weights = by_output.shape[1], self._tables.floats(by_output)
        yield f"for (long i = 0; i < {self._size(step)}; ++i) {{"
        yield f"  const float *in = {self._array(step['inputs'][0])} + i / {outputs} * {inputs};"
        yield f"  const float *weights = {weights} + i % {outputs} * {inputs};"
        yield "  float x = 0;"
        yield f"  for (long k = 0; k < {inputs}; ++k) x += weights[k] * in[k];"
        yield f"  x += {self._tables.floats(step['bias'])}[i % {outputs}];"
        result = self._function(step["activation"]) if step["activation"] else "x"
        yield f"  {self._array(step['output'])}[i] = {result};"
        yield "}"

    def _int8_dense(self, step: Step, by_output: Any) -> Iterator[str]:
        (outputs, inputs), tables = by_output.shape, self._tables
        block = min(inputs, _INT8_BLOCK)
        self.helpers["quantize"], self.whole_size = _QUANTIZE, max(self.whole_size, block)
        yield f"for (long row = 0; row < {step['rows']}; ++row) {{"
        yield f"  const float *in = {self._array(step['inputs'][0])} + row * {inputs};"
        yield "  int16_t *whole = runner->whole;"
        yield f"  float *out = {self._array(step['output'])} + row * {outputs};"
        yield f"  for (long i = 0; i < {outputs}; ++i) out[i] = {tables.floats(step['bias'])}[i];"
        yield f"  for (long first = 0; first < {inputs}; first += {block}) {{"
        yield f"    const long count = {inputs} - first < {block} ? {inputs} - first : {block};"
        yield "    const float scale = @_quantize(in + first, count, whole);"
        yield f"    for (long i = 0; i < {outputs}; ++i) {{"
        yield f"      const int8_t *weights = {tables.int8(by_output)} + i * {inputs} + first;"
        yield "      int32_t sum = 0;"
        yield "      for (long k = 0; k < count; ++k) sum += (int32_t)weights[k] * whole[k];"
        yield f"      out[i] += (float)sum * {tables.floats(step['scales'])}[i] * scale;"
        yield "    }"
        yield "  }"
        if step["activation"]:
            yield f"  for (long i = 0; i < {outputs}; ++i) {{"
            yield "    const float x = out[i];"
            yield f"    out[i] = {self._function(step['activation'])};"
            yield "  }"
        yield "}"

    def _copy(self, step: Step) -> Iterator[str]:
        output, runs, start = self._array(step["output"]), step["runs"], 0
        if len(runs) <= _MOST_LOOPS:
            for source, offset, size, stride in runs:
                element = self._element(step["inputs"][source], f"{offset} + i * {stride}")
                yield f"for (long i = 0; i < {size}; ++i) {output}[{start} + i] = {element};"
                start += size
            return
        numbers = [str(number) for run in runs for number in run]
        table = self._tables.declare(f"runs{step['output']}", "const int32_t", numbers)
        yield "{"
        yield f"  const float *const from[] = {{{', '.join(map(self._array, step['inputs']))}}};"
        yield f"  float *to = {output};"
        yield f"  for (const int32_t *run = {table}; run != {table} + {len(numbers)}; run += 4) {{"
        yield "    for (long i = 0; i < run[2]; ++i) *to++ = from[run[0]][run[1] + i * run[3]];"
        yield "  }"
        yield "}"

    def _product(self, step: Step) -> Iterator[str]:
        rows, inner, columns = step["rows"], step["inner"], step["columns"]
        left = self._element(step["inputs"][0], f"i / {columns} * {inner} + k")
        right = self._element(
            step["inputs"][1], f"(i / {rows * columns} * {inner} + k) * {columns} + i % {columns}"
        )
        yield f"for (long i = 0; i < {self._size(step)}; ++i) {{"
        yield "  float x = 0;"
        yield f"  for (long k = 0; k < {inner}; ++k) x += {left} * {right};"
        yield f"  {self._array(step['output'])}[i] = x;"
        yield "}"

    def _reduce(self, step: Step) -> Iterator[str]:
        size, (neutral, combine) = step["size"], _REDUCTIONS[step["reduction"]]
        yield f"for (long i = 0; i < {self._size(step)}; ++i) {{"
        yield f"  float all = {neutral};"
        yield f"  for (long k = 0; k < {size}; ++k) {{"
        yield f"    const float x = {self._array(step['inputs'][0])}[i * {size} + k];"
        yield f"    all = {self._in_c(combine)};"
        yield "  }"
        result = f"all / {size}" if step["reduction"] == "mean" else "all"
        yield f"  {self._array(step['output'])}[i] = {result};"
        yield "}"

    def _normalize(self, step: Step) -> Iterator[str]:
        size, output = step["size"], self._array(step["output"])
        yield f"for (long i = 0; i < {self._size(step)}; i += {size}) {{"
        yield f"  const float *in = {self._array(step['inputs'][0])} + i;"
        yield "  float mean = 0, squares = 0, scale;"
        yield f"  for (long k = 0; k < {size}; ++k) mean += in[k];"
        yield f"  mean /= {size};"
        yield f"  for (long k = 0; k < {size}; ++k) squares += (in[k] - mean) * (in[k] - mean);"
        yield f"  scale = 1 / sqrtf(squares / {size} + {literal(step['epsilon'])});"
        yield f"  for (long k = 0; k < {size}; ++k) {output}[i + k] = (in[k] - mean) * scale;"
        yield "}"

    def _lookup(self, step: Step) -> Iterator[str]:
        size, (table, rows) = step["size"], map(self._array, step["inputs"])
        yield f"for (long i = 0; i < {self._size(step)}; ++i) {{"
        yield f"  const float row = {rows}[i / {size}];"
        yield f"  const int found = @_is_finite(row) && row >= 0 && row < {step['rows']};"
        element = f"{table}[(long)row * {size} + i % {size}]"
        yield f"  {self._array(step['output'])}[i] = found ? {element} : NAN;"
        yield "}"
