#include "runtime/policy_file.hpp"

#include "kernels/dispatch.hpp"
#include "onnx/checksum.hpp"
#include "runtime/contract.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/native.hpp"
#include "text.hpp"
#include "weights/tolerance.hpp"

namespace td3::detail {

PolicyFile::PolicyFile(std::string_view bytes) : model_(onnx::parse(bytes)) {
  // With its weights elsewhere a file cannot be verified, and read_signature says what to do.
  if (!model_.metadata.empty() && !model_.has_external_data) {
    sealed_ = read_sealed_contract(model_.metadata, onnx::canonical_form(model_));
  }
  signature_ = onnx::read_signature(model_);
}

Contract PolicyFile::contract(std::size_t action_size) const {
  if (action_size == 0) throw Error("the graph's output is empty");
  if (!sealed_) {
    return bare_contract(signature_.observation_size, action_size, onnx::canonical_form(model_));
  }
  const auto expect = [](const char* what, std::size_t stated, std::size_t actual) {
    if (stated == actual) return;
    throw Error(
        join("the contract gives the ", what, ' ', stated, " elements, the graph ", actual));
  };
  expect("observation", sealed_->observation_size, signature_.observation_size);
  expect("state", sealed_->state_size, signature_.state_size);
  expect("action", sealed_->action_size, action_size);
  return *sealed_;
}

plan::Plan PolicyFile::make_plan() const {
  const FloatMode mode;  // constants are folded as a step would compute them
  return plan::make_plan(model_, signature_);
}

PolicyFile::Planned PolicyFile::plan_for(const PolicyOptions& options) const {
  const std::optional<weights::Tolerance> tolerance = weights::tolerance_of(options);
  const kernels::Kernels& kernels = kernels::choose(
      options.instruction_set, tolerance ? tolerance->format : kernels::Format::float32);
  plan::Plan plan = make_plan();
  Contract checked = contract(plan.buffers[plan.action].size);
  if (!tolerance) return {std::move(plan), std::move(checked), kernels, {}};
  const FloatMode mode;  // weights are rounded to the nearest
  const Policy exact = make_policy(checked, std::make_shared<NativeBackend>(plan, kernels));
  const double error = weights::round_within(*tolerance, plan, exact, kernels);
  return {std::move(plan), exact.contract(), kernels, Rounding{tolerance->most, error}};
}

Policy PolicyFile::load_native(const PolicyOptions& options) const {
  auto [plan, checked, kernels, rounding] = plan_for(options);
  const FloatMode mode;
  auto backend = std::make_shared<NativeBackend>(std::move(plan), kernels);
  return make_policy(std::move(checked), std::move(backend), rounding);
}

Policy load_from(const std::filesystem::path& path,
                 const std::function<Policy(std::string_view)>& load) {
  try {
    return load(onnx::read_file(path));
  } catch (const Unsupported& error) {
    throw Unsupported(path.string() + ": " + error.what());
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace td3::detail
