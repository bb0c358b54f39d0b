#include "guard/motion.hpp"

#include <algorithm>
#include <cmath>

namespace td3::detail {
namespace {

// For so many periods, samples that are this far from the observed start count against it.
constexpr std::uint64_t pose_periods = 5;
constexpr float pose_tolerance = 0.25f;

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
    : interface_(&interface),
      action_(rules.safe),
      from_(action_),
      goal_(action_),
      goal_calls_(action_.size()),
      safe_(action_),
      remembered_(action_),
      scratch_(action_),
      extras_(rules.extras),
      extras_from_(extras_),
      pose_(action_),
      pose_votes_(action_.size()) {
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
  is_new_ = true;
  reset(nullptr);
}

/// A joint that is outside its bounds comes in smoothly, if anything limits its speed.
void Motion::start_at(std::size_t i, float value) noexcept {
  const std::vector<float>& limit = interface_->options.max_change;
  const bool is_limited = interface_->blend_calls > 1 || (!limit.empty() && limit[i] < HUGE_VALF);
  const ActionKind kind = rules_->kinds[i];
  if (kind != ActionKind::joint_position || !is_limited)
    value = std::clamp(value, rules_->low[i], rules_->high[i]);
  from_[i] = action_[i] = kind == ActionKind::delta ? 0 : value;
}

bool Motion::starts_from_observation(std::size_t i) const noexcept {
  return rules_->kinds[i] == ActionKind::joint_position && rules_->pose_elements[i] >= 0 &&
         (interface_->blend_calls > 1 || !interface_->options.max_change.empty());
}

void Motion::reset(const float* pose) noexcept {
  pose_calls_ = 0;
  is_new_ &= !pose;
  for (std::size_t i = 0; i < action_.size(); ++i) {
    // A fault before the first good step must neither jerk a joint nor open a gripper.
    const ActionKind kind = rules_->kinds[i];
    const bool stays = kind == ActionKind::joint_position || kind == ActionKind::gripper;
    start_at(i, pose ? pose[i] : stays ? action_[i] : safe_[i]);
    pose_votes_[i] = -1;
    if (!pose && starts_from_observation(i)) pose_calls_ = pose_periods * interface_->ratio;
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

bool Motion::is_plausible(std::size_t i, const float* observation) const noexcept {
  const auto element = static_cast<std::size_t>(rules_->pose_elements[i]);
  const float position = observation[element];
  return position >= rules_->pose_low[i] && position <= rules_->pose_high[i] &&
         (rules_->limit_low.empty() ||
          (position >= rules_->limit_low[element] && position <= rules_->limit_high[element]));
}

std::int32_t Motion::find_wild_pose(const float* observation) const noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (pose_votes_[i] < 0 && starts_from_observation(i) && !is_plausible(i, observation))
      return rules_->pose_elements[i];
  }
  return -1;
}

/// A majority vote, so that neither a bad first sample nor a bad later one becomes the start.
void Motion::take_pose(const float* observation) noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (!starts_from_observation(i) || !is_plausible(i, observation)) continue;
    const float position = observation[rules_->pose_elements[i]];
    std::int32_t& votes = pose_votes_[i];
    // A joint that follows its target is somewhere between the start and that.
    const auto [from, to] = std::minmax(pose_[i], action_[i]);
    if (votes >= 0 && position > from - pose_tolerance && position < to + pose_tolerance) {
      votes += votes < INT32_MAX;
    } else if (votes > 0) {
      --votes;
    } else {
      votes = 1;
      start_at(i, pose_[i] = position);
    }
  }
}

/// A gripper's reading may be in other units than its action. So it only says how far along the way
/// from the safe action to the policy's the gripper starts.
void Motion::start_grippers(const float* target, const float* observation) noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (rules_->kinds[i] != ActionKind::gripper || rules_->pose_elements[i] < 0) continue;
    const auto [from, to] = std::minmax(safe_[i], target[i]);
    start_at(i, std::clamp(observation[rules_->pose_elements[i]], from, to));
  }
}

void Motion::approach(const float* target, const float* observation, Status& status) noexcept {
  if (is_new_) start_grippers(target, observation);
  is_new_ = false;
  if (extras_move_) move_extras(target);
  const bool blends = blend_call_ + 1 < interface_->blend_calls;
  blend_call_ += blends;
  for (std::size_t i = 0; blends && i < action_.size(); ++i) {
    scratch_[i] = between(from_[i], target[i], blend_call_, interface_->blend_calls);
    if (scratch_[i] < rules_->low[i] || scratch_[i] > rules_->high[i])
      warn(status, change_limited, i);
  }
  move_to(blends ? scratch_.data() : target, status);
  is_direct_ = !blends && !extras_move_ && interface_->options.max_change.empty();
  if (pose_calls_) pose_calls_ = is_direct_ ? 0 : pose_calls_ - 1;
}

std::uint32_t Motion::calls_to_reach(const float* target) const noexcept {
  const std::vector<float>& limit = interface_->options.max_change;
  double calls = interface_->blend_calls;
  for (std::size_t i = 0; i < limit.size(); ++i) {
    if (rules_->kinds[i] == ActionKind::delta) continue;
    calls = std::max(calls, std::abs(double{target[i]} - action_[i]) / limit[i]);
  }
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
  const std::vector<float>& limit = interface_->options.max_change;
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (rules_->kinds[i] == ActionKind::delta) action_[i] = 0;  // it is itself the change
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
  for (std::size_t i = 0; i < extras_.size(); ++i) {
    if (!rules_->keeps_extra[i]) extras_[i] = rules_->safe_extras[i];
  }
  std::copy(rules_->safe_calls.begin(), rules_->safe_calls.end(), goal_calls_.begin());
  for (std::size_t i = 0; i < action_.size(); ++i) {
    if (rules_->kinds[i] == ActionKind::delta) action_[i] = 0;
    from_[i] = action_[i];
    goal_[i] = rules_->kinds[i] == ActionKind::gripper ? action_[i] : safe_[i];
  }
}

void Motion::move_to_safe(Status& status) noexcept {
  latched_call_ += latched_call_ < never_latch;
  for (std::size_t i = 0; i < action_.size(); ++i)
    scratch_[i] = between(from_[i], goal_[i], latched_call_, goal_calls_[i]);
  move_to(scratch_.data(), status);
}

const float* Motion::without_deltas() noexcept {
  for (std::size_t i = 0; i < action_.size(); ++i)
    scratch_[i] = rules_->kinds[i] == ActionKind::delta ? 0 : action_[i];
  return scratch_.data();
}

}  // namespace td3::detail
