// The part of the guard that needs no history: one evaluation, checked on both sides.
#pragma once

#include "runtime/backend.hpp"
#include "td3/policy.hpp"

namespace td3::detail {

/// The first element that is NaN or infinite, or -1. It reads bits, which no compiler flag weakens.
std::int32_t first_non_finite(const float* values, std::size_t size) noexcept;

class Evaluator {
 public:
  /// `engine` stands in for the policy's own, if given.
  explicit Evaluator(const Policy& policy, std::unique_ptr<Engine> engine = nullptr);

  /// Real-time. With an ok status, the action is finite and within bounds and the state is finite;
  /// otherwise the outputs mean nothing.
  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept;

  /// The same, but it leaves the floating-point mode alone, and only warns of an action that is out
  /// of bounds.
  Status propose(const float* observation, const float* state, float* action,
                 float* next_state) noexcept;

  const Policy& policy() const noexcept { return policy_; }

 private:
  Policy policy_;  // before the engine, which it must outlive
  std::unique_ptr<Engine> engine_;
};

}  // namespace td3::detail
