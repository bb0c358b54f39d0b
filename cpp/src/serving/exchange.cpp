#include "serving/exchange.hpp"

#include <utility>

#include "runtime/backend.hpp"

namespace td3::detail::serving {
namespace {

class RemoteEngine final : public Engine {
 public:
  RemoteEngine(Exchange::Outcome& outcome, const Contract& contract)
      : outcome_(outcome), contract_(contract) {}

  /// A reply is given once, and only to the policy that it was asked for.
  Status run(const float*, const float*, float* action, float* next_state) noexcept override {
    const Status status = std::exchange(outcome_.status, {Fault::missed_deadline});
    if (!status.ok()) return status;
    if (outcome_.checksum != contract_.checksum) return {Fault::backend_failed};
    const std::size_t split = contract_.action_size * sizeof(float);
    outcome_.reply.copy(reinterpret_cast<char*>(action), split);
    outcome_.reply.copy(reinterpret_cast<char*>(next_state), contract_.state_size * sizeof(float),
                        split);
    return {};
  }

 private:
  Exchange::Outcome& outcome_;
  const Contract& contract_;
};

class RemoteBackend final : public Backend {
 public:
  RemoteBackend(std::shared_ptr<Exchange::Outcome> outcome, Contract contract)
      : outcome_(std::move(outcome)), contract_(std::move(contract)) {}

  std::unique_ptr<Engine> make_engine() const override {
    return std::make_unique<RemoteEngine>(*outcome_, contract_);
  }
  const char* name() const noexcept override { return "remote"; }
  bool is_remote() const override { return true; }

 private:
  std::shared_ptr<Exchange::Outcome> outcome_;
  Contract contract_;
};

}  // namespace

Policy Exchange::policy(Contract contract) const {
  auto backend = std::make_shared<RemoteBackend>(outcome_, contract);
  return make_policy(std::move(contract), std::move(backend));
}

bool Exchange::begin(Runner& runner, Span<const float> observation, double age, Time deadline) {
  observation_.assign(observation.begin(), observation.end());
  age_ = age;
  deadline_ = deadline;
  return make_request(runner);
}

bool Exchange::make_request(Runner& runner) {
  fail(Fault::missed_deadline);
  const auto [observation, state] = runner.upcoming_inputs(observation_, age_);
  if (!observation) return false;
  const Contract& contract = runner.policy().contract();
  checksum_ = contract.checksum;
  reply_bytes_ = (contract.action_size + contract.state_size) * sizeof(float);
  request_.assign(reinterpret_cast<const char*>(observation),
                  contract.observation_size * sizeof(float));
  request_.append(reinterpret_cast<const char*>(state), contract.state_size * sizeof(float));
  return true;
}

void Exchange::answer(const Frame& reply) {
  const bool is_action = reply.kind == Kind::action && reply.payload.size() == reply_bytes_;
  if (reply.checksum != checksum_ || !(is_action || reply.kind == Kind::fault)) {
    throw ProtocolError("the server's reply is not an action of this policy");
  }
  if (Clock::now() > deadline_) return;
  outcome_->status = is_action ? Status{} : read_fault(reply.payload);
  outcome_->checksum = checksum_;
  outcome_->reply = reply.payload;
}

Status Exchange::finish(Runner& runner, Span<float> action) noexcept {
  const Status status = runner.step(observation_, action, age_);
  fail(Fault::missed_deadline);
  return status;
}

}  // namespace td3::detail::serving
