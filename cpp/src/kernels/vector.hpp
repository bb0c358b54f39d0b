// Vectors of TD3_LANES floats, in GCC's and Clang's vector extensions. Only for kernels.cpp:
// everything has internal linkage, so that no copy crosses from one instruction set to another.
#pragma once

#include <cstddef>
#include <cstdint>

namespace td3::detail::kernels {
namespace {

#define TD3_INLINE inline __attribute__((always_inline))

constexpr std::size_t lanes = TD3_LANES;
typedef float Floats __attribute__((vector_size(4 * TD3_LANES)));
typedef std::int32_t Integers __attribute__((vector_size(4 * TD3_LANES)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * TD3_LANES)));
typedef float UnalignedFloats __attribute__((vector_size(4 * TD3_LANES), aligned(4)));

TD3_INLINE Floats load(const float* from) {
  return *reinterpret_cast<const UnalignedFloats*>(from);
}
TD3_INLINE Floats load_aligned(const float* from) { return *reinterpret_cast<const Floats*>(from); }
TD3_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }
TD3_INLINE Floats splat(float x) { return x - Floats{}; }

// Each comparison is false for NaN, and then picks the operand that may be NaN.
TD3_INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }
TD3_INLINE Floats min(Floats x, Floats y) { return (x < y) | (x != x) ? x : y; }
TD3_INLINE Floats max(Floats x, Floats y) { return (x > y) | (x != x) ? x : y; }
TD3_INLINE Floats clamp(Floats x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

TD3_INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7FFFFFFFu); }
TD3_INLINE Floats copy_sign(Floats magnitude, Floats sign) {
  return Floats(Bits(magnitude) | (Bits(sign) & 0x80000000u));
}

/// e^x = power * (1 + fraction), for x from -87 to 88.
struct Exponential {
  Floats power, fraction;
};

TD3_INLINE Exponential exponential(Floats x) {
  constexpr float shift = 0x1.8p23f;  // adding it rounds to a whole number, held in the low bits
  const Floats shifted = x * 1.44269504f + shift;
  const Floats n = shifted - shift;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Floats r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;
  const Floats r2 = r * r;
  const Floats low = 1 / 2.f + r * (1 / 6.f);
  const Floats middle = 1 / 24.f + r * (1 / 120.f);
  const Floats high = 1 / 720.f + r * (1 / 5040.f);
  return {Floats((Bits(shifted) + 127u) << 23), r + r2 * (low + r2 * (middle + r2 * high))};
}

/// Accurate near zero, where e^x - 1 would cancel. Saturates above 88.
TD3_INLINE Floats expm1(Floats x) {
  const Exponential e = exponential(clamp(x, -30, 88));
  return e.power * e.fraction + (e.power - 1);
}

TD3_INLINE Floats tanh(Floats x) {
  const Floats e = expm1(-2 * abs(x));
  return copy_sign(abs(e / (e + 2)), x);
}

TD3_INLINE Floats sigmoid(Floats x) {
  const Exponential e = exponential(clamp(-x, -30, 87));
  return x < -87 ? Floats{} : 1 / (e.power * e.fraction + (e.power + 1));
}

}  // namespace
}  // namespace td3::detail::kernels
