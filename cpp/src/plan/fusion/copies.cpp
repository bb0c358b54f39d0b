#include <numeric>
#include <unordered_map>

#include "plan/fusion/passes.hpp"

namespace td3::detail::plan {
namespace {

struct Element {
  BufferId buffer;
  std::uint32_t offset;
};

std::vector<Element> origins(const Step& step) {
  std::vector<Element> elements;
  std::get<Copy>(step.work).for_each([&](std::uint32_t input, std::uint32_t offset) {
    elements.push_back({step.inputs[input], offset});
  });
  return elements;
}

/// Makes `step` read from where the copies among `feeders`, one for each of its inputs, read.
void bypass(Step& step, const std::vector<const Step*>& feeders) {
  std::vector<std::vector<Element>> through(feeders.size());
  for (std::size_t i = 0; i < feeders.size(); ++i) {
    if (feeders[i]) through[i] = origins(*feeders[i]);
  }
  Copy merged;
  std::vector<BufferId> inputs;
  std::unordered_map<BufferId, std::uint32_t> numbers;
  std::uint32_t number = 0;
  std::get<Copy>(step.work).for_each([&](std::uint32_t input, std::uint32_t offset) {
    const Element from =
        feeders[input] ? through[input][offset] : Element{step.inputs[input], offset};
    if (inputs.empty() || inputs[number] != from.buffer) {
      const auto [entry, added] = numbers.try_emplace(from.buffer, std::uint32_t(inputs.size()));
      if (added) inputs.push_back(from.buffer);
      number = entry->second;
    }
    merged.append(number, from.offset);
  });
  step.work = std::move(merged);
  step.inputs = std::move(inputs);
}

}  // namespace

void merge_copies(Plan& plan, const Reads& reads) {
  std::vector<const Step*> sole_copy(plan.buffers.size());
  std::vector<BufferId> same_as(plan.buffers.size());
  std::iota(same_as.begin(), same_as.end(), 0);
  for (Step& step : plan.steps) {
    for (BufferId& input : step.inputs) input = same_as[input];
    if (!std::holds_alternative<Copy>(step.work)) continue;
    std::vector<const Step*> feeders;
    for (const BufferId input : step.inputs) feeders.push_back(sole_copy[input]);
    bypass(step, feeders);
    if (std::get<Copy>(step.work).is_contiguous() &&
        plan.buffers[step.inputs[0]].size == plan.buffers[step.output].size) {
      same_as[step.output] = step.inputs[0];
    } else if (reads[step.output] == 1) {
      sole_copy[step.output] = &step;
    }
  }
  plan.action = same_as[plan.action];
  plan.state_out = same_as[plan.state_out];
}

}  // namespace td3::detail::plan
