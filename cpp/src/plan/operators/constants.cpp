// Operators whose result is known while planning, since every shape is.
#include <algorithm>
#include <cmath>

#include "limits.hpp"
#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Value stored_value(Call& call, const onnx::Attribute& attribute) {
  if (attribute.tensors.size() != 1) throw Error("its value must be one tensor");
  return call.builder.constant(attribute.tensors[0]);
}

template <class Number>
Value list_of(const std::vector<Number>& numbers) {
  return constant({std::int64_t(numbers.size())}, numbers);
}

Values literal(Call& call) {
  if (const auto* found = call.attribute("value")) return {stored_value(call, *found)};
  if (const auto* found = call.attribute("value_floats")) return {list_of(found->floats)};
  if (const auto* found = call.attribute("value_ints")) return {list_of(found->integers)};
  if (call.attribute("value_float")) return {scalar(call.real("value_float", 0))};
  if (call.attribute("value_int")) return {constant({}, Shape{call.integer("value_int")})};
  throw Unsupported("a value that is text or sparse");
}

Values constant_of_shape(Call& call) {
  const onnx::Attribute* found = call.attribute("value");
  const Value element = found ? reshape(stored_value(call, *found), {}) : scalar(0);
  return {expand(call.builder, element, call.known_integers(0))};
}

Values shape(Call& call) {
  const Shape& whole = call.input(0).shape;
  const auto rank = static_cast<std::int64_t>(whole.size());
  const auto place = [&](std::int64_t axis) {
    return static_cast<std::size_t>(
        std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const std::size_t first = place(call.integer("start", 0)),
                    last = place(call.integer("end", rank));
  return {list_of(part(whole, first, std::max(first, last)))};
}

Values size(Call& call) { return {constant({}, Shape{std::int64_t(call.input(0).size())})}; }

Values range(Call& call) {
  call.expect("stash_type", 1);
  const Type type = common_type({call.numbers(0), call.numbers(1), call.numbers(2)});
  const auto number = [&](std::size_t index) {
    const Value value = reshape(call.input(index), {});
    if (!value.constant) throw Unsupported("limits computed from the observation");
    if (type == Type::float32) return double{value.constant->floats[0]};
    const auto integer = static_cast<double>(value.constant->integers[0]);
    if (std::abs(integer) > 0x1p50) throw Unsupported("integers beyond 2^50");
    return integer;
  };
  const double start = number(0), limit = number(1), delta = number(2);
  const double count = std::max(std::ceil((limit - start) / delta), 0.0);
  if (delta == 0 || !(count <= limits::computed_elements)) {
    throw Error("its length is undefined, or larger than the limit for a tensor");
  }
  const Shape shape = {static_cast<std::int64_t>(count)};
  Constant numbers;
  for (std::size_t i = 0, size = call.builder.reserve(shape); i < size; ++i) {
    const double element = start + static_cast<double>(i) * delta;
    if (type == Type::float32) numbers.floats.push_back(static_cast<float>(element));
    if (type != Type::float32) numbers.integers.push_back(static_cast<std::int64_t>(element));
  }
  return {{type, shape, std::make_shared<Constant>(std::move(numbers))}};
}

}  // namespace

Operators constant_operators() {
  return {{"Constant", literal},
          {"ConstantOfShape", constant_of_shape},
          {"Range", range},
          {"Shape", shape},
          {"Size", size}};
}

}  // namespace td3::detail::plan
