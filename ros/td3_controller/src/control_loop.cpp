#include "control_loop.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace td3_controller {
namespace {

using td3::ActionKind;

// The guard's own, for the way to a safe position and for a starting pose.
constexpr double default_safe_time = 0.5, half_a_turn = 3.1416, two_turns = 12.5;
constexpr double quaternion_tolerance = 0.01;

td3::RunnerOptions runner_options(const td3::Contract& contract, const Settings& settings,
                                  double control_period) {
  td3::RunnerOptions options;
  options.control_period = control_period;
  options.blend_time = settings.blend_time;
  for (const double change : settings.max_change) options.max_change.push_back(float(change));
  if (settings.max_tilt != 0) options.max_tilt = settings.max_tilt;
  // The guard does not know that these are positions, and would jump to the safe action.
  if (settings.command_interface == "position")
    options.safe_time = contract.safe_time.value_or(default_safe_time);
  return options;
}

/// x, y, z and w, of length 1; or NaN, if the reading is not close to that length.
std::array<double, 4> orientation(const Source& source, const std::vector<double>& states) {
  std::array<double, 4> q;
  for (std::size_t i = 0; i < 4; ++i) q[i] = states[source.states[i]];
  const double length = std::sqrt(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]);
  for (double& each : q) each = std::abs(length - 1) <= quaternion_tolerance ? each / length : NAN;
  return q;
}

std::array<double, 4> gravity_term(const std::array<double, 4>& q, td3::Quaternion order) {
  const auto [x, y, z, w] = q;
  if (order == td3::Quaternion::xyzw) return q;
  if (order == td3::Quaternion::wxyz) return {w, x, y, z};
  return {2 * (w * y - x * z), -2 * (w * x + y * z), 2 * (x * x + y * y) - 1};
}

/// No range turns a stop into motion, nor infinity into a good value.
double clipped_velocity(double value, double low, double high) {
  return std::isfinite(value) ? std::clamp(value, std::min(low, 0.0), std::max(high, 0.0)) : value;
}

}  // namespace

ControlLoop::ControlLoop(const td3::Policy& policy, const Settings& settings, double control_period)
    : binding_(bind_interfaces(policy.contract(), settings)),
      policy_(policy),
      options_(runner_options(policy.contract(), settings, control_period)),
      cmd_vel_timeout_(settings.cmd_vel_timeout),
      runner_(policy, options_),
      latched_runner_(policy, options_),
      gains_(gains_of(runner_)),
      safe_gains_(gains_of(latched_runner_)),
      states_(binding_.states.size(), NAN),
      observation_(policy.observation_size(), NAN),
      action_(policy.action_size()),
      targets_(policy.action_size()),
      commands_(binding_.commands.size(), NAN),
      cmd_vel_age_(HUGE_VAL) {
  if (uses_cmd_vel() && !(cmd_vel_timeout_ > control_period && std::isfinite(cmd_vel_timeout_)))
    throw td3::Error("cmd_vel_timeout must be finite, and longer than the time between updates");
  latched_runner_.trip();
  (void)latched_runner_.step(observation_, action_);
}

bool ControlLoop::uses_cmd_vel() const noexcept {
  return std::any_of(binding_.sources.begin(), binding_.sources.end(),
                     [](const Source& source) { return source.kind == Source::Kind::cmd_vel; });
}

ControlLoop::Gains ControlLoop::gains_of(const td3::Runner& runner) const {
  const auto find = [&](const std::string& name) {
    return name.empty() ? nullptr : runner.extra(name).data();
  };
  return {find(binding_.stiffness), find(binding_.damping)};
}

bool ControlLoop::is_plausible_position(std::size_t action) const noexcept {
  const Drive& drive = binding_.drives[action];
  const double position = states_[*drive.position], safe = runner_.safe_action()[action];
  return position >= (std::isinf(drive.low) ? safe - two_turns : drive.low - half_a_turn) &&
         position <= (std::isinf(drive.high) ? safe + two_turns : drive.high + half_a_turn);
}

const std::string* ControlLoop::find_invalid_state() const noexcept {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (!std::isfinite(states_[i])) return &binding_.states[i];
  }
  for (const Source& source : binding_.sources) {
    if (source.kind == Source::Kind::orientation && std::isnan(orientation(source, states_)[0]))
      return &binding_.states[source.states.back()];
  }
  return nullptr;
}

const std::string* ControlLoop::find_unusable_state() const noexcept {
  for (std::size_t i = 0; i < binding_.drives.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    if (drive.position && !is_plausible_position(i)) return &binding_.states[*drive.position];
  }
  return find_invalid_state();
}

const std::string* ControlLoop::interface_behind(td3::Status status) const noexcept {
  if (status.fault != td3::Fault::observation_beyond_limit &&
      status.fault != td3::Fault::frozen_observation) {
    return nullptr;
  }
  for (const Source& source : binding_.sources) {
    const std::size_t i = std::size_t(status.element) - source.term.offset;
    if (source.kind == Source::Kind::states && i < source.term.size)
      return &binding_.states[source.states[i]];
  }
  return nullptr;
}

void ControlLoop::start_from_pose() noexcept {
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    targets_[i] = drive.position ? states_[*drive.position] : runner_.safe_action()[i];
  }
  if (!runner_.reset(targets_)) runner_.trip();
}

