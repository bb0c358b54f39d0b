#include <algorithm>

#include "plan/fusion/passes.hpp"

namespace td3::detail::plan {
namespace {

/// Drops the steps and constants that no output needs.
Reads prune(Plan& plan) {
  Reads reads(plan.buffers.size());
  for (const BufferId id : {plan.observation, plan.state_in, plan.action, plan.state_out}) {
    ++reads[id];
  }
  std::vector<Step> kept;
  for (auto step = plan.steps.rbegin(); step != plan.steps.rend(); ++step) {
    if (reads[step->output] == 0) continue;
    for (const BufferId input : step->inputs) ++reads[input];
    kept.push_back(std::move(*step));
  }
  std::reverse(kept.begin(), kept.end());
  plan.steps = std::move(kept);
  for (std::size_t id = 0; id < reads.size(); ++id) {
    if (reads[id] == 0) plan.buffers[id] = {};
  }
  return reads;
}

}  // namespace

void fuse(Plan& plan) {
  // An activation that moves into its layer can leave two copies side by side.
  for (const auto pass : {merge_copies, fuse_patterns, fuse_dense, merge_copies}) {
    pass(plan, prune(plan));
  }
  prune(plan);
}

}  // namespace td3::detail::plan
