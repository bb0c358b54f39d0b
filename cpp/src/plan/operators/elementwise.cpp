// Operators that treat each element alone: the rows of kernels/elementwise.def.
#include "plan/operators/operator.hpp"

namespace td3::detail::plan {
namespace {

Values from_table(const OpInfo& info, Call& call) {
  const Map function{info.op, call.real(info.a_name, info.a_default),
                     call.real(info.b_name, info.b_default)};
  Values inputs;
  for (std::size_t i = 0; i < info.inputs; ++i) inputs.push_back(call.floats(i));
  return {call.builder.map(function, inputs)};
}

/// For operators that take any number of inputs.
template <Op op>
Values fold(Call& call) {
  Value result = call.floats(0);
  for (std::size_t i = 1; i < call.input_count(); ++i) {
    result = call.builder.map({op}, {result, call.floats(i)});
  }
  return {result};
}

}  // namespace

Operators elementwise_operators() {
  Operators operators = {{"Min", fold<Op::Min>}, {"Max", fold<Op::Max>}};
  for (const OpInfo& info : op_table) {
    if (info.name[0] < 'A' || info.name[0] > 'Z') continue;
    operators.emplace(info.name, [&info](Call& call) { return from_table(info, call); });
  }
  return operators;
}

}  // namespace td3::detail::plan
