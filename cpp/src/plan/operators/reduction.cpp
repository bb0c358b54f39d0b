// Operators that combine the elements along some axes.
#include <cmath>

#include "plan/algebra.hpp"
#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

using Mask = std::vector<bool>;
using Reducer = Value (*)(Builder&, const Value&, const Mask&);

Value drop_axes(Call& call, const Value& reduced, const Mask& mask) {
  if (call.integer("keepdims", 1)) return reduced;
  Shape shape;
  for (std::size_t axis = 0; axis < mask.size(); ++axis) {
    if (!mask[axis]) shape.push_back(reduced.shape[axis]);
  }
  return reshape(reduced, shape);
}

/// `since` is the opset in which the axes became an input.
std::function<Values(Call&)> over_axes(Reducer reducer, std::int64_t since = 18) {
  return [=](Call& call) -> Values {
    const Value& x = call.input(0);
    const Shape axes = call.list("axes", 1, since).value_or(Shape{});
    const bool all = !call.integer("noop_with_empty_axes", 0) && axes.empty();
    const Mask mask = all ? Mask(x.rank(), true) : axis_mask(axes, x.rank());
    return {drop_axes(call, reducer(call.builder, x, mask), mask)};
  };
}

const Value& real(const Value& x) {
  if (x.type != Type::float32) throw Unsupported("the type " + onnx::type_name(x.type));
  return x;
}

Value sum(Builder& builder, const Value& x, const Mask& mask) {
  const Value total = reduce(builder, Reduction::sum, x, mask);
  if (x.type == Type::float32) return total;
  if (x.type == Type::boolean) throw Error("its input must hold numbers");
  // The sum of magnitudes bounds every partial sum, so it tells whether all were exact.
  const Value bound = reduce(builder, Reduction::sum, builder.map({Op::Abs}, {x}), mask);
  return builder.map({Op::Taint}, {total, as_type(builder, bound, x.type)}, x.type);
}

Value product(Builder& builder, const Value& x, const Mask& mask) {
  return as_type(builder, reduce(builder, Reduction::product, x, mask), x.type);
}

template <Reduction kind>
Value extreme(Builder& builder, const Value& x, const Mask& mask) {
  const Value found = reduce(builder, kind, x, mask);
  if (x.type != Type::boolean) return as_type(builder, found, x.type);
  return builder.map({Op::MaxMin}, {found, scalar(0), scalar(1)}, x.type);  // infinite if empty
}

Value mean(Builder& builder, const Value& x, const Mask& mask) {
  return reduce(builder, Reduction::mean, real(x), mask);
}

Value l1(Builder& builder, const Value& x, const Mask& mask) {
  return sum(builder, builder.map({Op::Abs}, {x}, x.type), mask);
}

Value sum_square(Builder& builder, const Value& x, const Mask& mask) {
  return sum(builder, as_type(builder, builder.map({Op::Mul}, {x, x}), x.type), mask);
}

Value l2(Builder& builder, const Value& x, const Mask& mask) {
  return builder.map({Op::Sqrt}, {sum_square(builder, real(x), mask)});
}

Value log_sum(Builder& builder, const Value& x, const Mask& mask) {
  return builder.map({Op::Log}, {sum(builder, real(x), mask)});
}

Value log_sum_exp(Builder& builder, const Value& x, const Mask& mask) {
  // Shifted by the largest element, so that nothing overflows; but never by infinity.
  const Value shift =
      builder.map({Op::MaxMin}, {reduce(builder, Reduction::max, real(x), mask),
                                 scalar(-0x1.fffffep127f), scalar(0x1.fffffep127f)});
  const Value terms = builder.map({Op::Exp}, {builder.map({Op::Sub}, {x, shift})});
  return builder.map({Op::Add}, {log_sum(builder, terms, mask), shift});
}

