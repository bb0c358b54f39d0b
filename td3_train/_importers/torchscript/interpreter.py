"""Steps through a TorchScript graph node by node, and knows only tensor arithmetic.

torch never runs the file's program. Here its attributes are ours to read and replace, which lets
memory that a module keeps in them become the policy's state.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from td3_serve._shared.errors import PolicyError

_MAX_NODES_RUN = 200_000
# ScalarType's numbers.
_FLOAT, _DOUBLE = 6, 7
# Traces pass sizes around as tensors.
_OF_SHAPES = ("prim::Constant", "prim::NumToTensor")

_TENSOR_FUNCTIONS = frozenset(
    """abs acos add addmm amax amin argmax argmin asin atan atan2 avg_pool1d avg_pool2d batch_norm
    bmm broadcast_tensors cat ceil celu chunk clamp clamp_max clamp_min clip clone concat
    concatenate contiguous conv1d conv2d _convolution copy cos detach dim div dropout elu eq erf
    exp expand expand_as expm1 fill flatten flip floor floor_divide floordiv fmod full full_like
    gather ge gelu group_norm gru gru_cell gt hardsigmoid hardswish hardtanh index index_select
    instance_norm layer_norm le leaky_relu linalg_norm linalg_vector_norm linear log log1p
    log_softmax logical_and logical_not logical_or lstm lstm_cell lt masked_fill matmul max
    max_pool1d max_pool2d maximum mean min minimum mish mm mul narrow ne neg new_ones new_zeros
    norm numel ones ones_like permute pow prelu reciprocal relu relu6 remainder repeat reshape
    roll round rsqrt rsub select selu sigmoid sign silu sin size slice softmax softplus split
    split_with_sizes sqrt square squeeze stack std sub sum t tan tanh tensor to transpose
    true_divide type_as unbind unflatten unsqueeze var view view_as where zero zeros zeros_like
    as_tensor unsafe_chunk unsafe_split unsafe_split_with_sizes logsumexp softsign threshold tile
    unfold constant_pad_nd cross einsum index_put linalg_cross pad scaled_dot_product_attention
    Bool Float Int ScalarImplicit""".split()  # noqa: SIM905
)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _rms_norm(x: torch.Tensor, shape: list[int], gain: Any, epsilon: float | None) -> torch.Tensor:
    """Spelt out, since torch's exporter lacks it."""
    square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    x = x / (square + (torch.finfo(torch.float32).eps if epsilon is None else epsilon)).sqrt()
    return x if gain is None else x * gain


def _expect_recurrent_sizes(x: torch.Tensor, state: Any, weights: Any, *settings: Any) -> None:
    """torch checks them in its Python layer, which a trace does not keep."""
    _, layers, _, _, is_two_way, is_batch_first = settings
    start = (layers * (1 + is_two_way), x.shape[not is_batch_first])
    states = state if isinstance(state, list) else [state]
    widths = [weights[1].shape[1], len(weights[1]) // 4][: len(states)]
    expected = [(*start, width) for width in widths]
    if x.ndim != 3 or x.shape[2] != weights[0].shape[1] or [s.shape for s in states] != expected:
        raise RuntimeError("a recurrent layer gets an input or a state of another size")


_PLAIN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "aten::__and__": operator.and_,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__or__": operator.or_,
    "aten::__contains__": operator.contains,
    "aten::append": _append,
    "aten::format": lambda text, *_: text,
    "aten::len": len,
    "aten::list": list,
    "aten::lift_fresh": lambda tensor: tensor,
    "aten::rms_norm": _rms_norm,
    "aten::str": lambda _: "",  # only a print or an error's text has a use for one
    "aten::randn_like": lambda like, *_: torch.zeros_like(like),  # noise is set to zero
    "aten::normal": lambda mean, spread, _: mean + torch.zeros_like(spread),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::NumToTensor": torch.as_tensor,
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::data": lambda tensor: tensor,
    "prim::device": lambda _: torch.device("cpu"),
    "prim::dtype": lambda tensor: tensor.dtype,
    "prim::shape": lambda tensor: list(tensor.shape),
    "prim::unchecked_cast": lambda value: value,
}


class _Block:
    """A graph's structure as Python objects, since each walk through torch's own is slow."""

    def __init__(self, block: Any) -> None:
        self._block = block  # its nodes live only as long as it does
        self.inputs = [port.unique() for port in block.inputs()]
        self.outputs = [port.unique() for port in block.outputs()]
        self.nodes = [_Node(node) for node in block.nodes()]


class _Node:
    def __init__(self, node: Any) -> None:
        self.node, self.kind = node, node.kind()
        self.inputs = [port.unique() for port in node.inputs()]
        self.tensors = [port.unique() for port in node.inputs() if "Tensor" in str(port.type())]
        self.outputs = [port.unique() for port in node.outputs()]
        self.blocks = [_Block(block) for block in node.blocks()]


@lru_cache(maxsize=2)
def _program(module: Any, method: str) -> _Block:
    return _Block(getattr(module, method).inlined_graph)


class _Submodule:
    def __init__(self, path: str, module: Any) -> None:
        self.path, self.module = path, module


