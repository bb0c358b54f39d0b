// The one kernel source. It is built once per instruction set, with TD3_ISA and TD3_LANES defined.
#include "kernels/kernels.hpp"

#include "kernels/vector.hpp"

namespace td3::detail::kernels {
namespace {

#define TD3_UNROLL _Pragma("GCC unroll 16")

template <std::size_t Chains, std::size_t Vectors>
TD3_INLINE void finish(const Floats (&sums)[Chains][Vectors], const float* bias, bool rectify,
                       float* output) {
  TD3_UNROLL
  for (std::size_t v = 0; v < Vectors; ++v) {
    Floats sum = load_aligned(bias + v * lanes);
    TD3_UNROLL
    for (std::size_t c = 0; c < Chains; ++c) sum += sums[c][v];
    store(output + v * lanes, rectify ? relu(sum) : sum);
  }
}

/// `Vectors` vectors of outputs, summed in registers. A narrow panel splits its inputs over several
/// chains of sums, so that the multiplier never waits for its own last result.
template <std::size_t Vectors>
void panel(const float* weights, const float* bias, std::size_t inputs, bool rectify,
           const float* input, float* output) {
  constexpr std::size_t chains = panel_vectors / Vectors;
  Floats sums[chains][Vectors] = {};
  const auto add = [&](Floats* sum, float scale) __attribute__((always_inline)) {
    TD3_UNROLL
    for (std::size_t v = 0; v < Vectors; ++v) sum[v] += load_aligned(weights + v * lanes) * scale;
    weights += Vectors * lanes;
  };
  const float* const end = input + inputs;
  for (const float* const whole = end - inputs % chains; input != whole; input += chains) {
    TD3_UNROLL
    for (std::size_t c = 0; c < chains; ++c) add(sums[c], input[c]);
  }
  for (; input != end; ++input) add(sums[0], *input);
  finish(sums, bias, rectify, output);
}

void dense(const DenseLayer& layer, const float* input, float* output, std::uint32_t*) noexcept {
  static constexpr decltype(&panel<1>) panels[panel_vectors] = {
      panel<1>, panel<2>, panel<3>, panel<4>, panel<5>, panel<6>, panel<7>, panel<8>};
  for (std::size_t column = 0; column < layer.width; column += layer.panel) {
    const std::size_t left = layer.width - column;
    panels[(left < layer.panel ? left : layer.panel) / lanes - 1](
        layer.weights + column * layer.inputs, layer.bias + column, layer.inputs, layer.relu, input,
        output + column);
  }
}

typedef float FourFloats __attribute__((vector_size(16), aligned(4)));
typedef std::uint32_t FourIndices __attribute__((vector_size(16), aligned(4)));

/// Bit i is set where element i is not zero. NaN is not zero.
TD3_INLINE unsigned nonzero_bits(const float* four) {
  const auto set = *reinterpret_cast<const FourFloats*>(four) != 0;
#ifdef __SSE2__
  return static_cast<unsigned>(__builtin_ia32_movmskps(FourFloats(set)));
#else
  const FourIndices bits = FourIndices(set) & FourIndices{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

/// Lists the inputs that are not zero, without a branch that depends on them.
TD3_INLINE std::size_t list_active(const float* input, std::size_t size, std::uint32_t* active) {
  static constexpr FourIndices positions[16] = {
      {},  {0},    {1},    {0, 1},    {2},    {0, 2},    {1, 2},    {0, 1, 2},
      {3}, {0, 3}, {1, 3}, {0, 1, 3}, {2, 3}, {0, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}};
  static constexpr std::uint8_t counts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  std::size_t count = 0, i = 0;
#ifdef __AVX512F__
  typedef std::int32_t UnalignedIntegers __attribute__((vector_size(64), aligned(4)));
  Integers numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (; i + lanes <= size; i += lanes, numbers += 16) {
    constexpr int unequal_or_nan = 4, present_rounding = 4;
    const auto bits = __builtin_ia32_cmpps512_mask(load(input + i), Floats{}, unequal_or_nan,
                                                   0xFFFF, present_rounding);
    *reinterpret_cast<UnalignedIntegers*>(active + count) =
        __builtin_ia32_compresssi512_mask(numbers, numbers, bits);
    count += static_cast<std::size_t>(__builtin_popcount(bits));
  }
#endif
  for (FourIndices first = FourIndices{} + static_cast<std::uint32_t>(i); i + 4 <= size;
       i += 4, first += 4) {
    const unsigned bits = nonzero_bits(input + i);
    *reinterpret_cast<FourIndices*>(active + count) = positions[bits] + first;
    count += counts[bits];
  }
  for (; i < size; ++i) {
    active[count] = static_cast<std::uint32_t>(i);
    count += input[i] != 0;
  }
  return count;
}

/// For a layer whose sums all fit into registers. Otherwise like `panel`.
template <std::size_t Vectors>
void sparse_panel(const DenseLayer& layer, const float* input, float* output,
                  const std::uint32_t* active, std::size_t count) {
  constexpr std::size_t chains = Vectors < panel_vectors ? panel_vectors / Vectors : 1;
  Floats sums[chains][Vectors] = {};
  const auto add = [&](Floats* sum, std::uint32_t index) __attribute__((always_inline)) {
    const float* row = layer.weights + index * Vectors * lanes;
    TD3_UNROLL
    for (std::size_t v = 0; v < Vectors; ++v)
      sum[v] += load_aligned(row + v * lanes) * input[index];
  };
  const std::uint32_t* const end = active + count;
  for (const std::uint32_t* const whole = end - count % chains; active != whole; active += chains) {
    TD3_UNROLL
    for (std::size_t c = 0; c < chains; ++c) add(sums[c], active[c]);
  }
  for (; active != end; ++active) add(sums[0], *active);
  finish(sums, layer.bias, layer.relu, output);
}

/// Streams whole rows of weights, eight at a time. Skipping rows within narrow panels is slower:
/// the prefetcher runs on into the rows that are not needed.
void sparse(const DenseLayer& layer, const float* input, float* output,
            std::uint32_t* active) noexcept {
  constexpr std::size_t group = 8;
  const std::size_t count = list_active(input, layer.inputs, active), width = layer.width;
  if constexpr (lanes == 16) {  // AVX-512 has 32 registers
    switch (width / lanes) {
      case 1: return sparse_panel<1>(layer, input, output, active, count);
      case 2: return sparse_panel<2>(layer, input, output, active, count);
      case 4: return sparse_panel<4>(layer, input, output, active, count);
      case 8: return sparse_panel<8>(layer, input, output, active, count);
      case 16: return sparse_panel<16>(layer, input, output, active, count);
      default: break;
    }
  }
  const float* sums = layer.bias;
  for (std::size_t first = 0; first < count; first += group, sums = output) {
    const float* rows[group];
    Floats scales[group];
    TD3_UNROLL
    for (std::size_t r = 0; r < group; ++r) {
      // Past the end, a row is repeated times zero. That is exact, since weights are finite.
      const bool real = first + r < count;
      const std::uint32_t index = active[real ? first + r : first];
      rows[r] = layer.weights + index * width;
      scales[r] = splat(real ? input[index] : 0);
    }
    for (std::size_t column = 0; column < width; column += lanes) {
      Floats sum = load(sums + column);
      TD3_UNROLL
      for (std::size_t r = 0; r < group; ++r) sum += load_aligned(rows[r] + column) * scales[r];
      store(output + column, sum);
    }
  }
  for (std::size_t column = 0; column < width; column += lanes) {
    store(output + column, layer.relu ? relu(load(sums + column)) : load(sums + column));
  }
}

void product(const float* left, const float* right, float* output, std::size_t rows,
             std::size_t inner, std::size_t columns) noexcept {
  // In this order, each row overwrites what the one before it wrote past its end.
  for (std::size_t row = 0; row < rows; ++row, left += inner, output += columns) {
    for (std::size_t column = 0; column < columns; column += lanes) {
      Floats sum = {};
      for (std::size_t i = 0; i < inner; ++i) sum += load(right + i * columns + column) * left[i];
      store(output + column, sum);
    }
  }
}

/// Combines what `term` makes of each element. `neutral` stands in for the lanes past the end.
template <class Term, class Combine>
TD3_INLINE float fold(const float* row, std::size_t size, float neutral, Term term,
                      Combine combine) {
  Floats all = splat(neutral), lane = {};
  std::size_t i = 0;
  for (; i + lanes <= size; i += lanes) all = combine(all, term(load(row + i)));
  for (std::size_t l = 0; l < lanes; ++l) lane[l] = static_cast<float>(l);
  all = combine(all, lane < static_cast<float>(size - i) ? term(load(row + i)) : splat(neutral));
  TD3_UNROLL
  for (std::size_t half = lanes / 2; half > 0; half /= 2) {
    Floats other = {};
    TD3_UNROLL
    for (std::size_t l = 0; l < lanes; ++l) other[l] = all[l ^ half];
    all = combine(all, other);
  }
  return all[0];
}

TD3_INLINE float reduce_row(Reduction kind, const float* row, std::size_t size) {
  const auto same = [](Floats x) { return x; };
  const auto add = [](Floats x, Floats y) { return x + y; };
  const float infinity = __builtin_inff();
  switch (kind) {
    case Reduction::sum: return fold(row, size, 0, same, add);
    case Reduction::mean: return fold(row, size, 0, same, add) / static_cast<float>(size);
    case Reduction::product:
      return fold(row, size, 1, same, [](Floats x, Floats y) { return x * y; });
    case Reduction::max:
      return fold(row, size, -infinity, same, [](Floats x, Floats y) { return max(x, y); });
    default: return fold(row, size, infinity, same, [](Floats x, Floats y) { return min(x, y); });
  }
}

void reduce(Reduction kind, const float* input, float* output, std::size_t rows,
            std::size_t size) noexcept {
  for (std::size_t row = 0; row < rows; ++row)
    output[row] = reduce_row(kind, input + row * size, size);
}

void normalize(const float* input, float* output, std::size_t rows, std::size_t size,
               float epsilon) noexcept {
  for (std::size_t row = 0; row < rows; ++row, input += size, output += size) {
    const float mean = reduce_row(Reduction::mean, input, size);
    const float squares = fold(
        input, size, 0, [mean](Floats x) { return (x - mean) * (x - mean); },
        [](Floats x, Floats y) { return x + y; });
    const float scale = 1 / __builtin_sqrtf(squares / static_cast<float>(size) + epsilon);
    for (std::size_t i = 0; i < size; i += lanes)
      store(output + i, (load(input + i) - mean) * scale);
  }
}

#define TD3_MAP(name, arity, kind, a_name, a_default, b_name, b_default, ...)                      \
  void map_##name(const float* const* inputs, float* output, std::size_t size, float first,        \
                  float second) noexcept {                                                         \
    [[maybe_unused]] const Floats a = splat(first), b = splat(second), zero = {}, one = splat(1),  \
                                  nan = splat(__builtin_nanf(""));                                 \
    const float *xs = inputs[0], *ys = inputs[arity > 1 ? 1 : 0], *zs = inputs[arity > 2 ? 2 : 0]; \
    for (std::size_t i = 0; i < size; i += lanes) {                                                \
      [[maybe_unused]] const Floats x = load(xs + i), y = load(ys + i), z = load(zs + i);          \
      store(output + i, __VA_ARGS__);                                                              \
    }                                                                                              \
  }
#include "kernels/elementwise.def"
#undef TD3_MAP

constexpr MapKernel maps[] = {
#define TD3_MAP(name, ...) map_##name,
#include "kernels/elementwise.def"
#undef TD3_MAP
};

}  // namespace

#define TD3_QUOTE(name) #name
#define TD3_NAME(name) TD3_QUOTE(name)
const Kernels TD3_ISA = {TD3_NAME(TD3_ISA), lanes, dense, sparse, product, reduce, normalize, maps};

}  // namespace td3::detail::kernels
