// A program written against the first release's C++ headers. It must always build and pass.
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <td3/cuda.hpp>
#include <td3/realtime.hpp>
#include <td3/recorder.hpp>
#include <td3/runner.hpp>

#define EXPECT(condition) ((condition) ? 0 : (std::puts(#condition), std::exit(1), 0))

namespace {

using Names = std::vector<std::string>;

td3::Policy load(const char* path) {
  const td3::PolicyOptions options{td3::instruction_sets().back(), false, std::nullopt};
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const td3::Policy policy = td3::Policy::load(path);
  EXPECT(td3::Policy::from_bytes(bytes, options).check_error() < 1e-4);
  EXPECT(policy.observation_size() == 3 && policy.action_size() == 1 && policy.state_size() == 5);
  EXPECT(policy.is_real_time() && policy.backend() == std::string("native"));
  return policy;
}

void read(const td3::Contract& it) {
  EXPECT(it.observation_size == 3 && it.action_size == 1 && it.state_size == 5);
  EXPECT(it.observation_names[2] == "speed" && it.action_names == Names{"torque"});
  for (const td3::Term& term : it.observation_terms) EXPECT(term.offset + term.size <= 3);
  EXPECT(it.observation_low[0] < it.observation_high[0] && it.extras.empty() && it.period == 0.05);
  EXPECT(it.action_low[0] == -2 && it.action_high[0] == 2 && it.safe_action[0] == 0);
  EXPECT(it.check_observations.size() == 3 * it.check_actions.size() && it.tolerance[0] > 0);
  const td3::Metadata& metadata = it.metadata;
  EXPECT(it.sealed && it.checksum && metadata.at("td3.format_version") == "1");
}

td3::RunnerOptions every_option() {
  td3::RunnerOptions options;
  options.hold_steps = 0;
  options.safe_action = {0.5f};
  options.max_age = 0.1;
  options.observation_limit = 100.f;
  options.action_low = {-1};
  options.action_high = {1};
  options.max_change = {2};
  options.blend_time = 0;
  options.control_period = 0.05;
  options.observation_names = {"speed", "cos", "sin"};
  options.action_names = {"torque"};
  options.record_steps = 8;
  options.record_state_size = 5;
  return options;
}

void control(const td3::Policy& policy, float expected) {
  td3::Runner runner(policy, every_option());
  td3::Recorder recorder(runner, "steps.td3rec");
  std::array<float, 1> action{};
  EXPECT(runner.reset(action));
  runner.observation("speed")[0] = -1;
  runner.observation("cos")[0] = 1;
  runner.observation("sin")[0] = 0;
  const td3::Span<float> observation = runner.observation();
  td3::Status status = runner.step(observation, {action.data(), action.size()}, 0);
  EXPECT(status.ok() && std::abs(action[0] - expected) < 1e-5f);
  EXPECT(status.warnings == td3::Warning::observation_out_of_range && status.element >= 0);
  EXPECT(!(status.warnings & (td3::action_clipped | td3::change_limited)));

  status = runner.step(observation, action, 0.2);
  EXPECT(status.fault == td3::Fault::stale_observation && runner.status().latched);
  EXPECT(action[0] == 0.5f && td3::to_string(status.fault) == std::string("stale_observation"));
  runner.swap(policy);
  runner.reset();
  const td3::Counters counters = runner.counters();
  EXPECT(counters.steps == 2 && counters.evaluations == 1 && counters.faults == 1);
  EXPECT(counters.latches == 1 && counters.resets == 2 && counters.swaps == 1);
  EXPECT(runner.observation_names()[0] == "speed" && runner.action_names().size() == 1);
  EXPECT(runner.policy().contract().checksum == policy.contract().checksum);
  runner.dump("last.td3rec");
  recorder.close();
  EXPECT(recorder.written() == 2 && recorder.dropped() == 0);
  try {
    runner.extra("stiffness");
    EXPECT(!"an unknown extra is an error");
  } catch (const td3::Error&) {
  }
}

}  // namespace

// This needs rights and a GPU, so it is only built.
void set_up_and_run(const char* path, const float* observations, float* actions) try {
  td3::lock_memory();
  td3::set_priority(50);
  td3::set_affinity({0});
  if (!td3::cuda::is_built() || !td3::cuda::device_count()) return;
  const td3::Policy policy = td3::cuda::load(path, td3::cuda::Options{0, std::nullopt});
  td3::cuda::run(policy, td3::cuda::Batch{1, observations, actions, nullptr, nullptr},
                 td3::cuda::Stream{});
} catch (const td3::Unsupported&) {
}

// Its arguments are the policy file and its first action.
int main(int, char** arguments) {
  const td3::Policy policy = load(arguments[1]);
  read(policy.contract());
  control(policy, std::strtof(arguments[2], nullptr));
  td3::FixedRate rate(0.001);
  const std::uint64_t missed = rate.wait();
  const td3::Jitter jitter = rate.jitter();
  EXPECT(jitter.missed == missed && jitter.median <= jitter.p99 && jitter.max >= 0);
}
