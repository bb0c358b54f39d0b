// When a runner asks its engine to prepare. tests/serve/test_prepare.py has the actions' bits.
#include <doctest/doctest.h>

#include "models.hpp"
#include "runtime/backend.hpp"
#include "td3/td3.h"

using namespace test;
using namespace td3::detail;

namespace {

/// Passes all on to a policy's own engine, and notes the memory that it is prepared for.
struct Spy final : Backend {
  struct SpyEngine final : Engine {
    td3::Status run(const float* observation, const float* state, float* action,
                    float* next_state) noexcept override {
      return inner->run(observation, state, action, next_state);
    }
    void prepare(const float*, const float* state) noexcept override { seen->push_back(*state); }

    std::unique_ptr<Engine> inner;
    Floats* seen = nullptr;
  };

  std::unique_ptr<Engine> make_engine() const override {
    auto engine = std::make_unique<SpyEngine>();
    engine->inner = backend_of(policy).make_engine();
    engine->seen = &seen;
    return engine;
  }
  const char* name() const noexcept override { return "spy"; }
  bool is_real_time() const noexcept override { return true; }

  td3::Policy policy = walker();
  mutable Floats seen;
};

}  // namespace

TEST_CASE("the last idle call prepares the policy, unless the caller does") {
  const auto spy = std::make_shared<Spy>();
  td3::RunnerOptions options;
  options.control_period = 0.02 / 3;
  td3::Runner runner(make_policy(spy->policy.contract(), spy), options);
  Floats observation = {2, 0, 0, 0, 0, -1, 0}, action(1);
  const auto step = [&] { REQUIRE(runner.step(observation, action).ok()); };
  spy->seen.clear();

  step();
  step();
  CHECK(spy->seen.empty());
  step();
  CHECK(spy->seen == Floats{2});

  step();
  for (int call = 0; call < 2; ++call) {
    runner.prepare();
    step();
  }
  CHECK(spy->seen == Floats{2});
  runner.prepare();
  CHECK(spy->seen == Floats{2, 3});

  runner.trip();
  CHECK(runner.step(observation, action).latched);
  runner.prepare();
  CHECK(spy->seen == Floats{2, 3});
}

TEST_CASE("C prepares nothing without a runner, and still waits") {
  td3_runner_prepare(nullptr);
  td3_rate* const rate = td3_rate_create(0.001);
  td3_rate_wait_prepared(rate, nullptr);
  CHECK(td3_rate_jitter(rate).cycles == 1);
  td3_rate_free(rate);
}
