// Vectors of TD3_LANES floats, in GCC's and Clang's vector extensions. Only for the kernels:
// everything has internal linkage, so that no copy crosses from one instruction set to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/kernels.hpp"

namespace td3::detail::kernels {
namespace {

#define TD3_INLINED __attribute__((always_inline))
#define TD3_INLINE inline TD3_INLINED

// A caller's own flags, such as -march=native, reach the narrower kernels too.
#if (defined(__AVX512F__) && TD3_LANES == 16) || (defined(__F16C__) && TD3_LANES == 8)
#define TD3_AVX
#endif

template <std::size_t... Index, class Body>
TD3_INLINE void operator*(std::index_sequence<Index...>, [[maybe_unused]] Body body) {
  (body(Index), ...);
}

/// A loop that is written out, so that the arrays it indexes stay in registers. GCC's pragma for
/// that slips onto the wrong loop where loops are nested.
#define TD3_EACH(index, count) std::make_index_sequence<count>()* [&](std::size_t index) TD3_INLINED

#define TD3_QUOTE(name) #name
#define TD3_NAME(name) TD3_QUOTE(name)

#if defined(__aarch64__) || TD3_LANES == 16
constexpr std::size_t registers = 32;
#else
constexpr std::size_t registers = 16;
#endif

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

constexpr std::size_t least(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// In one place, so that a compiler fuses the two operations in every kernel or in none.
TD3_INLINE void add_product(Floats& sum, Floats weights, Floats inputs) {
  const Floats before = sum;
  sum = before + weights * inputs;
}

/// A layer's sizes, with no kernels yet.
TD3_INLINE DenseLayer layer_of(const DenseShape& shape) {
  DenseLayer layer = {};
  layer.inputs = shape.inputs;
  layer.outputs = shape.outputs;
  layer.width = (shape.outputs + lanes - 1) / lanes * lanes;
  layer.relu = shape.relu;
  return layer;
}

/// For a kernel that streams through `Bytes` of weights at a time. The processor's own prefetcher
/// does not keep the L1 cache as full. It runs on into the next layer, which lies behind this one.
template <std::size_t Bytes>
TD3_INLINE void prefetch_ahead(const void* weights) {
  constexpr std::size_t line = 64, distance = 1024;
  TD3_EACH(i, (Bytes + line - 1) / line) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(weights) +
                                                     distance + i * line));
  };
}

/// Keeps the compiler from loading it again for each use.
TD3_INLINE Floats in_register(Floats x) {
#ifdef TD3_AVX
  asm("" : "+v"(x));
#endif
  return x;
}

// The few instructions that are named here have no built-in function that the compilers share. A
// set that cannot widen float16 stores those weights as floats.
#if defined(TD3_AVX)
using StoredHalf = Half;
TD3_INLINE Floats load_aligned(const Half* from) {
  typedef Half Halves __attribute__((vector_size(2 * TD3_LANES), may_alias));
  Floats wide;
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Halves*>(from)));
  return wide;
}
#elif defined(__aarch64__) && TD3_LANES == 4
using StoredHalf = Half;
TD3_INLINE Floats load_aligned(const Half* from) {
  typedef Half Halves __attribute__((vector_size(8), may_alias));
  Floats wide;
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*reinterpret_cast<const Halves*>(from)));
  return wide;
}
#else
using StoredHalf = float;
#endif

/// Bit i is set where lane i is not zero. NaN is not zero.
TD3_INLINE unsigned nonzero_bits(Floats x) {
#if defined(TD3_AVX) && TD3_LANES == 16
  constexpr int unequal_or_nan = 4, present_rounding = 4;
  return __builtin_ia32_cmpps512_mask(x, Floats{}, unequal_or_nan, 0xFFFF, present_rounding);
#elif defined(TD3_AVX)
  return static_cast<unsigned>(__builtin_ia32_movmskps256(Floats(x != 0)));
#elif defined(__SSE2__) && TD3_LANES == 4
  return static_cast<unsigned>(__builtin_ia32_movmskps(Floats(x != 0)));
#else
  const Bits set = Bits(x != 0);
  unsigned bits = 0;
  for (std::size_t l = 0; l < lanes; ++l) bits |= set[l] & 1u << l;
  return bits;
#endif
}

