// The passes of fuse(). Each takes time linear in the plan, and leaves dead steps for prune().
#pragma once

#include "plan/plan.hpp"

namespace td3::detail::plan {

/// For each buffer, how many inputs of steps, and ports of the plan, name it.
using Reads = std::vector<std::size_t>;

/// A copy of a copy becomes one, and a copy of a whole buffer none.
void merge_copies(Plan& plan, const Reads& reads);

/// Functions that exporters spell out become one step.
void fuse_patterns(Plan& plan, const Reads& reads);

/// A dense layer takes in the bias, the activation and the choice of outputs that follow it.
void fuse_dense(Plan& plan, const Reads& reads);

}  // namespace td3::detail::plan
