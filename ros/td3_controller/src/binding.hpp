// Which state interfaces each of a policy's terms reads, and which command interfaces each action
// writes. Nothing here is real-time.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "settings.hpp"
#include "td3/contract.hpp"

namespace td3_controller {

/// Where one term comes from.
struct Source {
  enum class Kind { states, orientation, cmd_vel };

  td3::Term term;
  Kind kind = Kind::states;
  /// Places in Binding::states: one for each element, or an orientation's x, y, z and w.
  std::vector<std::size_t> states;
};

/// How one action reaches its joint.
struct Drive {
  /// Never unknown.
  td3::ActionKind kind = td3::ActionKind::unknown;
  /// Places in Binding::commands.
  std::size_t command = 0;
  std::optional<std::size_t> stiffness, damping;
  /// Places in Binding::states.
  std::optional<std::size_t> position, velocity;
  /// If set, the command is the effort that the action and the gains make, within this.
  std::optional<double> max_effort;
  /// The range of the position that is the target.
  double low = 0, high = 0;

  bool is_position() const noexcept {
    return kind != td3::ActionKind::joint_velocity && kind != td3::ActionKind::joint_torque;
  }
};

struct Binding {
  /// Full names of interfaces, such as "knee/position".
  std::vector<std::string> states, commands;
  std::vector<Source> sources;
  /// One for each action.
  std::vector<Drive> drives;
  /// The names of the extras; empty for one that the policy lacks.
  std::string stiffness, damping;
};

/// Throws a td3::Error that names everything that cannot be bound.
Binding bind_interfaces(const td3::Contract& contract, const Settings& settings);

}  // namespace td3_controller
