/* td3 from C. Each function does what its namesake in the C++ headers does, on the same threads.
 * No exception leaves any: one that fails returns NULL or -1, and td3_last_error() says why.
 *
 * Later versions may add functions, flags, faults, warning bits, and fields at the end of
 * td3_runner_options. No other struct, and no number, ever changes.
 */
#ifndef TD3_TD3_H
#define TD3_TD3_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct td3_policy td3_policy;
typedef struct td3_runner td3_runner;
typedef struct td3_recorder td3_recorder;
typedef struct td3_rate td3_rate;

enum {
  TD3_FAULT_NONE = 0,
  TD3_FAULT_NON_FINITE_OBSERVATION = 1,
  TD3_FAULT_NON_FINITE_ACTION = 2,
  TD3_FAULT_NON_FINITE_STATE = 3,
  TD3_FAULT_STALE_OBSERVATION = 4,
  TD3_FAULT_OBSERVATION_BEYOND_LIMIT = 5,
  TD3_FAULT_WRONG_SIZE = 6,
  TD3_FAULT_MISSED_DEADLINE = 7,
  TD3_FAULT_BACKEND_FAILED = 8,
  TD3_FAULT_TILTED = 9,
  TD3_FAULT_TRIPPED = 10,
  TD3_FAULT_FROZEN_OBSERVATION = 11,
  TD3_FAULT_RUNAWAY = 12
};

enum {
  TD3_WARNING_ACTION_CLIPPED = 1,
  TD3_WARNING_OBSERVATION_OUT_OF_RANGE = 2,
  TD3_WARNING_CHANGE_LIMITED = 4,
  TD3_WARNING_OBSERVATION_OUTSIDE_SPACE = 8
};

typedef struct td3_status {
  int32_t fault; /* TD3_FAULT_NONE when the step is ok */
  int32_t latched;
  uint32_t warnings;
  int32_t element;
} td3_status;

typedef struct td3_floats {
  const float* data;
  size_t size;
} td3_floats;

typedef struct td3_names {
  const char* const* data;
  size_t size;
} td3_names;

typedef struct td3_named_floats {
  const char* name;
  td3_floats values;
} td3_named_floats;

typedef struct td3_table {
  const td3_named_floats* data;
  size_t size;
} td3_table;

/* For hold_steps: as many calls as three of the policy's periods have. */
#define TD3_THREE_PERIODS 0xFFFFFFFEu

/* Start from TD3_RUNNER_OPTIONS_INIT. Except in hold_steps, a zero or an empty list leaves the
 * default. INFINITY turns max_tilt, frozen_after and observation_limit off. */
typedef struct td3_runner_options {
  size_t size; /* of this struct in the caller's build: options that it lacks have their defaults */
  uint32_t hold_steps;
  float observation_limit;
  double max_age, blend_time, control_period;
  td3_floats safe_action, action_low, action_high, max_change;
  td3_names observation_names, action_names;
  size_t record_steps, record_state_size;
  double safe_time; /* for none, give less than one step */
  double max_tilt, frozen_after;
  td3_floats observation_limits; /* one for each element, in place of observation_limit */
  td3_table safe_extras;
  td3_table frozen_terms; /* frozen_after by a term's name, with one number each */
  uint64_t no_runaway_check;
  uint64_t limit_to_space;
} td3_runner_options;

/* clang-format off */
#define TD3_RUNNER_OPTIONS_INIT \
  {sizeof(td3_runner_options), TD3_THREE_PERIODS, 0, 0, 0, 0, {0, 0}, {0, 0}, {0, 0}, {0, 0}, \
   {0, 0}, {0, 0}, 0, 0, 0, 0, 0, {0, 0}, {0, 0}, {0, 0}, 0, 0}
/* clang-format on */

typedef struct td3_counters {
  uint64_t steps, evaluations, faults, latches;
  uint64_t action_clipped, change_limited, observation_out_of_range, resets, swaps;
} td3_counters;

typedef struct td3_jitter {
  uint64_t cycles, missed;
  double median, p99, max;
} td3_jitter;

/* The calling thread's last failure. It holds until that thread's next one. */
const char* td3_last_error(void);
const char* td3_fault_name(int32_t fault);

enum { TD3_ALLOW_ONNXRUNTIME = 1 };

