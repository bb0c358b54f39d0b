// td3's C++ interface passes the standard library's containers and strings, whose layout some flags
// change. So a program and the td3 that it links must agree on those flags. <td3/td3.h> need not.
#pragma once

#include <string>  // any header of the standard library defines its macros

#include "td3/library_abi.hpp"

// An install records how its library was built, so that the compiler can explain a mismatch.
#ifdef TD3_LIBRARY_LIBCXX
// clang-format off
#if defined(_LIBCPP_VERSION) != TD3_LIBRARY_LIBCXX
#error "This program and the installed td3 differ in -stdlib=libc++. Build td3 from source with your flags (add_subdirectory or FetchContent), or use its C interface, <td3/td3.h>"
#elif defined(__GLIBCXX__) && defined(_GLIBCXX_DEBUG) != TD3_LIBRARY_GLIBCXX_DEBUG
#error "This program and the installed td3 differ in -D_GLIBCXX_DEBUG, which changes std::vector. Use -D_GLIBCXX_ASSERTIONS instead, build td3 from source with your flags (add_subdirectory or FetchContent), or use its C interface, <td3/td3.h>"
#elif defined(__GLIBCXX__) && _GLIBCXX_USE_CXX11_ABI != TD3_LIBRARY_CXX11_ABI
#error "This program and the installed td3 differ in -D_GLIBCXX_USE_CXX11_ABI, which changes std::string. Build td3 from source with your flags (add_subdirectory or FetchContent), or use its C interface, <td3/td3.h>"
#endif
// clang-format on
#endif

// In a build from source only the linker sees both sides. The library defines the two functions
// that its own flags select, so a mismatch is an undefined reference whose name is the remedy.
#if defined(__GLIBCXX__) && defined(_GLIBCXX_DEBUG)
#define TD3_SAME_CONTAINERS rebuild_td3_with_D_GLIBCXX_DEBUG_or_use_its_C_interface
#else
#define TD3_SAME_CONTAINERS rebuild_td3_without_D_GLIBCXX_DEBUG_or_use_its_C_interface
#endif

#if defined(_LIBCPP_VERSION)
#define TD3_SAME_STRINGS rebuild_td3_with_stdlib_libcxx_or_use_its_C_interface
#elif defined(_GLIBCXX_USE_CXX11_ABI) && !_GLIBCXX_USE_CXX11_ABI
#define TD3_SAME_STRINGS rebuild_td3_with_D_GLIBCXX_USE_CXX11_ABI_0_or_use_its_C_interface
#else
#define TD3_SAME_STRINGS rebuild_td3_with_D_GLIBCXX_USE_CXX11_ABI_1_or_use_its_C_interface
#endif

namespace td3::detail {

bool TD3_SAME_CONTAINERS() noexcept;
bool TD3_SAME_STRINGS() noexcept;

// An initialiser, which neither the optimiser nor --gc-sections may drop.
[[maybe_unused]] static const bool has_same_abi = TD3_SAME_CONTAINERS() && TD3_SAME_STRINGS();

}  // namespace td3::detail
