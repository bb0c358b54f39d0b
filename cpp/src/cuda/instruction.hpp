// What the host hands to the kernels. Both compilers read this file.
//
// A tile is 1, 8 or 32 rows of a batch that go through the plan together. It holds each buffer as
// [element][row], so that one weight feeds several rows.
#pragma once

#include <cstdint>

#include "kernels/kernels.hpp"

namespace td3::detail::cuda {

using Count = std::uint32_t;

/// Where a buffer starts: an element of the tile or, with `constant_bit`, of the constants.
using Place = std::uint32_t;
inline constexpr Place constant_bit = Place{1} << 31;

enum class Kind : std::uint32_t { dense, map, copy, product, reduce, normalize, lookup };

/// A thread of a dense layer computes this many neighbouring outputs.
inline constexpr Count columns_per_thread = 4;

/// A lone row is bound by the wait for weights, which more threads hide.
template <Count Rows>
inline constexpr Count threads_for = Rows == 1 ? 512 : 256;

/// One step of the plan. Which fields count depends on its kind, and compile.cpp shows how.
struct Instruction {
  Kind kind;
  kernels::Op op;
  kernels::Reduction reduction;
  kernels::Format format;
  bool relu;
  Place output, inputs[3];
  /// The independent pieces of work in a tile, and the threads that share each.
  Count items, splits;
  /// The rows of the tile that one thread of a dense layer takes. Above one, `splits` is one.
  Count tall;
  Count rows, inner, columns;
  /// Offsets of weights and bias in the constants, or of a copy's places in `sources`.
  Count table, bias;
  float a, b;
};

/// The kernels' shared memory starts with four floats for each thread. In a fused kernel the tile
/// follows, and then the instructions.
inline constexpr Count partials_per_thread = 4;

struct Port {
  Place place;
  Count size;
};

struct Arguments {
  const Instruction* instructions;
  /// How many there are; for the kernel that runs one step, which one.
  Count count;
  const float* constants;
  const Place* sources;
  Port observation, state_in, action, state_out;
  /// The offset in the constants of the action's lowest values. Its highest follow.
  Count bounds;
  /// Elements in each row of a tile.
  Count tile_size;
  /// Unless the kernel is fused: the tiles, and how many of them are in use.
  float* tiles;
  Count* active;

  /// Rows end to end. No states means zeros.
  const float *observations, *states;
  float *actions, *next_states;
  Count rows;
  /// Whether to clip the actions, and to give a row with a fault NaN actions and its old state.
  bool validates;
  /// If given, each tile sets its own entry once the host can read its outputs.
  volatile Count* done;
};

}  // namespace td3::detail::cuda
