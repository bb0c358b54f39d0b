// The guard: what a control loop gets from a policy, and what it gets when the policy cannot
// answer.
#include "td3/runner.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "floats.hpp"
#include "guard/failures.hpp"
#include "guard/handover.hpp"
#include "guard/motion.hpp"
#include "recording/file.hpp"
#include "runtime/float_mode.hpp"
#include "text.hpp"

namespace td3 {
namespace {

using namespace detail;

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

std::int32_t callers_element(const Order& order, std::int32_t element) noexcept {
  const auto found = std::find(order.begin(), order.end(), static_cast<std::uint32_t>(element));
  return found == order.end() ? element : static_cast<std::int32_t>(found - order.begin());
}

/// `to`, filled from `from`; or nothing, which the guard takes for a wrong size.
Span<const float> narrowed(Span<const double> from, std::vector<float>& to) noexcept {
  if (from.size() != to.size() || !from.data()) return {nullptr, 0};
  const FloatMode mode;  // the caller's may trap on NaN, or round in another direction
  for (std::size_t i = 0; i < to.size(); ++i) {
    // A cast would round what is just past the largest float to that float, a good value.
    const bool too_large = std::abs(from[i]) > std::numeric_limits<float>::max();
    to[i] = static_cast<float>(too_large ? from[i] * HUGE_VAL : from[i]);
  }
  return to;
}

Seat* first_seat(Handover& handover, const Policy& policy, const Interface& interface) {
  handover.offer(policy, interface);
  return handover.take();
}

}  // namespace

struct Runner::Data {
  Data(const Policy& policy, const RunnerOptions& given)
      : interface(policy.contract(), given),
        seat(first_seat(handover, policy, interface)),
        motion(interface, seat->rules),
        failures(interface),
        has_changed(policy.observation_size()),
        buffer(policy.observation_size(), NAN),
        proposed(policy.action_size()),
        clipped(policy.action_size()),
        float_observation(policy.observation_size()),
        float_action(policy.action_size()) {
    if (options.record_steps) ring = std::make_shared<Ring>(interface, policy.contract().checksum);
  }

  Status step(Span<const float> observation, Span<float> action, double age) noexcept {
    take_over();
    const FloatMode mode(seat->evaluator.policy().is_real_time());
    const bool due = calls_until_due == 0 || status.latched;
    calls_until_due -= calls_until_due > 0;
    const bool deliverable = action.size() == interface.action_size && action.data();
    if (status.latched) {
      status.warnings = 0;
    } else {
      decide(observation, deliverable, age, due);
    }
    // Only a step that reports a trip takes it, so that no reset() can lose one.
    if (status.fault == Fault::tripped) tripped.store(false, std::memory_order_relaxed);
    // A held action, and one that the caller cannot be given, stays where it is.
    const bool evaluated = status.ok() && due;
    if (status.ok()) motion.follow(target, observation.data(), status);
    if (status.latched && deliverable) motion.settle(status);
    const float* const output = motion.action(evaluated);
    if (ring) record(observation, output, age, due, evaluated);  // first: the buffers may overlap
    if (deliverable) copy_floats(action.data(), output, action.size());

    if (evaluated) seat->state.swap(seat->next_state);
    count(evaluated);
    return status;
  }

  /// Sets the status, and if the policy is due and gives an action, the target.
  void decide(Span<const float> observation, bool deliverable, double age, bool due) noexcept {
    bool cannot_hold = false;
    status = deliverable ? screen(observation, age, due) : Status{Fault::wrong_size};
    if (status.ok() && seat->sensors.is_needed())
      status = seat->sensors.follow(observation.data(), has_changed);
    if (status.fault != Fault::wrong_size) motion.observe(observation.data());
    if (status.ok() && !due) status = last_evaluation;
    if (status.ok() && due && !is_tripped()) cannot_hold = evaluate(observation.data());
    if (is_tripped()) status = {Fault::tripped};  // also one that came during the evaluation
    cannot_hold |= status.fault == Fault::tripped || status.fault == Fault::tilted;
    if (failures.add(!status.ok()) || cannot_hold) latch();
  }

  bool is_tripped() const noexcept { return tripped.load(std::memory_order_relaxed); }

  void latch() noexcept {
    status.latched = true;
    motion.latch();
    counted.latches.add();
  }

  /// What needs no history. If the policy is due, its evaluator looks for NaN.
  Status screen(Span<const float> observation, double age, bool due) const noexcept {
    if (observation.size() != buffer.size() || !observation.data()) return {Fault::wrong_size};
    if (options.max_age && !(std::abs(age) <= *options.max_age)) return {Fault::stale_observation};
    const std::int32_t joint = motion.wild_pose(observation.data());
    if (due && joint < 0 && !seat->sensors.is_needed()) return {};
    const Status seen = seat->sensors.look(observation.data(), observation.size());
    return seen.ok() && joint >= 0 ? Status{Fault::observation_beyond_limit, false, 0, joint}
                                   : seen;
  }

