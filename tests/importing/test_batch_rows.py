"""The batch is opened only where the graph shows that no row can affect another."""

import numpy as np
import onnx
import onnx.reference
import pytest
from graphs import imported, nodes_of, normal, onnx_model, saved

from td3_serve import Policy

ROWS = np.float32([[0, 0, 0, 1, 1, 1], [1, 0, 0, 1, 1, 1], [90, -3, 2, 0, 5, 1]])
CONSTANTS = {
    "w": normal(6, 6),
    "small": np.float32(0.1),
    "large": np.float32(50),
    **{name: np.array([n]) for name, n in {"zero": 0, "one": 1, "three": 3, "back": -1}.items()},
    **{"start": np.array([-99]), "frames": np.array([-1, 3]), "rows": np.array([-1, 6])},
    "columns": np.array([6, -1]),
}
GATE = ["on = Greater size small", ("gain = Cast on", {"to": 1}), "y = Mul x gain"]
MIXING = {
    "a norm of the whole batch": ["head = Slice x zero three one", "size = ReduceL2 head", *GATE],
    "a limit that few inputs reach": ["top = ReduceMax x", "by = Max top large", "y = Div x by"],
    "a softmax over the batch": [("y = Softmax x", {"axis": 0})],
    "a reversed batch": ["y = Slice x back start zero back"],
    "the batch's size as a number": [
        "shape = Shape x",
        "count = Gather shape zero",
        ("n = Cast count", {"to": 1}),
        "y = Div x n",
    ],
    "a reshape across rows": ["t = Transpose x", "y = Reshape t rows"],
    "rows times rows": ["t = Transpose x", "gram = MatMul t x", "y = MatMul x gram"],
}
APART = {
    "a norm of each row": [("size = ReduceL2 x", {"axes": [1]}), *GATE],
    "frames as rows": ["f = Reshape x frames", "s = Softmax f", "y = Reshape s rows"],
    "the batch second": ["t = Transpose x", "p = MatMul w t", "y = Transpose p"],
}


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("name", MIXING | APART)
def test_each_row_gets_the_action_that_it_gets_alone_on_every_back_end(tmp_path, name, batch):
    model = onnx_model(nodes_of(*(MIXING | APART)[name]), {"x": [batch, 6]}, {"y": None}, CONSTANTS)
    evaluator = onnx.reference.ReferenceEvaluator(model)
    expected = [evaluator.run(None, {"x": row[None]})[0].ravel() for row in ROWS]
    path = imported(saved(model, tmp_path / "m.onnx")).path
    for backend in ("native", "onnxruntime"):
        np.testing.assert_allclose(Policy(path, backend)(ROWS), expected, atol=1e-5, rtol=1e-5)
    is_open = bool(onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param)
    # At a batch of one, its size is a constant.
    assert is_open == (name in APART or "size as a number" in name)
