// Operators that only make, move or relabel elements.
#include <algorithm>
#include <numeric>

#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Values identity(Call& call) { return {call.input(0)}; }

Values constant(Call& call) {
  const onnx::Attribute* value = call.attribute("value");
  if (!value || value->tensors.size() != 1) throw Unsupported("a value that is not a tensor");
  return {call.builder.constant(value->tensors[0])};
}

Values concat(Call& call) {
  Shape shape = call.input(0).shape;
  const std::size_t axis = resolve_axis(call.integer("axis"), shape.size());
  Values parts;
  shape[axis] = 0;
  for (std::size_t i = 0; i < call.input_count(); ++i) {
    parts.push_back(call.input(i));
    Shape others = parts.back().shape;
    if (others.size() == shape.size()) others[axis] = shape[axis];
    if (others != shape) throw Error("its inputs differ in shape");
    shape[axis] += parts.back().shape[axis];
  }
  call.builder.spend(element_count(shape));
  Indices indices(element_count(shape));
  const std::size_t row = element_count(shape, axis, shape.size());
  std::size_t column = 0, source = 0;
  for (const Value& part : parts) {
    const std::size_t width = element_count(part.shape, axis, shape.size()), size = part.size();
    for (std::size_t i = 0; i < size; ++i) {
      indices[i / width * row + column + i % width] = static_cast<std::uint32_t>(source++);
    }
    column += width;
  }
  return {call.builder.rearrange(parts, shape, indices)};
}

Values slice(Call& call) {
  const Value& data = call.input(0);
  const auto starts = call.list("starts", 1, 10), ends = call.list("ends", 2, 10);
  if (!starts || !ends) throw Error("it needs starts and ends");
  Shape leading(starts->size());
  std::iota(leading.begin(), leading.end(), 0);
  const Shape axes = call.list("axes", 3, 10).value_or(leading);
  const Shape steps = call.has_input(4) ? call.known_integers(4) : Shape(axes.size(), 1);
  for (const Shape* list : {&*ends, &axes, &steps}) {
    if (list->size() != starts->size()) throw Error("its lists differ in length");
  }

  Shape shape = data.shape, strides = strides_of(shape);
  std::vector<bool> sliced(shape.size());
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::size_t axis = resolve_axis(axes[i], shape.size());
    if (sliced[axis] || steps[i] == 0) throw Error("an axis is repeated, or a step is zero");
    sliced[axis] = true;
    const std::int64_t size = shape[axis];
    if (size == 0) continue;
    const std::int64_t step = std::clamp(steps[i], -size, size), back = step < 0;
    const auto place = [&](std::int64_t index, std::int64_t least) {
      return std::clamp(index < 0 ? index + size : index, least, size - back);
    };
    const std::int64_t start = place((*starts)[i], 0), end = place((*ends)[i], -back);
    shape[axis] = std::max<std::int64_t>((end - start + step + (back ? 1 : -1)) / step, 0);
    offset += start * strides[axis];
    strides[axis] *= step;
  }
  return {call.builder.view(data, shape, strides, offset)};
}

}  // namespace

Operators movement_operators() {
  return {{"Concat", concat}, {"Constant", constant}, {"Identity", identity}, {"Slice", slice}};
}

}  // namespace td3::detail::plan
