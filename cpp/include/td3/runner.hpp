#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "td3/policy.hpp"
#include "td3/span.hpp"
#include "td3/status.hpp"

namespace td3 {

namespace detail {
class Ring;
namespace serving {
class Exchange;
}
}  // namespace detail

/// The age of an observation for which none was given. With `max_age`, that is a fault.
inline constexpr double no_age = std::numeric_limits<double>::lowest();

/// The largest magnitude allowed: one for all observation elements, or one for each. In a list, NaN
/// leaves an element's default.
struct ObservationLimit : std::vector<float> {
  ObservationLimit() = default;
  ObservationLimit(float for_all) : vector{for_all} {}
  ObservationLimit(std::initializer_list<float> for_each) : vector(for_each) {}
  ObservationLimit(std::vector<float> for_each) : vector(std::move(for_each)) {}
};

/// A time in seconds: one for all terms, or one for each of some terms, by their names.
struct TermTimes {
  TermTimes() = default;
  TermTimes(double for_all) : all(for_all) {}
  TermTimes(std::initializer_list<std::pair<const std::string, double>> named) : by_term(named) {}

  std::optional<double> all;
  std::map<std::string, double> by_term;
};

/// The guard's options. A list of numbers has one for each action, in the caller's order, or one
/// for all. An empty option leaves the default.
struct RunnerOptions {
  /// Faulty calls in a row that repeat the last good action. One more latches the safe action.
  /// By default, as many as three of the policy's periods have.
  std::optional<std::uint32_t> hold_steps;
  /// Replaces the contract's safe action. It must lie within the bounds.
  std::vector<float> safe_action;
  /// An observation older than this many seconds is a fault, and so is one that far in the future,
  /// or one without an age.
  std::optional<double> max_age;
  /// An observation element of greater magnitude is a fault. A list replaces a legged policy's
  /// defaults. One number only tightens them, unless it is infinity.
  ObservationLimit observation_limit;

  /// Bounds that apply together with the contract's.
  std::vector<float> action_low, action_high;
  /// The most that an action may differ from the one before. It binds fallbacks too. For a delta,
  /// it limits the delta's own size.
  std::vector<float> max_change;
  /// Seconds over which the action goes from the pose to the policy's, after a reset or a swap.
  double blend_time = 0;
  /// Seconds between two calls of step(). The policy's period must be a whole multiple of it. The
  /// last call before the policy is due then calls prepare(), unless the caller does.
  std::optional<double> control_period;

  /// The caller's own order. Among the observations, a term's name stands for its elements.
  std::vector<std::string> observation_names, action_names;

  /// How many of the latest steps are kept, for Runner::dump() and Recorder.
  std::size_t record_steps = 0;
  /// Room in each record for the memory of a policy that is swapped in, if that has more.
  std::size_t record_state_size = 0;

  /// Seconds from the last action to the safe one, at a latch.
  std::optional<double> safe_time;
  /// What a latch makes of these extras. An empty list keeps one as it is.
  Extras safe_extras;
  /// Radians between the gravity term and straight down. More latches at once. Infinity is off.
  std::optional<double> max_tilt;
  /// A term that keeps the same bits for this long is a fault. One number is for the terms that are
  /// watched by default, and for the observation as a whole. Infinity is off.
  TermTimes frozen_after;
  /// Whether memory that an extreme reading has thrown off, or that keeps growing, is a fault. So
  /// is a legged policy's unbounded target, two turns from the safe action.
  bool runaway_check = true;
  /// Whether a value outside the contract's observation space is a fault, and not only a warning.
  bool limit_to_space = false;
};

/// Totals since the runner was made.
struct Counters {
  /// Calls of Runner::step().
  std::uint64_t steps = 0;
  /// Steps in which the policy gave an action.
  std::uint64_t evaluations = 0;
  /// Steps that were not ok, the latched ones included.
  std::uint64_t faults = 0;
  /// Times that the runner latched.
  std::uint64_t latches = 0;
  /// Steps with each warning.
  std::uint64_t action_clipped = 0, change_limited = 0, observation_out_of_range = 0;
  /// Calls of Runner::reset().
  std::uint64_t resets = 0;
  /// Policies that have taken over.
  std::uint64_t swaps = 0;
  /// Steps with that warning.
  std::uint64_t observation_outside_space = 0;
};

/// One control loop's use of a policy: its memory, its buffers and the guard.
/// Its methods belong to the control thread, unless they say otherwise.
class Runner {
 public:
  /// Takes all the memory that it will need. Throws td3::Error for options that do not fit.
  explicit Runner(const Policy& policy, const RunnerOptions& options = {});
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  /// Checks the observation, runs the policy and writes `action`. `age_seconds` is how old the
  /// observation is, for RunnerOptions::max_age. Real-time: no allocation, lock, system call or
  /// exception. Whatever the status, `action` is finite and within bounds afterwards, unless its
  /// own size is wrong: then it is left untouched.
  [[nodiscard]] Status step(Span<const float> observation, Span<float> action,
                            double age_seconds = no_age) noexcept;
  /// The same for doubles, which are rounded to float. One beyond float's range counts as infinite,
  /// and so is a fault. As templates, these leave a call that fits both types to the one above.
  template <class = void>
  [[nodiscard]] Status step(Span<const double> observation, Span<float> action,
                            double age_seconds = no_age) noexcept {
    return step(narrowed_observation(observation), action, age_seconds);
  }
  /// The same, with the action as doubles too.
  template <class = void>
  [[nodiscard]] Status step(Span<const double> observation, Span<double> action,
                            double age_seconds = no_age) noexcept {
    return step_doubles(observation, action, age_seconds);
  }

