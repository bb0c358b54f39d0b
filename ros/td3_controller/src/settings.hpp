#pragma once

#include <map>
#include <string>
#include <vector>

namespace td3_controller {

/// The controller's parameters, under the same names. docs/ros2-control.md describes them.
struct Settings {
  std::vector<std::string> joints;
  std::string imu;
  /// State interfaces, by the name of the term that they fill.
  std::map<std::string, std::vector<std::string>> terms;
  double cmd_vel_timeout = 0.5;

  /// For actions without a kind: "position", "velocity" or "effort".
  std::string command_interface;
  bool gripper_is_position = false;
  /// [low, high], by the robot's name for a joint that a delta moves.
  std::map<std::string, std::vector<double>> position_limits;

  /// "interfaces", "effort" or "ignore". A policy with gains needs one.
  std::string gains;
  std::string stiffness_interface = "kp", damping_interface = "kd";
  /// One for each action, or one for all.
  std::vector<double> max_effort, max_change;

  double blend_time = 1;
  /// 0 leaves the policy's.
  double max_tilt = 0;
};

}  // namespace td3_controller
