#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "td3/abi.hpp"

namespace td3 {

/// The newest policy format that this build reads.
inline constexpr int format_version = 2;

/// A policy file's metadata, by key.
using Metadata = std::map<std::string, std::string>;

/// Numbers that a controller needs, by their names, with one for each action.
using Extras = std::map<std::string, std::vector<float>>;

/// What a term measures, in SI units and the base's frame. Gravity has the length 1, and is (0, 0,
/// -1) when upright.
enum class TermKind : std::uint8_t {
  unknown,
  joint_position,
  joint_velocity,
  angular_velocity,
  linear_velocity,
  gravity,
  velocity_command,
};

/// The order of a gravity term that is given as the base's orientation in the world.
enum class Quaternion : std::uint8_t { none, wxyz, xyzw };

/// What an action commands. A `delta` is a change to apply once. A `gripper` keeps its last value
/// on any fault.
enum class ActionKind : std::uint8_t {
  unknown,
  joint_position,
  joint_velocity,
  joint_torque,
  delta,
  gripper
};

/// What one extreme reading does to a policy's memory. A `history` drops it after a fixed time.
/// With `feedback` it fades or stays, as in a filter or an integrator. In an `unstable` one it
/// grows.
enum class MemoryKind : std::uint8_t { history, feedback, unstable };

/// The enumerator's name, in static storage.
const char* to_string(TermKind kind) noexcept;
const char* to_string(Quaternion order) noexcept;
const char* to_string(ActionKind kind) noexcept;
const char* to_string(MemoryKind kind) noexcept;

/// A named run of observation elements, such as one key of a Dict observation.
struct Term {
  std::string name;
  std::size_t offset = 0;
  std::size_t size = 0;
  TermKind kind = TermKind::unknown;
  /// What the file states, in radians and seconds. Infinity turns a default off.
  std::optional<double> max_tilt = std::nullopt, frozen_after = std::nullopt;
  Quaternion quaternion = Quaternion::none;
};

/// What a policy file says about its inputs and outputs. An empty list means unknown.
struct Contract {
  std::size_t observation_size = 0;
  std::size_t action_size = 0;
  /// The number of elements in the policy's memory.
  std::size_t state_size = 0;

  std::vector<std::string> observation_names;
  std::vector<std::string> action_names;
  std::vector<Term> observation_terms;

  /// The range seen in training; infinite where it is unknown. One per element, like the bounds.
  std::vector<float> observation_low, observation_high;
  /// The actions' bounds. Infinite where an action is unbounded.
  std::vector<float> action_low, action_high;
  /// The action that a latch gives.
  std::vector<float> safe_action;
  /// Numbers for the motors, such as "stiffness". A controller takes Runner::extra() instead, which
  /// a latch changes.
  Extras extras;

  /// One for each action.
  std::vector<ActionKind> action_kinds;
  /// For each action: whether a tanh reaches its bounds, so that being there is no clip.
  std::vector<bool> action_saturates;
  /// An observation outside them is a fault. Infinite where the file states none.
  std::vector<float> observation_limit_low, observation_limit_high;
  /// Seconds from the last action to the safe one at a latch, if the file states them.
  std::optional<double> safe_time;
  /// What a latch makes of the extras, as far as the file states it.
  Extras safe_extras;

  /// Whether it has a gravity term, and joint positions for all its actions but grippers.
  bool is_legged() const noexcept;

  /// Seconds between two steps.
  std::optional<double> period;

  /// The check vectors that loading runs, row after row. With memory they are one sequence,
  /// starting from a zero state.
  std::vector<float> check_observations;
  /// The expected action for each check observation.
  std::vector<double> check_actions;
  /// The largest difference from a check action that a back end may show, per action.
  std::vector<double> tolerance;

  /// False for a bare ONNX file: only its sizes are known, and its checksum is merely computed.
  bool sealed = false;
  std::uint64_t checksum = 0;

  /// The `td3.*` entries that all of the above was read from.
  Metadata metadata;

  /// No file states it: the policy is tried when it loads.
  MemoryKind memory_kind = MemoryKind::feedback;

  /// Outside them is observation_out_of_range: the range seen, with the file's margin if it has
  /// one.
  std::vector<float> observation_warning_low, observation_warning_high;
  /// Outside them is observation_outside_space: the env's Box, where training never left it.
  std::vector<float> observation_space_low, observation_space_high;
};

}  // namespace td3
