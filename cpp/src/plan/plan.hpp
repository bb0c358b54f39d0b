// A graph at a batch of one, as fused steps on fixed float buffers. Nothing here depends on the
// processor: a back end packs the weights in its own way.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/kernels.hpp"
#include "onnx/model.hpp"
#include "onnx/signature.hpp"

namespace td3::detail::plan {

using kernels::Op;
using BufferId = std::uint32_t;

/// Written by one step, or an input, or a constant.
struct Buffer {
  std::size_t size = 0;
  std::vector<float> constant;
};

/// An element-wise function of inputs that all have the output's size.
struct Map {
  Op op;
  float a = 0, b = 0;
};

/// output [rows][outputs] = activation(input [rows][inputs] * weights + bias)
struct Dense {
  std::size_t rows = 1, inputs = 0, outputs = 0;
  /// [inputs][outputs], all finite.
  std::vector<float> weights;
  std::vector<float> bias;
  std::optional<Map> activation;
};

/// Fills the output from front to back with runs from the inputs.
struct Copy {
  struct Run {
    std::uint32_t input, offset, size;
  };
  std::vector<Run> runs;
};

struct Step {
  std::variant<Dense, Map, Copy> work;
  std::vector<BufferId> inputs;
  BufferId output = 0;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// Without memory, the two state buffers have the size zero.
  BufferId observation = 0, state_in = 0, action = 0, state_out = 0;
};

/// A row of elementwise.def.
struct OpInfo {
  Op op;
  const char* name;
  std::size_t inputs;
  const char* a_name;
  float a_default;
  const char* b_name;
  float b_default;
};

inline constexpr OpInfo op_table[] = {
#define TD3_MAP(name, inputs, a_name, a_default, b_name, b_default, ...) \
  {Op::name, #name, inputs, a_name, a_default, b_name, b_default},
#include "kernels/elementwise.def"
#undef TD3_MAP
};

/// Throws td3::Unsupported, naming the operator, or td3::Error for a graph that is invalid.
Plan make_plan(const onnx::Model& model, const onnx::Signature& signature);

/// Merges steps into their neighbours, and drops those that no output needs.
void fuse(Plan& plan);

/// One line per step, for people.
std::vector<std::string> describe(const Plan& plan);

}  // namespace td3::detail::plan
