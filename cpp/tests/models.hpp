// Writes small ONNX files, so that the C++ tests need no Python.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "td3/runner.hpp"

namespace test {

using Floats = std::vector<float>;
using Shape = std::vector<std::int64_t>;

/// Protocol Buffers fields.
std::string number_field(int number, std::int64_t value);
std::string bytes_field(int number, const std::string& bytes);

class Graph {
 public:
  Graph& input(const std::string& name, const Shape& shape);
  Graph& output(const std::string& name, const Shape& shape);
  Graph& constant(const std::string& name, const Shape& shape, const Floats& values);
  /// `more` is further fields of the node, such as attributes.
  Graph& node(const std::string& op, const std::vector<std::string>& inputs,
              const std::string& output, const std::string& more = "");

  const std::string& fields() const { return fields_; }
  std::string bare() const;
  /// With this contract, and a checksum to match. The keys lack "td3.".
  std::string sealed(const td3::Metadata& contract) const;

 private:
  std::string fields_;
};

/// state_out = state_in + obs; actions = 2 * state_out, with bounds of -10 to 10 and 1 to 30.
Graph accumulator_graph();
td3::Metadata accumulator_contract();
td3::Policy accumulator();

/// actions = gain * obs, for the joints "hip", "knee" and "toe": unbounded, with a period of 0.02
/// s, the terms "leg" and "foot", and the extra "stiffness", which is gain * (1, 2, 3).
td3::Policy amplifier(float gain = 1, const td3::Metadata& changes = {});

/// A legged policy with one joint. It observes "gyro" and "gravity", with 3 elements each, and
/// "joint_pos". It adds gyro[0] to its last action, and takes half of that action away, but 10 at
/// most: so a wild sample lingers. Its period is 0.02 s, its "stiffness" 40 and its "damping" 2.
std::string walker_file(const td3::Metadata& changes = {});
td3::Policy walker(const td3::Metadata& changes = {});

/// Takes a walker's runner through a glitch, a frozen gyroscope, a fall and a trip, with a reset
/// after each, and says whether each was its fault. It allocates nothing.
bool meets_every_legged_fault(td3::Runner& runner) noexcept;

/// `value` in each element, except that gravity points down.
Floats upright(const td3::Contract& contract, float value = 0);

/// The policy files in the folder that TD3_IMPORTED_POLICIES names, if it is set.
std::vector<std::string> real_policies();

Floats random_floats(std::size_t size, std::mt19937& random, float scale = 1);

/// Dense layers with an activation after each but the last.
struct Network {
  Network(const std::vector<std::size_t>& widths, const std::string& activation,
          std::mt19937& random);

  /// In plain loops, in double.
  std::vector<double> reference(const Floats& observation) const;

  std::string activation;
  std::vector<Floats> weights, biases;
  std::string file;
};

double activate(const std::string& activation, double x);

/// The message with which loading fails, or "" if it does not.
std::string refusal(const std::string& file);

}  // namespace test

#define CHECK_REFUSED(file, words)                        \
  do {                                                    \
    const std::string refused_with = test::refusal(file); \
    CAPTURE(refused_with);                                \
    CHECK(refused_with.find(words) != std::string::npos); \
  } while (false)
