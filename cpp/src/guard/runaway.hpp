// A policy that remembers its own action can be thrown by one wild sample, and never come back.
//
// The check knows nothing of what the memory means, so it works for any file and back end. Large
// memory alone is no fault: an integrator's is large, and so is a history of large observations.
#pragma once

#include "guard/rules.hpp"

namespace td3::detail {

/// All lists are in the policy's order, and all but the constructor is real-time.
class RunawayCheck {
 public:
  enum class Verdict {
    fine,
    /// The memory has jumped. That may be a real change of the observation, so the action stands.
    suspect,
    /// The observation has come back, but memory and action have not. `state` is as it was before.
    undone,
    /// The memory keeps growing by a constant factor.
    diverged,
  };

  RunawayCheck(const RunawayRule& rule, const Contract& contract);

  /// For a good evaluation, before its `next_state` is taken.
  Verdict judge(const float* observation, const float* action, bool is_clipped,
                std::vector<float>& state, const std::vector<float>& next_state) noexcept;
  void reset() noexcept;
  /// The wildest element of the suspect sample.
  std::int32_t element() const noexcept { return element_; }

 private:
  /// How far the observation is from the ordinary, in spreads, and where.
  std::pair<float, std::int32_t> excess(const float* observation) const noexcept;
  bool is_wild(const float* action) const noexcept;
  bool keeps_growing(float magnitude) noexcept;

  const RunawayRule& rule_;
  const std::vector<float>& safe_;
  std::vector<float> state_before_;
  /// The rule's, or the furthest that an element has been from its centre, suspect periods aside.
  std::vector<float> spreads_;
  /// The largest magnitude that the memory has had, suspect ones aside.
  float peak_ = 1;
  float spike_ = 0, earlier_magnitude_ = 0;
  std::int32_t element_ = -1;
  std::uint32_t suspect_periods_ = 0, periods_ = 0, growths_ = 0;
};

}  // namespace td3::detail
