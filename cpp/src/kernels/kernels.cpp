// The one kernel source. It is built once per instruction set, with TD3_ISA and TD3_LANES defined.
#include "kernels/kernels.hpp"

#include "kernels/dense.hpp"
#include "kernels/vector.hpp"

namespace td3::detail::kernels {
namespace {

void copy(const Run* runs, std::size_t count, const float* const* inputs, float* output) noexcept {
  // Each run overwrites what the one before it wrote past its end.
  for (const Run* run = runs; run != runs + count; ++run) {
    const float* const from = inputs[run->input] + run->offset;
    const std::int64_t size = run->size, stride = run->stride;
    if (stride == 1 && size <= 8 && lanes > 8) {  // half a vector crosses fewer cache lines
      __builtin_memcpy(output, from, 8 * sizeof(float));
    } else if (stride == 1) {
      for (std::int64_t i = 0; i < size; i += lanes) store(output + i, in_register(load(from + i)));
    } else if (stride == 0) {
      for (std::int64_t i = 0; i < size; i += lanes) store(output + i, splat(*from));
    } else {
      for (std::int64_t i = 0; i < size; ++i) output[i] = from[i * stride];
    }
    output += size;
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

const Kernels TD3_ISA = {
    TD3_NAME(TD3_ISA), lanes, lay_out<float>, lay_out<StoredHalf>, copy, product, reduce,
    normalize,         maps};

}  // namespace td3::detail::kernels
