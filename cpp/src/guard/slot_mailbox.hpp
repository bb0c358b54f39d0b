#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "guard/policy_slot.hpp"

namespace td3::detail {

/// Passes slots to the control thread, which neither waits nor frees. A slot that it has left is
/// freed by the next offer, or with the runner.
class SlotMailbox {
 public:
  /// Any other thread. It replaces a slot that has not been taken yet.
  void offer(const Policy& policy, const Interface& interface) {
    std::list<PolicySlot> fresh, unused;  // both are made and freed outside the lock
    fresh.emplace_back(policy, interface);
    const std::lock_guard lock(mutex_);
    if (!slots_.empty()) expect_same_kinds(slots_.back(), fresh.back(), interface);
    fresh.back().number = ++offers_;
    const PolicySlot* const passed_over =
        waiting_.exchange(&fresh.back(), std::memory_order_acq_rel);
    slots_.splice(slots_.end(), fresh);
    const std::uint64_t in_use = in_use_.load(std::memory_order_acquire);
    for (auto slot = slots_.begin(); slot != slots_.end();) {
      const auto here = slot++;
      if (&*here == passed_over || here->number < in_use) unused.splice(unused.end(), slots_, here);
    }
  }

  /// The control thread. The newest slot, if there is one; it must not touch the old one again.
  PolicySlot* take() noexcept {
    if (!waiting_.load(std::memory_order_relaxed)) return nullptr;
    PolicySlot* const slot = waiting_.exchange(nullptr, std::memory_order_acq_rel);
    in_use_.store(slot->number, std::memory_order_release);
    return slot;
  }

 private:
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  std::atomic<PolicySlot*> waiting_{nullptr};
  std::atomic<std::uint64_t> in_use_{0};
  std::mutex mutex_;
  std::list<PolicySlot> slots_;
  std::uint64_t offers_ = 0;
};

}  // namespace td3::detail
