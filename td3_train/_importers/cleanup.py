"""Rewrites of a source graph. Each gives a new model."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from td3_serve import _core
from td3_serve._runtime.backends.onnx_runtime import open_session
from td3_serve._shared.errors import PolicyError
from td3_train._exporters import walk
from td3_train._exporters.graph import OPSET, ir_version_for
from td3_train._importers.ports import probe_feed, read_inputs

FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    return result


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    kept = list(nodes)
    del graph.node[:]
    graph.node.extend(kept)


def opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if not each.domain), default=OPSET)


def runnable(model: onnx.ModelProto) -> onnx.ModelProto:
    """With nodes in order, the IR version that its opset needs, and no stale shapes inside."""
    import onnx_ir

    sorting = onnx_ir.from_proto(model)
    sorting.graph.sort()
    result = onnx_ir.to_proto(sorting)
    result.ir_version = ir_version_for(model.opset_import)
    stored = {tensor.name for tensor in result.graph.initializer}
    inputs = [port for port in result.graph.input if port.name not in stored]
    del result.graph.input[:], result.graph.value_info[:]
    result.graph.input.extend(inputs)
    return keeping(result, [port.name for port in result.graph.output])


def keeping(model: onnx.ModelProto, outputs: Iterable[str]) -> onnx.ModelProto:
    """With these outputs, whose shapes are left open, and only the nodes that they need."""
    result, outputs = copy(model), list(dict.fromkeys(outputs))
    graph = result.graph
    used = walk.needed(graph, outputs)
    set_nodes(graph, (node for node in graph.node if used.intersection(node.output)))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return result


def at_batch_one(model: onnx.ModelProto) -> onnx.ModelProto:
    result = copy(model)
    for dimension in (d for port in result.graph.input for d in port.type.tensor_type.shape.dim):
        dimension.dim_value = max(dimension.dim_value, 1)
    return result


def expect_within_limits(model: onnx.ModelProto) -> None:
    """Refuse a graph that computes a huge tensor, before anything tries to."""
    graph = onnx.shape_inference.infer_shapes(at_batch_one(model), data_prop=True).graph
    limit = max([_core.max_elements, *(math.prod(tensor.dims) for tensor in walk.tensors(graph))])
    for value in [*graph.value_info, *graph.output]:
        if math.prod(d.dim_value for d in value.type.tensor_type.shape.dim) > limit:
            raise PolicyError(f"{value.name!r} is larger than the limit of {limit} elements")


def shapes(model: onnx.ModelProto, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shapes that these values have at a batch of one, found by running the graph."""
    session = open_session(keeping(model, names).SerializeToString())
    try:
        results = session.run(list(names), probe_feed(read_inputs(model.graph)))
    except Exception as error:  # its errors share no base class
        raise PolicyError(f"ONNX Runtime cannot run it: {error}") from None
    return {name: getattr(each, "shape", (0,)) for name, each in zip(names, results, strict=True)}


def with_floats(model: onnx.ModelProto, kind: int) -> onnx.ModelProto:
    """With every floating-point type replaced by one."""
    result, dtype = copy(model), helper.tensor_dtype_to_np_dtype(kind)
    for node in walk.nodes(result.graph):
        given = walk.attributes(node) if node.op_type in ("Constant", "ConstantOfShape") else {}
        if node.op_type == "ConstantOfShape" and not given:
            given = {"value_floats": [0.0]}
        if floats := given.keys() & {"value_float", "value_floats"}:
            value = numpy_helper.from_array(np.array(given[floats.pop()], dtype))
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("value", value))
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i in FLOAT_TYPES:
                attribute.i = kind
    for tensor in walk.tensors(result.graph):
        if tensor.data_type in FLOAT_TYPES and tensor.data_type != kind:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in walk.graphs(result.graph):
        del graph.value_info[:]
        for port in [*graph.input, *graph.output]:
            if port.type.tensor_type.elem_type in FLOAT_TYPES:
                port.type.tensor_type.elem_type = kind
    return result


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """At our own opset, unless it has a newer one."""
    if opset(model) >= OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(
            onnx.shape_inference.infer_shapes(model), OPSET
        )
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise PolicyError(
            f"its opset {opset(model)} cannot be raised to {OPSET}: {error}"
        ) from None


@dataclass(frozen=True)
class Folded:
    model: onnx.ModelProto
    # By their names before folding, with the types that can be inferred.
    outputs: Mapping[str, onnx.ValueInfoProto]


def folded(model: onnx.ModelProto) -> Folded:
    """With constants and shape arithmetic folded."""
    import onnx_ir
    from onnx_ir.passes import common
    from onnxscript.optimizer import fold_constants_ir

    for library in ("onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)  # they report each node left unfolded
    folding = onnx_ir.from_proto(model)
    for _ in range(4):  # a folded shape lets the next be inferred
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(folding)
        most = _core.max_elements
        step = fold_constants_ir(
            folding, onnx_shape_inference=True, input_size_limit=most, output_size_limit=most
        )
        common.RemoveUnusedNodesPass()(folding)
        if not step.modified:
            break
    common.NameFixPass()(folding)
    result = onnx_ir.to_proto(folding)
    inferred = onnx.shape_inference.infer_shapes(result).graph
    pairs = zip(model.graph.output, inferred.output, strict=True)
    return Folded(result, {old.name: new for old, new in pairs})
