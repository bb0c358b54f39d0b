#include "guard/sensors.hpp"

#include <cmath>
#include <cstring>

#include "floats.hpp"

namespace td3::detail {
namespace {

// The joints' motion is measured over so many times frozen_after, so that creep never adds up to
// it.
constexpr std::uint32_t motion_window = 10;

Status fault_at(Fault fault, std::size_t element) noexcept {
  return {fault, false, 0, static_cast<std::int32_t>(element)};
}

}  // namespace

SensorCheck::SensorCheck(const Rules& rules)
    : rules_(&rules),
      is_needed_(!rules.limit_low.empty() || !rules.tilts.empty() || !rules.frozen.empty()) {
  for (const FrozenRule& rule : rules.frozen) {
    Track& track = tracks_.emplace_back();
    track.last.resize(rule.elements.size());
    track.joints.resize(rule.needs_motion ? rules.joints.size() : 0);
  }
}

Status SensorCheck::look(const float* observation, std::size_t size) const noexcept {
  Status status;
  // A fall latches, so no lesser fault of the same sample may hide it.
  for (const TiltRule& rule : rules_->tilts) {
    const Elements& at = rule.elements;
    const bool is_quaternion = at.size() == 4;
    const float x = observation[at[0]], y = observation[at[1]], z = observation[at[2]];
    const float w = is_quaternion ? observation[at[3]] : 0, square = x * x + y * y + z * z + w * w;
    if (!(square >= 0.25f && square <= 4)) {  // not of unit length, so the tilt is unknown
      status = fault_at(Fault::observation_beyond_limit, at[2]);
      continue;
    }
    const float cosine =
        is_quaternion ? 1 - 2 * (x * x + y * y) / square : -z / __builtin_sqrtf(square);
    if (cosine < rule.least_cosine) return fault_at(Fault::tilted, at[2]);
  }
  const std::vector<float>&low = rules_->limit_low, &high = rules_->limit_high;
  if (status.ok() && !low.empty() && all_within(observation, low.data(), high.data(), size))
    return status;
  if (const std::int32_t bad = first_non_finite(observation, size); bad >= 0)
    return fault_at(Fault::non_finite_observation, std::size_t(bad));
  for (std::size_t i = 0; i < low.size(); ++i) {
    if (observation[i] < low[i] || observation[i] > high[i])
      return fault_at(Fault::observation_beyond_limit, i);
  }
  return status;
}

bool SensorCheck::is_frozen(const FrozenRule& rule, Track& track, const float* observation,
                            std::vector<bool>& has_changed) const noexcept {
  bool is_same = track.has_last;
  for (std::size_t i = 0; i < track.last.size(); ++i) {
    const float* now = observation + rule.elements[i];
    is_same &= std::memcmp(now, &track.last[i], sizeof *now) == 0;
    track.last[i] = *now;
  }
  if (rule.needs_motion && track.has_last && !is_same && !has_changed[rule.elements[0]]) {
    for (const std::uint32_t element : rule.elements) has_changed[element] = true;
  }
  track.has_last = true;
  if (!is_same) {
    track.repeats = 0;
    return false;
  }
  if (track.repeats == 0) track.has_moved = false;
  if (track.repeats == 0 || ++track.age / motion_window >= rule.calls) track.age = 0;
  for (std::size_t i = 0; i < track.joints.size(); ++i) {
    const float now = observation[rules_->joints[i].element];
    if (track.age == 0) track.joints[i] = now;
    track.has_moved |= std::abs(now - track.joints[i]) > rules_->joints[i].threshold;
  }
  track.repeats += track.repeats < rule.calls;
  return track.repeats >= rule.calls &&
         (!rule.needs_motion || (has_changed[rule.elements[0]] && track.has_moved));
}

Status SensorCheck::follow(const float* observation, std::vector<bool>& has_changed) noexcept {
  Status status;
  for (std::size_t i = 0; i < tracks_.size(); ++i) {
    const FrozenRule& rule = rules_->frozen[i];
    if (is_frozen(rule, tracks_[i], observation, has_changed) && status.ok())
      status = fault_at(Fault::frozen_observation, rule.elements[0]);
  }
  return status;
}

void SensorCheck::reset() noexcept {
  for (Track& track : tracks_) track.repeats = 0;
}

void SensorCheck::forget() noexcept {
  for (Track& track : tracks_) track.has_last = false;
}

}  // namespace td3::detail
