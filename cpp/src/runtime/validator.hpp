// What is checked on each side of an evaluation. All of it is real-time, on any thread.
#pragma once

#include <utility>
#include <vector>

#include "floats.hpp"
#include "td3/contract.hpp"
#include "td3/status.hpp"

namespace td3::detail {

class Validator {
 public:
  explicit Validator(const Contract& contract);

  Status inputs(const float* observation, const float* state) const noexcept {
    Status status;
    if (!observations_.holds(observation)) status = explain_observation(observation);
    if (state_size_) look_at_state(state, status);
    return status;
  }

  /// Adds to `status`, which is what inputs() gave, and is ok.
  void outputs(const float* action, const float* next_state, Status& status) const noexcept {
    if (!unclipped_.holds(action))
      unclipped_.explain(action, Fault::non_finite_action, action_clipped, status);
    if (state_size_) look_at_state(next_state, status);
  }

  /// The lowest and highest actions that do not count as clipped.
  auto unclipped() const { return std::pair(unclipped_.low, unclipped_.high); }

  /// Moves a finite action into the bounds.
  void clip(float* action) const noexcept;

 private:
  /// An open end is the largest float, so that one comparison finds NaN and infinity too.
  struct Range {
    Range(const std::vector<float>& open_low, const std::vector<float>& open_high);
    bool holds(const float* values) const noexcept {
      if (is_wide_open) return first_non_finite(values, low.size()) < 0;
      return all_within(values, low.data(), high.data(), low.size());
    }
    /// For values that it does not hold: the fault if one is not finite, or else the warning.
    void explain(const float* values, Fault fault, Warning warning, Status& status) const noexcept;

    std::vector<float> low, high;
    /// Whether it is long, such as a picture, and has no ends that would be worth reading.
    bool is_wide_open = false;
  };

  Status explain_observation(const float* observation) const noexcept;
  void look_at_state(const float* state, Status& status) const noexcept;

  Range observations_, actions_, unclipped_;
  std::size_t state_size_;
  Range space_;
};

}  // namespace td3::detail
