// A 500 Hz controller for the G1, with its joints in alphabetical order. One encoder reads degrees.
// Usage: controller POLICY.onnx RECORDING JOINT_IN_DEGREES
#include <algorithm>
#include <cmath>
#include <string>
#include <td3/recorder.hpp>
#include <td3/runner.hpp>
#include <vector>

int main(int, char** arguments) {
  constexpr int cycles = 2000;
  constexpr float period = 0.002f;
  const auto policy = td3::Policy::load(arguments[1]);
  std::vector<std::string> joints = td3::Runner(policy).action_names();
  std::sort(joints.begin(), joints.end());

  td3::RunnerOptions options;
  options.action_names = joints;
  options.observation_names = {"velocity_command", "projected_gravity", "base_ang_vel"};
  for (const char* term : {"joint_pos.", "joint_vel."}) {
    for (const auto& joint : joints) options.observation_names.push_back(term + joint);
  }
  options.control_period = 0.002;
  options.record_steps = cycles;
  td3::Runner runner(policy, options);
  td3::Recorder recorder(runner, arguments[2]);

  std::vector<float> targets(joints.size());
  for (int cycle = 0; cycle < cycles; ++cycle) {
    const float time = period * float(cycle), sway = 0.05f * std::sin(time);
    std::vector<float> observation{0.3f + sway, sway, sway, sway, sway, sway - 0.9f};
    observation.insert(observation.end(), 3, sway);
    for (std::size_t i = 0; i < joints.size(); ++i) {
      const float angle = 0.3f * std::sin(3 * time + float(i));
      observation.push_back(joints[i] == arguments[3] ? angle * 57.29578f : angle);
    }
    for (std::size_t i = 0; i < joints.size(); ++i) {
      observation.push_back(0.9f * std::cos(3 * time + float(i)));
    }
    (void)runner.step(observation, targets);  // whatever the status, the targets are to be sent
  }
  recorder.close();
}
