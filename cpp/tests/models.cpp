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
