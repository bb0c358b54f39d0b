// Compiled and linked with -ffast-math, as many controllers are.
#include <doctest/doctest.h>

#include <cstring>

#include "models.hpp"
#include "td3/runner.hpp"

#ifndef __FAST_MATH__
#error "this test only means something with -ffast-math"
#endif

TEST_CASE("a caller built with -ffast-math still gets the fault") {
  for (const std::uint32_t bits : {0x7FC00000u, 0xFFC00001u, 0x7F800000u, 0xFF800000u}) {
    for (int element = 0; element < 2; ++element) {
      td3::Runner runner(test::accumulator());
      test::Floats good = {1, 1}, observation = good, action(2);
      std::memcpy(observation.data() + element, &bits, sizeof bits);
      CHECK(runner.step(good, action).ok());
      const td3::Status status = runner.step(observation, action);
      CHECK(status.fault == td3::Fault::non_finite_observation);
      CHECK(status.element == element);
      CHECK(action == test::Floats{2, 2});
      CHECK(runner.step(good, action).ok());
      CHECK(action == test::Floats{4, 4});
    }
  }
}

TEST_CASE("on real policies too, each bad element is a fault that leaves the memory alone") {
  for (const std::string& file : test::real_policies()) {
    CAPTURE(file);
    const td3::Policy policy = td3::Policy::load(file);
    td3::RunnerOptions options;
    options.hold_steps = UINT32_MAX;
    td3::Runner runner(policy, options), twin(policy);
    test::Floats good = test::upright(policy.contract(), 0.1f), held(policy.action_size()),
                 action = held;
    REQUIRE((twin.step(good, held).ok() && runner.step(good, action).ok()));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < good.size(); ++i) {
      for (const std::uint32_t bits : {0x7FC00000u, 0x7F800000u, 0xFF800000u}) {
        test::Floats bad = good;
        std::memcpy(&bad[i], &bits, sizeof bits);
        const td3::Status status = runner.step(bad, action);
        wrong += status.fault != td3::Fault::non_finite_observation ||
                 std::size_t(status.element) != i || action != held;
      }
    }
    CHECK(wrong == 0);
    REQUIRE((twin.step(good, held).ok() && runner.step(good, action).ok()));
    CHECK(action == held);
  }
}
