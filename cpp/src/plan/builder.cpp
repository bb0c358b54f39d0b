#include "plan/builder.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "limits.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail::plan {
namespace {

template <class Stored, class Wanted>
std::vector<Wanted> decode(const std::string& bytes) {
  std::vector<Wanted> values(bytes.size() / sizeof(Stored));
  for (std::size_t i = 0; i < values.size(); ++i) {
    Stored value;
    std::memcpy(&value, bytes.data() + i * sizeof value, sizeof value);
    values[i] = value;
  }
  return values;
}

Copy runs_of(const std::vector<Value>& sources, const Indices& indices) {
  std::vector<std::uint32_t> starts = {0};
  for (const Value& source : sources) {
    starts.push_back(starts.back() + static_cast<std::uint32_t>(source.size()));
  }
  Copy copy;
  for (const std::uint32_t index : indices) {
    const auto next = std::upper_bound(starts.begin(), starts.end(), index);
    const auto input = static_cast<std::uint32_t>(next - starts.begin() - 1);
    const std::uint32_t offset = index - starts[input];
    Copy::Run* last = copy.runs.empty() ? nullptr : &copy.runs.back();
    if (last && last->input == input && last->offset + last->size == offset) {
      ++last->size;
    } else {
      copy.runs.push_back({input, offset, 1});
    }
  }
  return copy;
}

template <class Element>
std::vector<Element> pick(const std::vector<Value>& sources, std::vector<Element> Constant::* list,
                          const Indices& indices) {
  std::vector<Element> joined, picked(indices.size());
  const std::vector<Element>* all = &(*sources[0].constant.*list);
  if (sources.size() > 1) {
    for (const Value& source : sources) {
      const std::vector<Element>& part = *source.constant.*list;
      joined.insert(joined.end(), part.begin(), part.end());
    }
    all = &joined;
  }
  for (std::size_t i = 0; i < indices.size(); ++i) picked[i] = (*all)[indices[i]];
  return picked;
}

}  // namespace

Builder::Builder(std::size_t stored_elements)
    : budget_(limits::work + limits::work_per_stored * stored_elements) {}

void Builder::spend(std::size_t elements) {
  if (elements > budget_) {
    throw Error(join("the graph's tensors add up to more than the limit of ", limits::work,
                     " elements and ", limits::work_per_stored, " for each stored one"));
  }
  budget_ -= elements;
}

Value Builder::variable(Shape shape, Type type) {
  const std::size_t size = element_count(shape);
  if (size > limits::computed_elements) {
    throw Error(join("the shape ", to_string(shape), " is larger than the limit of ",
                     limits::computed_elements, " elements"));
  }
  spend(size + kernels::slack);
  plan_.buffers.push_back({size, {}});
  return {type, std::move(shape), nullptr, static_cast<BufferId>(plan_.buffers.size() - 1)};
}

Value Builder::constant(const onnx::Tensor& tensor) {
  const auto integers = [&](auto stored) {
    return constant(tensor.shape, decode<decltype(stored), std::int64_t>(tensor.data), tensor.type);
  };
  switch (tensor.type) {
    case Type::float32: return constant(tensor.shape, decode<float, float>(tensor.data));
    case Type::int32: return integers(std::int32_t{});
    case Type::int64: return integers(std::int64_t{});
    default: throw Unsupported("the type " + onnx::type_name(tensor.type));
  }
}

Value Builder::constant(Shape shape, std::vector<float> floats) {
  return {Type::float32, std::move(shape),
          std::make_shared<Constant>(Constant{std::move(floats), {}})};
}

Value Builder::constant(Shape shape, std::vector<std::int64_t> integers, Type type) {
  return {type, std::move(shape), std::make_shared<Constant>(Constant{{}, std::move(integers)})};
}

Value Builder::reshape(Value value, Shape shape) const {
  if (element_count(shape) != value.size()) {
    throw Error("the shape " + to_string(value.shape) + " cannot become " + to_string(shape));
  }
  value.shape = std::move(shape);
  return value;
}

Value Builder::rearrange(const std::vector<Value>& sources, Shape shape, const Indices& indices) {
  const Type type = sources[0].type;
  bool known = true;
  for (const Value& source : sources) {
    if (source.type != type) throw Error("its inputs differ in type");
    known &= source.constant != nullptr;
  }
  if (known && type == Type::float32) {
    return constant(std::move(shape), pick(sources, &Constant::floats, indices));
  }
  if (known) return constant(std::move(shape), pick(sources, &Constant::integers, indices), type);
  Copy copy = runs_of(sources, indices);
  if (copy.runs.size() == 1 && indices.size() == sources[copy.runs[0].input].size()) {
    return reshape(sources[copy.runs[0].input], std::move(shape));
  }
  return add_step(std::move(copy), sources, std::move(shape), type);
}

Value Builder::view(const Value& value, Shape shape, const Shape& strides, std::int64_t offset) {
  spend(element_count(shape));
  const Indices indices = strided_indices(shape, strides, offset);
  return rearrange({value}, std::move(shape), indices);
}

Value Builder::expand(const Value& value, const Shape& shape) {
  if (broadcast(value.shape, shape) != shape) {
    throw Error("the shape " + to_string(value.shape) + " does not fit " + to_string(shape));
  }
  if (value.size() == element_count(shape)) return reshape(value, shape);
  Shape strides = strides_of(value.shape);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (value.shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), shape.size() - strides.size(), 0);
  return view(value, shape, strides);
}

Value Builder::transpose(const Value& matrix) {
  return view(matrix, {matrix.shape[1], matrix.shape[0]}, {1, matrix.shape[1]});
}

Value Builder::map(Map function, const std::vector<Value>& inputs) {
  Shape shape;
  for (const Value& input : inputs) shape = broadcast(shape, input.shape);
  std::vector<Value> expanded;
  for (const Value& input : inputs) expanded.push_back(expand(input, shape));
  return add_step(function, expanded, shape);
}

Value Builder::dense(const Value& input, const Value& weights) {
  if (input.rank() == 0 || input.shape.back() != weights.shape[0]) {
    throw Error("the shapes " + to_string(input.shape) + " and " + to_string(weights.shape) +
                " cannot be multiplied");
  }
  const std::vector<float>& values = weights.constant->floats;
  if (!std::all_of(values.begin(), values.end(), [](float w) { return std::isfinite(w); })) {
    throw Error("its weights hold NaN or infinity");
  }
  Dense layer;
  layer.rows = element_count(input.shape, 0, input.rank() - 1);
  layer.inputs = static_cast<std::size_t>(weights.shape[0]);
  layer.outputs = static_cast<std::size_t>(weights.shape[1]);
  spend((layer.inputs + 1) * (layer.outputs + kernels::slack));
  layer.weights = values;
  layer.bias.assign(layer.outputs, 0);
  Shape shape = input.shape;
  shape.back() = weights.shape[1];
  return add_step(std::move(layer), {input}, shape);
}

BufferId Builder::place(const Value& value) {
  if (!value.constant) return value.buffer;
  if (value.type != Type::float32) throw Unsupported("the type " + onnx::type_name(value.type));
  const BufferId id = variable(value.shape).buffer;
  plan_.buffers[id].constant = value.constant->floats;
  return id;
}

Value Builder::add_step(decltype(Step::work) work, const std::vector<Value>& inputs, Shape shape,
                        Type type) {
  Step step{std::move(work), {}, 0};
  for (const Value& input : inputs) step.inputs.push_back(place(input));
  Value result = variable(std::move(shape), type);
  step.output = result.buffer;
  plan_.steps.push_back(std::move(step));
  return result;
}

}  // namespace td3::detail::plan
