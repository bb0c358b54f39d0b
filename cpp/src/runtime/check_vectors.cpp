#include "runtime/check_vectors.hpp"

#include <cmath>
#include <iomanip>

#include "text.hpp"

namespace td3::detail {
namespace {

double run(const Contract& contract, Engine& engine, bool must_pass) {
  double largest = NAN;
  std::vector<float> action(contract.action_size);
  std::vector<float> state(contract.state_size), next_state(contract.state_size);
  const std::size_t rows = contract.check_actions.size() / contract.action_size;
  for (std::size_t row = 0; row < rows; ++row, state.swap(next_state)) {
    const float* observation = &contract.check_observations[row * contract.observation_size];
    if (!engine.run(observation, state.data(), action.data(), next_state.data()).ok()) {
      throw Error("the back end failed on the file's check vectors: " + engine.failure());
    }
    for (std::size_t i = 0; i < action.size(); ++i) {
      const double expected = contract.check_actions[row * action.size() + i];
      const double error = std::abs(action[i] - expected);
      largest = std::fmax(largest, std::isnan(error) ? HUGE_VAL : error);
      if (!must_pass || error <= contract.tolerance[i]) continue;
      throw Error(join(std::setprecision(9), "check vector ", row,
                       " fails on this back end: action ", i, " is ", action[i], " instead of ",
                       expected, std::setprecision(3), " (tolerance ", contract.tolerance[i],
                       "). Export the policy again"));
    }
  }
  return largest;
}

}  // namespace

double check_vector_error(const Contract& contract, Engine& engine) {
  return run(contract, engine, false);
}

double pass_check_vectors(const Contract& contract, Engine& engine) {
  return run(contract, engine, true);
}

}  // namespace td3::detail
