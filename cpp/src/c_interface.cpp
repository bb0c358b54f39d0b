#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstring>

#include "td3/realtime.hpp"
#include "td3/recorder.hpp"
#include "td3/td3.h"

struct td3_policy : td3::Policy {};
struct td3_runner : td3::Runner {};
struct td3_recorder : td3::Recorder {};
struct td3_rate : td3::FixedRate {};

namespace {

// Fixed, so that reporting a failure cannot fail.
thread_local char last_error[1024];

template <class Result, class Work>
Result guarded(Result on_failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
  } catch (...) {
    std::snprintf(last_error, sizeof last_error, "an unknown exception");
  }
  return on_failure;
}

template <class Work>
auto pointer(Work work) noexcept {
  return guarded<decltype(work())>(nullptr, work);
}

template <class Work>
int outcome(Work work) noexcept {
  return guarded(-1, [&] { return work(), 0; });
}

template <class Type>
Type* given(Type* argument, const char* name) {
  if (!argument) throw td3::Error(std::string(name) + " is NULL");
  return argument;
}

/// As in td3::PolicyOptions.
struct Tolerances {
  std::optional<double> float16, int8;
};

td3::PolicyOptions policy_options(std::uint32_t flags, const Tolerances& tolerances) {
  if (flags & ~std::uint32_t{TD3_ALLOW_ONNXRUNTIME}) throw td3::Error("there is no such flag");
  return {"", flags == TD3_ALLOW_ONNXRUNTIME, tolerances.float16, tolerances.int8};
}

td3_policy* load(const char* path, std::uint32_t flags, const Tolerances& tolerances) noexcept {
  return pointer([&] {
    return new td3_policy{
        td3::Policy::load(given(path, "the path"), policy_options(flags, tolerances))};
  });
}

td3_policy* from_bytes(const void* bytes, std::size_t size, std::uint32_t flags,
                       const Tolerances& tolerances) noexcept {
  return pointer([&] {
    const std::string_view file(static_cast<const char*>(given(bytes, "the file")), size);
    return new td3_policy{td3::Policy::from_bytes(file, policy_options(flags, tolerances))};
  });
}

std::vector<float> list(td3_floats floats) {
  if (floats.size == 0) return {};
  return {given(floats.data, "a list of numbers"), floats.data + floats.size};
}

std::vector<std::string> list(td3_names names) {
  std::vector<std::string> all;
  for (std::size_t i = 0; i < names.size; ++i) {
    all.emplace_back(given(given(names.data, "a list of names")[i], "a name"));
  }
  return all;
}

td3::Extras table(td3_table rows) {
  td3::Extras all;
  for (std::size_t i = 0; i < rows.size; ++i) {
    const td3_named_floats& row = given(rows.data, "a table")[i];
    all[given(row.name, "a name")] = list(row.values);
  }
  return all;
}

/// The caller's struct may be an older version's, and so shorter. What it lacks is zero.
td3_runner_options lengthened(const td3_runner_options* options) {
  constexpr std::size_t shortest = offsetof(td3_runner_options, record_state_size) + sizeof(size_t);
  td3_runner_options whole = {};
  if (options->size < shortest) {
    throw td3::Error("the options must start from TD3_RUNNER_OPTIONS_INIT");
  }
  if (options->size > sizeof whole) {
    throw td3::Error(
        "the options come from the TD3_RUNNER_OPTIONS_INIT of a newer td3. Upgrade the library");
  }
  std::memcpy(&whole, options, options->size);
  return whole;
}

