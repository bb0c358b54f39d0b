/** @file
 * td3 from C. Each function does what its namesake in the C++ headers does, on the same threads.
 * No exception leaves any: one that fails returns NULL or -1, and td3_last_error() says why.
 * Those that describe a policy give 0 or NULL where the policy is NULL, or the answer is unknown.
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

/** A checked, immutable policy. See td3::Policy. */
typedef struct td3_policy td3_policy;
/** One control loop's use of a policy, with the guard. See td3::Runner. */
typedef struct td3_runner td3_runner;
/** Writes a runner's steps to a file. See td3::Recorder. */
typedef struct td3_recorder td3_recorder;
/** Paces a loop at a fixed rate. See td3::FixedRate. */
typedef struct td3_rate td3_rate;

/** Why a step did not give the policy's action. See td3::Fault. */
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

/** Bits of td3_status::warnings. See td3::Warning. */
enum {
  TD3_WARNING_ACTION_CLIPPED = 1,
  TD3_WARNING_OBSERVATION_OUT_OF_RANGE = 2,
  TD3_WARNING_CHANGE_LIMITED = 4,
  TD3_WARNING_OBSERVATION_OUTSIDE_SPACE = 8
};

/** The result of one step. See td3::Status. */
typedef struct td3_status {
  int32_t fault; /**< TD3_FAULT_NONE when the step is ok. */
  int32_t latched;
  uint32_t warnings;
  int32_t element;
} td3_status;

/** A list of numbers. */
typedef struct td3_floats {
  const float* data;
  size_t size;
} td3_floats;

/** A list of names. */
typedef struct td3_names {
  const char* const* data;
  size_t size;
} td3_names;

/** One row of a td3_table. */
typedef struct td3_named_floats {
  const char* name;
  td3_floats values;
} td3_named_floats;

/** Lists of numbers, by their names. */
typedef struct td3_table {
  const td3_named_floats* data;
  size_t size;
} td3_table;

/** For hold_steps: as many calls as three of the policy's periods have. */
#define TD3_THREE_PERIODS 0xFFFFFFFEu

/** The guard's options, which td3::RunnerOptions explains. Start from TD3_RUNNER_OPTIONS_INIT.
 * Except in hold_steps, a zero or an empty list leaves the default. INFINITY turns max_tilt,
 * frozen_after and observation_limit off. */
typedef struct td3_runner_options {
  /** This struct's size in the caller's build. Options that it lacks have their defaults. */
  size_t size;
  uint32_t hold_steps;
  float observation_limit;
  double max_age, blend_time, control_period;
  td3_floats safe_action, action_low, action_high, max_change;
  td3_names observation_names, action_names;
  size_t record_steps, record_state_size;
  double safe_time; /**< For none, give less than one step. */
  double max_tilt, frozen_after;
  td3_floats observation_limits; /**< One for each element, in place of observation_limit. */
  td3_table safe_extras;
  td3_table frozen_terms; /**< frozen_after by a term's name, with one number each. */
  uint64_t no_runaway_check;
  uint64_t limit_to_space;
} td3_runner_options;

/* clang-format off */
/** An initialiser for td3_runner_options, with every option at its default. */
#define TD3_RUNNER_OPTIONS_INIT \
  {sizeof(td3_runner_options), TD3_THREE_PERIODS, 0, 0, 0, 0, {0, 0}, {0, 0}, {0, 0}, {0, 0}, \
   {0, 0}, {0, 0}, 0, 0, 0, 0, 0, {0, 0}, {0, 0}, {0, 0}, 0, 0}
/* clang-format on */

/** Totals since the runner was made. See td3::Counters. */
typedef struct td3_counters {
  uint64_t steps, evaluations, faults, latches;
  uint64_t action_clipped, change_limited, observation_out_of_range, resets, swaps;
} td3_counters;

/** How late a loop's cycles began, in seconds. See td3::Jitter. */
typedef struct td3_jitter {
  uint64_t cycles, missed;
  double median, p99, max;
} td3_jitter;

/** The message of the calling thread's last failure. It holds until that thread's next one. */
const char* td3_last_error(void);
/** A fault's name, in static storage. */
const char* td3_fault_name(int32_t fault);

/** Flags for loading. See td3::PolicyOptions::allow_onnxruntime. */
enum { TD3_ALLOW_ONNXRUNTIME = 1 };

/** Reads the file, verifies its checksum and runs its check vectors. */
td3_policy* td3_policy_load(const char* path);
/** The same, where `flags` is 0 or TD3_ALLOW_ONNXRUNTIME. */
td3_policy* td3_policy_load_with(const char* path, uint32_t flags);
/** The same for a file's bytes, which need not outlive the call. */
td3_policy* td3_policy_from_bytes(const void* bytes, size_t size, uint32_t flags);
/** Loads with float16 weights in each layer that leaves the actions within `tolerance`. */
td3_policy* td3_policy_load_float16(const char* path, double tolerance);
/** The same for a file's bytes. */
td3_policy* td3_policy_from_bytes_float16(const void* bytes, size_t size, double tolerance);
/** Loads with int8 weights in each layer that leaves the actions within `tolerance`. */
td3_policy* td3_policy_load_int8(const char* path, double tolerance);
/** The same for a file's bytes. */
td3_policy* td3_policy_from_bytes_int8(const void* bytes, size_t size, double tolerance);
/** Runners keep what they need, so a policy may be freed before them. */
void td3_policy_free(td3_policy* policy);

