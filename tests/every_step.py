"""A graph whose plan has every element-wise function, for the exports that are written from it."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from graphs import nodes_of, onnx_model

# The oldest ONNX Runtime that td3 supports ends at 21.
OPSET = 24 if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 23) else 21


def every_function():
    """It takes 9 numbers, and has every kind of step but a dense layer."""
    table = (Path(__file__).parents[1] / "cpp/src/kernels/elementwise.def").read_text()
    rows = re.findall(r"^TD3_MAP\((\w+), +(\d), (\w+),", table, re.MULTILINE)
    lines = [
        "s = Tanh x",
        "a = Abs s",
        "big = Add a one",
        "t = Transpose x",
        "p = Less x t",
        "q = Less s c",
    ]
    special = {"Sqrt": "a", "Log": "big", "Acosh": "big"}
    for op, count, kind in rows:
        if kind != "inner" and onnx.defs.has(op, OPSET):
            inputs = "p q" if kind == "logic" else f"{special.get(op, 's')} t"
            lines.append(f"{op} = {op} {' '.join(inputs.split()[: int(count)])}")
    lines += [
        "Pow = Pow big x",
        "Gelu = Gelu x",
        ("Fast = Gelu x", {"approximate": "tanh"}),
        "Div = Div x big",
    ]
    lines += [
        ("Fmod = Mod x big", {"fmod": 1}),
        "Where = Where p x s",
        "Clip = Clip x c one",
        "Product = MatMul x t",
    ]
    lines += [f"{op} = {op} x" for op in ("LogSoftmax", "ReduceMean", "ReduceProd", "ReduceMin")]
    lines += [
        "i = ArgMax x",
        "Mod = Mod i two",
        "Pick = Gather x i",
        "row = Gather big two",
        f"Norm = LayerNormalization x {'big' if OPSET > 21 else 'row'}",
    ]
    nodes = nodes_of(*lines)
    results = [node.output[0] for node in nodes if node.output[0][0].isupper()]
    for name in results:
        nodes += nodes_of(
            (f"{name}_f = Cast {name}", {"to": 1}), f"{name}_r = Reshape {name}_f flat"
        )
    nodes += nodes_of(("y = Concat " + " ".join(f"{name}_r" for name in results), {"axis": 0}))
    constants = {
        "one": np.float32(1),
        "c": np.float32(0.2),
        "two": np.array(-2),
        "flat": np.array([-1]),
    }
    return onnx_model(nodes, {"x": [3, 3]}, {"y": None}, constants, opset=OPSET)
