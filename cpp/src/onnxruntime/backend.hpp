// The optional back end for graphs that the plan lacks. It allocates, locks and may block.
#pragma once

#include "runtime/policy_file.hpp"

namespace td3::detail {

/// `bytes` are those of `file`. Throws td3::Error, also in a build without TD3_ONNXRUNTIME.
Policy load_with_onnxruntime(const PolicyFile& file, std::string_view bytes);

}  // namespace td3::detail
