#include <doctest/doctest.h>

#include <limits>

#include "models.hpp"
#include "td3/runner.hpp"

using namespace test;

TEST_CASE("files that people pass by mistake are named") {
  CHECK_REFUSED("", "empty");
  CHECK_REFUSED("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
                "Git LFS");
  CHECK_REFUSED("<!DOCTYPE html>", "web page");
  CHECK_THROWS_WITH_AS(td3::Policy::load("/no/such.onnx"), "/no/such.onnx: there is no such file",
                       td3::Error);
}

TEST_CASE("a file cut at any byte is refused") {
  const std::string file = accumulator_graph().sealed(accumulator_contract());
  REQUIRE(refusal(file).empty());
  for (std::size_t size = 0; size < file.size(); ++size) {
    CAPTURE(size);
    CHECK_FALSE(refusal(file.substr(0, size)).empty());
  }
}

TEST_CASE("no changed bit gives a policy with another checksum or another action") {
  const std::string file = accumulator_graph().sealed(accumulator_contract());
  const std::uint64_t checksum = accumulator().contract().checksum;
  for (std::size_t bit = 0; bit < 8 * file.size(); ++bit) {
    std::string changed = file;
    changed[bit / 8] = static_cast<char>(changed[bit / 8] ^ 1 << bit % 8);
    if (!refusal(changed).empty()) continue;
    td3::Runner runner(td3::Policy::from_bytes(changed));
    Floats action(2);
    CAPTURE(bit);
    CHECK(runner.policy().contract().checksum == checksum);
    CHECK(runner.step(Floats{0.25f, 40}, action).ok());
    CHECK(action == Floats{0.5f, 30});
  }
}

TEST_CASE("a damaged bare file is refused or runs within its buffers") {
  std::mt19937 random(4);
  const std::string file = Network({3, 5, 2}, "Relu", random).file;
  int loaded = 0;
  for (int round = 0; round < 4000; ++round) {
    std::string changed = file;
    for (int i = 0; i <= round % 3; ++i)
      changed[random() % file.size()] = static_cast<char>(random());
    if (!refusal(changed).empty()) continue;
    td3::Runner runner(td3::Policy::from_bytes(changed));
    Floats observation(runner.policy().observation_size(), 1),
        action(runner.policy().action_size());
    loaded += runner.step(observation, action).ok();
  }
  CHECK(loaded > 100);
  CHECK(loaded < 3000);
}

TEST_CASE("what the plan lacks is refused by name, never ignored") {
  const auto single = [](const std::string& op, const std::string& more) {
    return Graph().input("x", {1, 2}).node(op, {"x"}, "y", more).output("y", {1, 2}).bare();
  };
  CHECK_THROWS_AS(td3::Policy::from_bytes(single("Det", "")), td3::Unsupported);
  CHECK_REFUSED(single("Det", ""), "operator Det");
  CHECK_REFUSED(single("Relu", bytes_field(7, "com.example")), "com.example.Relu");
  CHECK_REFUSED(single("Relu", bytes_field(5, bytes_field(1, "slope") + number_field(3, 1))),
                "'slope'");
  CHECK_REFUSED(single("Relu", bytes_field(1, "x")), "input 1");
}

TEST_CASE("a branch that no output needs may hold anything") {
  Graph graph;
  graph.input("x", {1, 2})
      .node("Det", {"x"}, "unused")
      .node("Relu", {"x"}, "y")
      .output("y", {1, 2});
  CHECK(refusal(graph.bare()).empty());
}

TEST_CASE("weights that do not fit, or are not finite, are refused") {
  const auto layer = [](const Shape& shape, const Floats& weights) {
    Graph graph;
    graph.input("x", {1, 2}).constant("w", shape, weights).node("MatMul", {"x", "w"}, "y");
    return graph.output("y", {1, 1}).bare();
  };
  CHECK_REFUSED(layer({2, 1}, {1}), "its shape needs");
  CHECK_REFUSED(layer({3, 1}, {1, 1, 1}), "cannot be multiplied");
  CHECK_REFUSED(layer({2, 1}, {1, std::numeric_limits<float>::infinity()}), "NaN or infinity");
}

TEST_CASE("values in a field of another type are refused, not reinterpreted") {
  const auto reduction = [](const std::string& more) {
    const std::string axes = bytes_field(1, "axes") + number_field(20, 7) + number_field(8, 1);
    Graph graph;
    graph.input("x", {1, 2}).node("ReduceMax", {"x"}, "y", bytes_field(5, axes + more));
    return graph.output("y", {1, 1}).bare();
  };
  CHECK(refusal(reduction(bytes_field(7, ""))).empty());
  CHECK_REFUSED(reduction(number_field(3, 0)), "another type");

  const auto constant = [](const std::string& elements) {
    const std::string value =
        bytes_field(1, "value") + bytes_field(5, number_field(2, 1) + elements);
    Graph graph;
    graph.input("x", {1, 2}).node("Constant", {}, "c", bytes_field(5, value));
    return graph.node("Add", {"x", "c"}, "y").output("y", {1, 2}).bare();
  };
  CHECK(refusal(constant(bytes_field(4, "four") + bytes_field(5, ""))).empty());
  CHECK_REFUSED(constant(number_field(5, 5)), "another type");
}

TEST_CASE("an operator set may be named twice, but not in two versions") {
  const std::string file = Graph().input("x", {1, 2}).output("x", {1, 2}).bare();
  CHECK(refusal(file + bytes_field(8, bytes_field(1, "ai.onnx") + number_field(2, 13))).empty());
  CHECK_REFUSED(file + bytes_field(8, number_field(2, 11)), "versions 13 and 11");
}

TEST_CASE("input past a limit is refused") {
  CHECK_REFUSED(Graph().constant("w", {1LL << 40, 1LL << 40}, {}).bare(), "limit");
  CHECK_REFUSED(Graph().constant("w", Shape(17, 1), {1}).bare(), "limit");
  CHECK_REFUSED(Graph().input("x", {1, 1LL << 33}).output("x", {1}).bare(), "limit");

  Graph many;
  for (int i = 0; i <= 50'000; ++i) many.node("", {}, "");
  CHECK_REFUSED(many.bare(), "limit of 50000 nodes");

  Graph nested;
  for (int depth = 0; depth < 18; ++depth) {
    nested = Graph().node("If", {}, "y", bytes_field(5, bytes_field(6, nested.fields())));
  }
  CHECK_REFUSED(nested.bare(), "nested");

  Graph outer;
  outer.input("x", {1, 4096}).constant("c", {4096, 1}, Floats(4096)).node("Add", {"x", "c"}, "y");
  CHECK_REFUSED(outer.output("y", {}).bare(), "limit");
}
