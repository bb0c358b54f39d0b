#include "runtime/validator.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace td3::detail {

Validator::Range::Range(const std::vector<float>& open_low, const std::vector<float>& open_high)
    : low(open_low), high(open_high) {
  for (float& end : low) end = std::max(end, std::numeric_limits<float>::lowest());
  for (float& end : high) end = std::min(end, std::numeric_limits<float>::max());
}

void Validator::Range::explain(const float* values, Fault fault, Warning warning,
                               Status& status) const noexcept {
  if (const std::int32_t bad = first_non_finite(values, low.size()); bad >= 0) {
    status = {fault, false, 0, bad};
    return;
  }
  std::size_t i = 0;
  while (i + 1 < low.size() && values[i] >= low[i] && values[i] <= high[i]) ++i;
  status.warnings |= warning;
  status.element = static_cast<std::int32_t>(i);
}

Validator::Validator(const Contract& contract)
    : observations_(contract.observation_warning_low, contract.observation_warning_high),
      actions_(contract.action_low, contract.action_high),
      unclipped_(actions_),
      state_size_(contract.state_size),
      space_(contract.observation_space_low, contract.observation_space_high) {
  const auto is_open = [](float end) { return std::abs(end) == std::numeric_limits<float>::max(); };
  observations_.is_wide_open =
      contract.observation_size > 256 &&
      std::all_of(observations_.low.begin(), observations_.low.end(), is_open) &&
      std::all_of(observations_.high.begin(), observations_.high.end(), is_open);
  // A graph clips by itself, so an action at its bound has been clipped. Rounding in a scale that
  // follows the clip may leave it just inside.
  for (std::size_t i = 0; i < contract.action_size; ++i) {
    const float low = contract.action_low[i], high = contract.action_high[i];
    const auto size = [](float end) { return std::isinf(end) ? 0 : std::abs(end); };
    const float margin = std::max(4e-7f * std::max(size(low), size(high)), 1e-30f);
    if (contract.action_saturates[i] || high - low <= 4 * margin) continue;
    if (!std::isinf(low)) unclipped_.low[i] += margin;
    if (!std::isinf(high)) unclipped_.high[i] -= margin;
  }
}

Status Validator::explain_observation(const float* observation) const noexcept {
  Status status;
  observations_.explain(observation, Fault::non_finite_observation, observation_out_of_range,
                        status);
  if (status.ok() && !space_.holds(observation))
    space_.explain(observation, Fault::non_finite_observation, observation_outside_space, status);
  return status;
}

void Validator::look_at_state(const float* state, Status& status) const noexcept {
  const std::int32_t bad = status.ok() ? first_non_finite(state, state_size_) : -1;
  if (bad >= 0) status = {Fault::non_finite_state, false, 0, bad};
}

void Validator::clip(float* action) const noexcept {
  for (std::size_t i = 0; i < actions_.low.size(); ++i) {
    action[i] = std::clamp(action[i], actions_.low[i], actions_.high[i]);
  }
}

}  // namespace td3::detail
