// The int8 kernels. They are built once per instruction set, with TD3_ISA and TD3_LANES defined.
//
// Sums of integers are exact, so a row's result does not depend on the rows beside it.
#include "kernels/int8.hpp"

#if defined(TD3_ISA_int8_avx2)
#include <immintrin.h>
#elif defined(TD3_ISA_int8_neon) || defined(TD3_ISA_int8_neon_dot)
#include <arm_neon.h>
#endif

#include "kernels/vector.hpp"

namespace td3::detail::kernels {
namespace {

/// The four bytes of each lane are one column's weights, or the digits of four inputs. Sums wrap
/// around, which the correction for int8_zero undoes.
typedef std::uint32_t Quads __attribute__((vector_size(4 * TD3_LANES), may_alias));

/// Adds to each lane the dot product of its four bytes: digits below 128, and signed weights.
TD3_INLINE Bits add_dots(Bits sums, Bits digits, Bits weights) {
#if defined(TD3_ISA_int8_avx512_vnni)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(digits), "v"(weights));
  return sums;
#elif defined(TD3_ISA_int8_avx2)
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(digits), __m256i(weights));
  sums += Bits(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));  // or GCC puts off the additions, and spills the products
  return sums;
#elif defined(TD3_ISA_int8_neon_dot)
  return Bits(vdotq_s32(int32x4_t(sums), int8x16_t(digits), int8x16_t(weights)));
#elif defined(TD3_ISA_int8_neon)
  const int8x16_t x = int8x16_t(digits), w = int8x16_t(weights);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w)), vmull_high_s8(x, w));
  return Bits(vpadalq_s16(int32x4_t(sums), pairs));
#else
  typedef std::int16_t Shorts __attribute__((vector_size(4 * TD3_LANES)));
  const Shorts x = Shorts(digits), even = Shorts(weights << 8) >> 8, odd = Shorts(weights) >> 8;
  const Bits pairs = Bits((x & 0xFF) * even + (x >> 8) * odd);
  return sums + Bits(Integers(pairs << 16) >> 16) + Bits(Integers(pairs) >> 16);
#endif
}

constexpr std::size_t panel_vectors = 4;
/// Each row takes two registers for each vector of a panel.
constexpr std::size_t most_rows = registers / (2 * panel_vectors + 2);

/// One block of one row's inputs. Each is `scale` * (128 * high + low - int8_zero).
struct Quantized {
  std::uint32_t high[int8_block / 4], low[int8_block / 4];
  float scale;
};

/// NaN or infinity among the inputs makes the scale NaN. What it makes of the slack meets weights
/// that are zero.
TD3_INLINE void quantize(const float* input, std::size_t count, Quantized& to) {
  // Magnitudes are ordered as their bits are, with NaN above all.
  const auto larger = [](Floats x, Floats y) TD3_INLINED {
    return Floats(Integers(x) > Integers(y) ? Integers(x) : Integers(y));
  };
  const auto magnitude = [](Floats x) TD3_INLINED { return abs(x); };
  const float largest = fold(input, count, 1e-30f, magnitude, larger);
  to.scale = largest * (1.0f / int8_most) + (largest - largest);
  const float factor = int8_most / largest;
  for (std::size_t i = 0; i < count; i += lanes) {
    typedef std::uint8_t Bytes __attribute__((vector_size(TD3_LANES)));
    // Adding so large a number rounds to a whole one, held in the low bits.
    const Bits whole = Bits(load(input + i) * factor + (0x1.8p23f + int8_zero));
    const Bytes high = __builtin_convertvector(whole >> 7 & 127, Bytes);
    const Bytes low = __builtin_convertvector(whole & 127, Bytes);
    __builtin_memcpy(to.high + i / 4, &high, lanes);
    __builtin_memcpy(to.low + i / 4, &low, lanes);
  }
}

/// One block's share of one panel's outputs.
struct Tile {
  const Quads* weights;
  std::size_t groups;
  /// What it adds to: the bias, or the outputs so far. Both strides are from row to row.
  const float* base;
  float* output;
  std::size_t base_stride, stride;
  bool relu;
};

template <std::size_t Rows, std::size_t Vectors>
TD3_INLINE void multiply(const Quantized* inputs, const Tile& tile) {
  Bits high[Rows * Vectors] = {}, low[Rows * Vectors] = {};  // [row][vector]
  const Quads* weights = tile.weights + 2 * Vectors;
  for (std::size_t g = 0; g < tile.groups; ++g, weights += Vectors) {
    prefetch_ahead<Vectors * sizeof(Quads)>(weights);
    TD3_EACH(s, Rows * Vectors) {
      const Quantized& row = inputs[s / Vectors];
      high[s] = add_dots(high[s], Bits{} + row.high[g], weights[s % Vectors]);
      low[s] = add_dots(low[s], Bits{} + row.low[g], weights[s % Vectors]);
    };
  }
  TD3_EACH(s, Rows * Vectors) {
    const std::size_t r = s / Vectors, v = s % Vectors;
    const Integers total = Integers((high[s] << 7) + low[s] + Bits(tile.weights[v]));
    Floats sum = load(tile.base + r * tile.base_stride + v * lanes);
    add_product(sum, __builtin_convertvector(total, Floats) * Floats(tile.weights[Vectors + v]),
                splat(inputs[r].scale));
    store(tile.output + r * tile.stride + v * lanes, tile.relu ? relu(sum) : sum);
  };
}

template <std::size_t Rows>
void together(const DenseLayer& layer, const float* input, float* output) noexcept {
  const Quads* weights = static_cast<const Quads*>(layer.weights);
  for (std::size_t first = 0; first < layer.inputs; first += int8_block) {
    const std::size_t count = least(int8_block, layer.inputs - first), groups = (count + 3) / 4;
    Quantized inputs[Rows];
    for (std::size_t r = 0; r < Rows; ++r)
      quantize(input + r * layer.inputs + first, count, inputs[r]);
    for (std::size_t column = 0; column < layer.width; column += layer.panel) {
      const Tile tile = {weights,
                         groups,
                         (first ? output : layer.bias) + column,
                         output + column,
                         first ? layer.outputs : 0,
                         layer.outputs,
                         layer.relu && first + count == layer.inputs};
      const std::size_t vectors = least(layer.width - column, layer.panel) / lanes;
      switch (vectors) {
        case 1: multiply<Rows, 1>(inputs, tile); break;
        case 2: multiply<Rows, 2>(inputs, tile); break;
        case 3: multiply<Rows, 3>(inputs, tile); break;
        default: multiply<Rows, panel_vectors>(inputs, tile);
      }
      weights += (2 + groups) * vectors;
    }
  }
}

void blocked(const DenseLayer& layer, const float* input, float* output,
             std::size_t rows) noexcept {
  std::size_t row = 0;
  // Rows that write past their ends must go one after the other.
  for (; layer.outputs == layer.width && row + most_rows <= rows; row += most_rows)
    together<most_rows>(layer, input + row * layer.inputs, output + row * layer.outputs);
  for (; row < rows; ++row)
    together<1>(layer, input + row * layer.inputs, output + row * layer.outputs);
}

DenseLayer lay_out(const DenseShape& shape) noexcept {
  DenseLayer layer = layer_of(shape);
  layer.format = Format::int8;
  layer.panel = panel_vectors * lanes;
  layer.row = together<1>;
  layer.rows = blocked;
  return layer;
}

}  // namespace

const Int8Kernels TD3_ISA = {TD3_NAME(TD3_ISA), lay_out};

}  // namespace td3::detail::kernels
