// What RunnerOptions adds to the guard, beyond faults.
#include <doctest/doctest.h>

#include <algorithm>
#include <cfenv>
#include <cmath>

#include "models.hpp"
#include "runtime/backend.hpp"
#include "td3/runner.hpp"

using namespace test;
using td3::Fault;

namespace {

Floats step(td3::Runner& runner, const Floats& observation) {
  Floats action(runner.policy().action_size());
  (void)runner.step(observation, action);
  return action;
}

const Floats bad = {0, NAN, 0};

}  // namespace

TEST_CASE("tighter bounds clip the action and the safe action, and never widen the contract's") {
  td3::RunnerOptions options;
  options.action_low = {1};
  options.action_high = {2, 3, 100};
  td3::Runner runner(amplifier(1, {{"action_high", "[9, 9, 9]"}}), options);
  CHECK(step(runner, bad) == Floats{1, 1, 1});
  CHECK(step(runner, {1.5, 50, 50}) == Floats{1.5, 3, 9});
  CHECK(runner.status().ok());
  CHECK(runner.status().warnings == td3::action_clipped);
}

TEST_CASE("the change limit is per joint, starts from the pose, and binds the fallbacks") {
  td3::RunnerOptions options;
  options.max_change = {1, 2, INFINITY};
  options.hold_steps = 1;
  td3::Runner runner(amplifier(), options);
  CHECK(step(runner, {9, 9, 9}) == Floats{1, 2, 9});
  REQUIRE(runner.reset(Floats{5, 5, 5}));
  CHECK(step(runner, {5.5, 0, 0}) == Floats{5.5, 3, 0});
  CHECK(runner.status().warnings == td3::change_limited);
  CHECK(runner.status().element == 1);
  CHECK(step(runner, bad) == Floats{5.5, 3, 0});
  CHECK(step(runner, bad) == Floats{4.5, 1, 0});
  CHECK(step(runner, {9, 9, 9}) == Floats{3.5, 0, 0});
  CHECK(runner.status().element == 1);

  CHECK_FALSE(runner.reset(bad));
  CHECK_FALSE(runner.reset(Floats{0, 0}));
  CHECK(runner.status().latched);
}

TEST_CASE("whatever comes, an action is within the bounds and the limit of the one before") {
  std::mt19937 random(5);
  td3::RunnerOptions options;
  options.max_change = {0.1f, 0.003f, 7};
  options.action_low = {-30, 1000, -5};
  options.action_high = {30, 1001, -4};
  options.blend_time = 0.1;
  options.control_period = 0.01;
  td3::Runner runner(amplifier(), options);
  Floats before = {0, 1000, -4};
  int wrong = 0;
  for (int i = 0; i < 20'000; ++i) {
    if (random() % 50 == 0) REQUIRE(runner.reset(before));
    if (random() % 200 == 0) runner.swap(amplifier(random() % 2 ? 1 : -1));
    const Floats action = step(runner, random() % 4 ? random_floats(3, random, 3000) : bad);
    for (std::size_t j = 0; j < 3; ++j) {
      wrong += !(std::abs(double{action[j]} - before[j]) <= options.max_change[j]);
      wrong += action[j] < options.action_low[j] || action[j] > options.action_high[j];
    }
    before = action;
  }
  CHECK(wrong == 0);
}

TEST_CASE("a blend goes from the pose after a reset, and from the last action after a swap") {
  td3::RunnerOptions options;
  options.blend_time = 0.08;
  td3::Runner runner(amplifier(), options);
  REQUIRE(runner.reset(Floats{4, 0, 0}));
  for (const float expected : {5.f, 6.f, 7.f, 8.f, 8.f}) {
    CHECK(step(runner, {8, 0, 0})[0] == expected);
    CHECK(step(runner, bad)[0] == expected);
  }
  runner.swap(amplifier(-1));
  for (const float expected : {4.f, 0.f, -4.f, -8.f}) CHECK(step(runner, {8, 0, 0})[0] == expected);
}