class Interpreter:
    """`attributes` has the tensors that were read or set, by their dotted names."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype
        self.attributes: dict[str, torch.Tensor] = {}
        self._as_read: dict[str, torch.Tensor] = {}
        self._of_shapes: set[int] = set()
        self.nodes_run = 0

    def call(self, method: str, *arguments: Any) -> Any:
        self.nodes_run, self._of_shapes = 0, set()
        graph = _program(self._module, method)
        with torch.no_grad():
            return self._block(graph, [_Submodule("", self._module._c), *arguments], {})[0]

    def _own(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                value.requires_grad_(False)  # a trace cannot hold it as a constant otherwise
            return value.detach().to(
                self._dtype if value.is_floating_point() else value.dtype, copy=True
            )
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def _block(self, block: _Block, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip(block.inputs, inputs, strict=True))
        for step in block.nodes:
            self.nodes_run += 1
            if self.nodes_run > _MAX_NODES_RUN:
                raise PolicyError(f"a step runs more than the limit of {_MAX_NODES_RUN} nodes")
            results = self._node(step, [values[port] for port in step.inputs], values)
            values.update(zip(step.outputs, results, strict=True))
            if step.kind in _OF_SHAPES or not (
                step.kind.startswith("prim::") or self._is_data(step)
            ):
                self._of_shapes.update(step.outputs)
        return [values[port] for port in block.outputs]

    def _is_data(self, step: _Node) -> bool:
        """Whether a tensor that it takes holds more than constants and sizes."""
        return not self._of_shapes.issuperset(step.tensors)

    def was_written(self, path: str) -> bool:
        return (
            self.attributes[path] is not self._as_read[path] or self.attributes[path]._version > 0
        )

    def _attribute(self, owner: _Submodule, name: str) -> Any:
        path = owner.path + name
        if path in self.attributes:
            return self.attributes[path]
        value = owner.module.getattr(name)
        if isinstance(value, torch.ScriptModule):
            return _Submodule(f"{path}.", value)
        if isinstance(value, torch.Tensor):
            self.attributes[path] = self._as_read[path] = self._own(value)
            return self.attributes[path]
        return [self._own(item) for item in value] if isinstance(value, list) else value

    def _node(self, step: _Node, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
        node, kind = step.node, step.kind
        match kind:
            case "prim::Constant":
                is_function = node.output().type().kind() == "FunctionType"
                return [None if is_function else self._own(node.output().toIValue())]
            case "prim::GetAttr":
                return [self._attribute(inputs[0], node.s("name"))]
            case "prim::SetAttr" if isinstance(inputs[1], torch.Tensor):
                self._attribute(inputs[0], node.s("name"))
                self.attributes[inputs[0].path + node.s("name")] = inputs[1]
                return []
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return list(inputs[0])
            case "prim::ConstantChunk":
                return list(inputs[0].chunk(node.i("chunks"), node.i("dim")))
            case "prim::If":
                return self._block(step.blocks[not inputs[0]], [], values)
            case "prim::Loop":
                count, going, *carried = inputs
                for turn in range(min(count, _MAX_NODES_RUN)):
                    if going:
                        going, *carried = self._block(step.blocks[0], [turn, *carried], values)
                return carried
            case "prim::RaiseException":
                raise RuntimeError(inputs[0])
            case "aten::warn" | "prim::Print":
                return []
            case "aten::Bool" | "aten::Float" | "aten::Int" | "aten::ScalarImplicit" if (
                self._is_data(step)
            ):
                raise PolicyError(
                    "its control flow depends on the observation. Export it to ONNX, and import "
                    "that"
                )
            case "aten::slice" if isinstance(inputs[0], list):  # of a shape, as in x.shape[:-1]
                return [inputs[0][slice(*inputs[1:])]]
            case "aten::add" if isinstance(inputs[0], list):
                return [inputs[0] + inputs[1]]
            case "aten::add_" | "aten::extend" if isinstance(inputs[0], list):
                inputs[0].extend(inputs[1])
                return [inputs[0]] * node.outputsSize()
            case "prim::TupleSlice":
                return [inputs[0][node.i("beg") : node.i("end")]]
            case "aten::gru" | "aten::lstm" if isinstance(inputs[3], bool):  # not a packed sequence
                _expect_recurrent_sizes(*inputs)
        if kind in _PLAIN_FUNCTIONS:
            return [_PLAIN_FUNCTIONS[kind](*inputs)]
        result = self._tensor_function(node, inputs)
        return list(result) if node.outputsSize() > 1 else [result]

    def _tensor_function(self, node: Any, inputs: list[Any]) -> Any:
        space, _, name = node.kind().partition("::")
        if space != "aten" or name.removesuffix("_") not in _TENSOR_FUNCTIONS:
            raise PolicyError(
                f"td3 runs no code from a file, and {node.kind()} is no arithmetic that it knows. "
                "Export the policy to ONNX, and import that"
            )
        schema = torch._C.parse_schema(node.schema())
        positional, named = [], {}
        for argument, value in zip(schema.arguments, inputs, strict=True):
            if argument.name == "dtype" and value in (_FLOAT, _DOUBLE):
                value = self._dtype
            if argument.name in ("train", "training") and value:
                raise PolicyError(
                    f"it was saved in training mode, where {name} differs. Save it after "
                    "model.eval()"
                )
            if argument.kwarg_only:
                named[argument.name] = value
            else:
                positional.append(value)
        result = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")(
            *positional, **named
        )
        is_narrow = isinstance(result, torch.Tensor) and result.dtype == torch.float32
        return result.to(self._dtype) if is_narrow and self._dtype != torch.float32 else result
