// What each instruction set provides. This header is compiled with that set's flags, so it must
// hold no inline function: the linker could pick that copy for a processor that lacks the set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace td3::detail::kernels {

enum class Op : std::uint8_t {
#define TD3_MAP(name, ...) name,
#include "kernels/elementwise.def"
#undef TD3_MAP
};

enum class Reduction : std::uint8_t { sum, mean, product, max, min };

/// Floats in the widest vector. Kernels read and write whole vectors, so every buffer is followed
/// by this much slack, whose contents mean nothing.
constexpr std::size_t slack = 16;

/// How a dense layer's weights are stored. weights/formats.hpp has their table.
enum class Format : std::uint8_t { float32, float16, int8 };

/// The bits of a float16.
using Half = std::uint16_t;

/// What the choice of a dense layer's kernels depends on.
struct DenseShape {
  std::size_t rows, inputs, outputs;
  /// Whether its inputs come from a Relu, so that many are zero, and whether it ends in one.
  bool rectified, relu;
  /// Whether its rows are windows of its input. Only float formats take those.
  bool has_windows;
};

struct DenseLayer {
  using Row = void (*)(const DenseLayer&, const float* input, float* output) noexcept;
  using Rows = void (*)(const DenseLayer&, const float* input, float* output,
                        std::size_t rows) noexcept;

  /// The two agree bit for bit. A layer with windows has only the second, for all of them at once.
  Row row;
  Rows rows;
  /// Aligned, and finite. Floats are [panel][input][column], where only the last panel may be
  /// narrower than `panel`; or with `dots`, [vector of inputs][dots][lane]. See also int8.hpp.
  const void* weights;
  const float* bias;
  const std::int32_t *window_starts, *window_offsets;
  std::size_t inputs, outputs;
  /// Outputs, rounded up to whole vectors.
  std::size_t width;
  std::size_t panel, dots;
  Format format;
  /// Whether it ends in a Relu, and whether it leaves out the weights of inputs that are zero.
  bool relu, skips;
};

/// Elements of one input of a copy.
struct Run {
  std::uint32_t input, offset, size;
  /// Zero repeats one element.
  std::int32_t stride;
};

using MapKernel = void (*)(const float* const* inputs, float* output, std::size_t size, float a,
                           float b) noexcept;

struct Kernels {
  const char* name;
  std::size_t lanes;
  /// These choose the kernels and the order of the weights, and leave the pointers to data null.
  DenseLayer (*lay_out_float32)(const DenseShape&) noexcept;
  DenseLayer (*lay_out_float16)(const DenseShape&) noexcept;
  /// Fills the output from front to back.
  void (*copy)(const Run* runs, std::size_t count, const float* const* inputs,
               float* output) noexcept;
  /// output [rows][columns] = left [rows][inner] * right [inner][columns]
  void (*product)(const float* left, const float* right, float* output, std::size_t rows,
                  std::size_t inner, std::size_t columns) noexcept;
  /// One number for each row of `size`.
  void (*reduce)(Reduction, const float* input, float* output, std::size_t rows,
                 std::size_t size) noexcept;
  /// Each row, less its mean, over the root of its variance plus `epsilon`.
  void (*normalize)(const float* input, float* output, std::size_t rows, std::size_t size,
                    float epsilon) noexcept;
  /// Indexed by Op.
  const MapKernel* map;
};

extern const Kernels sse2, avx2, avx512, neon, generic, generic512;

}  // namespace td3::detail::kernels
