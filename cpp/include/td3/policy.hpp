#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "td3/contract.hpp"
#include "td3/error.hpp"

namespace td3 {

namespace detail {
class Backend;
}

struct PolicyOptions {
  /// One of instruction_sets(). Empty takes the fastest.
  std::string instruction_set;
  /// Gives a graph that the native plan lacks to ONNX Runtime, in a build that has it.
  /// Its steps are guarded alike, but are not real-time.
  bool allow_onnxruntime = false;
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

  /// For back ends: runs the contract's check vectors on `backend`.
  Policy(Contract contract, std::shared_ptr<const detail::Backend> backend);

  // There is no move, so that no Policy is ever empty.
  Policy(const Policy&) = default;
  Policy& operator=(const Policy&) = default;

  const Contract& contract() const noexcept { return *contract_; }
  std::size_t observation_size() const noexcept { return contract_->observation_size; }
  std::size_t action_size() const noexcept { return contract_->action_size; }
  std::size_t state_size() const noexcept { return contract_->state_size; }

  /// "native" or "onnxruntime".
  const char* backend() const noexcept;
  /// Whether its steps are free of allocations, locks and system calls: only on the native one.
  bool is_real_time() const noexcept { return is_real_time_; }

  /// For back ends and runners.
  const detail::Backend& implementation() const noexcept { return *backend_; }

 private:
  std::shared_ptr<const Contract> contract_;
  std::shared_ptr<const detail::Backend> backend_;
  bool is_real_time_;
};

}  // namespace td3
