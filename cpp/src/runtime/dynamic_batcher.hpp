// Joins steps from several threads into one batch, for a back end whose calls cost more than their
// rows. No step waits for company: a batch is whatever arrived while the one before it ran.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "runtime/backend.hpp"
#include "td3/contract.hpp"

namespace td3::detail {

class DynamicBatcher {
 public:
  /// `run` gets at most `capacity` rows, on one of the callers' threads at a time. What it throws
  /// fails each step of that batch.
  DynamicBatcher(const Contract& contract, std::size_t capacity,
                 std::function<void(const Batch&)> run);

  /// The batcher must outlive it.
  std::unique_ptr<Engine> make_engine();

 private:
  class Member;

  void submit(Member& member);
  void run_taken() noexcept;

  std::size_t observation_size_, state_size_, action_size_, capacity_;
  std::function<void(const Batch&)> run_;

  std::mutex mutex_;
  std::condition_variable finished_;
  Member *first_ = nullptr, *last_ = nullptr;
  bool is_running_ = false;

  /// Only for the thread that is running a batch.
  std::vector<Member*> taken_;
  std::vector<float> observations_, states_, actions_, next_states_;
};

}  // namespace td3::detail
