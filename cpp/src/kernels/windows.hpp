// The kernels of a dense layer whose rows are windows of its input, as in a convolution. Only for
// kernels.cpp, like vector.hpp.
#pragma once

#include "kernels/vector.hpp"

namespace td3::detail::kernels {
namespace {

/// Three quarters of the registers hold sums.
constexpr std::size_t window_vectors = 2, window_rows = registers * 3 / 4 / window_vectors;

/// One panel's outputs from the row `first` on: `Rows` at a time, and the rest in smaller tiles.
template <class Weight, std::size_t Rows, std::size_t Vectors>
void window_tiles(const DenseLayer& layer, const float* input, float* output, std::size_t column,
                  std::size_t first, std::size_t rows) noexcept {
  for (; first + Rows <= rows; first += Rows) {
    const Weight* weights = static_cast<const Weight*>(layer.weights) + column * layer.inputs;
    const float* windows[Rows];
    Floats sums[Rows * Vectors];  // [row][vector]
    TD3_EACH(s, Rows * Vectors) {
      windows[s / Vectors] = input + layer.window_starts[first + s / Vectors];
      sums[s] = load(layer.bias + column + s % Vectors * lanes);
    };
    const std::int32_t* const end = layer.window_offsets + layer.inputs;
    for (const std::int32_t* offset = layer.window_offsets; offset != end; ++offset) {
      Floats row[Vectors];
      TD3_EACH(s, Rows * Vectors) {
        if (s < Vectors) row[s] = in_register(load_aligned(weights + s * lanes));
        add_product(sums[s], row[s % Vectors], splat(windows[s / Vectors][*offset]));
      };
      weights += Vectors * lanes;
    }
    TD3_EACH(s, Rows * Vectors) {
      store(output + (first + s / Vectors) * layer.outputs + column + s % Vectors * lanes,
            layer.relu ? relu(sums[s]) : sums[s]);
    };
  }
  if constexpr (Rows > 1)
    window_tiles<Weight, (Rows + 1) / 3, Vectors>(layer, input, output, column, first, rows);
}

template <class Weight>
void over_windows(const DenseLayer& layer, const float* input, float* output,
                  std::size_t rows) noexcept {
  // From the last panel to the first, so that what a row writes past its end is overwritten.
  for (std::size_t end = layer.width, column; end > 0; end = column) {
    column = (end - 1) / layer.panel * layer.panel;
    const auto kernel = end - column == lanes ? window_tiles<Weight, window_rows, 1>
                                              : window_tiles<Weight, window_rows, window_vectors>;
    kernel(layer, input, output, column, 0, rows);
  }
}

}  // namespace
}  // namespace td3::detail::kernels
