// Matrix products.
#include "plan/algebra.hpp"
#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Values matrix_product(Call& call) { return {matmul(call.builder, call.floats(0), call.floats(1))}; }

Values gemm(Call& call) {
  Builder& builder = call.builder;
  Value a = call.floats(0), b = call.floats(1);
  if ((a.rank() != 2 && call.opset < 29) || b.rank() != 2) {
    throw Error("its first two inputs must be matrices");
  }
  if (call.integer("transA", 0) && a.rank() >= 2) a = transpose(builder, a);
  if (call.integer("transB", 0)) b = transpose(builder, b);
  const Value result =
      builder.map({Op::Mul}, {matmul(builder, a, b), scalar(call.real("alpha", 1))});
  const float beta = call.real("beta", 1);
  if (!call.has_input(2)) return {result};
  const Value c = expand(builder, call.floats(2), result.shape);
  if (beta == 0) return {result};
  return {builder.map({Op::Add}, {result, builder.map({Op::Mul}, {c, scalar(beta)})})};
}

}  // namespace

Operators linear_operators() { return {{"Gemm", gemm}, {"MatMul", matrix_product}}; }

}  // namespace td3::detail::plan
