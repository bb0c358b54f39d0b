// Graph to Plan: lowers, in order, each node that an output needs.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "plan/operators/operator.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::plan {
namespace {

// Before 7, broadcasting had other rules. A newer opset than we have read may redefine anything.
constexpr std::int64_t oldest_opset = 7, newest_opset = 29;

const Operators& all_operators() {
  static const Operators all = [] {
    Operators operators;
    for (const auto family : {constant_operators, elementwise_operators, index_operators,
                              linear_operators, movement_operators, normalization_operators,
                              recurrent_operators, reduction_operators, window_operators}) {
      operators.merge(family());
    }
    return operators;
  }();
  return all;
}

std::string operator_name(const onnx::Node& node) {
  const std::string quoted = quote(node.domain.empty() ? node.op : node.domain + '.' + node.op);
  return quoted.substr(1, quoted.size() - 2);
}

std::vector<const onnx::Node*> live_nodes(const onnx::Graph& graph) {
  std::unordered_set<std::string_view> needed;
  for (const onnx::Port& output : graph.outputs) needed.insert(output.name);
  std::vector<const onnx::Node*> nodes;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto wanted = [&](const std::string& name) {
      return !name.empty() && needed.count(name);
    };
    if (std::none_of(node->outputs.begin(), node->outputs.end(), wanted)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    nodes.push_back(&*node);
  }
  std::reverse(nodes.begin(), nodes.end());
  return nodes;
}

void expect_known_operators(const std::vector<const onnx::Node*>& nodes) {
  std::set<std::string> missing;
  for (const onnx::Node* node : nodes) {
    if (!node->domain.empty() || !all_operators().count(node->op)) {
      if (missing.size() < 12) missing.insert(operator_name(*node));
    }
  }
  if (missing.empty()) return;
  std::string names;
  for (const std::string& name : missing) names += (names.empty() ? "" : ", ") + name;
  throw Unsupported(
      join("the native back end lacks the operator", missing.size() > 1 ? "s " : " ", names));
}

std::size_t stored_elements(const onnx::Graph& graph) {
  std::size_t bytes = 0;
  for (const auto& entry : graph.initializers) bytes += entry.second.data.size();
  for (const onnx::Node& node : graph.nodes) {
    for (const auto& entry : node.attributes) {
      for (const onnx::Tensor& tensor : entry.second.tensors) bytes += tensor.data.size();
    }
  }
  return bytes / sizeof(float);
}

class Planner {
 public:
  explicit Planner(const onnx::Model& model)
      : graph_(model.graph), builder_(stored_elements(graph_)) {
    const auto found = model.opsets.find("");
    opset_ = found == model.opsets.end() ? 0 : found->second;
  }

  Plan run(const onnx::Signature& signature) {
    const std::vector<const onnx::Node*> nodes = live_nodes(graph_);
    expect_known_operators(nodes);
    if (opset_ < oldest_opset || opset_ > newest_opset) {
      throw Unsupported(join("the native back end reads opsets ", oldest_opset, " to ",
                             newest_opset, ", not ", opset_));
    }
    if (!graph_.opaque.empty()) throw Unsupported("the native back end lacks sparse tensors");

    const BufferId observation = bind_input(signature.observation);
    const BufferId state_in =
        signature.state_in ? bind_input(*signature.state_in) : builder_.variable({0}).buffer;
    for (const onnx::Node* node : nodes) lower(*node);
    const BufferId action = bind_output(signature.action);
    const BufferId state_out = signature.state_out ? bind_output(*signature.state_out) : state_in;

    Plan plan = std::move(builder_.plan());
    plan.observation = observation;
    plan.state_in = state_in;
    plan.action = action;
    plan.state_out = state_out;
    if (plan.buffers[state_in].size != plan.buffers[state_out].size) {
      throw Error("state_in and state_out differ in size");
    }
    return plan;
  }

 private:
  static void expect_float32(const onnx::Port& port, Type type) {
    if (type == Type::float32) return;
    throw Unsupported("the native back end lacks the type " + onnx::type_name(type) + " of " +
                      quote(port.name));
  }

  BufferId bind_input(const onnx::Port& port) {
    expect_float32(port, port.type);
    define(port.name, builder_.variable(port.shape));
    return find(port.name).buffer;
  }

  BufferId bind_output(const onnx::Port& port) {
    expect_float32(port, port.type);
    const Value& value = find(port.name);
    expect_float32(port, value.type);
    return builder_.place(value);
  }

  void define(const std::string& name, Value value) {
    if (graph_.initializers.count(name) || !values_.emplace(name, std::move(value)).second) {
      throw Error("the value " + quote(name) + " is defined twice");
    }
  }

  const Value& find(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    const auto stored = graph_.initializers.find(name);
    if (stored == graph_.initializers.end()) {
      // Other runtimes sort the nodes, so the file may still run there.
      throw Unsupported("the value " + quote(name) + ", which no earlier node computes");
    }
    return values_.emplace(name, builder_.constant(stored->second)).first->second;
  }

  void lower(const onnx::Node& node) {
    try {
      std::vector<std::optional<Value>> inputs(node.inputs.size());
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (!node.inputs[i].empty()) inputs[i] = find(node.inputs[i]);
      }
      Call call(builder_, node, std::move(inputs), opset_);
      const Values results = all_operators().at(node.op)(call);
      call.expect_all_read();
      for (std::size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        if (i >= results.size()) throw Unsupported(join("output ", i));
        define(node.outputs[i], results[i]);
      }
    } catch (const Unsupported& error) {
      throw Unsupported("the native back end lacks the operator " + node.op + " with " +
                        error.what());
    } catch (const Error& error) {
      throw Error("the " + node.op + " that computes " + quote(node.outputs[0]) +
                  " cannot run: " + error.what());
    }
  }

  const onnx::Graph& graph_;
  Builder builder_;
  std::int64_t opset_;
  std::unordered_map<std::string, Value> values_;
};

}  // namespace

std::vector<std::string> operator_names() {
  std::vector<std::string> names;
  for (const auto& entry : all_operators()) names.push_back(entry.first);
  return names;
}

Plan make_plan(const onnx::Model& model, const onnx::Signature& signature) {
  Plan plan = Planner(model).run(signature);
  fuse(plan);
  return plan;
}

}  // namespace td3::detail::plan
