// For Clang 20 or later with -fsanitize=realtime, which ends the program at any allocation, lock or
// system call below a nonblocking function. With --allocate it makes one, to show that it would.
#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

#include "models.hpp"
#include "scratch.hpp"
#include "td3/recorder.hpp"

namespace {

void control(td3::Runner& runner, int step, const test::Floats& good, td3::Span<float> action,
             bool allocate) noexcept [[clang::nonblocking]] {
  if (allocate) runner.observation()[0] = static_cast<float>(std::string(99, 'x').size());
  for (std::size_t i = 0; i < good.size(); ++i)
    runner.observation()[i] = step % 100 >= 90 ? NAN : good[i];
  if (step % 3 == 0) runner.prepare();
  (void)runner.step(runner.observation(), action);
  if (step % 100 == 99) (void)runner.reset(action);
  (void)runner.counters();
}

bool fall(td3::Runner& runner) noexcept [[clang::nonblocking]] {
  return test::meets_every_legged_fault(runner);
}

bool run(const td3::Policy& policy, bool allocate) {
  td3::RunnerOptions options;
  options.max_change = {0.01f};
  options.observation_limit = 10;
  options.record_steps = 256;
  if (const auto period = policy.contract().period) {
    options.control_period = *period / 2;
    options.blend_time = 0.1;
    options.action_names.assign(policy.contract().action_names.rbegin(),
                                policy.contract().action_names.rend());
  }
  td3::Runner runner(policy, options);
  const test::ScratchFile file;
  td3::Recorder recorder(runner, file.path);
  std::atomic<bool> done{false};
  std::thread swapper([&] {
    for (; !done; std::this_thread::sleep_for(std::chrono::microseconds(200))) runner.swap(policy);
  });
  const test::Floats good = test::upright(policy.contract(), 0.1f);
  test::Floats action(policy.action_size());
  for (int step = 0; step < 1000 || runner.counters().swaps < 20; ++step)
    control(runner, step, good, action, allocate);
  done = true;
  swapper.join();
  recorder.close();
  return recorder.written() > 0 && runner.counters().latches > 0 &&
         runner.counters().evaluations > 0;
}

}  // namespace

int main(int count, char** arguments) {
  const bool allocate = count > 1 && std::strcmp(arguments[1], "--allocate") == 0;
  td3::Runner walker(test::walker());
  bool right = run(test::amplifier(), allocate) && fall(walker);
  for (const std::string& file : test::real_policies())
    right &= run(td3::Policy::load(file), allocate);
  return right ? 0 : 1;
}
