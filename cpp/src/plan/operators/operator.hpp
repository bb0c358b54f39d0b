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
  std::size_t output_count() const { return node_.outputs.size(); }
  bool has_input(std::size_t index) const { return index < inputs_.size() && inputs_[index]; }
  /// Of any type.
  const Value& input(std::size_t index);
  /// Of float32.
  const Value& floats(std::size_t index);
  /// Of float32, int32 or int64.
  const Value& numbers(std::size_t index);
  /// Of int32 or int64.
  const Value& integers(std::size_t index);
  /// An integer input that must be known while planning, such as a shape.
  const std::vector<std::int64_t>& known_integers(std::size_t index);

  /// Null if the node has no such attribute.
  const onnx::Attribute* attribute(const std::string& name);
  float real(const std::string& name, float fallback);
  /// Without a fallback, the attribute is required.
  std::int64_t integer(const std::string& name, std::optional<std::int64_t> fallback = {});
  std::string text(const std::string& name, const std::string& fallback);
  /// `count` integers from `least` up, each `fallback` if the attribute is absent.
  Shape sizes(const std::string& name, std::size_t count, std::int64_t least,
              std::int64_t fallback);
  /// For an attribute of which only one value is implemented.
  void expect(const std::string& name, std::int64_t value);

  /// A list that moved from an attribute to an input in opset `since`.
  std::optional<Shape> list(const std::string& name, std::size_t index, std::int64_t since);

  void expect_all_read() const;

 private:
  const onnx::Node& node_;
  std::vector<std::optional<Value>> inputs_;
  std::set<std::string> read_attributes_;
  std::vector<bool> read_inputs_;
};

using Operators = std::map<std::string, std::function<Values(Call&)>>;

Operators constant_operators();
Operators elementwise_operators();
Operators index_operators();
Operators linear_operators();
Operators movement_operators();
Operators normalization_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators window_operators();

}  // namespace td3::detail::plan