  /// Real-time, and optional. Call it shortly before the observation arrives, so that the step is
  /// quick although the thread has slept: it brings the step's code, weights and buffers back into
  /// the caches, and computes what depends only on the policy's memory. No action changes by a bit,
  /// whatever comes between the two calls. It does nothing for a policy that is not real-time.
  void prepare() noexcept;

  /// Real-time. Clears the policy's memory, the held action and the latch. The change limit and the
  /// blend then start from the observed joint positions, or else from the safe action.
  void reset() noexcept;
  /// The same, starting from the robot's present pose. Returns false, and changes nothing, unless
  /// that is one finite number for each action.
  [[nodiscard]] bool reset(Span<const float> pose) noexcept;
  /// The same for a pose of doubles.
  template <class = void>
  [[nodiscard]] bool reset(Span<const double> pose) noexcept {
    return reset(narrowed_pose(pose));
  }

  /// Any thread or signal handler, real-time. The next step latches, with the fault `tripped`,
  /// also if a reset() comes first.
  void trip() noexcept;

  /// Any thread, and not real-time. `policy` takes over before the next step, with empty memory.
  /// Throws td3::Error, and leaves the old one running, unless its names, sizes, kinds and period
  /// are the same and it fits the options.
  void swap(const Policy& policy);

  /// Any thread, real-time. Each number is read on its own, while steps may go on.
  Counters counters() const noexcept;

  /// Any thread, and not real-time. Writes the steps that `record_steps` has kept to a new file.
  void dump(const std::filesystem::path& path) const;

  /// A buffer to fill and pass to step(). It starts as NaN, so that a forgotten part is a fault.
  Span<float> observation() noexcept;
  /// For set-up. The part of that buffer that holds a term or an element. Throws td3::Error.
  Span<float> observation(std::string_view name);
  /// For set-up. One of the contract's extras, in the caller's order. It stays in place, and a
  /// latch, a reset or a swap changes it: send it to the motors with each action. Throws
  /// td3::Error.
  Span<const float> extra(std::string_view name) const;
  /// The action that a latch gives, in the caller's order. It stays in place, and has the new
  /// policy's numbers after a swap.
  Span<const float> safe_action() const noexcept;

  /// The observation elements' names in the caller's order; empty if the policy has none. Any
  /// thread.
  const std::vector<std::string>& observation_names() const noexcept;
  /// The same for the actions.
  const std::vector<std::string>& action_names() const noexcept;

  /// The last step's status. Its element is counted in the caller's order.
  Status status() const noexcept;
  /// The policy that is running. The reference holds until the next step or reset.
  const Policy& policy() const noexcept;

 private:
  /// As floats, in buffers of the runner's. Empty if the size is wrong.
  Span<const float> narrowed_observation(Span<const double> observation) noexcept;
  Span<const float> narrowed_pose(Span<const double> pose) noexcept;
  Status step_doubles(Span<const double> observation, Span<double> action,
                      double age_seconds) noexcept;

  friend class Recorder;
  std::shared_ptr<const detail::Ring> ring() const;

  /// The observation and the memory that step() would give the policy; null if it would not run it.
  friend class detail::serving::Exchange;
  std::pair<const float*, const float*> upcoming_inputs(Span<const float> observation,
                                                        double age_seconds) noexcept;

  struct Data;
  std::unique_ptr<Data> data_;
};

}  // namespace td3
