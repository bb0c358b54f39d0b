// Operators that treat each element alone: the rows of kernels/elementwise.def, and those that
// choose between rows.
#include <algorithm>
#include <cmath>
#include <limits>

#include "plan/algebra.hpp"
#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::plan {
namespace {

/// A test of integers keeps the NaN that marks a bad one. A test of floats follows IEEE 754.
Value test(Builder& builder, Op op, const Values& inputs) {
  Value result = builder.map({op}, inputs, Type::boolean);
  for (const Value& input : inputs) {
    if (input.type == Type::float32 || input.constant) continue;
    result = builder.map({Op::Taint}, {result, input}, Type::boolean);
  }
  return result;
}

Values from_table(const OpInfo& info, Call& call) {
  Builder& builder = call.builder;
  const Map function{info.op, call.real(info.a_name, info.a_default),
                     call.real(info.b_name, info.b_default)};
  Values inputs;
  for (std::size_t i = 0; i < info.inputs; ++i) {
    inputs.push_back(info.kind == Kind::real     ? call.floats(i)
                     : info.kind == Kind::number ? call.numbers(i)
                                                 : call.input(i));
  }
  const Type type = common_type(inputs);
  if (info.kind == Kind::test) return {test(builder, info.op, inputs)};
  if (info.kind != Kind::logic) return {as_type(builder, builder.map(function, inputs), type)};
  if (type != Type::boolean) throw Error("its inputs must be truth values");
  return {builder.map(function, inputs, type)};
}

Value combine(Builder& builder, Op op, const Value& x, const Value& y) {
  return as_type(builder, builder.map({op}, {x, y}), common_type({x, y}));
}

/// For operators that take any number of inputs.
template <Op op>
Values fold(Call& call) {
  Value result = call.numbers(0);
  for (std::size_t i = 1; i < call.input_count(); ++i) {
    result = combine(call.builder, op, result, call.numbers(i));
  }
  return {result};
}

Values mean(Call& call) {
  call.floats(0);
  const Value count = scalar(static_cast<float>(call.input_count()));
  return {call.builder.map({Op::Div}, {fold<Op::Add>(call)[0], count})};
}

Values divide(Call& call) {
  Builder& builder = call.builder;
  Value x = call.numbers(0);
  const Value& y = call.numbers(1);
  // Without its remainder, an integer divides exactly.
  if (x.type != Type::float32) x = combine(builder, Op::Sub, x, combine(builder, Op::Fmod, x, y));
  return {combine(builder, Op::Div, x, y)};
}

Values modulo(Call& call) {
  const Op op = call.integer("fmod", 0) ? Op::Fmod : Op::Mod;
  return {combine(call.builder, op, call.numbers(0), call.numbers(1))};
}

Values power(Call& call) {
  Builder& builder = call.builder;
  const Value &x = call.numbers(0), &y = call.numbers(1);
  if (x.type == Type::float32 && y.constant && y.size() == 1) {
    const Constant& known = *y.constant;
    const float n = known.floats.empty() ? static_cast<float>(known.integers[0]) : known.floats[0];
    const Value base = expand(builder, x, broadcast(x.shape, y.shape));
    if (n == 1) return {base};
    if (n == 2) return {builder.map({Op::Mul}, {base, base})};
    if (n == 3) return {builder.map({Op::Mul}, {builder.map({Op::Mul}, {base, base}), base})};
  }
  return {as_type(builder, builder.map({Op::Pow}, {x, y}), x.type)};
}

Values clip(Call& call) {
  Value result = call.numbers(0);
  const auto apply = [&](Op op, const char* name, std::size_t index) {
    if (call.opset < 11 ? !call.attribute(name) : !call.has_input(index)) return;
    Value bound = call.opset < 11 ? scalar(call.real(name, 0)) : reshape(call.numbers(index), {});
    if (bound.constant && bound.type != Type::float32) {
      // Exporters write an open end as the type's extreme, which no exact integer reaches.
      const std::int64_t limit = bound.constant->integers[0];
      if (op == Op::Max ? limit <= -exact_integers : limit >= exact_integers) return;
    }
    result = combine(call.builder, op, result, bound);
  };
  apply(Op::Max, "min", 1);
  apply(Op::Min, "max", 2);
  return {result};
}

Values where(Call& call) {
  const Value &condition = call.input(0), &x = call.input(1), &y = call.input(2);
  if (condition.type != Type::boolean) throw Error("its condition must be truth values");
  return {call.builder.map({Op::Where}, {condition, x, y}, common_type({x, y}))};
}

Values is_infinite(Call& call) {
  const auto equals = [&](const char* wanted, float infinity) {
    const float number = call.integer(wanted, 1) ? infinity : NAN;
    return test(call.builder, Op::Equal, {call.floats(0), scalar(number)});
  };
  const Values sides = {equals("detect_negative", -INFINITY), equals("detect_positive", INFINITY)};
  return {call.builder.map({Op::Or}, sides, Type::boolean)};
}

Values gelu(Call& call) {
  const std::string form = call.text("approximate", "none");
  if (form != "none" && form != "tanh") throw Unsupported("approximate = " + quote(form));
  return {call.builder.map({form == "none" ? Op::Gelu : Op::GeluTanh}, {call.floats(0)})};
}

Value convert_integers(Builder& builder, const Value& known, Type to) {
  builder.spend(known.size());
  std::vector<std::int64_t> integers = known.constant->integers;
  if (to == Type::float32) {
    std::vector<float> floats;
    for (const std::int64_t integer : integers) floats.push_back(static_cast<float>(integer));
    return constant(known.shape, std::move(floats));
  }
  for (std::int64_t& integer : integers) {
    if (to == Type::int32) integer = static_cast<std::int32_t>(integer);
    if (to == Type::boolean) integer = integer != 0;
  }
  return constant(known.shape, std::move(integers), to);
}

Values convert(Call& call, Type to) {
  Builder& builder = call.builder;
  // These only concern float8 types, which are refused below.
  call.attribute("saturate");
  call.attribute("round_mode");
  if (to != Type::float32 && to != Type::int32 && to != Type::int64 && to != Type::boolean) {
    throw Unsupported("the type " + onnx::type_name(to));
  }
  Value x = call.input(0);
  if (x.type == to) return {x};
  if (x.constant && x.type != Type::float32) return {convert_integers(builder, x, to)};
  if (to == Type::boolean) {
    return {builder.map({Op::Not}, {test(builder, Op::Equal, {x, scalar(0)})}, to)};
  }
  if (x.type == Type::float32) return {as_type(builder, x, to)};
  x.type = to;
  return {x};
}

Values cast(Call& call) {
  const std::int64_t to = call.integer("to");
  return convert(call, static_cast<Type>(std::clamp<std::int64_t>(to, 0, 1000)));
}

}  // namespace

Operators elementwise_operators() {
  Operators operators = {
      {"Cast", cast},
      {"CastLike", [](Call& call) { return convert(call, call.input(1).type); }},
      {"Clip", clip},
      {"Div", divide},
      {"Gelu", gelu},
      {"IsInf", is_infinite},
      {"Max", fold<Op::Max>},
      {"Mean", mean},
      {"Min", fold<Op::Min>},
      {"Mod", modulo},
      {"Pow", power},
      {"Sum", fold<Op::Add>},
      {"Where", where},
  };
  for (const OpInfo& info : op_table) {
    if (info.kind == Kind::inner) continue;
    operators.emplace(info.name, [&info](Call& call) { return from_table(info, call); });
  }
  return operators;
}

}  // namespace td3::detail::plan
