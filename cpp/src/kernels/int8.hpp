// Dense layers with int8 weights. Like kernels.hpp, this must hold no inline function.
//
// The inputs are quantised as they come, so no calibration is needed: each block of them is scaled
// to whole numbers of 14 bits. Those are multiplied as two digits of 7 bits, which no instruction
// set saturates on. The second product is nearly free, since a step waits for its weights, and it
// leaves the weights' rounding as the only error that counts.
//
// Packed weights are [block][panel], where only the last of each may be short. A panel has an int32
// for each column that takes int8_zero off again, then a float for each that is its scale, and then
// the bytes [group of four inputs][column][input].
#pragma once

#include "kernels/kernels.hpp"

namespace td3::detail::kernels {

/// Inputs that share a scale. The sum of their products fits an int32.
constexpr std::size_t int8_block = 1024;
/// The largest input of a block becomes ±int8_most. Adding int8_zero makes all of them positive.
constexpr std::int32_t int8_most = 8191, int8_zero = 8192;

/// Integer instructions come and go apart from the float ones, so these are sets of their own.
struct Int8Kernels {
  const char* name;
  DenseLayer (*lay_out)(const DenseShape&) noexcept;
};

extern const Int8Kernels int8_avx512_vnni, int8_avx2, int8_neon_dot, int8_neon, int8_portable;

}  // namespace td3::detail::kernels
