#include "onnx/signature.hpp"

#include "limits.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::onnx {
namespace {

[[noreturn]] void needs_import(const std::string& cause, const std::string& options = "") {
  throw Error(cause + ". Make it a policy file with `td3 import FILE -o policy.onnx" + options +
              "`");
}

std::string names(const std::vector<Port>& ports) {
  constexpr std::size_t most = 12;
  std::string text;
  for (std::size_t i = 0; i < ports.size() && i < most; ++i) {
    text += (i ? ", " : "") + quote(ports[i].name);
  }
  return ports.empty() ? "none" : text + (ports.size() > most ? ", ..." : "");
}

std::optional<Port> find(const std::vector<Port>& ports, const char* name) {
  for (const Port& port : ports) {
    if (port.name == name) return port;
  }
  return std::nullopt;
}

/// Sets an open batch dimension to 1, and counts the elements.
std::size_t fix_shape(Port& input) {
  if (!input.has_shape) needs_import("input " + quote(input.name) + " has no shape");
  if (input.shape.size() >= 2 && input.shape[0] < 0) input.shape[0] = 1;
  std::size_t size = 1;
  for (const std::int64_t dimension : input.shape) {
    if (dimension <= 0) needs_import("input " + quote(input.name) + " has no fixed size");
    if (static_cast<std::uint64_t>(dimension) > limits::computed_elements / size) {
      throw Error(join("input ", quote(input.name), " is larger than the limit of ",
                       limits::computed_elements, " elements"));
    }
    size *= static_cast<std::size_t>(dimension);
  }
  return size;
}

}  // namespace

Signature read_signature(const Model& model) {
  const Graph& graph = model.graph;
  if (model.has_external_data) needs_import("the weights are in another file");

  Signature signature;
  const auto observation = find(graph.inputs, "obs"), action = find(graph.outputs, "actions");
  signature.state_in = find(graph.inputs, "state_in");
  signature.state_out = find(graph.outputs, "state_out");
  if (graph.inputs.size() == 1 && graph.outputs.size() == 1) {
    signature = {graph.inputs[0], graph.outputs[0], std::nullopt, std::nullopt};
  } else if (!model.metadata.empty() && graph.inputs.size() == 2 && graph.outputs.size() == 2 &&
             observation && action && signature.state_in && signature.state_out) {
    signature.observation = *observation;
    signature.action = *action;
    signature.state_size = fix_shape(*signature.state_in);
  } else {
    needs_import(
        "the graph has the inputs " + names(graph.inputs) + " and the outputs " +
            names(graph.outputs) + ", and no contract that says what they mean",
        std::string(graph.outputs.size() > 1 ? " --action-output NAME" : "") +
            (graph.inputs.size() > 1 && graph.outputs.size() > 1 ? " [--state IN=OUT]" : ""));
  }
  const auto& shape = signature.observation.shape;
  signature.batched = shape.size() >= 2 && shape[0] < 0;
  signature.observation_size = fix_shape(signature.observation);
  return signature;
}

}  // namespace td3::detail::onnx
