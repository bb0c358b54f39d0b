#include "td3/policy.hpp"

#include <cmath>
#include <iomanip>

#include "onnxruntime/backend.hpp"
#include "runtime/check_vectors.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/policy_file.hpp"
#include "runtime/probe.hpp"
#include "text.hpp"
#include "weights/tolerance.hpp"

namespace td3 {

using namespace detail;

Policy::Policy(Contract contract, std::shared_ptr<const Backend> backend,
               const std::optional<Rounding>& rounding)
    : backend_(std::move(backend)), is_real_time_(backend_->is_real_time()), check_error_(NAN) {
  const FloatMode mode(is_real_time_);
  if (rounding) {
    check_error_ =
        std::max(rounding->error, check_vector_error(contract, *backend_->make_engine()));
    if (!(check_error_ <= rounding->tolerance)) {
      throw Error(join(std::setprecision(3), "on this back end the check vectors are off by up to ",
                       check_error_, ", and the tolerance is ", rounding->tolerance));
    }
  } else if (!backend_->is_remote()) {
    const std::unique_ptr<Engine> engine = backend_->make_engine();
    check_error_ = pass_check_vectors(contract, *engine);
    contract.memory_kind = probe_memory(contract, *engine);
  }
  contract_ = std::make_shared<const Contract>(std::move(contract));
}

Policy detail::make_policy(Contract contract, std::shared_ptr<const Backend> backend,
                           const std::optional<Rounding>& rounding) {
  return Policy(std::move(contract), std::move(backend), rounding);
}

const Backend& detail::backend_of(const Policy& policy) noexcept { return *policy.backend_; }

Policy Policy::from_bytes(std::string_view bytes, const PolicyOptions& options) {
  const PolicyFile file(bytes);
  try {
    return file.load_native(options);
  } catch (const Unsupported& unsupported) {
    if (!options.allow_onnxruntime || weights::tolerance_of(options)) throw;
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
