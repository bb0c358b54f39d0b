#include <algorithm>

#include "plan/fusion/passes.hpp"

namespace td3::detail::plan {
namespace {

bool absorb_bias(Dense& layer, const std::vector<float>& term) {
  if (term.empty() || layer.activation) return false;
  const auto row = term.begin() + static_cast<std::ptrdiff_t>(layer.outputs);
  const bool same_for_all_rows = std::equal(row, term.end(), term.begin());
  const bool unbiased =
      std::all_of(layer.bias.begin(), layer.bias.end(), [](float b) { return b == 0; });
  if (!same_for_all_rows || !unbiased) return false;
  layer.bias.assign(term.begin(), row);
  return true;
}

/// Keeps only the outputs that `copy` takes, such as the means and not the deviations.
bool absorb_choice(Dense& layer, const Copy& copy, std::size_t count) {
  if (layer.rows != 1 || count > layer.outputs || layer.weights.use_count() != 1) return false;
  std::vector<float> weights, bias;
  copy.for_each([&](std::uint32_t, std::uint32_t column) { bias.push_back(layer.bias[column]); });
  for (std::size_t input = 0; input < layer.inputs; ++input) {
    const float* row = layer.weights->data() + input * layer.outputs;
    copy.for_each([&](std::uint32_t, std::uint32_t column) { weights.push_back(row[column]); });
  }
  layer.outputs = count;
  layer.weights = std::make_shared<const std::vector<float>>(std::move(weights));
  layer.bias = std::move(bias);
  return true;
}

bool absorb_activation(Dense& layer, const Step& step) {
  const Map* map = std::get_if<Map>(&step.work);
  if (!map || step.inputs.size() != 1 || layer.activation) return false;
  layer.activation = *map;
  return true;
}

/// Moves `step` into `layer`, whose output is its input number `side`, if that changes no result.
bool absorb(Dense& layer, const Step& step, std::size_t side, const Plan& plan) {
  if (const Copy* copy = std::get_if<Copy>(&step.work)) {
    return step.inputs.size() == 1 && absorb_choice(layer, *copy, plan.buffers[step.output].size);
  }
  const Map* map = std::get_if<Map>(&step.work);
  if (map && map->op == Op::Add) {
    return absorb_bias(layer, plan.buffers[step.inputs[1 - side]].constant);
  }
  return absorb_activation(layer, step);
}

}  // namespace

void fuse_dense(Plan& plan, const Reads& reads) {
  std::vector<Step> steps;
  steps.reserve(plan.steps.size());  // `sole_writer` points into it
  std::vector<Step*> sole_writer(plan.buffers.size());
  const auto layer_behind = [&](BufferId id) {
    return sole_writer[id] ? std::get_if<Dense>(&sole_writer[id]->work) : nullptr;
  };
  for (Step& step : plan.steps) {
    Step* host = nullptr;
    for (std::size_t side = 0; side < step.inputs.size() && !host; ++side) {
      Step* source = sole_writer[step.inputs[side]];
      if (Dense* layer = layer_behind(step.inputs[side])) {
        if (absorb(*layer, step, side, plan)) host = source;
      } else if (source && std::holds_alternative<Copy>(source->work) &&
                 source->inputs.size() == 1) {
        // An activation may as well come before a reordering, as after a convolution.
        Dense* before = layer_behind(source->inputs[0]);
        if (before && absorb_activation(*before, step)) host = source;
      }
    }
    const BufferId output = step.output;
    if (!host) host = &steps.emplace_back(std::move(step));
    host->output = output;
    if (reads[output] == 1) sole_writer[output] = host;
  }
  plan.steps = std::move(steps);
}

}  // namespace td3::detail::plan
