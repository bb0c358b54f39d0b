// The format int8: whole numbers from -127 to 127, with a scale for each output.
#include "kernels/int8.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/dispatch.hpp"
#include "weights/formats.hpp"

namespace td3::detail::weights {
namespace {

using namespace kernels;

/// In a narrow or a shallow layer, quantising the inputs and scaling the outputs cost more than the
/// products save.
bool is_large(const plan::Dense& layer) { return layer.inputs >= 16 && layer.outputs > 16; }

void round_to_int8(plan::Dense& layer) {
  std::vector<float> whole = *layer.weights;
  layer.scales.assign(layer.outputs, 0);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    float& scale = layer.scales[i % layer.outputs];
    scale = std::max(scale, std::abs(whole[i]) / 127);
  }
  for (std::size_t i = 0; i < whole.size(); ++i) {
    const float scale = layer.scales[i % layer.outputs];
    whole[i] = scale > 0 ? std::clamp(std::nearbyint(whole[i] / scale), -127.0f, 127.0f) : 0;
  }
  layer.weights = std::make_shared<const std::vector<float>>(std::move(whole));
}

std::size_t packed_int8_size(const DenseLayer& layer) {
  const std::size_t blocks = (layer.inputs + int8_block - 1) / int8_block;
  return (2 * blocks + (layer.inputs + 3) / 4) * layer.width;
}

void pack_int8(const plan::Dense& dense, const DenseLayer& layer, float* to) {
  for (std::size_t first = 0; first < dense.inputs; first += int8_block) {
    const std::size_t count = std::min(int8_block, dense.inputs - first);
    for (std::size_t start = 0; start < layer.width; start += layer.panel) {
      const std::size_t columns = std::min(layer.panel, layer.width - start);
      auto* const bytes = reinterpret_cast<signed char*>(to + 2 * columns);
      for (std::size_t c = 0; c < std::min(columns, dense.outputs - start); ++c) {
        std::int32_t correction = 0;
        for (std::size_t i = 0; i < count; ++i) {
          const float weight = (*dense.weights)[(first + i) * dense.outputs + start + c];
          correction -= int8_zero * (bytes[(i / 4 * columns + c) * 4 + i % 4] =
                                         static_cast<signed char>(weight));
        }
        std::memcpy(to + c, &correction, sizeof correction);
        to[columns + c] = dense.scales[start + c];
      }
      to += (2 + (count + 3) / 4) * columns;
    }
  }
}

}  // namespace

const FormatInfo int8 = {"int8",
                         is_large,
                         round_to_int8,
                         [](const Kernels& set, const DenseShape& shape) {
                           return int8_for(set).front()->lay_out(shape);
                         },
                         packed_int8_size,
                         pack_int8};

}  // namespace td3::detail::weights
