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

  /// The element of a joint whose reading is too far out to start from, or -1.
  std::int32_t wild_pose(const float* observation) const noexcept {
    return pose_calls_ ? find_wild_pose(observation) : -1;
  }
  /// Any sample, faulty or not. At the start, its good joint readings give the pose or correct it.
  void observe(const float* observation) noexcept {
    if (pose_calls_) take_pose(observation);
  }
  /// A good step, towards the policy's action within its bounds.
  void follow(const float* target, const float* observation, Status& status) noexcept {
    if (!is_direct_) return approach(target, observation, status);
    copy_floats(action_.data(), target, action_.size());
  }
  /// Keeps the present action, for go_back().
  void remember() noexcept;
  void go_back(Status& status) noexcept;

  /// The extras become the safe ones at once, and move_to_safe() moves the action.
  void latch() noexcept;
  void move_to_safe(Status& status) noexcept;

  /// What the caller gets. Unless the policy has just given it, a delta is 0.
  const float* action(bool is_fresh) noexcept {
    return is_fresh || !has_deltas_ ? action_.data() : without_deltas();
  }
  bool has_deltas() const noexcept { return has_deltas_; }
  /// These stay in place.
  const std::vector<float>& extras() const noexcept { return extras_; }
  const std::vector<float>& safe_action() const noexcept { return safe_; }

 private:
  void adopt(const Rules& rules) noexcept;
  void start_at(std::size_t i, float value) noexcept;
  bool starts_from_observation(std::size_t i) const noexcept;
  bool is_plausible(std::size_t i, const float* observation) const noexcept;
  void take_pose(const float* observation) noexcept;
  void start_grippers(const float* target, const float* observation) noexcept;
  std::int32_t find_wild_pose(const float* observation) const noexcept;
  void approach(const float* target, const float* observation, Status& status) noexcept;
  std::uint32_t calls_to_reach(const float* target) const noexcept;
  void move_extras(const float* target) noexcept;
  void move_to(const float* wanted, Status& status) noexcept;
  const float* without_deltas() noexcept;

  const Interface* interface_;
  const Rules* rules_ = nullptr;
  /// What the caller got last, deltas aside; before any step, the pose.
  std::vector<float> action_;
  /// The ends of a blend, or of the way to the safe action.
  std::vector<float> from_, goal_;
  std::vector<std::uint32_t> goal_calls_;
  std::vector<float> safe_, remembered_, scratch_, extras_, extras_from_;
  /// Each joint's observed start, and the samples for it less those against; -1 before the first.
  std::vector<float> pose_;
  std::vector<std::int32_t> pose_votes_;
  /// The good steps that are left in which the pose is still checked.
  std::uint64_t pose_calls_ = 0;
  std::uint32_t blend_call_ = 0, latched_call_ = 0, extras_call_ = 0, extras_calls_ = 0;
  bool has_deltas_ = false, is_latched_ = false;
  /// Neither a pose nor a step has said where the grippers are.
  bool is_new_ = true;
  /// The extras are on their way to the policy's; and they come from the safe ones.
  bool extras_move_ = false, extras_rise_ = false;
  /// Nothing is under way, and there is no change limit.
  bool is_direct_ = false;
};

}  // namespace td3::detail
