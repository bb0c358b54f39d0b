#include "plan/operators/operator.hpp"

#include "limits.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::plan {

Call::Call(Builder& builder_, const onnx::Node& node, std::vector<std::optional<Value>> inputs,
           std::int64_t opset_)
    : builder(builder_),
      opset(opset_),
      node_(node),
      inputs_(std::move(inputs)),
      read_inputs_(inputs_.size()) {}

const Value& Call::input(std::size_t index) {
  if (!has_input(index)) throw Error(join("input ", index, " is missing"));
  read_inputs_[index] = true;
  return *inputs_[index];
}

const Value& Call::floats(std::size_t index) {
  const Value& value = input(index);
  if (value.type != Type::float32) throw Unsupported("the type " + onnx::type_name(value.type));
  return value;
}

const Value& Call::numbers(std::size_t index) {
  const Value& value = input(index);
  if (value.type == Type::boolean) throw Error(join("input ", index, " must hold numbers"));
  return value;
}

const Value& Call::integers(std::size_t index) {
  const Value& value = numbers(index);
  if (value.type == Type::float32) throw Error(join("input ", index, " must hold integers"));
  return value;
}

const std::vector<std::int64_t>& Call::known_integers(std::size_t index) {
  const Value& value = integers(index);
  if (!value.constant) throw Unsupported(join("input ", index, " computed from the observation"));
  builder.spend(value.size());
  return value.constant->integers;
}

const onnx::Attribute* Call::attribute(const std::string& name) {
  const auto found = node_.attributes.find(name);
  if (name.empty() || found == node_.attributes.end()) return nullptr;
  read_attributes_.insert(name);
  return &found->second;
}

float Call::real(const std::string& name, float fallback) {
  const onnx::Attribute* found = attribute(name);
  if (!found) return fallback;
  if (found->floats.size() != 1) throw Error("the attribute " + name + " must be one float");
  return found->floats[0];
}

std::int64_t Call::integer(const std::string& name, std::optional<std::int64_t> fallback) {
  const onnx::Attribute* found = attribute(name);
  if (!found && fallback) return *fallback;
  if (!found || found->integers.size() != 1) {
    throw Error("the attribute " + name + " must be one integer");
  }
  return found->integers[0];
}

std::string Call::text(const std::string& name, const std::string& fallback) {
  const onnx::Attribute* found = attribute(name);
  if (!found) return fallback;
  if (found->strings.size() != 1) throw Error("the attribute " + name + " must be one string");
  return found->strings[0];
}

Shape Call::sizes(const std::string& name, std::size_t count, std::int64_t least,
                  std::int64_t fallback) {
  const onnx::Attribute* found = attribute(name);
  const Shape values = found ? found->integers : Shape(count, fallback);
  bool valid = values.size() == count;
  for (const std::int64_t value : values) {
    valid &= value >= least && value <= static_cast<std::int64_t>(limits::computed_elements);
  }
  if (!valid) {
    throw Error(join("the attribute ", name, " must be ", count, " integers from ", least, " to ",
                     limits::computed_elements));
  }
  return values;
}

void Call::expect(const std::string& name, std::int64_t value) {
  if (integer(name, value) != value) throw Unsupported(join(name, " = ", integer(name)));
}

std::optional<Shape> Call::list(const std::string& name, std::size_t index, std::int64_t since) {
  if (opset >= since) {
    return has_input(index) ? std::optional<Shape>(known_integers(index)) : std::nullopt;
  }
  const onnx::Attribute* found = attribute(name);
  return found ? std::optional<Shape>(found->integers) : std::nullopt;
}

void Call::expect_all_read() const {
  for (const auto& entry : node_.attributes) {
    if (!read_attributes_.count(entry.first))
      throw Unsupported("the attribute " + quote(entry.first));
  }
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    if (inputs_[index] && !read_inputs_[index]) throw Unsupported(join("input ", index));
  }
}

}  // namespace td3::detail::plan
