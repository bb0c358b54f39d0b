// cpp/examples/pendulum.c is the test that C itself compiles it.
#include <doctest/doctest.h>

#include <cmath>
#include <cstring>

#include "models.hpp"
#include "scratch.hpp"
#include "td3/td3.h"

using namespace test;

namespace {

td3_policy* load() {
  td3::Metadata contract = accumulator_contract();
  contract["observation_names"] = contract["action_names"] = R"(["a", "b"])";
  contract["extras.gain"] = "[5, 6]";
  contract["period"] = "0.5";
  const std::string file = accumulator_graph().sealed(contract);
  return td3_policy_from_bytes(file.data(), file.size(), 0);
}

bool last_error_has(const char* words) {
  return std::string(td3_last_error()).find(words) != std::string::npos;
}

}  // namespace

TEST_CASE("C has the same guard") {
  td3_policy* policy = load();
  CHECK(std::string(td3_policy_action_name(policy, 1)) == "b");
  CHECK(td3_policy_observation_name(policy, 2) == nullptr);
  CHECK((td3_policy_period(policy) == 0.5 && td3_policy_action_high(policy)[1] == 30));
  const char* const names[] = {"b", "a"};
  const float limit = 3, pose[] = {9, 0};
  td3_runner_options options = TD3_RUNNER_OPTIONS_INIT;
  options.action_names = {names, 2};
  options.max_change = {&limit, 1};
  options.max_age = 1;
  options.record_steps = 8;
  td3_runner* runner = td3_runner_create(policy, &options);
  REQUIRE(runner);
  const ScratchFile file, dump;
  td3_recorder* recorder = td3_recorder_start(runner, file.path.c_str());
  CHECK(td3_runner_swap(runner, policy) == 0);
  td3_policy_free(policy);

  CHECK(td3_runner_reset(runner, pose, 2) == 0);
  std::size_t size = 0;
  float* observation = td3_runner_observation(runner, nullptr, &size);
  observation[0] = 1;
  *td3_runner_observation(runner, "b", nullptr) = 2;
  Floats action(2);
  td3_status status = td3_runner_step(runner, observation, size, action.data(), 2, 0);
  CHECK((status.fault == TD3_FAULT_NONE && (status.warnings & TD3_WARNING_CHANGE_LIMITED)));
  CHECK(action == Floats{6, 2});
  CHECK(td3_runner_extra(runner, "gain")[0] == 6);
  for (int i = 0; i < 4; ++i)
    status = td3_runner_step(runner, observation, size, action.data(), 2, 5);
  CHECK((status.latched && std::string(td3_fault_name(status.fault)) == "stale_observation"));
  CHECK((td3_runner_counters(runner).faults == 4 && td3_runner_counters(runner).swaps == 1));
  CHECK(td3_runner_dump(runner, dump.path.c_str()) == 0);
  td3_runner_free(runner);
  CHECK(td3_recorder_close(recorder) == 0);
  CHECK((td3_recorder_written(recorder) == 5 && td3_recorder_dropped(recorder) == 0));
  td3_recorder_free(recorder);
}

TEST_CASE("a failure in C is a return value and a message") {
  CHECK((!td3_policy_load("no such file") && last_error_has("no such file")));
  CHECK((!td3_policy_load(nullptr) && last_error_has("NULL")));
  CHECK((!td3_runner_create(nullptr, nullptr) && last_error_has("policy is NULL")));
  CHECK(td3_runner_step(nullptr, nullptr, 0, nullptr, 0, 0).fault == TD3_FAULT_WRONG_SIZE);
  CHECK((td3_set_priority(0) == -1 && !td3_rate_create(0) && td3_set_affinity(nullptr, 1) == -1));
  td3_policy* policy = load();
  td3_runner_options options = {};
  CHECK((!td3_runner_create(policy, &options) && last_error_has("TD3_RUNNER_OPTIONS_INIT")));
  options = TD3_RUNNER_OPTIONS_INIT;
  options.max_change = {nullptr, 2};
  CHECK(!td3_runner_create(policy, &options));
  td3_runner* runner = td3_runner_create(policy, nullptr);
  CHECK((td3_runner_swap(runner, nullptr) == -1 && td3_runner_reset(runner, nullptr, 2) == -1));
  CHECK((!td3_runner_extra(runner, "other") && !td3_recorder_start(runner, "unused")));
  td3_runner_free(runner);
  td3_policy_free(policy);
}

