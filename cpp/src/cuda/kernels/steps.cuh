// Each kind of step, on one tile. plan.hpp says what they compute.
#pragma once

#include "cuda/kernels/dense.cuh"

namespace td3::detail::cuda {

template <Count Rows>
TD3_DEVICE void map(const Instruction& step, const Tile<Rows>& tile) {
  using functions::Operands;
  const auto apply = [&](auto function) {
    tile.for_each(step.items, [&](Count i, Count row) {
      tile.at(step.output + i, row) =
          function(Operands{tile.read(step.inputs[0] + i, row), tile.read(step.inputs[1] + i, row),
                            tile.read(step.inputs[2] + i, row), step.a, step.b});
    });
  };
  // The usual activations get loops of their own.
  switch (step.op) {
    case kernels::Op::Elu: return apply([](Operands on) { return functions::Elu(on); });
    case kernels::Op::Swish: return apply([](Operands on) { return functions::Swish(on); });
    case kernels::Op::Tanh: return apply([](Operands on) { return functions::Tanh(on); });
    default: return apply([&](Operands on) { return functions::any(step.op, on); });
  }
}

template <Count Rows>
TD3_DEVICE void product(const Instruction& step, const Tile<Rows>& tile) {
  tile.for_each(step.items, [&](Count i, Count row) {
    const Count line = i / step.columns, batch = line / step.rows;
    const Place left = step.inputs[0] + line * step.inner;
    const Place right = step.inputs[1] + batch * step.inner * step.columns + i % step.columns;
    float sum = 0;
    for (Count k = 0; k < step.inner; ++k) {
      sum = fmaf(tile.read(left + k, row), tile.read(right + k * step.columns, row), sum);
    }
    tile.at(step.output + i, row) = sum;
  });
}

TD3_DEVICE float combine(kernels::Reduction kind, float x, float y) {
  switch (kind) {
    case kernels::Reduction::product: return x * y;
    case kernels::Reduction::max: return functions::max(x, y);
    case kernels::Reduction::min: return functions::min(x, y);
    default: return x + y;
  }
}

/// Combines what `term` makes of each element of the item's line. All its threads get the result.
template <Count Rows, class Term>
TD3_DEVICE float fold(const Instruction& step, const Tile<Rows>& tile, Count item, Count split,
                      Count width, Term term) {
  const float infinity = __int_as_float(0x7F800000);
  const kernels::Reduction kind = step.reduction;
  float result = kind == kernels::Reduction::max   ? -infinity
                 : kind == kernels::Reduction::min ? infinity
                                                   : float(kind == kernels::Reduction::product);
  if (item < step.items) {
    const Place line = step.inputs[0] + item / Rows * step.inner;
    for (Count k = split; k < step.inner; k += step.splits) {
      result = combine(kind, result, term(tile.read(line + k, item % Rows)));
    }
  }
  if (step.splits > 1) {
    float* const partials = reinterpret_cast<float*>(tile.partials);
    partials[threadIdx.x] = result;
    __syncthreads();
    result = partials[threadIdx.x % width];
    for (Count other = 1; other < step.splits; ++other) {
      result = combine(kind, result, partials[threadIdx.x % width + other * width]);
    }
    __syncthreads();
  }
  return kind == kernels::Reduction::mean ? result / float(step.inner) : result;
}

template <Count Rows>
TD3_DEVICE void reduce(const Instruction& step, const Tile<Rows>& tile) {
  tile.for_each_split(step, [&](Count item, Count split, Count width) {
    const float result = fold(step, tile, item, split, width, [](float x) { return x; });
    if (item < step.items && split == 0) tile.at(step.output + item / Rows, item % Rows) = result;
  });
}

template <Count Rows>
TD3_DEVICE void normalize(const Instruction& step, const Tile<Rows>& tile) {
  tile.for_each_split(step, [&](Count item, Count split, Count width) {
    const float mean = fold(step, tile, item, split, width, [](float x) { return x; });
    const float variance =
        fold(step, tile, item, split, width, [&](float x) { return (x - mean) * (x - mean); });
    if (item >= step.items) return;
    const float scale = 1 / sqrtf(variance + step.a);
    const Count line = item / Rows * step.inner, row = item % Rows;
    for (Count k = line + split; k < line + step.inner; k += step.splits) {
      tile.at(step.output + k, row) = (tile.read(step.inputs[0] + k, row) - mean) * scale;
    }
  });
}

template <Count Rows>
TD3_DEVICE void lookup(const Instruction& step, const Tile<Rows>& tile) {
  tile.for_each(step.items, [&](Count i, Count row) {
    const float line = tile.read(step.inputs[1] + i / step.columns, row);
    tile.at(step.output + i, row) =
        line >= 0 && line < float(step.rows)
            ? tile.read(step.inputs[0] + Count(line) * step.columns + i % step.columns, row)
            : functions::not_a_number();
  });
}

/// All threads of the block call it. Its results may be read after a barrier.
template <Count Rows>
TD3_DEVICE void perform(const Instruction& step, const Tile<Rows>& tile, const Place* sources) {
  switch (step.kind) {
    case Kind::dense:
      return step.format == kernels::Format::float16 ? dense<FourHalves>(step, tile)
                                                     : dense<Four>(step, tile);
    case Kind::map: return map(step, tile);
    case Kind::product: return product(step, tile);
    case Kind::reduce: return reduce(step, tile);
    case Kind::normalize: return normalize(step, tile);
    case Kind::lookup: return lookup(step, tile);
    case Kind::copy:
      return tile.for_each(step.items, [&](Count i, Count row) {
        tile.at(step.output + i, row) = tile.read(sources[step.table + i], row);
      });
  }
}

}  // namespace td3::detail::cuda
