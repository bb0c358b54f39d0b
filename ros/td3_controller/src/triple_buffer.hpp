#pragma once

#include <array>
#include <atomic>

namespace td3_controller {

/// Passes the latest value from one thread to one other. Neither ever waits.
template <class T>
class TripleBuffer {
 public:
  void write(const T& value) noexcept {
    slots_[back_] = value;
    back_ = middle_.exchange(back_ | is_new, std::memory_order_acq_rel) & ~is_new;
  }

  /// Moves on to the latest value, and says whether there was a new one.
  bool take() noexcept {
    if (!(middle_.load(std::memory_order_relaxed) & is_new)) return false;
    front_ = middle_.exchange(front_, std::memory_order_acq_rel) & ~is_new;
    return true;
  }

  /// The one that was last taken.
  const T& value() const noexcept { return slots_[front_]; }

 private:
  static constexpr unsigned is_new = 4;

  std::array<T, 3> slots_{};
  unsigned back_ = 0, front_ = 1;
  std::atomic<unsigned> middle_{2};
};

}  // namespace td3_controller