TEST_CASE("C loads float16 weights within a tolerance, and tells the error") {
  // The nearest float16 to 0.1 is 2.44e-5 below it.
  Graph graph;
  graph.input("obs", {1, 1}).constant("w", {1, 1}, {0.1f});
  graph.node("MatMul", {"obs", "w"}, "actions").output("actions", {1, 1});
  const std::string file = graph.sealed({{"format_version", "1"},
                                         {"observation_size", "1"},
                                         {"action_size", "1"},
                                         {"state_size", "0"},
                                         {"check.observations", "[1]"},
                                         {"check.actions", "[0.1]"},
                                         {"check.tolerance", "[1e-6]"}});
  td3_policy* policy = td3_policy_from_bytes_float16(file.data(), file.size(), 3e-5);
  CAPTURE(std::string(td3_last_error()));
  REQUIRE(policy);
  CHECK(td3_policy_check_error(policy) == double{0.1f} - 0.0999755859375);
  td3_policy_free(policy);
  CHECK(!td3_policy_from_bytes_float16(file.data(), file.size(), 2e-5));
  CHECK(last_error_has("off by up to 2.44e-05"));
  CHECK(!td3_policy_from_bytes_int8(file.data(), file.size(), 1));
  CHECK(last_error_has("large enough to gain from int8"));
}

TEST_CASE("C takes the first version's options, and refuses what only a newer one has") {
  // As programs that are already built have it. It must not follow the header.
  struct {
    std::size_t size;
    std::uint32_t hold_steps;
    float observation_limit;
    double seconds[3];
    td3_floats numbers[4];
    td3_names names[2];
    std::size_t records[2];
  } first = {sizeof first, 0, 7, {}, {}, {}, {}};
  td3_runner_options options;
  std::memset(&options, 0xFF, sizeof options);
  std::memcpy(&options, &first, sizeof first);
  td3_policy* policy = load();
  td3_runner* runner = td3_runner_create(policy, &options);
  Floats observation = {8, 0}, action(2);
  const td3_status status = td3_runner_step(runner, observation.data(), 2, action.data(), 2, 0);
  CHECK((status.fault == TD3_FAULT_OBSERVATION_BEYOND_LIMIT && status.latched));
  td3_runner_free(runner);

  options.size = sizeof options + 8;
  CHECK((!td3_runner_create(policy, &options) && last_error_has("newer td3")));
  CHECK((!td3_policy_load_with("unused", 2) && last_error_has("no such flag")));
  td3_policy_free(policy);
}

TEST_CASE("C takes doubles") {
  td3_policy* policy = load();
  td3_runner* runner = td3_runner_create(policy, nullptr);
  double observation[] = {1, 1}, action[2] = {};
  CHECK(td3_runner_step_doubles(runner, observation, 2, action, 2, 0).fault == TD3_FAULT_NONE);
  CHECK((action[0] == 2 && action[1] == 2));
  observation[1] = 1e39;
  CHECK(td3_runner_step_doubles(runner, observation, 2, action, 2, 0).fault ==
        TD3_FAULT_NON_FINITE_OBSERVATION);
  CHECK(td3_runner_step_doubles(runner, nullptr, 2, action, 2, 0).fault == TD3_FAULT_WRONG_SIZE);
  CHECK(td3_runner_step_doubles(runner, observation, 2, nullptr, 2, 0).fault ==
        TD3_FAULT_WRONG_SIZE);
  td3_runner_free(runner);
  td3_policy_free(policy);
}

