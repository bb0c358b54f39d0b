#pragma once

#include <cstdint>

namespace td3 {

/// Why a step did not give the policy's action. The numbers are stable: they cross the network.
enum class Fault : std::uint8_t {
  none = 0,
  non_finite_observation = 1,
  non_finite_action = 2,
  non_finite_state = 3,
  stale_observation = 4,
  observation_beyond_limit = 5,
  wrong_size = 6,
  missed_deadline = 7,
  backend_failed = 8,
  tilted = 9,
  tripped = 10,
  frozen_observation = 11,
  runaway = 12,
};

/// Bits of Status::warnings. A warning leaves ok() true.
enum Warning : std::uint32_t {
  action_clipped = 1u << 0,
  observation_out_of_range = 1u << 1,
  change_limited = 1u << 2,
  /// Always together with observation_out_of_range.
  observation_outside_space = 1u << 3,
};

struct Status {
  Fault fault = Fault::none;
  /// The runner gives the safe action until reset(). `fault` is then the one that latched it.
  bool latched = false;
  std::uint32_t warnings = 0;
  /// Index of the element behind the fault, or else behind the first warning; -1 if there is none.
  std::int32_t element = -1;

  constexpr bool ok() const noexcept { return fault == Fault::none; }
};

/// The enumerator's name, in static storage. Safe on any thread.
const char* to_string(Fault fault) noexcept;

}  // namespace td3
