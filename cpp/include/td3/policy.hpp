#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "td3/contract.hpp"
#include "td3/error.hpp"

namespace td3 {

class Policy;

namespace detail {
class Backend;
struct Rounding;
Policy make_policy(Contract, std::shared_ptr<const Backend>, const std::optional<Rounding>&);
const Backend& backend_of(const Policy&) noexcept;
}  // namespace detail

/// How Policy::load() prepares a file.
struct PolicyOptions {
  /// One of instruction_sets(). Empty takes the fastest.
  std::string instruction_set;
  /// Gives a graph that the native plan lacks to ONNX Runtime, in a build that has it.
  /// Its steps are guarded alike, but are not real-time.
  bool allow_onnxruntime = false;
  /// `float16_tolerance` or `int8_tolerance` rounds the dense layers' weights, so that a step reads
  /// a half or a quarter as much. Loading tries them on thousands of observations, and keeps a
  /// layer in float32 where an action would be off by more than this, in the action's own units. It
  /// fails if no layer is left.
  std::optional<double> float16_tolerance = std::nullopt, int8_tolerance = std::nullopt;
};

/// The instruction sets that both this build and this processor have, fastest first.
std::vector<std::string> instruction_sets();

/// A checked, immutable policy. Cheap to copy, and safe to share between threads.
class Policy {
 public:
  /// Reads the file, verifies its checksum and runs its check vectors. Throws td3::Error.
  static Policy load(const std::filesystem::path& path, const PolicyOptions& options = {});
  /// The same for a file's bytes, which need not outlive the call.
  static Policy from_bytes(std::string_view bytes, const PolicyOptions& options = {});

  // There is no move, so that no Policy is ever empty.
  Policy(const Policy&) = default;
  Policy& operator=(const Policy&) = default;

  /// What the file says about its inputs and outputs.
  const Contract& contract() const noexcept { return *contract_; }
  /// The number of elements that a step takes.
  std::size_t observation_size() const noexcept { return contract_->observation_size; }
  /// The number of elements that a step gives.
  std::size_t action_size() const noexcept { return contract_->action_size; }
  /// The number of elements in the policy's memory; 0 if it has none.
  std::size_t state_size() const noexcept { return contract_->state_size; }

  /// "native" or "onnxruntime".
  const char* backend() const noexcept;
  /// Whether its steps are free of allocations, locks and system calls: native ones on the CPU.
  bool is_real_time() const noexcept { return is_real_time_; }

  /// The most that an action was off when it loaded: in the check vectors, and with rounded weights
  /// also in their trials. NaN if none were run.
  double check_error() const noexcept { return check_error_; }

 private:
  friend Policy detail::make_policy(Contract, std::shared_ptr<const detail::Backend>,
                                    const std::optional<detail::Rounding>&);
  friend const detail::Backend& detail::backend_of(const Policy&) noexcept;
  Policy(Contract contract, std::shared_ptr<const detail::Backend> backend,
         const std::optional<detail::Rounding>& rounding);

  std::shared_ptr<const Contract> contract_;
  std::shared_ptr<const detail::Backend> backend_;
  bool is_real_time_;
  double check_error_;
};

}  // namespace td3
