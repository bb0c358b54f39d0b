#include "guard/runaway.hpp"

#include <algorithm>
#include <cmath>

#include "floats.hpp"

namespace td3::detail {
namespace {

// The header's template has the same numbers.
// A spike is a leap of this many spreads, and has passed once it has fallen by the same factor.
constexpr float spike = 3, far_below = 10;
// One that lasts longer is a real change.
constexpr std::uint32_t most_suspect_periods = 10;
// Memory is thrown at so many times its peak. In four walking policies, pushes raise the peak by
// less than half of the first in one period. An unstable one is lost from about twice its peak.
constexpr float jump = 8, unstable_jump = 1.5f;
// What the memory of a network with normalised inputs reaches in ordinary use.
constexpr float usual_peak = 4;
// Unstable memory does not come back after so many periods at so many times its peak.
constexpr std::uint32_t most_far_periods = 5;
constexpr float far = 4;
// Its peak must not follow a runaway up, nor stay up for good after a stumble. For each period.
constexpr float fastest_rise = 1.01f, decay = 0.998f;
// An integrator of a ramp grows by this factor over six such stretches at most, and a double one
// over nine.
constexpr float growth = 1.4f;
constexpr std::uint32_t stretch = 8, stretches = 12, unstable_stretches = 6;

}  // namespace

RunawayCheck::RunawayCheck(const RunawayRule& rule, const Contract& contract)
    : rule_(&rule),
      safe_(&contract.safe_action),
      state_before_(contract.state_size),
      last_observation_(rule.centre),
      spreads_(rule.spread) {}

float RunawayCheck::excess(const float* observation, std::size_t i) const noexcept {
  return std::abs(observation[i] - rule_->centre[i]) / spreads_[i];
}

bool RunawayCheck::finds_spike(const float* observation) noexcept {
  const auto leaps = [&](std::size_t i) {
    return std::abs(observation[i] - last_observation_[i]) > spike * spreads_[i];
  };
  int any = 0;  // in a loop of its own, which becomes vector code
  for (std::size_t i = 0; i < spreads_.size(); ++i) any |= leaps(i);
  bool is_found = false;
  for (std::size_t i = 0; any && i < spreads_.size(); ++i) {
    const float x = observation[i], now = excess(observation, i);
    if (!leaps(i) || now <= std::max(spike, spike_)) continue;
    if (x >= rule_->range_low[i] && x <= rule_->range_high[i]) continue;
    spike_ = now;
    element_ = static_cast<std::int32_t>(i);
    is_found = true;
  }
  copy_floats(last_observation_.data(), observation, spreads_.size());
  return is_found;
}

bool RunawayCheck::spike_has_passed(const float* observation) const noexcept {
  // An unstable policy shakes its robot at once, so its other elements cannot be waited for.
  if (rule_->is_unstable) return excess(observation, std::size_t(element_)) < spike_ / spike;
  // A signal that is merely large has its lows too, so all must be ordinary, or far below the
  // spike.
  const float ordinary = std::max(std::min(spike, spike_ / spike), spike_ / far_below);
  for (std::size_t i = 0; i < spreads_.size(); ++i) {
    if (excess(observation, i) >= ordinary) return false;
  }
  return true;
}

bool RunawayCheck::is_wild(const float* action) const noexcept {
  for (std::size_t i = 0; i < safe_->size(); ++i) {
    if (std::abs(action[i] - (*safe_)[i]) > rule_->reach[i]) return true;
  }
  return false;
}

bool RunawayCheck::has_diverged(float magnitude, bool is_wild_action) noexcept {
  const bool is_far = rule_->is_unstable && magnitude > far * std::max(peak_, usual_peak);
  far_periods_ = is_far ? far_periods_ + is_wild_action : 0;
  if (far_periods_ >= most_far_periods) return true;
  if (++periods_ < stretch) return false;
  const bool grew = earlier_magnitude_ > 1 && magnitude > growth * earlier_magnitude_;
  growths_ = grew ? growths_ + 1 : 0;
  earlier_magnitude_ = magnitude;
  periods_ = 0;
  return is_wild_action && growths_ >= (rule_->is_unstable ? unstable_stretches : stretches);
}

bool RunawayCheck::is_thrown(float magnitude, bool is_wild_action) const noexcept {
  // An unstable policy's action may take many periods to show it.
  if (rule_->is_unstable) return magnitude > std::max(unstable_jump * peak_, usual_peak);
  const bool is_filling = earlier_magnitude_ == 0;
  return is_wild_action && magnitude > jump * std::max(peak_, is_filling ? usual_peak : 1);
}

void RunawayCheck::accept(const float* observation, float magnitude, bool is_wild_action) noexcept {
  if (rule_->is_unstable) {
    if (is_wild_action && earlier_magnitude_ != 0)
      magnitude = std::min(magnitude, fastest_rise * std::max(peak_, usual_peak));
    peak_ *= decay;
  }
  peak_ = std::max(peak_, magnitude);
  for (std::size_t i = 0; i < spreads_.size(); ++i)
    spreads_[i] = std::max(spreads_[i], std::abs(observation[i] - rule_->centre[i]));
}

RunawayCheck::Verdict RunawayCheck::judge(const float* observation, const float* action,
                                          bool is_clipped, std::vector<float>& state,
                                          const std::vector<float>& next_state) noexcept {
  const float magnitude = largest_magnitude(next_state.data(), next_state.size());
  const bool is_wild_action = is_clipped || is_wild(action);
  if (finds_spike(observation) && suspect_periods_ == 0) {
    suspect_periods_ = 1;
    std::copy(state.begin(), state.end(), state_before_.begin());
    return has_diverged(magnitude, is_wild_action) ? Verdict::diverged : Verdict::suspect;
  }
  if (suspect_periods_ > 0) {
    const bool has_passed = spike_has_passed(observation);
    if (has_passed || ++suspect_periods_ > most_suspect_periods) {
      suspect_periods_ = 0;
      spike_ = 0;
    }
    if (has_passed && is_thrown(magnitude, is_wild_action)) {
      state.swap(state_before_);
      far_periods_ = 0;
      return Verdict::undone;
    }
  }
  if (has_diverged(magnitude, is_wild_action)) return Verdict::diverged;
  if (suspect_periods_ == 0) accept(observation, magnitude, is_wild_action);
  return Verdict::fine;
}

void RunawayCheck::reset() noexcept {
  peak_ = 1;
  std::copy(rule_->spread.begin(), rule_->spread.end(), spreads_.begin());
  std::copy(rule_->centre.begin(), rule_->centre.end(), last_observation_.begin());
  spike_ = earlier_magnitude_ = 0;
  suspect_periods_ = periods_ = growths_ = far_periods_ = 0;
}

}  // namespace td3::detail
