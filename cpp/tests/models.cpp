#include "models.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "onnx/checksum.hpp"

namespace test {
namespace {

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string port(const std::string& name, const Shape& shape) {
  std::string dimensions;
  for (const std::int64_t size : shape) dimensions += bytes_field(1, number_field(1, size));
  const std::string tensor = number_field(1, 1) + bytes_field(2, dimensions);
  return bytes_field(1, name) + bytes_field(2, bytes_field(1, tensor));
}

}  // namespace

std::string number_field(int number, std::int64_t value) {
  return varint(static_cast<std::uint64_t>(number) << 3) +
         varint(static_cast<std::uint64_t>(value));
}

std::string bytes_field(int number, const std::string& bytes) {
  return varint(static_cast<std::uint64_t>(number) << 3 | 2) + varint(bytes.size()) + bytes;
}

Graph& Graph::input(const std::string& name, const Shape& shape) {
  fields_ += bytes_field(11, port(name, shape));
  return *this;
}

Graph& Graph::output(const std::string& name, const Shape& shape) {
  fields_ += bytes_field(12, port(name, shape));
  return *this;
}

Graph& Graph::constant(const std::string& name, const Shape& shape, const Floats& values) {
  std::string tensor = bytes_field(8, name) + number_field(2, 1);
  for (const std::int64_t size : shape) tensor += number_field(1, size);
  std::string data;
  for (const float& value : values) data.append(reinterpret_cast<const char*>(&value), 4);
  fields_ += bytes_field(5, tensor + bytes_field(9, data));
  return *this;
}

Graph& Graph::node(const std::string& op, const std::vector<std::string>& inputs,
                   const std::string& output, const std::string& more) {
  std::string fields = bytes_field(4, op) + bytes_field(2, output) + more;
  for (const std::string& name : inputs) fields += bytes_field(1, name);
  fields_ += bytes_field(1, fields);
  return *this;
}

std::string Graph::bare() const {
  return number_field(1, 7) + bytes_field(7, fields_) + bytes_field(8, number_field(2, 13));
}

std::string Graph::sealed(const td3::Metadata& contract) const {
  using namespace td3::detail::onnx;
  td3::Metadata entries;
  for (const auto& [key, value] : contract) entries["td3." + key] = value;
  std::string file = bare();
  const std::string sum = checksum_text(checksum(canonical_form(parse(file)), entries));
  entries[checksum_key] = sum;
  for (const auto& [key, value] : entries) {
    file += bytes_field(14, bytes_field(1, key) + bytes_field(2, value));
  }
  return file;
}

Graph accumulator_graph() {
  Graph graph;
  graph.input("obs", {1, 2}).input("state_in", {1, 2}).constant("two", {}, {2});
  graph.node("Add", {"state_in", "obs"}, "state_out").node("Mul", {"state_out", "two"}, "actions");
  return graph.output("actions", {1, 2}).output("state_out", {1, 2});
}

td3::Metadata accumulator_contract() {
  return {{"format_version", "1"},
          {"observation_size", "2"},
          {"action_size", "2"},
          {"state_size", "2"},
          {"observation_low", "[-5, null]"},
          {"observation_high", "[5, 5]"},
          {"action_low", "[-10, 1]"},
          {"action_high", "[10, 30]"},
          {"check.observations", "[1, 2, 0.5, 3]"},
          {"check.actions", "[2, 4, 3, 10]"},
          {"check.tolerance", "[1e-5, 1e-5]"}};
}

td3::Policy accumulator() {
  return td3::Policy::from_bytes(accumulator_graph().sealed(accumulator_contract()));
}

td3::Policy amplifier(float gain, const td3::Metadata& changes) {
  Graph graph;
  graph.input("obs", {1, 3}).constant("gain", {}, {gain});
  graph.node("Mul", {"obs", "gain"}, "actions").output("actions", {1, 3});
  const auto times = [&](float n) { return std::to_string(gain * n); };
  td3::Metadata contract = changes;
  contract.insert({{"format_version", "1"},
                   {"observation_size", "3"},
                   {"action_size", "3"},
                   {"state_size", "0"},
                   {"observation_names", R"(["leg.hip", "leg.knee", "foot.toe"])"},
                   {"observation_terms", R"(["leg", "foot"])"},
                   {"observation_term_sizes", "[2, 1]"},
                   {"action_names", R"(["hip", "knee", "toe"])"},
                   {"extras.stiffness", '[' + times(1) + ',' + times(2) + ',' + times(3) + ']'},
                   {"period", "0.02"},
                   {"check.observations", "[0, 0, 0]"},
                   {"check.actions", "[0, 0, 0]"},
                   {"check.tolerance", "[0, 0, 0]"}});
  return td3::Policy::from_bytes(graph.sealed(contract));
}

std::string walker_file(const td3::Metadata& changes) {
  Graph graph;
  graph.input("obs", {1, 7}).input("state_in", {1, 1});
  graph.constant("first", {7, 1}, {1, 0, 0, 0, 0, 0, 0}).constant("half", {}, {0.5f});
  graph.constant("low", {}, {-20}).constant("high", {}, {20});
  graph.node("Clip", {"state_in", "low", "high"}, "near").node("Mul", {"near", "half"}, "loss");
  graph.node("Sub", {"state_in", "loss"}, "kept").node("MatMul", {"obs", "first"}, "x");
  graph.node("Add", {"kept", "x"}, "actions").node("Identity", {"actions"}, "state_out");
  graph.output("actions", {1, 1}).output("state_out", {1, 1});
  td3::Metadata contract = changes;
  contract.insert(
      {{"format_version", "2"},
       {"observation_size", "7"},
       {"action_size", "1"},
       {"state_size", "1"},
       {"observation_terms", R"(["gyro", "gravity", "joint_pos"])"},
       {"observation_term_sizes", "[3, 3, 1]"},
       {"observation_term_kinds", R"(["angular_velocity", "gravity", "joint_position"])"},
       {"action_kinds", R"(["joint_position"])"},
       {"action_low", "[-99]"},
       {"action_high", "[99]"},
       {"extras.stiffness", "[40]"},
       {"extras.damping", "[2]"},
       {"period", "0.02"},
       {"check.observations", "[1, 0, 0, 0, 0, -1, 0, -1, 0, 0, 0, 0, -1, 0]"},
       {"check.actions", "[1, -0.5]"},
       {"check.tolerance", "[0]"}});
  return graph.sealed(contract);
}

td3::Policy walker(const td3::Metadata& changes) {
  return td3::Policy::from_bytes(walker_file(changes));
}

bool meets_every_legged_fault(td3::Runner& runner) noexcept {
  const auto meets = [&](td3::Fault fault, auto change) {
    bool is_met = false;
    for (int step = 0; step < 80; ++step) {
      float observation[] = {0, 0.01f * float(step), 0, 0, 0, -1, 0.05f * float(step)}, action[1];
      if (step >= 40) change(observation, step - 40);
      is_met |= runner.step(observation, action).fault == fault;
    }
    runner.reset();
    return is_met;
  };
  using td3::Fault;
  return meets(Fault::runaway, [](float* obs, int step) { obs[0] = step ? 0 : 49; }) &&
         meets(Fault::observation_beyond_limit, [](float* obs, int) { obs[0] = 300; }) &&
         meets(Fault::frozen_observation, [](float* obs, int) { obs[1] = 0; }) &&
         meets(Fault::tilted, [](float* obs, int) { std::swap(obs[3], obs[5]); }) &&
         meets(Fault::tripped, [&](float*, int) { runner.trip(); });
}

Floats upright(const td3::Contract& contract, float value) {
  Floats observation(contract.observation_size, value);
  for (const td3::Term& term : contract.observation_terms) {
    if (term.kind == td3::TermKind::gravity) observation[term.offset + 2] = -1;
  }
  return observation;
}

std::vector<std::string> real_policies() {
  std::vector<std::string> files;
  if (const char* folder = std::getenv("TD3_IMPORTED_POLICIES")) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().extension() == ".onnx") files.push_back(entry.path());
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

Floats random_floats(std::size_t size, std::mt19937& random, float scale) {
  Floats values(size);
  for (float& value : values) value = std::uniform_real_distribution<float>(-scale, scale)(random);
  return values;
}

Network::Network(const std::vector<std::size_t>& widths, const std::string& activation_,
                 std::mt19937& random)
    : activation(activation_) {
  Graph graph;
  std::string x = "obs";
  graph.input(x, {1, static_cast<std::int64_t>(widths.front())});
  for (std::size_t i = 0; i + 1 < widths.size(); ++i) {
    const std::string n = std::to_string(i);
    const Shape shape = {static_cast<std::int64_t>(widths[i]),
                         static_cast<std::int64_t>(widths[i + 1])};
    const float scale = 2 / std::sqrt(static_cast<float>(widths[i]));
    weights.push_back(random_floats(widths[i] * widths[i + 1], random, scale));
    biases.push_back(random_floats(widths[i + 1], random));
    if (i > 0) graph.node(activation, {x}, "h" + n);
    graph.constant("w" + n, shape, weights[i]).constant("b" + n, {shape[1]}, biases[i]);
    graph.node("Gemm", {i > 0 ? "h" + n : x, "w" + n, "b" + n}, "y" + n);
    x = "y" + n;
  }
  file = graph.output(x, {1, static_cast<std::int64_t>(widths.back())}).bare();
}

std::vector<double> Network::reference(const Floats& observation) const {
  std::vector<double> x(observation.begin(), observation.end());
  for (std::size_t layer = 0; layer < weights.size(); ++layer) {
    std::vector<double> y(biases[layer].begin(), biases[layer].end());
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double input = layer > 0 ? activate(activation, x[i]) : x[i];
      for (std::size_t j = 0; j < y.size(); ++j) y[j] += input * weights[layer][i * y.size() + j];
    }
    x = y;
  }
  return x;
}

double activate(const std::string& activation, double x) {
  if (activation == "Tanh") return std::tanh(x);
  if (activation == "Sigmoid") return 1 / (1 + std::exp(-x));
  if (activation == "Elu") return x < 0 ? std::expm1(x) : x;
  return x < 0 ? 0 : x;
}

std::string refusal(const std::string& file) {
  try {
    td3::Policy::from_bytes(file);
    return "";
  } catch (const td3::Error& error) {
    return error.what();
  }
}

}  // namespace test
