// Runs each kind of step but Dense, which a back end packs first. All of it is real-time code. The
// planner folds constants with the same functions.
#pragma once

#include <algorithm>
#include <limits>

#include "plan/plan.hpp"

namespace td3::detail::plan {

/// Each buffer is followed by the kernels' slack.
struct Operands {
  const float* const* inputs;
  float* output;
  std::size_t size;
};

inline void execute(const Map& map, const kernels::Kernels& kernels, Operands on) noexcept {
  kernels.map[static_cast<std::size_t>(map.op)](on.inputs, on.output, on.size, map.a, map.b);
}

inline void execute(const Copy& copy, const kernels::Kernels& kernels, Operands on) noexcept {
  kernels.copy(copy.runs.data(), copy.runs.size(), on.inputs, on.output);
}

inline void execute(const Product& p, const kernels::Kernels& kernels, Operands on) noexcept {
  for (std::size_t batch = 0; batch < p.batches; ++batch) {
    kernels.product(on.inputs[0] + batch * p.rows * p.inner,
                    on.inputs[1] + batch * p.inner * p.columns,
                    on.output + batch * p.rows * p.columns, p.rows, p.inner, p.columns);
  }
}

inline void execute(const Reduce& reduce, const kernels::Kernels& kernels, Operands on) noexcept {
  kernels.reduce(reduce.kind, on.inputs[0], on.output, on.size, reduce.size);
}

inline void execute(const Normalize& norm, const kernels::Kernels& kernels, Operands on) noexcept {
  kernels.normalize(on.inputs[0], on.output, on.size / norm.size, norm.size, norm.epsilon);
}

inline void execute(const Lookup& lookup, const kernels::Kernels&, Operands on) noexcept {
  for (std::size_t i = 0; i < on.size / lookup.size; ++i) {
    const float row = on.inputs[1][i];
    float* to = on.output + i * lookup.size;
    if (row >= 0 && row < static_cast<float>(lookup.rows)) {
      std::copy_n(on.inputs[0] + static_cast<std::size_t>(row) * lookup.size, lookup.size, to);
    } else {
      std::fill_n(to, lookup.size, std::numeric_limits<float>::quiet_NaN());
    }
  }
}

}  // namespace td3::detail::plan
