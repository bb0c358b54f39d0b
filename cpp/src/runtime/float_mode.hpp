#pragma once

#include <cstdint>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "td3's own sources need -fno-fast-math, or the compiler removes their checks for NaN"
#endif

namespace td3::detail {

/// While it lives, the thread rounds to nearest, traps on nothing, and takes denormals as zero,
/// which some processors would take a hundred cycles over. Then the caller's mode is back.
class FloatMode {
 public:
  /// Code of others, such as a Python back end, is left in the mode that it expects.
  explicit FloatMode(bool wanted = true) noexcept : saved_(read()) {
    changed_ = wanted && (saved_ & control) != ours;
    if (changed_) write((saved_ & ~control) | ours);
  }
  ~FloatMode() {
    if (changed_) write(saved_);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  // The memory clobbers keep loads and stores, and so the arithmetic between them, inside.
#if defined(__x86_64__)
  using Bits = std::uint32_t;
  static constexpr Bits control = 0xFFC0, ours = 0x9FC0;  // MXCSR: FTZ, all masks, DAZ
  static Bits read() noexcept {
    Bits bits;
    asm volatile("stmxcsr %0" : "=m"(bits) : : "memory");
    return bits;
  }
  static void write(Bits bits) noexcept { asm volatile("ldmxcsr %0" : : "m"(bits) : "memory"); }
#elif defined(__aarch64__)
  using Bits = std::uint64_t;
  static constexpr Bits control = 0x1C09F00, ours = 0x1000000;  // FPCR: FZ; rounding, traps
  static Bits read() noexcept {
    Bits bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits) : : "memory");
    return bits;
  }
  static void write(Bits bits) noexcept { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  using Bits = unsigned;
  static constexpr Bits control = 0, ours = 0;
  static Bits read() noexcept { return 0; }
  static void write(Bits) noexcept {}
#endif

  Bits saved_;
  bool changed_;
};

}  // namespace td3::detail
