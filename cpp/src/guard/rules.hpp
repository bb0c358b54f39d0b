// What the guard does for one policy: its contract, the defaults for its kinds, and the options.
// Nothing here is real-time. An exported header is written from the same rules.
#pragma once

#include "guard/interface.hpp"

namespace td3::detail {

/// For each of the caller's elements, the policy's. Empty where the two orders are the same.
using Order = std::vector<std::uint32_t>;
/// Places in the caller's observation.
using Elements = std::vector<std::uint32_t>;

/// A gravity vector or a quaternion, and how far it may lean.
struct TiltRule {
  /// x, y and z, and then a quaternion's w.
  Elements elements;
  double radians;
  float least_cosine;
};

/// Elements that must not all keep their bits.
struct FrozenRule {
  Elements elements;
  std::uint32_t calls;
  /// It counts only if they have changed before, and only while the joints move.
  bool needs_motion;
};

/// An element that shows motion once it has changed by more than the threshold.
struct JointSignal {
  std::uint32_t element;
  float threshold;
};

/// The scales by which a sample and an action count as wild. Both are in the policy's order.
struct RunawayRule {
  /// Of the check vectors' observations.
  std::vector<float> centre, spread;
  /// A value between them is never wild. Where no range is stated, low is above high.
  std::vector<float> range_low, range_high;
  /// How far from the safe action each action may be. Infinite for one that a tanh bounds.
  std::vector<float> reach;
  bool is_unstable = false;
};

enum class Gain { none, stiffness, damping };
/// By the usual names of extras, in any case.
Gain gain_named(std::string_view name);

/// Lists are in the caller's order, and times are counted in calls of step().
struct Rules {
  /// Throws td3::Error for a policy that does not fit the interface.
  Rules(const Contract& contract, const Interface& interface);

  Order observation_order, action_order;

  std::vector<ActionKind> kinds;
  std::vector<float> low, high, safe;
  /// [name][action]: while the policy runs, and after a latch.
  std::vector<float> extras, safe_extras;
  /// Those that have no safe value: a latch leaves them wherever they are.
  std::vector<bool> keeps_extra;
  /// For each action: the calls from the last one to the safe one.
  std::vector<std::uint32_t> safe_calls;
  /// The calls in which the extras come back after a latch.
  std::uint32_t rise_calls = 0;
  /// For each action, the element that observes its joint's position, or -1.
  std::vector<std::int32_t> pose_elements;
  /// For each action: a joint that is observed outside them has a bad sensor, and is no start.
  std::vector<float> pose_low, pose_high;

  /// An open end is the largest float. Both are empty if all are open.
  std::vector<float> limit_low, limit_high;
  std::vector<TiltRule> tilts;
  std::vector<FrozenRule> frozen;
  std::vector<JointSignal> joints;
  /// In the policy's order: an action outside them has run away. Both may be empty.
  std::vector<float> target_low, target_high;
  /// None where the memory cannot run away.
  std::optional<RunawayRule> runaway;
};

}  // namespace td3::detail