template <Reduction kind>
Values position_of(Call& call) {
  Builder& builder = call.builder;
  const Value& x = call.numbers(0);
  const std::size_t axis = resolve_axis(call.integer("axis", 0), x.rank());
  const Mask mask = axis_mask({std::int64_t(axis)}, x.rank());
  const bool last = call.integer("select_last_index", 0);
  Shape along(x.rank(), 1);
  along[axis] = x.shape[axis];
  builder.reserve(along);
  const Value found = builder.map({Op::Equal}, {x, reduce(builder, kind, x, mask)});
  // With NaN in a row nothing is found, and the infinity that is left becomes NaN.
  const Value candidates = builder.map(
      {Op::Where},
      {found, constant(along, sequence(x.shape[axis])), scalar(last ? -INFINITY : INFINITY)});
  const Value position = reduce(builder, last ? Reduction::max : Reduction::min, candidates, mask);
  return {drop_axes(call, as_type(builder, position, Type::int64), mask)};
}

template <bool logarithm>
Values softmax(Call& call) {
  Builder& builder = call.builder;
  const Value& x = call.floats(0);
  // Before opset 13, the axes from the given one on counted as one.
  const std::size_t axis = resolve_axis(call.integer("axis", call.opset < 13 ? 1 : -1), x.rank());
  const Mask mask =
      call.opset < 13 ? axes_from(axis, x.rank()) : axis_mask({std::int64_t(axis)}, x.rank());
  const Value shifted = builder.map({Op::Sub}, {x, reduce(builder, Reduction::max, x, mask)});
  const Value terms = builder.map({Op::Exp}, {shifted});
  if (!logarithm) return {builder.map({Op::Div}, {terms, sum(builder, terms, mask)})};
  // The largest term is 1. Summed apart from it, the small ones are not rounded away.
  const Value top = builder.map({Op::Equal}, {shifted, scalar(0)});
  const Value ties = builder.map({Op::Sub}, {sum(builder, top, mask), scalar(1)});
  const Value rest = sum(builder, builder.map({Op::Sub}, {terms, top}), mask);
  const Value total = builder.map({Op::Log1p}, {builder.map({Op::Add}, {rest, ties})});
  return {builder.map({Op::Sub}, {shifted, total})};
}

Values unit_length(Call& call) {
  Builder& builder = call.builder;
  const Value& x = call.floats(0);
  const std::int64_t order = call.integer("p", 2);
  if (order != 1 && order != 2) throw Error("p must be 1 or 2");
  const Value norm =
      (order == 1 ? l1 : l2)(builder, x, axis_mask({call.integer("axis", -1)}, x.rank()));
  const Value empty = builder.map({Op::Equal}, {norm, scalar(0)});
  return {builder.map({Op::Where}, {empty, scalar(0), builder.map({Op::Div}, {x, norm})})};
}

template <Reduction kind>
Values global_pool(Call& call) {
  const Value& x = call.floats(0);
  if (x.rank() < 2) throw Error("its input needs a batch and channels");
  return {reduce(call.builder, kind, x, axes_from(2, x.rank()))};
}

}  // namespace

Operators reduction_operators() {
  return {
      {"ArgMax", position_of<Reduction::max>},
      {"ArgMin", position_of<Reduction::min>},
      {"GlobalAveragePool", global_pool<Reduction::mean>},
      {"GlobalMaxPool", global_pool<Reduction::max>},
      {"LogSoftmax", softmax<true>},
      {"LpNormalization", unit_length},
      {"ReduceL1", over_axes(l1)},
      {"ReduceL2", over_axes(l2)},
      {"ReduceLogSum", over_axes(log_sum)},
      {"ReduceLogSumExp", over_axes(log_sum_exp)},
      {"ReduceMax", over_axes(extreme<Reduction::max>)},
      {"ReduceMean", over_axes(mean)},
      {"ReduceMin", over_axes(extreme<Reduction::min>)},
      {"ReduceProd", over_axes(product)},
      {"ReduceSum", over_axes(sum, 13)},
      {"ReduceSumSquare", over_axes(sum_square)},
      {"Softmax", softmax<false>},
  };
}

}  // namespace td3::detail::plan
