#include <algorithm>

#include "plan/plan.hpp"

namespace td3::detail::plan {
namespace {

bool is_map(const Step* step, Op op) {
  const Map* map = step ? std::get_if<Map>(&step->work) : nullptr;
  return map && map->op == op;
}

/// Drops the steps and constants that no output needs. Returns how often each buffer is read.
std::vector<std::size_t> prune(Plan& plan) {
  std::vector<std::size_t> reads(plan.buffers.size());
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

/// x * Sigmoid(x) becomes one step.
void fuse_silu(Plan& plan) {
  std::vector<const Step*> writer(plan.buffers.size());
  for (Step& step : plan.steps) {
    writer[step.output] = &step;
    for (std::size_t side = 0; side < 2 && is_map(&step, Op::Mul); ++side) {
      const BufferId x = step.inputs[1 - side];
      const Step* gate = writer[step.inputs[side]];
      if (is_map(gate, Op::Sigmoid) && gate->inputs[0] == x)
        step = {Map{Op::silu}, {x}, step.output};
    }
  }
}

/// Moves `step` into `layer`, whose output is its input number `side`, if that changes no result.
bool absorb(Dense& layer, const Step& step, std::size_t side, const Plan& plan) {
  const Map* map = std::get_if<Map>(&step.work);
  if (!map || layer.activation) return false;
  if (step.inputs.size() == 1) {
    layer.activation = *map;
    return true;
  }
  if (map->op != Op::Add) return false;
  const std::vector<float>& term = plan.buffers[step.inputs[1 - side]].constant;
  if (term.empty()) return false;
  const auto row = term.begin() + static_cast<std::ptrdiff_t>(layer.outputs);
  const bool same_for_all_rows = std::equal(row, term.end(), term.begin());
  const bool unbiased =
      std::all_of(layer.bias.begin(), layer.bias.end(), [](float b) { return b == 0; });
  if (!same_for_all_rows || !unbiased) return false;
  layer.bias.assign(term.begin(), row);
  return true;
}

/// A dense layer takes in the bias and the activation that follow it.
void fuse_dense(Plan& plan, const std::vector<std::size_t>& reads) {
  std::vector<Step> steps;
  steps.reserve(plan.steps.size());  // `writer` points into it
  std::vector<Step*> writer(plan.buffers.size());
  for (Step& step : plan.steps) {
    Step* host = nullptr;
    for (std::size_t side = 0; side < step.inputs.size() && !host; ++side) {
      Step* source = writer[step.inputs[side]];
      Dense* layer = source ? std::get_if<Dense>(&source->work) : nullptr;
      if (layer && reads[source->output] == 1 && absorb(*layer, step, side, plan)) host = source;
    }
    const BufferId output = step.output;
    if (!host) host = &steps.emplace_back(std::move(step));
    host->output = output;
    writer[output] = host;
  }
  plan.steps = std::move(steps);
}

}  // namespace

void fuse(Plan& plan) {
  fuse_silu(plan);
  fuse_dense(plan, prune(plan));
  prune(plan);
}

}  // namespace td3::detail::plan