/** The number of elements that a step takes. */
size_t td3_policy_observation_size(const td3_policy* policy);
/** The number of elements that a step gives. */
size_t td3_policy_action_size(const td3_policy* policy);
/** The name of one observation element, in the policy's order. */
const char* td3_policy_observation_name(const td3_policy* policy, size_t index);
/** The name of one action, in the policy's order. */
const char* td3_policy_action_name(const td3_policy* policy, size_t index);
/** The lower bound of each action. */
const float* td3_policy_action_low(const td3_policy* policy);
/** The upper bound of each action. */
const float* td3_policy_action_high(const td3_policy* policy);
/** Seconds between two steps. */
double td3_policy_period(const td3_policy* policy);
/** The checksum of the graph and the contract. */
uint64_t td3_policy_checksum(const td3_policy* policy);
/** Whether its steps are free of allocations, locks and system calls. */
int td3_policy_is_real_time(const td3_policy* policy);
/** The most that an action was off when it loaded. NaN where the policy is NULL or has no check
 * vectors. */
double td3_policy_check_error(const td3_policy* policy);

/** Takes all the memory that the runner will need. `options` may be NULL. */
td3_runner* td3_runner_create(const td3_policy* policy, const td3_runner_options* options);
void td3_runner_free(td3_runner* runner);

/** Real-time. Checks the observation, runs the policy and writes `action`. `age_seconds` is how old
 * the observation is, for the option max_age. A NULL among the pointers is the fault
 * TD3_FAULT_WRONG_SIZE. */
td3_status td3_runner_step(td3_runner* runner, const float* observation, size_t observation_size,
                           float* action, size_t action_size, double age_seconds);
/** The same for doubles. One beyond float's range is TD3_FAULT_NON_FINITE_OBSERVATION. */
td3_status td3_runner_step_doubles(td3_runner* runner, const double* observation,
                                   size_t observation_size, double* action, size_t action_size,
                                   double age_seconds);
/** Real-time, and optional: call it shortly before a step, to make that quicker. */
void td3_runner_prepare(td3_runner* runner);
/** Clears the policy's memory and the latch, and starts from `pose`, which may be NULL. Returns -1
 * if that does not fit. Real-time, so it leaves no message. */
int td3_runner_reset(td3_runner* runner, const float* pose, size_t size);
/** Makes the next step latch. Real-time, from any thread or signal handler. */
void td3_runner_trip(td3_runner* runner);
/** Totals since the runner was made. Real-time, from any thread. */
td3_counters td3_runner_counters(const td3_runner* runner);
/** The count of TD3_WARNING_OBSERVATION_OUTSIDE_SPACE, for which td3_counters has no room. */
uint64_t td3_runner_steps_outside_space(const td3_runner* runner);
/** Has `policy` take over before the next step. Any thread, and not real-time. */
int td3_runner_swap(td3_runner* runner, const td3_policy* policy);
/** Writes the steps that record_steps has kept to a new file. Any thread, and not real-time. */
int td3_runner_dump(const td3_runner* runner, const char* path);
/** The part of the runner's own observation buffer that holds a term or an element, or all of it
 * for a NULL `name`. `size` gets its length, and may be NULL. */
float* td3_runner_observation(td3_runner* runner, const char* name, size_t* size);
/** One of the extras, such as "stiffness". It stays in place and a latch changes it, so send it to
 * the motors with each action. */
const float* td3_runner_extra(const td3_runner* runner, const char* name);
/** The action that a latch gives. It stays in place. */
const float* td3_runner_safe_action(const td3_runner* runner);

/** Starts a thread that writes the runner's steps to a new file. The runner needs record_steps. */
td3_recorder* td3_recorder_start(const td3_runner* runner, const char* path);
/** The number of steps in the file. */
uint64_t td3_recorder_written(const td3_recorder* recorder);
/** The number of steps that were overwritten first or could not be written. */
uint64_t td3_recorder_dropped(const td3_recorder* recorder);
/** Writes what is left. Returns -1 if any write has failed. */
int td3_recorder_close(td3_recorder* recorder);
/** Closes it, without reporting a failure. */
void td3_recorder_free(td3_recorder* recorder);

/** Keeps all of the process's memory, now and later, from being paged out. */
int td3_lock_memory(void);
/** Gives the calling thread a first-in first-out real-time priority, from 1 to 99. */
int td3_set_priority(int priority);
/** Keeps the calling thread on these processors. */
int td3_set_affinity(const int* processors, size_t count);

/** `period` is in seconds, from a microsecond to an hour. */
td3_rate* td3_rate_create(double period);
/** Sleeps until the next deadline. Returns how many deadlines it left out after an overrun. */
uint64_t td3_rate_wait(td3_rate* rate);
/** The same, but it wakes a little early and calls td3_runner_prepare(). */
uint64_t td3_rate_wait_prepared(td3_rate* rate, td3_runner* runner);
/** How late the cycles so far began. */
td3_jitter td3_rate_jitter(const td3_rate* rate);
void td3_rate_free(td3_rate* rate);

#ifdef __cplusplus
}
#endif

#endif