void ControlLoop::activate() {
  if (const std::string* name = find_unusable_state())
    throw td3::Error("cannot start from what '" + *name + "' reads");
  // After a latch, a runner's gains rise slowly. A robot that another controller has stood up again
  // would sink meanwhile.
  if (runner_.counters().latches) {
    runner_ = td3::Runner(policy_, options_);
    gains_ = gains_of(runner_);
  }
  start_from_pose();
  write_commands();
  cmd_vel_.take();  // one from before is of unknown age
  cmd_vel_age_ = HUGE_VAL;
  failed_ = nullptr;
  report_ = {};
  report_.is_active = true;
  reports_.write(report_);
}

void ControlLoop::observe() noexcept {
  const td3::Contract& contract = policy_.contract();
  for (const Source& source : binding_.sources) {
    const td3::Term& term = source.term;
    double* const values = &observation_[term.offset];
    switch (source.kind) {
      case Source::Kind::states:
        for (std::size_t i = 0; i < term.size; ++i) values[i] = states_[source.states[i]];
        break;
      case Source::Kind::orientation:
        std::copy_n(gravity_term(orientation(source, states_), term.quaternion).begin(), term.size,
                    values);
        break;
      case Source::Kind::cmd_vel:
        report_.is_cmd_vel_stale = !(cmd_vel_age_ <= cmd_vel_timeout_);
        for (std::size_t i = 0; i < term.size; ++i) {
          values[i] = clipped_velocity(report_.is_cmd_vel_stale ? 0 : cmd_vel_.value().velocity[i],
                                       contract.observation_low[term.offset + i],
                                       contract.observation_high[term.offset + i]);
        }
        break;
    }
  }
}

void ControlLoop::update(double period) noexcept {
  if (cmd_vel_.take()) cmd_vel_age_ = std::abs(cmd_vel_.value().age);
  cmd_vel_age_ += period > 0 ? period : *options_.control_period;

  report_.unusable_state = find_unusable_state();
  const Request request = request_.exchange(Request::none);
  if (!runner_.status().latched) {
    if (request == Request::trip) runner_.trip();
  } else if (request == Request::reset && !report_.unusable_state) {
    start_from_pose();
  }

  observe();
  // The guard is to count these too, although the policy may not observe them.
  const std::string* broken = std::exchange(failed_, nullptr);
  if (const std::string* state = find_invalid_state()) broken = state;
  if (broken) observation_[0] = NAN;

  const bool was_latched = runner_.status().latched;
  report_.status = runner_.step(observation_, action_);
  if (!was_latched) {
    const bool is_cause = report_.status.fault == td3::Fault::non_finite_observation;
    report_.interface = is_cause ? broken : interface_behind(report_.status);
  }
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    const double before = targets_[i];  // if it is outside the limits, it must not jump to them
    targets_[i] = drive.kind != ActionKind::delta
                      ? action_[i]
                      : std::clamp(before + action_[i], std::min(drive.low, before),
                                   std::max(drive.high, before));
  }
  write_commands();
  report_.counters = runner_.counters();
  reports_.write(report_);
}

double ControlLoop::effort(std::size_t action) const noexcept {
  const auto read = [&](std::size_t state) {
    const bool is_rejected = runner_.status().fault == td3::Fault::observation_beyond_limit &&
                             report_.interface == &binding_.states[state];
    return is_rejected ? NAN : states_[state];
  };
  const Drive& drive = binding_.drives[action];
  const double target = targets_[action], damping = gains_.damping[action];
  double pull = drive.kind == ActionKind::joint_velocity ? damping * target : target;
  if (drive.position) pull = gains_.stiffness[action] * (target - read(*drive.position));
  // Without a position, damping is left. Without a velocity nothing is, since a spring would swing.
  const double sum = (std::isfinite(pull) ? pull : 0) - damping * read(*drive.velocity);
  return std::isfinite(sum) ? std::clamp(sum, -*drive.max_effort, *drive.max_effort) : 0;
}

void ControlLoop::write_commands() noexcept {
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    commands_[drive.command] = drive.max_effort ? effort(i) : targets_[i];
  }
  write_gains(gains_);
}

void ControlLoop::write_gains(const Gains& gains) noexcept {
  for (std::size_t i = 0; i < binding_.drives.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    if (drive.stiffness) commands_[*drive.stiffness] = drive.is_position() ? gains.stiffness[i] : 0;
    if (drive.damping) commands_[*drive.damping] = gains.damping[i];
  }
}

void ControlLoop::deactivate() noexcept {
  for (std::size_t i = 0; i < binding_.drives.size(); ++i) {
    const Drive& drive = binding_.drives[i];
    double& command = commands_[drive.command];
    if (drive.max_effort) {
      command = 0;  // any other would go on accelerating the joint
    } else if (!drive.position) {
      command = runner_.safe_action()[i];
    } else if (drive.kind != ActionKind::gripper && is_plausible_position(i)) {
      command = states_[*drive.position];
    }
  }
  write_gains(safe_gains_);
  report_.is_active = false;
  reports_.write(report_);
}

void ControlLoop::set_cmd_vel(const std::array<double, 3>& velocity, double age) {
  const std::lock_guard lock(mutex_);
  cmd_vel_.write({velocity, age});
}

void ControlLoop::request_reset() {
  const Report last = report();
  if (!last.is_active) throw td3::Error("the controller is not active");
  if (!last.status.latched) throw td3::Error("the guard has not latched");
  if (last.unusable_state)
    throw td3::Error("cannot start from what '" + *last.unusable_state + "' reads");
  Request pending = Request::none;
  if (!request_.compare_exchange_strong(pending, Request::reset) && pending == Request::trip)
    throw td3::Error("a trip has not taken effect yet");
}

Report ControlLoop::report() {
  const std::lock_guard lock(mutex_);
  reports_.take();
  return reports_.value();
}

}  // namespace td3_controller
