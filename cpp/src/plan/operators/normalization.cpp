// Operators that standardise, then scale and shift. They are spelt out here as an exporter would,
// and fusion makes one step of either.
#include "plan/algebra.hpp"
#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

struct Standardised {
  Value result, mean, deviation;
};

Value root(Call& call, const Value& variance) {
  const Value epsilon = scalar(call.real("epsilon", 1e-5f));
  return call.builder.map({Op::Sqrt}, {call.builder.map({Op::Add}, {variance, epsilon})});
}

Value root_mean_square(Call& call, const Value& x, std::size_t first_axis) {
  const Value squares = call.builder.map({Op::Mul}, {x, x});
  return root(call,
              reduce(call.builder, Reduction::mean, squares, axes_from(first_axis, x.rank())));
}

Standardised standardise(Call& call, const Value& x, std::size_t first_axis) {
  Builder& builder = call.builder;
  const Value mean = reduce(builder, Reduction::mean, x, axes_from(first_axis, x.rank()));
  const Value centred = builder.map({Op::Sub}, {x, mean});
  const Value deviation = root_mean_square(call, centred, first_axis);
  return {builder.map({Op::Div}, {centred, deviation}), mean, deviation};
}

/// Applies `op` with an operand that may not enlarge the shape.
Value with(Call& call, Op op, const Value& x, const Value& operand) {
  return call.builder.map({op}, {x, expand(call.builder, operand, x.shape)});
}

/// An input that has one number for each channel of `x`, which is [batch, channels, ...].
Value per_channel(Call& call, std::size_t index, const Value& x) {
  if (x.rank() < 2) throw Error("its input needs a batch and channels");
  return reshape(call.floats(index), Shape{x.shape[1]} + Shape(x.rank() - 2, 1));
}

Value scale_channels(Call& call, const Value& x) {
  return with(call, Op::Add, with(call, Op::Mul, x, per_channel(call, 1, x)),
              per_channel(call, 2, x));
}

Values layer(Call& call) {
  call.expect("stash_type", 1);
  const Value& x = call.floats(0);
  const Standardised found = standardise(call, x, resolve_axis(call.integer("axis", -1), x.rank()));
  Value result = with(call, Op::Mul, found.result, call.floats(1));
  if (call.has_input(2)) result = with(call, Op::Add, result, call.floats(2));
  return {result, found.mean, call.builder.map({Op::Reciprocal}, {found.deviation})};
}

Values rms(Call& call) {
  call.expect("stash_type", 1);
  const Value& x = call.floats(0);
  const Value size = root_mean_square(call, x, resolve_axis(call.integer("axis", -1), x.rank()));
  return {with(call, Op::Mul, with(call, Op::Div, x, size), call.floats(1))};
}

/// The mean is not folded into the shift: with a large mean and a small spread, float32 cancels.
Values batch(Call& call) {
  call.expect("training_mode", 0);
  call.expect("spatial", 1);
  call.attribute("momentum");  // only concerns training
  const Value& x = call.floats(0);
  const Value centred = with(call, Op::Sub, x, per_channel(call, 3, x));
  return {scale_channels(call, with(call, Op::Div, centred, root(call, per_channel(call, 4, x))))};
}

Values instance(Call& call) {
  const Value& x = call.floats(0);
  if (x.rank() < 2) throw Error("its input needs a batch and channels");
  return {scale_channels(call, standardise(call, x, 2).result)};
}

Values group(Call& call) {
  call.expect("stash_type", 1);
  if (call.opset < 21) throw Unsupported("a scale per group, as before opset 21");
  const Value& x = call.floats(0);
  const std::int64_t groups = call.integer("num_groups");
  if (x.rank() < 2 || groups < 1 || x.shape[1] % groups != 0) {
    throw Error("its channels do not divide into its groups");
  }
  const auto size = std::int64_t(element_count(x.shape, 1, x.rank())) / groups;
  const Value grouped = reshape(x, {x.shape[0], groups, size});
  return {scale_channels(call, reshape(standardise(call, grouped, 2).result, x.shape))};
}

}  // namespace

Operators normalization_operators() {
  return {{"BatchNormalization", batch},
          {"GroupNormalization", group},
          {"InstanceNormalization", instance},
          {"LayerNormalization", layer},
          {"RMSNormalization", rms}};
}

}  // namespace td3::detail::plan
