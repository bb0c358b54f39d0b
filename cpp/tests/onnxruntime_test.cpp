#include <doctest/doctest.h>

#include <cmath>

#include "models.hpp"
#include "td3/runner.hpp"

using namespace test;

namespace {

/// The accumulator, with a Hardmax that the plan lacks: the action marks the larger sum.
std::string marking(const char* check_actions) {
  Graph graph;
  graph.input("obs", {1, 2})
      .input("state_in", {1, 2})
      .node("Add", {"obs", "state_in"}, "state_out");
  graph.node("Hardmax", {"state_out"}, "actions")
      .output("actions", {1, 2})
      .output("state_out", {1, 2});
  return graph.sealed({{"format_version", "1"},
                       {"observation_size", "2"},
                       {"action_size", "2"},
                       {"state_size", "2"},
                       {"check.observations", "[1, 2]"},
                       {"check.actions", check_actions},
                       {"check.tolerance", "[0, 0]"}});
}

const td3::PolicyOptions allowing = {"", true};

}  // namespace

TEST_CASE("ONNX Runtime is never taken unasked, nor for a graph that runs natively") {
  CHECK_THROWS_AS(td3::Policy::from_bytes(marking("[0, 1]")), td3::Unsupported);
  const td3::Policy policy =
      td3::Policy::from_bytes(accumulator_graph().sealed(accumulator_contract()), allowing);
  CHECK((policy.is_real_time() && std::string(policy.backend()) == "native"));
}

#if TD3_ONNXRUNTIME
TEST_CASE("ONNX Runtime runs what the plan lacks, checked and guarded, and is not real-time") {
  const td3::Policy policy = td3::Policy::from_bytes(marking("[0, 1]"), allowing);
  CHECK((!policy.is_real_time() && std::string(policy.backend()) == "onnxruntime"));
  td3::Runner runner(policy);
  Floats action(2);
  CHECK(runner.step(Floats{5, 0}, action).ok());
  CHECK(runner.step(Floats{0, NAN}, action).fault == td3::Fault::non_finite_observation);
  CHECK(runner.step(Floats{0, 3}, action).ok());
  CHECK(action == Floats{1, 0});
  CHECK(runner.step(Floats{0, 3}, action).ok());
  CHECK(action == Floats{0, 1});
  CHECK_THROWS_WITH(td3::Policy::from_bytes(marking("[1, 0]"), allowing),
                    doctest::Contains("check vector 0"));
}
#else
TEST_CASE("a build without ONNX Runtime names the operator and the option") {
  CHECK_THROWS_WITH(td3::Policy::from_bytes(marking("[0, 1]"), allowing),
                    doctest::Contains("Hardmax, and this build has no ONNX Runtime"));
}
#endif
