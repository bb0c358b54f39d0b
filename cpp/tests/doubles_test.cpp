#include <doctest/doctest.h>

#include <array>
#include <cfenv>
#include <cfloat>
#include <cmath>

#include "models.hpp"
#include "td3/runner.hpp"

using namespace test;
using td3::Fault;
using Doubles = std::vector<double>;

TEST_CASE("doubles give the action of the nearest floats") {
  td3::Runner runner(amplifier(2));
  const std::array<double, 3> observation = {0.1, -3, 1e-60};
  Floats action(3);
  Doubles wide(3);
  CHECK(runner.step(observation, action).ok());
  CHECK(action == Floats{0.2f, -6, 0});
  CHECK(runner.step({observation.data(), 3}, wide).ok());
  CHECK(wide == Doubles{double{0.2f}, -6, 0});

  Doubles in_place = {1, 2, 3};
  CHECK(runner.step(in_place, in_place).ok());
  CHECK(in_place == Doubles{2, 4, 6});
}

TEST_CASE("a double beyond float's range is a fault, however the caller rounds") {
  for (const int rounding : {FE_TONEAREST, FE_TOWARDZERO}) {
    for (const double bad : {1e39, -1e300, std::nextafter(double{FLT_MAX}, 1e300), double{NAN}}) {
      td3::Runner runner(amplifier(0.5f));
      Doubles action(3);
      REQUIRE(runner.step(Doubles{2, double{FLT_MAX}, 2}, action).ok());
      const Doubles held = action;
      std::fesetround(rounding);
      const td3::Status status = runner.step(Doubles{0, 0, bad}, action);
      std::fesetround(FE_TONEAREST);
      CHECK((status.fault == Fault::non_finite_observation && status.element == 2));
      CHECK(action == held);
    }
  }
}

TEST_CASE("doubles of a wrong size are a fault, and a wrong action is left untouched") {
  td3::Runner runner(amplifier());
  Doubles action(3), longer(4, 7);
  REQUIRE(runner.step(Doubles{1, 2, 3}, action).ok());
  action.assign(3, 9);
  CHECK(runner.step(longer, action).fault == Fault::wrong_size);
  CHECK(action == Doubles{1, 2, 3});
  CHECK(runner.step(action, longer).fault == Fault::wrong_size);
  CHECK(longer == Doubles(4, 7));
  Floats floats(3);
  CHECK(runner.step({nullptr, 3}, floats).fault == Fault::wrong_size);
}

TEST_CASE("doubles leave the runner's own observation buffer alone") {
  td3::Runner runner(amplifier());
  Floats action(3);
  REQUIRE(runner.step(Doubles{1, 2, 3}, action).ok());
  CHECK(runner.step(runner.observation(), action).fault == Fault::non_finite_observation);
}

TEST_CASE("a pose may be doubles") {
  td3::RunnerOptions options;
  options.max_change = {1};
  td3::Runner runner(amplifier(), options);
  CHECK(runner.reset(Doubles{5, 6, 7}));
  CHECK(!runner.reset(Doubles{0, 0, 1e39}));
  CHECK(!runner.reset(Doubles{0, 0}));
  Doubles action(3);
  CHECK(runner.step(Doubles(3), action).ok());
  CHECK(action == Doubles{4, 5, 6});
}