td3::RunnerOptions runner_options(const td3_runner_options* options) {
  if (!options) return {};
  const td3_runner_options from = lengthened(options);
  td3::RunnerOptions to;
  if (from.hold_steps != TD3_THREE_PERIODS) to.hold_steps = from.hold_steps;
  if (from.observation_limit != 0) to.observation_limit = from.observation_limit;
  if (from.max_age != 0) to.max_age = from.max_age;
  if (from.control_period != 0) to.control_period = from.control_period;
  to.blend_time = from.blend_time;
  to.safe_action = list(from.safe_action);
  to.action_low = list(from.action_low);
  to.action_high = list(from.action_high);
  to.max_change = list(from.max_change);
  to.observation_names = list(from.observation_names);
  to.action_names = list(from.action_names);
  to.record_steps = from.record_steps;
  to.record_state_size = from.record_state_size;
  if (from.safe_time != 0) to.safe_time = from.safe_time;
  if (from.max_tilt != 0) to.max_tilt = from.max_tilt;
  if (from.frozen_after != 0) to.frozen_after = from.frozen_after;
  if (from.observation_limits.size) to.observation_limit = list(from.observation_limits);
  to.safe_extras = table(from.safe_extras);
  for (const auto& [name, seconds] : table(from.frozen_terms)) {
    if (seconds.size() != 1) throw td3::Error("frozen_terms takes one number for each term");
    to.frozen_after.by_term[name] = seconds[0];
  }
  to.runaway_check = !from.no_runaway_check;
  to.limit_to_space = from.limit_to_space != 0;
  return to;
}

const char* name_at(const std::vector<std::string>& names, std::size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

template <class Number>
td3_status step(td3_runner* runner, td3::Span<const Number> observation, td3::Span<Number> action,
                double age_seconds) noexcept {
  if (!runner) return {TD3_FAULT_WRONG_SIZE, 0, 0, -1};
  const td3::Status status = runner->step(observation, action, age_seconds);
  return {static_cast<int32_t>(status.fault), status.latched, status.warnings, status.element};
}

// Programs that are already built return these into room of their own.
static_assert(sizeof(td3_status) == 16 && sizeof(td3_counters) == 72 && sizeof(td3_jitter) == 40);
static_assert(TD3_FAULT_RUNAWAY == static_cast<int>(td3::Fault::runaway));
static_assert(TD3_WARNING_OBSERVATION_OUTSIDE_SPACE ==
              static_cast<int>(td3::observation_outside_space));

}  // namespace

