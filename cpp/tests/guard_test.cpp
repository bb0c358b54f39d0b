#include <doctest/doctest.h>

#include <array>
#include <limits>

#include "models.hpp"
#include "td3/runner.hpp"

using namespace test;
using td3::Fault;

namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();
const Floats good = {1, 1}, bad = {0, not_a_number}, safe = {0, 1};

struct Loop {
  explicit Loop(const td3::RunnerOptions& options = {}) : runner(accumulator(), options) {}

  const Floats& step(const Floats& observation, double age = 0) {
    status = runner.step(observation, action, age);
    return action;
  }

  td3::Runner runner;
  Floats action = {-99, -99};
  td3::Status status;
};

}  // namespace

static_assert(noexcept(std::declval<td3::Runner&>().step(std::declval<td3::Span<const float>>(),
                                                         std::declval<td3::Span<float>>())));

TEST_CASE("NaN or infinity in any element is a fault, and memory does not advance") {
  for (const float value : {not_a_number, -not_a_number, infinity, -infinity}) {
    for (int element = 0; element < 2; ++element) {
      Loop loop;
      Floats observation = good;
      observation[static_cast<std::size_t>(element)] = value;
      CHECK(loop.step(good) == Floats{2, 2});
      CHECK(loop.step(observation) == Floats{2, 2});
      CHECK(loop.status.fault == Fault::non_finite_observation);
      CHECK(loop.status.element == element);
      CHECK(loop.step(good) == Floats{4, 4});
      CHECK(loop.status.ok());
    }
  }
}

TEST_CASE("an action that overflows is a fault, and memory does not advance") {
  Loop loop;
  CHECK(loop.step({1, 3e38f}) == safe);
  CHECK(loop.status.fault == Fault::non_finite_action);
  CHECK(loop.status.element == 1);
  CHECK(loop.step(good) == Floats{2, 2});
}

TEST_CASE("a state that overflows is a fault, though the action is fine") {
  Graph graph;
  graph.input("obs", {1, 2}).input("state_in", {1, 2}).node("Tanh", {"obs"}, "actions");
  graph.node("Mul", {"obs", "obs"}, "state_out")
      .output("actions", {1, 2})
      .output("state_out", {1, 2});
  td3::Metadata contract = accumulator_contract();
  contract["check.observations"] = contract["check.actions"] = "[0, 0]";
  td3::Runner runner(td3::Policy::from_bytes(graph.sealed(contract)));
  Floats action(2);
  CHECK(runner.step(Floats{1e30f, 0}, action).fault == Fault::non_finite_state);
}

TEST_CASE("three faults hold the last good action, and the fourth latches the safe one") {
  Loop loop;
  loop.step(good);
  for (int i = 0; i < 3; ++i) {
    CHECK(loop.step(bad) == Floats{2, 2});
    CHECK_FALSE(loop.status.latched);
  }
  CHECK(loop.step(bad) == safe);
  for (int i = 0; i < 5; ++i) {
    CHECK(loop.step(good) == safe);
    CHECK(loop.status.latched);
    CHECK(loop.status.fault == Fault::non_finite_observation);
  }
  loop.runner.reset();
  CHECK(loop.runner.status().ok());
  CHECK(loop.step(bad) == safe);  // nothing from before the reset is held
  CHECK(loop.step(good) == Floats{2, 2});
  CHECK(loop.status.ok());
}

TEST_CASE("a good step ends a run of faults") {
  Loop loop;
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < 3; ++i) loop.step(bad);
    for (int i = 0; i < 7; ++i) loop.step(good);
    CHECK(loop.status.ok());
  }
}

TEST_CASE("faults in most steps latch, though no run of them is too long") {
  Loop loop;
  for (int step = 0; step < 10; ++step) loop.step(step % 4 ? bad : good);
  CHECK(loop.status.latched);
}

TEST_CASE("without holding, the first fault latches the given safe action") {
  td3::RunnerOptions options;
  options.hold_steps = 0;
  options.safe_action = {-3, 7};
  Loop loop(options);
  loop.step(good);
  CHECK(loop.step(bad) == Floats{-3, 7});
  CHECK(loop.status.latched);
}

TEST_CASE("a buffer of the wrong size is a fault, and is left untouched") {
  Loop loop;
  loop.step(good);
  Floats longer = {7, 7, 7};
  CHECK(loop.runner.step(good, longer).fault == Fault::wrong_size);
  CHECK(longer == Floats{7, 7, 7});
  loop.action = {-99, -99};
  CHECK(loop.step({1}) == Floats{2, 2});
  CHECK(loop.status.fault == Fault::wrong_size);
  CHECK(loop.step(good) == Floats{4, 4});
}

TEST_CASE("age and magnitude are faults only where a limit is set") {
  Loop relaxed;
  relaxed.step({1, 4}, 1e9);
  CHECK(relaxed.status.ok());

  td3::RunnerOptions options;
  options.max_age = 0.01;
  options.observation_limit = 3.0f;
  Loop loop(options);
  loop.step(good, 0.011);
  CHECK(loop.status.fault == Fault::stale_observation);
  loop.step(good, std::numeric_limits<double>::quiet_NaN());
  CHECK(loop.status.fault == Fault::stale_observation);
  loop.step({1, -4});
  CHECK(loop.status.fault == Fault::observation_beyond_limit);
  CHECK(loop.status.element == 1);
  CHECK(loop.step({3, 3}, 0.01) == Floats{6, 6});
}

TEST_CASE("warnings leave the status ok") {
  Loop loop;
  CHECK(loop.step({1, -100}) == Floats{2, 1});
  CHECK(loop.status.ok());
  CHECK(loop.status.warnings == td3::action_clipped);
  CHECK(loop.status.element == 1);
  loop.runner.reset();
  CHECK(loop.step({1, 6}) == Floats{2, 12});
  CHECK(loop.status.warnings == td3::observation_out_of_range);
}

TEST_CASE("options that do not fit are refused at set-up") {
  for (const Floats& action : {Floats{0}, Floats{0, 0}, Floats{11, 1}, Floats{not_a_number, 1}}) {
    td3::RunnerOptions options;
    options.safe_action = action;
    CHECK_THROWS_AS(Loop{options}, td3::Error);
  }
}

TEST_CASE("any contiguous floats work, also one buffer for both sides") {
  td3::Runner runner(accumulator());
  std::array<float, 2> both = {1, 2};
  float plain[2] = {};
  CHECK(runner.step(both, both).ok());
  CHECK(runner.step({both.data(), 2}, plain).ok());
  CHECK(Floats(plain, plain + 2) == Floats{6, 12});
}

TEST_CASE("runners of one policy keep their own memory, and outlive it") {
  std::optional<td3::Policy> policy = accumulator();
  td3::Runner first(*policy), second(*policy);
  policy.reset();
  Floats action(2);
  CHECK(first.step(good, action).ok());
  CHECK(second.step(good, action).ok());
  CHECK(action == Floats{2, 2});
}
