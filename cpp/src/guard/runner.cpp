// The guard: what a control loop gets from a policy, and what it gets when the policy cannot
// answer.
#include "td3/runner.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "floats.hpp"
#include "guard/handover.hpp"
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

void warn(Status& status, Warning warning, std::size_t element) noexcept {
  if (status.ok() && status.warnings == 0) status.element = static_cast<std::int32_t>(element);
  status.warnings |= warning;
}

std::int32_t callers_element(const Order& order, std::int32_t element) noexcept {
  const auto found = std::find(order.begin(), order.end(), static_cast<std::uint32_t>(element));
  return found == order.end() ? element : static_cast<std::int32_t>(found - order.begin());
}

/// `from` + `change`, rounded towards `from`, so that no rounding oversteps the limit.
float moved(float from, float change) noexcept {
  const float to = from + change;
  return std::abs(double{to} - from) > std::abs(change) ? std::nextafter(to, from) : to;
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

}  // namespace

struct Runner::Data {
  Data(const Policy& policy, const RunnerOptions& given)
      : interface(policy.contract(), given),
        buffer(policy.observation_size(), NAN),
        proposed(policy.action_size()),
        clipped(policy.action_size()),
        output(policy.action_size()),
        blend_from(policy.action_size()),
        float_observation(policy.observation_size()),
        float_action(policy.action_size()) {
    handover.offer(policy, interface);
    seat = handover.take();
    extras = seat->extras;
    if (options.record_steps) ring = std::make_shared<Ring>(interface, policy.contract().checksum);
  }

  Status step(Span<const float> observation, Span<float> action, double age) noexcept {
    take_over();
    const FloatMode mode(seat->evaluator.policy().is_real_time());
    const bool due = steps_until_due == 0 || status.latched;
    steps_until_due -= steps_until_due > 0;
    bool evaluated = false;
    if (status.latched) {
      status.warnings = 0;
    } else {
      status = screen(observation, action, age, due);
      if (status.ok() && due) evaluated = evaluate(observation.data());
      if (status.ok() && !due) status = last_evaluation;
      faults_in_a_row = status.ok() ? 0 : faults_in_a_row + 1;
      status.latched = faults_in_a_row > options.hold_steps && options.hold_steps != never_latch;
      counted.latches.add(status.latched);
    }
    // A held action, and one that the caller cannot be given, stays where it is.
    const bool deliverable = action.size() == output.size() && action.data();
    if (status.ok()) move_to(blended());
    if (status.latched && deliverable) move_to(seat->safe.data());
    if (ring) record(observation, age, due, evaluated);  // first: the two buffers may overlap
    if (deliverable) copy_floats(action.data(), output.data(), output.size());

    if (evaluated) seat->state.swap(seat->next_state);
    count(evaluated);
    return status;
  }

  Status screen(Span<const float> observation, Span<float> action, double age,
                bool due) const noexcept {
    if (observation.size() != buffer.size() || action.size() != output.size() ||
        !observation.data() || !action.data()) {
      return {Fault::wrong_size};
    }
    if (options.max_age && !(std::abs(age) <= *options.max_age)) return {Fault::stale_observation};
    if (!due || options.observation_limit) {  // otherwise the evaluator looks
      const std::int32_t bad = first_non_finite(observation.data(), observation.size());
      if (bad >= 0) return {Fault::non_finite_observation, false, 0, bad};
    }
    for (std::size_t i = 0; options.observation_limit && i < observation.size(); ++i) {
      if (std::abs(observation[i]) > *options.observation_limit) {
        return {Fault::observation_beyond_limit, false, 0, static_cast<std::int32_t>(i)};
      }
    }
    return {};
  }

  const float* in_policys_order(const float* observation) noexcept {
    const Order& order = seat->observation_order;
    for (std::size_t i = 0; i < order.size(); ++i) seat->observation[order[i]] = observation[i];
    return order.empty() ? observation : seat->observation.data();
  }

  /// Sets the status, and on success the target.
  bool evaluate(const float* observation) noexcept {
    const Order &observations = seat->observation_order, &actions = seat->action_order;
    status = seat->evaluator.propose(in_policys_order(observation), seat->state.data(),
                                     seat->action.data(), seat->next_state.data());
    if (status.element >= 0 && status.fault != Fault::non_finite_state) {
      const bool of_action =
          status.fault == Fault::non_finite_action || (status.warnings & action_clipped);
      status.element = callers_element(of_action ? actions : observations, status.element);
    }
    if (!status.ok()) return false;
    if (actions.empty()) proposed.swap(seat->action);
    for (std::size_t i = 0; i < actions.size(); ++i) proposed[i] = seat->action[actions[i]];
    target = proposed.data();
    if ((status.warnings & action_clipped) || interface.has_bounds) {
      for (std::size_t i = 0; i < clipped.size(); ++i) {
        clipped[i] = bounded(proposed[i], i);
        if (clipped[i] != proposed[i]) warn(status, action_clipped, i);
      }
      target = clipped.data();
    }
    last_evaluation = status;
    steps_until_due = interface.ratio - 1;
    return true;
  }

  float bounded(float value, std::size_t i) const noexcept {
    return value < seat->low[i] ? seat->low[i] : value > seat->high[i] ? seat->high[i] : value;
  }

  const float* blended() noexcept {
    if (blend_step + 1 >= interface.blend_steps) return target;
    const double share = static_cast<double>(++blend_step) / interface.blend_steps;
    for (std::size_t i = 0; i < output.size(); ++i) {
      seat->action[i] = bounded(
          static_cast<float>(blend_from[i] + share * (double{target[i]} - blend_from[i])), i);
    }
    return seat->action.data();
  }

