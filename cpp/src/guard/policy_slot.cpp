#include "guard/policy_slot.hpp"

#include <algorithm>
#include <cmath>

#include "text.hpp"

namespace td3::detail {
namespace {

const Policy& fitting(const Policy& policy, const Interface& interface) {
  const auto shown = [](const std::optional<double>& period) {
    return period ? join(*period, " s") : "unknown";
  };
  const std::optional<double>&period = policy.contract().period, &ours = interface.period;
  if (policy.observation_size() != interface.observation_size ||
      policy.action_size() != interface.action_size) {
    throw Error(join("the policy has ", policy.observation_size(), " observations and ",
                     policy.action_size(), " actions, but the runner has ",
                     interface.observation_size, " and ", interface.action_size));
  }
  if (period && ours ? std::abs(*period - *ours) > 1e-6 * *ours : period != ours) {
    throw Error("the policy's period is " + shown(period) + ", but the runner's is " + shown(ours));
  }
  if (interface.options.record_steps && policy.state_size() > interface.record_state_size) {
    throw Error(
        join("the policy's memory does not fit the runner's records. Make the runner with "
             "record_state_size = ",
             policy.state_size()));
  }
  return policy;
}

}  // namespace

Workspace::Workspace(const Contract& contract, const Rules& rules)
    : sensors(rules),
      observation(contract.observation_size),
      action(contract.action_size),
      state(contract.state_size),
      next_state(contract.state_size) {
  if (rules.runaway) runaway.emplace(*rules.runaway, contract);
}

PolicySlot::PolicySlot(const Policy& policy, const Interface& interface)
    : evaluator(fitting(policy, interface)),
      rules(policy.contract(), interface),
      live(evaluator.policy().contract(), rules),
      spare(live) {
  // Whatever a first run sets up, such as a function of the C library, is set up here.
  if (policy.is_real_time()) {
    (void)evaluator.run(live.observation.data(), live.state.data(), live.action.data(),
                        live.next_state.data());
  }
}

void expect_same_kinds(const PolicySlot& before, const PolicySlot& next,
                       const Interface& interface) {
  const std::vector<std::string>& names = interface.options.action_names;
  for (std::size_t i = 0; i < interface.action_size; ++i) {
    const ActionKind was = before.rules.kinds[i], is = next.rules.kinds[i];
    if (is == was || (was == ActionKind::unknown && is != ActionKind::delta)) continue;
    throw Error(join("the policy's action ", names.empty() ? join(i) : quote(names[i]),
                     " has the kind ", to_string(is), ", but the runner's has ", to_string(was)));
  }
  if (before.evaluator.policy().contract().is_legged() &&
      !next.evaluator.policy().contract().is_legged()) {
    throw Error("the policy has no gravity term, so the runner would no longer notice a fall");
  }
  const std::vector<Term>& terms = next.evaluator.policy().contract().observation_terms;
  if (!before.rules.tilts.empty() && next.rules.tilts.empty() &&
      std::none_of(terms.begin(), terms.end(), [](const Term& term) { return term.max_tilt; })) {
    throw Error(
        "the policy has no max_tilt, so the runner would no longer notice a tilt. State one in its "
        "spec, or inf for none");
  }
}

}  // namespace td3::detail
