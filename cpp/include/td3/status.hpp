#pragma once

#include <cstdint>

namespace td3 {

/// Why a step did not give the policy's action. The numbers are stable: they cross the network.
enum class Fault : std::uint8_t {
  /// The step is ok.
  none = 0,
  /// An observation element is NaN or infinite.
  non_finite_observation = 1,
  /// The policy computed NaN or infinity for an action.
  non_finite_action = 2,
  /// The policy's memory became NaN or infinite.
  non_finite_state = 3,
  /// The observation is older than RunnerOptions::max_age, or has no age.
  stale_observation = 4,
  /// An observation element is beyond its limit, or gravity is far from the length 1.
  observation_beyond_limit = 5,
  /// The observation or the action buffer has the wrong size.
  wrong_size = 6,
  /// A client got no reply from its server in time.
  missed_deadline = 7,
  /// ONNX Runtime, torch, the GPU or the server reported an error.
  backend_failed = 8,
  /// The robot leans more than RunnerOptions::max_tilt.
  tilted = 9,
  /// Runner::trip() was called.
  tripped = 10,
  /// A term has not changed for RunnerOptions::frozen_after, as when a sensor's driver hangs.
  frozen_observation = 11,
  /// The policy's memory or action has grown out of control.
  runaway = 12,
};

/// Bits of Status::warnings. A warning leaves Status::ok() true.
enum Warning : std::uint32_t {
  /// A bound cut the action.
  action_clipped = 1u << 0,
  /// An observation element is well outside the range seen in training.
  observation_out_of_range = 1u << 1,
  /// RunnerOptions::max_change held the action back, or a joint is still outside its bounds.
  change_limited = 1u << 2,
  /// An element is outside the env's observation space. It comes with observation_out_of_range.
  observation_outside_space = 1u << 3,
};

/// The result of one step.
struct Status {
  /// Why the action is not the policy's, or Fault::none.
  Fault fault = Fault::none;
  /// The runner gives the safe action until reset(). `fault` is then the one that latched it.
  bool latched = false;
  /// Bits of Warning.
  std::uint32_t warnings = 0;
  /// Index of the element behind the fault, or else behind the first warning; -1 if there is none.
  std::int32_t element = -1;

  /// Whether the step had no fault.
  constexpr bool ok() const noexcept { return fault == Fault::none; }
};

/// The enumerator's name, in static storage. Safe on any thread.
const char* to_string(Fault fault) noexcept;

}  // namespace td3
