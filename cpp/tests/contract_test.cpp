#include <doctest/doctest.h>

#include <limits>

#include "models.hpp"
#include "onnx/checksum.hpp"

using namespace test;

namespace {

std::string with(const std::string& key, const std::string& value) {
  td3::Metadata contract = accumulator_contract();
  contract[key] = value;
  return accumulator_graph().sealed(contract);
}

}  // namespace

TEST_CASE("what a contract leaves out is unknown") {
  const td3::Contract contract = accumulator().contract();
  CHECK(contract.sealed);
  CHECK(contract.observation_names.empty());
  CHECK_FALSE(contract.period);
  CHECK(contract.observation_low == Floats{-5, -std::numeric_limits<float>::infinity()});
  CHECK(contract.safe_action == Floats{0, 1});
}

TEST_CASE("names are JSON strings") {
  const std::string file = with("action_names", R"([ "a\"b\\\n" , "\u00e9\u4e2d\ud83d\ude00" ])");
  CHECK(td3::Policy::from_bytes(file).contract().action_names ==
        std::vector<std::string>{"a\"b\\\n", "\xC3\xA9\xE4\xB8\xAD\xF0\x9F\x98\x80"});
}

TEST_CASE("a contract that contradicts itself or the graph is refused, by key") {
  CHECK_REFUSED(with("action_names", R"(["a"])"), "td3.action_names");
  CHECK_REFUSED(with("action_names", R"(["a", "a"])"), "twice");
  CHECK_REFUSED(with("action_names", R"(["a", "\ud83d"])"), "escape");
  CHECK_REFUSED(with("action_names", "[\"a\", \"\xFF\"]"), "UTF-8");
  CHECK_REFUSED(with("action_low", "[11, 1]"), "td3.action_low exceeds");
  CHECK_REFUSED(with("action_low", "[0,5, 1]"), "td3.action_low");
  CHECK_REFUSED(with("action_high", "[1e39, 30]"), "too large");
  CHECK_REFUSED(with("safe_action", "[0, 0]"), "outside the action bounds");
  CHECK_REFUSED(with("period", "-0.02"), "td3.period");
  CHECK_REFUSED(with("period", "nan"), "td3.period");
  CHECK_REFUSED(with("state_size", "3"), "the state 3 elements");
  CHECK_REFUSED(with("check.observations", "[]"), "td3.check.observations");
  CHECK_REFUSED(with("check.tolerance", "unknown"), "lacks td3.check.tolerance");
}

TEST_CASE("check vectors run as one sequence, and a miss refuses the file") {
  CHECK_REFUSED(with("check.actions", "[2, 4, 1, 6]"), "check vector 1");
  CHECK_REFUSED(with("check.actions", "[2, 4.0001, 3, 10]"), "action 1");
}

TEST_CASE("a newer format is refused as such") {
  CHECK_REFUSED(with("format_version", "3"), "newer");
}

TEST_CASE("XXH64 gives its specification's values") {
  CHECK(td3::detail::onnx::xxh64("") == 0xEF46DB3751D8E999);
  CHECK(td3::detail::onnx::xxh64("abc") == 0x44BC2CF5AD770999);
}
