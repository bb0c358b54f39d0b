#include "guard/guard.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "floats.hpp"
#include "runtime/float_mode.hpp"

namespace td3::detail {
namespace {

std::int32_t callers_element(const Order& order, std::int32_t element) noexcept {
  const auto found = std::find(order.begin(), order.end(), static_cast<std::uint32_t>(element));
  return found == order.end() ? element : static_cast<std::int32_t>(found - order.begin());
}

}  // namespace

Guard::Guard(const Interface& interface, PolicySlot& slot, Shared& shared)
    : interface_(&interface),
      shared_(&shared),
      slot_(&slot),
      work_(&slot.live),
      motion_(interface, slot.rules),
      failures_(interface),
      has_changed_(interface.observation_size),
      last_observation_(interface.observation_size),
      proposed_(interface.action_size),
      clipped_(interface.action_size) {
  for (const TiltRule& rule : slot.rules.tilts) last_observation_[rule.elements.back()] = -1;
}

Status Guard::step(Span<const float> observation, Span<float> action, double age) noexcept {
  take_over();
  const FloatMode mode(slot_->evaluator.policy().is_real_time());
  const bool due = calls_until_due_ == 0 || status_.latched;
  calls_until_due_ -= calls_until_due_ > 0;
  const bool deliverable = action.size() == interface_->action_size && action.data();
  if (status_.latched) {
    status_.warnings = 0;
  } else {
    decide(observation, deliverable, age, due);
  }
  // Only a step that reports a trip takes it, so that no reset() can lose one.
  if (status_.fault == Fault::tripped) shared_->tripped.store(false, std::memory_order_relaxed);
  // A held action, and one that the caller cannot be given, stays where it is.
  const bool evaluated = status_.ok() && due;
  if (status_.ok())
    motion_.follow((is_clipped_ ? clipped_ : proposed_).data(), observation.data(), status_);
  if (status_.latched && deliverable) motion_.move_to_safe(status_);
  const float* const output = motion_.action(evaluated);
  if (shared_->ring)
    record(observation, output, age, due, evaluated);  // first: the buffers may overlap
  if (deliverable) copy_floats(action.data(), output, action.size());

  if (evaluated) work_->state.swap(work_->next_state);
  count(evaluated);
  return status_;
}

void Guard::decide(Span<const float> observation, bool deliverable, double age, bool due) noexcept {
  bool cannot_hold = false;
  status_ = deliverable ? screen(observation, age, due) : Status{Fault::wrong_size};
  if (status_.ok() && work_->sensors.is_needed())
    status_ = work_->sensors.follow(observation.data(), has_changed_);
  if (status_.fault != Fault::wrong_size) motion_.observe(observation.data());
  if (status_.ok() && !due) status_ = last_evaluation_;
  if (status_.ok() && due && !is_tripped()) cannot_hold = evaluate(observation.data());
  if (is_tripped()) status_ = {Fault::tripped};  // also one that came during the evaluation
  cannot_hold |= status_.fault == Fault::tripped || status_.fault == Fault::tilted;
  if (failures_.add(!status_.ok()) || cannot_hold) latch();
}

void Guard::latch() noexcept {
  status_.latched = true;
  motion_.latch();
  shared_->counted.latches.add();
}

Status Guard::screen(Span<const float> observation, double age, bool due) const noexcept {
  if (observation.size() != interface_->observation_size || !observation.data())
    return {Fault::wrong_size};
  if (interface_->options.max_age && !(std::abs(age) <= *interface_->options.max_age))
    return {Fault::stale_observation};
  const std::int32_t joint = motion_.wild_pose(observation.data());
  if (due && joint < 0 && !work_->sensors.is_needed()) return {};
  const Status seen = work_->sensors.look(observation.data(), observation.size());
  return seen.ok() && joint >= 0 ? Status{Fault::observation_beyond_limit, false, 0, joint} : seen;
}

const float* Guard::in_policys_order(const float* observation) noexcept {
  const Order& order = slot_->rules.observation_order;
  for (std::size_t i = 0; i < order.size(); ++i) work_->observation[order[i]] = observation[i];
  return order.empty() ? observation : work_->observation.data();
}

bool Guard::evaluate(const float* given) noexcept {
  const Rules& rules = slot_->rules;
  const Order &observations = rules.observation_order, &actions = rules.action_order;
  const float* const observation = in_policys_order(given);
  status_ = slot_->evaluator.propose(observation, work_->state.data(), work_->action.data(),
                                     work_->next_state.data());
  if (status_.ok() && !rules.target_low.empty() &&
      !all_within(work_->action.data(), rules.target_low.data(), rules.target_high.data(),
                  work_->action.size())) {
    status_ = {Fault::runaway};
  }
  const bool diverged = status_.ok() && work_->runaway && look_for_runaway(observation);
  if (status_.element >= 0 && status_.fault != Fault::non_finite_state) {
    const bool of_action = status_.fault == Fault::non_finite_action ||
                           (status_.ok() && (status_.warnings & action_clipped));
    status_.element = callers_element(of_action ? actions : observations, status_.element);
  }
  if (!status_.ok()) return diverged;
  if (actions.empty()) proposed_.swap(work_->action);
  for (std::size_t i = 0; i < actions.size(); ++i) proposed_[i] = work_->action[actions[i]];
  is_clipped_ = (status_.warnings & action_clipped) || interface_->has_bounds;
  if (is_clipped_) {
    for (std::size_t i = 0; i < clipped_.size(); ++i) {
      clipped_[i] = std::clamp(proposed_[i], rules.low[i], rules.high[i]);
      if (clipped_[i] != proposed_[i]) warn(status_, action_clipped, i);
    }
  }
  last_evaluation_ = status_;
  copy_floats(last_observation_.data(), given, last_observation_.size());
  calls_until_due_ = interface_->ratio - 1;
  return false;
}

bool Guard::look_for_runaway(const float* observation) noexcept {
  using Verdict = RunawayCheck::Verdict;
  const Verdict verdict =
      work_->runaway->judge(observation, work_->action.data(), status_.warnings & action_clipped,
                            work_->state, work_->next_state);
  if (verdict == Verdict::suspect) motion_.remember();
  if (verdict == Verdict::diverged) status_ = {Fault::runaway};
  if (verdict == Verdict::undone) {
    status_ = {Fault::runaway, false, 0, work_->runaway->element()};
    motion_.go_back(status_);
  }
  return verdict == Verdict::diverged;
}

void Guard::take_over() noexcept {
  PolicySlot* const next = shared_->mailbox.take();
  if (!next) return;
  slot_ = next;
  work_ = &next->live;
  motion_.take_over(slot_->rules);
  if (!motion_.has_deltas()) calls_until_due_ = 0;  // a period has room for one change
  events_ |= Record::swapped;
  shared_->counted.swaps.add();
}

void Guard::reset(const float* pose) noexcept {
  take_over();
  std::fill(work_->state.begin(), work_->state.end(), 0.0f);
  work_->sensors.reset();
  if (work_->runaway) work_->runaway->reset();
  motion_.reset(pose);
  failures_.reset();
  calls_until_due_ = 0;
  status_ = {};
  events_ |= Record::reset;
  shared_->counted.resets.add();
}

void Guard::record(Span<const float> observation, const float* output, double age, bool due,
                   bool evaluated) noexcept {
  const unsigned flags = std::exchange(events_, 0) | (status_.latched ? Record::latched : 0u) |
                         (due ? Record::due : 0u) | (evaluated ? Record::evaluated : 0u);
  shared_->ring->add(
      {slot_->evaluator.policy().contract().checksum, age == no_age ? 0 : age, status_, flags,
       observation.size() == interface_->observation_size ? observation.data() : nullptr,
       work_->state, evaluated ? proposed_.data() : nullptr, output});
}

void Guard::count(bool evaluated) noexcept {
  shared_->counted.steps.add();
  shared_->counted.evaluations.add(evaluated);
  if (status_.ok() && !status_.warnings) return;
  shared_->counted.faults.add(!status_.ok());
  shared_->counted.clipped.add(status_.warnings & action_clipped);
  shared_->counted.limited.add(status_.warnings & change_limited);
  shared_->counted.out_of_range.add(status_.warnings & observation_out_of_range);
  shared_->counted.outside_space.add(status_.warnings & observation_outside_space);
}

void Guard::rehearse(const Guard& real, Shared& unseen, Span<float> action) noexcept {
  if (!real.policy().is_real_time()) return;
  // All sizes are equal, so these take no memory.
  *this = real;
  work_ = &(slot_->spare = slot_->live);
  shared_ = &unseen;
  const float* const guess = real.last_observation_.data();
  if (is_due()) slot_->evaluator.prepare(in_policys_order(guess), work_->state.data());
  (void)step(real.last_observation_, action, 0);
}

std::pair<const float*, const float*> Guard::upcoming_inputs(Span<const float> observation,
                                                             double age) noexcept {
  take_over();
  if (!is_due() || is_tripped() || !screen(observation, age, false).ok()) return {};
  return {in_policys_order(observation.data()), work_->state.data()};
}

void Guard::forget() noexcept {
  work_->sensors.forget();
  std::fill(has_changed_.begin(), has_changed_.end(), false);
  motion_.restart();
}

}  // namespace td3::detail
