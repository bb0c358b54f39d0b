// A quadruped's controller: passive, stand, walk, stop and damping. Any latch goes to damping.
//
//   controller POLICY.onnx MODEL.xml RECORDING.td3rec SECONDS FORWARD SIDEWAYS TURN
//
// Ctrl-C is the emergency stop. The exit status is 1 after a latch.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <td3/realtime.hpp>
#include <td3/recorder.hpp>
#include <td3/runner.hpp>

#include "robot.hpp"

namespace {

constexpr double passive_seconds = 0.5, stand_seconds = 1.5, stop_seconds = 1, damping_seconds = 1;

enum class Mode { passive, stand, walk, stop, damping };

std::atomic<td3::Runner*> running;

void emergency_stop(int) {
  if (td3::Runner* runner = running) runner->trip();
}

td3::Runner make_runner(const char* policy, const std::vector<std::string>& joints) {
  td3::RunnerOptions options;
  options.action_names = joints;  // the runner reorders by name, and refuses one that it lacks
  options.observation_names = {"gyro", "gravity", "command"};
  for (const std::string term : {"joint_pos.", "joint_vel."}) {
    for (const std::string& joint : joints) options.observation_names.push_back(term + joint);
  }
  options.control_period = control_period;
  options.record_steps = 4096;
  return td3::Runner(td3::Policy::load(policy), options);
}

float number(const char* text) {
  char* end;
  const float value = std::strtof(text, &end);
  if (end == text || *end || !std::isfinite(value))
    throw std::runtime_error(std::string(text) + " is not a number");
  return value;
}

/// It allocates nothing once the loop has begun. Returns whether the guard has latched.
bool control(Robot& robot, td3::Runner& runner, double walk_seconds,
             std::array<float, 3> joystick) {
  const td3::Span<const float> home = runner.safe_action();
  const td3::Span<const float> stiffness = runner.extra("stiffness"),
                               damping = runner.extra("damping");
  const std::vector<float> zeros(home.size());
  Readings now{{}, {}, zeros, zeros};
  MotorCommand command{zeros, zeros, zeros};
  std::vector<float> lying = zeros;

  Mode mode = Mode::passive;
  bool is_lying_known = false, has_latched = false;
  long calls = 0;  // in this mode
  const auto enter = [&](Mode next, const char* name) {
    mode = next;
    calls = 0;
    std::printf("%s\n", name);  // on a real robot, hand this to another thread
    std::fflush(stdout);
  };
  enter(Mode::passive, "passive");

  for (td3::FixedRate rate(control_period);; ++calls) {
    rate.wait(runner);
    robot.read(now);
    const double seconds = static_cast<double>(calls) * control_period;
    if (mode == Mode::passive && seconds >= passive_seconds && is_lying_known) {
      enter(Mode::stand, "stand");
    } else if (mode == Mode::stand && seconds >= stand_seconds) {
      runner.reset();  // the policy's memory and clock begin here
      enter(Mode::walk, "walk");
    } else if (mode == Mode::walk && seconds >= walk_seconds) {
      joystick = {};
      enter(Mode::stop, "stop");
    } else if (mode == Mode::stop && seconds >= stop_seconds) {
      enter(Mode::damping, "damping");
    } else if (mode == Mode::damping && seconds >= damping_seconds) {
      return has_latched;
    }

    // The runner steps in every mode, so its guard always watches, and the recording is whole.
    float* next = runner.observation().data();
    using Part = td3::Span<const float>;
    for (const Part part :
         {Part(now.gyro), Part(now.gravity), Part(joystick), Part(now.positions), Part(now.speeds)})
      next = std::copy(part.begin(), part.end(), next);
    const td3::Status status = runner.step(runner.observation(), command.targets);
    if (status.latched && mode != Mode::damping) {
      has_latched = true;
      std::printf("latched: %s\n", td3::to_string(status.fault));
      enter(Mode::damping, "damping");
    }

    std::copy(stiffness.begin(), stiffness.end(), command.stiffness.begin());
    std::copy(damping.begin(), damping.end(), command.damping.begin());
    if (mode == Mode::passive || mode == Mode::damping) command.stiffness = zeros;
    if (mode == Mode::passive) {
      is_lying_known = status.ok();  // no target may come from a reading that the guard refused
      lying = now.positions;
    }
    if (mode == Mode::stand) {
      const auto share =
          static_cast<float>(std::min(static_cast<double>(calls) * control_period, 1.0));
      for (std::size_t i = 0; i < home.size(); ++i)
        command.targets[i] = lying[i] + share * (home[i] - lying[i]);
    }
    robot.send(command);
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 8) {
    std::fprintf(stderr, "usage: %s POLICY MODEL RECORDING SECONDS FORWARD SIDEWAYS TURN\n",
                 arguments[0]);
    return 2;
  }
  const double seconds = number(arguments[4]);
  const std::array<float, 3> joystick{number(arguments[5]), number(arguments[6]),
                                      number(arguments[7])};
  Robot robot(arguments[2]);
  static td3::Runner runner = make_runner(arguments[1], robot.joint_names());
  td3::Recorder recorder(runner, arguments[3]);
  running = &runner;
  std::signal(SIGINT, emergency_stop);
  std::signal(SIGTERM, emergency_stop);
  const bool has_latched = control(robot, runner, seconds, joystick);
  recorder.close();
  return has_latched ? 1 : 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
