// What the kinds add to the guard. The closed-loop tests are in Python.
#include <doctest/doctest.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "models.hpp"
#include "td3/error.hpp"

using namespace test;
using td3::Fault;

namespace {

struct Loop {
  explicit Loop(const td3::RunnerOptions& options = {}, const td3::Metadata& changes = {})
      : runner(walker(changes), options) {}

  td3::Status step(float gyro = 0, float tilt = 0) {
    const float observation[] = {gyro, 0, 0, std::sin(tilt), 0, -std::cos(tilt), 0};
    return runner.step(observation, {&action, 1});
  }
  float stiffness() const { return runner.extra("stiffness")[0]; }

  td3::Runner runner;
  float action = NAN;
};

}  // namespace

TEST_CASE("a legged policy meets each of its faults with no option set") {
  td3::Runner runner(walker());
  CHECK(meets_every_legged_fault(runner));
}

TEST_CASE("a tilt latches at once, leaves only damping, and takes half a second to the safe pose") {
  Loop loop;
  CHECK(loop.step(1, 0.99f).ok());
  CHECK((loop.action == 1 && loop.stiffness() == 40));
  const td3::Status status = loop.step(1, 1.01f);
  CHECK((status.fault == Fault::tilted && status.latched));
  CHECK((loop.stiffness() == 0 && loop.runner.extra("damping")[0] == 2));
  for (int step = 1; step <= 25; ++step, (void)loop.step())
    CHECK(loop.action == doctest::Approx(1 - step / 25.0));
}

TEST_CASE("after a reset the gains wait for a good step, and then rise") {
  Loop loop;
  (void)loop.step(0, 2);
  loop.runner.reset();
  CHECK((!loop.step(NAN).ok() && loop.stiffness() == 0));
  for (int step = 1; step <= 30; ++step) {
    CHECK(loop.step().ok());
    CHECK(loop.stiffness() == doctest::Approx(40 * std::min(1.0, step / 25.0)));
  }
}

TEST_CASE("an option outranks the contract, which outranks the default") {
  const td3::Metadata stated = {{"observation_term_max_tilt", "[null, 0.5, null]"},
                                {"safe_extras.stiffness", "[4]"}};
  Loop by_contract({}, stated);
  CHECK((by_contract.step(0, 0.6f).latched && by_contract.stiffness() == 4));
  td3::RunnerOptions options;
  options.max_tilt = 2;
  options.safe_extras = {{"stiffness", {7}}};
  Loop by_option(options, stated);
  CHECK(by_option.step(0, 1.9f).ok());
  CHECK((by_option.step(0, 2.1f).latched && by_option.stiffness() == 7));
}

TEST_CASE("with torques for actions, a policy may turn over and keeps its gains") {
  Loop loop({}, {{"action_kinds", R"(["joint_torque"])"}});
  CHECK(loop.step(0, 3).ok());
  loop.runner.trip();
  CHECK((loop.step().fault == Fault::tripped && loop.stiffness() == 40 && loop.action == 0));
}

TEST_CASE("a swap cannot change the kinds") {
  Loop loop;
  CHECK_THROWS_AS(loop.runner.swap(walker({{"action_kinds", R"(["joint_torque"])"}})), td3::Error);
}

TEST_CASE("no step that begins after another thread's trip is ok") {
  for (int round = 0; round < 50; ++round) {
    Loop loop;
    std::atomic<bool> has_tripped{false};
    std::thread other([&] {
      loop.runner.trip();
      has_tripped = true;
    });
    while (!has_tripped) (void)loop.step();
    const td3::Status status = loop.step();
    other.join();
    CHECK((status.fault == Fault::tripped && status.latched));
  }
}

TEST_CASE("kinds and safe values that do not fit are refused, by key") {
  CHECK_REFUSED(walker_file({{"action_kinds", R"(["wheel"])"}}), "wheel");
  CHECK_REFUSED(walker_file({{"action_kinds", "[]"}}), "action_kinds");
  CHECK_REFUSED(walker_file({{"observation_term_kinds", R"(["unknown", "unknown", "gravity"])"}}),
                "joint_pos");
  CHECK_REFUSED(walker_file({{"safe_extras.kp", "[0]"}}), "kp");
  CHECK_REFUSED(walker_file({{"safe_time", "-1"}}), "safe_time");
}

TEST_CASE("a trip that no step has reported survives a reset") {
  Loop loop;
  loop.runner.trip();
  loop.runner.reset();
  CHECK(loop.step().fault == Fault::tripped);
  loop.runner.reset();
  CHECK(loop.step().ok());
}

TEST_CASE("loading finds what a wild sample does to the memory") {
  CHECK(walker().contract().memory_kind == td3::MemoryKind::feedback);
}