TEST_CASE("a 50 Hz policy in a 500 Hz loop runs on every tenth step") {
  td3::RunnerOptions options;
  options.control_period = 0.002;
  td3::Runner runner(amplifier(), options);
  for (int i = 0; i < 30; ++i) {
    CHECK(step(runner, i == 13 ? bad : Floats(3, float(i)))[0] == float(i / 10 * 10));
    CHECK(runner.status().ok() == (i != 13));
  }
  CHECK(step(runner, bad)[0] == 20);
  CHECK(step(runner, {31, 0, 0})[0] == 31);  // it was due, and runs as soon as it can
  runner.reset();
  CHECK(step(runner, {32, 0, 0})[0] == 32);
  CHECK(runner.counters().evaluations == 5);
}

TEST_CASE("everything that the caller gives and gets is in the caller's order") {
  td3::RunnerOptions options;
  options.observation_names = {"foot", "leg.knee", "leg.hip"};
  options.action_names = {"knee", "toe", "hip"};
  options.action_high = {100, 100, 50};
  td3::Runner runner(amplifier(10, {{"safe_action", "[1, 2, 3]"}, {"action_high", "[99, 99, 30]"}}),
                     options);
  CHECK(step(runner, {NAN, 0, 0}) == Floats{2, 3, 1});
  CHECK(runner.status().element == 0);
  CHECK(step(runner, {4, 2, 1}) == Floats{20, 30, 10});
  CHECK(runner.status().element == 1);
  CHECK(step(runner, {0, 0, 6}) == Floats{0, 0, 50});
  CHECK(runner.status().element == 2);
  const auto stiffness = runner.extra("stiffness");
  CHECK(Floats(stiffness.begin(), stiffness.end()) == Floats{20, 30, 10});
  CHECK_THROWS_AS(runner.extra("damping"), td3::Error);

  Floats action(3);
  const td3::Span<float> leg = runner.observation("leg");
  leg[0] = 2, leg[1] = 1;
  CHECK(runner.step(runner.observation(), action).fault == Fault::non_finite_observation);
  runner.observation("foot.toe")[0] = 3;
  CHECK(runner.step(runner.observation(), action).ok());
  CHECK(action == Floats{20, 30, 10});
  CHECK_THROWS_AS(runner.observation("arm"), td3::Error);

  options.observation_names = {"leg.hip", "foot", "leg.knee"};
  CHECK_THROWS_WITH(td3::Runner(amplifier(), options).observation("leg"),
                    doctest::Contains("side by side"));
}

TEST_CASE("real policies give each joint the same action in any order") {
  std::mt19937 random(6);
  for (const std::string& file : real_policies()) {
    CAPTURE(file);
    const td3::Policy loaded = td3::Policy::load(file);
    td3::Contract contract = loaded.contract();
    td3::RunnerOptions options;
    const auto shuffled = [&](std::vector<std::string>& names, std::size_t size,
                              std::vector<std::string>& callers) {
      while (names.size() < size) names.push_back("element " + std::to_string(names.size()));
      std::vector<std::size_t> order(size);
      for (std::size_t i = 0; i < size; ++i) order[i] = i;
      std::shuffle(order.begin(), order.end(), random);
      for (const std::size_t i : order) callers.push_back(names[i]);
      return [order](const Floats& values) {
        Floats result;
        for (const std::size_t i : order) result.push_back(values[i]);
        return result;
      };
    };
    const auto inputs =
        shuffled(contract.observation_names, contract.observation_size, options.observation_names);
    const auto outputs =
        shuffled(contract.action_names, contract.action_size, options.action_names);
    const td3::Policy named = td3::detail::make_policy(
        contract, {std::shared_ptr<void>(), &td3::detail::backend_of(loaded)});
    td3::Runner plain(loaded), bound(named, options);
    for (int i = 0; i < 5; ++i) {
      const Floats observation = random_floats(contract.observation_size, random);
      CHECK(step(bound, inputs(observation)) == outputs(step(plain, observation)));
    }
    options.action_names.back() = "no such joint";
    CHECK_THROWS_AS(td3::Runner(named, options), td3::Error);
  }
}