/// The first `count` lanes of `x`, and the others of `rest`.
TD3_INLINE Floats first_lanes(Floats x, std::size_t count, Floats rest) {
  static constexpr float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers) < static_cast<float>(count) ? x : rest;
}

template <std::size_t Bit, std::size_t Flip, std::size_t... L>
TD3_INLINE Floats mix(Floats a, Floats b, std::index_sequence<L...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((L & Bit ? lanes : 0) + (L ^ Flip))...);
#else
  return __builtin_shuffle(a, b, Bits{((L & Bit ? lanes : 0) + (L ^ Flip))...});
#endif
}

/// Lane l is lane l ^ Flip of `b` where l has `Bit` set, and otherwise of `a`.
template <std::size_t Bit, std::size_t Flip>
TD3_INLINE Floats mix(Floats a, Floats b) {
  return mix<Bit, Flip>(a, b, std::make_index_sequence<lanes>());
}

/// Combines what `term` makes of each element. `neutral` stands in for the lanes past the end.
template <class Term, class Combine>
TD3_INLINE float fold(const float* row, std::size_t size, float neutral, Term term,
                      Combine combine) {
  Floats all = splat(neutral);
  std::size_t i = 0;
  for (; i + lanes <= size; i += lanes) all = combine(all, term(load(row + i)));
  all = combine(all, first_lanes(term(load(row + i)), size - i, splat(neutral)));
  if constexpr (lanes > 8) all = combine(all, mix<0, 8 % lanes>(all, all));
  if constexpr (lanes > 4) all = combine(all, mix<0, 4 % lanes>(all, all));
  all = combine(all, mix<0, 2>(all, all));
  all = combine(all, mix<0, 1>(all, all));
  return all[0];
}

// Each comparison is false for NaN, and then picks the operand that may be NaN.
#ifdef TD3_AVX
TD3_INLINE Floats at_least(Floats x, float low) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(splat(low)));
  return x;
}
TD3_INLINE Floats at_most(Floats x, float high) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(splat(high)));
  return x;
}
#else
TD3_INLINE Floats at_least(Floats x, float low) { return x < low ? splat(low) : x; }
TD3_INLINE Floats at_most(Floats x, float high) { return x > high ? splat(high) : x; }
#endif
TD3_INLINE Floats relu(Floats x) { return at_least(x, 0); }
TD3_INLINE Floats min(Floats x, Floats y) { return ((x < y) | (x != x)) ? x : y; }
TD3_INLINE Floats max(Floats x, Floats y) { return ((x > y) | (x != x)) ? x : y; }
TD3_INLINE Floats clamp(Floats x, float low, float high) { return at_most(at_least(x, low), high); }

TD3_INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7FFFFFFFu); }
TD3_INLINE Floats copy_sign(Floats magnitude, Floats sign) {
  return Floats(Bits(magnitude) | (Bits(sign) & 0x80000000u));
}

/// To the nearest whole number; a half goes to the even one.
TD3_INLINE Floats rint(Floats x) {
  return abs(x) < 0x1p23f ? copy_sign(abs((abs(x) + 0x1p23f) - 0x1p23f), x) : x;
}
TD3_INLINE Floats floor(Floats x) { return rint(x) > x ? rint(x) - 1 : rint(x); }
TD3_INLINE Floats trunc(Floats x) { return copy_sign(floor(abs(x)), x); }

/// The coefficients start with the constant.
template <class... Rest>
TD3_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

/// e^x = 2^exponent * (1 + fraction)
struct Exponential {
  Bits exponent;
  Floats fraction;
};

/// For exponents from -126 to 127.
TD3_INLINE Floats power_of_two(Bits exponent) { return Floats((exponent + 127u) << 23); }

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
  return {Bits(shifted) - Bits(splat(shift)), r + r2 * (low + r2 * (middle + r2 * high))};
}

