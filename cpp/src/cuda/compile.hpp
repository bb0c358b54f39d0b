// A plan as instructions for the kernels. Nothing here needs a GPU.
#pragma once

#include <vector>

#include "cuda/instruction.hpp"
#include "plan/plan.hpp"
#include "td3/contract.hpp"

namespace td3::detail::cuda {

struct Program {
  /// For one row and one thread for each item: `divide` fits them to a tile.
  std::vector<Instruction> instructions;
  std::vector<float> constants;
  std::vector<Place> sources;
  /// With its ports, bounds and tile size filled in.
  Arguments arguments{};
  /// Multiplications for each row.
  std::size_t products = 0;
};

/// Its weights are float32 or float16. Throws td3::Unsupported for a plan that is too large to
/// index with 32 bits.
Program compile(const plan::Plan& plan, const Contract& contract);

/// Shares an instruction's work on a tile of `rows` out among about `threads`.
Instruction divide(Instruction step, Count rows, Count threads);

}  // namespace td3::detail::cuda