extern "C" {

const char* td3_last_error(void) { return last_error; }

const char* td3_fault_name(int32_t fault) {
  return td3::to_string(static_cast<td3::Fault>(fault >= 0 && fault < 255 ? fault : 255));
}

td3_policy* td3_policy_load(const char* path) { return td3_policy_load_with(path, 0); }

td3_policy* td3_policy_load_with(const char* path, uint32_t flags) { return load(path, flags, {}); }

td3_policy* td3_policy_load_float16(const char* path, double tolerance) {
  return load(path, 0, {tolerance, {}});
}

td3_policy* td3_policy_load_int8(const char* path, double tolerance) {
  return load(path, 0, {{}, tolerance});
}

td3_policy* td3_policy_from_bytes(const void* bytes, size_t size, uint32_t flags) {
  return from_bytes(bytes, size, flags, {});
}

td3_policy* td3_policy_from_bytes_float16(const void* bytes, size_t size, double tolerance) {
  return from_bytes(bytes, size, 0, {tolerance, {}});
}

td3_policy* td3_policy_from_bytes_int8(const void* bytes, size_t size, double tolerance) {
  return from_bytes(bytes, size, 0, {{}, tolerance});
}

void td3_policy_free(td3_policy* policy) { delete policy; }

size_t td3_policy_observation_size(const td3_policy* p) { return p ? p->observation_size() : 0; }
size_t td3_policy_action_size(const td3_policy* p) { return p ? p->action_size() : 0; }
const char* td3_policy_observation_name(const td3_policy* p, size_t index) {
  return p ? name_at(p->contract().observation_names, index) : nullptr;
}
const char* td3_policy_action_name(const td3_policy* p, size_t index) {
  return p ? name_at(p->contract().action_names, index) : nullptr;
}
const float* td3_policy_action_low(const td3_policy* p) {
  return p ? p->contract().action_low.data() : nullptr;
}
const float* td3_policy_action_high(const td3_policy* p) {
  return p ? p->contract().action_high.data() : nullptr;
}
double td3_policy_period(const td3_policy* p) { return p ? p->contract().period.value_or(0) : 0; }
uint64_t td3_policy_checksum(const td3_policy* p) { return p ? p->contract().checksum : 0; }
int td3_policy_is_real_time(const td3_policy* p) { return p && p->is_real_time(); }
double td3_policy_check_error(const td3_policy* p) { return p ? p->check_error() : NAN; }

td3_runner* td3_runner_create(const td3_policy* policy, const td3_runner_options* options) {
  return pointer([&] {
    return new td3_runner{td3::Runner(*given(policy, "the policy"), runner_options(options))};
  });
}

void td3_runner_free(td3_runner* runner) { delete runner; }

td3_status td3_runner_step(td3_runner* runner, const float* observation, size_t observation_size,
                           float* action, size_t action_size, double age_seconds) {
  return step<float>(runner, {observation, observation_size}, {action, action_size}, age_seconds);
}

td3_status td3_runner_step_doubles(td3_runner* runner, const double* observation,
                                   size_t observation_size, double* action, size_t action_size,
                                   double age_seconds) {
  return step<double>(runner, {observation, observation_size}, {action, action_size}, age_seconds);
}

void td3_runner_prepare(td3_runner* runner) {
  if (runner) runner->prepare();
}

int td3_runner_reset(td3_runner* runner, const float* pose, size_t size) {
  if (!runner) return -1;
  if (pose || size) return runner->reset({pose, size}) ? 0 : -1;
  runner->reset();
  return 0;
}

td3_counters td3_runner_counters(const td3_runner* runner) {
  const td3::Counters c = runner ? runner->counters() : td3::Counters{};
  return {c.steps,
          c.evaluations,
          c.faults,
          c.latches,
          c.action_clipped,
          c.change_limited,
          c.observation_out_of_range,
          c.resets,
          c.swaps};
}

uint64_t td3_runner_steps_outside_space(const td3_runner* runner) {
  return runner ? runner->counters().observation_outside_space : 0;
}

void td3_runner_trip(td3_runner* runner) {
  if (runner) runner->trip();
}

const float* td3_runner_safe_action(const td3_runner* runner) {
  return runner ? runner->safe_action().data() : nullptr;
}

int td3_runner_swap(td3_runner* runner, const td3_policy* policy) {
  return outcome([&] { given(runner, "the runner")->swap(*given(policy, "the policy")); });
}

int td3_runner_dump(const td3_runner* runner, const char* path) {
  return outcome([&] { given(runner, "the runner")->dump(given(path, "the path")); });
}

float* td3_runner_observation(td3_runner* runner, const char* name, size_t* size) {
  return pointer([&] {
    given(runner, "the runner");
    const td3::Span<float> part = name ? runner->observation(name) : runner->observation();
    if (size) *size = part.size();
    return part.data();
  });
}

const float* td3_runner_extra(const td3_runner* runner, const char* name) {
  return pointer(
      [&] { return given(runner, "the runner")->extra(given(name, "the name")).data(); });
}

td3_recorder* td3_recorder_start(const td3_runner* runner, const char* path) {
  return pointer([&] {
    return new td3_recorder{td3::Recorder(*given(runner, "the runner"), given(path, "the path"))};
  });
}

uint64_t td3_recorder_written(const td3_recorder* r) { return r ? r->written() : 0; }
uint64_t td3_recorder_dropped(const td3_recorder* r) { return r ? r->dropped() : 0; }
int td3_recorder_close(td3_recorder* recorder) {
  return outcome([&] { given(recorder, "the recorder")->close(); });
}
void td3_recorder_free(td3_recorder* recorder) { delete recorder; }

int td3_lock_memory(void) { return outcome(td3::lock_memory); }
int td3_set_priority(int priority) {
  return outcome([&] { td3::set_priority(priority); });
}
int td3_set_affinity(const int* processors, size_t count) {
  return outcome([&] {
    given(processors, "the list of processors");
    td3::set_affinity(std::vector<int>(processors, processors + count));
  });
}

td3_rate* td3_rate_create(double period) {
  return pointer([&] { return new td3_rate{td3::FixedRate(period)}; });
}
uint64_t td3_rate_wait(td3_rate* rate) { return rate ? rate->wait() : 0; }
uint64_t td3_rate_wait_prepared(td3_rate* rate, td3_runner* runner) {
  return rate && runner ? rate->wait(*runner) : td3_rate_wait(rate);
}
td3_jitter td3_rate_jitter(const td3_rate* rate) {
  const td3::Jitter jitter = rate ? rate->jitter() : td3::Jitter{};
  return {jitter.cycles, jitter.missed, jitter.median, jitter.p99, jitter.max};
}
void td3_rate_free(td3_rate* rate) { delete rate; }

}  // extern "C"
