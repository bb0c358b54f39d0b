// Lets a convolution read its windows where they lie, in place of a copy that repeats each element
// once for each window that has it.
#include <algorithm>

#include "plan/plan.hpp"

namespace td3::detail::plan {
namespace {

/// Sets the layer's windows, if all rows of the copy have one shape in its one input.
bool take_windows(Dense& layer, const Step& step) {
  if (step.inputs.size() != 1) return false;
  std::vector<std::int32_t> starts, offsets;
  bool is_regular = true;
  std::size_t count = 0;
  std::get<Copy>(step.work).for_each([&](std::uint32_t, std::uint32_t place) {
    const std::size_t input = count++ % layer.inputs;
    if (input == 0) starts.push_back(static_cast<std::int32_t>(place));
    const std::int32_t offset = static_cast<std::int32_t>(place) - starts.back();
    if (starts.size() == 1) offsets.push_back(offset);
    is_regular &= offsets[input] == offset;
  });
  if (!is_regular) return false;
  layer.window_starts = std::move(starts);
  layer.window_offsets = std::move(offsets);
  return true;
}

}  // namespace

void read_windows_in_place(Plan& plan) {
  std::vector<std::size_t> reads(plan.buffers.size());
  ++reads[plan.action];
  ++reads[plan.state_out];
  for (const Step& step : plan.steps) {
    for (const BufferId input : step.inputs) ++reads[input];
  }
  std::vector<const Step*> sole_copy(plan.buffers.size());
  std::vector<bool> is_dropped(plan.buffers.size());
  for (Step& step : plan.steps) {
    if (std::holds_alternative<Copy>(step.work) && reads[step.output] == 1)
      sole_copy[step.output] = &step;
    // An int8 layer quantises a row of inputs as a whole.
    Dense* layer = std::get_if<Dense>(&step.work);
    if (!layer || layer->rows == 1 || layer->format == kernels::Format::int8) continue;
    const Step* copy = sole_copy[step.inputs[0]];
    if (!copy || copy->is_early != step.is_early || !take_windows(*layer, *copy)) continue;
    is_dropped[copy->output] = true;
    plan.buffers[copy->output] = {};
    step.inputs = copy->inputs;
  }
  const auto dropped = [&](const Step& step) { return is_dropped[step.output]; };
  plan.steps.erase(std::remove_if(plan.steps.begin(), plan.steps.end(), dropped), plan.steps.end());
}

}  // namespace td3::detail::plan
