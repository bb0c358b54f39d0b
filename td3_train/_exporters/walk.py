"""Every part of an ONNX graph, those in the graphs nested in it included."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in graphs(graph):
        yield from each.node


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for each in graphs(graph):
        yield from each.initializer
        for attribute in (attribute for node in each.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def writers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """The node that computes each value of this graph, nested ones aside."""
    return {name: node for node in graph.node for name in node.output}


def needed(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """The names of all values that the given ones are computed from, and their own."""
    writer, found, waiting = writers(graph), {""}, list(outputs)
    while waiting:
        name = waiting.pop()
        if name not in found and (node := writer.get(name)):
            waiting += node.input
            for inner in subgraphs(node):
                waiting += [name for each in nodes(inner) for name in each.input]
                waiting += [port.name for port in inner.output]
        found.add(name)
    return found - {""}


def remove_unused_constants(graph: onnx.GraphProto) -> None:
    used = {name for node in nodes(graph) for name in node.input}
    used |= {port.name for each in graphs(graph) for port in [*each.input, *each.output]}
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name not in used:
            del graph.initializer[i]


def remove_notes(graph: onnx.GraphProto) -> None:
    """Those of exporters, such as stack traces, may hold local paths."""
    parts: list[Any] = [*tensors(graph)]
    for each in graphs(graph):
        parts += [each, *each.input, *each.output, *each.value_info, *each.node]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for attribute in (attribute for node in nodes(graph) for attribute in node.attribute):
        attribute.ClearField("doc_string")


def rename(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    """Rename every value, and drop the names of nodes and the notes of exporters."""
    remove_notes(graph)
    for each in graphs(graph):
        each.name = "graph"
        del each.value_info[:]
        for value in [*each.input, *each.output, *each.initializer]:
            value.name = new_name(value.name)
        for node in each.node:
            node.ClearField("name")
            for names in (node.input, node.output):
                names[:] = [name and new_name(name) for name in names]
