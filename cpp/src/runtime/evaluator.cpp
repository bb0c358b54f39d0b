#include "runtime/evaluator.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/float_mode.hpp"

namespace td3::detail {
namespace {

/// The usual case, no match, is one pass without branches, which compilers vectorise.
template <class Test>
std::int32_t first_where(std::size_t size, Test test) noexcept {
  int any = 0;
  for (std::size_t i = 0; i < size; ++i) any |= test(i);
  if (!any) return -1;
  std::size_t i = 0;
  while (i + 1 < size && !test(i)) ++i;
  return static_cast<std::int32_t>(i);
}

std::int32_t first_outside(const float* values, const std::vector<float>& low,
                           const std::vector<float>& high) noexcept {
  return first_where(low.size(), [&](std::size_t i) {
    return int{values[i] < low[i]} | int{values[i] > high[i]};
  });
}

void warn(Status& status, Warning warning, std::int32_t element) noexcept {
  if (element < 0) return;
  if (status.warnings == 0) status.element = element;
  status.warnings |= warning;
}

}  // namespace

std::int32_t first_non_finite(const float* values, std::size_t size) noexcept {
  return first_where(size, [values](std::size_t i) {
    constexpr std::uint32_t exponent = 0x7F800000;
    std::uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    return (bits & exponent) == exponent;
  });
}

Evaluator::Evaluator(const Policy& policy, std::unique_ptr<Engine> engine)
    : policy_(policy),
      engine_(engine ? std::move(engine) : policy.implementation().make_engine()) {}

Status Evaluator::run(const float* observation, const float* state, float* action,
                      float* next_state) noexcept {
  const FloatMode mode(policy_.is_real_time());
  const Contract& contract = policy_.contract();
  const Status status = propose(observation, state, action, next_state);
  for (std::size_t i = 0; (status.warnings & action_clipped) && i < contract.action_size; ++i) {
    action[i] = std::clamp(action[i], contract.action_low[i], contract.action_high[i]);
  }
  return status;
}

Status Evaluator::propose(const float* observation, const float* state, float* action,
                          float* next_state) noexcept {
  const Contract& contract = policy_.contract();
  Status status;
  const auto faulty = [&](const float* values, std::size_t size, Fault fault) {
    status.element = first_non_finite(values, size);
    if (status.element >= 0) status.fault = fault;
    return !status.ok();
  };
  if (faulty(observation, contract.observation_size, Fault::non_finite_observation) ||
      faulty(state, contract.state_size, Fault::non_finite_state)) {
    return status;
  }
  status = engine_->run(observation, state, action, next_state);
  if (!status.ok() || faulty(action, contract.action_size, Fault::non_finite_action) ||
      faulty(next_state, contract.state_size, Fault::non_finite_state)) {
    return status;
  }

  warn(status, action_clipped, first_outside(action, contract.action_low, contract.action_high));
  warn(status, observation_out_of_range,
       first_outside(observation, contract.observation_low, contract.observation_high));
  return status;
}

}  // namespace td3::detail
