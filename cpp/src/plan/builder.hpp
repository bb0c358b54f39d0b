// Turns operations on shaped values into steps on flat buffers.
#pragma once

#include <memory>

#include "plan/plan.hpp"
#include "plan/shape.hpp"

namespace td3::detail::plan {

using onnx::Type;

/// Floats for float32, integers for every integer type and bool.
struct Constant {
  std::vector<float> floats;
  std::vector<std::int64_t> integers;
};

/// A tensor while planning: a constant, or else the contents of a buffer.
struct Value {
  Type type = Type::float32;
  Shape shape;
  std::shared_ptr<const Constant> constant;
  BufferId buffer = 0;

  std::size_t size() const { return element_count(shape); }
  std::size_t rank() const { return shape.size(); }
};

class Builder {
 public:
  /// `stored_elements`, the file's, sets how much work planning may take.
  explicit Builder(std::size_t stored_elements);

  /// Counts elements about to be made, and throws td3::Error past the limit.
  void spend(std::size_t elements);

  Value variable(Shape shape, Type type = Type::float32);
  Value constant(const onnx::Tensor& tensor);
  Value constant(Shape shape, std::vector<float> floats);
  Value constant(Shape shape, std::vector<std::int64_t> integers, Type type);

  Value reshape(Value value, Shape shape) const;
  /// `indices` count through the sources laid end to end. Constants give a constant.
  Value rearrange(const std::vector<Value>& sources, Shape shape, const Indices& indices);
  Value view(const Value& value, Shape shape, const Shape& strides, std::int64_t offset = 0);
  Value expand(const Value& value, const Shape& shape);
  Value transpose(const Value& matrix);

  /// Broadcasts the inputs against each other.
  Value map(Map function, const std::vector<Value>& inputs);
  /// The last axis of `input` times constant `weights` [inputs, outputs].
  Value dense(const Value& input, const Value& weights);

  /// The buffer that holds `value`; one is made for a constant.
  BufferId place(const Value& value);

  Plan& plan() { return plan_; }

 private:
  Value add_step(decltype(Step::work) work, const std::vector<Value>& inputs, Shape shape,
                 Type type = Type::float32);

  Plan plan_;
  std::size_t budget_;
};

}  // namespace td3::detail::plan
