// Matrix products.
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Value product(Builder& builder, const Value& a, const Value& b) {
  if (!b.constant) throw Unsupported("weights that are not constant");
  if (b.rank() == 2) return builder.dense(a, b);
  if (b.rank() != 1) throw Unsupported("weights of the shape " + to_string(b.shape));
  const Value column = builder.dense(a, builder.reshape(b, {b.shape[0], 1}));
  return builder.reshape(column, Shape(column.shape.begin(), column.shape.end() - 1));
}

Value scaled(Builder& builder, const Value& value, float factor) {
  return factor == 1 ? value : builder.map({Op::Mul}, {value, builder.constant({}, {factor})});
}

Values matmul(Call& call) { return {product(call.builder, call.floats(0), call.floats(1))}; }

Values gemm(Call& call) {
  Builder& builder = call.builder;
  Value a = call.floats(0), b = call.floats(1);
  if (a.rank() != 2 || b.rank() != 2) throw Error("its first two inputs must be matrices");
  if (call.integer("transA", 0)) a = builder.transpose(a);
  if (call.integer("transB", 0)) b = builder.transpose(b);
  const Value result = scaled(builder, product(builder, a, b), call.real("alpha", 1));
  const float beta = call.real("beta", 1);
  if (!call.has_input(2)) return {result};
  const Value c = builder.expand(call.floats(2), result.shape);
  return {beta == 0 ? result : builder.map({Op::Add}, {result, scaled(builder, c, beta)})};
}

}  // namespace

Operators linear_operators() { return {{"Gemm", gemm}, {"MatMul", matmul}}; }

}  // namespace td3::detail::plan
