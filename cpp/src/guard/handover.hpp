#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "guard/seat.hpp"

namespace td3::detail {

/// Passes seats to the control thread, which neither waits nor frees. A seat that it has left is
/// freed by the next offer, or with the runner.
class Handover {
 public:
  /// Any other thread. It replaces a seat that has not been taken yet.
  void offer(const Policy& policy, const Interface& interface) {
    std::list<Seat> fresh, unused;  // both are made and freed outside the lock
    fresh.emplace_back(policy, interface);
    const std::lock_guard lock(mutex_);
    if (!seats_.empty()) expect_same_kinds(seats_.back(), fresh.back(), interface);
    fresh.back().number = ++offers_;
    const Seat* const passed_over = waiting_.exchange(&fresh.back(), std::memory_order_acq_rel);
    seats_.splice(seats_.end(), fresh);
    const std::uint64_t in_use = in_use_.load(std::memory_order_acquire);
    for (auto seat = seats_.begin(); seat != seats_.end();) {
      const auto here = seat++;
      if (&*here == passed_over || here->number < in_use) unused.splice(unused.end(), seats_, here);
    }
  }

  /// The control thread. The newest seat, if there is one; it must not touch the old one again.
  Seat* take() noexcept {
    if (!waiting_.load(std::memory_order_relaxed)) return nullptr;
    Seat* const seat = waiting_.exchange(nullptr, std::memory_order_acq_rel);
    in_use_.store(seat->number, std::memory_order_release);
    return seat;
  }

 private:
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  std::atomic<Seat*> waiting_{nullptr};
  std::atomic<std::uint64_t> in_use_{0};
  std::mutex mutex_;
  std::list<Seat> seats_;
  std::uint64_t offers_ = 0;
};

}  // namespace td3::detail
