// Also built with ThreadSanitizer.
#include <doctest/doctest.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "models.hpp"
#include "scratch.hpp"
#include "td3/recorder.hpp"

using namespace test;

TEST_CASE("a swapped policy starts with empty memory, and a latch outlasts it") {
  td3::RunnerOptions options;
  options.hold_steps = 0;
  td3::Runner runner(accumulator(), options);
  Floats first(2), action(2);
  REQUIRE((runner.step(Floats{1, 1}, first).ok() && runner.step(Floats{1, 1}, action).ok()));
  runner.swap(accumulator());
  CHECK(runner.step(Floats{1, 1}, action).ok());
  CHECK(action == first);
  (void)runner.step(Floats{NAN, 1}, action);
  runner.swap(accumulator());
  CHECK(runner.step(Floats{1, 1}, action).latched);
}

TEST_CASE("a swapped policy is bound by its names, and brings its own bounds and extras") {
  td3::Runner runner(amplifier());
  const auto stiffness = runner.extra("stiffness");
  runner.swap(amplifier(5));
  runner.swap(
      amplifier(2, {{"action_names", R"(["toe", "knee", "hip"])"}, {"action_high", "[9, 9, 5]"}}));
  CHECK(stiffness[0] == 1);
  Floats action(3);
  CHECK(runner.step(Floats{1, 2, 3}, action).ok());
  CHECK(action == Floats{5, 4, 2});
  CHECK(stiffness[0] == 6);
  CHECK(runner.counters().swaps == 1);
}

TEST_CASE("a refused policy leaves the old one running") {
  td3::RunnerOptions options;
  options.safe_action = {1};
  td3::Runner runner(amplifier(), options);
  const auto refused = [&](const char* words, const td3::Policy& policy) {
    CHECK_THROWS_WITH_AS(runner.swap(policy), doctest::Contains(words), td3::Error);
  };
  refused("2 observations", accumulator());
  refused("period is 0.01 s", amplifier(2, {{"period", "0.01"}}));
  refused("period is unknown", amplifier(2, {{"period", "unknown"}}));
  refused("no action 'toe'", amplifier(2, {{"action_names", R"(["hip", "knee", "heel"])"}}));
  refused("no names", amplifier(2, {{"action_names", "unknown"}}));
  refused("safe_action", amplifier(2, {{"action_high", "[0, 0, 0]"}}));
  Floats action(3);
  CHECK(runner.step(Floats{1, 2, 3}, action).ok());
  CHECK(action == Floats{1, 2, 3});
}

TEST_CASE("in 10,000 swaps under load, each action comes wholly from one policy") {
  const td3::Policy policies[] = {amplifier(2), amplifier(3)};
  td3::RunnerOptions options;
  options.record_steps = 16;
  td3::Runner runner(policies[0], options);
  const ScratchFile file;
  td3::Recorder recorder(runner, file.path);
  std::atomic<int> swappers{2};
  // Each alternates: on one core, the same thread is always the last before a step.
  const auto swap = [&](unsigned first) {
    while (runner.counters().swaps < 10'000) {
      runner.swap(policies[(first + runner.counters().swaps) % 2]);
      std::this_thread::yield();
    }
    --swappers;
  };
  std::thread one(swap, 0u), other(swap, 1u);

  const auto stiffness = runner.extra("stiffness");
  Floats action(3);
  int wrong = 0, seen[2] = {};
  for (int step = 0; swappers > 0; ++step) {
    wrong += !runner.step(Floats{1, 2, 3}, action).ok();
    const float gain = action[0];
    wrong += (gain != 2 && gain != 3) || action != Floats{gain, 2 * gain, 3 * gain} ||
             stiffness[2] != 3 * gain;
    ++seen[gain == 3];
    if (step % 4 == 0) std::this_thread::yield();  // there may be fewer processors than threads
  }
  one.join();
  other.join();
  recorder.close();
  CHECK(wrong == 0);
  CHECK((seen[0] > 0 && seen[1] > 0));
  CHECK(recorder.written() + recorder.dropped() == runner.counters().steps);
}
