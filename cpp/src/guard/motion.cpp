#include "guard/motion.hpp"

#include <algorithm>
#include <cmath>

namespace td3::detail {
namespace {

// Half a turn. A joint that reads further outside its bounds has a bad sensor.
constexpr float furthest_outside = 3.1416f;

/// `from` + `change`, rounded towards `from`, so that no rounding oversteps the limit.
float moved(float from, float change) noexcept {
  const float to = from + change;
  return std::abs(double{to} - from) > std::abs(change) ? std::nextafter(to, from) : to;
}

/// After `call` of `calls` equal steps.
float between(float from, float to, std::uint32_t call, std::uint32_t calls) noexcept {
  if (call >= calls) return to;
  return static_cast<float>(from + static_cast<double>(call) / calls * (double{to} - from));
}

void copy(const std::vector<float>& from, std::vector<float>& to) noexcept {
  std::copy(from.begin(), from.end(), to.begin());
}

}  // namespace

Motion::Motion(const Interface& interface, const Rules& rules)
    : interface_(interface),
      action_(rules.safe),
      from_(action_),
      goal_(action_),
      goal_calls_(action_.size()),
      safe_(action_),
      remembered_(action_),
      scratch_(action_),
      extras_(rules.extras),
      extras_from_(extras_) {
  adopt(rules);
  restart();
}

void Motion::adopt(const Rules& rules) noexcept {
  rules_ = &rules;
  copy(rules.safe, safe_);
  has_deltas_ = std::count(rules.kinds.begin(), rules.kinds.end(), ActionKind::delta) > 0;
}

void Motion::restart() noexcept {
  copy(safe_, action_);
  copy(rules_->extras, extras_);
  is_latched_ = extras_rise_ = false;
  reset(nullptr);
}

/// A joint that is outside its bounds comes in smoothly, if anything limits its speed.
void Motion::start_at(std::size_t i, float value) noexcept {
  const std::vector<float>& limit = interface_.options.max_change;
  const bool is_limited = interface_.blend_calls > 1 || (!limit.empty() && limit[i] < HUGE_VALF);
  const ActionKind kind = rules_->kinds[i];
  if (kind != ActionKind::joint_position || !is_limited)
    value = std::clamp(value, rules_->low[i], rules_->high[i]);
  from_[i] = action_[i] = kind == ActionKind::delta ? 0 : value;
}

bool Motion::starts_from_observation(std::size_t i) const noexcept {
  return rules_->pose_elements[i] >= 0 &&
         (interface_.blend_calls > 1 || !interface_.options.max_change.empty());
}

void Motion::reset(const float* pose) noexcept {
  needs_pose_ = false;
  for (std::size_t i = 0; i < action_.size(); ++i) {
    // A fault before the first good step must neither jerk a joint nor open a gripper.
    const ActionKind kind = rules_->kinds[i];
    const bool stays = kind == ActionKind::joint_position || kind == ActionKind::gripper;
    start_at(i, pose ? pose[i] : stays ? action_[i] : safe_[i]);
    needs_pose_ |= !pose && starts_from_observation(i);
  }
  extras_rise_ |= is_latched_;
  extras_move_ = true;
  is_latched_ = is_direct_ = false;
  blend_call_ = extras_call_ = 0;
}

void Motion::take_over(const Rules& rules) noexcept {
  adopt(rules);
  if (is_latched_) return;
  for (std::size_t i = 0; i < action_.size(); ++i) start_at(i, action_[i]);
  extras_move_ = true;
  is_direct_ = false;
  blend_call_ = extras_call_ = 0;
}

std::int32_t Motion::find_wild_pose(const float* observation) const noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (!starts_from_observation(i)) continue;
    const float position = observation[rules_->pose_elements[i]];
    if (std::abs(position - std::clamp(position, rules_->low[i], rules_->high[i])) >
        furthest_outside)
      return rules_->pose_elements[i];
  }
  return -1;
}

void Motion::approach(const float* target, const float* observation, Status& status) noexcept {
  for (std::size_t i = 0; needs_pose_ && i < action_.size(); ++i) {
    if (starts_from_observation(i)) start_at(i, observation[rules_->pose_elements[i]]);
  }
  needs_pose_ = false;
  if (extras_move_) move_extras(target);
  const bool blends = blend_call_ + 1 < interface_.blend_calls;
  blend_call_ += blends;
  for (std::size_t i = 0; blends && i < action_.size(); ++i) {
    scratch_[i] = between(from_[i], target[i], blend_call_, interface_.blend_calls);
    if (scratch_[i] < rules_->low[i] || scratch_[i] > rules_->high[i])
      warn(status, change_limited, i);
  }
  move_to(blends ? scratch_.data() : target, status);
  is_direct_ = !blends && !extras_move_ && interface_.options.max_change.empty();
}

std::uint32_t Motion::calls_to_reach(const float* target) const noexcept {
  const std::vector<float>& limit = interface_.options.max_change;
  double calls = interface_.blend_calls;
  for (std::size_t i = 0; i < limit.size(); ++i)
    calls = std::max(calls, std::abs(double{target[i]} - action_[i]) / limit[i]);
  return static_cast<std::uint32_t>(std::min(calls, 1e9));
}

void Motion::move_extras(const float* target) noexcept {
  if (extras_call_++ == 0) {
    copy(extras_, extras_from_);
    extras_calls_ = std::max(calls_to_reach(target), extras_rise_ ? rules_->rise_calls : 0);
  }
  for (std::size_t i = 0; i < extras_.size(); ++i)
    extras_[i] = between(extras_from_[i], rules_->extras[i], extras_call_, extras_calls_);
  if (extras_call_ >= extras_calls_) extras_move_ = extras_rise_ = false;
}

void Motion::move_to(const float* wanted, Status& status) noexcept {
  const std::vector<float>& limit = interface_.options.max_change;
  for (std::size_t i = 0; i < action_.size(); ++i) {
    const double change = double{wanted[i]} - action_[i];
    if (limit.empty() || std::abs(change) <= limit[i]) {
      action_[i] = wanted[i];
    } else {
      action_[i] = moved(action_[i], change > 0 ? limit[i] : -limit[i]);
      warn(status, change_limited, i);
    }
  }
}

void Motion::remember() noexcept { copy(action_, remembered_); }

void Motion::go_back(Status& status) noexcept { move_to(remembered_.data(), status); }

void Motion::latch() noexcept {
  is_latched_ = true;
  latched_call_ = 0;
  copy(rules_->safe_extras, extras_);
  std::copy(rules_->safe_calls.begin(), rules_->safe_calls.end(), goal_calls_.begin());
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (rules_->kinds[i] == ActionKind::delta) action_[i] = 0;
    from_[i] = action_[i];
    goal_[i] = rules_->kinds[i] == ActionKind::gripper ? action_[i] : safe_[i];
  }
}

void Motion::settle(Status& status) noexcept {
  latched_call_ += latched_call_ < never_latch;
  for (std::size_t i = 0; i < action_.size(); ++i)
    scratch_[i] = between(from_[i], goal_[i], latched_call_, goal_calls_[i]);
  move_to(scratch_.data(), status);
}

const float* Motion::without_deltas(bool is_ok) noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i) {
    const bool is_delta = rules_->kinds[i] == ActionKind::delta;
    if (is_delta && !is_ok) action_[i] = 0;  // so that the change limit starts from rest
    scratch_[i] = is_delta ? 0 : action_[i];
  }
  return scratch_.data();
}

}  // namespace td3::detail
