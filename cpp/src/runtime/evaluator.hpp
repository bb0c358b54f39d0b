// The part of the guard that needs no history: one evaluation, checked on both sides.
#pragma once

#include "runtime/backend.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/validator.hpp"
#include "td3/policy.hpp"

namespace td3::detail {

class Evaluator {
 public:
  explicit Evaluator(const Policy& policy)
      : policy_(policy), validator_(policy.contract()), engine_(backend_of(policy).make_engine()) {}

  /// Real-time. With an ok status, the action is finite and within bounds and the state is finite;
  /// otherwise the outputs mean nothing.
  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept {
    const FloatMode mode(policy_.is_real_time());
    const Status status = propose(observation, state, action, next_state);
    if (status.warnings & action_clipped) validator_.clip(action);
    return status;
  }

  /// The same, but it leaves the floating-point mode alone, and only warns of an action that is out
  /// of bounds.
  Status propose(const float* observation, const float* state, float* action,
                 float* next_state) noexcept {
    Status status = validator_.inputs(observation, state);
    if (!status.ok()) return status;
    const Status computed = engine_->run(observation, state, action, next_state);
    if (!computed.ok()) return computed;
    validator_.outputs(action, next_state, status);
    return status;
  }

  /// Real-time, and only for a real-time policy. See Engine::prepare().
  void prepare(const float* observation, const float* state) noexcept {
    const FloatMode mode;
    engine_->prepare(observation, state);
  }

  const Policy& policy() const noexcept { return policy_; }

 private:
  Policy policy_;  // before the engine, which it must outlive
  Validator validator_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace td3::detail
