// The guard: what a control loop gets from a policy, and what it gets when the policy cannot
// answer.
#pragma once

#include "guard/failures.hpp"
#include "guard/motion.hpp"
#include "guard/slot_mailbox.hpp"
#include "recording/ring.hpp"

namespace td3::detail {

/// One thread adds, and any may read.
class Counter {
 public:
  void add(bool one = true) noexcept {
    if (one) count_.store(get() + 1, std::memory_order_relaxed);
  }
  std::uint64_t get() const noexcept { return count_.load(std::memory_order_relaxed); }
  void clear() noexcept { count_.store(0, std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> count_{0};
};

/// The parts of a runner that other threads use too.
struct Shared {
  SlotMailbox mailbox;
  std::shared_ptr<Ring> ring;
  std::atomic<bool> tripped{false};
  struct {
    Counter steps, evaluations, faults, latches, clipped, limited, out_of_range, resets, swaps;
    Counter outside_space;
  } counted;
};

/// All but the constructor is real-time.
class Guard {
 public:
  Guard(const Interface& interface, PolicySlot& slot, Shared& shared);

  Status step(Span<const float> observation, Span<float> action, double age) noexcept;
  void reset(const float* pose) noexcept;
  /// After a reset: as if it had never made a step.
  void forget() noexcept;

  /// Becomes a copy of `real`, and makes its next step on its last observation. That brings all the
  /// code and data of the real step into the caches, and changes nothing that the step depends on.
  void rehearse(const Guard& real, Shared& unseen, Span<float> action) noexcept;

  /// The observation and the memory that step() would give the policy; null if it would not run it.
  std::pair<const float*, const float*> upcoming_inputs(Span<const float> observation,
                                                        double age) noexcept;

  /// Whether the next step is to run the policy.
  bool is_due() const noexcept { return calls_until_due_ == 0 && !status_.latched; }
  Status status() const noexcept { return status_; }
  const Policy& policy() const noexcept { return slot_->evaluator.policy(); }
  const Motion& motion() const noexcept { return motion_; }
  /// The last that the policy gave an action for. At first it is upright, and otherwise zero.
  const std::vector<float>& last_observation() const noexcept { return last_observation_; }

 private:
  /// Sets the status, and if the policy is due and gives an action, the target.
  void decide(Span<const float> observation, bool deliverable, double age, bool due) noexcept;
  void latch() noexcept;
  /// What needs no history. If the policy is due, its evaluator looks for NaN.
  Status screen(Span<const float> observation, double age, bool due) const noexcept;
  const float* in_policys_order(const float* observation) noexcept;
  /// Sets the status, and on success the target. True if the memory is lost for good.
  bool evaluate(const float* given) noexcept;
  /// Sets the fault, if there is one. True if the memory has diverged.
  bool look_for_runaway(const float* observation) noexcept;
  void take_over() noexcept;
  void record(Span<const float> observation, const float* output, double age, bool due,
              bool evaluated) noexcept;
  void count(bool evaluated) noexcept;
  bool is_tripped() const noexcept { return shared_->tripped.load(std::memory_order_relaxed); }

  const Interface* interface_;
  Shared* shared_;
  PolicySlot* slot_;
  /// One of the slot's two.
  Workspace* work_;
  Motion motion_;
  Failures failures_;

  // All in the caller's order.
  std::vector<bool> has_changed_;
  std::vector<float> last_observation_;
  /// The policy's last action as it gave it, and within the bounds; and whether the second is used.
  std::vector<float> proposed_, clipped_;
  bool is_clipped_ = true;

  Status status_, last_evaluation_;
  std::uint32_t calls_until_due_ = 0;
  /// Flags for the next record.
  unsigned events_ = 0;
};

}  // namespace td3::detail
