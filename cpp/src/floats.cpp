#include "floats.hpp"

#include <algorithm>
#include <cmath>

namespace td3::detail {

std::int32_t first_non_finite(const float* values, std::size_t size) noexcept {
  const auto is_bad = [values](std::size_t i) {
    constexpr std::uint32_t exponent = 0x7F800000;
    std::uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    return (bits & exponent) == exponent;
  };
  // The usual case, no match, is one pass without branches, which compilers vectorise.
  int any = 0;
  for (std::size_t i = 0; i < size; ++i) any |= is_bad(i);
  if (!any) return -1;
  std::size_t i = 0;
  while (i + 1 < size && !is_bad(i)) ++i;
  return static_cast<std::int32_t>(i);
}

float largest_magnitude(const float* values, std::size_t size) noexcept {
  typedef std::int32_t FourBits __attribute__((vector_size(16)));
  FourFloats most[4] = {};  // several, so that no maximum waits for the last
  std::size_t i = 0;
  for (; i + 16 <= size; i += 16) {
    for (std::size_t k = 0; k < 4; ++k) {
      const auto magnitude = FourFloats(FourBits(four_at(values + i + 4 * k)) & 0x7FFFFFFF);
      most[k] = most[k] > magnitude ? most[k] : magnitude;
    }
  }
  for (std::size_t k = 1; k < 4; ++k) most[0] = most[0] > most[k] ? most[0] : most[k];
  float largest = std::max({most[0][0], most[0][1], most[0][2], most[0][3]});
  for (; i < size; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

}  // namespace td3::detail