  void move_to(const float* wanted) noexcept {
    if (options.max_change.empty()) return copy_floats(output.data(), wanted, output.size());
    for (std::size_t i = 0; i < output.size(); ++i) {
      const double change = double{wanted[i]} - output[i];
      if (std::abs(change) <= options.max_change[i]) {
        output[i] = wanted[i];
      } else {
        output[i] = moved(output[i], change > 0 ? options.max_change[i] : -options.max_change[i]);
        warn(status, change_limited, i);
      }
    }
  }

  void take_over() noexcept {
    Seat* const next = handover.take();
    if (!next) return;
    seat = next;
    std::copy(seat->extras.begin(), seat->extras.end(), extras.begin());
    start_from(output.data());
    events |= Record::swapped;
    counted.swaps.add();
  }

  void start_from(const float* pose) noexcept {
    for (std::size_t i = 0; i < output.size(); ++i) blend_from[i] = output[i] = bounded(pose[i], i);
    blend_step = steps_until_due = 0;
  }

  void reset(const float* pose) noexcept {
    take_over();
    std::fill(seat->state.begin(), seat->state.end(), 0.0f);
    start_from(pose ? pose : seat->safe.data());
    faults_in_a_row = 0;
    status = {};
    events |= Record::reset;
    counted.resets.add();
  }

  void record(Span<const float> observation, double age, bool due, bool evaluated) noexcept {
    const unsigned flags = std::exchange(events, 0) | (status.latched ? Record::latched : 0u) |
                           (due ? Record::due : 0u) | (evaluated ? Record::evaluated : 0u);
    ring->add({seat->evaluator.policy().contract().checksum, age, status, flags,
               observation.size() == buffer.size() ? observation.data() : nullptr, seat->state,
               evaluated ? proposed.data() : nullptr, output.data()});
  }

  void count(bool evaluated) noexcept {
    counted.steps.add();
    counted.evaluations.add(evaluated);
    if (status.ok() && !status.warnings) return;
    counted.faults.add(!status.ok());
    counted.clipped.add(status.warnings & action_clipped);
    counted.limited.add(status.warnings & change_limited);
    counted.out_of_range.add(status.warnings & observation_out_of_range);
  }

  /// Forgets the rehearsal.
  void clear_history() noexcept {
    for (Counter* counter :
         {&counted.steps, &counted.evaluations, &counted.faults, &counted.latches, &counted.clipped,
          &counted.limited, &counted.out_of_range, &counted.resets}) {
      counter->clear();
    }
    if (ring) ring->clear();
  }

  const Interface interface;
  const RunnerOptions& options = interface.options;
  Handover handover;
  Seat* seat;
  std::shared_ptr<Ring> ring;

  // All in the caller's order.
  std::vector<float> buffer, extras;
  /// The policy's last action as it gave it, and within the bounds.
  std::vector<float> proposed, clipped;
  /// Whichever of the two is to be used.
  const float* target = clipped.data();
  /// What the caller got last; before any step, the pose.
  std::vector<float> output, blend_from;
  /// For a caller that has doubles.
  std::vector<float> float_observation, float_action;

  Status status, last_evaluation;
  std::uint64_t faults_in_a_row = 0;
  std::uint32_t steps_until_due = 0, blend_step = 0;
  /// Flags for the next record.
  unsigned events = 0;
  struct {
    Counter steps, evaluations, faults, latches, clipped, limited, out_of_range, resets, swaps;
  } counted;
};

Runner::Runner(const Policy& policy, const RunnerOptions& options)
    : data_(std::make_unique<Data>(policy, options)) {
  reset();
  // A rehearsal of a good step and a bad one, so that the first real ones meet no page fault.
  if (policy.is_real_time()) {
    std::vector<float> zeros(policy.observation_size()), action(policy.action_size());
    std::vector<double> wide_zeros(zeros.size()), wide_action(action.size());
    (void)step(wide_zeros, wide_action);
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
  if (data_->status.latched || data_->steps_until_due > 0 ||
      !data_->screen(observation, data_->output, age_seconds, false).ok()) {
    return {};
  }
  return {data_->in_policys_order(observation.data()), data_->seat->state.data()};
}

void Runner::reset() noexcept { data_->reset(nullptr); }

bool Runner::reset(Span<const float> pose) noexcept {
  if (pose.size() != data_->output.size() || !pose.data() ||
      first_non_finite(pose.data(), pose.size()) >= 0) {
    return false;
  }
  data_->reset(pose.data());
  return true;
}

void Runner::swap(const Policy& policy) { data_->handover.offer(policy, data_->interface); }

Counters Runner::counters() const noexcept {
  const auto& c = data_->counted;
  return {c.steps.get(),   c.evaluations.get(),  c.faults.get(), c.latches.get(), c.clipped.get(),
          c.limited.get(), c.out_of_range.get(), c.resets.get(), c.swaps.get()};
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
  return {data_->extras.data() + place * data_->output.size(), data_->output.size()};
}

const std::vector<std::string>& Runner::observation_names() const noexcept {
  return data_->options.observation_names;
}
const std::vector<std::string>& Runner::action_names() const noexcept {
  return data_->options.action_names;
}
Status Runner::status() const noexcept { return data_->status; }
const Policy& Runner::policy() const noexcept { return data_->seat->evaluator.policy(); }

}  // namespace td3
