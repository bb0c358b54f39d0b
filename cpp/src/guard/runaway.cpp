#include "guard/runaway.hpp"

#include <algorithm>
#include <cmath>

#include "floats.hpp"

namespace td3::detail {
namespace {

// The header's template has the same numbers.
// In four walking policies, pushes raise the memory's peak by less than half of this in one period.
constexpr float jump = 8;
// The peak that is assumed in the first stretch, in which empty memory fills up.
constexpr float first_peak = 4;
// A spike is this many spreads at least, and has passed once it has fallen by the same factor.
constexpr float spike = 4;
constexpr std::uint32_t most_suspect_periods = 5;
// An integrator grows by this factor over three such stretches at most, and a double one over five.
constexpr float growth = 1.4f;
constexpr std::uint32_t stretch = 8, stretches = 6;

}  // namespace

RunawayCheck::RunawayCheck(const RunawayRule& rule, const Contract& contract)
    : rule_(rule),
      safe_(contract.safe_action),
      state_before_(contract.state_size),
      spreads_(rule.spread) {}

std::pair<float, std::int32_t> RunawayCheck::excess(const float* observation) const noexcept {
  std::pair<float, std::int32_t> most{0, -1};
  for (std::size_t i = 0; i < spreads_.size(); ++i) {
    const float spreads = std::abs(observation[i] - rule_.centre[i]) / spreads_[i];
    if (spreads > most.first) most = {spreads, static_cast<std::int32_t>(i)};
  }
  return most;
}

bool RunawayCheck::is_wild(const float* action) const noexcept {
  for (std::size_t i = 0; i < safe_.size(); ++i) {
    if (std::abs(action[i] - safe_[i]) > rule_.reach[i]) return true;
  }
  return false;
}

bool RunawayCheck::keeps_growing(float magnitude) noexcept {
  if (++periods_ < stretch) return false;
  const bool grew = earlier_magnitude_ > 1 && magnitude > growth * earlier_magnitude_;
  growths_ = grew ? growths_ + 1 : 0;
  earlier_magnitude_ = magnitude;
  periods_ = 0;
  return growths_ >= stretches;
}

RunawayCheck::Verdict RunawayCheck::judge(const float* observation, const float* action,
                                          bool is_clipped, std::vector<float>& state,
                                          const std::vector<float>& next_state) noexcept {
  const float magnitude = largest_magnitude(next_state.data(), next_state.size());
  if (keeps_growing(magnitude) && (is_clipped || is_wild(action))) return Verdict::diverged;
  const float peak = earlier_magnitude_ == 0 ? std::max(peak_, first_peak) : peak_;
  if (magnitude <= jump * peak || suspect_periods_ == most_suspect_periods) {
    peak_ = std::max(peak_, magnitude);
    for (std::size_t i = 0; i < spreads_.size(); ++i)
      spreads_[i] = std::max(spreads_[i], std::abs(observation[i] - rule_.centre[i]));
    suspect_periods_ = 0;
    return Verdict::fine;
  }
  const auto [now, element] = excess(observation);
  const bool is_first = suspect_periods_++ == 0;
  if (is_first) std::copy(state.begin(), state.end(), state_before_.begin());
  if (is_first || now > spike_) {
    spike_ = now;
    element_ = element;
    return is_first ? Verdict::suspect : Verdict::fine;
  }
  if (spike_ <= spike * std::max(now, 1.0f) || !(is_clipped || is_wild(action)))
    return Verdict::fine;
  state.swap(state_before_);
  suspect_periods_ = 0;
  return Verdict::undone;
}

void RunawayCheck::reset() noexcept {
  peak_ = 1;
  std::copy(rule_.spread.begin(), rule_.spread.end(), spreads_.begin());
  earlier_magnitude_ = 0;
  suspect_periods_ = periods_ = growths_ = 0;
}

}  // namespace td3::detail
