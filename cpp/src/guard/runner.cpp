#include "td3/runner.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "floats.hpp"
#include "guard/guard.hpp"
#include "recording/file.hpp"
#include "runtime/float_mode.hpp"
#include "text.hpp"

namespace td3 {
namespace {

using namespace detail;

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

PolicySlot& first_slot(SlotMailbox& mailbox, const Policy& policy, const Interface& interface) {
  mailbox.offer(policy, interface);
  return *mailbox.take();
}

}  // namespace

struct Runner::Data {
  Data(const Policy& policy, const RunnerOptions& given)
      : interface(policy.contract(), given),
        guard(interface, first_slot(shared.mailbox, policy, interface), shared),
        copy(guard),
        buffer(policy.observation_size(), NAN),
        float_observation(policy.observation_size()),
        float_action(policy.action_size()),
        unused_action(policy.action_size()) {
    if (!options.record_steps) return;
    shared.ring =
        std::make_shared<Ring>(interface, policy.contract().checksum, options.record_steps);
    unseen.ring = std::make_shared<Ring>(interface, policy.contract().checksum, 1);
  }

  void prepare() noexcept {
    if (shared.ring) shared.ring->prefetch();
    __builtin_prefetch(callers_action, 1);
    copy.rehearse(guard, unseen, unused_action);
  }

  /// With a control period: the call before the policy is due has time to prepare it.
  Status step_and_prepare(Span<const float> observation, Span<float> action, double age) noexcept {
    const bool was_due = guard.is_due(), caller_prepares = std::exchange(is_prepared, false);
    const Status status = guard.step(observation, action, age);
    if (!was_due && guard.is_due() && !caller_prepares) prepare();
    return status;
  }

  /// Forgets the steps of the constructor.
  void clear_history() noexcept {
    auto& counted = shared.counted;
    for (Counter* counter :
         {&counted.steps, &counted.evaluations, &counted.faults, &counted.latches, &counted.clipped,
          &counted.limited, &counted.out_of_range, &counted.outside_space, &counted.resets}) {
      counter->clear();
    }
    if (shared.ring) shared.ring->clear();
    shared.tripped.store(false, std::memory_order_relaxed);
    guard.forget();
  }

  const Interface interface;
  const RunnerOptions& options = interface.options;
  /// The second of each is for prepare(), whose step nobody sees.
  Shared shared, unseen;
  Guard guard, copy;
  /// Whether the caller has called prepare() since the last step.
  bool is_prepared = false;
  /// Where the last action went. It may be gone, which a prefetch does not mind.
  const float* callers_action = nullptr;

  std::vector<float> buffer;
  /// For a caller that has doubles.
  std::vector<float> float_observation, float_action;
  std::vector<float> unused_action;
};

Runner::Runner(const Policy& policy, const RunnerOptions& options)
    : data_(std::make_unique<Data>(policy, options)) {
  reset();
  // A good step, a bad one and a latch, so that the first real ones meet no page fault.
  if (policy.is_real_time()) {
    const std::vector<float>& upright = data_->guard.last_observation();
    std::vector<float> action(policy.action_size());
    std::vector<double> wide(upright.begin(), upright.end()), wide_action(action.size());
    prepare();
    (void)step(wide, wide_action, 0);
    (void)step(observation(), action);
    trip();
    (void)step(observation(), action);
    [[maybe_unused]] const volatile float looked_up = std::nextafter(action[0], upright[0]);
    reset();
  }
  data_->clear_history();
}

Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

Status Runner::step(Span<const float> observation, Span<float> action,
                    double age_seconds) noexcept {
  data_->callers_action = action.data();
  if (data_->interface.ratio > 1) return data_->step_and_prepare(observation, action, age_seconds);
  return data_->guard.step(observation, action, age_seconds);
}

void Runner::prepare() noexcept {
  data_->is_prepared = true;
  data_->prepare();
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
  return data_->guard.upcoming_inputs(observation, age_seconds);
}

void Runner::reset() noexcept { data_->guard.reset(nullptr); }

bool Runner::reset(Span<const float> pose) noexcept {
  if (pose.size() != data_->interface.action_size || !pose.data() ||
      first_non_finite(pose.data(), pose.size()) >= 0) {
    return false;
  }
  data_->guard.reset(pose.data());
  return true;
}

void Runner::trip() noexcept { data_->shared.tripped.store(true, std::memory_order_relaxed); }

void Runner::swap(const Policy& policy) { data_->shared.mailbox.offer(policy, data_->interface); }

Counters Runner::counters() const noexcept {
  const auto& c = data_->shared.counted;
  return {c.steps.get(),   c.evaluations.get(),  c.faults.get(),       c.latches.get(),
          c.clipped.get(), c.limited.get(),      c.out_of_range.get(), c.resets.get(),
          c.swaps.get(),   c.outside_space.get()};
}

std::shared_ptr<const Ring> Runner::ring() const {
  if (!data_->shared.ring)
    throw Error("the runner keeps no steps. Make it with record_steps, such as 4096");
  return data_->shared.ring;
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
  return {data_->guard.motion().extras().data() + place * size, size};
}

Span<const float> Runner::safe_action() const noexcept {
  return data_->guard.motion().safe_action();
}

const std::vector<std::string>& Runner::observation_names() const noexcept {
  return data_->options.observation_names;
}
const std::vector<std::string>& Runner::action_names() const noexcept {
  return data_->options.action_names;
}
Status Runner::status() const noexcept { return data_->guard.status(); }
const Policy& Runner::policy() const noexcept { return data_->guard.policy(); }

}  // namespace td3
