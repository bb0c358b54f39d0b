// Many observations at once. None of this is real-time.
#pragma once

#include <mutex>
#include <vector>

#include "runtime/executor.hpp"
#include "runtime/validator.hpp"
#include "td3/policy.hpp"

namespace td3::detail {

/// Any number of threads may call it at once.
class Batcher {
 public:
  /// A call uses up to `threads` threads; for zero, one for each processor that it may run on.
  Batcher(const Policy& policy, std::size_t threads);

  /// Each action is within bounds. A row with a fault gets NaN actions and keeps its state. Throws
  /// td3::Error if the back end fails.
  void run(const Batch& batch);

  /// Makes that true of outputs that were computed elsewhere.
  void validate(const Batch& batch) const noexcept;

  const Policy& policy() const noexcept { return policy_; }

 private:
  Batch part(const Batch& batch, std::size_t first, std::size_t rows) const noexcept;
  void run_native(const Batch& batch);

  Policy policy_;
  Validator validator_;
  const NativeBackend* native_;
  std::size_t threads_;
  /// Rows that go through the plan together, and about how many products one of them takes.
  std::size_t block_ = 1, work_per_row_ = 0;

  std::mutex mutex_;
  /// Kept from one call to the next.
  std::vector<Executor> idle_;
};

}  // namespace td3::detail
