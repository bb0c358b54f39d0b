// What an operator's lowering sees of its node. Lowerings are found by name in their family's
// table.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "plan/builder.hpp"

namespace td3::detail::plan {

/// One node being lowered. It notes what the lowering looked at: an attribute or input that was
/// never asked for makes the node unsupported, so nothing can be ignored by mistake.
class Call {
 public:
  Call(Builder& builder, const onnx::Node& node, std::vector<std::optional<Value>> inputs,
       std::int64_t opset);

  Builder& builder;
  const std::int64_t opset;

  std::size_t input_count() const { return inputs_.size(); }
  bool has_input(std::size_t index) const { return index < inputs_.size() && inputs_[index]; }
  /// Of any type.
  const Value& input(std::size_t index);
  /// Of float32.
  const Value& floats(std::size_t index);
  /// An integer input that must be known while planning, such as a shape.
  const std::vector<std::int64_t>& known_integers(std::size_t index);

  /// Null if the node has no such attribute.
  const onnx::Attribute* attribute(const std::string& name);
  float real(const std::string& name, float fallback);
  /// Without a fallback, the attribute is required.
  std::int64_t integer(const std::string& name, std::optional<std::int64_t> fallback = {});

  /// A list that moved from an attribute to an input in opset `since`.
  std::optional<Shape> list(const std::string& name, std::size_t index, std::int64_t since);

  void expect_all_read() const;

 private:
  const onnx::Node& node_;
  std::vector<std::optional<Value>> inputs_;
  std::set<std::string> read_attributes_;
  std::vector<bool> read_inputs_;
};

using Values = std::vector<Value>;
using Operators = std::map<std::string, std::function<Values(Call&)>>;

Operators elementwise_operators();
Operators linear_operators();
Operators movement_operators();

}  // namespace td3::detail::plan
