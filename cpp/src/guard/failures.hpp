#pragma once

#include <algorithm>

#include "guard/interface.hpp"

namespace td3::detail {

/// Says when faults have gone on for too long to hold an action: in a row, or in most recent calls.
class Failures {
 public:
  explicit Failures(const Interface& interface)
      : hold_calls_(interface.hold_calls), window_(interface.window_calls) {}

  /// Real-time. Whether this call must latch.
  bool add(bool failed) noexcept {
    in_a_row_ = failed ? in_a_row_ + 1 : 0;
    if (!failed && in_window_ == 0) return false;  // in an empty window, any place is the oldest
    if (!window_.empty()) {
      in_window_ = in_window_ + failed - window_[oldest_];
      window_[oldest_] = failed;
      if (++oldest_ == window_.size()) oldest_ = 0;
    }
    return failed && hold_calls_ != never_latch &&
           (in_a_row_ > hold_calls_ || 2 * in_window_ > window_.size());
  }

  void reset() noexcept {
    if (in_window_) std::fill(window_.begin(), window_.end(), false);
    in_a_row_ = in_window_ = 0;
  }

 private:
  std::uint32_t hold_calls_;
  std::vector<bool> window_;
  std::size_t oldest_ = 0, in_window_ = 0;
  std::uint64_t in_a_row_ = 0;
};

}  // namespace td3::detail
