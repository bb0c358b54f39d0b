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

/// Vectors of outputs that a dense kernel keeps in registers.
constexpr std::size_t panel_vectors = 8;

struct DenseLayer {
  /// [panel][input][column], aligned. Only the last panel may be narrower than `panel`.
  const float* weights;
  const float* bias;
  std::size_t inputs;
  /// Outputs, rounded up to whole vectors.
  std::size_t width;
  std::size_t panel;
  bool relu;
};

/// `active` is scratch for inputs + slack indices.
using DenseKernel = void (*)(const DenseLayer&, const float* input, float* output,
                             std::uint32_t* active) noexcept;
using MapKernel = void (*)(const float* const* inputs, float* output, std::size_t size, float a,
                           float b) noexcept;

struct Kernels {
  const char* name;
  std::size_t lanes;
  /// Takes panels of `panel_vectors`.
  DenseKernel dense;
  /// Reads only the weights of inputs that are not zero. Takes one panel of the whole width.
  DenseKernel sparse;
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
