#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "td3/policy.hpp"
#include "td3/span.hpp"
#include "td3/status.hpp"

namespace td3 {

struct RunnerOptions {
  static constexpr std::uint32_t never_latch = std::numeric_limits<std::uint32_t>::max();

  /// Faults in a row that repeat the last good action. One more latches the safe action.
  std::uint32_t hold_steps = 3;
  /// Replaces the contract's safe action. It must lie within the bounds.
  std::vector<float> safe_action;
  /// An observation older than this many seconds is a fault.
  std::optional<double> max_age;
  /// An observation element of greater magnitude is a fault.
  std::optional<float> observation_limit;
};

/// One control loop's use of a policy: its memory, its buffers and the guard.
/// All methods belong to one thread at a time.
class Runner {
 public:
  /// Takes all the memory that it will need. Throws td3::Error for options that do not fit.
  explicit Runner(const Policy& policy, const RunnerOptions& options = {});
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  /// Real-time: no allocation, lock, system call or exception. Whatever the status, `action` is
  /// finite and within bounds afterwards, unless its own size is wrong: then it is left untouched.
  [[nodiscard]] Status step(Span<const float> observation, Span<float> action,
                            double age_seconds = 0.0) noexcept;

  /// Real-time. Clears the policy's memory, the held action and the latch.
  void reset() noexcept;

  /// The last step's.
  Status status() const noexcept;
  const Policy& policy() const noexcept;

 private:
  struct Data;
  std::unique_ptr<Data> data_;
};

}  // namespace td3
