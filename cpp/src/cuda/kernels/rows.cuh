// The caller's rows on their way into a tile and out of it. Block b has tile b.
#pragma once

#include <cstddef>

#include "cuda/kernels/functions.cuh"

namespace td3::detail::cuda {

/// Calls `body(element, row, offset)` for the port's elements in each of the batch's rows that the
/// tile has. `offset` is the element's in the caller's array.
template <Count Rows, class Body>
TD3_DEVICE void for_each_given(const Arguments& given, const Tile<Rows>& tile, Port port,
                               Body body) {
  tile.for_each(port.size * Rows, [&](Count i, Count row) {
    const std::size_t in_batch = std::size_t{blockIdx.x} * Rows + row;
    if (in_batch < given.rows) body(i, row, in_batch * port.size + i);
  });
}

template <Count Rows>
TD3_DEVICE void load_port(const Arguments& given, const Tile<Rows>& tile, Port port,
                          const float* from) {
  tile.for_each(port.size * Rows, [&](Count i, Count row) {
    const std::size_t in_batch = std::size_t{blockIdx.x} * Rows + row;
    const bool is_given = from && in_batch < given.rows;
    tile.at(port.place + i, row) = is_given ? from[in_batch * port.size + i] : 0;
  });
}

template <Count Rows>
TD3_DEVICE void load(const Arguments& given, const Tile<Rows>& tile) {
  load_port(given, tile, given.observation, given.observations);
  load_port(given, tile, given.state_in, given.states);
}

/// For each row, whether anything that went in or came out is NaN or infinite.
template <Count Rows>
TD3_DEVICE const float* find_faults(const Arguments& given, const Tile<Rows>& tile) {
  float* const faulty = reinterpret_cast<float*>(tile.partials);
  if (threadIdx.x < Rows) faulty[threadIdx.x] = 0;
  __syncthreads();
  const auto look_at = [&](Port port, const float* array) {
    for_each_given(given, tile, port, [&](Count i, Count row, std::size_t offset) {
      if (!isfinite(array ? array[offset] : tile.read(port.place + i, row))) faulty[row] = 1;
    });
  };
  look_at(given.observation, given.observations);
  if (given.states) look_at(given.state_in, given.states);
  look_at(given.action, nullptr);
  look_at(given.state_out, nullptr);
  __syncthreads();
  return faulty;
}

template <Count Rows>
TD3_DEVICE void store(const Arguments& given, const Tile<Rows>& tile) {
  const float* const faulty = given.validates ? find_faults(given, tile) : nullptr;
  const float *low = tile.constants + given.bounds, *high = low + given.action.size;
  for_each_given(given, tile, given.action, [&](Count i, Count row, std::size_t offset) {
    const float action = tile.read(given.action.place + i, row);
    given.actions[offset] = !faulty            ? action
                            : faulty[row] != 0 ? functions::not_a_number()
                                               : functions::clamp(action, low[i], high[i]);
  });
  for_each_given(given, tile, given.state_out, [&](Count i, Count row, std::size_t offset) {
    given.next_states[offset] = !faulty || faulty[row] == 0
                                    ? tile.read(given.state_out.place + i, row)
                                    : (given.states ? given.states[offset] : 0);
  });
  if (!given.done) return;
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();  // it also orders the other threads' writes, which the barrier has shown
  given.done[blockIdx.x] = 1;
}

}  // namespace td3::detail::cuda
