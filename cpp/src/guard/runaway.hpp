// A policy that remembers its own action can be thrown by one wild sample, and never come back.
//
// The check knows nothing of what the memory means, so it works for any file and back end. Large
// memory alone is no fault, since an integrator's is large, unless the policy is known to be
// unstable.
#pragma once

#include "guard/rules.hpp"

namespace td3::detail {

/// All lists are in the policy's order, and all but the constructor is real-time.
class RunawayCheck {
 public:
  enum class Verdict {
    fine,
    /// The observation has jumped. That may be a real change, so the action stands.
    suspect,
    /// The observation has come back, but the memory has not. `state` is as it was before.
    undone,
    /// The memory keeps growing by a constant factor, or stays far out.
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
  /// How far an element is from the ordinary, in spreads.
  float excess(const float* observation, std::size_t i) const noexcept;
  /// Whether an element has just leapt further out than the present spike, which it then becomes.
  bool finds_spike(const float* observation) noexcept;
  bool spike_has_passed(const float* observation) const noexcept;
  bool is_wild(const float* action) const noexcept;
  bool has_diverged(float magnitude, bool is_wild_action) noexcept;
  bool is_thrown(float magnitude, bool is_wild_action) const noexcept;
  void accept(const float* observation, float magnitude, bool is_wild_action) noexcept;

  const RunawayRule* rule_;
  const std::vector<float>* safe_;
  std::vector<float> state_before_, last_observation_;
  /// The rule's, or the furthest that an element has been from its centre, suspect periods aside.
  std::vector<float> spreads_;
  /// The largest magnitude that the memory has had, suspect ones aside.
  float peak_ = 1;
  float spike_ = 0, earlier_magnitude_ = 0;
  std::int32_t element_ = -1;
  std::uint32_t suspect_periods_ = 0, periods_ = 0, growths_ = 0, far_periods_ = 0;
};

}  // namespace td3::detail
