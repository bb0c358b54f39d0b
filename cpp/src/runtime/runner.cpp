// The guard: what a control loop gets when the policy cannot answer.
#include "td3/runner.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/evaluator.hpp"
#include "text.hpp"

namespace td3 {
namespace {

using namespace detail;

RunnerOptions checked(RunnerOptions options, const Contract& contract) {
  if (options.safe_action.empty()) options.safe_action = contract.safe_action;
  const std::vector<float>& safe = options.safe_action;
  if (safe.size() != contract.action_size) {
    throw Error(join("safe_action has ", safe.size(), " elements, but the policy has ",
                     contract.action_size, " actions"));
  }
  for (std::size_t i = 0; i < safe.size(); ++i) {
    if (!std::isfinite(safe[i]) || safe[i] < contract.action_low[i] ||
        safe[i] > contract.action_high[i]) {
      throw Error(join("safe_action[", i, "] is ", safe[i], ", but must be finite and from ",
                       contract.action_low[i], " to ", contract.action_high[i]));
    }
  }
  if (options.max_age && !(*options.max_age >= 0)) throw Error("max_age must not be negative");
  if (options.observation_limit && !(*options.observation_limit > 0)) {
    throw Error("observation_limit must be positive");
  }
  return options;
}

}  // namespace

struct Runner::Data {
  Data(const Policy& policy, const RunnerOptions& given)
      : options(checked(given, policy.contract())),
        evaluator(policy),
        output(options.safe_action),
        proposed(policy.action_size()),
        state(policy.state_size()),
        next_state(policy.state_size()) {}

  Status screen(Span<const float> observation, Span<float> action, double age) const noexcept {
    if (observation.size() != evaluator.policy().observation_size() ||
        action.size() != output.size() || !observation.data() || !action.data()) {
      return {Fault::wrong_size};
    }
    if (options.max_age && !(age <= *options.max_age)) return {Fault::stale_observation};
    if (options.observation_limit) {
      for (std::size_t i = 0; i < observation.size(); ++i) {
        const float value = observation.data()[i];
        if (std::isfinite(value) && std::abs(value) > *options.observation_limit) {
          return {Fault::observation_beyond_limit, false, 0, static_cast<std::int32_t>(i)};
        }
      }
    }
    return {};
  }

  void accept() noexcept {
    output.swap(proposed);
    state.swap(next_state);
    faults_in_a_row = 0;
  }

  void hold_or_latch() noexcept {
    if (options.hold_steps == RunnerOptions::never_latch) return;
    if (faults_in_a_row++ < options.hold_steps) return;
    status.latched = true;
    make_output_safe();
  }

  void make_output_safe() noexcept {
    std::copy(options.safe_action.begin(), options.safe_action.end(), output.begin());
  }

  const RunnerOptions options;
  Evaluator evaluator;
  /// What the caller gets: the last good action, or the safe one before it and once latched.
  std::vector<float> output;
  std::vector<float> proposed, state, next_state;
  std::uint32_t faults_in_a_row = 0;
  Status status;
};

Runner::Runner(const Policy& policy, const RunnerOptions& options)
    : data_(std::make_unique<Data>(policy, options)) {}
Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

Status Runner::step(Span<const float> observation, Span<float> action,
                    double age_seconds) noexcept {
  Data& data = *data_;
  if (!data.status.latched) {
    data.status = data.screen(observation, action, age_seconds);
    if (data.status.ok()) {
      data.status = data.evaluator.run(observation.data(), data.state.data(), data.proposed.data(),
                                       data.next_state.data());
    }
    if (data.status.ok()) {
      data.accept();
    } else {
      data.hold_or_latch();
    }
  }
  if (action.size() == data.output.size() && action.data()) {
    std::copy(data.output.begin(), data.output.end(), action.data());
  }
  return data.status;
}

void Runner::reset() noexcept {
  std::fill(data_->state.begin(), data_->state.end(), 0.0f);
  data_->make_output_safe();
  data_->faults_in_a_row = 0;
  data_->status = {};
}

Status Runner::status() const noexcept { return data_->status; }
const Policy& Runner::policy() const noexcept { return data_->evaluator.policy(); }

}  // namespace td3
