#include "floats.hpp"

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
  // Magnitudes are ordered as their bits are, and compilers vectorise a maximum of integers.
  std::int32_t most = 0;
  for (std::size_t i = 0; i < size; ++i) {
    std::int32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    bits &= 0x7FFFFFFF;
    most = bits > most ? bits : most;
  }
  float magnitude;
  std::memcpy(&magnitude, &most, sizeof magnitude);
  return magnitude;
}

}  // namespace td3::detail
