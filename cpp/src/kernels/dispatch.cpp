#include "kernels/dispatch.hpp"

#if defined(TD3_HAS_sse2)
#include <cpuid.h>
#elif defined(TD3_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "td3/error.hpp"
#include "td3/policy.hpp"
#include "text.hpp"

namespace td3 {
namespace detail::kernels {
namespace {

#if defined(TD3_HAS_sse2)
struct Processor {
  bool has_f16c, is_zen4;
};

/// Asked once: in a virtual machine the question is slow.
const Processor& processor() {
  static const Processor found = [] {
    unsigned signature = 0, unused, features = 0;
    __get_cpuid(1, &signature, &unused, &features, &unused);
    const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    return Processor{(features & bit_F16C) != 0, __builtin_cpu_is("amd") && family == 0x19};
  }();
  return found;
}
#endif

std::vector<const Kernels*> available() {
  std::vector<const Kernels*> sets;
#if defined(TD3_HAS_sse2)
  // These also ask whether the operating system saves the wider registers.
  __builtin_cpu_init();
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && processor().has_f16c;
  if (has_avx2 && __builtin_cpu_supports("avx512f")) sets.push_back(&avx512);
  if (has_avx2) sets.push_back(&avx2);
#endif
  sets.push_back(&baseline());
#if defined(TD3_HAS_generic512)
  sets.push_back(&generic512);
#endif
  return sets;
}

}  // namespace

const Kernels& baseline() {
#if defined(TD3_HAS_sse2)
  return sse2;
#elif defined(TD3_HAS_neon)
  return neon;
#else
  return generic;
#endif
}

const Kernels& choose(std::string_view name, [[maybe_unused]] Format format) {
  std::string names;
  for (const Kernels* set : available()) {
#if defined(TD3_HAS_sse2)
    // Zen 4 widens float16 at half the rate in 512 bits.
    if (name.empty() && format == Format::float16 && set == &avx512 && processor().is_zen4)
      continue;
#endif
    if (name.empty() || name == set->name) return *set;
    names += join(names.empty() ? "" : ", ", set->name);
  }
  throw Error("the instruction set " + quote(name) + " cannot run here; choose from " + names);
}

std::vector<const Int8Kernels*> int8_for([[maybe_unused]] const Kernels& set) {
  std::vector<const Int8Kernels*> sets;
#if defined(TD3_HAS_sse2)
  if (&set == &avx512 && __builtin_cpu_supports("avx512vnni")) sets.push_back(&int8_avx512_vnni);
  if (&set == &avx512 || &set == &avx2) sets.push_back(&int8_avx2);
#elif defined(TD3_HAS_neon)
#ifdef HWCAP_ASIMDDP
  if (&set == &neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) sets.push_back(&int8_neon_dot);
#endif
  if (&set == &neon) sets.push_back(&int8_neon);
#endif
  sets.push_back(&int8_portable);
  return sets;
}

}  // namespace detail::kernels

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto* set : detail::kernels::available()) names.emplace_back(set->name);
  return names;
}

}  // namespace td3
