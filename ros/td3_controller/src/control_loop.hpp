// All that the controller does, on arrays of doubles in place of ROS's interfaces.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "binding.hpp"
#include "td3/runner.hpp"
#include "triple_buffer.hpp"

namespace td3_controller {

struct Report {
  bool is_active = false;
  td3::Status status;
  td3::Counters counters;
  /// The interface behind the fault, if one is. It lives as long as the loop.
  const std::string* interface = nullptr;
  /// A state interface whose present reading would refuse a reset.
  const std::string* unusable_state = nullptr;
  bool is_cmd_vel_stale = false;
};

/// Its methods belong to the control thread, unless they say otherwise.
class ControlLoop {
 public:
  /// Throws td3::Error for what cannot be bound, and for settings that the runner refuses.
  ControlLoop(const td3::Policy& policy, const Settings& settings, double control_period);

  /// Any thread.
  const Binding& binding() const noexcept { return binding_; }
  bool uses_cmd_vel() const noexcept;

  /// To fill before activate(), update() and deactivate(); NaN for what could not be read.
  td3::Span<double> states() noexcept { return states_; }
  /// To send after them. They are finite once the loop has been activated.
  td3::Span<const double> commands() const noexcept { return commands_; }

  /// Starts from the present pose. Throws td3::Error, naming a reading that it cannot start from.
  void activate();
  /// Real-time. `period` is the seconds since the last call.
  void update(double period) noexcept;
  /// Real-time. This command could not be sent, which makes the next update a fault.
  void note_failed_write(std::size_t command) noexcept { failed_ = &binding_.commands[command]; }
  /// Real-time. Gives commands that are safe to leave in force.
  void deactivate() noexcept;

  /// Any thread, and not real-time. Forward and sideways in m/s, and about z in rad/s.
  void set_cmd_vel(const std::array<double, 3>& velocity, double age = 0);
  /// Any thread. The next update latches, also if that is after an activation.
  void trip() noexcept { request_.store(Request::trip); }
  /// Any thread, and not real-time. The next update leaves the latch, from the present pose.
  /// Throws td3::Error, with the reason why it will not.
  void request_reset();
  /// Any thread, and not real-time.
  Report report();

 private:
  enum class Request { none, trip, reset };
  struct CmdVel {
    std::array<double, 3> velocity;
    double age;
  };
  /// One for each action; null for one that the policy lacks.
  struct Gains {
    const float *stiffness = nullptr, *damping = nullptr;
  };

  Gains gains_of(const td3::Runner& runner) const;
  bool is_plausible_position(std::size_t action) const noexcept;
  const std::string* find_invalid_state() const noexcept;
  const std::string* find_unusable_state() const noexcept;
  const std::string* interface_behind(td3::Status status) const noexcept;
  void start_from_pose() noexcept;
  void observe() noexcept;
  double effort(std::size_t action) const noexcept;
  void write_commands() noexcept;
  void write_gains(const Gains& gains) noexcept;

  const Binding binding_;
  const td3::Policy policy_;
  const td3::RunnerOptions options_;
  const double cmd_vel_timeout_;
  td3::Runner runner_;
  /// It stays latched, to tell what a latch makes of the gains.
  td3::Runner latched_runner_;
  Gains gains_, safe_gains_;

  std::vector<double> states_, observation_, action_, targets_, commands_;
  double cmd_vel_age_;
  const std::string* failed_ = nullptr;
  Report report_;

  std::atomic<Request> request_{Request::none};
  TripleBuffer<CmdVel> cmd_vel_;
  TripleBuffer<Report> reports_;
  /// Makes the other threads one, for those buffers. The control thread never takes it.
  std::mutex mutex_;
};

}  // namespace td3_controller