/// The power is applied in halves, so that the result overflows and underflows where e^x does.
TD3_INLINE Floats exp(Floats x) {
  const Exponential e = exponential(clamp(x, -105, 89));
  const Bits half = Bits(Integers(e.exponent) >> 1);
  return (1 + e.fraction) * power_of_two(half) * power_of_two(e.exponent - half);
}

/// Accurate near zero, where e^x - 1 would cancel. Saturates above 88.
TD3_INLINE Floats expm1(Floats x) {
  const Exponential e = exponential(clamp(x, -30, 88));
  const Floats power = power_of_two(e.exponent);
  return power * e.fraction + (power - 1);
}

TD3_INLINE Floats tanh(Floats x) {
  const Floats e = expm1(-2 * abs(x));
  return copy_sign(abs(e / (e + 2)), x);
}

TD3_INLINE Floats sigmoid(Floats x) {
  const Exponential e = exponential(clamp(-x, -30, 87));
  const Floats power = power_of_two(e.exponent);
  return x < -87 ? Floats{} : 1 / (power * e.fraction + (power + 1));
}

/// ln(1 + u) is 2 atanh(s) for s = u / (2 + u), whose series is short for u up to 1.
TD3_INLINE Floats softplus(Floats x) {
  const Floats u = exp(-abs(x)), s = u / (2 + u);
  return relu(x) + s * polynomial(s * s, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

/// The polynomial is fitted to erfc(z) e^(z^2) / t for z up to 9.4, within 7e-8 of its value.
TD3_INLINE Floats erfc(Floats x) {
  const Floats z = clamp(abs(x), 0, 11), t = 1 / (1 + 0.5f * z);
  const Floats tail =
      exp(-z * z) * t *
      polynomial(t - 0.5f, 0.51079136f, 0.68716085f, 0.5589427f, 0.14575122f, -0.17200767f,
                 -0.10312056f, 0.09722798f, 0.04762997f, -0.067465246f, 0.009630727f);
  return x < 0 ? 2 - tail : tail;
}

/// Near zero, 1 - erfc(x) would cancel, so there it is the Taylor series.
TD3_INLINE Floats erf(Floats x) {
  const Floats series =
      polynomial(x * x, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f, 1 / 9360.f);
  return abs(x) < 0.6f ? 1.12837917f * x * series : copy_sign(abs(1 - erfc(abs(x))), x);
}

// Policies apply these to a few elements at most, so they go lane by lane through the C library.
#define TD3_BY_LANE(name, ...)                                                       \
  TD3_INLINE Floats name(Floats x, [[maybe_unused]] Floats y = Floats{}) {           \
    for (std::size_t i = 0; i < lanes; ++i) x[i] = __builtin_##name##f(__VA_ARGS__); \
    return x;                                                                        \
  }
TD3_BY_LANE(sqrt, x[i])
TD3_BY_LANE(log, x[i])
TD3_BY_LANE(log1p, x[i])
TD3_BY_LANE(sin, x[i])
TD3_BY_LANE(cos, x[i])
TD3_BY_LANE(tan, x[i])
TD3_BY_LANE(asin, x[i])
TD3_BY_LANE(acos, x[i])
TD3_BY_LANE(atan, x[i])
TD3_BY_LANE(sinh, x[i])
TD3_BY_LANE(cosh, x[i])
TD3_BY_LANE(asinh, x[i])
TD3_BY_LANE(acosh, x[i])
TD3_BY_LANE(atanh, x[i])
TD3_BY_LANE(pow, x[i], y[i])
TD3_BY_LANE(fmod, x[i], y[i])
#undef TD3_BY_LANE

/// The remainder with the sign of y.
TD3_INLINE Floats modulo(Floats x, Floats y) {
  const Floats rest = fmod(x, y);
  return ((rest != 0) & ((rest < 0) != (y < 0))) ? rest + y : rest;
}

}  // namespace
}  // namespace td3::detail::kernels