  const float* in_policys_order(const float* observation) noexcept {
    const Order& order = seat->rules.observation_order;
    for (std::size_t i = 0; i < order.size(); ++i) seat->observation[order[i]] = observation[i];
    return order.empty() ? observation : seat->observation.data();
  }

  /// Sets the status, and on success the target. True if the memory is lost for good.
  bool evaluate(const float* given) noexcept {
    const Rules& rules = seat->rules;
    const Order &observations = rules.observation_order, &actions = rules.action_order;
    const float* const observation = in_policys_order(given);
    status = seat->evaluator.propose(observation, seat->state.data(), seat->action.data(),
                                     seat->next_state.data());
    if (status.ok() && !rules.target_low.empty() &&
        !all_within(seat->action.data(), rules.target_low.data(), rules.target_high.data(),
                    seat->action.size())) {
      status = {Fault::runaway};
    }
    const bool diverged = status.ok() && seat->runaway && look_for_runaway(observation);
    if (status.element >= 0 && status.fault != Fault::non_finite_state) {
      const bool of_action = status.fault == Fault::non_finite_action ||
                             (status.ok() && (status.warnings & action_clipped));
      status.element = callers_element(of_action ? actions : observations, status.element);
    }
    if (!status.ok()) return diverged;
    if (actions.empty()) proposed.swap(seat->action);
    for (std::size_t i = 0; i < actions.size(); ++i) proposed[i] = seat->action[actions[i]];
    target = proposed.data();
    if ((status.warnings & action_clipped) || interface.has_bounds) {
      for (std::size_t i = 0; i < clipped.size(); ++i) {
        clipped[i] = std::clamp(proposed[i], rules.low[i], rules.high[i]);
        if (clipped[i] != proposed[i]) warn(status, action_clipped, i);
      }
      target = clipped.data();
    }
    last_evaluation = status;
    calls_until_due = interface.ratio - 1;
    return false;
  }

  /// Sets the fault, if there is one. True if the memory has diverged.
  bool look_for_runaway(const float* observation) noexcept {
    using Verdict = RunawayCheck::Verdict;
    const Verdict verdict =
        seat->runaway->judge(observation, seat->action.data(), status.warnings & action_clipped,
                             seat->state, seat->next_state);
    if (verdict == Verdict::suspect) motion.remember();
    if (verdict == Verdict::diverged) status = {Fault::runaway};
    if (verdict == Verdict::undone) {
      status = {Fault::runaway, false, 0, seat->runaway->element()};
      motion.go_back(status);
    }
    return verdict == Verdict::diverged;
  }

  void take_over() noexcept {
    Seat* const next = handover.take();
    if (!next) return;
    seat = next;
    motion.take_over(seat->rules);
    if (!motion.has_deltas()) calls_until_due = 0;  // a period has room for one change
    events |= Record::swapped;
    counted.swaps.add();
  }

  void reset(const float* pose) noexcept {
    take_over();
    std::fill(seat->state.begin(), seat->state.end(), 0.0f);
    seat->sensors.reset();
    if (seat->runaway) seat->runaway->reset();
    motion.reset(pose);
    failures.reset();
    calls_until_due = 0;
    status = {};
    events |= Record::reset;
    counted.resets.add();
  }

  void record(Span<const float> observation, const float* output, double age, bool due,
              bool evaluated) noexcept {
    const unsigned flags = std::exchange(events, 0) | (status.latched ? Record::latched : 0u) |
                           (due ? Record::due : 0u) | (evaluated ? Record::evaluated : 0u);
    ring->add({seat->evaluator.policy().contract().checksum, age == no_age ? 0 : age, status, flags,
               observation.size() == buffer.size() ? observation.data() : nullptr, seat->state,
               evaluated ? proposed.data() : nullptr, output});
  }

  void count(bool evaluated) noexcept {
    counted.steps.add();
    counted.evaluations.add(evaluated);
    if (status.ok() && !status.warnings) return;
    counted.faults.add(!status.ok());
    counted.clipped.add(status.warnings & action_clipped);
    counted.limited.add(status.warnings & change_limited);
    counted.out_of_range.add(status.warnings & observation_out_of_range);
    counted.outside_space.add(status.warnings & observation_outside_space);
  }

  /// Forgets the rehearsal.
  void clear_history() noexcept {
    for (Counter* counter :
         {&counted.steps, &counted.evaluations, &counted.faults, &counted.latches, &counted.clipped,
          &counted.limited, &counted.out_of_range, &counted.outside_space, &counted.resets}) {
      counter->clear();
    }
    if (ring) ring->clear();
    seat->sensors.forget();
    std::fill(has_changed.begin(), has_changed.end(), false);
    tripped.store(false, std::memory_order_relaxed);
    motion.restart();
  }

  const Interface interface;
  const RunnerOptions& options = interface.options;
  Handover handover;
  Seat* seat;
  Motion motion;
  Failures failures;
  std::shared_ptr<Ring> ring;
  std::atomic<bool> tripped{false};

