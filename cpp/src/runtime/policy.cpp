#include "td3/policy.hpp"

#include <cmath>
#include <iomanip>

#include "onnxruntime/backend.hpp"
#include "runtime/backend.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/policy_file.hpp"
#include "runtime/probe.hpp"
#include "text.hpp"

namespace td3 {
namespace {

using namespace detail;

/// Returns the largest error, or NaN without check vectors. A `tolerance` is the user's, for
/// weights that were rounded.
double run_check_vectors(const Contract& contract, Engine& engine,
                         std::optional<double> tolerance) {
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
      if (tolerance || error <= contract.tolerance[i]) continue;
      throw Error(join(std::setprecision(9), "check vector ", row,
                       " fails on this back end: action ", i, " is ", action[i], " instead of ",
                       expected, std::setprecision(3), " (tolerance ", contract.tolerance[i],
                       "). Export the policy again"));
    }
  }
  if (tolerance && rows == 0) {
    throw Error(
        "float16 weights need check vectors to be tried on, and this file has none. Add them with "
        "`td3 import FILE -o policy.onnx`");
  }
  if (tolerance && !(largest <= *tolerance)) {
    throw Error(join(std::setprecision(3),
                     "with float16 weights, the check vectors are off by up to ", largest,
                     ", and the tolerance is ", *tolerance, ". Load it in float32, or allow more"));
  }
  return largest;
}

}  // namespace

Policy::Policy(Contract contract, std::shared_ptr<const Backend> backend,
               std::optional<double> tolerance)
    : backend_(std::move(backend)), is_real_time_(backend_->is_real_time()), check_error_(NAN) {
  const FloatMode mode(is_real_time_);
  if (!backend_->is_remote()) {
    const std::unique_ptr<Engine> engine = backend_->make_engine();
    check_error_ = run_check_vectors(contract, *engine, tolerance);
    contract.memory_kind = probe_memory(contract, *engine);
  }
  contract_ = std::make_shared<const Contract>(std::move(contract));
}

Policy detail::make_policy(Contract contract, std::shared_ptr<const Backend> backend,
                           std::optional<double> tolerance) {
  return Policy(std::move(contract), std::move(backend), tolerance);
}

const Backend& detail::backend_of(const Policy& policy) noexcept { return *policy.backend_; }

Policy Policy::from_bytes(std::string_view bytes, const PolicyOptions& options) {
  const PolicyFile file(bytes);
  try {
    return file.load_native(options);
  } catch (const Unsupported& unsupported) {
    if (!options.allow_onnxruntime || options.float16_tolerance) throw;
    try {
      return load_with_onnxruntime(file, bytes);
    } catch (const Error& error) {
      throw Unsupported(join(unsupported.what(), ", and ", error.what()));
    }
  }
}

const char* Policy::backend() const noexcept { return backend_->name(); }

Policy Policy::load(const std::filesystem::path& path, const PolicyOptions& options) {
  return load_from(path, [&](std::string_view bytes) { return from_bytes(bytes, options); });
}

}  // namespace td3
