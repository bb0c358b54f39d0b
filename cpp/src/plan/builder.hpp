// Turns operations on shaped values into steps on flat buffers. An operation on constants alone is
// carried out at once, and gives a constant.
#pragma once

#include <memory>
#include <set>

#include "plan/plan.hpp"
#include "plan/shape.hpp"

namespace td3::detail::plan {

using onnx::Type;

/// Floats for float32, integers for int32, int64 and bool.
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

using Values = std::vector<Value>;

/// Integers smaller than this are exact in a float.
inline constexpr std::int64_t exact_integers = 1 << 24;

Value constant(Shape shape, std::vector<float> floats);
Value constant(Shape shape, std::vector<std::int64_t> integers, Type type = Type::int64);
Value scalar(float number);
Value reshape(Value value, Shape shape);

/// Throws td3::Error unless all have one type.
Type common_type(const Values& values);

class Builder {
 public:
  /// `stored_elements`, the file's, sets how much work planning may take.
  explicit Builder(std::size_t stored_elements);

  /// Counts elements about to be made or read, and throws td3::Unsupported past the limit.
  void spend(std::size_t elements);
  /// The same for a tensor, whose size it returns. Throws td3::Error if that is past the limit for
  /// one tensor, which a rearranged constant may pass as far as its `sources` do.
  std::size_t reserve(const Shape& shape, const Values& sources = {});

  Value variable(Shape shape, Type type = Type::float32);
  Value constant(const onnx::Tensor& tensor);

  /// `indices` count through the sources laid end to end.
  Value rearrange(const Values& sources, Shape shape, const Indices& indices);
  /// Broadcasts the inputs against each other. Their types are the caller's concern.
  Value map(Map function, const Values& inputs, Type type = Type::float32);
  /// The last axis of `input` times constant `weights` [inputs, outputs].
  Value dense(const Value& input, const Value& weights);
  /// Any other step.
  Value add_step(decltype(Step::work) work, const Values& inputs, Shape shape,
                 Type type = Type::float32);

  /// The buffer that holds `value`; one is made for a constant.
  BufferId place(const Value& value);

  Plan& plan() { return plan_; }

 private:
  std::vector<float> as_floats(const Value& known);
  Value fold(const decltype(Step::work)& work, const Values& inputs, Shape shape, Type type);

  Plan plan_;
  std::size_t budget_;
  /// Those that a dense step has already, with their number of inputs.
  std::set<std::pair<std::shared_ptr<const Constant>, std::size_t>> weights_;
};

}  // namespace td3::detail::plan