TEST_CASE("options that do not fit are refused at set-up, by name") {
  const auto refused = [](const char* words, auto change, const td3::Metadata& contract = {}) {
    td3::RunnerOptions options;
    change(options);
    CHECK_THROWS_WITH_AS(td3::Runner(amplifier(1, contract), options), doctest::Contains(words),
                         td3::Error);
  };
  refused("no action 'kne', and the policy's action 'knee' is missing",
          [](auto& o) { o.action_names = {"hip", "kne", "toe"}; });
  refused("'foot.toe' is missing", [](auto& o) { o.observation_names = {"leg"}; });
  refused("'hip' is given twice", [](auto& o) { o.action_names = {"hip", "hip", "toe"}; });
  refused("no names", [](auto& o) { o.action_names = {"a", "b", "c"}; },
          {{"action_names", "unknown"}});
  refused("whole multiple", [](auto& o) { o.control_period = 0.003; });
  refused("whole multiple", [](auto& o) { o.control_period = 0.04; });
  refused("period, which is unknown", [](auto& o) { o.control_period = 0.01; },
          {{"period", "unknown"}});
  refused("period, which is unknown", [](auto& o) { o.blend_time = 1; }, {{"period", "unknown"}});
  refused("blend_time", [](auto& o) { o.blend_time = NAN; });
  refused("max_change must be positive", [](auto& o) { o.max_change = {0}; });
  refused("max_change has 2", [](auto& o) { o.max_change = {1, 1}; });
  refused("action_low must not be NaN", [](auto& o) { o.action_low = {NAN}; });
  refused("no room", [](auto& o) { o.action_low = {2}; }, {{"action_high", "[1, 1, 1]"}});
  refused("safe_action[0]", [](auto& o) { o.safe_action = {0}, o.action_low = {1}; });
  refused("limit", [](auto& o) { o.record_steps = SIZE_MAX; });
}

TEST_CASE("the counters start at zero and count each kind of step") {
  td3::RunnerOptions options;
  options.hold_steps = 1;
  options.max_change = {2};
  options.action_high = {3};
  td3::Runner runner(amplifier(1, {{"observation_high", "[9, 9, 9]"}}), options);
  for (const Floats& observation :
       {Floats(3, 1), Floats(3, 5), Floats(3, 10), Floats(3, -5), bad, bad, bad})
    step(runner, observation);
  runner.reset();
  const td3::Counters c = runner.counters();
  const std::vector all = {c.steps,
                           c.evaluations,
                           c.faults,
                           c.latches,
                           c.action_clipped,
                           c.change_limited,
                           c.observation_out_of_range,
                           c.resets,
                           c.swaps};
  CHECK(all == std::vector<std::uint64_t>{7, 4, 3, 1, 2, 1, 1, 1, 0});
}

TEST_CASE("a step has a floating-point mode of its own, and gives the caller's back") {
  td3::Runner runner(amplifier(0.1f));
  const Floats observation = {1e-38f, 3, 7}, expected = {0, 3 * 0.1f, 7 * 0.1f}, huge(3, INFINITY);
  Floats action(3), held(3);
  for (const int rounding : {FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    std::fesetround(rounding);
    feenableexcept(FE_INVALID | FE_UNDERFLOW);
    const int traps = fegetexcept();
    const bool right = runner.step(observation, action).ok() && !runner.step(huge, held, NAN).ok();
    CHECK(fegetexcept() == traps);
    fedisableexcept(FE_ALL_EXCEPT);
    CHECK(std::fegetround() == rounding);
    CHECK(right);
    CHECK(action == expected);
    const volatile float tiny = 1e-38f;
    CHECK(tiny / 16 > 0);
  }
}
