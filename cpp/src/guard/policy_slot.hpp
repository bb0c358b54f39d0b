#pragma once

#include "guard/rules.hpp"
#include "guard/runaway.hpp"
#include "guard/sensors.hpp"
#include "runtime/evaluator.hpp"

namespace td3::detail {

/// What steps change in a slot.
struct Workspace {
  Workspace(const Contract& contract, const Rules& rules);

  SensorCheck sensors;
  std::optional<RunawayCheck> runaway;
  /// In the policy's order.
  std::vector<float> observation, action, state, next_state;
};

/// One policy in a runner: all that a swap replaces.
struct PolicySlot {
  /// Not real-time. Throws td3::Error for a policy that does not fit the interface.
  PolicySlot(const Policy& policy, const Interface& interface);
  PolicySlot(const PolicySlot&) = delete;

  Evaluator evaluator;
  const Rules rules;
  /// prepare() works on a copy in the second.
  Workspace live, spare;
  /// Later slots have higher numbers.
  std::uint64_t number = 0;
};

/// Throws td3::Error if `next` would lose what the guard knows of the actions under `before`.
void expect_same_kinds(const PolicySlot& before, const PolicySlot& next,
                       const Interface& interface);

}  // namespace td3::detail
