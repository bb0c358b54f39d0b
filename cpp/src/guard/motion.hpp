// How the action and the extras move: to the policy's, and after a latch to the safe ones.
#pragma once

#include "floats.hpp"
#include "guard/rules.hpp"

namespace td3::detail {

inline void warn(Status& status, Warning warning, std::size_t element) noexcept {
  if (status.ok() && status.warnings == 0) status.element = static_cast<std::int32_t>(element);
  status.warnings |= warning;
}

/// All lists are in the caller's order, and all but the constructor is real-time.
class Motion {
 public:
  /// It keeps a reference to the rules, until take_over() gives it others.
  Motion(const Interface& interface, const Rules& rules);

  /// Without a pose, joint positions start from the next observation.
  void reset(const float* pose) noexcept;
  /// After a swap. While it is latched, nothing moves.
  void take_over(const Rules& rules) noexcept;
  /// As if it had just been made: the extras are the policy's.
  void restart() noexcept;

  /// The element of a joint that is too far outside its bounds to start from, or -1.
  std::int32_t wild_pose(const float* observation) const noexcept {
    return needs_pose_ ? find_wild_pose(observation) : -1;
  }
  /// A good step, towards the policy's action within its bounds.
  void follow(const float* target, const float* observation, Status& status) noexcept {
    if (!is_direct_) return approach(target, observation, status);
    copy_floats(action_.data(), target, action_.size());
  }
  /// Keeps the present action, for go_back().
  void remember() noexcept;
  void go_back(Status& status) noexcept;

  /// The extras become the safe ones at once, and settle() moves the action.
  void latch() noexcept;
  void settle(Status& status) noexcept;

  /// What the caller gets. Unless the policy has just given it, a delta is 0.
  const float* action(bool is_fresh, bool is_ok) noexcept {
    return is_fresh || !has_deltas_ ? action_.data() : without_deltas(is_ok);
  }
  bool has_deltas() const noexcept { return has_deltas_; }
  /// These stay in place.
  const std::vector<float>& extras() const noexcept { return extras_; }
  const std::vector<float>& safe_action() const noexcept { return safe_; }

 private:
  void adopt(const Rules& rules) noexcept;
  void start_at(std::size_t i, float value) noexcept;
  bool starts_from_observation(std::size_t i) const noexcept;
  std::int32_t find_wild_pose(const float* observation) const noexcept;
  void approach(const float* target, const float* observation, Status& status) noexcept;
  std::uint32_t calls_to_reach(const float* target) const noexcept;
  void move_extras(const float* target) noexcept;
  void move_to(const float* wanted, Status& status) noexcept;
  const float* without_deltas(bool is_ok) noexcept;

  const Interface& interface_;
  const Rules* rules_ = nullptr;
  /// What the caller got last, deltas aside; before any step, the pose.
  std::vector<float> action_;
  /// The ends of a blend, or of the way to the safe action.
  std::vector<float> from_, goal_;
  std::vector<std::uint32_t> goal_calls_;
  std::vector<float> safe_, remembered_, scratch_, extras_, extras_from_;
  std::uint32_t blend_call_ = 0, latched_call_ = 0, extras_call_ = 0, extras_calls_ = 0;
  bool has_deltas_ = false, is_latched_ = false, needs_pose_ = false;
  /// The extras are on their way to the policy's; and they come from the safe ones.
  bool extras_move_ = false, extras_rise_ = false;
  /// Nothing is under way, and there is no change limit.
  bool is_direct_ = false;
};

}  // namespace td3::detail
