// The formats float32 and float16, which share their kernels and their order.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "td3/error.hpp"
#include "text.hpp"
#include "weights/formats.hpp"

namespace td3::detail::weights {
namespace {

using kernels::DenseLayer, kernels::DenseShape, kernels::Half, kernels::Kernels;

/// The value of the nearest float16; a tie goes to the even one.
float nearest_half(float weight) {
  if (std::abs(weight) >= 65520) {
    throw Error(join("the weight ", weight, " is too large for float16. Load it in float32"));
  }
  // A float16 has 11 significant bits, and none below 2^-24.
  const int lowest = std::max(std::ilogb(weight), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(weight, -lowest)), lowest);
}

void round_to_halves(plan::Dense& layer) {
  std::vector<float> rounded = *layer.weights;
  for (float& weight : rounded) weight = nearest_half(weight);
  layer.weights = std::make_shared<const std::vector<float>>(std::move(rounded));
}

/// Of a value that a float16 holds exactly.
Half half_bits(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const float size = std::abs(value);
  const std::uint32_t magnitude = size < 0x1p-14f
                                      ? static_cast<std::uint32_t>(size * 0x1p24f)
                                      : ((bits & 0x7FFFFFFF) >> 13) - ((127 - 15) << 10);
  return static_cast<Half>((bits >> 16 & 0x8000) | magnitude);
}

/// Calls `put(place, weights, count)` for each run of weights that lie side by side on both sides.
template <class Put>
void for_each_run(const plan::Dense& dense, const DenseLayer& layer, Put put) {
  const std::size_t lanes = layer.width;  // where it has dots
  for (std::size_t input = 0; input < dense.inputs; ++input) {
    const float* const row = dense.weights->data() + input * dense.outputs;
    for (std::size_t column = 0; column < dense.outputs; column += layer.dots ? 1 : layer.panel) {
      if (layer.dots) {
        put((input / lanes * layer.dots + column) * lanes + input % lanes, row + column, 1);
      } else {
        put(column * dense.inputs + input * std::min(layer.panel, layer.width - column),
            row + column, std::min(layer.panel, dense.outputs - column));
      }
    }
  }
}

void pack_floats(const plan::Dense& dense, const DenseLayer& layer, float* to) {
  for_each_run(dense, layer, [&](std::size_t place, const float* from, std::size_t count) {
    std::copy_n(from, count, to + place);
  });
}

void pack_halves(const plan::Dense& dense, const DenseLayer& layer, float* to) {
  for_each_run(dense, layer, [&](std::size_t place, const float* from, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      const Half half = half_bits(from[i]);
      std::memcpy(reinterpret_cast<char*>(to) + (place + i) * sizeof half, &half, sizeof half);
    }
  });
}

bool any_layer(const plan::Dense&) { return true; }

}  // namespace

const FormatInfo float32 = {
    "float32",
    any_layer,
    [](plan::Dense&) {},
    [](const Kernels& set, const DenseShape& shape) { return set.lay_out_float32(shape); },
    [](const DenseLayer& layer) {
      return layer.dots ? (layer.inputs + kernels::slack) * layer.dots : layer.inputs * layer.width;
    },
    pack_floats};

const FormatInfo float16 = {
    "float16",
    any_layer,
    round_to_halves,
    [](const Kernels& set, const DenseShape& shape) { return set.lay_out_float16(shape); },
    [](const DenseLayer& layer) { return layer.inputs * layer.width / 2; },
    pack_halves};

}  // namespace td3::detail::weights