  // All in the caller's order.
  std::vector<bool> has_changed;
  std::vector<float> buffer;
  /// The policy's last action as it gave it, and within the bounds.
  std::vector<float> proposed, clipped;
  /// Whichever of the two is to be used.
  const float* target = clipped.data();
  /// For a caller that has doubles.
  std::vector<float> float_observation, float_action;

  Status status, last_evaluation;
  std::uint32_t calls_until_due = 0;
  /// Flags for the next record.
  unsigned events = 0;
  struct {
    Counter steps, evaluations, faults, latches, clipped, limited, out_of_range, resets, swaps;
    Counter outside_space;
  } counted;
};

Runner::Runner(const Policy& policy, const RunnerOptions& options)
    : data_(std::make_unique<Data>(policy, options)) {
  reset();
  // A rehearsal of a good step, a bad one and a latch, so that the first real ones meet no page
  // fault.
  if (policy.is_real_time()) {
    std::vector<float> zeros(policy.observation_size()), action(policy.action_size());
    std::vector<double> wide_zeros(zeros.size()), wide_action(action.size());
    for (const TiltRule& rule : data_->seat->rules.tilts) wide_zeros[rule.elements.back()] = -1;
    (void)step(wide_zeros, wide_action, 0);
    (void)step(observation(), action);
    trip();
    (void)step(observation(), action);
    [[maybe_unused]] const volatile float looked_up = std::nextafter(action[0], zeros[0]);
    reset();
  }
  data_->clear_history();
}

Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

Status Runner::step(Span<const float> observation, Span<float> action,
                    double age_seconds) noexcept {
  return data_->step(observation, action, age_seconds);
}

Span<const float> Runner::narrowed_observation(Span<const double> observation) noexcept {
  return narrowed(observation, data_->float_observation);
}

Span<const float> Runner::narrowed_pose(Span<const double> pose) noexcept {
  return narrowed(pose, data_->float_action);
}

Status Runner::step_doubles(Span<const double> observation, Span<double> action,
                            double age_seconds) noexcept {
  std::vector<float>& floats = data_->float_action;
  const std::size_t size = action.size() == floats.size() && action.data() ? floats.size() : 0;
  const Status status = step(narrowed_observation(observation), {floats.data(), size}, age_seconds);
  std::copy_n(floats.begin(), size, action.begin());
  return status;
}

std::pair<const float*, const float*> Runner::upcoming_inputs(Span<const float> observation,
                                                              double age_seconds) noexcept {
  data_->take_over();
  if (data_->status.latched || data_->is_tripped() || data_->calls_until_due > 0 ||
      !data_->screen(observation, age_seconds, false).ok()) {
    return {};
  }
  return {data_->in_policys_order(observation.data()), data_->seat->state.data()};
}

void Runner::reset() noexcept { data_->reset(nullptr); }

bool Runner::reset(Span<const float> pose) noexcept {
  if (pose.size() != data_->interface.action_size || !pose.data() ||
      first_non_finite(pose.data(), pose.size()) >= 0) {
    return false;
  }
  data_->reset(pose.data());
  return true;
}

void Runner::trip() noexcept { data_->tripped.store(true, std::memory_order_relaxed); }

void Runner::swap(const Policy& policy) { data_->handover.offer(policy, data_->interface); }

Counters Runner::counters() const noexcept {
  const auto& c = data_->counted;
  return {c.steps.get(),   c.evaluations.get(),  c.faults.get(),       c.latches.get(),
          c.clipped.get(), c.limited.get(),      c.out_of_range.get(), c.resets.get(),
          c.swaps.get(),   c.outside_space.get()};
}

std::shared_ptr<const Ring> Runner::ring() const {
  if (!data_->ring)
    throw Error("the runner keeps no steps. Make it with record_steps, such as 4096");
  return data_->ring;
}

void Runner::dump(const std::filesystem::path& path) const {
  RecordingFile file(ring(), path);
  file.drain();
  file.close();
}

Span<float> Runner::observation() noexcept { return data_->buffer; }

Span<float> Runner::observation(std::string_view name) {
  const Term term = find_term(policy().contract(), data_->interface, name);
  return {data_->buffer.data() + term.offset, term.size};
}

Span<const float> Runner::extra(std::string_view name) const {
  const std::vector<std::string>& names = data_->interface.extra_names;
  const auto place = std::size_t(std::find(names.begin(), names.end(), name) - names.begin());
  if (place == names.size()) throw Error("the policy has no extra " + quote(name));
  const std::size_t size = data_->interface.action_size;
  return {data_->motion.extras().data() + place * size, size};
}

Span<const float> Runner::safe_action() const noexcept { return data_->motion.safe_action(); }

const std::vector<std::string>& Runner::observation_names() const noexcept {
  return data_->options.observation_names;
}
const std::vector<std::string>& Runner::action_names() const noexcept {
  return data_->options.action_names;
}
Status Runner::status() const noexcept { return data_->status; }
const Policy& Runner::policy() const noexcept { return data_->seat->evaluator.policy(); }

}  // namespace td3
