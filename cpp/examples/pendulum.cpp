// Swings a simulated pendulum up and balances it, at 1 kHz, with a policy trained on Pendulum-v1.
// Usage: pendulum_cpp POLICY.onnx [RECORDING]
#include <array>
#include <cmath>
#include <cstdio>
#include <optional>
#include <td3/realtime.hpp>
#include <td3/recorder.hpp>
#include <td3/runner.hpp>

int main(int count, char** arguments) try {
  if (count < 2) throw td3::Error("usage: pendulum_cpp POLICY.onnx [RECORDING]");
  constexpr double period = 0.001;

  td3::RunnerOptions options;
  options.control_period = period;  // the policy runs at its own 20 Hz
  options.max_change = {0.5f};
  options.record_steps = 4096;
  td3::Runner runner(td3::Policy::load(arguments[1]), options);
  std::optional<td3::Recorder> recorder;
  if (count > 2) recorder.emplace(runner, arguments[2]);

  try {
    td3::lock_memory();
    td3::set_priority(80);
  } catch (const td3::Error& error) {
    std::fprintf(stderr, "not real-time: %s\n", error.what());
  }

  double angle = 3, speed = 0;
  std::array<float, 1> torque{};
  td3::FixedRate rate(period);
  for (int cycle = 0; cycle < 6000; ++cycle) {
    rate.wait(runner);  // which it prepares just before the deadline
    const std::array observation{float(std::cos(angle)), float(std::sin(angle)), float(speed)};
    const td3::Status status = runner.step(observation, torque);
    if (status.latched) throw td3::Error(td3::to_string(status.fault));
    speed += (15 * std::sin(angle) + 3.0 * torque[0]) * period;
    angle += speed * period;
  }

  if (recorder) recorder->close();
  std::printf("%.3f rad from upright; p99 of lateness %.0f us\n", std::acos(std::cos(angle)),
              rate.jitter().p99 * 1e6);
} catch (const td3::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
