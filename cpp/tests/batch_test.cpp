// Also built with ThreadSanitizer.
#include "runtime/batch.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "kernels/dispatch.hpp"
#include "models.hpp"
#include "runtime/policy_file.hpp"
#include "td3/runner.hpp"
#include "weights/tolerance.hpp"

using namespace test;
using namespace td3::detail;
using kernels::Format;

namespace {

Floats by_steps(const td3::Policy& policy, const Floats& observations) {
  const std::size_t n = policy.observation_size(), m = policy.action_size();
  Floats actions(observations.size() / n * m);
  td3::Runner runner(policy);
  for (std::size_t row = 0; row * n < observations.size(); ++row) {
    REQUIRE(runner.step({&observations[row * n], n}, {&actions[row * m], m}).ok());
  }
  return actions;
}

Floats at_once(Batcher& batcher, const Floats& observations) {
  const std::size_t rows = observations.size() / batcher.policy().observation_size();
  Floats actions(rows * batcher.policy().action_size());
  batcher.run({observations.data(), nullptr, actions.data(), nullptr, rows});
  return actions;
}

/// Without the check vectors that rounded weights otherwise need.
td3::Policy unchecked(const Network& network, const std::string& set, Format format) {
  const PolicyFile file(network.file);
  return make_policy(file.contract(network.biases.back().size()),
                     std::make_shared<NativeBackend>(weights::rounded(file.make_plan(), format),
                                                     kernels::choose(set)));
}

}  // namespace

TEST_CASE("each kind of layer gives a row the same bits alone and in any batch") {
  std::mt19937 random(3);
  // Around each width at which an instruction set changes its kernel, its panels or its tiles.
  const std::size_t widths[] = {1,  3,  6,   8,   11,  16,  20,  32, 45,
                                64, 70, 100, 128, 200, 256, 300, 530};
  std::size_t rows = 0;
  for (const std::size_t width : widths) {
    for (const char* activation : {"Relu", "Elu"}) {
      const Network network({5, 67 + width % 5 * 15, width, 9}, activation, random);
      for (const std::string& set : td3::instruction_sets()) {
        for (const Format format : {Format::float32, Format::float16, Format::int8}) {
          const double tolerance = format == Format::float32   ? 1e-5
                                   : format == Format::float16 ? 5e-3
                                                               : 0.1;
          rows = rows % 29 + 1;
          CAPTURE(width);
          CAPTURE(set);
          CAPTURE(int(format));
          CAPTURE(rows);
          const td3::Policy policy = unchecked(network, set, format);
          const Floats observations = random_floats(rows * 5, random);
          const Floats actions = by_steps(policy, observations);
          Batcher batcher(policy, 1);
          CHECK(at_once(batcher, observations) == actions);
          const auto expected = network.reference({observations.begin(), observations.begin() + 5});
          for (std::size_t i = 0; i < expected.size(); ++i) {
            CHECK(std::abs(actions[i] - expected[i]) < tolerance);
          }
        }
      }
    }
  }
}

TEST_CASE("a row with a fault spoils no other") {
  std::mt19937 random(4);
  // No width is whole vectors, so that kernels read and write past the end of each row.
  const Network network({5, 41, 131, 37, 3}, "Relu", random);
  for (const std::string& set : td3::instruction_sets()) {
    const td3::Policy policy = unchecked(network, set, Format::float32);
    const Floats good = random_floats(11 * 5, random), expected = by_steps(policy, good);
    Batcher batcher(policy, 1);
    for (std::size_t bad = 0; bad < 11; ++bad) {
      Floats observations = good;
      observations[bad * 5 + bad % 5] = bad % 2 ? NAN : INFINITY;
      const Floats actions = at_once(batcher, observations);
      for (std::size_t i = 0; i < actions.size(); ++i) {
        CHECK((i / 3 == bad ? std::isnan(actions[i]) : actions[i] == expected[i]));
      }
    }
  }
}

TEST_CASE("callers that share a batcher, and its helpers, each get their own rows") {
  std::mt19937 random(5);
  const Network network({4, 200, 200, 2}, "Relu", random);
  const td3::Policy policy = td3::Policy::from_bytes(network.file);
  Batcher batcher(policy, 3);
  const auto call = [&](const Floats& observations, const Floats& expected, int& right) {
    for (int i = 0; i < 10; ++i) right += at_once(batcher, observations) == expected;
  };
  const Floats first = random_floats(4 * 211, random), second = random_floats(4 * 37, random);
  const Floats of_first = by_steps(policy, first), of_second = by_steps(policy, second);
  int right[2] = {};
  std::thread other([&] { call(second, of_second, right[1]); });
  call(first, of_first, right[0]);
  other.join();
  CHECK(right[0] == 10);
  CHECK(right[1] == 10);
}
