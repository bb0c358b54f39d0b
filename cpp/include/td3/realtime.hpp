/// @file
/// Helpers for a real-time thread on Linux. Nothing else in td3 calls them. The three functions are
/// for set-up: each throws td3::Error, saying why it failed and what would allow it.
#pragma once

#include <cstdint>
#include <vector>

#include "td3/abi.hpp"
#include "td3/error.hpp"

namespace td3 {

/// Keeps all of the process's memory, now and later, from being paged out.
void lock_memory();
/// Gives the calling thread a first-in first-out real-time priority, from 1 to 99.
void set_priority(int priority);
/// Keeps the calling thread on these processors.
void set_affinity(const std::vector<int>& processors);

/// How late a loop's cycles began, in seconds.
struct Jitter {
  std::uint64_t cycles = 0;
  /// Deadlines that passed altogether, and were left out.
  std::uint64_t missed = 0;
  /// The two quantiles are rounded up, by at most 5%.
  double median = 0, p99 = 0, max = 0;
};

/// Paces one thread on absolute deadlines, so that lateness never adds up.
class FixedRate {
 public:
  /// Throws td3::Error unless `period` is from a microsecond to an hour.
  explicit FixedRate(double period);

  /// Sleeps until the next deadline; the first call sets the clock going and returns at once. After
  /// an overrun it does not catch up, and returns how many deadlines it left out.
  std::uint64_t wait() noexcept;

  /// The same, but it wakes early enough to call `runner.prepare()`, and then spins, since another
  /// sleep could lose the caches again. A second call, just before the deadline, brings back what
  /// others have evicted since. It learns how long these take, and leaves out one that it has no
  /// time for.
  template <class Runner>
  std::uint64_t wait(Runner& runner) noexcept(noexcept(runner.prepare())) {
    for (int call = 0; call < 2 && await_call(call); ++call) {
      runner.prepare();
      end_call(call);
    }
    return spin();
  }

  /// How late the cycles so far began.
  Jitter jitter() const noexcept;

 private:
  std::int64_t deadline() const noexcept;
  /// Whether there is time for that call of prepare().
  bool await_call(int call) noexcept;
  void end_call(int call) noexcept;
  std::uint64_t spin() noexcept;
  std::uint64_t begin_cycle(std::int64_t time) noexcept;

  /// In nanoseconds: when the present call began, what each takes, and what waking up may take.
  std::int64_t called_ = 0, costs_[2] = {}, margin_ = 200'000;
  double period_, latest_ = 0;
  std::int64_t start_ = 0;
  std::uint64_t cycles_ = 0, missed_ = 0;
  std::vector<std::uint64_t> histogram_;
};

}  // namespace td3
