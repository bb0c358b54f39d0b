// Operators that relabel elements, or move them in a regular way.
#include <algorithm>

#include "plan/layout.hpp"
#include "plan/operators/operator.hpp"
#include "td3/error.hpp"

namespace td3::detail::plan {
namespace {

Values identity(Call& call) { return {call.input(0)}; }

Values dropout(Call& call) {
  // These only concern training, which is refused below.
  call.attribute("ratio");
  call.attribute("seed");
  if (call.has_input(1)) call.input(1);
  if (call.has_input(2)) {
    const Value& training = call.input(2);
    if (!training.constant || training.constant->integers != Shape{0}) {
      throw Unsupported("training_mode");
    }
  }
  const Value& x = call.floats(0);
  if (call.output_count() < 2 || call.opset < 12) return {x};
  return {x, expand(call.builder, constant({}, Shape{1}, Type::boolean), x.shape)};
}

Values change_shape(Call& call) {
  const Value& data = call.input(0);
  Shape shape = call.known_integers(1);
  const bool zero_copies = !call.integer("allowzero", 0);
  std::int64_t* open = nullptr;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && zero_copies) {
      shape[axis] = data.shape[resolve_axis(std::int64_t(axis), data.rank())];
    } else if (shape[axis] == -1 && !open) {
      *(open = &shape[axis]) = 1;
    }
  }
  if (open) {
    if (element_count(shape) == 0) throw Error("the open dimension of its shape is undefined");
    *open = static_cast<std::int64_t>(data.size() / element_count(shape));
  }
  return {reshape(data, shape)};
}

Values flatten(Call& call) {
  const Value& data = call.input(0);
  const std::int64_t given = call.integer("axis", 1);
  const std::size_t axis = resolve_axis(given, data.rank() + (given >= 0));
  return {reshape(data, {std::int64_t(element_count(data.shape, 0, axis)),
                         std::int64_t(element_count(data.shape, axis, data.rank()))})};
}

Values squeeze(Call& call) {
  const Value& data = call.input(0);
  const auto axes = call.list("axes", 1, 13);
  // Runtimes disagree on whether an empty list means every axis or none.
  if (axes && axes->empty()) throw Unsupported("an empty list of axes");
  const std::vector<bool> mask = axis_mask(axes.value_or(Shape{}), data.rank());
  Shape shape;
  for (std::size_t axis = 0; axis < data.rank(); ++axis) {
    if (mask[axis] && data.shape[axis] != 1) throw Error("it drops an axis whose size is not 1");
    if (axes ? !mask[axis] : data.shape[axis] != 1) shape.push_back(data.shape[axis]);
  }
  return {reshape(data, shape)};
}

Values unsqueeze(Call& call) {
  const Value& data = call.input(0);
  const auto axes = call.list("axes", 1, 13);
  if (!axes) throw Error("it needs axes");
  Shape shape;
  auto next = data.shape.begin();
  for (const bool added : axis_mask(*axes, data.rank() + axes->size())) {
    shape.push_back(added ? 1 : *next++);
  }
  return {reshape(data, shape)};
}

Values permute(Call& call) {
  const Value& data = call.input(0);
  Shape order = sequence(std::int64_t(data.rank()));
  std::reverse(order.begin(), order.end());
  if (const onnx::Attribute* given = call.attribute("perm")) order = given->integers;
  return {transpose(call.builder, data, order)};
}

Values broadcast_to(Call& call) {
  const Value& data = call.input(0);
  return {expand(call.builder, data, broadcast(data.shape, call.known_integers(1)))};
}

Values tile(Call& call) {
  const Value& data = call.input(0);
  const Shape& repeats = call.known_integers(1);
  if (repeats.size() != data.rank()) throw Error("it needs one count for each axis");
  element_count(repeats);
  Value result = data;
  for (std::size_t axis = 0; axis < data.rank(); ++axis) {
    Shape shape = result.shape;
    const auto outer = std::int64_t(element_count(shape, 0, axis));
    const auto inner = std::int64_t(element_count(shape, axis, shape.size()));
    shape[axis] *= repeats[axis];
    result =
        reshape(view(call.builder, result, {outer, repeats[axis], inner}, {inner, 0, 1}), shape);
  }
  return {result};
}

Values concat(Call& call) {
  const std::size_t axis = resolve_axis(call.integer("axis"), call.input(0).rank());
  Values parts;
  for (std::size_t i = 0; i < call.input_count(); ++i) parts.push_back(call.input(i));
  return {concatenate(call.builder, parts, axis)};
}

Values split(Call& call) {
  const Value& data = call.input(0);
  const std::size_t axis = resolve_axis(call.integer("axis", 0), data.rank());
  const std::int64_t size = data.shape[axis], count = std::int64_t(call.output_count());
  if (call.integer("num_outputs", count) != count) throw Error("num_outputs is not their number");
  Shape even(call.output_count(), (size + count - 1) / count);
  if (call.opset >= 18) even.back() = size - even[0] * (count - 1);
  const Shape sizes = call.list("split", 1, 13).value_or(even);
  Values parts;
  std::int64_t first = 0;
  for (const std::int64_t each : sizes) {
    parts.push_back(narrow(call.builder, data, axis, first, each));
    first += each;
  }
  if (first != size || sizes.size() != even.size()) throw Error("its parts do not add up");
  return parts;
}

Values slice(Call& call) {
  const Value& data = call.input(0);
  const auto starts = call.list("starts", 1, 10), ends = call.list("ends", 2, 10);
  if (!starts || !ends) throw Error("it needs starts and ends");
  const Shape axes = call.list("axes", 3, 10).value_or(sequence(std::int64_t(starts->size())));
  const Shape steps = call.has_input(4) ? call.known_integers(4) : Shape(axes.size(), 1);
  for (const Shape* list : {&*ends, &axes, &steps}) {
    if (list->size() != starts->size()) throw Error("its lists differ in length");
  }

  Shape shape = data.shape, strides = strides_of(shape);
  axis_mask(axes, shape.size());
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::size_t axis = resolve_axis(axes[i], shape.size());
    if (steps[i] == 0) throw Error("a step is zero");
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
  return {view(call.builder, data, shape, strides, offset)};
}

}  // namespace

Operators movement_operators() {
  return {{"Concat", concat},   {"Dropout", dropout},   {"Expand", broadcast_to},
          {"Flatten", flatten}, {"Identity", identity}, {"Reshape", change_shape},
          {"Slice", slice},     {"Split", split},       {"Squeeze", squeeze},
          {"Tile", tile},       {"Transpose", permute}, {"Unsqueeze", unsqueeze}};
}

}  // namespace td3::detail::plan