TEST_CASE("C has a legged policy's defaults, and their options") {
  const std::string file = walker_file({{"safe_action", "[0.25]"}});
  td3_policy* policy = td3_policy_from_bytes(file.data(), file.size(), 0);
  const auto fault_of = [&](const td3_runner_options& options, Floats observation, float& gain) {
    td3_runner* runner = td3_runner_create(policy, &options);
    REQUIRE(runner);
    CHECK(td3_runner_safe_action(runner)[0] == 0.25f);
    float action = 0;
    if (observation.empty()) td3_runner_trip(runner);
    const td3_status status =
        td3_runner_step(runner, observation.data(), observation.size(), &action, 1, 0);
    gain = *td3_runner_extra(runner, "stiffness");
    td3_runner_free(runner);
    return status.fault;
  };
  const Floats fallen = {0, 0, 0, 1, 0, 0, 0}, spinning = {0, 3, 0, 0, 0, -1, 0};
  float gain = 0;
  td3_runner_options options = TD3_RUNNER_OPTIONS_INIT;
  CHECK((fault_of(options, spinning, gain) == TD3_FAULT_NONE && gain == 40));
  CHECK((fault_of(options, fallen, gain) == TD3_FAULT_TILTED && gain == 0));

  const float five = 5, limits[] = {NAN, 2, NAN, NAN, NAN, NAN, NAN};
  const td3_named_floats stiffness = {"stiffness", {&five, 1}};
  options.max_tilt = INFINITY;
  options.safe_extras = {&stiffness, 1};
  options.observation_limits = {limits, 7};
  CHECK(fault_of(options, fallen, gain) == TD3_FAULT_NONE);
  CHECK(fault_of(options, spinning, gain) == TD3_FAULT_OBSERVATION_BEYOND_LIMIT);
  CHECK((fault_of(options, {}, gain) == TD3_FAULT_TRIPPED && gain == 5));
  td3_policy_free(policy);
}

TEST_CASE("a value outside the space has a warning of its own, or with an option is a fault") {
  td3::Metadata contract = accumulator_contract();
  contract["observation_warning_low"] = "[-1, -1]";
  contract["observation_warning_high"] = "[1, 1]";
  contract["observation_space_low"] = "[null, -0.5]";
  contract["observation_space_high"] = "[null, 3]";
  const std::string file = accumulator_graph().sealed(contract);
  td3_policy* policy = td3_policy_from_bytes(file.data(), file.size(), 0);
  td3_runner_options options = TD3_RUNNER_OPTIONS_INIT;
  options.limit_to_space = 1;
  td3_runner *warns = td3_runner_create(policy, nullptr),
             *stops = td3_runner_create(policy, &options);
  const auto step = [](td3_runner* runner, Floats observation) {
    Floats action(2);
    td3_runner_reset(runner, nullptr, 0);
    return td3_runner_step(runner, observation.data(), 2, action.data(), 2, 0);
  };
  constexpr unsigned both =
      TD3_WARNING_OBSERVATION_OUT_OF_RANGE | TD3_WARNING_OBSERVATION_OUTSIDE_SPACE;
  CHECK(step(warns, {1, 1}).warnings == 0);
  CHECK(step(warns, {2, 3}).warnings == TD3_WARNING_OBSERVATION_OUT_OF_RANGE);
  const td3_status status = step(warns, {2, 4});
  CHECK((status.fault == TD3_FAULT_NONE && status.warnings == both && status.element == 1));
  CHECK((step(warns, {0, -0.75f}).warnings & both) == both);
  CHECK(td3_runner_steps_outside_space(warns) == 2);
  CHECK(step(stops, {2, 3}).fault == TD3_FAULT_NONE);
  CHECK(step(stops, {2, 4}).fault == TD3_FAULT_OBSERVATION_BEYOND_LIMIT);
  td3_runner_free(warns);
  td3_runner_free(stops);
  td3_policy_free(policy);
}
