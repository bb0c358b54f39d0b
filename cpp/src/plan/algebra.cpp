#include "plan/algebra.hpp"

#include <utility>

#include "limits.hpp"
#include "plan/layout.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Shape batch_of(const Value& matrices) { return part(matrices.shape, 0, matrices.rank() - 2); }
Shape matrix_of(const Value& matrices) {
  return part(matrices.shape, matrices.rank() - 2, matrices.rank());
}

bool is_weights(const Value& value, const Value& other) {
  return value.constant && !other.constant && value.size() > 0 &&
         element_count(batch_of(value)) == 1;
}

/// Of values with at least two axes. The result is left to be reshaped.
Value multiply(Builder& builder, const Value& a, const Value& b, const Shape& batch) {
  if (is_weights(b, a)) return builder.dense(a, reshape(b, matrix_of(b)));
  if (is_weights(a, b)) {
    const Value weights = transpose(builder, reshape(a, matrix_of(a)));
    return transpose(builder, builder.dense(transpose(builder, b), weights));
  }
  const Shape left = matrix_of(a), right = matrix_of(b), shape = batch + Shape{left[0], right[1]};
  const Product product{element_count(batch), std::size_t(left[0]), std::size_t(left[1]),
                        std::size_t(right[1])};
  builder.spend(element_count(shape) * product.inner / limits::products_per_work);
  return builder.add_step(
      product, {expand(builder, a, batch + left), expand(builder, b, batch + right)}, shape);
}

}  // namespace

Value matmul(Builder& builder, Value a, Value b) {
  const bool row = a.rank() == 1, column = b.rank() == 1;
  if (a.rank() == 0 || b.rank() == 0 || a.shape.back() != b.shape[column ? 0 : b.rank() - 2]) {
    throw Error("the shapes " + to_string(a.shape) + " and " + to_string(b.shape) +
                " cannot be multiplied");
  }
  if (row) a.shape = {1, a.shape[0]};
  if (column) b.shape = {b.shape[0], 1};
  const Shape batch = broadcast(batch_of(a), batch_of(b));
  Shape shape = batch;
  if (!row) shape.push_back(matrix_of(a)[0]);
  if (!column) shape.push_back(b.shape.back());
  return reshape(multiply(builder, a, b, batch), shape);
}

Value reduce(Builder& builder, Reduction kind, const Value& value, const std::vector<bool>& mask) {
  Shape kept, reduced, shape = value.shape;
  std::size_t size = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    (mask[axis] ? reduced : kept).push_back(std::int64_t(axis));
    if (mask[axis]) size *= static_cast<std::size_t>(std::exchange(shape[axis], 1));
  }
  if (size == 1 && value.type == Type::float32) return value;
  return builder.add_step(Reduce{kind, size}, {transpose(builder, value, kept + reduced)}, shape);
}

std::vector<bool> axes_from(std::size_t first, std::size_t rank) {
  std::vector<bool> mask(first, false);
  mask.resize(rank, true);
  return mask;
}

Value as_type(Builder& builder, const Value& floats, Type type) {
  return type == Type::float32 ? floats : builder.map({Op::Whole}, {floats}, type);
}

}  // namespace td3::detail::plan