td3_policy* td3_policy_load(const char* path);
/* `flags` is 0 or TD3_ALLOW_ONNXRUNTIME. */
td3_policy* td3_policy_load_with(const char* path, uint32_t flags);
td3_policy* td3_policy_from_bytes(const void* bytes, size_t size, uint32_t flags);
/* With float16 or int8 weights in each layer that leaves the actions within `tolerance`. */
td3_policy* td3_policy_load_float16(const char* path, double tolerance);
td3_policy* td3_policy_from_bytes_float16(const void* bytes, size_t size, double tolerance);
td3_policy* td3_policy_load_int8(const char* path, double tolerance);
td3_policy* td3_policy_from_bytes_int8(const void* bytes, size_t size, double tolerance);
/* Runners keep what they need, so it may be freed before them. */
void td3_policy_free(td3_policy* policy);

/* Where the policy is NULL, or something is unknown, these give 0 or NULL. */
size_t td3_policy_observation_size(const td3_policy* policy);
size_t td3_policy_action_size(const td3_policy* policy);
const char* td3_policy_observation_name(const td3_policy* policy, size_t index);
const char* td3_policy_action_name(const td3_policy* policy, size_t index);
const float* td3_policy_action_low(const td3_policy* policy);
const float* td3_policy_action_high(const td3_policy* policy);
double td3_policy_period(const td3_policy* policy);
uint64_t td3_policy_checksum(const td3_policy* policy);
int td3_policy_is_real_time(const td3_policy* policy);
/* NaN where the policy is NULL or has no check vectors. */
double td3_policy_check_error(const td3_policy* policy);

/* `options` may be NULL. */
td3_runner* td3_runner_create(const td3_policy* policy, const td3_runner_options* options);
void td3_runner_free(td3_runner* runner);

/* Real-time. A NULL among the pointers is the fault TD3_FAULT_WRONG_SIZE. */
td3_status td3_runner_step(td3_runner* runner, const float* observation, size_t observation_size,
                           float* action, size_t action_size, double age_seconds);
/* The same for doubles. One beyond float's range is TD3_FAULT_NON_FINITE_OBSERVATION. */
td3_status td3_runner_step_doubles(td3_runner* runner, const double* observation,
                                   size_t observation_size, double* action, size_t action_size,
                                   double age_seconds);
/* Real-time, and optional: call it shortly before a step, to make that quicker. */
void td3_runner_prepare(td3_runner* runner);
/* Real-time, so it leaves no message. `pose` may be NULL. Returns -1 if it does not fit. */
int td3_runner_reset(td3_runner* runner, const float* pose, size_t size);
/* Real-time, from any thread or signal handler. */
void td3_runner_trip(td3_runner* runner);
td3_counters td3_runner_counters(const td3_runner* runner);
/* The count of TD3_WARNING_OBSERVATION_OUTSIDE_SPACE, for which that struct has no room. */
uint64_t td3_runner_steps_outside_space(const td3_runner* runner);
int td3_runner_swap(td3_runner* runner, const td3_policy* policy);
int td3_runner_dump(const td3_runner* runner, const char* path);
/* The runner's own observation buffer: all of it for a NULL `name`. `size` may be NULL. */
float* td3_runner_observation(td3_runner* runner, const char* name, size_t* size);
/* These stay in place. A latch changes the extras, so send them to the motors with each action. */
const float* td3_runner_extra(const td3_runner* runner, const char* name);
const float* td3_runner_safe_action(const td3_runner* runner);

td3_recorder* td3_recorder_start(const td3_runner* runner, const char* path);
uint64_t td3_recorder_written(const td3_recorder* recorder);
uint64_t td3_recorder_dropped(const td3_recorder* recorder);
/* Writes what is left. Returns -1 if any write has failed. */
int td3_recorder_close(td3_recorder* recorder);
void td3_recorder_free(td3_recorder* recorder);

int td3_lock_memory(void);
int td3_set_priority(int priority);
int td3_set_affinity(const int* processors, size_t count);

td3_rate* td3_rate_create(double period);
uint64_t td3_rate_wait(td3_rate* rate);
/* The same, but it wakes a little early and calls td3_runner_prepare(). */
uint64_t td3_rate_wait_prepared(td3_rate* rate, td3_runner* runner);
td3_jitter td3_rate_jitter(const td3_rate* rate);
void td3_rate_free(td3_rate* rate);

#ifdef __cplusplus
}
#endif

#endif
