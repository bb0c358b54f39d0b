// A graph at a batch of one, as fused steps on fixed float buffers. Nothing here depends on the
// processor: a back end packs the weights in its own way.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/kernels.hpp"
#include "onnx/model.hpp"
#include "onnx/signature.hpp"

namespace td3::detail::plan {

using kernels::Op;
using kernels::Reduction;
using BufferId = std::uint32_t;

/// Written by one step, or an input, or a constant. Integers and truth values are floats here too:
/// an integer that a float cannot hold, or one read at a bad index, is NaN, and so a fault.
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
  /// [inputs][outputs], all finite. The steps of a recurrent layer share theirs.
  std::shared_ptr<const std::vector<float>> weights;
  std::vector<float> bias;
  std::optional<Map> activation;
  /// The weights have been rounded to it. In int8 they are whole numbers, which are to be
  /// multiplied by their output's scale.
  kernels::Format format = kernels::Format::float32;
  std::vector<float> scales;
  /// Unless they are empty, input i of row r is the element starts[r] + offsets[i].
  std::vector<std::int32_t> window_starts, window_offsets;
};

/// For each batch, output [rows][columns] = first [rows][inner] * second [inner][columns]
struct Product {
  std::size_t batches, rows, inner, columns;
};

/// Each element of the output comes from the next `size` of the input.
struct Reduce {
  Reduction kind;
  std::size_t size;
};

/// Indexed by Reduction.
inline constexpr const char* reduction_names[] = {"sum", "mean", "product", "max", "min"};

/// Standardises each row of `size` elements.
struct Normalize {
  std::size_t size;
  float epsilon;
};

/// Copies those rows of the first input, [rows][size], that the second one numbers.
struct Lookup {
  std::size_t rows, size;
};

/// Fills the output from front to back with runs from the inputs.
struct Copy {
  using Run = kernels::Run;
  std::vector<Run> runs;

  /// Adds one element to the end of the output.
  void append(std::uint32_t input, std::uint32_t offset);

  /// Calls `visit(input, offset)` for each element of the output.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const Run& run : runs) {
      for (std::int64_t i = 0; i < run.size; ++i) {
        visit(run.input, static_cast<std::uint32_t>(run.offset + i * run.stride));
      }
    }
  }

  /// Whether the output is one unbroken piece of one input.
  bool is_contiguous() const { return runs.size() == 1 && runs[0].stride == 1; }
};

struct Step {
  std::variant<Dense, Map, Copy, Product, Reduce, Normalize, Lookup> work;
  std::vector<BufferId> inputs;
  BufferId output = 0;
  /// Whether its inputs are usually known before the observation is. See find_early_steps().
  bool is_early = false;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// Without memory, the two state buffers have the size zero.
  BufferId observation = 0, state_in = 0, action = 0, state_out = 0;
};

/// The types that an element-wise operator takes and gives.
enum class Kind {
  real,    ///< floats
  number,  ///< floats, or integers
  test,    ///< any one type, giving truth values
  logic,   ///< truth values
  inner,   ///< not lowered from the table: another lowering, or a fusion, makes it
};

/// A row of elementwise.def.
struct OpInfo {
  Op op;
  const char* name;
  std::size_t inputs;
  Kind kind;
  const char* a_name;
  float a_default;
  const char* b_name;
  float b_default;
  const char* expression;
};

inline constexpr OpInfo op_table[] = {
#define TD3_MAP(name, inputs, kind, a_name, a_default, b_name, b_default, ...) \
  {Op::name, #name, inputs, Kind::kind, a_name, a_default, b_name, b_default, #__VA_ARGS__},
#include "kernels/elementwise.def"
#undef TD3_MAP
};

/// Throws td3::Unsupported, naming the operator, or td3::Error for a graph that is invalid.
Plan make_plan(const onnx::Model& model, const onnx::Signature& signature);

/// Merges steps into their neighbours, and drops those that no output needs.
void fuse(Plan& plan);

/// Marks the steps that depend on the memory alone, after it has split each dense layer that takes
/// both memory and observation. It looks past a reset's first step, which may fill a history from
/// the observation, so a mark only holds for as long as the step's inputs turn out the same.
void find_early_steps(Plan& plan);

/// Drops each copy that only cuts out the windows of a dense layer. It must be the last pass.
void read_windows_in_place(Plan& plan);

/// The ONNX operators that a plan can be made of.
std::vector<std::string> operator_names();

/// About how many products and other operations one evaluation takes.
std::size_t work_per_row(const Plan& plan);

/// One line per step, for people.
std::vector<std::string> describe(const Plan& plan);

}  // namespace td3::detail::plan
