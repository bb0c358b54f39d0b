#pragma once

#include <string_view>
#include <vector>

#include "kernels/int8.hpp"

namespace td3::detail::kernels {

/// The named instruction set's kernels, or the fastest for "". Throws td3::Error if it cannot run.
const Kernels& choose(std::string_view name, Format format = Format::float32);

/// The int8 kernels that this processor has, among those no wider than `set`, fastest first.
std::vector<const Int8Kernels*> int8_for(const Kernels& set);

/// The set that every processor of this architecture has.
const Kernels& baseline();

}  // namespace td3::detail::kernels
