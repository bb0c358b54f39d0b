// A runner's options, checked against its first policy. None of this is real-time.
#pragma once

#include <limits>

#include "td3/runner.hpp"

namespace td3::detail {

/// The `hold_steps` of Python's fallback="raise", whose caller gets an exception instead.
inline constexpr std::uint32_t never_latch = std::numeric_limits<std::uint32_t>::max();

/// What the first policy and the options settle for the runner's whole life.
struct Interface {
  /// Throws td3::Error for options that do not fit.
  Interface(const Contract& first, RunnerOptions given);

  /// Rounded up.
  std::uint32_t calls_in(double seconds) const;

  /// Its lists of numbers have their full length, and its lists of names are the caller's order.
  RunnerOptions options;
  std::size_t observation_size, action_size;
  /// Whether the caller gave bounds beside the contract's.
  bool has_bounds;
  /// Whether observation_limit was one number for all.
  bool has_one_limit;
  std::optional<double> period;
  /// Calls of step(): for each step of the policy, in a blend, and that may hold an action.
  std::uint32_t ratio = 1, blend_calls = 0, hold_calls = 0;
  /// A latch comes once most of this many calls have failed. Never, if it is 0.
  std::uint32_t window_calls = 0;
  std::vector<std::string> extra_names;
  /// Room for the policy's memory in a record.
  std::size_t record_state_size;
};

/// Where a term's elements, or one element, lie in the caller's order. Throws td3::Error.
Term find_term(const Contract& contract, const Interface& interface, std::string_view name);

}  // namespace td3::detail
