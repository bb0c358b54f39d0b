// Short loops over floats, for a step. At an action's size, a call of memcpy takes longer than the
// copy, and the masked store that it ends in holds up the next load.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace td3::detail {

typedef float FourFloats __attribute__((vector_size(16), aligned(4)));

inline FourFloats four_at(const float* values) noexcept {
  return *reinterpret_cast<const FourFloats*>(values);
}

/// The two must not overlap.
inline void copy_floats(float* to, const float* from, std::size_t size) noexcept {
  if (size > 64) {
    std::memcpy(to, from, size * sizeof(float));
    return;
  }
  std::size_t i = 0;
  for (; i + 4 <= size; i += 4) {
    *reinterpret_cast<FourFloats*>(to + i) = four_at(from + i);
    asm("");  // or the compiler makes a memcpy of the loop
  }
  if (size & 2) std::memcpy(to + i, from + i, 2 * sizeof(float));
  if (size & 1) to[size - 1] = from[size - 1];
}

/// The first element that is NaN or infinite, or -1. It reads bits, which no compiler flag weakens.
std::int32_t first_non_finite(const float* values, std::size_t size) noexcept;

/// Of finite numbers.
float largest_magnitude(const float* values, std::size_t size) noexcept;

/// False for NaN.
inline bool all_within(const float* values, const float* low, const float* high,
                       std::size_t size) noexcept {
  typedef std::int32_t FourTruths __attribute__((vector_size(16)));
  FourTruths four = ~FourTruths{};
  std::size_t i = 0;
  for (; i + 4 <= size; i += 4) {
    const FourFloats x = four_at(values + i);
    four &= (x >= four_at(low + i)) & (x <= four_at(high + i));
  }
  std::uint64_t halves[2];
  std::memcpy(halves, &four, sizeof halves);
  bool all = (halves[0] & halves[1]) == ~std::uint64_t{0};
  for (std::size_t rest = size & 3; rest > 0; --rest, ++i) {
    all &= (values[i] >= low[i]) & (values[i] <= high[i]);
  }
  return all;
}

}  // namespace td3::detail
