/* pendulum.cpp in C. Usage: pendulum_c POLICY.onnx */
#include <math.h>
#include <stdio.h>
#include <td3/td3.h>

static int fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(int count, char** arguments) {
  const double period = 0.001;
  const float max_change = 0.5f;
  if (count < 2) return fail("usage: pendulum_c POLICY.onnx");

  td3_policy* policy = td3_policy_load(arguments[1]);
  if (!policy) return fail(td3_last_error());
  td3_runner_options options = TD3_RUNNER_OPTIONS_INIT;
  options.control_period = period;
  options.max_change = (td3_floats){&max_change, 1};
  td3_runner* runner = td3_runner_create(policy, &options);
  td3_policy_free(policy);
  td3_rate* rate = td3_rate_create(period);
  if (!runner || !rate) return fail(td3_last_error());

  double angle = 3, speed = 0;
  for (int cycle = 0; cycle < 6000; ++cycle) {
    td3_rate_wait_prepared(rate, runner);
    const float observation[3] = {(float)cos(angle), (float)sin(angle), (float)speed};
    float torque;
    const td3_status status = td3_runner_step(runner, observation, 3, &torque, 1, 0);
    if (status.latched) return fail(td3_fault_name(status.fault));
    speed += (15 * sin(angle) + 3.0 * torque) * period;
    angle += speed * period;
  }

  printf("%.3f rad from upright; p99 of lateness %.0f us\n", acos(cos(angle)),
         td3_rate_jitter(rate).p99 * 1e6);
  td3_rate_free(rate);
  td3_runner_free(runner);
  return 0;
}
