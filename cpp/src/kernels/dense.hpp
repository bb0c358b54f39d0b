// The kernels of a dense layer. Only for kernels.cpp, like vector.hpp.
//
// A row's result never depends on the rows beside it, or on how many there are: the kernels for
// several rows add in the same order as those for one.
#pragma once

#include <type_traits>

#include "kernels/kernels.hpp"
#include "kernels/vector.hpp"
#include "kernels/windows.hpp"

namespace td3::detail::kernels {
namespace {

/// Vectors of outputs in a panel. A wide one loads each input half as often.
constexpr std::size_t panel_vectors = 8, wide_panel = registers / 2;

/// A narrow panel splits its inputs over several chains of sums, so that the multiplier never waits
/// for its own last result.
constexpr std::size_t chains_for(std::size_t vectors) {
  return vectors <= 2 ? 4 : vectors <= 4 ? 2 : 1;
}

TD3_INLINE std::uint64_t low_bits(std::size_t count) {
  return count < 64 ? (std::uint64_t{1} << count) - 1 : ~std::uint64_t{0};
}

/// Bit i is set where input `first` + i exists and is not zero.
TD3_INLINE std::uint64_t active_bits(const float* input, std::size_t first, std::size_t inputs) {
  std::uint64_t bits = 0;
  const auto add = [&](std::size_t v) TD3_INLINED {
    bits |= std::uint64_t{nonzero_bits(load(input + first + v * lanes))} << v * lanes;
  };
  if (inputs - first >= 64) {
    TD3_EACH(v, 64 / lanes) {
      add(v);
    };
    return bits;
  }
  for (std::size_t v = 0; first + v * lanes < inputs; ++v) add(v);
  return bits & low_bits(inputs - first);
}

TD3_INLINE std::size_t take_lowest(std::uint64_t& bits) {
  const auto lowest = static_cast<unsigned>(__builtin_ctzll(bits));
  bits &= bits - 1;
  return lowest;
}

/// `Vectors` vectors of outputs from `column` on, summed in registers.
template <class Weight, std::size_t Vectors, bool Skip>
void panel(const DenseLayer& layer, const float* input, float* output,
           std::size_t column) noexcept {
  constexpr std::size_t chains = chains_for(Vectors);
  const std::size_t inputs = layer.inputs;
  const Weight* const weights = static_cast<const Weight*>(layer.weights) + column * inputs;
  Floats sums[chains][Vectors] = {};
  TD3_EACH(v, Vectors) {
    sums[0][v] = load(layer.bias + column + v * lanes);
  };
  const auto add = [&](std::size_t chain, std::size_t i) TD3_INLINED {
    const Weight* const row = weights + i * Vectors * lanes;
    if constexpr (!Skip) prefetch_ahead<Vectors * lanes * sizeof(Weight)>(row);
    TD3_EACH(v, Vectors) {
      add_product(sums[chain][v], load_aligned(row + v * lanes), splat(input[i]));
    };
  };
  if constexpr (Skip) {
    for (std::size_t first = 0; first < inputs; first += 64) {
      std::uint64_t bits = active_bits(input, first, inputs);
      while (bits) {
        TD3_EACH(chain, chains) {
          if (bits) add(chain, first + take_lowest(bits));
        };
      }
    }
  } else {
    std::size_t i = 0;
    for (; i + chains <= inputs; i += chains) {
      TD3_EACH(chain, chains) {
        add(chain, i + chain);
      };
    }
    TD3_EACH(chain, chains - 1) {
      if (i + chain < inputs) add(chain, i + chain);
    };
  }
  const bool rectify = layer.relu;
  TD3_EACH(v, Vectors) {
    TD3_EACH(chain, chains - 1) {
      sums[0][v] += sums[chain + 1][v];
    };
    store(output + column + v * lanes, rectify ? relu(sums[0][v]) : sums[0][v]);
  };
}

template <class Weight, std::size_t Vectors, bool Skip>
void only_panel(const DenseLayer& layer, const float* input, float* output) noexcept {
  panel<Weight, Vectors, Skip>(layer, input, output, 0);
}

template <class Weight>
void panels(const DenseLayer& layer, const float* input, float* output) noexcept {
  static constexpr decltype(&panel<Weight, 1, false>) by_width[panel_vectors] = {
      panel<Weight, 1, false>, panel<Weight, 2, false>, panel<Weight, 3, false>,
      panel<Weight, 4, false>, panel<Weight, 5, false>, panel<Weight, 6, false>,
      panel<Weight, 7, false>, panel<Weight, 8, false>};
  for (std::size_t column = 0; column < layer.width; column += layer.panel) {
    const std::size_t vectors = least(layer.width - column, layer.panel) / lanes;
    const auto kernel =
        vectors <= panel_vectors ? by_width[vectors - 1] : panel<Weight, wide_panel, false>;
    kernel(layer, input, output, column);
  }
}

/// For a layer too wide for the registers, or for several rows at once: streams whole rows of
/// weights, a group at a time, and leaves out each input that is zero in all the rows. Skipping
/// within narrow panels is slower, as the prefetcher runs on into weights that are not needed.
template <class Weight, std::size_t Rows>
void skip_in_memory(const DenseLayer& layer, const float* input, float* output) noexcept {
  constexpr std::size_t group = least(8, registers * 3 / 4 / Rows), piece = 512;
  const std::size_t inputs = layer.inputs;
  // From the last piece to the first, so that what a row writes past its end is overwritten.
  for (std::size_t end = layer.width, begin; end > 0; end = begin) {
    begin = (end - 1) / piece * piece;
    const std::size_t vectors = (end - begin) / lanes;
    const Weight* const weights = static_cast<const Weight*>(layer.weights) + begin;
    Floats sums[piece / lanes][Rows];
    for (std::size_t v = 0; v < vectors; ++v) {
      TD3_EACH(r, Rows) {
        sums[v][r] = load(layer.bias + begin + v * lanes);
      };
    }
    std::size_t next = 0;
    std::uint64_t bits = 0;
    const auto any_left = [&]() TD3_INLINED {
      for (; !bits && next < inputs; next += 64) {
        for (std::size_t r = 0; r < Rows; ++r)
          bits |= active_bits(input + r * inputs, next, inputs);
      }
      return bits != 0;
    };
    while (any_left()) {
      std::size_t indices[group], count = 0;
      while (count < group && any_left()) indices[count++] = next - 64 + take_lowest(bits);
      const Weight* lines[group];
      Floats scales[group][Rows];
      TD3_EACH(g, group) {
        // Past the end, an input is repeated as zero. That is exact, since weights are finite.
        const std::size_t i = indices[g < count ? g : 0];
        lines[g] = weights + i * layer.width;
        TD3_EACH(r, Rows) {
          scales[g][r] = splat(g < count ? input[r * inputs + i] : 0);
        };
      };
      for (std::size_t v = 0; v < vectors; ++v) {
        Floats sum[Rows];
        TD3_EACH(r, Rows) {
          sum[r] = sums[v][r];
        };
        TD3_EACH(g, group) {
          const Floats weight = load_aligned(lines[g] + v * lanes);
          const Floats held = Rows > 1 ? in_register(weight) : weight;
          TD3_EACH(r, Rows) {
            add_product(sum[r], held, scales[g][r]);
          };
        };
        TD3_EACH(r, Rows) {
          sums[v][r] = sum[r];
        };
      }
    }
    for (std::size_t r = 0; r < Rows; ++r) {
      for (std::size_t v = 0; v < vectors; ++v) {
        store(output + r * layer.outputs + begin + v * lanes,
              layer.relu ? relu(sums[v][r]) : sums[v][r]);
      }
    }
  }
}

/// Lane i of the result is the sum of the lanes of vector i.
template <std::size_t Distance = 1, std::size_t Count>
TD3_INLINE Floats sum_each(const Floats (&vectors)[Count]) {
  if constexpr (Distance == lanes) {
    return vectors[0];
  } else {
    Floats merged[(Count + 1) / 2];
    TD3_EACH(i, (Count + 1) / 2) {
      const Floats even = vectors[2 * i], odd = vectors[least(2 * i + 1, Count - 1)];
      merged[i] = mix<Distance, 0>(even, odd) + mix<Distance, Distance>(even, odd);
    };
    return sum_each<2 * Distance>(merged);
  }
}

/// For a layer of at most one vector of outputs, which would leave most of a panel's lanes idle: a
/// dot product for each output.
template <std::size_t Outputs>
void dots(const DenseLayer& layer, const float* input, float* output) noexcept {
  const float* weights = static_cast<const float*>(layer.weights);
  Floats sums[Outputs] = {};
  const auto add = [&](Floats x) TD3_INLINED {
    TD3_EACH(o, Outputs) {
      add_product(sums[o], load_aligned(weights + o * lanes), x);
    };
    weights += Outputs * lanes;
  };
  std::size_t i = 0;
  for (; i + lanes <= layer.inputs; i += lanes) add(load(input + i));
  if (i < layer.inputs) add(first_lanes(load(input + i), layer.inputs - i, Floats{}));
  const Floats total = sum_each(sums) + load(layer.bias);
  store(output, layer.relu ? relu(total) : total);
}

/// `Rows` rows by `Vectors` vectors from `column` on, which lie in one panel. Each weight is loaded
/// once for all the rows. With `Skip`, an input is left out where it is zero in all of them.
template <class Weight, std::size_t Rows, std::size_t Vectors, bool Skip>
void tile(const DenseLayer& layer, const float* input, float* output, std::size_t column) noexcept {
  const std::size_t inputs = layer.inputs, start = column / layer.panel * layer.panel;
  const std::size_t stride = least(layer.width - start, layer.panel);
  const std::size_t chains = Skip ? 1 : chains_for(stride / lanes);
  const Weight* const weights =
      static_cast<const Weight*>(layer.weights) + start * inputs + (column - start);
  const std::uint64_t first_chain = ~std::uint64_t{0} / low_bits(chains);  // bits 0, chains, ...
  Floats totals[Rows * Vectors];  // [row][vector], like the sums
  for (std::size_t chain = 0; chain < chains; ++chain) {
    Floats sums[Rows * Vectors];
    TD3_EACH(s, Rows * Vectors) {
      sums[s] = chain == 0 ? load(layer.bias + column + s % Vectors * lanes) : Floats{};
    };
    for (std::size_t first = 0; first < inputs; first += 64) {
      std::uint64_t bits = Skip ? 0 : first_chain << chain & low_bits(inputs - first);
      for (std::size_t r = 0; Skip && r < Rows; ++r) {
        bits |= active_bits(input + r * inputs, first, inputs);
      }
      while (bits) {
        const std::size_t i = first + take_lowest(bits);
        Floats row[Vectors];
        TD3_EACH(n, Rows * Vectors) {
          // In an order that keeps whichever are fewer in registers: the inputs or the weights.
          const std::size_t r = Rows > Vectors ? n / Vectors : n % Rows;
          const std::size_t v = Rows > Vectors ? n % Vectors : n / Rows;
          if (r == 0) row[v] = in_register(load_aligned(weights + i * stride + v * lanes));
          add_product(sums[r * Vectors + v], row[v], splat(input[r * inputs + i]));
        };
      }
    }
    TD3_EACH(s, Rows * Vectors) {
      totals[s] = chain == 0 ? sums[s] : totals[s] + sums[s];
    };
  }
  for (std::size_t s = 0; s < Rows * Vectors; ++s) {
    store(output + s / Vectors * layer.outputs + column + s % Vectors * lanes,
          layer.relu ? relu(totals[s]) : totals[s]);
  }
}

/// Covers the columns below `end` with tiles that are `Vectors` wide, or narrower at the end. They
/// go from the last column to the first, so that what a row writes past its end is overwritten.
template <class Weight, std::size_t Rows, std::size_t Vectors, bool Skip>
void tiles(const DenseLayer& layer, const float* input, float* output, std::size_t rows,
           std::size_t begin) noexcept {
  const std::size_t whole = layer.width - (layer.width - begin) % (Vectors * lanes);
  if constexpr (Vectors > 1) {
    if (whole < layer.width)
      tiles<Weight, Rows, Vectors / 2, Skip>(layer, input, output, rows, whole);
  }
  for (std::size_t end = whole; end > begin; end -= Vectors * lanes) {
    for (std::size_t row = 0; row < rows; row += Rows) {
      tile<Weight, Rows, Vectors, Skip>(layer, input + row * layer.inputs,
                                        output + row * layer.outputs, end - Vectors * lanes);
    }
  }
}

void row_by_row(const DenseLayer& layer, const float* input, float* output,
                std::size_t rows) noexcept {
  for (std::size_t row = 0; row < rows; ++row) {
    layer.row(layer, input + row * layer.inputs, output + row * layer.outputs);
  }
}

/// Three quarters of the registers hold sums. Skipping takes few rows, which share more zeros.
template <class Weight, bool Skip>
void blocked(const DenseLayer& layer, const float* input, float* output,
             std::size_t rows) noexcept {
  constexpr std::size_t tall = Skip ? 3 : 6, low = Skip ? 2 : 4, vectors = registers * 3 / 4 / tall;
  // One low tile, or two, take up what the tall ones would leave over.
  const std::size_t usable = rows - rows % (tall - low);
  std::size_t in_low = 0;
  while ((usable - in_low) % tall != 0 && in_low + low <= usable) in_low += low;
  const std::size_t in_tall = (usable - in_low) / tall * tall, done = in_tall + in_low;
  tiles<Weight, tall, vectors, Skip>(layer, input, output, in_tall, 0);
  tiles<Weight, low, vectors, Skip>(layer, input + in_tall * layer.inputs,
                                    output + in_tall * layer.outputs, in_low, 0);
  row_by_row(layer, input + done * layer.inputs, output + done * layer.outputs, rows - done);
}

template <class Weight>
void skip_together(const DenseLayer& layer, const float* input, float* output,
                   std::size_t rows) noexcept {
  if constexpr (lanes == 16) {  // only there is a tile wide enough for the prefetcher
    blocked<Weight, true>(layer, input, output, rows);
  } else {
    for (; rows >= 3; rows -= 3, input += 3 * layer.inputs, output += 3 * layer.outputs) {
      skip_in_memory<Weight, 3>(layer, input, output);
    }
    row_by_row(layer, input, output, rows);
  }
}

template <std::size_t Outputs, std::size_t... More>
void choose_dots(DenseLayer& layer) {
  if constexpr (Outputs < lanes) {
    if (layer.outputs > Outputs) return choose_dots<More...>(layer);
  }
  layer.dots = Outputs;
  layer.row = dots<Outputs>;
}

template <class Weight>
void choose_panels(DenseLayer& layer, bool rectified) {
  const std::size_t vectors = layer.width / lanes;
  DenseLayer::Row skipping = vectors >= panel_vectors ? skip_in_memory<Weight, 1> : nullptr;
  if (vectors == 4 && layer.inputs >= 32) skipping = only_panel<Weight, 4, true>;
  if (vectors == 8) skipping = only_panel<Weight, 8, true>;
  if constexpr (registers == 32) {
    if (vectors == 16) skipping = only_panel<Weight, 16, true>;
  }
  if (rectified && skipping) {
    layer.panel = layer.width;
    layer.row = skipping;
    layer.skips = true;
    // Which chain an input goes to depends on the zeros before it, so rows cannot share chains.
    if (chains_for(vectors) == 1) layer.rows = skip_together<Weight>;
  } else {
    layer.panel = (vectors % wide_panel <= panel_vectors ? wide_panel : panel_vectors) * lanes;
    layer.row = vectors == 4   ? only_panel<Weight, 4, false>
                : vectors == 8 ? only_panel<Weight, 8, false>
                               : panels<Weight>;
    layer.rows = blocked<Weight, false>;
  }
}

template <class Weight>
DenseLayer lay_out(const DenseShape& shape) noexcept {
  DenseLayer layer = layer_of(shape);
  layer.rows = row_by_row;
  if (shape.outputs <= lanes && shape.inputs >= 2 * lanes && shape.rows == 1) {
    choose_dots<2, 4, 6, 8, 12, 16>(layer);
    return layer;
  }
  layer.format = std::is_same_v<Weight, Half> ? Format::float16 : Format::float32;
  if (shape.has_windows) {
    layer.panel = window_vectors * lanes;
    layer.rows = over_windows<Weight>;
  } else {
    choose_panels<Weight>(layer, shape.rectified);
  }
  return layer;
}

}  // namespace
}  // namespace td3::detail::kernels
